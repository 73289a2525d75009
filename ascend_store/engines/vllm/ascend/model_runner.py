"""What vllm-ascend's model runner expects of a connector, and the tensors that it hands over."""

import sys
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ascend_store.worker.tensor_layout import ShardedAxis

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import KVCacheSpec

PLAIN_BACKENDS = {"AscendAttentionBackend", "AscendFABackend", "AscendFlashAttentionBackend"}
"""Their K and V lie as the shapes say, unless they are quantised."""
ORDER_FLAGS = ("enable_kv_nz", "fa_quant_layer")
"""Of a layer's kernel. Each puts a block in the NZ order, and changes no shape."""


class AscendHooks:
    """The runner's other hooks are for loads within a step, or layer by layer, and stay unset.

    Ours have ended before their request is scheduled, so its Mamba state is copied after them.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Or each rank would move all of the node's memory to its own NUMA node, as it starts.
        binding = sys.modules.get("vllm_ascend.cpu_binding")
        if keep_pages := getattr(binding, "register_pinned_host_memory", None):
            keep_pages()

    def drain_queued_saves(self) -> None:
        """The worker is about to cut its transfer engines' connections."""
        self._wait_for_copies()

    @abstractmethod
    def _wait_for_copies(self) -> None:
        """Return once this worker has no copy in flight."""


def order_fields(layer: object) -> dict[str, str]:
    """On a worker: what decides a layer's byte order on an NPU, beyond its spec and its backend.

    vllm-ascend swaps a quantised layer's kernel, and picks its order by the chip and the role.
    """
    from vllm_ascend.utils import get_ascend_device_type

    kernel = getattr(layer, "impl", None)
    flags = {flag: str(bool(getattr(kernel, flag, False))) for flag in ORDER_FLAGS}
    return flags | {"kernel": type(kernel).__name__, "chip": get_ascend_device_type().name}


def head_axes(
    spec: "KVCacheSpec", tensors: Sequence[object], total: int, layer: Any
) -> list[ShardedAxis] | None:
    """Where the heads lie in a layer that comes as several tensors. None if that is not certain."""
    if layer is None or layer.get_attn_backend().__name__ not in PLAIN_BACKENDS:
        return None
    # An int8 cache has these very shapes, and is in the NZ order.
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
        axes.append(ShardedAxis(dims[0], ((spec.num_kv_heads, total),)))
    return axes
