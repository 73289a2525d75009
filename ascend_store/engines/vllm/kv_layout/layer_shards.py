"""Finds which of a layer's heads this rank holds, and where those heads are in its tensors.

This lets engines with different TP sizes share pages. If a layer's sharding is not known for
certain, the layer is treated as opaque: each rank stores its own bytes, and only engines with the
same number of ranks can load them.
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

# Other quantisation modes may store a head's scales or codes outside that head's part of a block.
_PLAIN_QUANT_MODES = ("NONE", "FP8_PER_TENSOR")


def count_replicas(models: Iterable[torch.nn.Module]) -> dict[str, int]:
    """Return, by attention layer name, how many ranks hold a copy of each KV head.

    The count is read from the QKV projection in the layer's parent module, because a `KVCacheSpec`
    has only this rank's heads, and model configs state a layer's total in too many different ways.
    A layer whose count cannot be read that way is left out.
    """
    counts = {}
    for parent in (module for model in models for module in model.modules()):
        children = list(parent.children())
        projections = [child for child in children if _is_a(child, "QKVParallelLinear")]
        replica_counts = {
            getattr(projection, "num_kv_head_replicas", 1) for projection in projections
        }
        layers = [child for child in children if _is_a(child, "Attention")]
        if len(replica_counts) == len(layers) == 1:
            counts[getattr(layers[0], "layer_name", "")] = replica_counts.pop()
    return counts


def layer_shard(
    config: "VllmConfig", name: str, spec: "KVCacheSpec", tensors: object, num_replicas: int = 1
) -> LayerShard:
    """Describe which part of the layer `name` this rank's `tensors` hold."""
    parallel, num_ranks = config.parallel_config, stage_size(config)
    opaque = LayerShard(tensors, part=parallel.rank % num_ranks, num_parts=num_ranks)
    draft = config.speculative_config and config.speculative_config.draft_parallel_config
    if num_ranks != parallel.tensor_parallel_size or (
        draft and draft.tensor_parallel_size != num_ranks
    ):
        return opaque
    layer = config.compilation_config.static_forward_context.get(name)
    if _is_a(spec, "MambaSpec") and has(Ability.STATES_ACROSS_TP_SIZES):
        return _mamba_shard(opaque, spec, layer)
    if _is_a(spec, "AttentionSpec") and has(Ability.HEADS_ACROSS_TP_SIZES):
        return _attention_shard(opaque, config, spec, layer, num_replicas)
    return opaque


def content_bytes(spec: "KVCacheSpec") -> int:
    """Return the size in bytes of one block of a layer, without padding."""
    if _is_a(spec, "MambaSpec"):
        return sum(prod(s) * t.itemsize for s, t in zip(spec.shapes, spec.dtypes, strict=True))
    # Some of vllm-ascend's quantised specs adjust only `page_size_bytes`, so take the smaller size.
    return int(min(spec.real_page_size_bytes, spec.page_size_bytes))


def committed_blocks(cache: object, spec: "KVCacheSpec", num_blocks: int) -> object:
    """Return the part of an extensible cache's tensor that is backed by physical memory.

    In some layouts the tensor spans every block for which vLLM reserved addresses. Its first
    dimension counts kernel blocks, and one engine block may consist of several kernel blocks.
    """
    if not isinstance(cache, torch.Tensor) or not cache.numel():
        return cache
    kernel_blocks_per_block = ceil(content_bytes(spec) / (cache[0].numel() * cache.itemsize))
    return cache[: num_blocks * kernel_blocks_per_block]


def _is_a(instance: object, class_name: str) -> bool:
    """Check `isinstance` by class name, since not every release and platform has the class."""
    return any(cls.__name__ == class_name for cls in type(instance).__mro__)


def _attention_shard(
    opaque: LayerShard, config: "VllmConfig", spec: "KVCacheSpec", layer: Any, num_replicas: int
) -> LayerShard:
    """Return this rank's shard of an attention layer, or `opaque` if its sharding is unknown.

    The layer has `min(total_heads, num_ranks)` distinct parts. With fewer heads than ranks,
    consecutive ranks hold copies of one part. Under decode context parallelism (DCP), those ranks
    divide the tokens instead. For 2 KV heads on 4 ranks:

        rank          0  1  2  3
        part          0  0  1  1
        part, DCP 2   0  1  2  3
    """
    tensors, rank, num_ranks, _ = opaque
    is_mla, max_shards = _is_a(spec, "MLAAttentionSpec"), getattr(spec, "max_tp_shards", None)
    if is_mla and max_shards not in (None, 1):  # an indexer that interleaves tokens across ranks
        return opaque
    if num_replicas > 1 and spec.num_kv_heads > 1:
        return opaque
    # If `count_replicas` missed some replicas, this total is too large. The total is a part of the
    # stored layout, so that costs hits and cannot cause a wrong one.
    total_heads = 1 if is_mla or max_shards == 1 else spec.num_kv_heads * num_ranks // num_replicas
    num_parts = min(total_heads, num_ranks)
    dcp = config.parallel_config.decode_context_parallel_size
    part = rank * num_parts // num_ranks
    if dcp > 1:  # ranks with the same heads hold different tokens
        if num_ranks % (num_parts * dcp):
            return opaque
        return LayerShard(tensors, part=part * dcp + rank % dcp, num_parts=num_parts * dcp)
    axes = _head_axes(spec, tensors, total_heads, layer) if total_heads > 1 else None
    return LayerShard(tensors, part, num_parts, axes)


def _head_axes(
    spec: "KVCacheSpec", tensors: object, total_heads: int, layer: Any
) -> list[ShardedAxis] | None:
    """Return the head dimension of each of the layer's tensors, or None if that is not certain."""
    if isinstance(tensors, tuple | list):
        return model_runner.head_axes(spec, tensors, total_heads, layer)
    if spec.kv_quant_mode.name not in _PLAIN_QUANT_MODES:
        return None
    slots = getattr(spec, "num_head_slots", None)
    if slots is not None and not spec.kv_head_major_slots:
        return None
    length = slots or spec.num_kv_heads
    if isinstance(tensors, torch.Tensor) and tensors.ndim == 4 and tensors.shape[1] == length:
        return [ShardedAxis(1, ((length, total_heads),))]  # [blocks, heads, tokens, content]
    return None


def _mamba_shard(opaque: LayerShard, spec: "KVCacheSpec", layer: Any) -> LayerShard:
    """Return this rank's shard of a Mamba layer, or `opaque` if its sharding is unknown."""
    if spec.tp_replicated:
        return LayerShard(opaque.tensors)
    states = _mamba_states(spec, opaque.tensors)
    # Test the class and not `mamba_type`. Other layers report the same `mamba_type` as these two,
    # but order their channels differently.
    is_mamba2 = _is_a(layer, "MambaMixer2")
    if states is None or not (is_mamba2 or _is_a(layer, "GatedDeltaNetAttention")):
        return opaque
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    # The convolution state's channels are [x, B, C] in Mamba2, and [Q, K, V] in a gated delta net.
    # x and V have one channel for each row of the recurrent state. The other two sections have
    # equal widths, so: channels = value_channels + 2 * key_channels.
    num_ranks, channel_dim = opaque.num_parts, 1 if is_conv_state_dim_first() else 2
    num_heads, head_size = spec.shapes[1][:2]
    value_channels = num_heads * head_size
    key_channels, remainder = divmod(states[0].shape[channel_dim] - value_channels, 2)
    if key_channels <= 0 or remainder:
        return opaque
    if is_mamba2:
        widths = (value_channels, key_channels, key_channels)
    else:
        widths = (key_channels, key_channels, value_channels)
    totals = [width * num_ranks for width in widths]
    if is_mamba2:
        # Read the group count from the norm, because the layer's own count is padded. With a single
        # group, every rank holds a copy of B and C.
        num_groups = getattr(getattr(layer, "norm", None), "n_groups", None)
        if num_groups is None or (num_groups > 1 and num_groups % num_ranks):
            return opaque
        totals[1:] = num_groups, num_groups
    conv = ShardedAxis(channel_dim, tuple(zip(widths, totals, strict=True)))
    return opaque._replace(
        tensors=states, axes=[conv, ShardedAxis(1, ((num_heads, num_heads * num_ranks),))]
    )


def _mamba_states(spec: "KVCacheSpec", tensors: object) -> list[torch.Tensor] | None:
    """Return the convolution state and the recurrent state, each in its own shape.

    Return None unless the layer's cache consists of exactly those two states.
    """
    if isinstance(tensors, torch.Tensor) and tensors.shape[1:3] == (1, 1) and tensors.itemsize == 1:
        tensors = release().split_states(spec, tensors)
    if not isinstance(tensors, tuple | list) or len(tensors) != 2:
        return None
    return list(tensors) if tuple(t.shape[1:] for t in tensors) == tuple(spec.shapes) else None
