"""A short memory of which prefixes have been asked for, to see where prompts fork."""

import struct

import numpy as np
from numpy.typing import NDArray

from ascend_store.node.memory.index import Keys, column

_KEY = struct.Struct("QQ")


class SeenPrefixFilter:
    """Stored pages cannot show a fork inside a page, nor any at all for a model of states alone.

    Each position leaves a tag in a fixed table, over whatever was there. A wrong answer costs one
    checkpoint saved in vain or not saved, and never a wrong hit.
    """

    def __init__(self, num_tags: int = 1 << 21) -> None:
        self._tags = column(num_tags, np.uint32)
        self._view = self._tags.data

    def record(self, keys: Keys) -> None:
        slots, tags = self._place(keys)
        self._tags[slots] = tags

    def has_first(self, keys: bytes) -> bool:
        low, high = _KEY.unpack_from(keys)
        return bool(self._view[low & (len(self._view) - 1)] == high & 0xFFFFFFFF | 1)

    def num_seen(self, keys: Keys, stride: int) -> int:
        """How many leading keys an earlier chain had too: found in strides, then key by key."""
        start = self._last_seen(keys[stride - 1 :: stride]) * stride
        return start + self._last_seen(keys[start : start + stride])

    def _last_seen(self, keys: Keys) -> int:
        slots, tags = self._place(keys)
        seen: bytes = (self._tags.take(slots) == tags).tobytes()
        return seen.rfind(1) + 1

    def _place(self, keys: Keys) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
        slots = keys[:, 0].view(np.int64) & (len(self._tags) - 1)
        return slots, keys[:, 1].astype(np.uint32) | np.uint32(1)
