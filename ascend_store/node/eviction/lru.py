"""The setting `eviction = lru`."""

from collections.abc import Iterator

import numpy as np

from ascend_store.node.eviction.base import HEAD, EvictionPolicy, TenantEvictor
from ascend_store.node.memory.index import NONE, Rows, column


class LruPolicy(EvictionPolicy):
    def new_evictor(self) -> TenantEvictor:
        return LruEvictor(self.index.max_pages)

    def demote(self, policy: TenantEvictor, rows: Rows) -> None:
        for row in rows.tolist():
            policy.remove(row)
            policy.add(row, NONE)


class LruEvictor:
    """Least recently used, and of one chain the tail first: a page is no use without its parent.

    A chain is saved piece by piece from its head, so a new page is not the most recent. It ranks
    just below its parent. That also stops a prompt larger than the pool from evicting its own head.
    """

    def __init__(self, max_pages: int) -> None:
        # A ring through row 0, which is hotter than the hottest page and colder than the coldest.
        self._hotter: Rows = column(max_pages + 1, np.int32)
        self._colder: Rows = column(max_pages + 1, np.int32)

    def add(self, row: int, parent: int) -> None:
        above = 0 if parent == HEAD else self._hotter.item(0) if parent == NONE else parent
        self._link(row, row, above)

    def use(self, rows: Rows) -> None:
        if not len(rows):
            return
        # A chain mostly lies in order already, so move it in stretches, the last one first.
        breaks = np.flatnonzero(self._colder[rows[:-1]] != rows[1:])
        firsts, lasts = rows[np.append(0, breaks + 1)], rows[np.append(breaks, -1)]
        for first, last in zip(firsts[::-1].tolist(), lasts[::-1].tolist(), strict=True):
            self._unlink(first, last)
            self._link(first, last, 0)

    def remove(self, row: int) -> None:
        self._unlink(row, row)

    def victims(self, parent: int) -> Iterator[int]:
        row = NONE if parent == NONE else self._hotter.item(0)
        while row not in (NONE, parent):
            following = self._hotter.item(row)
            yield row
            row = following

    def _link(self, first: int, last: int, above: int) -> None:
        below = self._colder.item(above)
        self._colder[above], self._hotter[first] = first, above
        self._colder[last], self._hotter[below] = below, last

    def _unlink(self, first: int, last: int) -> None:
        above, below = self._hotter.item(first), self._colder.item(last)
        self._colder[above], self._hotter[below] = below, above
