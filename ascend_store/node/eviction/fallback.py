"""Runs LRU beside another eviction policy, so that LRU can take over if that policy raises.

The LRU lists are always kept up to date, which costs a small fraction of the learned policy's time.
Building them at the moment of failure would stall the node for seconds, in the middle of a save.
"""

from collections.abc import Iterator

import numpy as np

from ascend_store.core.pages import PageRun
from ascend_store.node.eviction.base import (
    Clock,
    EvictionPolicy,
    LookupAccess,
    MakeEviction,
    PredictedScores,
    TenantEvictor,
)
from ascend_store.node.eviction.lru import LruPolicy
from ascend_store.node.feature_guard import FeatureGuard
from ascend_store.node.memory.index import Keys, PageIndex, Rows, column
from ascend_store.protocol.answers import Answer
from ascend_store.protocol.eviction_scores import EvictionScores


def with_lru_fallback(make: MakeEviction, feature: FeatureGuard) -> MakeEviction:
    """Return a factory of eviction policies that behave like those of `make` until one raises.

    The first exception trips the guard `feature`, and from then on pages are evicted by LRU.
    """
    if make is LruPolicy:
        return make
    return lambda index, clock: _PolicyWithFallback(index, clock, make(index, clock), feature)


class _EvictorWithFallback:
    """Tracks one tenant's pages in both the configured policy's evictor and an LRU list.

    The LRU list supplies the pages to evict once the configured policy has raised an exception.
    """

    def __init__(
        self, preferred: TenantEvictor | None, lru: TenantEvictor, feature: FeatureGuard
    ) -> None:
        self.preferred, self.lru, self._feature = preferred or lru, lru, feature

    def add(self, row: int, parent: int) -> None:
        self.lru.add(row, parent)
        self._feature.call(self.preferred.add, row, parent)

    def use(self, rows: Rows) -> None:
        self.lru.use(rows)
        self._feature.call(self.preferred.use, rows)

    def remove(self, row: int) -> None:
        self.lru.remove(row)
        self._feature.call(self.preferred.remove, row)

    def victims(self, parent: int) -> Iterator[int]:
        feature = self._feature
        rows = feature.call(self.preferred.victims, parent) or iter(())
        while row := feature.call(_next_row, rows):
            yield row
        if not feature.is_on:
            yield from self.lru.victims(parent)


class _PolicyWithFallback(EvictionPolicy):
    """Forwards each call to the configured eviction policy, or to LRU once that has raised."""

    def __init__(
        self, index: PageIndex, clock: Clock, preferred: EvictionPolicy, feature: FeatureGuard
    ) -> None:
        super().__init__(index, clock)
        self._preferred, self._lru, self._feature = preferred, LruPolicy(index, clock), feature

    @property
    def num_declined(self) -> int:
        return self._preferred.num_declined

    def new_evictor(self) -> TenantEvictor:
        preferred = self._feature.call(self._preferred.new_evictor)
        return _EvictorWithFallback(preferred, self._lru.new_evictor(), self._feature)

    def walk(self, evictor: TenantEvictor) -> Iterator[int]:
        assert isinstance(evictor, _EvictorWithFallback)
        feature, was_walked = self._feature, column(self.index.max_pages + 1, np.uint8).data
        rows = feature.call(self._preferred.walk, evictor.preferred) or iter(())
        while row := feature.call(_next_row, rows):
            was_walked[row] = True
            yield row
        if not feature.is_on:
            yield from (row for row in self._lru.walk(evictor.lru) if not was_walked[row])

    def rank(self, row: int) -> float:
        rank = self._feature.call(self._preferred.rank, row)
        return self._lru.rank(row) if rank is None else rank

    def declines_save(self, parent: int, rival: int) -> bool:
        return bool(self._feature.call(self._preferred.declines_save, parent, rival))

    def disk_scores(self, keys: bytes) -> EvictionScores | None:
        return self._feature.call(self._preferred.disk_scores, keys)

    def predicted_scores(self) -> PredictedScores | None:
        return self._feature.call(self._preferred.predicted_scores)

    def on_lookup(self, lookup: LookupAccess) -> None:
        self._feature.call(self._preferred.on_lookup, lookup)

    def on_save(self, pages: PageRun, parent: int, parent_bytes: int) -> None:
        self._feature.call(self._preferred.on_save, pages, parent, parent_bytes)

    def on_answer(self, request_id: str, answer: Answer) -> None:
        self._feature.call(self._preferred.on_answer, request_id, answer)

    def on_read_expected(self, rows: Rows) -> None:
        self._feature.call(self._preferred.on_read_expected, rows)

    def on_read(self, rows: Rows) -> None:
        self._feature.call(self._preferred.on_read, rows)

    def on_conversation_ended(self, pages: Keys, num_shared: int = 0) -> None:
        self._feature.call(self._preferred.on_conversation_ended, pages, num_shared)

    def demote(self, evictor: TenantEvictor, rows: Rows) -> None:
        self._feature.call(self._preferred.demote, evictor, rows)
        if not self._feature.is_on:
            self._lru.demote(evictor, rows)


def _next_row(rows: Iterator[int]) -> int | None:
    return next(rows, None)
