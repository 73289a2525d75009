"""Work that may concern every page, done in slices between the engines' turns."""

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
"""Looking at a page costs far less than dropping it."""


class ReaperIntervals(NamedTuple):
    """How often the reaper does its periodic work."""

    round_s: float = 1.0
    """The time between checks for pages that are invalidated, expired or over a quota."""
    sweep_s: float = 30.0
    """The time between sweeps for pages whose shards were never all saved. It is long because a
    pipeline's last stage saves a page several steps after its first stage."""


DEFAULT_REAPER_INTERVALS = ReaperIntervals()


class Reaper(RuleObserver):
    """Frees what the rules no longer allow, and what will never be finished."""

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
        return self._is_due or self._round is not None or self._retention.has_more

    def advance(self, now: float) -> None:
        """One slice."""
        if self._store.tenants.num_freezes:
            return
        if self._retention.has_more:
            self._retention.advance()
            return
        if self._round is None and (self._is_due or now >= self._next_round):
            self._is_due, self._next_round = False, now + self._intervals.round_s
            self._round = self._chores(now)
        if self._round is not None:
            if not next(self._round, False):
                self._round = None
            self._store.flush()

    def on_epoch_changed(self, namespace: str) -> None:
        self._is_due = True

    def on_ttl_changed(self, namespace: str) -> None:
        self._is_due = True

    def on_quota_changed(self, tenant: str) -> None:
        self._is_due = True

    def _chores(self, now: float) -> Iterator[bool]:
        self._retention.retry()
        yield from self._reap()
        yield from self._shrink()
        if now >= self._next_sweep:
            self._next_sweep = now + self._intervals.sweep_s
            yield from self._sweep()

    def _reap(self) -> Iterator[bool]:
        store, index = self._store, self._store.index

        def is_due(rows: slice) -> NDArray[np.bool_]:
            is_being_written = ~index.whole[rows] & (index.num_leases[rows] != 0)
            return np.asarray(store.is_stale(rows) & ~is_being_written)

        start, pinned_bytes = 1, store.pinned_bytes
        while start and store.classes.mortal:
            rows, start = store.scan(is_due, start, SLICE_PAGES)
            for row in rows.tolist():
                store.drop(row, store.stale_reason(store.class_of(row)))
            if start or len(rows):
                yield True
        if store.pinned_bytes < pinned_bytes:
            self._retention.fill_up()

    def _shrink(self) -> Iterator[bool]:
        """Leased pages stay for a later round."""
        store, num_leases = self._store, self._store.index.num_leases
        for tenant in store.tenants:
            while (before := tenant.used_bytes) > tenant.max_bytes:
                victims = islice(tenant.evictor.victims(HEAD), 8 * _WALK_PAGES)
                for row in islice((v for v in victims if not num_leases.item(v)), SLICE_PAGES):
                    store.drop(row, Reason.OVER_QUOTA)
                    if tenant.used_bytes <= tenant.max_bytes:
                        break
                is_stuck = tenant.used_bytes == before
                yield True
                if is_stuck:
                    break

    def _sweep(self) -> Iterator[bool]:
        """Drop the pages to which no rank has added a missing shard since the last sweep."""
        store, index = self._store, self._store.index

        def is_waiting(rows: slice) -> NDArray[np.bool_]:
            is_unfinished = (index.class_number[rows] != 0) & ~index.whole[rows]
            return np.asarray(is_unfinished & (index.num_leases[rows] == 0))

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
    """The most valuable pages that fit in so many bytes. Each step is a slice, and may give none.

    A batch is valid until the next step. Meanwhile pages may go, and others take their rows.
    """
    index, ranking, nothing = store.index, array("i"), np.empty(0, np.int32)
    with store.tenants.frozen() as policies:
        rows = heapq.merge(*map(store.eviction.walk, policies), key=index.used_at.item)
        while walked := list(islice(rows, _WALK_PAGES)):
            ranking.extend(walked)
            yield nothing
    start = 1 if store.pinned_bytes else NONE
    while start:
        pinned, start = store.scan(
            lambda rows: index.whole[rows] & (index.ranked_by[rows] == 0), start, _WALK_PAGES
        )
        ranking.extend(pinned.tolist())
        yield nothing
    best = np.array(ranking, np.int32)[::-1]
    for at in range(0, len(best), SLICE_PAGES):
        batch = best[at : at + SLICE_PAGES]
        batch = batch[index.whole[batch]]
        sizes = np.cumsum([0, *(store.class_of(row).size_bytes for row in batch.tolist())])
        yield batch[: sizes[1:].searchsorted(size_bytes, "right")]
        if (size_bytes := size_bytes - sizes.item(-1)) <= 0:
            return
