"""Allocates new pages, and chooses which tenant's page to evict for them within the quotas."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ascend_store.core.pages import PageRun
from ascend_store.core.reasons import Reason
from ascend_store.node.eviction import HEAD
from ascend_store.node.memory.index import NONE, unpack
from ascend_store.node.memory.page_store import PageStore, PartialPage
from ascend_store.node.memory.shapes import salted
from ascend_store.node.memory.tenants import Tenant
from ascend_store.utils.allocator import rounded

_MAX_EFFORT, _EFFORT_TO_EVICT = 6144, 11
"""The limit on the work of one `PageAllocation`, so that it does not delay lookups.

Examining a candidate for eviction costs 1, and evicting it costs `_EFFORT_TO_EVICT`. At the limit,
the allocation finds no more victims, and so stops.
"""

Spared = Sequence[Callable[[int], bool]]
"""Functions that take a page's row in the index. A page for which any is true is not evicted."""


class _Rival(NamedTuple):
    """The page that another tenant would lose next. The rival with the lowest rank sorts first."""

    rank: float
    row: int
    later_victims: Iterator[int]
    """The rows of the pages that the same tenant would lose after this one, in order."""


class PageAllocation:
    """Allocates memory for consecutive pages of one chain, evicting other pages if necessary.

    Nothing else may change the `PageStore` until the caller has called `PageStore.flush`.

    A new page does not evict a page of its own tenant that is more valuable than the new page's
    parent, since the new page cannot hit without that parent. An `urgent` allocation evicts such
    pages too. It is for pages that a load or a P/D transfer waits for, and for nodes with a lower
    tier, where a chain is useful even if its head leaves the memory. No page is evicted for which
    one of the functions in `spared` returns true.
    """

    def __init__(self, store: PageStore, pages: PageRun, urgent: bool, spared: Spared = ()) -> None:
        self._store, self._pages, self._urgent, self._spared = store, pages, urgent, spared
        self._size = rounded(pages.shape.size_bytes)
        self._effort = 0
        self._rivals: list[_Rival] | None = None
        """A min-heap with each other tenant's next victim, or None until it is next needed."""

    def __iter__(self) -> Iterator[int]:
        """Yield the index row of each page in turn. A page that is not in the index yet is
        allocated first, which may evict others. Stop early at the first page for which no room can
        be made.
        """
        store, index = self._store, self._store.index
        shape, owner = self._pages.shape, self._pages.owner
        if (tenant := store.tenants.get(owner.tenant)) is None:
            return
        # If a lowered quota is exceeded, evict one page per new page. The reaper frees the excess.
        limit = max(tenant.max_bytes, tenant.used_bytes)
        shards = sum(bool(size) << shard for shard, size in enumerate(shape.sizes))
        parent, parent_key, page_class, now = HEAD, [0, 0], None, store.rules.clock()
        if self._pages.parent:
            parent_key = unpack(self._pages.parent)[0].tolist()
            parent = index.get(*salted(unpack(self._pages.parent), shape)[0].tolist())
        parent_bytes = store.class_of(parent).shape.size_bytes if parent > NONE else 0
        if not owner.is_in_transit:
            store.eviction.on_save(self._pages, parent, parent_bytes)
        keys = unpack(self._pages.keys)
        for key, (low, high) in zip(keys.tolist(), salted(keys, shape).tolist(), strict=True):
            row = index.get(low, high)
            if (
                row
                and store.classes.expiring
                and index.is_present.item(row)
                and store.is_stale(row)
            ):
                store.drop(row, store.stale_reason(store.class_of(row)))
                row, parent, self._rivals = NONE, NONE if parent == row else parent, None
            if row != NONE:
                if index.ranked_by.item(row) != tenant.number:
                    self._rivals = None  # The caller may lease a page that is in the heap.
            else:
                offset, parent = None, store.ranked_parent(parent, tenant)
                if parent != NONE or not self._urgent:
                    offset = self._make_room(tenant, limit, parent)
                if offset is None and self._urgent:
                    parent = HEAD
                    offset = self._make_room(tenant, limit, HEAD)
                if offset is None:
                    return
                if page_class is None or not page_class.num_rows:
                    page_class = store.classes.open(shape, owner, tenant)
                row = store.add(low, high, offset, page_class, parent, now)
                index.set_parent(row, *parent_key)
                store.unfinished[row] = PartialPage(shards)
            yield row
            parent, parent_key = row, key

    def _make_room(self, tenant: Tenant, limit: int, parent: int) -> int | None:
        """Evict pages until one new page fits, and return its offset, or None if it cannot fit.

        First the tenant evicts its own pages to stay within `limit`. Then, while the memory is
        full, the lowest-ranked victim of any tenant is evicted. A tenant that is within its
        reserved bytes evicts other tenants' pages first.
        """
        store, size, index = self._store, self._size, self._store.index
        if size > tenant.max_bytes:
            return None
        victims = self._victims(tenant, parent)
        while tenant.used_bytes + size > limit:
            if (own_victim := next(victims, NONE)) == NONE:
                return None
            self._evict(
                own_victim, Reason.OVER_QUOTA if limit < store.capacity_bytes else Reason.EVICTED
            )
        own_victim = NONE
        while len(index) == index.max_pages or (offset := store.allocator.allocate(size)) is None:
            # A page whose parent is not in memory evicts no page of another tenant.
            rivals = self._rivals_of(tenant) if parent != NONE else []
            is_within_reserve = tenant.used_bytes + size <= tenant.reserved_bytes
            if own_victim == NONE and not (rivals and is_within_reserve):
                own_victim = next(victims, NONE)
            victim = own_victim
            if rivals:
                victim = self._choose_victim(own_victim, rivals[0], parent, is_within_reserve)
            if victim == NONE:
                return None
            self._evict(victim, Reason.EVICTED)
            if victim == own_victim:
                own_victim = NONE
            else:
                self._push_next_victim(rivals, heapq.heappop(rivals).later_victims)
        store.high_water = max(store.high_water, offset + size)
        return offset

    def _choose_victim(
        self, own_victim: int, rival: _Rival, parent: int, is_within_reserve: bool
    ) -> int:
        """Choose the page to evict to make room for a new page, and return its row. Return `NONE`
        if the new page is not worth an eviction and should not be stored. `parent` is the row of
        the page before the new one in its chain.

        The candidates are `own_victim`, a page of the saving tenant that may be `NONE`, and
        `rival`, the lowest-ranked page of all other tenants. `is_within_reserve` is whether the new
        page fits in the bytes that the saving tenant's quota guarantees it, in which case the
        result is never `NONE`.
        """
        eviction = self._store.eviction
        if own_victim != NONE:
            return rival.row if rival.rank <= eviction.rank(own_victim) else own_victim
        if not is_within_reserve and eviction.declines_save(parent, rival.row):
            return NONE
        return rival.row

    def _rivals_of(self, tenant: Tenant) -> list[_Rival]:
        """Return a min-heap with the page that each other tenant would lose next. A tenant is left
        out if it uses no more than the bytes that its quota guarantees it.
        """
        if self._rivals is None:
            self._rivals = []
            for other in self._store.tenants:
                if other is not tenant and other.used_bytes > other.reserved_bytes:
                    self._push_next_victim(self._rivals, self._victims(other, HEAD))
        return self._rivals

    def _push_next_victim(self, rivals: list[_Rival], victims: Iterator[int]) -> None:
        """Take the next page from `victims`, one tenant's pages in eviction order, and push it onto
        the heap `rivals`. Push nothing if there is no such page, or if evicting it would leave the
        tenant with fewer bytes than its quota guarantees it.
        """
        if (row := next(victims, NONE)) != NONE:
            page_class = self._store.class_of(row)
            if (
                page_class.tenant.used_bytes - page_class.size_bytes
                >= page_class.tenant.reserved_bytes
            ):
                heapq.heappush(rivals, _Rival(self._store.eviction.rank(row), row, victims))

    def _victims(self, tenant: Tenant, parent: int) -> Iterator[int]:
        """Yield the rows of a tenant's pages that may be evicted to make room for a new page, least
        valuable first. `parent` is the row of the page before the new one in its chain.

        The parent itself, leased pages and pages that a function in `spared` protects are skipped.
        """
        refcount, spared = self._store.index.refcount, self._spared
        for row in tenant.evictor.victims(parent):
            self._effort += 1
            if self._effort > _MAX_EFFORT:
                return
            if (
                refcount.item(row)
                or row == parent
                or (spared and any(is_spared(row) for is_spared in spared))
            ):
                continue
            yield row

    def _evict(self, row: int, reason: Reason) -> None:
        self._effort += _EFFORT_TO_EVICT
        self._store.drop(row, Reason.SHARD_MISSING if row in self._store.unfinished else reason)
