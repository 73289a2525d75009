"""The pages in memory. Each comes and goes through here, so that all the books agree."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.pages import Tier
from ascend_store.core.reasons import Reason
from ascend_store.node.eviction import HEAD, MakeEviction
from ascend_store.node.memory.budget import UnevictableBudget
from ascend_store.node.memory.index import NONE, Keys, PageIndex, Rows
from ascend_store.node.memory.integrity import require, require_equal
from ascend_store.node.memory.page_classes import PageClass, PageClassTable
from ascend_store.node.memory.shapes import salted
from ascend_store.node.memory.tenants import Tenant, TenantTable
from ascend_store.node.plugins import Plugins
from ascend_store.rules.model import Rules
from ascend_store.utils.allocator import GRAIN, Allocator

MAX_PAGES = 1 << 23
SLICE_PAGES = 256
"""So many can be handled one by one before a lookup would notice."""
_SCAN_ROWS = 1 << 15


@dataclass(slots=True)
class PartialPage:
    """A page's shards, as bits."""

    missing: int
    being_written: int = 0
    has_data: bool = False
    was_idle: bool = False


class PageStore:
    def __init__(
        self, capacity_bytes: int, eviction: MakeEviction, rules: Rules, plugins: Plugins
    ) -> None:
        max_pages = min(capacity_bytes // GRAIN, MAX_PAGES)
        self.capacity_bytes, self.rules = capacity_bytes, rules
        self.index = PageIndex(max_pages)
        self.allocator = Allocator(capacity_bytes)
        self.budget = UnevictableBudget(capacity_bytes, max_pages)
        self.classes = PageClassTable(max_pages, rules)
        self.eviction = eviction(self.index, rules.clock)
        self.tenants = TenantTable(capacity_bytes, self.eviction.new_evictor, rules)
        self.plugins, self.observers = plugins, plugins.observers
        self.counts: Counter[str] = Counter()
        self.unfinished: dict[int, PartialPage] = {}
        self.num_present = self.pinned_bytes = self.in_transit_bytes = self.high_water = 0
        self._started = rules.clock()
        self._leaving: set[int] = set()
        """Rows that have lost their key, and keep their memory until their leases end."""
        self._lost: dict[tuple[PageClass, Reason, bool], list[int]] = defaultdict(list)
        """The keys that await `flush`, by class, reason and whether their pages were present."""

    # Reading

    def class_of(self, row: int) -> PageClass:
        return self.classes[self.index.class_number.item(row)]

    def keys(self, rows: Rows, page_class: PageClass) -> Keys:
        """As engines know them."""
        return salted(self.index.keys(rows), page_class.shape)

    def runs(self, rows: Rows) -> Iterator[tuple[Rows, PageClass]]:
        """Yield these rows in the same order, split wherever their page class changes."""
        start = 0
        for number, run in groupby(self.index.class_number.take(rows).tolist()):
            stop = start + len(list(run))
            yield rows[start:stop], self.classes[number]
            start = stop

    def find(self, keys: Keys) -> Rows:
        """Of the pages that may be served."""
        rows = self.index.find(keys)
        rows *= self.index.whole.take(rows)
        if self.classes.mortal and (is_stale := self.is_stale(rows)).any():
            # Their turn to be freed will come, but the miss is explained now.
            for run, page_class in self.runs(rows[is_stale]):
                self.observers.on_pages_missing(
                    self.keys(run, page_class), self.stale_reason(page_class)
                )
            rows[is_stale] = NONE
        return rows

    def is_stale(self, rows: Rows | slice | int) -> NDArray[np.bool_]:
        life_s = self.classes.ttl_s.take(self.index.class_number[rows])
        is_stale: NDArray[np.bool_] = self.index.stored_at[rows] + life_s <= self.rules.clock()
        return is_stale

    def stale_reason(self, page_class: PageClass) -> Reason:
        return Reason.INVALIDATED if self.classes.is_invalidated(page_class) else Reason.EXPIRED

    def scan(
        self, test: Callable[[slice], NDArray[np.bool_]], start: int, limit: int
    ) -> tuple[Rows, int]:
        """A slice's worth of the rows that pass, and the row to go on from: `NONE` at the end."""
        stop = min(start + _SCAN_ROWS, self.index.num_rows + 1)
        rows = (np.flatnonzero(test(slice(start, stop))) + start).astype(np.int32)
        if len(rows) > limit:
            return rows[:limit], rows.item(limit)
        return rows, stop if stop <= self.index.num_rows else NONE

    def ranked_parent(self, parent: int, tenant: Tenant) -> int:
        """A policy may hear only of its own rows, so the child of a pinned page is a head."""
        is_ranked = parent in (HEAD, NONE) or self.index.ranked_by.item(parent) == tenant.number
        return parent if is_ranked else HEAD

    def uptime_s(self) -> float:
        """Small enough for the four bytes of `used_at`."""
        return self.rules.clock() - self._started

    # Changing

    def use(self, rows: Rows) -> None:
        """Distinct pages of one chain, from its head on."""
        self.index.used_at.put(rows, self.uptime_s())
        owners = self.index.ranked_by.take(rows)
        packed = owners.tobytes()
        if packed and packed[0] and packed.count(packed[0]) == len(packed):
            self.tenants.by_number[packed[0]].evictor.use(rows)
            return
        for number in set(packed) - {0}:
            self.tenants.by_number[number].evictor.use(rows[owners == number])

    def add(
        self, low: int, high: int, offset: int, page_class: PageClass, parent: int, now: float
    ) -> int:
        index, tenant = self.index, page_class.tenant
        row = index.add(low, high, offset, page_class.number)
        index.stored_at[row], index.used_at[row] = now, now - self._started
        if page_class.owner.is_in_transit:  # no policy hears of it, so none can evict it
            self._count_pin(row, page_class, +1)
        else:
            index.ranked_by[row] = tenant.number
            tenant.evictor.add(row, parent)
        page_class.num_rows += 1
        tenant.used_bytes += page_class.size_bytes
        return row

    def make_present(self, rows: Rows) -> None:
        for row in rows.tolist():
            del self.unfinished[row]
        self.index.whole.put(rows, True)
        self.num_present += len(rows)
        for run, page_class in self.runs(rows):
            page_class.num_present += len(run)
            if (
                page_class.shape.is_whole and not page_class.owner.is_in_transit
            ):  # no lookup finds the others
                keys, parents = self.index.keys(run).tobytes(), self.index.parents(run).tobytes()
                stored_at = self.index.stored_at.take(run)
                self.observers.on_pages_stored(
                    Tier.MEMORY, keys, page_class.owner, parents, page_class.size_bytes, stored_at
                )

    def pin(self, row: int) -> None:
        page_class = self.class_of(row)
        page_class.tenant.evictor.remove(row)
        self.index.ranked_by[row] = 0
        self._count_pin(row, page_class, +1)

    def unpin(self, row: int) -> None:
        index, page_class = self.index, self.class_of(row)
        parent = index.get(*salted(index.parents(np.array([row])), page_class.shape)[0].tolist())
        page_class.tenant.evictor.add(row, self.ranked_parent(parent or HEAD, page_class.tenant))
        index.ranked_by[row], index.used_at[row] = page_class.tenant.number, self.uptime_s()
        self._count_pin(row, page_class, -1)

    def drop(self, row: int, reason: Reason | None) -> None:
        """Its key goes now, and its memory once it has no lease. Call `flush` after a batch."""
        index, page_class = self.index, self.class_of(row)
        was_present = self.unfinished.pop(row, None) is None
        if was_present:
            page_class.num_present -= 1
            self.num_present -= 1
        if index.ranked_by.item(row):
            page_class.tenant.evictor.remove(row)
        else:
            self._count_pin(row, page_class, -1)
        key = index.unlink(row)
        if reason and not page_class.owner.is_in_transit:
            self._lost[page_class, reason, was_present] += key
        if index.num_leases.item(row):
            self._leaving.add(row)
        else:
            self._free(row, page_class)

    def flush(self) -> None:
        """Count the pages that have been dropped, and notify the observers of them."""
        for (page_class, reason, was_present), words in self._lost.items():
            keys = salted(np.array(words, np.uint64).reshape(-1, 2), page_class.shape)
            self.observers.on_pages_missing(keys, reason)
            if was_present:
                self.counts[f"pages_removed.{reason}"] += len(keys)
                if reason in (Reason.EVICTED, Reason.OVER_QUOTA):
                    self.counts["pages_evicted"] += len(keys)
                if page_class.shape.is_whole:
                    self.observers.on_pages_removed(
                        Tier.MEMORY, keys.tobytes(), reason, page_class.owner
                    )
            else:
                self.counts["pages_abandoned"] += len(keys)
        self._lost.clear()

    def ref(self, rows: Rows) -> None:
        np.add.at(self.index.num_leases, rows, 1)

    def unref(self, rows: Rows) -> None:
        np.subtract.at(self.index.num_leases, rows, 1)
        for row in self._leaving.intersection(rows.tolist()) if self._leaving else ():
            if not self.index.num_leases.item(row):
                self._leaving.remove(row)
                self._free(row, self.class_of(row))

    def _free(self, row: int, page_class: PageClass) -> None:
        self.allocator.free(self.index.offset.item(row), page_class.size_bytes)
        self.index.free(row)
        page_class.tenant.used_bytes -= page_class.size_bytes
        page_class.num_rows -= 1
        if not page_class.num_rows:
            self.classes.close(page_class)

    def _count_pin(self, row: int, page_class: PageClass, sign: int) -> None:
        self.budget.charge(row, page_class.size_bytes, sign)
        if page_class.owner.is_in_transit:
            self.in_transit_bytes += sign * page_class.size_bytes
            return
        page_class.num_pinned += sign
        page_class.tenant.pinned_bytes += sign * page_class.size_bytes
        self.pinned_bytes += sign * page_class.size_bytes

    # Checking

    def check_integrity(self) -> None:
        """Raise `IntegrityError` unless the index, the allocator and all counters agree."""
        self.index.check_integrity(unlinked=self._leaving)
        rows = self.index.rows_in_use()
        self._check_page_states(rows)
        self._check_classes(rows)
        self._check_allocator(rows)
        self._check_tenants(rows)

    def is_unevictable(self, row: int) -> bool:
        """Return whether the page in a used row is retained or in transit."""
        return not self.index.ranked_by.item(row) and row not in self._leaving

    def _check_page_states(self, rows: list[int]) -> None:
        """Check that each page is in exactly one state: present, unfinished or dropped."""
        present = [row for row in rows if self.index.whole.item(row)]
        require_equal("the number of present pages", self.num_present, len(present))
        require_equal(
            "the rows of present, unfinished and dropped pages",
            sorted([*present, *self.unfinished, *self._leaving]),
            rows,
        )
        for row in self._leaving:
            require(self.index.num_leases.item(row), f"dropped row {row} outlives its last lease")

    def _check_classes(self, rows: list[int]) -> None:
        """Recount the pages of each page class, and the node's totals that follow from them."""
        rows_by_class: dict[int, list[int]] = defaultdict(list)
        for row in rows:
            rows_by_class[self.index.class_number.item(row)].append(row)
        numbers = {page_class.number for page_class in self.classes}
        require_equal("the page classes in use", numbers, set(rows_by_class))
        pinned_bytes = in_transit_bytes = 0
        for number, own_rows in rows_by_class.items():
            page_class = self.classes[number]
            num_present = sum(map(self.index.whole.item, own_rows))
            num_pinned = sum(map(self.is_unevictable, own_rows))
            if page_class.owner.is_in_transit:
                in_transit_bytes += num_pinned * page_class.size_bytes
                num_pinned = 0
            pinned_bytes += num_pinned * page_class.size_bytes
            require_equal(
                f"the rows, present pages and pinned pages of page class {number}",
                (page_class.num_rows, page_class.num_present, page_class.num_pinned),
                (len(own_rows), num_present, num_pinned),
            )
        require_equal("the node's pinned bytes", self.pinned_bytes, pinned_bytes)
        require_equal("the bytes in transit", self.in_transit_bytes, in_transit_bytes)

    def _check_allocator(self, rows: list[int]) -> None:
        """Check that the pages and the allocator's holes cover the memory exactly once."""
        pages = [(self.index.offset.item(row), self.class_of(row).size_bytes) for row in rows]
        page_bytes = sum(size for _, size in pages)
        require_equal("the allocator's used bytes", self.allocator.used_bytes, page_bytes)
        end_of_memory = (self.capacity_bytes // GRAIN * GRAIN, 0)
        covered = 0
        for offset, size in [*sorted(pages + self.allocator.holes()), end_of_memory]:
            require(offset >= covered, f"two pages or holes overlap at offset {offset}")
            require(offset == covered, f"neither a page nor a hole begins at offset {covered}")
            covered += size

    def _check_tenants(self, rows: list[int]) -> None:
        """Recount each tenant's usage, and check that its evictor has its evictable pages."""
        for tenant in self.tenants:
            classes = [page_class for page_class in self.classes if page_class.tenant is tenant]
            require_equal(
                f"the used and pinned bytes of tenant {tenant.name!r}",
                (tenant.used_bytes, tenant.pinned_bytes),
                (
                    sum(each.num_rows * each.size_bytes for each in classes),
                    sum(each.num_pinned * each.size_bytes for each in classes),
                ),
            )
            if self.tenants.num_freezes:
                continue  # A frozen evictor lags behind the index.
            # The limit ends the walk even if the evictor's links form a cycle.
            walked = islice(self.eviction.walk(tenant.evictor), len(rows) + 1)
            require_equal(
                f"the rows in the evictor of tenant {tenant.name!r}",
                sorted(walked),
                [row for row in rows if self.index.ranked_by.item(row) == tenant.number],
            )
