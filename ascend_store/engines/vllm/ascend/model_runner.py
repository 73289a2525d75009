"""The hooks that vllm-ascend's model runner calls, and the layouts of its KV tensors."""

import sys
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ascend_store.worker.tensor_layout import ShardedAxis

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import KVCacheSpec

PLAIN_BACKENDS = {"AscendAttentionBackend", "AscendFABackend", "AscendFlashAttentionBackend"}
"""The Ascend attention backends that store K and V in the order that the tensors' shapes imply, as
long as the cache is not quantised.
"""
ORDER_FLAGS = ("enable_kv_nz", "fa_quant_layer")
"""The attributes of a vllm-ascend attention kernel that, if set, make it store a block in Ascend's
tiled NZ format. The tensor's shape does not reveal that format.
"""


class AscendHooks:
    """A mixin with the connector methods that only vllm-ascend's model runner calls.

    The runner also has hooks for connectors that load within a step or layer by layer. Those are
    left undefined, because the pool's loads end before their request is scheduled. For the same
    reason, the runner copies a request's Mamba state only after the load has written it.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Without this call, each starting rank would migrate all of the node's shared memory to its
        # own NUMA node.
        binding = sys.modules.get("vllm_ascend.cpu_binding")
        if prevent_migration := getattr(binding, "register_pinned_host_memory", None):
            prevent_migration()

    def drain_queued_saves(self) -> None:
        """Wait for all copies. The worker calls this before it disconnects its transfer engines."""
        self._wait_for_copies()

    @abstractmethod
    def _wait_for_copies(self) -> None:
        """Return once this worker has no copy in flight."""


def order_fields(layer: object) -> dict[str, str]:
    """Return the namespace fields that determine a layer's byte order on an NPU.

    The spec and the attention backend are not enough: vllm-ascend replaces a quantised layer's
    kernel, and picks the byte order by the chip and the `kv_role`. This runs on a worker.
    """
    from vllm_ascend.utils import get_ascend_device_type

    kernel = getattr(layer, "impl", None)
    flags = {flag: str(bool(getattr(kernel, flag, False))) for flag in ORDER_FLAGS}
    return flags | {"kernel": type(kernel).__name__, "chip": get_ascend_device_type().name}


def head_axes(
    spec: "KVCacheSpec", tensors: Sequence[object], total_heads: int, layer: Any
) -> list[ShardedAxis] | None:
    """Return the head dimension of a layer's separate K and V tensors, or None if uncertain."""
    if layer is None or layer.get_attn_backend().__name__ not in PLAIN_BACKENDS:
        return None
    # An int8 cache has the same shapes as a plain one, but is in the NZ format.
    if len(tensors) != 2 or spec.dtype.itemsize < 2:
        return None
    axes = []
    for tensor, head_size in zip(tensors, (spec.head_size, spec.head_size_v), strict=True):
        if not isinstance(tensor, torch.Tensor) or tensor.shape[3:] != (head_size,):
            return None
        # [blocks, tokens, heads, size] or [blocks, heads, tokens, size]
        dims = [dim for dim in (1, 2) if tensor.shape[dim] == spec.num_kv_heads]
        if len(dims) != 1 or tensor.dtype != spec.dtype:
            return None
        axes.append(ShardedAxis(dims[0], ((spec.num_kv_heads, total_heads),)))
    return axes
