"""Spends the disk's write budget on the pages that are most likely to be reused."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ascend_store.features.write_budget.budget import WriteBudget
from ascend_store.features.write_budget.ranking import ReuseRanking
from ascend_store.node.memory.index import Rows
from ascend_store.node.memory.memory_tier import MemoryTier
from ascend_store.node.tiers.write_back import WriteAdmission, WriteBack

_RATIONED_SHARE = 0.5
"""Every page is written for as long as this share of a day's budget is left."""
_RETAINED_SHARE = 0.05
"""Only pinned and kept pages may spend this last share of the budget."""


class BudgetAdmission(WriteAdmission):
    """Lets a page be written if enough of the budget is left for a page of its rank.

    Each page has a *floor*, below which it may not take the budget. The better its rank, the lower
    its floor:

        budget left   100% ........ 50% ......................... 5% .......... 0
        written         every page     fewer and fewer, by rank     pins and keeps

    So no threshold has to be tuned. The budget falls until the pages that still pass spend it just
    as fast as it is refilled.

    A page cannot hit without the pages before it, so those are written with it whatever their own
    rank.
    """

    def __init__(
        self,
        budget: WriteBudget,
        memory: MemoryTier,
        write_back: WriteBack,
        is_draining: Callable[[], bool],
    ) -> None:
        """Create the admission for the disk's `write_back`. While `is_draining` returns true, as at
        shutdown, every page is written, since it may otherwise be lost with the memory.
        """
        self._budget, self._memory, self._write_back = budget, memory, write_back
        self._is_draining = is_draining
        self._ranking = ReuseRanking(memory.eviction, budget.bytes_per_day or 1)
        self._has_rationed = False

    def on_written(self, size_bytes: int) -> None:
        self._budget.spend(size_bytes)

    def admit(self, rows: Rows) -> Rows:
        per_day = self._budget.bytes_per_day
        if per_day is None or self._is_draining():
            return rows
        store = self._memory.store
        available = self._budget.remaining_bytes() - self._write_back.backlog_bytes
        sizes = np.concatenate(
            [np.full(len(run), each.shape.size_bytes) for run, each in store.runs(rows)]
        )
        if available - sizes.sum() >= _RATIONED_SHARE * per_day:
            if not self._has_rationed:
                return rows  # No earlier page has been withheld either.
            floors = np.zeros(len(rows))
        else:
            self._has_rationed = True
            floors = per_day * self._floor_shares(rows, sizes)

        admitted: dict[int, None] = {}
        passes = available - sizes >= floors
        for row, floor in zip(rows[passes].tolist(), floors[passes].tolist(), strict=True):
            # Once a page has passed, its prefix may go below its floor. Otherwise the budget would
            # be spread over the beginnings of many prompts, and complete none.
            if available < floor:
                continue
            limit = min(floor, _RETAINED_SHARE * per_day)
            for each in self._unwritten_prefix(row, admitted):
                size_bytes = store.class_of(each).shape.size_bytes
                if available - size_bytes < limit:
                    return np.fromiter(admitted, np.int32)
                available -= size_bytes
                admitted[each] = None
        return np.fromiter(admitted, np.int32)

    def _floor_shares(self, rows: Rows, sizes: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the floor of each page, as a share of a day's budget."""
        index = self._memory.store.index
        keys = index.keys(rows)
        ranks = self._ranking.rank(keys, sizes)
        shares = _RATIONED_SHARE - ranks * (_RATIONED_SHARE - _RETAINED_SHARE)
        # A P/D transfer retains every page that it carries, which says nothing about their reuse.
        held_keys = self._memory.plugins.holds.held_keys
        for at in np.flatnonzero(index.ranked_by[rows] == 0).tolist():
            if keys[at].tobytes() not in held_keys:
                shares[at] = 0
        return shares

    def _unwritten_prefix(self, row: int, admitted: dict[int, None]) -> list[int]:
        """Return the page in `row` and the withheld pages just before it, in the prompt's order.
        The pages in `admitted` are left out.
        """
        index, is_withheld = self._memory.store.index, self._write_back.is_withheld
        prefix: dict[int, None] = {}  # A faulty client could make the parents form a cycle.
        while is_withheld.item(row) and index.is_present.item(row):
            if row in admitted or row in prefix:
                break
            prefix[row] = None
            row = index.parent_row(row)
        return list(reversed(prefix))
