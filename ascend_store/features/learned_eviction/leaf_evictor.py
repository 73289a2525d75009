"""Finds the page of least worth. Only a leaf may go, since a page is no use without its parent."""

from array import array
from bisect import insort
from collections import Counter
from collections.abc import Iterator
from math import inf
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ascend_store.node.eviction.base import HEAD
from ascend_store.node.memory.index import NONE, Rows, column

_SAMPLE = 1024
_SHORTLIST = 32
_MAX_STALENESS = 16
_MAX_AWAITED = 32
"""Each new page looks past these again, and a client may look up the whole pool."""
_SWEEPS = 8


class PageScorer(Protocol):
    """What a `LeafEvictor` needs of the learned policy, which all tenants share."""

    runs: NDArray[np.int64]
    """For each row, the number of the run of pages that it belongs to. A run has one score."""
    version: int
    """Grows whenever the scores have changed."""
    takes_orphans: bool
    """Whether the current save may store a page whose parent is not in the pool."""

    def worth(self, run: int) -> float:
        """Return the score of a run. The page with the lowest score is evicted first."""

    def worths(self, runs: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the score of each run."""

    def is_awaited(self, row: int) -> bool:
        """Return whether an engine is about to load this page."""

    def enter(self, row: int, parent: int) -> None:
        """Assign a newly added page to its run."""

    def leave(self, row: int) -> None:
        """Forget a page that has been removed."""

    def cut(self, run: int) -> None:
        """Record that a run has lost a page, or has been refused one."""

    def decline(self) -> None:
        """Count a new page whose score was too low to evict another page for it."""


class PrefixForest:
    """Every tenant's pages, by row."""

    def __init__(self, max_pages: int) -> None:
        self.parent, self.num_children, self.place, self.tenant = (
            column(max_pages + 1, np.int32).data for _ in range(4)
        )
        self.serial = column(max_pages + 1, np.int64).data
        """A parent is older than its child. If it is not, the row has been freed or reused."""
        self.num_pages_ever = self.num_tenants_ever = 0


class LeafEvictor:
    """One tenant's. A ranking looks at a sample of fixed size, and keeps the worst few of it."""

    def __init__(self, forest: PrefixForest, learned: PageScorer) -> None:
        forest.num_tenants_ever += 1
        self._forest, self._learned, self._tenant = forest, learned, forest.num_tenants_ever
        self._runs = learned.runs.data
        self._leaves = array("i")
        self._queue: list[tuple[float, int, int]] = []
        """Worth, run and row, the least first. A page may have changed since it was put here."""
        self._limit = inf
        """What was worth more than this was left out."""
        self._worths: dict[int, float] = {}
        self._version = self._num_rankings = 0

    def add(self, row: int, parent: int) -> None:
        forest = self._forest
        self._learned.enter(row, parent)
        forest.num_pages_ever += 1
        forest.serial[row], forest.tenant[row] = forest.num_pages_ever, self._tenant
        forest.num_children[row] = 0
        if parent <= NONE or forest.tenant[parent] != self._tenant or parent == row:
            parent = NONE
        else:
            forest.num_children[parent] += 1
        forest.parent[row] = parent
        if parent and forest.num_children[parent] == 1:
            self._replace(parent, row)
        else:
            forest.place[row] = len(self._leaves)
            self._leaves.append(row)

    def use(self, rows: Rows) -> None:
        """`LearnedPolicy.asked` has seen to it."""

    def remove(self, row: int) -> None:
        forest, parent = self._forest, self._parent(row)
        self._learned.leave(row)
        forest.tenant[row] = 0
        if not forest.num_children[row]:
            last = self._leaves.pop()
            if last != row:
                self._replace(row, last)
        if parent:
            forest.num_children[parent] -= 1
            if not forest.num_children[parent]:
                forest.place[parent] = len(self._leaves)
                self._leaves.append(parent)
                worth = self._worth(run := self._runs[parent])
                if worth <= self._limit and len(self._queue) < _SAMPLE:
                    insort(self._queue, (worth, run, parent))

    def victims(self, parent: int) -> Iterator[int]:
        learned, forest, runs = self._learned, self._forest, self._runs
        if parent == NONE and not learned.takes_orphans:
            learned.decline()
            return
        # Every tenant may be asked for its next victim, and a ranking for each would be too slow.
        if learned.version - self._version >= min(forest.num_tenants_ever, _MAX_STALENESS):
            self._version = learned.version
            self._queue.clear()
            self._worths.clear()
        bar = (inf, 0) if parent in (HEAD, NONE) else (self._worth(runs[parent]), runs[parent])
        passed: dict[int, None] = {parent: None}
        awaited: list[int] = []
        at = 0
        while True:
            if at >= len(self._queue):
                if not self._rank(passed):
                    break
                at = 0
            entry = _, run, row = self._queue[at]
            if forest.tenant[row] != self._tenant or forest.num_children[row] or runs[row] != run:
                del self._queue[at]
            elif entry > bar and not awaited:
                learned.cut(bar[1])
                learned.decline()
                return
            elif row in passed:
                at += 1
            elif len(awaited) < _MAX_AWAITED and learned.is_awaited(row):
                awaited.append(row)  # if this is worth less, the new page has earned room
                passed[row] = None
            else:
                learned.cut(run)
                yield row
                if forest.tenant[row] == self._tenant:
                    passed[row] = None
                else:
                    at = 0
        if not awaited and parent > NONE:
            learned.cut(bar[1])
        del passed[parent]
        yield from self._last_resorts(passed, awaited)

    def walk(self) -> Iterator[int]:
        """Each leaf with what then has no child left. A sweep takes about the worst of the rest."""
        learned, forest, leaves = self._learned, self._forest, np.array(self._leaves, np.int32)
        num_walked = column(len(learned.runs), np.int32).data
        for num_sweeps in range(_SWEEPS, 0, -1):
            if not len(leaves := leaves[leaves != NONE]):
                return
            stride = len(leaves) // _SAMPLE + 1
            sample = np.sort(learned.worths(learned.runs.take(leaves[::stride])))
            bar = sample[len(sample) // num_sweeps] if num_sweeps > 1 else inf
            for some in (leaves[at::stride] for at in range(stride)):
                worths = learned.worths(runs := learned.runs.take(some))
                order = np.lexsort((runs, worths))[: np.count_nonzero(worths <= bar)]
                rows, some[order] = some[order].tolist(), NONE
                for row in rows:
                    while row and num_walked[row] == forest.num_children[row]:
                        yield row
                        row = self._parent(row)
                        num_walked[row] += 1

    def _last_resorts(self, passed: dict[int, None], awaited: list[int]) -> Iterator[int]:
        """The leaves that a reader awaits, and the pages above those that have not gone."""
        forest, unyielded = self._forest, set(awaited)
        num_kept: Counter[int] = Counter()
        for row in [*awaited, *(row for row in passed if row not in unyielded)]:
            is_new = row in unyielded
            while row and forest.num_children[row] == num_kept[row]:
                parent = self._parent(row)
                if is_new:
                    yield row
                num_kept[parent] += forest.tenant[row] == self._tenant
                row, is_new = parent, True

    def _rank(self, passed: dict[int, None]) -> bool:
        """False if no leaf is left but these."""
        stride = len(self._leaves) // (_SAMPLE + 4 * len(passed)) + 1
        self._num_rankings += 1
        rows = np.array(self._leaves[self._num_rankings % stride :: stride], np.int32)
        runs = self._learned.runs.take(rows)
        worths = self._learned.worths(runs)
        order = np.lexsort((runs, worths))[: _SHORTLIST + 2 * len(passed)]
        self._limit = worths.item(order[-1]) if len(order) < len(self._leaves) else inf
        self._worths.clear()
        columns = (values.take(order).tolist() for values in (worths, runs, rows))
        self._queue = list(zip(*columns, strict=True))
        return any(row not in passed for _, _, row in self._queue)

    def _worth(self, run: int) -> float:
        if (worth := self._worths.get(run)) is None:
            if len(self._worths) > _SAMPLE:
                self._worths.clear()
            worth = self._worths[run] = self._learned.worth(run)
        return worth

    def _parent(self, row: int) -> int:
        forest, parent = self._forest, self._forest.parent[row]
        is_there = (
            forest.tenant[parent] == self._tenant and forest.serial[parent] < forest.serial[row]
        )
        return parent if is_there else NONE

    def _replace(self, leaf: int, by: int) -> None:
        self._forest.place[by] = at = self._forest.place[leaf]
        self._leaves[at] = by
