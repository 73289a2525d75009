"""The one budget for memory that eviction cannot free, so that saves and fetches always have room.

    Pins and keeps                                               1/2 of the memory
    Those, with promises, holds and outgoing pages in transit    3/4
    All of those, with incoming pages in transit                 7/8

A lease for one copy is outside the budget: it is the work that the budget leaves room for.
"""

import numpy as np

from ascend_store.node.memory.index import column


class UnevictableBudget:
    """Counts each page once, however many reasons it has to stay."""

    def __init__(self, capacity_bytes: int, max_pages: int) -> None:
        self.max_pinned_bytes = capacity_bytes // 2
        """Pins last for hours, so they leave a part of the budget to hand-overs and holds."""
        self.max_bytes = capacity_bytes * 3 // 4
        self._max_bytes_with_incoming = capacity_bytes * 7 // 8
        self.used_bytes = 0
        self._refcounts = column(max_pages + 1, np.int32).data

    @property
    def free_bytes(self) -> int:
        return self.max_bytes - self.used_bytes

    @property
    def free_bytes_for_incoming(self) -> int:
        """Two nodes that had spent their budgets on pages for each other would otherwise wait."""
        return self._max_bytes_with_incoming - self.used_bytes

    def covers(self, row: int) -> bool:
        return bool(self._refcounts[row])

    def charge(self, row: int, size_bytes: int, sign: int) -> None:
        """Add (+1) or remove (-1) one reason why the page in this row cannot be evicted."""
        before = self._refcounts[row]
        self._refcounts[row] = before + sign
        if not before or not before + sign:
            self.used_bytes += sign * size_bytes
