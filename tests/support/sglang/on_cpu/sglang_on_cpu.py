"""An SGLang plugin that does in torch what SGLang does only on a GPU.

It touches nothing that the pool talks to: the copies between the device's cache and the host's,
attention and convolution.
"""

import copy
from functools import wraps

import torch


def _by_page(host, slots, page_size):
    """Each layer of `host`, which is (page, layer, token, ...), and the index of these slots."""
    return [(slots // page_size, layer, slots % page_size) for layer in range(host.shape[1])]


def transfer_kv_direct(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for i, target in enumerate(dst_layers):
        target[dst_indices] = src_layers[i][src_indices]


def transfer_kv_per_layer_direct_pf_lf(
    src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size
):
    for i, host in enumerate(src_ptrs):
        dst_ptrs[i][dst_indices] = host[_by_page(host, src_indices, page_size)[layer_id]]


def transfer_kv_all_layer_direct_lf_pf(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    places = [(host, at) for host in dst_ptrs for at in _by_page(host, dst_indices, page_size)]
    for layer, (host, at) in zip(src_ptrs, places, strict=True):
        host[at] = layer[src_indices]


def host_pools():
    from sglang.srt.mem_cache.pool_host import base, mamba, mha, mla

    for pool in (mamba, mha, mla):
        pool.transfer_kv_direct = transfer_kv_direct
        pool.transfer_kv_per_layer_direct_pf_lf = transfer_kv_per_layer_direct_pf_lf
        pool.transfer_kv_all_layer_direct_lf_pf = transfer_kv_all_layer_direct_lf_pf
    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 1 << 30
    base.HostKVCache.pin_memory = property(lambda pool: False, lambda pool, _: None)
    torch.cpu.Stream.synchronize = lambda stream: None


def mooncake_sender():
    from sglang.srt.disaggregation.mooncake.conn import MooncakeKVSender

    MooncakeKVSender.supports_host_tensor_indices = False  # that takes a CUDA event


def latent_attention():
    """torch_native reads a latent cache only in MLA's absorbed form."""
    from sglang.srt.models.deepseek_v2 import AttnForwardMethod, DeepseekV2AttentionMLA

    DeepseekV2AttentionMLA.dispatch_attn_forward_method = lambda *_, **__: AttnForwardMethod.MLA


def sliding_windows():
    """torch_native writes to a window's own pool, yet reads it by the full pool's slots."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Backend
    from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

    create = Backend.__init__

    def __init__(backend, model_runner):
        create(backend, model_runner)
        backend.window_tokens = model_runner.model_config.sliding_window_size

    def with_window_slots(forward):
        @wraps(forward)
        def wrapped(backend, q, k, v, layer, *args, **kwargs):
            cache = backend.token_to_kv_pool
            if isinstance(cache, SWAKVPool) and cache.layers_mapping[layer.layer_id][1]:
                layer.sliding_window_size = backend.window_tokens - 1
                backend = copy.copy(backend)
                table = backend.req_to_token_pool = copy.copy(backend.req_to_token_pool)
                slots = cache.translate_loc_from_full_to_swa(table.req_to_token.long().ravel())
                table.req_to_token = slots.reshape(table.req_to_token.shape)
            return forward(backend, q, k, v, layer, *args, **kwargs)

        return wrapped

    Backend.__init__ = __init__
    Backend.forward_extend = with_window_slots(Backend.forward_extend)
    Backend.forward_decode = with_window_slots(Backend.forward_decode)


def _convolve(inputs, state, weight, bias):
    """One sequence's (channel, token) inputs. `state` has those before them, and is moved on."""
    whole = torch.cat([state.to(inputs.dtype), inputs], 1)
    state.copy_(whole[:, -state.shape[1] :])
    return torch.nn.functional.conv1d(whole, weight[:, None], bias, groups=len(weight))


def short_convolutions():
    """LFM2's recurrent layers, whose state lies in the Mamba pool."""
    from sglang.srt.models import lfm2

    for name in ("fused_sigmoid_gating_delta_rule_update_cpu", "fused_gdn_gating_cpu"):
        setattr(torch.ops.sgl_kernel, name, None)  # every hybrid model imports GDN's kernels

    def prefill(
        x, weight, bias, query_start_loc, cache_indices, has_initial_state, conv_states, **_
    ):
        conv_states[cache_indices[~has_initial_state]] = 0
        pairs = zip(x.split(query_start_loc.diff().tolist(), 1), cache_indices, strict=True)
        return torch.cat([_convolve(own, conv_states[at], weight, bias) for own, at in pairs], 1)

    def decode(x, states, weight, bias, conv_state_indices, **_):
        pairs = zip(x[..., None], conv_state_indices, strict=True)
        return torch.cat([_convolve(own, states[at], weight, bias) for own, at in pairs], 1).T

    lfm2.causal_conv1d_fn, lfm2.causal_conv1d_update = prefill, decode


def register():
    host_pools()
    mooncake_sender()
    latent_attention()
    sliding_windows()
    short_convolutions()
