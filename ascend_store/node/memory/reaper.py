"""Frees pages in the background, such as those that have expired or exceed a quota (`Reaper`), and
lists the pages that are most worth keeping (`best_first`).

Both tasks may visit every page, so they run in short slices between the engines' messages.
"""

import heapq
from array import array
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.reasons import Reason
from ascend_store.node.eviction import HEAD
from ascend_store.node.memory.index import NONE, Rows
from ascend_store.node.memory.page_store import SLICE_PAGES, PageStore
from ascend_store.node.memory.retention import RetentionTable
from ascend_store.rules.model import RuleObserver

_WALK_PAGES = 8 * SLICE_PAGES
"""The most pages that the reaper examines before it lets the node serve engines again. It is larger
than `SLICE_PAGES`, because examining a page costs far less than dropping one.
"""


class ReaperIntervals(NamedTuple):
    """How often the `Reaper` looks for pages to free, in seconds."""

    round_s: float = 1.0
    """The time between checks for pages that are invalidated, expired or over a quota."""
    sweep_s: float = 30.0
    """The time between the reaper's sweeps for pages that still lack some shards and that no rank
    is writing any more. It is long because, under pipeline parallelism, the last stage saves its
    shard of a page several engine steps after the first stage.
    """


DEFAULT_REAPER_INTERVALS = ReaperIntervals()


class Reaper(RuleObserver):
    """Frees pages that have expired, are invalidated, exceed a quota, or never got all shards."""

    def __init__(
        self, store: PageStore, retention: RetentionTable, intervals: ReaperIntervals
    ) -> None:
        self._intervals = intervals
        self._store, self._retention = store, retention
        self._round: Iterator[bool] | None = None
        self._is_due = False
        self._next_round = self._next_sweep = 0.0
        store.rules.add_observer(self)

    @property
    def has_more(self) -> bool:
        """Whether `advance` has work left that is ready to run."""
        return self._is_due or self._round is not None or self._retention.has_more

    def advance(self, now: float) -> None:
        """Do one slice of the work of retaining or freeing pages.

        A new pass over the pages starts every `round_s`, and when an epoch, a maximum age or a
        quota changes.
        """
        if self._store.tenants.num_freezes:
            return
        if self._retention.has_more:
            self._retention.advance()
            return
        if self._round is None and (self._is_due or now >= self._next_round):
            self._is_due, self._next_round = False, now + self._intervals.round_s
            self._round = self._run_round(now)
        if self._round is not None:
            if not next(self._round, False):
                self._round = None
            self._store.flush()

    def on_epoch_changed(self, namespace: str) -> None:
        self._is_due = True

    def on_max_age_changed(self, namespace: str) -> None:
        self._is_due = True

    def on_quota_changed(self, tenant: str) -> None:
        self._is_due = True

    def _run_round(self, now: float) -> Iterator[bool]:
        self._retention.retry()
        yield from self._drop_stale()
        yield from self._enforce_quotas()
        if now >= self._next_sweep:
            self._next_sweep = now + self._intervals.sweep_s
            yield from self._drop_abandoned()

    def _drop_stale(self) -> Iterator[bool]:
        """Drop the expired and invalidated pages, except those that are being written."""
        store, index = self._store, self._store.index

        def is_due(rows: slice) -> NDArray[np.bool_]:
            is_being_written = ~index.is_present[rows] & (index.refcount[rows] != 0)
            return np.asarray(store.is_stale(rows) & ~is_being_written)

        start, retained_bytes = 1, store.retained_bytes
        while start and store.classes.expiring:
            rows, start = store.scan(is_due, start, SLICE_PAGES)
            for row in rows.tolist():
                store.drop(row, store.stale_reason(store.class_of(row)))
            if start or len(rows):
                yield True
        if store.retained_bytes < retained_bytes:
            self._retention.fill_up()

    def _enforce_quotas(self) -> Iterator[bool]:
        """Evict pages of each tenant that is over its quota, and yield between slices of the work.
        A page that is leased for a copy is skipped, and is left to the reaper's next pass.
        """
        store, refcount = self._store, self._store.index.refcount
        for tenant in store.tenants:
            while (before := tenant.used_bytes) > tenant.max_bytes:
                victims = islice(tenant.evictor.victims(HEAD), 8 * _WALK_PAGES)
                for row in islice((v for v in victims if not refcount.item(v)), SLICE_PAGES):
                    store.drop(row, Reason.OVER_QUOTA)
                    if tenant.used_bytes <= tenant.max_bytes:
                        break
                is_stuck = tenant.used_bytes == before
                yield True
                if is_stuck:
                    break

    def _drop_abandoned(self) -> Iterator[bool]:
        """Drop the pages that lack shards, if no rank has written to them since the last call."""
        store, index = self._store, self._store.index

        def is_waiting(rows: slice) -> NDArray[np.bool_]:
            is_unfinished = (index.class_number[rows] != 0) & ~index.is_present[rows]
            return np.asarray(is_unfinished & (index.refcount[rows] == 0))

        start = 1
        while start and store.unfinished:
            rows, start = store.scan(is_waiting, start, SLICE_PAGES)
            for row in rows.tolist():
                page = store.unfinished[row]
                if page.was_idle:
                    store.drop(row, Reason.SHARD_MISSING)
                page.was_idle = True
            if start:
                yield True


def best_first(store: PageStore, size_bytes: int) -> Iterator[Rows]:
    """Yield the rows of the pages that are most worth keeping, up to a total of `size_bytes`.
    Retained pages come first, and then the others in the reverse of their eviction order.

    The rows come in small arrays, some of them empty, so that the caller can serve engines between
    them. Use each array before taking the next, because in between pages may be dropped and their
    rows reused.
    """
    index, ranking, no_rows = store.index, array("i"), np.empty(0, np.int32)
    with store.tenants.frozen() as evictors:
        rows = heapq.merge(*map(store.eviction.walk, evictors), key=index.used_at.item)
        while walked := list(islice(rows, _WALK_PAGES)):
            ranking.extend(walked)
            yield no_rows
    start = 1 if store.retained_bytes else NONE
    while start:
        retained, start = store.scan(
            lambda rows: index.is_present[rows] & (index.ranked_by[rows] == 0), start, _WALK_PAGES
        )
        ranking.extend(retained.tolist())
        yield no_rows
    best = np.array(ranking, np.int32)[::-1]
    for at in range(0, len(best), SLICE_PAGES):
        batch = best[at : at + SLICE_PAGES]
        batch = batch[index.is_present[batch]]
        sizes = np.cumsum([0, *(store.class_of(row).size_bytes for row in batch.tolist())])
        yield batch[: sizes[1:].searchsorted(size_bytes, "right")]
        if (size_bytes := size_bytes - sizes.item(-1)) <= 0:
            return
