"""The hash table from a page's key to its row, stored in flat numpy columns.

A dict of a million objects would stall the node at every garbage collection and every resize. These
columns have their full size from the start, and the kernel backs them only as rows come into use.
"""

import mmap
from array import array
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ascend_store.core.pages import KEY_BYTES
from ascend_store.node.memory.integrity import require
from ascend_store.protocol import wire

Rows = NDArray[np.int32]
Keys = NDArray[np.uint64]
"""Page keys as an array of shape (n, 2): the low and the high 64 bits of each key.

Keys are uniformly random, so the low word serves as the hash.
"""

NONE = 0
"""The row number that stands for a missing page.

Rows count from 1, so that zeroed memory is an empty index.
"""


def column(length: int, dtype: DTypeLike) -> NDArray[Any]:
    """Return an array of zeros that takes no physical memory until it is written.

    The array is an anonymous mapping, because `np.zeros` would request huge pages, and then a
    single write would allocate a whole huge page.
    """
    size = length * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype)


def unpack(packed: bytes, limit: int = wire.MAX_KEYS) -> Keys:
    """Return concatenated page keys as an (n, 2) array of 64-bit words, without copying them.

    Raise `ProtocolError` if the length is not a whole number of keys, or exceeds `limit` keys.
    """
    return np.frombuffer(packed, np.uint64, 2 * wire.count_keys(packed, limit)).reshape(-1, 2)


def select_keys(packed: bytes, chosen: NDArray[np.bool_]) -> bytes:
    """Return the packed keys for which `chosen` is true."""
    return np.frombuffer(packed, f"V{KEY_BYTES}")[chosen].tobytes()


class PageIndex:
    """A hash table with separate chaining, and one column for each property of a page.

        _bucket_head[low & mask] -> row -> _next[row] -> ... -> NONE

    `find` looks up many keys at once with numpy. Rows are added and removed one at a time.
    """

    def __init__(self, max_pages: int) -> None:
        self.max_pages = max_pages
        self.offset: NDArray[np.int64] = column(max_pages + 1, np.int64)
        """For each row, the byte offset at which its page starts in the shared memory."""
        self.class_number: NDArray[np.int32] = column(max_pages + 1, np.int32)
        """For each row, the number of its page's `PageClass`, or 0 if the row is free."""
        self.stored_at: NDArray[np.float64] = column(max_pages + 1, np.float64)
        """When an engine saved each page, in Unix seconds."""
        self.used_at: NDArray[np.float32] = column(max_pages + 1, np.float32)
        """When each page was last used, in seconds since the node started."""
        self.ranked_by: NDArray[np.uint8] = column(max_pages + 1, np.uint8)
        """For each row, the number of the tenant whose eviction order contains the page. It is 0 if
        the page cannot be evicted, because it is retained or in transit.
        """
        self.refcount: NDArray[np.int32] = column(max_pages + 1, np.int32)
        """Each page's refcount: the clients' leases, plus the node's fetches and write-backs."""
        self.is_present: NDArray[np.bool_] = column(max_pages + 1, np.bool_)
        """For each row, whether all shards of its page are written. Until then it cannot hit."""
        self._mask = (1 << max_pages.bit_length()) - 1
        self._bucket_head: Rows = column(self._mask + 1, np.int32)
        self._next: Rows = column(max_pages + 1, np.int32)
        self._low: Keys = column(max_pages + 1, np.uint64)
        self._high: Keys = column(max_pages + 1, np.uint64)
        self._parent_low: Keys = column(max_pages + 1, np.uint64)
        self._parent_high: Keys = column(max_pages + 1, np.uint64)
        self._free_rows = array("i")
        self.num_rows = 0
        """The highest row that has ever been used."""

    def __len__(self) -> int:
        return self.num_rows - len(self._free_rows)

    def find(self, keys: Keys) -> Rows:
        """Return the row of each key, or `NONE` for a key that is not in the index.

        This also finds pages that still lack shards, have expired or have been invalidated.
        """
        low, high = keys[:, 0], keys[:, 1]
        found = np.zeros(len(keys), np.int32)
        rows = self._bucket_head.take(low.view(np.int64) & self._mask)
        pending = np.flatnonzero(rows)
        rows = rows[pending]
        while len(pending):
            match = (self._low.take(rows) == low[pending]) & (
                self._high.take(rows) == high[pending]
            )
            found[pending[match]] = rows[match]
            rows = self._next.take(rows)
            has_next = (rows != NONE) & ~match
            pending, rows = pending[has_next], rows[has_next]
        return found

    def keys(self, rows: Rows) -> Keys:
        return _paired(self._low, self._high, rows)

    def parents(self, rows: Rows) -> Keys:
        """Return the key of each page's parent, or zeros for the head of a chain.

        The index stores keys and not rows, because a page can outlive its parent.
        """
        return _paired(self._parent_low, self._parent_high, rows)

    def parent_row(self, row: int) -> int:
        """Return the row of one page's parent, or `NONE` if no row has the parent's key."""
        return self.get(self._parent_low.item(row), self._parent_high.item(row))

    def set_parent(self, row: int, low: int, high: int) -> None:
        self._parent_low[row], self._parent_high[row] = low, high

    def first_word(self, row: int) -> int:
        """Return the low 64 bits of the key of the page in this row."""
        return self._low.item(row)

    def get(self, low: int, high: int) -> int:
        """Return the row of the key with these low and high 64 bits, or `NONE` if it is absent."""
        row = self._bucket_head.item(low & self._mask)
        while row and (self._low.item(row) != low or self._high.item(row) != high):
            row = self._next.item(row)
        return row

    def add(self, low: int, high: int, offset: int, class_number: int) -> int:
        """Insert a key and return its row. The key must be new, and the index must not be full."""
        if not self._free_rows:
            self.num_rows += 1
            self._free_rows.append(self.num_rows)
        row, bucket = self._free_rows.pop(), low & self._mask
        self._low[row], self._high[row] = low, high
        self.offset[row], self.class_number[row] = offset, class_number
        self._next[row], self._bucket_head[bucket] = self._bucket_head[bucket], row
        return row

    def unlink(self, row: int) -> tuple[int, int]:
        """Remove a row's key from the hash table, so that it is no longer found, and return the
        key's low and high 64 bits. The row cannot be reused for another page until `free` is
        called.
        """
        low = self._low.item(row)
        links, at = self._bucket_head, low & self._mask
        while links.item(at) != row:
            links, at = self._next, links.item(at)
        links[at] = self._next.item(row)
        self.is_present[row], self.ranked_by[row] = False, 0
        return low, self._high.item(row)

    def free(self, row: int) -> None:
        """Make a row available for another page. `unlink` must have removed its key before."""
        self.class_number[row] = 0
        self._free_rows.append(row)

    def rows_in_use(self) -> list[int]:
        """Return every row that is not free, in ascending order. This scans the whole index."""
        rows: list[int] = self.class_number[: self.num_rows + 1].nonzero()[0].tolist()
        return rows

    def check_integrity(self, unlinked: set[int]) -> None:
        """Raise `IntegrityError` unless used rows are found by key, and free rows are blank.

        `unlinked` has the rows of dropped pages that are still leased. No key may find those.
        """
        in_use = self.rows_in_use()
        require(
            sorted([*in_use, *self._free_rows]) == list(range(1, self.num_rows + 1)),
            "the index's free list does not consist of exactly the rows without a page class",
        )
        for row in self._free_rows:
            is_blank = not (self.is_present.item(row) or self.ranked_by.item(row))
            require(is_blank and not self.refcount.item(row), f"free row {row} is still in use")
        for row in in_use:
            is_found = self.get(self._low.item(row), self._high.item(row)) == row
            if row in unlinked:
                require(not is_found, f"row {row} was dropped, but its key still finds it")
            else:
                require(is_found, f"the key of row {row} does not find that row")


def _paired(low: Keys, high: Keys, rows: Rows) -> Keys:
    keys = np.empty((len(rows), 2), np.uint64)
    keys[:, 0], keys[:, 1] = low.take(rows), high.take(rows)
    return keys
