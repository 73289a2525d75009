"""The one budget for memory that eviction cannot free, so that saves and fetches always have room.

    What is counted                                                     Limit
    Pins and keeps                                                      1/2 of the memory
    The above, plus holds, reservations and outgoing pages in transit   3/4
    The above, plus incoming pages in transit                           7/8

The lease for a single copy is not counted, because such copies are what the room is left for.
"""

import numpy as np

from ascend_store.node.memory.index import column


class UnevictableBudget:
    """Counts the bytes of the pages that are retained, reserved for a load, or in transit.

    A page counts once, even if several of these reasons apply to it.
    """

    def __init__(self, capacity_bytes: int, max_pages: int) -> None:
        self.max_retained_bytes = capacity_bytes // 2
        """The limit on the pages of all pins and keeps. They last for hours, so they must leave
        part of the budget to holds and reservations."""
        self.max_bytes = capacity_bytes * 3 // 4
        self._max_bytes_with_incoming = capacity_bytes * 7 // 8
        self.used_bytes = 0
        self._refcounts = column(max_pages + 1, np.int32).data

    @property
    def free_bytes(self) -> int:
        return self.max_bytes - self.used_bytes

    @property
    def free_bytes_for_incoming(self) -> int:
        """The bytes of the budget that are left for pages that a P/D transfer fetches from another
        node.

        Such pages have a higher limit than all other unevictable pages. With a single limit, two
        nodes that had each filled their budget with pages waiting for the other could not fetch
        them, and would deadlock.
        """
        return self._max_bytes_with_incoming - self.used_bytes

    def covers(self, row: int) -> bool:
        """Return whether the page in this row of the index already counts toward the budget."""
        return bool(self._refcounts[row])

    def charge(self, row: int, size_bytes: int, sign: int) -> None:
        """Record that the page in this row has gained (`sign` is +1) or lost (-1) one reason to be
        unevictable, such as a pin or a reservation. Its `size_bytes` count toward the budget while
        it has at least one such reason.
        """
        before = self._refcounts[row]
        self._refcounts[row] = before + sign
        if not before or not before + sign:
            self.used_bytes += sign * size_bytes
