"""Tells a prefix that several conversations share from one that a single conversation has."""

import zlib

import numpy as np

from ascend_store.core.pages import KEY_BYTES
from ascend_store.node.memory.index import Keys, column
from ascend_store.node.plugins import NodeObserver
from ascend_store.protocol import wire

_NUM_MARKS = 1 << 19
_LOW = (1 << 32) - 1
_FORK = 1
"""In a mark's low half, which otherwise stands for the request whose prompt ended there."""


class SharedPrefixTable(NodeObserver):
    """A prompt that goes on from where another ended is its next turn, if it is the first to do so.
    Any other way to meet an earlier prompt is a fork, and all before a fork is shared.

    Marks lie in a fixed table, over whatever was there. Each prompt that forks renews the mark.
    """

    def __init__(self) -> None:
        self._marks: Keys = column(_NUM_MARKS, np.uint64)

    def on_lookup_answered(
        self, engine: wire.EngineInfo | None, lookup: wire.LookupRequest, found: wire.LookupResult
    ) -> None:
        met, is_longer = found.num_seen * KEY_BYTES, found.num_seen * KEY_BYTES < len(lookup.prefix)
        own = zlib.crc32(lookup.request_id.encode()) | 2
        if met:
            slot, tag = _place(lookup.prefix[met - KEY_BYTES : met])
            mark = self._marks.item(slot) ^ tag
            if _FORK < mark <= _LOW and is_longer:
                self._marks[slot] = 0
            elif mark != own or not lookup.request_id:  # a request that queues asks again
                self._marks[slot] = tag | _FORK
        if is_longer:
            slot, tag = _place(lookup.prefix[-KEY_BYTES:])
            self._marks[slot] = tag | own

    def num_shared(self, keys: Keys) -> int:
        """Of a chain's leading keys."""
        marks = self._marks.take(keys[:, 0].view(np.int64) & (_NUM_MARKS - 1))
        is_fork: bytes = (marks == keys[:, 1] >> np.uint64(32) << np.uint64(32) | _FORK).tobytes()
        return is_fork.rfind(1) + 1


def _place(key: bytes) -> tuple[int, int]:
    words = memoryview(key).cast("Q")
    return words[0] & (_NUM_MARKS - 1), words[1] & ~_LOW
