"""The disk tier's index: which shards exist, and in what order to evict their pages.

The index does no I/O and takes no lock.

A dict of two million names takes 400 MB, and stalls when it grows. So each shard is a line of text,
`page/suffix row size`, in one of a fixed number of string buckets, and each page is a row in flat
arrays. The garbage collector tracks none of this.

A page's *stamp* is the time of its last use in nanoseconds. Its *grade* is its eviction score as
one byte, which the node supplies for each band of ages in `EvictionScores`. The page with the
lowest priority is evicted first:

  priority = grade at the page's current age * _GRADE_NS + stamp

A use only updates the page's row, and the order is computed when a page must be evicted. A use also
gives the page the best grades until the node sends its scores. So a value that the node never
scores, such as an invalidation record, outlasts every page that was used before it.
"""

from array import array
from collections.abc import Container, Sequence

import numpy as np
from numpy.typing import NDArray

from ascend_store.protocol.eviction_scores import (
    AGE_BAND_EDGES,
    AGE_BAND_OF,
    LRU_LOG_SCORES,
    NUM_AGE_BANDS,
    EvictionScores,
    grades,
)

_BUCKET_MASK = (1 << 18) - 1
_FREE = (1 << 63) - 1
"""The value in `_stamps`, in place of a last-use time, that marks a row as having no page."""
_QUEUE_LENGTH = 1024
_MAX_RANKED = 1 << 17
_GRADE_NS = 1 << 53
"""The eviction priority that one step of a page's grade (its quantized score) is worth. It equals
about a hundred days of recency, so the last-use time only breaks ties between grades.
"""
_MAX_GRADES, _LRU_GRADES = (
    grades(np.zeros(NUM_AGE_BANDS)),
    grades(LRU_LOG_SCORES[AGE_BAND_EDGES[:-1]]),
)


def page_of(key: str) -> str:
    """Return the part of a shard's name that all shards of its page share."""
    return key[: key.rfind("-") + 1] or key


class DiskIndex:
    """Maps each shard's name to its size and page, and orders the pages for eviction."""

    def __init__(self) -> None:
        self.used_bytes = 0
        self.num_shards = 0
        self._buckets: NDArray[np.object_] = np.full(_BUCKET_MASK + 1, "", object)
        self._bucket_of = array("i")
        self._stamps = array("q")
        self._graded_at, self._grades = array("q"), bytearray()
        self._now = self._num_rankings = 0
        self._free_rows = array("i")
        self._queue: list[tuple[int, int]] = []
        """The next pages to evict, as (last-use time, row) pairs. The last element is evicted
        first.

        An entry is skipped if its page has been used since, so that its last-use time differs.
        """

    def __contains__(self, key: str) -> bool:
        page = page_of(key)
        return _line_prefix(key, page) in self._buckets.item(hash(page) & _BUCKET_MASK)

    def use(self, keys: Sequence[str], stamp: int) -> list[bool]:
        """Mark these shards as used, and return whether each one exists.

        The first key gets `stamp` as its last-use time, and each later key one nanosecond less, so
        that a prompt's pages are evicted from its end.
        """
        found, bucket, stamps = [], self._buckets.item, self._stamps
        for i, key in enumerate(reversed(keys), stamp - len(keys) + 1):
            cut = key.rfind("-") + 1 or len(key)
            page = key[:cut]
            _, here, rest = bucket(hash(page) & _BUCKET_MASK).partition(f"\n{page}/{key[cut:]} ")
            if here:
                stamps[row := int(rest[:8], 16)] = i
                self._set_grades(row, _MAX_GRADES, self._now)
            found.append(here != "")
        return found[::-1]

    def add(self, key: str, size_bytes: int, stamp: int, is_new: bool = True) -> None:
        """Add a shard that is not in the index, with the last-use time `stamp` in nanoseconds.

        A page's last-use time is the latest of its shards'. `is_new` is False for an existing file
        that was found by scanning the folder. Its page has no eviction score, so it is ranked by
        age alone.
        """
        page = page_of(key)
        number = hash(page) & _BUCKET_MASK
        if (row := self._row(page)) is None:
            if not self._free_rows:
                self._free_rows.append(len(self._stamps))
                self._stamps.append(_FREE)
                self._bucket_of.append(0)
                self._graded_at.append(0)
                self._grades += _LRU_GRADES
            row = self._free_rows.pop()
            self._bucket_of[row], self._stamps[row] = number, stamp
        self._stamps[row] = max(self._stamps[row], stamp)
        if is_new:
            self._set_grades(row, _MAX_GRADES, self._now)
        else:
            self._set_grades(row, _LRU_GRADES, 0)
        self._buckets[number] += f"{_line_prefix(key, page)}{row:08x} {size_bytes:x}"
        self.used_bytes += size_bytes
        self.num_shards += 1
        if self._queue and stamp < self._queue[0][0]:
            self._queue.clear()

    def grade(self, keys: dict[int, str], scores: EvictionScores) -> None:
        """Set the eviction scores of some pages. `keys` maps a page's index in `scores` to the name
        of one of its shards.
        """
        self._now = max(self._now, scores.now)
        for i, key in keys.items():
            if (row := self._row(page_of(key))) is not None:
                self._set_grades(
                    row, scores.grades[i * NUM_AGE_BANDS : (i + 1) * NUM_AGE_BANDS], self._now
                )

    def discard(self, key: str) -> None:
        """Remove a shard if it is in the index."""
        page = page_of(key)
        number = hash(page) & _BUCKET_MASK
        before, here, rest = self._buckets.item(number).partition(_line_prefix(key, page))
        if not here:
            return
        line, newline, after = rest.partition("\n")
        row, size_bytes = (int(field, 16) for field in line.split())
        self._buckets[number] = before + newline + after
        self.used_bytes -= size_bytes
        self.num_shards -= 1
        if self._row(page) is None:
            self._stamps[row] = _FREE
            self._set_grades(row, bytes(NUM_AGE_BANDS), 0)  # Otherwise its priority would overflow.
            self._free_rows.append(row)

    def shard_bytes(self, key: str) -> int:
        """Return the size with which a shard was added, or 0 if it is not in the index."""
        return self._shards(self._row(page_of(key))).get(key, 0)

    def page_bytes(self, page: str) -> int:
        return sum(self._shards(self._row(page)).values())

    def page(self, row: int) -> tuple[list[str], int]:
        """Return the shard names and the last-use time of the page that is currently in this row of
        the index's arrays.
        """
        return list(self._shards(row)), self._stamps[row]

    def coldest(self, spared: Container[str]) -> list[str]:
        """Return the shard names of the next page to evict, skipping the pages named in `spared`.
        The list is empty if no page can be evicted.
        """
        while self._queue and self._stamps[self._queue[-1][1]] != self._queue[-1][0]:
            self._queue.pop()
        # A queue that covered much of the disk would be stale before it was used up.
        length = min(_QUEUE_LENGTH, len(self._stamps) // 64 + 16)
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
        """Return the rows of the pages that were used after `stamp`, the most recent first."""
        stamps = np.frombuffer(self._stamps, np.int64)
        rows = np.flatnonzero((stamps > stamp) & (stamps != _FREE))
        return rows[np.argsort(-stamps[rows])]

    def _rank(self, length: int) -> list[tuple[int, int]]:
        """Return about `length` of the pages with the lowest eviction priority, as (last-use time,
        row) pairs. The page to evict first is at the end.

        To avoid sorting all pages, this estimates a cut-off priority from a sample, and sorts only
        the pages at or below it.
        """
        stamps = np.frombuffer(self._stamps, np.int64)
        stride = len(stamps) // 65536 + 1
        sample, place = self._priorities(slice(None, None, stride)), length // stride
        threshold = np.partition(sample, place)[place] if place < len(sample) else _FREE
        # Reading every grade is slow, so a large disk ranks a different stripe of rows each time.
        step = len(stamps) // _MAX_RANKED + 1 if self._now else 1
        self._num_rankings += 1
        first = self._num_rankings % step
        priorities = self._priorities(slice(first, None, step))
        places = np.flatnonzero(priorities <= min(threshold, _FREE - 1))
        rows = places[np.argsort(-priorities[places])][-2 * length :] * step + first
        return list(zip(stamps[rows].tolist(), rows.tolist(), strict=True))

    def _set_grades(self, row: int, by_band: bytes, graded_at: int) -> None:
        self._grades[row * NUM_AGE_BANDS : (row + 1) * NUM_AGE_BANDS] = by_band
        self._graded_at[row] = graded_at

    def _priorities(self, rows: slice) -> NDArray[np.int64]:
        stamps = np.frombuffer(self._stamps, np.int64)[rows]
        if not self._now:
            return stamps
        ages = self._now - np.frombuffer(self._graded_at, np.int64)[rows]
        table = np.frombuffer(self._grades, np.uint8).reshape(-1, NUM_AGE_BANDS)[rows]
        steps = table[np.arange(len(ages)), AGE_BAND_OF.take(ages, mode="clip")]
        return stamps + steps.astype(np.int64) * _GRADE_NS

    def _row(self, page: str) -> int | None:
        _, here, rest = self._buckets.item(hash(page) & _BUCKET_MASK).partition(f"\n{page}/")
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


def _line_prefix(key: str, page: str) -> str:
    return f"\n{page}/{key[len(page) :]} "
