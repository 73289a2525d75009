"""Which of a layer's heads this rank holds, and where they lie in its tensors.

What is not certain is left unsaid. The layer is then stored by each rank, and is read only by
engines with as many ranks.
"""

from collections.abc import Iterable
from math import ceil, prod
from typing import TYPE_CHECKING, Any

import torch

from ascend_store.engines.vllm.ascend import model_runner
from ascend_store.engines.vllm.kv_layout.parallel import stage_size
from ascend_store.engines.vllm.versions import Ability, has, release
from ascend_store.worker.tensor_layout import LayerShard, ShardedAxis

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheSpec

# Other modes may keep a head's scales or codes outside the head's own part of a block.
_PLAIN_QUANT_MODES = ("NONE", "FP8_PER_TENSOR")


def count_replicas(models: Iterable[torch.nn.Module]) -> dict[str, int]:
    """By layer, how many ranks hold each KV head, as the projection beside it has them.

    A spec has only this rank's heads, and configs count a layer's in too many ways to be read.
    """
    counts = {}
    for parent in (module for model in models for module in model.modules()):
        children = list(parent.children())
        projections = [child for child in children if _is(child, "QKVParallelLinear")]
        found = {getattr(projection, "num_kv_head_replicas", 1) for projection in projections}
        layers = [child for child in children if _is(child, "Attention")]
        if len(found) == len(layers) == 1:
            counts[getattr(layers[0], "layer_name", "")] = found.pop()
    return counts


def share_of(
    config: "VllmConfig", name: str, spec: "KVCacheSpec", tensors: object, num_replicas: int = 1
) -> LayerShard:
    parallel, size = config.parallel_config, stage_size(config)
    unknown = LayerShard(tensors, parallel.rank % size, size)
    draft = config.speculative_config and config.speculative_config.draft_parallel_config
    if size != parallel.tensor_parallel_size or (draft and draft.tensor_parallel_size != size):
        return unknown
    layer = config.compilation_config.static_forward_context.get(name)
    if _is(spec, "MambaSpec") and has(Ability.STATES_ACROSS_TP_SIZES):
        return _state_share(unknown, spec, layer)
    if _is(spec, "AttentionSpec") and has(Ability.HEADS_ACROSS_TP_SIZES):
        return _attention_share(unknown, config, spec, layer, num_replicas)
    return unknown


def content_bytes(spec: "KVCacheSpec") -> int:
    """Of one block, without padding."""
    if _is(spec, "MambaSpec"):
        return sum(prod(s) * t.itemsize for s, t in zip(spec.shapes, spec.dtypes, strict=True))
    # Some of vllm-ascend's quantised specs correct only the second.
    return int(min(spec.real_page_size_bytes, spec.page_size_bytes))


def committed_blocks(cache: object, spec: "KVCacheSpec", num_blocks: int) -> object:
    """Return the part of an extensible cache's tensor that has memory behind it.

    In some layouts the tensor spans every block that vLLM reserved addresses for. Its first
    dimension counts the kernel's blocks, of which several may make up one of the engine's.
    """
    if not isinstance(cache, torch.Tensor) or not cache.numel():
        return cache
    kernel_blocks_per_block = ceil(content_bytes(spec) / (cache[0].numel() * cache.itemsize))
    return cache[: num_blocks * kernel_blocks_per_block]


def _is(spec: object, class_name: str) -> bool:
    return any(cls.__name__ == class_name for cls in type(spec).__mro__)


def _attention_share(
    unknown: LayerShard, config: "VllmConfig", spec: "KVCacheSpec", layer: Any, num_replicas: int
) -> LayerShard:
    tensors, rank, size, _ = unknown
    is_mla, max_shards = _is(spec, "MLAAttentionSpec"), getattr(spec, "max_tp_shards", None)
    if is_mla and max_shards not in (None, 1):  # an indexer whose ranks take the tokens in turn
        return unknown
    if num_replicas > 1 and spec.num_kv_heads > 1:
        return unknown
    # Replicas that go unseen make this too large. Being in the form, it then only costs hits.
    total = 1 if is_mla or max_shards == 1 else spec.num_kv_heads * size // num_replicas
    num_parts, dcp = min(total, size), config.parallel_config.decode_context_parallel_size
    part = rank * num_parts // size
    if dcp > 1:  # ranks with the same heads hold different tokens
        is_regular = size % (num_parts * dcp) == 0
        return (
            LayerShard(tensors, part * dcp + rank % dcp, num_parts * dcp) if is_regular else unknown
        )
    axes = _head_axes(spec, tensors, total, layer) if total > 1 else None
    return LayerShard(tensors, part, num_parts, axes)


def _head_axes(
    spec: "KVCacheSpec", tensors: object, total: int, layer: Any
) -> list[ShardedAxis] | None:
    if isinstance(tensors, tuple | list):
        return model_runner.head_axes(spec, tensors, total, layer)
    if spec.kv_quant_mode.name not in _PLAIN_QUANT_MODES:
        return None
    slots = getattr(spec, "num_head_slots", None)
    if slots is not None and not spec.kv_head_major_slots:
        return None
    length = slots or spec.num_kv_heads
    if isinstance(tensors, torch.Tensor) and tensors.ndim == 4 and tensors.shape[1] == length:
        return [ShardedAxis(1, ((length, total),))]  # [blocks, heads, tokens, content]
    return None


def _state_share(unknown: LayerShard, spec: "KVCacheSpec", layer: Any) -> LayerShard:
    if spec.tp_replicated:
        return LayerShard(unknown.tensors)
    states = _states(spec, unknown.tensors)
    # By class: other layers report these two's `mamba_type`, and order their channels otherwise.
    is_mamba2 = _is(layer, "MambaMixer2")
    if states is None or not (is_mamba2 or _is(layer, "GatedDeltaNetAttention")):
        return unknown
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    # The convolution's channels are x, B and C in Mamba2, and Q, K and V in a gated delta net.
    # x and V have a channel for each row of the recurrent state, and the other two are equal.
    size, channel_dim = unknown.num_parts, 1 if is_conv_state_dim_first() else 2
    num_heads, head_size = spec.shapes[1][:2]
    values = num_heads * head_size
    keys, odd = divmod(states[0].shape[channel_dim] - values, 2)
    if keys <= 0 or odd:
        return unknown
    widths = (values, keys, keys) if is_mamba2 else (keys, keys, values)
    totals = [width * size for width in widths]
    if is_mamba2:
        # The layer's own count is padded: with one group, every rank holds its B and C.
        num_groups = getattr(getattr(layer, "norm", None), "n_groups", None)
        if num_groups is None or (num_groups > 1 and num_groups % size):
            return unknown
        totals[1:] = num_groups, num_groups
    conv = ShardedAxis(channel_dim, tuple(zip(widths, totals, strict=True)))
    return unknown._replace(
        tensors=states, axes=[conv, ShardedAxis(1, ((num_heads, num_heads * size),))]
    )


def _states(spec: "KVCacheSpec", tensors: object) -> list[torch.Tensor] | None:
    """The convolution's state and the recurrent one, each in its own shape, if that is all."""
    if isinstance(tensors, torch.Tensor) and tensors.shape[1:3] == (1, 1) and tensors.itemsize == 1:
        tensors = release().split_states(spec, tensors)
    if not isinstance(tensors, tuple | list) or len(tensors) != 2:
        return None
    return list(tensors) if tuple(t.shape[1:] for t in tensors) == tuple(spec.shapes) else None
