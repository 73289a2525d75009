"""What vllm-ascend's model runner expects of a connector, and the tensors that it hands over."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ascend_store.worker.layout import Axis

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheSpec


class AscendHooks:
    pass


def head_axes(
    config: "VllmConfig", spec: "KVCacheSpec", tensors: Sequence[object], total: int
) -> list[Axis] | None:
    """Where the heads lie in a layer that comes as several tensors. None if that is not certain."""
    return None
