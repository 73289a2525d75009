"""A log of the pages that were recently stored in a tier or removed from it."""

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
    """Records that one page was stored or removed."""

    sequence: int
    """The event's number. Numbers are consecutive from 1, so a reader can detect a gap."""
    key: bytes
    parent: bytes
    stored_at: float
    """When an engine saved the page, in Unix seconds, or 0 if that is not known."""
    happened_at: float
    tier: Tier
    owner: PageOwner | None
    reason: Reason | None
    """Why the page was removed, or None if it was stored."""
    size_bytes: int


class PageEventLog(NodeObserver):
    """A ring buffer of the latest events in which a page was stored in a tier or removed from one,
    for the WatchEvents RPC. Each reader tracks its own position, so a slow reader costs the node
    nothing.
    """

    def __init__(self, clock: Callable[[], float], size: int = NUM_LOGGED_EVENTS) -> None:
        self.stream_id = secrets.token_hex(8)
        self.sequence = 0
        """The number of the latest event."""
        self._clock, self._size = clock, size
        self._keys, self._parents = (column(size * KEY_BYTES, np.uint8).data for _ in range(2))
        self._stored_at, self._happened_at = column(size, float), column(size, float)
        self._labels: NDArray[Any] = np.empty(size, object)
        """For each event, the tuple (tier, owner, reason, size_bytes)."""

    def on_pages_stored(
        self,
        tier: Tier,
        keys: bytes,
        owner: PageOwner | None,
        parents: bytes = b"",
        size_bytes: int = 0,
        stored_at: ArrayLike = 0,
    ) -> None:
        self._append(keys, parents, stored_at, _intern((tier, owner, None, size_bytes)))

    def on_pages_removed(
        self, tier: Tier, keys: bytes, reason: Reason, owner: PageOwner | None = None
    ) -> None:
        self._append(keys, b"", 0, _intern((tier, owner, reason, 0)))

    def after(self, sequence: int, limit: int) -> list[PageEvent]:
        """Return up to `limit` events whose numbers are above `sequence`, oldest first.

        The log has a fixed size. If it has already dropped some of those events, the result starts
        at the oldest that is left.
        """
        first = max(sequence, self.sequence - self._size)
        return list(map(self._event, range(first, min(first + limit, self.sequence))))

    def _event(self, number: int) -> PageEvent:
        slot = number % self._size
        key_bytes = slice(slot * KEY_BYTES, (slot + 1) * KEY_BYTES)
        keys = self._keys[key_bytes].tobytes(), self._parents[key_bytes].tobytes()
        times = self._stored_at.item(slot), self._happened_at.item(slot)
        return PageEvent(number + 1, *keys, *times, *self._labels[slot])

    def _append(self, keys: bytes, parents: bytes, stored_at: ArrayLike, label: object) -> None:
        """Add an event for each page in `keys`. `label` is the tuple (tier, owner, reason,
        size_bytes), which all of these events share. A batch that passes the end of the ring buffer
        is added in two parts.
        """
        start, count = self.sequence % self._size, len(keys) // KEY_BYTES
        if (room := self._size - start) < count:
            cut, times = room * KEY_BYTES, np.broadcast_to(stored_at, count)
            self._append(keys[:cut], parents[:cut], times[:room], label)
            self._append(keys[cut:], parents[cut:], times[room:], label)
            return
        slots = slice(start, start + count)
        key_bytes = slice(slots.start * KEY_BYTES, slots.stop * KEY_BYTES)
        self._keys[key_bytes], self._parents[key_bytes] = keys, parents or bytes(len(keys))
        self._stored_at[slots], self._happened_at[slots] = stored_at, self._clock()
        self._labels[slots].fill(label)
        self.sequence += count


@lru_cache(4096)
def _intern(label: object) -> object:
    """Return one shared instance of this (tier, owner, reason, size_bytes) tuple. Keeping a
    separate tuple for each logged event would cause long garbage collection pauses.
    """
    return label
