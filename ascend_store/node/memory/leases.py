"""Leases on pages, for the clients' copies and for the node's own. This module does no I/O."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ascend_store.core.pages import PageRun
from ascend_store.core.reasons import PoolError, Reason
from ascend_store.node.memory.allocation import PageAllocation, Spared
from ascend_store.node.memory.index import NONE, Keys, Rows, unpack
from ascend_store.node.memory.integrity import require, require_equal
from ascend_store.node.memory.page_classes import has_old_epoch
from ascend_store.node.memory.page_store import PageStore
from ascend_store.node.memory.retention import RetentionTable
from ascend_store.node.memory.shapes import salted
from ascend_store.protocol import wire
from ascend_store.utils.allocator import rounded

NO_ROWS: Rows = np.empty(0, np.int32)


class _Lease(NamedTuple):
    rows: Rows
    size_bytes: int
    shards: int | None
    """One bit for each shard that is being written, or None for a read lease."""
    is_reservation: bool = False
    """Whether this is a reservation: a read lease that an engine's scheduler takes on a hit, and
    that lasts until the engine schedules the request.

    A reservation's pages count toward the budget of unevictable memory.
    """


@dataclass(eq=False)
class ClientLeases:
    """One client's open leases, by id.

    A client may lease half of the memory for reading and a quarter for writing, so that a stalled
    client cannot starve the others.
    """

    leases: dict[int, _Lease] = field(default_factory=dict)
    read_bytes: int = 0
    write_bytes: int = 0
    is_counted: bool = True
    """Whether this client's reads count in the statistics, and its reserved pages count toward the
    budget of unevictable memory. It is false for the leases that the node itself takes to prefetch
    pages.
    """


class LeasedMemory:
    """Grants and ends the leases under which clients copy pages to and from the shared memory.

    A *row* is a page's position in the index. A row that a method returns is valid for as long as
    the page is leased, and otherwise until any page is next dropped.

    All shards that a page has on this node occupy one contiguous range, and are evicted together.
    """

    def __init__(self, store: PageStore) -> None:
        self.store, self.rules, self.capacity_bytes = store, store.rules, store.capacity_bytes
        self.eviction, self.counts = store.eviction, store.counts
        self.plugins, self.observers = store.plugins, store.observers
        self.leased_bytes = 0
        self._clients: set[ClientLeases] = set()
        """The clients that have an open lease."""
        self._num_own_refs = 0
        """How much of all pages' refcounts is due to the node's own fetches and write-backs."""
        self._index, self.retention = store.index, RetentionTable(store)

    def find(self, keys: Keys) -> Rows:
        """Return the row of each key whose page can be served, and `NONE` for the other keys."""
        return self.store.find(keys)

    def rows(self, pages: PageRun) -> Rows:
        """Return the row in the index of each of these pages, or `NONE` for a page that is absent,
        expired or invalidated. Unlike `present`, this also finds pages that are still being saved
        or fetched.
        """
        rows = self._index.find(salted(unpack(pages.keys), pages.shape))
        if self.store.classes.expiring:
            rows[self.store.is_stale(rows) & self._index.is_present[rows]] = NONE
        return rows

    def present(self, pages: PageRun) -> Rows:
        """Return the row of each page that can be served, and `NONE` for the other pages."""
        return self.find(salted(unpack(pages.keys), pages.shape))

    def present_in_shape(self, pages: PageRun) -> Rows:
        """Return the row of each page that can be served and has the shape `pages.shape`.

        The row is `NONE` for a page that is missing, or that was saved in another layout.
        """
        rows = self.present(pages)
        for number in set(self._index.class_number[rows[rows != NONE]].tolist()):
            if self.store.classes[number].shape != pages.shape:
                rows[self._index.class_number[rows] == number] = NONE
        return rows

    def is_in_transit(self, rows: Rows) -> bool:
        """Return whether these pages, which all belong to one lease or fetch, are in transit.

        A page is *in transit* if it is stored only to pass from a prefill engine to a decode
        engine. No lookup finds such a page, and it is never evicted.
        """
        return bool(len(rows)) and self.store.class_of(rows.item(0)).owner.is_in_transit

    # Clients' leases

    def can_reserve(self, runs: Sequence[PageRun]) -> bool:
        """Return whether these pages are few enough that one read lease could ever cover them all.

        They must fit in half of the memory, and in their tenant's quota.
        """
        size_bytes = sum(run.num_pages * rounded(run.shape.size_bytes) for run in runs)
        quota = self.store.tenants.max_bytes(runs[0].owner.tenant) if runs else 0
        return size_bytes <= min(self.capacity_bytes // 2, quota)

    def why_no_room(self, pages: PageRun) -> Reason:
        """Return the reason to report when these pages could not be allocated."""
        if (tenant := self.store.tenants.get(pages.owner.tenant)) is None:
            return Reason.OVER_QUOTA
        is_at_limit = tenant.used_bytes + pages.shape.size_bytes > tenant.max_bytes
        has_quota = tenant.max_bytes < self.capacity_bytes
        return Reason.OVER_QUOTA if has_quota and is_at_limit else Reason.POOL_FULL

    def record_refusal(self, pages: PageRun, reason: Reason) -> None:
        """Tell the observers that a save of these pages was refused, so that a later miss on one of
        them can be attributed to the refusal. Pages that are already in memory, and those of a P/D
        transfer, are left out.
        """
        if pages.owner.is_in_transit:
            return
        miss_reason = Reason.SAVE_SHED if reason in (Reason.POOL_FULL, Reason.CANCELLED) else reason
        self.observers.on_pages_missing(unpack(pages.keys)[self.rows(pages) == NONE], miss_reason)

    def read(
        self, client: ClientLeases, lease_id: int, pages: PageRun, is_reservation: bool = False
    ) -> Rows:
        """Add pages to a read lease, from the first of `pages` on, and return their rows.

        This stops at the first page that is not in memory, or at the client's limit for reads.

        A reservation is also limited by the budget of unevictable memory. Raise `PoolError` if a
        page is stored in another shape.
        """
        size = pages.shape.size_bytes
        room = self.capacity_bytes // 2 - client.read_bytes
        rows = self.present(pages.sliced(0, max(room // size, 0 if client.read_bytes else 1)))
        rows = rows[: np.append(rows, NONE).argmin()]
        numbers = set(self._index.class_number.take(rows).tolist())
        if any(self.store.classes[number].shape != pages.shape for number in numbers):
            raise PoolError(Reason.EVICTED)
        before = client.leases.get(lease_id, _Lease(NO_ROWS, 0, None))
        # The node's own reservation, for a prefetch, is brief and so is not charged to the budget.
        if is_reservation := is_reservation and client.is_counted:
            rows = self._charge_reservation(rows, rounded(size))
        if len(rows):
            self.store.ref(rows)
            self._charge(client, before, -1)
            size_bytes = before.size_bytes + len(rows) * size
            lease = _Lease(np.append(before.rows, rows), size_bytes, None, is_reservation)
            self._open(client, lease_id, lease)
        return rows

    def leased_offsets(self, client: ClientLeases, lease_id: int) -> NDArray[np.int64]:
        """Return the offset in the shared memory of each page of an open lease."""
        return self._index.offset[client.leases[lease_id].rows]

    def lacks_budget(self, client: ClientLeases, pages: PageRun) -> bool:
        """Return whether the client cannot reserve even one page of `pages`, because the budget of
        unevictable memory is too full. It is always False for the node's own prefetches, which are
        not charged to that budget.
        """
        return client.is_counted and self.store.budget.free_bytes < rounded(pages.shape.size_bytes)

    def _charge_reservation(self, rows: Rows, page_bytes: int) -> Rows:
        """Charge these pages, in order, to the budget of unevictable memory, and stop at the first
        that does not fit. Return the rows of the pages that were charged.
        """
        budget = self.store.budget
        for count, row in enumerate(rows.tolist()):
            if page_bytes > budget.free_bytes and not budget.covers(row):
                return rows[:count]
            budget.charge(row, page_bytes, +1)
        return rows

    def write(
        self,
        client: ClientLeases,
        request: wire.WriteLeaseRequest,
        urgent: bool = False,
        spared: Spared = (),
    ) -> NDArray[np.int64]:
        """Open a write lease on as many leading pages as fit, evicting others if necessary.

        Return the offset of each page, or `wire.SKIP` where the requested shards are already stored
        or being written. `PageAllocation` explains `urgent` and `spared`.
        """
        shape, shard_bits = request.pages.shape, sum(1 << shard for shard in set(request.shards))
        size = shape.size_bytes
        room = max(self.capacity_bytes // 4 - client.write_bytes, 0 if client.write_bytes else size)
        store, rows, offsets = self.store, list[int](), []
        if request.pages.owner.is_in_transit and not self._fits_in_transit(request.pages):
            room = 0
        allocated = self._allocate(request.pages, urgent, spared)
        while (len(rows) + 1) * size <= room and (row := next(allocated, NONE)):
            page = store.unfinished.get(row)
            is_wanted = page and page.missing & ~page.being_written & shard_bits == shard_bits
            if page and is_wanted and store.class_of(row).shape == shape:
                page.being_written |= shard_bits
                page.was_idle = False
                self._index.refcount[row] += 1
                rows.append(row)
                offsets.append(self._index.offset.item(row))
            else:
                offsets.append(wire.SKIP)
        store.flush()
        lease = _Lease(np.array(rows, np.int32), len(rows) * size, shard_bits)
        self._open(client, request.id, lease)
        return np.array(offsets, np.int64)

    def _fits_in_transit(self, pages: PageRun) -> bool:
        """Return whether the memory has room for all of these pages of a P/D transfer. They must
        all fit, because the decode engine cannot use only some of them.

        They must fit in the budget of unevictable memory. All such pages together may also take at
        most half of the memory, so that the rest of that budget is left to pins.
        """
        new_bytes = int((self.rows(pages) == NONE).sum()) * rounded(pages.shape.size_bytes)
        own_room = self.capacity_bytes // 2 - self.store.in_transit_bytes
        return not new_bytes or new_bytes <= min(own_room, self.store.budget.free_bytes)

    def end(self, client: ClientLeases, lease_id: int, commit: bool = False) -> Rows:
        """End a lease, if it is open. Return the rows of the pages that it completed, which can now
        be served. The result is empty for a read lease.

        A write lease that ends without `commit` discards the shards that it covered.
        """
        if (lease := client.leases.pop(lease_id, None)) is None:
            return NO_ROWS
        if not client.leases:
            self._clients.remove(client)
        self._charge(client, lease, -1)
        stored = NO_ROWS
        if lease.shards is not None:
            stored = self._end_write(lease.rows, lease.shards, commit)
        elif client.is_counted and not self.is_in_transit(lease.rows):
            self.eviction.on_read(lease.rows)
            self.counts["pages_read"] += len(lease.rows)
            self.counts["bytes_read"] += lease.size_bytes
        for row in lease.rows.tolist() if lease.is_reservation else ():
            self.store.budget.charge(row, self.store.class_of(row).size_bytes, -1)
        self.store.unref(lease.rows)
        return stored

    def _end_write(self, rows: Rows, shard_bits: int, commit: bool) -> Rows:
        """Commit or discard a write lease's shards. `shard_bits` has one bit for each shard.

        Return the rows of the pages that have all their shards as a result.
        """
        store, page_class = self.store, self.store.class_of(rows.item(0))
        is_invalidated = store.classes.is_invalidated(page_class)
        stored, begun, completed = [], [], []
        for row in rows.tolist():
            page = store.unfinished[row]
            page.being_written &= ~shard_bits
            if commit and not is_invalidated:
                page.missing &= ~shard_bits
                if not page.missing:
                    stored.append(row)
                    if page.has_data:
                        completed.append(row)
                elif not page.has_data:
                    begun.append(row)
                page.has_data = True
            elif not page.being_written and (is_invalidated or not page.has_data):
                store.drop(row, Reason.INVALIDATED if is_invalidated else Reason.SAVE_SHED)
        store.flush()
        if page_class.owner.is_in_transit:
            return self._make_present(np.array(stored, np.int32))
        for changed, miss_reason in ((begun, Reason.SHARD_MISSING), (completed, Reason.NOT_STORED)):
            if changed:
                self.observers.on_pages_missing(
                    store.keys(np.array(changed), page_class), miss_reason
                )
        self.counts["pages_stored"] += len(stored)
        self.counts["bytes_stored"] += len(stored) * page_class.shape.size_bytes
        return self._make_present(np.array(stored, np.int32))

    def disconnect(self, client: ClientLeases) -> None:
        """End all of a client's leases, without committing any."""
        for lease_id in list(client.leases):
            self.end(client, lease_id)

    # The node's own references, for fetches and write-backs

    def ref(self, rows: Rows) -> Callable[[], None]:
        """Keep these pages' memory from being reused until the returned function is called."""
        self.store.ref(rows)
        self._num_own_refs += len(rows)
        return partial(self._unref, rows)

    def allocate_for_fetch(self, pages: PageRun, urgent: bool) -> Rows:
        """Allocate memory for pages that are about to be fetched from a lower tier, and return
        their rows. Stop at the first page that is already in memory, is being written or does not
        fit.

        The caller must pass each row to either `commit_fetch` or `abandon_fetch`.
        """
        if pages.owner.is_in_transit:
            room = self.store.budget.free_bytes_for_incoming
            pages = pages.sliced(0, max(room, 0) // rounded(pages.shape.size_bytes))
        rows = []
        for row in self._allocate(pages, urgent):
            page = self.store.unfinished.get(row)
            if not page or page.being_written or self.store.class_of(row).shape != pages.shape:
                break
            page.being_written = -1
            self._index.refcount[row] += 1
            rows.append(row)
        self.store.flush()
        self._num_own_refs += len(rows)
        return np.array(rows, np.int32)

    def commit_fetch(self, rows: Rows, stored_at: ArrayLike | None = None) -> None:
        """Mark the pages in these rows as completely fetched from a lower tier, so that they can be
        served.

        `stored_at` has the Unix time at which an engine saved each page, from which its age counts.
        """
        if stored_at is not None:
            self._index.stored_at[rows] = stored_at
        if not self.is_in_transit(rows):
            self.eviction.on_read_expected(rows)
        self._unref(self._make_present(rows))

    def abandon_fetch(self, row: int) -> Callable[[], None]:
        """Drop a page whose fetch failed, and return a function that frees the page's memory.

        The memory is not reused until the caller calls that function.
        """
        self.store.drop(row, None)
        return partial(self._unref, np.array([row], np.int32))

    def _unref(self, rows: Rows) -> None:
        self._num_own_refs -= len(rows)
        self.store.unref(rows)

    def _allocate(self, pages: PageRun, urgent: bool, spared: Spared = ()) -> Iterator[int]:
        is_refused = has_old_epoch(pages.owner, self.rules)
        return iter(() if is_refused else PageAllocation(self.store, pages, urgent, spared))

    def _make_present(self, rows: Rows) -> Rows:
        if len(rows):
            self.store.make_present(rows)
            if not self.is_in_transit(rows):
                self.retention.arrived(rows)
        return rows

    def _open(self, client: ClientLeases, lease_id: int, lease: _Lease) -> None:
        if len(lease.rows):
            client.leases[lease_id] = lease
            self._clients.add(client)
            self._charge(client, lease, +1)

    def _charge(self, client: ClientLeases, lease: _Lease, sign: int) -> None:
        self.leased_bytes += sign * lease.size_bytes
        if lease.shards is None:
            client.read_bytes += sign * lease.size_bytes
        else:
            client.write_bytes += sign * lease.size_bytes

    # Checking

    def check_integrity(self) -> None:
        """Raise `IntegrityError` unless the pages, the leases and the budget all agree.

        This changes nothing. It visits every page, so it is meant for tests and debugging.
        """
        self.store.check_integrity()
        self.retention.check_integrity()
        leases = [lease for client in self._clients for lease in client.leases.values()]
        rows = self._index.rows_in_use()
        self._check_leased_bytes(leases)
        self._check_refcounts(leases, rows)
        self._check_budget(leases, rows)

    def _check_leased_bytes(self, leases: list[_Lease]) -> None:
        leased_bytes = sum(lease.size_bytes for lease in leases)
        require_equal("the node's leased bytes", self.leased_bytes, leased_bytes)
        for client in self._clients:
            own = client.leases.values()
            read_bytes = sum(lease.size_bytes for lease in own if lease.shards is None)
            write_bytes = sum(lease.size_bytes for lease in own if lease.shards is not None)
            require_equal("a client's bytes under read leases", client.read_bytes, read_bytes)
            require_equal("a client's bytes under write leases", client.write_bytes, write_bytes)

    def _check_refcounts(self, leases: list[_Lease], rows: list[int]) -> None:
        """Check that the refcounts consist of the clients' leases and the node's own references."""
        num_leases = Counter(row for lease in leases for row in lease.rows.tolist())
        for row, count in num_leases.items():
            refcount = self._index.refcount.item(row)
            require(refcount >= count, f"row {row} has {count} leases but refcount {refcount}")
        refcounts = [self._index.refcount.item(row) for row in rows]
        require(min(refcounts, default=0) >= 0, "a page has a negative refcount")
        num_refs = num_leases.total() + self._num_own_refs
        require_equal("the sum of all refcounts", sum(refcounts), num_refs)

    def _check_budget(self, leases: list[_Lease], rows: list[int]) -> None:
        """Check that the budget counts exactly the retained, reserved and in-transit pages."""
        store, budget = self.store, self.store.budget
        reserved = {row for lease in leases if lease.is_reservation for row in lease.rows.tolist()}
        charged = [row for row in rows if row in reserved or store.is_unevictable(row)]
        require_equal("the rows in the budget", list(filter(budget.covers, rows)), charged)
        charged_bytes = sum(store.class_of(row).size_bytes for row in charged)
        require_equal("the budget's used bytes", budget.used_bytes, charged_bytes)
