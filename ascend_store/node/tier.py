"""The memory tier: finding and leasing pages. A state machine, with no I/O."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ascend_store.core.pages import Origin, Pages
from ascend_store.core.reasons import PoolError, Reason
from ascend_store.core.rules import Rules
from ascend_store.node.eviction import EVICTIONS, Asked, MakeEviction
from ascend_store.node.index import NONE, Keys, Rows, unpack
from ascend_store.node.lots import Use, is_old
from ascend_store.node.pinning import Pinning
from ascend_store.node.placement import Placement, Spared
from ascend_store.node.shapes import place_in, salted
from ascend_store.node.shelf import Shelf
from ascend_store.node.trail import Trail
from ascend_store.node.upkeep import Upkeep, best_first
from ascend_store.pool import wire

_NO_ROWS: Rows = np.empty(0, np.int32)


class Evicted(NamedTuple):
    pages: int
    size_bytes: int
    kept_pages: int


class _Lease(NamedTuple):
    rows: Rows
    size_bytes: int
    shards: int | None
    """As bits. None for a read."""


@dataclass(eq=False)
class Tenure:
    """One client's leases. They are capped, so that a stopped client cannot starve the rest."""

    leases: dict[int, _Lease] = field(default_factory=dict)
    read_bytes: int = 0
    write_bytes: int = 0
    is_counted: bool = True
    """Not if the node reads for itself."""


class MemoryTier:
    """A page is one stretch of memory for all its shards here, so they come and go together."""

    def __init__(
        self,
        capacity_bytes: int,
        eviction: MakeEviction = EVICTIONS["lru"],
        rules: Rules | None = None,
    ) -> None:
        self.rules, self.capacity_bytes = rules or Rules(), capacity_bytes
        self.shelf = shelf = Shelf(capacity_bytes, eviction, self.rules)
        self.eviction = shelf.eviction
        self.fates, self.events, self.counts = shelf.fates, shelf.events, shelf.counts
        self.max_pages = shelf.index.max_pages
        self.leased_bytes = 0
        self._index, self.trail, self._pinning = shelf.index, Trail(), Pinning(shelf)
        self.upkeep = Upkeep(shelf, self._pinning)

    @property
    def num_pages(self) -> int:
        return self.shelf.num_present

    @property
    def used_bytes(self) -> int:
        return self.shelf.allocator.used_bytes

    @property
    def pinned_bytes(self) -> int:
        return self.shelf.pinned_bytes

    @property
    def high_water(self) -> int:
        """No memory beyond this has ever been lent."""
        return self.shelf.high_water

    def usage(self) -> dict[Origin, Use]:
        """Of each origin that has pages here. Its cost does not grow with their number."""
        return self.shelf.lots.usage()

    # Finding pages

    def lookup(self, request: wire.Lookup, answer: Callable[[wire.Found], None]) -> Rows:
        """An engine is waiting, so it is answered first. Gives the pages then marked as used."""
        found, pages, short_pages, checkpoints = self._look(request)
        answer(found)
        self.trail.leave(keys := unpack(request.prefix))
        # Earlier turns' short pages and checkpoints lie along the chain too. Let those age.
        last = [rows[rows != NONE][-1:] for rows in (short_pages, checkpoints)]
        used = np.concatenate([pages[pages != NONE], *last])
        if len(set(used.tolist())) < len(used):
            raise wire.ProtocolError("a chain in which a key comes twice")
        question = (keys, request.per_page, unpack(request.checkpoints), request.has_prefix)
        self.eviction.asked(Asked(*question, pages, checkpoints, last[0]))
        self.eviction.awaited(used)
        self.shelf.use(used)
        return used

    def peek(self, request: wire.Lookup) -> wire.Found:
        """A lookup that marks nothing."""
        return self._look(request)[0]

    def _look(self, request: wire.Lookup) -> tuple[wire.Found, Rows, Rows, Rows]:
        keys, per_page = unpack(request.prefix), request.per_page
        pages = self.find(keys[per_page - 1 :: per_page])
        inside = short_page_positions(pages != NONE, per_page, len(keys))
        short_pages = self.find(keys[inside])
        checkpoints = self.find(unpack(request.checkpoints))
        prefix = np.zeros(len(keys), np.int32)
        prefix[per_page - 1 :: per_page], prefix[inside] = pages, short_pages

        found = wire.Found(
            id=request.id,
            prefix=(prefix != NONE).tobytes(),
            checkpoints=(checkpoints != NONE).tobytes(),
            num_seen=self.trail.num_seen(keys, per_page),
        )
        if not self.shelf.lots.are_all(request.listing.layout):
            layouts = [request.listing.layout]
            numbers = self.layouts(np.concatenate([prefix, checkpoints]), layouts)
            found.layouts, found.written_as = layouts[1:], numbers.tobytes() * (len(layouts) > 1)
        return found, pages, short_pages, checkpoints

    def use(self, rows: Rows) -> None:
        """Pages that are read with no lookup here."""
        rows = np.fromiter(dict.fromkeys(rows.tolist()), np.int32)
        keys = self._index.keys(rows)
        self.eviction.asked(Asked(keys, 1, keys[:0], True, rows, _NO_ROWS, _NO_ROWS))
        self.shelf.use(rows)

    def find(self, keys: Keys) -> Rows:
        return self.shelf.find(keys)

    def layouts(self, rows: Rows, known: list[bytes]) -> NDArray[np.uint8]:
        """Each page's place in `known`, to which new layouts are added. 0 for no page."""
        places, at = np.zeros(len(rows), np.uint8), np.flatnonzero(rows)
        numbers = self._index.lot[rows[at]]
        for number in set(numbers.tolist()):
            if place := place_in(known, self.shelf.lots[number].shape.layout):
                places[at[numbers == number]] = place
        return places

    def rows(self, pages: Pages) -> Rows:
        """Also of pages that are still being written or fetched."""
        rows = self._index.find(salted(unpack(pages.keys), pages.shape))
        if self.shelf.lots.mortal:
            rows[self.shelf.is_dead(rows) & self._index.whole[rows]] = NONE
        return rows

    def present(self, pages: Pages) -> Rows:
        return self.find(salted(unpack(pages.keys), pages.shape))

    def offsets(self, rows: Rows) -> NDArray[np.int64]:
        return self._index.offset[rows]

    def stored_at(self, rows: Rows) -> NDArray[np.float64]:
        """When an engine saved each, in Unix seconds."""
        return self._index.stored_at[rows]

    def parents(self, rows: Rows) -> bytes:
        return self._index.parents(rows).tobytes()

    def is_in_transit(self, rows: Rows) -> bool:
        """Of pages that have come or are leased together."""
        return bool(len(rows)) and self.shelf.lot(rows.item(0)).origin.is_in_transit

    def pages(self, rows: Rows) -> Iterator[Pages]:
        """The same rows in the same order, by their keys, which outlast a row."""
        for run, lot in self.shelf.runs(rows):
            yield Pages(self.shelf.keys(run, lot).tobytes(), b"", lot.shape, b"", lot.origin)

    def best_first(self, size_bytes: int) -> Iterator[Rows]:
        return best_first(self.shelf, size_bytes)

    # The operator's changes

    def set_pins(
        self, pin_id: str, origin_keys: Mapping[Origin, bytes], gives_way: bool = False
    ) -> None:
        """None lifts it. An absent page is pinned when it comes. A long prompt takes slices.

        A pin that `gives_way` has only the room that no other wants.
        """
        self._pinning.set(pin_id, origin_keys, gives_way)

    def can_pin(self, tenant: str, pages: Iterable[tuple[bytes, int]]) -> bool:
        """Beside what is pinned now. `pages` are keys, and the bytes that each of them takes."""
        needed = 0
        for keys, size_bytes in pages:
            rows = self.find(unpack(keys))
            is_new = (rows == NONE) | (self._index.ranked_by[rows] != 0)
            needed += size_bytes * int(is_new.sum())
        return (owner := self.shelf.tenants.get(tenant)) is not None and (
            needed <= min(self._pinning.room(owner, self.max_pinned_bytes(tenant)))
        )

    def kept_bytes(self) -> Counter[str]:
        """By tenant, what only pins that give way hold."""
        return self._pinning.kept_bytes

    def give_up(self, keys: Keys, per_page: int, checkpoints: Keys, num_shared: int) -> None:
        """No request will go on from this chain. So many of its keys are others' as well."""
        pages, num_pages = keys[per_page - 1 :: per_page], num_shared // per_page
        self.eviction.finished(pages, num_pages)
        is_short = np.arange(num_shared + 1, len(keys) + 1) % per_page != 0
        own = [pages[num_pages:], keys[num_shared:][is_short], checkpoints[num_shared:]]
        rows = np.fromiter(dict.fromkeys(self.find(np.concatenate(own)).tolist()), np.int32)
        rows = rows[self._index.ranked_by[rows] != 0]
        self._index.used_at[rows] = 0  # or they would shield their tenant's other pages
        for run, lot in self.shelf.runs(rows):
            self.eviction.demote(lot.tenant.policy, run)

    def max_pinned_bytes(self, tenant: str) -> int:
        return self.shelf.tenants.max_pinned_bytes(tenant)

    def evict(self, rows: Rows) -> Evicted:
        """Those that are present and not pinned. Give a slice's worth."""
        rows = np.fromiter(set(rows[self._index.whole[rows]].tolist()), np.int32)
        victims = rows[self._index.ranked_by[rows] != 0].tolist()
        size_bytes = sum(self.shelf.lot(row).size_bytes for row in victims)
        for row in victims:
            self.shelf.drop(row, Reason.EVICTED)
        self.shelf.flush()
        return Evicted(len(victims), size_bytes, len(rows) - len(victims))

    def discard(self, rows: Rows) -> bool:
        """Pages of whose going nobody need hear. False if one stays, since it is being written."""
        rows = rows[rows != NONE]
        stays = ~self._index.whole[rows] & (self._index.num_leases[rows] != 0)
        for row in set(rows[~stays].tolist()):
            self.shelf.drop(row, None)
        return not stays.any()

    # Clients' leases

    def can_hold(self, runs: Sequence[Pages]) -> bool:
        size_bytes = sum(run.num_pages * run.shape.size_bytes for run in runs)
        quota = self.shelf.tenants.max_bytes(runs[0].origin.tenant) if runs else 0
        return size_bytes <= min(self.capacity_bytes // 2, quota)

    def why_no_room(self, pages: Pages) -> Reason:
        if (tenant := self.shelf.tenants.get(pages.origin.tenant)) is None:
            return Reason.OVER_QUOTA
        is_at_limit = tenant.used_bytes + pages.shape.size_bytes > tenant.max_bytes
        has_quota = tenant.max_bytes < self.capacity_bytes
        return Reason.OVER_QUOTA if has_quota and is_at_limit else Reason.POOL_FULL

    def refused(self, pages: Pages, reason: Reason) -> None:
        """Remember why a save of these did not take place."""
        if pages.origin.is_in_transit:
            return
        fate = Reason.SAVE_SHED if reason in (Reason.POOL_FULL, Reason.CANCELLED) else reason
        self.fates.note(unpack(pages.keys)[self.rows(pages) == NONE], fate, self.rules.clock())

    def read(self, tenure: Tenure, lease_id: int, pages: Pages) -> Rows:
        """Add to a lease the leading pages that are present, as far as the cap allows."""
        size = pages.shape.size_bytes
        room = self.capacity_bytes // 2 - tenure.read_bytes
        rows = self.present(pages.cut(0, max(room // size, not tenure.read_bytes)))
        rows = rows[: np.append(rows, NONE).argmin()]
        if len(rows):
            numbers = set(self._index.lot.take(rows).tolist())
            if any(self.shelf.lots[number].shape != pages.shape for number in numbers):
                raise PoolError(Reason.EVICTED)
            self.shelf.hold(rows)
            before = tenure.leases.get(lease_id, _Lease(_NO_ROWS, 0, None))
            self._charge(tenure, before, -1)
            lease = _Lease(np.append(before.rows, rows), before.size_bytes + len(rows) * size, None)
            self._open(tenure, lease_id, lease)
        return rows

    def write(
        self, tenure: Tenure, request: wire.Write, urgent: bool = False, spared: Spared = ()
    ) -> NDArray[np.int64]:
        """Lease some shards of as many leading pages as there is room for. Gives their offsets."""
        shape, bits = request.pages.shape, sum(1 << shard for shard in set(request.shards))
        size = shape.size_bytes
        room = max(self.capacity_bytes // 4 - tenure.write_bytes, 0 if tenure.write_bytes else size)
        shelf, rows, offsets = self.shelf, list[int](), []
        if request.pages.origin.is_in_transit and not self._fits_in_transit(request.pages):
            room = 0
        placed = self._place(request.pages, urgent, spared)
        while (len(rows) + 1) * size <= room and (row := next(placed, NONE)):
            page = shelf.unfinished.get(row)
            is_wanted = page and page.missing & ~page.being_written & bits == bits
            if page and is_wanted and shelf.lot(row).shape == shape:
                page.being_written |= bits
                page.was_idle = False
                self._index.num_leases[row] += 1
                rows.append(row)
                offsets.append(self._index.offset.item(row))
            else:
                offsets.append(wire.SKIP)
        shelf.flush()
        lease = _Lease(np.array(rows, np.int32), len(rows) * size, bits)
        self._open(tenure, request.id, lease)
        return np.array(offsets, np.int64)

    def _fits_in_transit(self, pages: Pages) -> bool:
        """All or none, or writers could fill the room with runs that no reader can take. Half of
        the memory stays for all else, such as the pages that other nodes send here.
        """
        new_bytes = int((self.rows(pages) == NONE).sum()) * pages.shape.size_bytes
        return not new_bytes or self.shelf.in_transit_bytes + new_bytes <= self.capacity_bytes // 2

    def end(self, tenure: Tenure, lease_id: int, commit: bool = False) -> Rows:
        """Gives the pages that this has made present."""
        if (lease := tenure.leases.pop(lease_id, None)) is None:
            return _NO_ROWS
        self._charge(tenure, lease, -1)
        stored = _NO_ROWS
        if lease.shards is not None:
            stored = self._end_write(lease.rows, lease.shards, commit)
        elif tenure.is_counted and not self.is_in_transit(lease.rows):
            self.eviction.read(lease.rows)
            self.counts["pages_read"] += len(lease.rows)
            self.counts["bytes_read"] += lease.size_bytes
        self.shelf.release(lease.rows)
        return stored

    def _end_write(self, rows: Rows, bits: int, commit: bool) -> Rows:
        shelf, lot = self.shelf, self.shelf.lot(rows.item(0))
        is_invalidated = shelf.lots.is_invalidated(lot)
        stored, begun, completed = [], [], []
        for row in rows.tolist():
            page = shelf.unfinished[row]
            page.being_written &= ~bits
            if commit and not is_invalidated:
                page.missing &= ~bits
                if not page.missing:
                    stored.append(row)
                    if page.has_data:
                        completed.append(row)
                elif not page.has_data:
                    begun.append(row)
                page.has_data = True
            elif not page.being_written and (is_invalidated or not page.has_data):
                shelf.drop(row, Reason.INVALIDATED if is_invalidated else Reason.SAVE_SHED)
        shelf.flush()
        if lot.origin.is_in_transit:
            return self._make_present(np.array(stored, np.int32))
        for some, fate in ((begun, Reason.SHARD_MISSING), (completed, Reason.NOT_STORED)):
            if some:
                self.fates.note(shelf.keys(np.array(some), lot), fate, self.rules.clock())
        self.counts["pages_stored"] += len(stored)
        self.counts["bytes_stored"] += len(stored) * lot.shape.size_bytes
        return self._make_present(np.array(stored, np.int32))

    def disconnect(self, tenure: Tenure) -> None:
        for lease_id in list(tenure.leases):
            self.end(tenure, lease_id)

    # The node's own copies

    def hold(self, rows: Rows) -> Callable[[], None]:
        """Keep these until the result is called."""
        self.shelf.hold(rows)
        return partial(self.shelf.release, rows)

    def claim(self, pages: Pages, urgent: bool) -> Rows:
        """Room for the leading pages that nobody has or is writing. Each must `land`, or be
        `abandon`ed.
        """
        rows = []
        for row in self._place(pages, urgent):
            page = self.shelf.unfinished.get(row)
            if not page or page.being_written or self.shelf.lot(row).shape != pages.shape:
                break
            page.being_written = -1
            self._index.num_leases[row] += 1
            rows.append(row)
        self.shelf.flush()
        return np.array(rows, np.int32)

    def land(self, rows: Rows, stored_at: ArrayLike | None = None) -> None:
        if stored_at is not None:
            self._index.stored_at[rows] = stored_at
        if not self.is_in_transit(rows):
            self.eviction.awaited(rows)
        self.shelf.release(self._make_present(rows))

    def abandon(self, row: int) -> Callable[[], None]:
        """Its key is free at once, and its memory when the result is called."""
        self.shelf.drop(row, None)
        return partial(self.shelf.release, np.array([row], np.int32))

    def _place(self, pages: Pages, urgent: bool, spared: Spared = ()) -> Iterator[int]:
        is_refused = is_old(pages.origin, self.rules)
        return iter(() if is_refused else Placement(self.shelf, pages, urgent, spared))

    def _make_present(self, rows: Rows) -> Rows:
        if len(rows):
            self.shelf.make_present(rows)
            if not self.is_in_transit(rows):
                self._pinning.arrived(rows)
        return rows

    def _open(self, tenure: Tenure, lease_id: int, lease: _Lease) -> None:
        if len(lease.rows):
            tenure.leases[lease_id] = lease
            self._charge(tenure, lease, +1)

    def _charge(self, tenure: Tenure, lease: _Lease, sign: int) -> None:
        self.leased_bytes += sign * lease.size_bytes
        if lease.shards is None:
            tenure.read_bytes += sign * lease.size_bytes
        else:
            tenure.write_bytes += sign * lease.size_bytes


def short_page_positions(
    has_page: NDArray[np.bool_], per_page: int, num_keys: int
) -> NDArray[np.intp]:
    """A short page is evicted before its parent, so look for them only where a run has ended."""
    has_page = np.concatenate([[True], has_page, [False]])
    inside = np.flatnonzero(has_page[:-1] > has_page[1:])[:, None] * per_page
    inside = (inside + np.arange(min(per_page - 1, num_keys))).ravel()
    return inside[inside < num_keys]
