"""Adds and drops pages, keeping the index, the allocator, the evictors and the counters in step."""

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
"""How many pages background work may handle in a Python loop before it lets the node serve engines
again. It is small enough that a waiting lookup is not noticeably delayed.
"""
_SCAN_ROWS = 1 << 15


@dataclass(slots=True)
class PartialPage:
    """The state of a page that has memory, but whose shards have not all been written yet.

    `missing` and `being_written` are bit masks with one bit for each shard.
    """

    missing: int
    being_written: int = 0
    has_data: bool = False
    """Whether any shard has been committed."""
    was_idle: bool = False
    """Whether no write to this page has begun since the reaper last looked for abandoned pages. If
    that is still so at its next look, the reaper drops the page.
    """


class PageStore:
    """All pages in memory. Every page is added, retained and dropped through this class."""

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
        self.num_present = self.retained_bytes = self.in_transit_bytes = self.high_water = 0
        self._started = rules.clock()
        self._dropped: set[int] = set()
        """The rows of pages that were dropped while leased. No key finds them, but their memory is
        not reused until their leases end.
        """
        self._unreported: dict[tuple[PageClass, Reason, bool], list[int]] = defaultdict(list)
        """The keys of the dropped pages that `flush` has yet to report to the observers.

        They are grouped by (page class, reason, whether the page was present). Each key takes two
        items of its list: its low and its high 64 bits.
        """
        self.dropped_retained_keys: list[bytes] = []
        """The keys of pages that were dropped while retained. `RetentionTable` empties the list."""

    # Reading

    def class_of(self, row: int) -> PageClass:
        return self.classes[self.index.class_number.item(row)]

    def keys(self, rows: Rows, page_class: PageClass) -> Keys:
        """Return the keys by which engines know these pages, which are all of `page_class`.

        They differ from the keys in the index if this node has only some shards. See `salted`.
        """
        return salted(self.index.keys(rows), page_class.shape)

    def runs(self, rows: Rows) -> Iterator[tuple[Rows, PageClass]]:
        """Split `rows` into stretches of consecutive pages that have the same shape and owner, and
        yield each stretch with the `PageClass` that describes its pages.
        """
        start = 0
        for number, run in groupby(self.index.class_number.take(rows).tolist()):
            stop = start + len(list(run))
            yield rows[start:stop], self.classes[number]
            start = stop

    def find(self, keys: Keys) -> Rows:
        """Return the row of each key whose page can be served, and `NONE` for the other keys.

        A page cannot be served if it lacks shards, has expired or has been invalidated. The
        observers are notified of the last two cases. The rows are valid until a page is next
        dropped.
        """
        rows = self.index.find(keys)
        rows *= self.index.is_present.take(rows)
        if self.classes.expiring and (is_stale := self.is_stale(rows)).any():
            # The reaper frees these pages later, but this miss needs its reason at once.
            for run, page_class in self.runs(rows[is_stale]):
                self.observers.on_pages_missing(
                    self.keys(run, page_class), self.stale_reason(page_class)
                )
            rows[is_stale] = NONE
        return rows

    def is_stale(self, rows: Rows | slice | int) -> NDArray[np.bool_]:
        """Return whether each page has expired or has been invalidated."""
        max_age_s = self.classes.max_age_s.take(self.index.class_number[rows])
        is_stale: NDArray[np.bool_] = self.index.stored_at[rows] + max_age_s <= self.rules.clock()
        return is_stale

    def stale_reason(self, page_class: PageClass) -> Reason:
        return Reason.INVALIDATED if self.classes.is_invalidated(page_class) else Reason.EXPIRED

    def scan(
        self, test: Callable[[slice], NDArray[np.bool_]], start: int, limit: int
    ) -> tuple[Rows, int]:
        """Search one part of the index, from the row `start` on, for rows that pass `test`. Return
        up to `limit` such rows, and the `start` for the next call, which is `NONE` once the whole
        index has been searched.

        One call examines a bounded number of rows, so it may find none although later rows pass.
        """
        stop = min(start + _SCAN_ROWS, self.index.num_rows + 1)
        rows = (np.flatnonzero(test(slice(start, stop))) + start).astype(np.int32)
        if len(rows) > limit:
            return rows[:limit], rows.item(limit)
        return rows, stop if stop <= self.index.num_rows else NONE

    def ranked_parent(self, parent: int, tenant: Tenant) -> int:
        """Return the row to give `tenant`'s evictor as a page's parent, which is the page before it
        in its prompt. Normally that is `parent` itself.

        If the page in the row `parent` is retained or belongs to another tenant, return `HEAD`,
        which marks the first page of a prompt, because an evictor knows only its own tenant's
        evictable pages.
        """
        is_ranked = parent in (HEAD, NONE) or self.index.ranked_by.item(parent) == tenant.number
        return parent if is_ranked else HEAD

    def uptime_s(self) -> float:
        """Return the seconds since the node started. The pages' times of last use, `index.used_at`,
        are measured this way, because that column is float32 and would round a Unix time too
        coarsely.
        """
        return self.rules.clock() - self._started

    # Changing

    def use(self, rows: Rows) -> None:
        """Mark the pages in these rows as just used.

        The rows must be distinct pages of one chain, in order from the prompt's start.
        """
        self.index.used_at.put(rows, self.uptime_s())
        tenant_numbers = self.index.ranked_by.take(rows)
        packed = tenant_numbers.tobytes()
        if packed and packed[0] and packed.count(packed[0]) == len(packed):
            self.tenants.by_number[packed[0]].evictor.use(rows)  # Usually there is one tenant.
            return
        for number in set(packed) - {0}:
            self.tenants.by_number[number].evictor.use(rows[tenant_numbers == number])

    def add(
        self, low: int, high: int, offset: int, page_class: PageClass, parent: int, now: float
    ) -> int:
        """Add a page at an allocated offset, charge it to its tenant, and return its row.

        `low` and `high` are the two 64-bit halves of its key, and `now` is in Unix seconds.
        """
        index, tenant = self.index, page_class.tenant
        row = index.add(low, high, offset, page_class.number)
        index.stored_at[row], index.used_at[row] = now, now - self._started
        if page_class.owner.is_in_transit:  # No evictor gets the page, so it cannot be evicted.
            self._count_unevictable(row, page_class, +1)
        else:
            index.ranked_by[row] = tenant.number
            tenant.evictor.add(row, parent)
        page_class.num_rows += 1
        tenant.used_bytes += page_class.size_bytes
        return row

    def make_present(self, rows: Rows) -> None:
        """Let lookups find these pages, whose last shards are written. Notify the observers."""
        for row in rows.tolist():
            del self.unfinished[row]
        self.index.is_present.put(rows, True)
        self.num_present += len(rows)
        for run, page_class in self.runs(rows):
            page_class.num_present += len(run)
            # No lookup can find a part of a page or a page in transit, so those have no event.
            if page_class.shape.is_whole and not page_class.owner.is_in_transit:
                keys, parents = self.index.keys(run).tobytes(), self.index.parents(run).tobytes()
                stored_at = self.index.stored_at.take(run)
                self.observers.on_pages_stored(
                    Tier.MEMORY, keys, page_class.owner, parents, page_class.size_bytes, stored_at
                )

    def retain(self, row: int) -> None:
        """Exempt a page from eviction, and charge it to the budget of unevictable memory."""
        page_class = self.class_of(row)
        page_class.tenant.evictor.remove(row)
        self.index.ranked_by[row] = 0
        self._count_unevictable(row, page_class, +1)

    def make_evictable(self, row: int) -> None:
        """Return a retained page to its tenant's evictor, as if it had just been saved."""
        index, page_class = self.index, self.class_of(row)
        parent = index.get(*salted(index.parents(np.array([row])), page_class.shape)[0].tolist())
        page_class.tenant.evictor.add(row, self.ranked_parent(parent or HEAD, page_class.tenant))
        index.ranked_by[row], index.used_at[row] = page_class.tenant.number, self.uptime_s()
        self._count_unevictable(row, page_class, -1)

    def drop(self, row: int, reason: Reason | None) -> None:
        """Remove a page's key at once, and free its memory when its refcount is 0.

        Call `flush` after a batch of drops. With no `reason`, the observers are not notified.
        """
        index, page_class = self.index, self.class_of(row)
        was_present = self.unfinished.pop(row, None) is None
        if was_present:
            page_class.num_present -= 1
            self.num_present -= 1
        if index.ranked_by.item(row):
            page_class.tenant.evictor.remove(row)
        else:
            self._count_unevictable(row, page_class, -1)
            if not page_class.owner.is_in_transit:
                rows = np.array([row], np.int32)
                self.dropped_retained_keys.append(self.keys(rows, page_class).tobytes())
        key = index.unlink(row)
        if reason and not page_class.owner.is_in_transit:
            self._unreported[page_class, reason, was_present] += key
        if index.refcount.item(row):
            self._dropped.add(row)
        else:
            self._free(row, page_class)

    def flush(self) -> None:
        """Count the pages that have been dropped, and notify the observers of them."""
        for (page_class, reason, was_present), words in self._unreported.items():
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
        self._unreported.clear()

    def ref(self, rows: Rows) -> None:
        """Increment the refcount of each row, so that its memory is not reused."""
        np.add.at(self.index.refcount, rows, 1)

    def unref(self, rows: Rows) -> None:
        """Decrement the refcount of each row, and free the dropped pages that reach 0."""
        np.subtract.at(self.index.refcount, rows, 1)
        for row in self._dropped.intersection(rows.tolist()) if self._dropped else ():
            if not self.index.refcount.item(row):
                self._dropped.remove(row)
                self._free(row, self.class_of(row))

    def _free(self, row: int, page_class: PageClass) -> None:
        self.allocator.free(self.index.offset.item(row), page_class.size_bytes)
        self.index.free(row)
        page_class.tenant.used_bytes -= page_class.size_bytes
        page_class.num_rows -= 1
        if not page_class.num_rows:
            self.classes.close(page_class)

    def _count_unevictable(self, row: int, page_class: PageClass, sign: int) -> None:
        """Add the size of the page in `row` to the counts of unevictable bytes if `sign` is +1, or
        subtract it if `sign` is -1.
        """
        self.budget.charge(row, page_class.size_bytes, sign)
        if page_class.owner.is_in_transit:
            self.in_transit_bytes += sign * page_class.size_bytes
            return
        page_class.num_retained += sign
        page_class.tenant.retained_bytes += sign * page_class.size_bytes
        self.retained_bytes += sign * page_class.size_bytes

    # Checking

    def check_integrity(self) -> None:
        """Raise `IntegrityError` unless the index, the allocator and all counters agree."""
        self.index.check_integrity(unlinked=self._dropped)
        rows = self.index.rows_in_use()
        self._check_page_states(rows)
        self._check_classes(rows)
        self._check_allocator(rows)
        self._check_tenants(rows)

    def is_unevictable(self, row: int) -> bool:
        """Return whether the page in this row is exempt from eviction, because it is retained or is
        stored only for a P/D transfer. The row must hold a page.
        """
        return not self.index.ranked_by.item(row) and row not in self._dropped

    def _check_page_states(self, rows: list[int]) -> None:
        """Check that each page is in exactly one state: present, unfinished or dropped."""
        present = [row for row in rows if self.index.is_present.item(row)]
        require_equal("the number of present pages", self.num_present, len(present))
        require_equal(
            "the rows of present, unfinished and dropped pages",
            sorted([*present, *self.unfinished, *self._dropped]),
            rows,
        )
        for row in self._dropped:
            require(self.index.refcount.item(row), f"dropped row {row} outlives its last lease")

    def _check_classes(self, rows: list[int]) -> None:
        """Raise `IntegrityError` unless the counters of each page class (all pages with one shape
        and one owner), and the node's totals of unevictable bytes, match a recount of `rows`.
        """
        rows_by_class: dict[int, list[int]] = defaultdict(list)
        for row in rows:
            rows_by_class[self.index.class_number.item(row)].append(row)
        numbers = {page_class.number for page_class in self.classes}
        require_equal("the page classes in use", numbers, set(rows_by_class))
        retained_bytes = in_transit_bytes = 0
        for number, own_rows in rows_by_class.items():
            page_class = self.classes[number]
            num_present = sum(map(self.index.is_present.item, own_rows))
            num_retained = sum(map(self.is_unevictable, own_rows))
            if page_class.owner.is_in_transit:
                in_transit_bytes += num_retained * page_class.size_bytes
                num_retained = 0
            retained_bytes += num_retained * page_class.size_bytes
            require_equal(
                f"the rows, present pages and retained pages of page class {number}",
                (page_class.num_rows, page_class.num_present, page_class.num_retained),
                (len(own_rows), num_present, num_retained),
            )
        require_equal("the node's retained bytes", self.retained_bytes, retained_bytes)
        require_equal("the bytes in transit", self.in_transit_bytes, in_transit_bytes)

    def _check_allocator(self, rows: list[int]) -> None:
        """Check that the pages and the allocator's free ranges cover the memory exactly once."""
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
                f"the used and retained bytes of tenant {tenant.name!r}",
                (tenant.used_bytes, tenant.retained_bytes),
                (
                    sum(each.num_rows * each.size_bytes for each in classes),
                    sum(each.num_retained * each.size_bytes for each in classes),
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
