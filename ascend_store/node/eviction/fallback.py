"""Runs LRU beside another eviction policy, to take over if that one raises.

LRU's lists are kept up to date all along, which costs a small part of the learned policy's time.
Building them at the failure would stop the node for seconds, in the middle of a write.
"""

from collections.abc import Iterator

import numpy as np

from ascend_store.core.outlook import Outlook
from ascend_store.core.pages import Pages
from ascend_store.node.eviction.base import Asked, Clock, Eviction, MakeEviction, Policy, Prospects
from ascend_store.node.eviction.lru import Lru
from ascend_store.node.features import Feature
from ascend_store.node.index import Index, Keys, Rows, column


def with_lru_fallback(make: MakeEviction, feature: Feature) -> MakeEviction:
    """Return a factory whose policy is that of `make` while the feature is on, and then LRU."""
    if make is Lru:
        return make
    return lambda index, clock: _EvictionWithFallback(index, clock, make(index, clock), feature)


class _PolicyWithFallback:
    """One tenant's pages, ranked by both policies."""

    def __init__(self, preferred: Policy | None, lru: Policy, feature: Feature) -> None:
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


class _EvictionWithFallback(Eviction):
    def __init__(self, index: Index, clock: Clock, preferred: Eviction, feature: Feature) -> None:
        super().__init__(index, clock)
        self._preferred, self._lru, self._feature = preferred, Lru(index, clock), feature

    @property
    def num_declined(self) -> int:
        return self._preferred.num_declined

    def policy(self) -> Policy:
        preferred = self._feature.call(self._preferred.policy)
        return _PolicyWithFallback(preferred, self._lru.policy(), self._feature)

    def walk(self, policy: Policy) -> Iterator[int]:
        assert isinstance(policy, _PolicyWithFallback)
        feature, was_walked = self._feature, column(self.index.max_pages + 1, np.uint8).data
        rows = feature.call(self._preferred.walk, policy.preferred) or iter(())
        while row := feature.call(_next_row, rows):
            was_walked[row] = True
            yield row
        if not feature.is_on:
            yield from (row for row in self._lru.walk(policy.lru) if not was_walked[row])

    def rank(self, row: int) -> float:
        rank = self._feature.call(self._preferred.rank, row)
        return self._lru.rank(row) if rank is None else rank

    def declines(self, parent: int, rival: int) -> bool:
        return bool(self._feature.call(self._preferred.declines, parent, rival))

    def outlook(self, keys: bytes) -> Outlook | None:
        return self._feature.call(self._preferred.outlook, keys)

    def prospects(self) -> Prospects | None:
        return self._feature.call(self._preferred.prospects)

    def asked(self, lookup: Asked) -> None:
        self._feature.call(self._preferred.asked, lookup)

    def saving(self, pages: Pages, parent: int, parent_bytes: int) -> None:
        self._feature.call(self._preferred.saving, pages, parent, parent_bytes)

    def awaited(self, rows: Rows) -> None:
        self._feature.call(self._preferred.awaited, rows)

    def read(self, rows: Rows) -> None:
        self._feature.call(self._preferred.read, rows)

    def finished(self, pages: Keys, num_shared: int = 0) -> None:
        self._feature.call(self._preferred.finished, pages, num_shared)

    def demote(self, policy: Policy, rows: Rows) -> None:
        self._feature.call(self._preferred.demote, policy, rows)
        if not self._feature.is_on:
            self._lru.demote(policy, rows)


def _next_row(rows: Iterator[int]) -> int | None:
    return next(rows, None)
