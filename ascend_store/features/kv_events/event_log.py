"""The latest pages to come to a tier or leave it, numbered so that a reader can see a gap."""

import secrets
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ascend_store.core.pages import KEY_BYTES, PageOwner, Tier
from ascend_store.core.reasons import Reason
from ascend_store.node.memory.index import column
from ascend_store.node.plugins import NodeObserver

NUM_LOGGED_EVENTS = 1 << 17


class PageEvent(NamedTuple):
    sequence: int
    key: bytes
    parent: bytes
    stored_at: float
    at: float
    tier: Tier
    owner: PageOwner | None
    reason: Reason | None
    """None if the page was stored."""
    size_bytes: int


class PageEventLog(NodeObserver):
    """A ring. A reader keeps its own place, so that a slow one costs the node nothing."""

    def __init__(self, clock: Callable[[], float], size: int = NUM_LOGGED_EVENTS) -> None:
        self.stream_id = secrets.token_hex(8)
        self.sequence = 0
        """Of the latest."""
        self._clock, self._size = clock, size
        self._keys, self._parents = (column(size * KEY_BYTES, np.uint8).data for _ in range(2))
        self._stored_at, self._at = column(size, float), column(size, float)
        self._labels: NDArray[Any] = np.empty(size, object)
        """The rest of an event's fields."""

    def on_pages_stored(
        self,
        tier: Tier,
        keys: bytes,
        origin: PageOwner | None,
        parents: bytes = b"",
        size_bytes: int = 0,
        stored_at: ArrayLike = 0,
    ) -> None:
        self._append(keys, parents, stored_at, _shared((tier, origin, None, size_bytes)))

    def on_pages_removed(
        self, tier: Tier, keys: bytes, reason: Reason, origin: PageOwner | None = None
    ) -> None:
        self._append(keys, b"", 0, _shared((tier, origin, reason, 0)))

    def after(self, sequence: int, limit: int) -> list[PageEvent]:
        """The earliest that are still known, which after a gap do not start at the next."""
        first = max(sequence, self.sequence - self._size)
        return list(map(self._event, range(first, min(first + limit, self.sequence))))

    def _event(self, number: int) -> PageEvent:
        slot = number % self._size
        place = slice(slot * KEY_BYTES, (slot + 1) * KEY_BYTES)
        keys = self._keys[place].tobytes(), self._parents[place].tobytes()
        times = self._stored_at.item(slot), self._at.item(slot)
        return PageEvent(number + 1, *keys, *times, *self._labels[slot])

    def _append(self, keys: bytes, parents: bytes, stored_at: ArrayLike, label: object) -> None:
        start, count = self.sequence % self._size, len(keys) // KEY_BYTES
        if (room := self._size - start) < count:
            cut, times = room * KEY_BYTES, np.broadcast_to(stored_at, count)
            self._append(keys[:cut], parents[:cut], times[:room], label)
            self._append(keys[cut:], parents[cut:], times[room:], label)
            return
        slots = slice(start, start + count)
        place = slice(slots.start * KEY_BYTES, slots.stop * KEY_BYTES)
        self._keys[place], self._parents[place] = keys, parents or bytes(len(keys))
        self._stored_at[slots], self._at[slots] = stored_at, self._clock()
        self._labels[slots].fill(label)
        self.sequence += count


@lru_cache(4096)
def _shared(label: object) -> object:
    """A tuple for each event would stop the node for the collector."""
    return label
