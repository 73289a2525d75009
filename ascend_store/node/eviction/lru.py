"""Least-recently-used eviction, for the setting `eviction = lru`."""

from collections.abc import Iterator

import numpy as np

from ascend_store.node.eviction.base import HEAD, EvictionPolicy, TenantEvictor
from ascend_store.node.memory.index import NONE, Rows, column


class LruPolicy(EvictionPolicy):
    """Gives each tenant an LRU list. The lists share no state."""

    def new_evictor(self) -> TenantEvictor:
        return LruEvictor(self.index.max_pages)

    def demote(self, evictor: TenantEvictor, rows: Rows) -> None:
        for row in rows.tolist():
            evictor.remove(row)
            evictor.add(row, NONE)


class LruEvictor:
    """An LRU list that evicts each chain from its tail, because a page cannot hit without its
    parent, the page before it in the chain.

    A chain is saved in pieces from its head on, so plain LRU would evict the head first. A new page
    is therefore inserted as slightly less recently used than its parent. That also stops a prompt
    larger than the pool from evicting its own head. A page whose parent is not in memory is
    inserted as the least recently used.
    """

    def __init__(self, max_pages: int) -> None:
        # A doubly linked ring with row 0 as its sentinel. `_colder` follows the arrows:
        # 0 -> most recently used -> ... -> least recently used -> 0
        self._hotter: Rows = column(max_pages + 1, np.int32)
        self._colder: Rows = column(max_pages + 1, np.int32)

    def add(self, row: int, parent: int) -> None:
        hotter = 0 if parent == HEAD else self._hotter.item(0) if parent == NONE else parent
        self._link(row, row, hotter)

    def use(self, rows: Rows) -> None:
        if not len(rows):
            return
        # Most of a chain is already linked in order, so move whole segments, the last one first.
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

    def _link(self, first: int, last: int, hotter: int) -> None:
        """Insert the rows from `first` to `last`, which are already linked to each other, into the
        LRU list directly after the row `hotter`, on its less recently used side. A `hotter` of 0
        makes them the most recently used.
        """
        colder = self._colder.item(hotter)
        self._colder[hotter], self._hotter[first] = first, hotter
        self._colder[last], self._hotter[colder] = colder, last

    def _unlink(self, first: int, last: int) -> None:
        hotter, colder = self._hotter.item(first), self._colder.item(last)
        self._colder[hotter], self._hotter[colder] = colder, hotter
