"""Which shards are on disk, and when each page was last used. No I/O, and no lock.

A dict of two million names takes 400 MB, and stalls when it grows. Here a shard is a line of text
in one of a fixed number of buckets, `page/suffix row size`, and a page is a row in flat arrays. The
collector sees none of it. A use only writes the page's stamp: the order is worked out on demand.

Pages go by the grade that the node's `EvictionScores` gives them at their age, and then by their stamps.
A use gives the best grades until the node says more. So a value that it never grades, such as the
record of an invalidation, outlasts every page that was used before it.
"""

from array import array
from collections.abc import Container, Sequence

import numpy as np
from numpy.typing import NDArray

from ascend_store.protocol.eviction_scores import (
    BAND_OF,
    EDGES,
    NUM_BANDS,
    PLAIN_WORTH,
    EvictionScores,
    grades,
)

_MASK = (1 << 18) - 1
_FREE = (1 << 63) - 1
"""The stamp of a row that has no page."""
_QUEUE_LENGTH = 1024
_MAX_RANKED = 1 << 17
_GRADE = 1 << 53
"""In nanoseconds, a hundred days."""
_BEST, _PLAIN = grades(np.zeros(NUM_BANDS)), grades(PLAIN_WORTH[EDGES[:-1]])


def page_of(key: str) -> str:
    return key[: key.rfind("-") + 1] or key


class DiskIndex:
    def __init__(self) -> None:
        self.used_bytes = 0
        self.num_shards = 0
        self._buckets: NDArray[np.object_] = np.full(_MASK + 1, "", object)
        self._bucket_of = array("i")
        self._stamps = array("q")
        self._asked_at, self._grades = array("q"), bytearray()
        self._now = self._num_rankings = 0
        self._free_rows = array("i")
        self._queue: list[tuple[int, int]] = []
        """Stamps and rows of the coldest pages, coldest last. One used since is passed over."""

    def __contains__(self, key: str) -> bool:
        page = page_of(key)
        return _start(key, page) in self._buckets.item(hash(page) & _MASK)

    def use(self, keys: Sequence[str], stamp: int) -> list[bool]:
        """Whether each is here. The first gets this stamp, and each of the others one less."""
        found, bucket, stamps = [], self._buckets.item, self._stamps
        for i, key in enumerate(reversed(keys), stamp - len(keys) + 1):
            cut = key.rfind("-") + 1 or len(key)
            page = key[:cut]
            _, here, rest = bucket(hash(page) & _MASK).partition(f"\n{page}/{key[cut:]} ")
            if here:
                stamps[row := int(rest[:8], 16)] = i
                self._grade(row, _BEST, self._now)
            found.append(here != "")
        return found[::-1]

    def add(self, key: str, size_bytes: int, stamp: int, is_new: bool = True) -> None:
        """The key must not be here. Its page keeps the latest stamp of its shards."""
        page = page_of(key)
        number = hash(page) & _MASK
        if (row := self._row(page)) is None:
            if not self._free_rows:
                self._free_rows.append(len(self._stamps))
                self._stamps.append(_FREE)
                self._bucket_of.append(0)
                self._asked_at.append(0)
                self._grades += _PLAIN
            row = self._free_rows.pop()
            self._bucket_of[row], self._stamps[row] = number, stamp
        self._stamps[row] = max(self._stamps[row], stamp)
        self._grade(row, *((_BEST, self._now) if is_new else (_PLAIN, 0)))
        self._buckets[number] += f"{_start(key, page)}{row:08x} {size_bytes:x}"
        self.used_bytes += size_bytes
        self.num_shards += 1
        if self._queue and stamp < self._queue[0][0]:
            self._queue.clear()

    def grade(self, keys: dict[int, str], outlook: EvictionScores) -> None:
        """A key of some of its pages, by their places in it."""
        self._now = max(self._now, outlook.now)
        for i, key in keys.items():
            if (row := self._row(page_of(key))) is not None:
                self._grade(row, outlook.grades[i * NUM_BANDS : (i + 1) * NUM_BANDS], self._now)

    def discard(self, key: str) -> None:
        page = page_of(key)
        number = hash(page) & _MASK
        before, here, rest = self._buckets.item(number).partition(_start(key, page))
        if not here:
            return
        line, newline, after = rest.partition("\n")
        row, size_bytes = (int(field, 16) for field in line.split())
        self._buckets[number] = before + newline + after
        self.used_bytes -= size_bytes
        self.num_shards -= 1
        if self._row(page) is None:
            self._stamps[row] = _FREE
            self._grade(row, bytes(NUM_BANDS), 0)  # or its warmth would overflow
            self._free_rows.append(row)

    def page_bytes(self, page: str) -> int:
        return sum(self._shards(self._row(page)).values())

    def page(self, row: int) -> tuple[list[str], int]:
        """The keys and the stamp of the page that is in this row now."""
        return list(self._shards(row)), self._stamps[row]

    def coldest(self, spared: Container[str]) -> list[str]:
        """The keys of the coldest page that is not spared, if there is one."""
        while self._queue and self._stamps[self._queue[-1][1]] != self._queue[-1][0]:
            self._queue.pop()
        length = min(_QUEUE_LENGTH, len(self._stamps) // 64 + 16)  # or it would go stale
        while True:
            for stamp, row in reversed(self._queue):
                if self._stamps[row] == stamp:
                    keys = list(self._shards(row))
                    if page_of(keys[0]) not in spared:
                        return keys
            if length > 4 * max(len(self._stamps), _QUEUE_LENGTH):
                return []
            self._queue = self._rank(length)
            length *= 2

    def used_since(self, stamp: int) -> NDArray[np.intp]:
        """Rows, the most recent first."""
        stamps = np.frombuffer(self._stamps, np.int64)
        rows = np.flatnonzero((stamps > stamp) & (stamps != _FREE))
        return rows[np.argsort(-stamps[rows])]

    def _rank(self, length: int) -> list[tuple[int, int]]:
        """About so many of the coldest pages. A sample sets the bar, to save sorting them all."""
        stamps = np.frombuffer(self._stamps, np.int64)
        stride = len(stamps) // 65536 + 1
        sample, place = self._warmth(slice(None, None, stride)), length // stride
        bar = np.partition(sample, place)[place] if place < len(sample) else _FREE
        # A look at each grade takes long, so a large disk has a stripe of its rows ranked in turn.
        step = len(stamps) // _MAX_RANKED + 1 if self._now else 1
        self._num_rankings += 1
        first = self._num_rankings % step
        warmth = self._warmth(slice(first, None, step))
        places = np.flatnonzero(warmth <= min(bar, _FREE - 1))
        rows = places[np.argsort(-warmth[places])][-2 * length :] * step + first
        return list(zip(stamps[rows].tolist(), rows.tolist(), strict=True))

    def _grade(self, row: int, by_band: bytes, asked_at: int) -> None:
        self._grades[row * NUM_BANDS : (row + 1) * NUM_BANDS] = by_band
        self._asked_at[row] = asked_at

    def _warmth(self, rows: slice) -> NDArray[np.int64]:
        stamps = np.frombuffer(self._stamps, np.int64)[rows]
        if not self._now:
            return stamps
        ages = self._now - np.frombuffer(self._asked_at, np.int64)[rows]
        table = np.frombuffer(self._grades, np.uint8).reshape(-1, NUM_BANDS)[rows]
        steps = table[np.arange(len(ages)), BAND_OF.take(ages, mode="clip")]
        return stamps + steps.astype(np.int64) * _GRADE

    def _row(self, page: str) -> int | None:
        _, here, rest = self._buckets.item(hash(page) & _MASK).partition(f"\n{page}/")
        return int(rest.split(" ", 2)[1], 16) if here else None

    def _shards(self, row: int | None) -> dict[str, int]:
        if row is None:
            return {}
        fields = iter(self._buckets.item(self._bucket_of[row]).split())
        return {
            name.replace("/", ""): int(size, 16)
            for name, its_row, size in zip(fields, fields, fields, strict=True)
            if int(its_row, 16) == row
        }


def _start(key: str, page: str) -> str:
    return f"\n{page}/{key[len(page) :]} "
