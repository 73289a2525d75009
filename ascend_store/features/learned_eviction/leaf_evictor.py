"""Chooses the pages that the learned policy evicts: the lowest-scoring leaves of the prefix tree.

A leaf is a page that no other stored page follows. Only leaves are evicted, because a page cannot
hit without the pages before it.
"""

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

_SAMPLE_SIZE = 1024
_SHORTLIST_SIZE = 32
_MAX_STALENESS = 16
_MAX_AWAITED = 32
"""The most pages that eviction spares, in one search for room, because an engine is about to load
them.

There is a limit because eviction has to step over the same pages again for each page that is saved,
and a client could look up every page in the pool.
"""
_NUM_SWEEPS = 8


class PageScorer(Protocol):
    """What a `LeafEvictor` needs of the learned policy, which all tenants share."""

    runs: NDArray[np.int64]
    """For each page's row in the page index, the number of the run that the page belongs to. A run
    is a group of consecutive pages of one request, which all have the same eviction score.
    """
    version: int
    """A counter that increases whenever the scores change."""
    takes_orphans: bool
    """Whether the current save may store a page whose parent is not in the pool."""

    def score(self, run: int) -> float:
        """Return the score of a run. The page with the lowest score is evicted first."""

    def scores(self, runs: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the current eviction score of each run of pages in `runs`. The lowest score is
        evicted first.
        """

    def is_awaited(self, row: int) -> bool:
        """Return whether an engine is about to load this page."""

    def on_page_added(self, row: int, parent: int) -> None:
        """Record which run, and so which score, the page that has just become evictable in `row`
        has. `parent` is the row of the page before it in its prompt.
        """

    def on_page_removed(self, row: int) -> None:
        """Record that the page in `row` is no longer among the evictable pages."""

    def on_page_lost(self, run: int) -> None:
        """Record that the policy has evicted a page of this run, or has refused to store one. A
        later miss on the run then counts against the policy in its comparison with LRU.
        """

    def on_save_declined(self) -> None:
        """Count a save that is refused because the new page scores lower than the pages that would
        have to be evicted for it.
        """


class PrefixForest:
    """The prefix trees of all tenants' evictable pages. A page's parent is the page before it in
    its prompt. Each attribute that is an array is indexed by the page's row in the page index.
    """

    def __init__(self, max_pages: int) -> None:
        self.parent, self.num_children, self.leaf_index, self.tenant = (
            column(max_pages + 1, np.int32).data for _ in range(4)
        )
        self.serial = column(max_pages + 1, np.int64).data
        """For each page's row, the page's position in the order in which pages were added. This
        detects a stale link to a parent: if the parent's row has a higher number than the page, the
        parent was removed and its row was reused for another page.
        """
        self.num_pages_ever = self.num_tenants_ever = 0


class LeafEvictor:
    """Chooses which of one tenant's pages the learned policy evicts next: the lowest-scoring page
    that no other stored page follows, called a *leaf*.

    Scores change with age, so no heap can keep the leaves in order. Instead it scores a sample of
    about 1,024 leaves, queues the lowest 32, and samples again when the queue is used up or out of
    date.
    """

    def __init__(self, forest: PrefixForest, scorer: PageScorer) -> None:
        forest.num_tenants_ever += 1
        self._forest, self._scorer, self._tenant = forest, scorer, forest.num_tenants_ever
        self._runs = scorer.runs.data
        self._leaves = array("i")
        self._queue: list[tuple[float, int, int]] = []
        """The next pages to evict, as (score, run number, page's row), with the lowest score first.
        A page may have been removed or used again since it was queued, so each entry is checked
        before use.
        """
        self._max_queued_score = inf
        """The highest score that the last refill put into `_queue`, or infinity if it queued every
        leaf. A page that becomes a leaf later is queued only if its score is no higher.
        """
        self._scores: dict[int, float] = {}
        self._version = self._num_rankings = 0

    def add(self, row: int, parent: int) -> None:
        forest = self._forest
        self._scorer.on_page_added(row, parent)
        forest.num_pages_ever += 1
        forest.serial[row], forest.tenant[row] = forest.num_pages_ever, self._tenant
        forest.num_children[row] = 0
        if parent <= NONE or forest.tenant[parent] != self._tenant or parent == row:
            parent = NONE
        else:
            forest.num_children[parent] += 1
        forest.parent[row] = parent
        if parent and forest.num_children[parent] == 1:
            self._replace_leaf(parent, row)
        else:
            forest.leaf_index[row] = len(self._leaves)
            self._leaves.append(row)

    def use(self, rows: Rows) -> None:
        """Do nothing when these pages are used, because `LearnedPolicy.on_lookup` has already
        updated their scores.
        """

    def remove(self, row: int) -> None:
        forest, parent = self._forest, self._parent(row)
        self._scorer.on_page_removed(row)
        forest.tenant[row] = 0
        if not forest.num_children[row]:
            last = self._leaves.pop()
            if last != row:
                self._replace_leaf(row, last)
        if parent:
            forest.num_children[parent] -= 1
            if not forest.num_children[parent]:
                forest.leaf_index[parent] = len(self._leaves)
                self._leaves.append(parent)
                score = self._score(run := self._runs[parent])
                if score <= self._max_queued_score and len(self._queue) < _SAMPLE_SIZE:
                    insort(self._queue, (score, run, parent))

    def victims(self, parent: int) -> Iterator[int]:
        """Yield the rows of the pages to evict, lowest score first, to make room for a new page.
        `parent` is the row of the page before the new one, and its score stands in for the new
        page's.

        Pages that an engine is about to load are yielded last. If the next candidate scores higher
        than `parent`, the new page is not worth its room: the iterator ends, and the save counts as
        declined.
        """
        scorer, forest, runs = self._scorer, self._forest, self._runs
        if parent == NONE and not scorer.takes_orphans:
            scorer.on_save_declined()
            return
        # One save may need a victim from every tenant, and ranking them all each time is too slow.
        # So with more tenants, the queue may be more versions out of date.
        if scorer.version - self._version >= min(forest.num_tenants_ever, _MAX_STALENESS):
            self._version = scorer.version
            self._queue.clear()
            self._scores.clear()
        threshold = (
            (inf, 0) if parent in (HEAD, NONE) else (self._score(runs[parent]), runs[parent])
        )
        skipped: dict[int, None] = {parent: None}
        awaited: list[int] = []
        at = 0
        while True:
            if at >= len(self._queue):
                if not self._refill_queue(skipped):
                    break
                at = 0
            entry = _, run, row = self._queue[at]
            if forest.tenant[row] != self._tenant or forest.num_children[row] or runs[row] != run:
                del self._queue[at]
            elif entry > threshold and not awaited:
                scorer.on_page_lost(threshold[1])
                scorer.on_save_declined()
                return
            elif row in skipped:
                at += 1
            elif len(awaited) < _MAX_AWAITED and scorer.is_awaited(row):
                # This leaf scores low enough to make way for the new page, but is about to be
                # loaded. So another leaf may be evicted in its place, whatever its score.
                awaited.append(row)
                skipped[row] = None
            else:
                scorer.on_page_lost(run)
                yield row
                if forest.tenant[row] == self._tenant:
                    skipped[row] = None
                else:
                    at = 0
        if not awaited and parent > NONE:
            scorer.on_page_lost(threshold[1])
        del skipped[parent]
        yield from self._last_resorts(skipped, awaited)

    def walk(self) -> Iterator[int]:
        """Yield every page in roughly ascending order of score, children before their parents.

        To avoid sorting all pages at once, it makes `_NUM_SWEEPS` passes over the leaves of the
        prefix tree, and each pass yields about an equal number of the lowest-scoring leaves that
        remain. A leaf is followed by those of its ancestors whose children have all been yielded.
        """
        scorer, forest, leaves = self._scorer, self._forest, np.array(self._leaves, np.int32)
        num_walked = column(len(scorer.runs), np.int32).data
        for num_sweeps in range(_NUM_SWEEPS, 0, -1):
            if not len(leaves := leaves[leaves != NONE]):
                return
            stride = len(leaves) // _SAMPLE_SIZE + 1
            sample = np.sort(scorer.scores(scorer.runs.take(leaves[::stride])))
            threshold = sample[len(sample) // num_sweeps] if num_sweeps > 1 else inf
            for batch in (leaves[at::stride] for at in range(stride)):
                scores = scorer.scores(runs := scorer.runs.take(batch))
                order = np.lexsort((runs, scores))[: np.count_nonzero(scores <= threshold)]
                rows, batch[order] = batch[order].tolist(), NONE
                for row in rows:
                    while row and num_walked[row] == forest.num_children[row]:
                        yield row
                        row = self._parent(row)
                        num_walked[row] += 1

    def _last_resorts(self, skipped: dict[int, None], awaited: list[int]) -> Iterator[int]:
        """Yield the rows of the pages to evict as a last resort, when no other leaf of the prefix
        tree can be evicted.

        These are the leaves in `awaited`, which an engine is about to load, and pages that still
        have children. Such a page is yielded only if all of its remaining children were offered for
        eviction and the caller did not evict them. `skipped` has the rows of all leaves that were
        passed over or that the caller did not evict.
        """
        forest, unyielded = self._forest, set(awaited)
        num_kept: Counter[int] = Counter()
        for row in [*awaited, *(row for row in skipped if row not in unyielded)]:
            is_new = row in unyielded
            while row and forest.num_children[row] == num_kept[row]:
                parent = self._parent(row)
                if is_new:
                    yield row
                num_kept[parent] += forest.tenant[row] == self._tenant
                row, is_new = parent, True

    def _refill_queue(self, skipped: dict[int, None]) -> bool:
        """Score a new sample of the tenant's leaves, and replace the queue of pages to evict with
        the lowest-scoring ones. Return whether the queue has any page whose row is not in
        `skipped`.
        """
        stride = len(self._leaves) // (_SAMPLE_SIZE + 4 * len(skipped)) + 1
        self._num_rankings += 1
        rows = np.array(self._leaves[self._num_rankings % stride :: stride], np.int32)
        runs = self._scorer.runs.take(rows)
        scores = self._scorer.scores(runs)
        order = np.lexsort((runs, scores))[: _SHORTLIST_SIZE + 2 * len(skipped)]
        self._max_queued_score = scores.item(order[-1]) if len(order) < len(self._leaves) else inf
        self._scores.clear()
        columns = (values.take(order).tolist() for values in (scores, runs, rows))
        self._queue = list(zip(*columns, strict=True))
        return any(row not in skipped for _, _, row in self._queue)

    def _score(self, run: int) -> float:
        if (score := self._scores.get(run)) is None:
            if len(self._scores) > _SAMPLE_SIZE:
                self._scores.clear()
            score = self._scores[run] = self._scorer.score(run)
        return score

    def _parent(self, row: int) -> int:
        """Return the row of the page before this one in its prompt, or `NONE` if that page is no
        longer one of this tenant's evictable pages.
        """
        forest, parent = self._forest, self._forest.parent[row]
        is_valid = (
            forest.tenant[parent] == self._tenant and forest.serial[parent] < forest.serial[row]
        )
        return parent if is_valid else NONE

    def _replace_leaf(self, leaf: int, new_leaf: int) -> None:
        self._forest.leaf_index[new_leaf] = at = self._forest.leaf_index[leaf]
        self._leaves[at] = new_leaf
