"""Test vllm-ascend 0.23's plugin beside ours, and the caches that its own allocator makes."""

from types import MethodType, SimpleNamespace

import pytest
import torch
from vllm.v1.kv_cache_interface import (
    FullAttentionSpec,
    KVCacheConfig,
    KVCacheGroupSpec,
    KVCacheTensor,
)

from tests.support.devices.wheels import STABLE, Lifted
from tests.support.nodes import Nodes
from tests.support.vllm import ascend_ranks
from tests.support.vllm.ascend_ranks import (
    HEADS,
    NUM_BLOCKS,
    Ranks,
    attention,
    engine_config,
    round_trip,
)

LAYERS = [f"model.layers.{i}.self_attn.attn" for i in range(2)]
LATENT, ROPE, INDEX = 64, 16, 32


@pytest.fixture(scope="module")
def config(model, tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("pool")) as node:
        node.serve()
        yield engine_config(model("llama"), node)


@pytest.fixture(scope="module")
def real():
    return Lifted(
        STABLE,
        enable_fa_quant=lambda config, *_: config.quant_config is not None,
        get_ascend_device_type=lambda: None,
        get_layers_from_vllm_config=lambda c, *_: c.compilation_config.static_forward_context,
        MLAAttention=SimpleNamespace,
        register_backend=lambda *_: lambda backend: backend,
    )


class Runner(SimpleNamespace):
    """The state that the allocator reads, with the real runner's methods."""

    device, runner_only_attn_layers = "cpu", frozenset()
    use_compress = use_hybrid_blocks = False
    c8_k_cache_dtype, c8_k_scale_cache_dtype = torch.int8, torch.float16
    model_config = SimpleNamespace(hf_text_config=SimpleNamespace(index_head_dim=INDEX))

    def __getattr__(self, name):
        method = self.real.method("worker.model_runner_v1", "NPUModelRunner", name)
        return method if name == "_align_up" else MethodType(method, self)


def allocate(real, config, tp, head_size=None, dtype=torch.bfloat16, is_quantised=False, **sparse):
    common = {"block_size": 128, "dtype": dtype}
    if head_size is None:
        spec = FullAttentionSpec(num_kv_heads=HEADS // tp, head_size=64, **common)
        backend = real("attention.attention_v1", "AscendAttentionBackend")
    else:
        spec_cls = real("core.kv_cache_interface", "AscendMLAAttentionSpec")
        spec = spec_cls(num_kv_heads=1, head_size=head_size, **common, **sparse)
        backend = real("attention.mla_v1", "AscendMLABackend")
    layer = attention(backend, kv_lora_rank=LATENT, qk_rope_head_dim=ROPE)
    config.compilation_config.static_forward_context |= dict.fromkeys(LAYERS, layer)
    if is_quantised:
        config.quant_config = SimpleNamespace(
            get_kv_quant_split_factor=lambda _, dims: (96 / 64, 96 / 32),
            get_kv_quant_dtype=lambda *_: (torch.int8, torch.bfloat16),
        )
    tensors = [KVCacheTensor(NUM_BLOCKS * spec.page_size_bytes, [name]) for name in LAYERS]
    cache = KVCacheConfig(NUM_BLOCKS, tensors, [KVCacheGroupSpec(LAYERS, spec)])
    group = SimpleNamespace(backend=backend, kv_cache_spec=spec, layer_names=LAYERS)
    runner = Runner(real=real, vllm_config=config, use_sparse=bool(sparse))
    runner._kv_cache_spec_attn_group_iterator = lambda: [group]
    return cache, runner._reshape_kv_cache_tensors(cache, runner._allocate_kv_cache_tensors(cache))


def sparse(*sizes, **flags):
    return {"head_size": sum(sizes), "sparse_head_dim": sizes} | flags


# Each form has the allocator's options, a layer's number of tensors, and whether another TP size
# can read it.
FORMS = {
    "K and V apart": ({}, 2, True),
    "C8, in NZ": ({"dtype": torch.int8}, 2, False),
    "MLA": ({"head_size": LATENT + ROPE}, 2, True),
    "MLA in int8 and NZ": ({"head_size": 96, "dtype": torch.int8, "is_quantised": True}, 2, True),
    "an indexer in the layer's tuple": (sparse(LATENT, ROPE, INDEX), 3, True),
    "the same with scales": (sparse(LATENT, ROPE, INDEX, cache_sparse_li_c8=True), 4, True),
    "packed C8": (sparse(96, 0, 0, cache_sparse_sfa_c8=True), 1, True),
    "packed C8, and an indexer with scales": (
        sparse(96, 0, INDEX, cache_sparse_sfa_c8=True, cache_sparse_li_c8=True),
        3,
        True,
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_round_trips_and_is_shared_across_tp_sizes_only_where_that_is_safe(
    config, real, name
):
    options, length, is_shared = FORMS[name]

    def ranks(tp, text):
        def make(own, tp):
            return allocate(real, own, tp, **options)

        return Ranks(config, make, tp, f"{name} {text}")

    with ranks(2, "own") as writer, ranks(2, "own") as reader:
        assert [len(each) for each in reader.caches[0].values()] == [length] * 2
        assert round_trip(writer, reader)
    with ranks(1, "other") as writer, ranks(2, "other") as reader:
        assert bool(round_trip(writer, reader)) == is_shared


@pytest.mark.parametrize("ours_first", [True, False])
def test_both_plugins_register_in_either_order(monkeypatch, ours_first):
    ascend_ranks.check_plugins(STABLE, ours_first, monkeypatch)
