"""The latest pages to come to a tier or leave it, numbered so that a reader can see a gap."""

import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ascend_store.core.pages import KEY_BYTES, Origin, Tier
from ascend_store.core.reasons import Reason
from ascend_store.node.index import column

_KEY = np.dtype(f"V{KEY_BYTES}")
NO_PARENT = bytes(KEY_BYTES)
_RECORD = np.dtype(
    [("key", _KEY), ("parent", _KEY), ("size", np.int64), ("stored_at", float), ("at", float)]
)


class Event(NamedTuple):
    sequence: int
    key: bytes
    parent: bytes
    size_bytes: int
    stored_at: float
    at: float
    tier: Tier
    origin: Origin | None
    reason: Reason | None
    """None if the page was stored."""


class Events:
    """A ring. A reader keeps its own place, so that a slow one costs the node nothing."""

    def __init__(self, clock: Callable[[], float], size: int = 1 << 17) -> None:
        self.stream_id = secrets.token_hex(8)
        self.sequence = 0
        """Of the latest."""
        self.on_removed: list[Callable[[Tier, bytes, Origin | None], None]] = []
        """Told of packed keys, perhaps in the middle of a write: they must change no page."""
        self._clock = clock
        self._records = column(size, _RECORD)
        self._labels: NDArray[Any] = np.empty(size, object)
        """A batch shares one tuple of tier, origin and reason."""

    def stored(
        self,
        tier: Tier,
        keys: bytes,
        origin: Origin | None,
        parents: bytes = b"",
        size_bytes: int = 0,
        stored_at: ArrayLike = 0,
    ) -> None:
        """`parents` has a key for each page, or `NO_PARENT`."""
        records = self._new(keys)
        records["size"], records["stored_at"] = size_bytes, stored_at
        if parents:
            records["parent"] = np.frombuffer(parents, _KEY)
        self._append(records, (tier, origin, None))

    def removed(
        self, tier: Tier, keys: bytes, reason: Reason, origin: Origin | None = None
    ) -> None:
        self._append(self._new(keys), (tier, origin, reason))
        for listener in self.on_removed:
            listener(tier, keys, origin)

    def after(self, sequence: int, limit: int) -> list[Event]:
        """The earliest that are still known, which after a gap do not start at the next."""
        first = max(sequence, self.sequence - len(self._records)) + 1
        numbers = np.arange(first, min(first + limit, self.sequence + 1))
        slots = (numbers - 1) % len(self._records)
        columns = numbers.tolist(), self._records[slots].tolist(), self._labels[slots]
        return [Event(n, *record, *label) for n, record, label in zip(*columns, strict=True)]

    def _new(self, keys: bytes) -> NDArray[Any]:
        records = np.zeros(len(keys) // KEY_BYTES, _RECORD)
        records["key"], records["at"] = np.frombuffer(keys, _KEY), self._clock()
        return records

    def _append(self, records: NDArray[Any], label: object) -> None:
        while len(records):
            start = self.sequence % len(self._records)
            count = min(len(records), len(self._records) - start)
            self._records[start : start + count] = records[:count]
            self._labels[start : start + count].fill(label)
            self.sequence += count
            records = records[count:]
