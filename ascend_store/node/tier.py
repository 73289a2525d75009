"""The memory tier's books: pages, leases and eviction. A state machine, with no I/O or clock."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.allocator import GRAIN, Allocator, rounded
from ascend_store.core.pages import Origin, Pages
from ascend_store.core.reasons import PoolError, Reason
from ascend_store.core.rules import Rules
from ascend_store.node.eviction import HEAD, Lru, Policy
from ascend_store.node.fates import Fates
from ascend_store.node.index import NONE, Index, Keys, Rows, unpack
from ascend_store.node.shapes import Shapes, place_in, salted
from ascend_store.node.trail import Trail
from ascend_store.pool import wire

MAX_PAGES = 1 << 23
_MAX_VICTIMS = 4096
"""For one write. Beyond this it is shed, and the next goes on: lookups are waiting."""
_NO_ROWS: Rows = np.empty(0, np.int32)

Spared = Sequence[Callable[[int], bool]]
"""Tests of a row. A page that passes one is not replaced."""


class Use(NamedTuple):
    pages: int
    used_bytes: int
    pinned_bytes: int


class _Lease(NamedTuple):
    rows: Rows
    size_bytes: int
    shards: int | None
    """As bits. None for a read."""


@dataclass(slots=True)
class _Unfinished:
    """A page's shards, as bits."""

    missing: int
    being_written: int = 0
    has_data: bool = False
    was_idle: bool = False


@dataclass(eq=False)
class Tenure:
    """One client's leases. They are capped, so that a stopped client cannot starve the rest."""

    leases: dict[int, _Lease] = field(default_factory=dict)
    read_bytes: int = 0
    write_bytes: int = 0


class MemoryTier:
    """A page is one stretch of memory for all its shards here, so they come and go together."""

    def __init__(
        self, capacity_bytes: int, policy: Policy | None = None, rules: Rules | None = None
    ) -> None:
        self.rules = rules or Rules()
        self.fates = Fates()
        self.capacity_bytes = capacity_bytes
        self.max_pages = min(capacity_bytes // GRAIN, MAX_PAGES)
        self.leased_bytes = 0
        self.high_water = 0
        """No memory beyond this has ever been lent."""
        self.counts: Counter[str] = Counter()
        self._index = Index(self.max_pages)
        self._policy = policy or Lru(self.max_pages)
        self._allocator = Allocator(capacity_bytes)
        self._shapes = Shapes()
        self._trail = Trail()
        self._unfinished: dict[int, _Unfinished] = {}

    @property
    def num_pages(self) -> int:
        return len(self._index) - len(self._unfinished)

    @property
    def used_bytes(self) -> int:
        return self._allocator.used_bytes

    def usage(self) -> dict[Origin, Use]:
        """Of each origin that has pages here. Its cost does not grow with their number."""
        return {}

    # Finding pages

    def lookup(self, request: wire.Lookup, answer: Callable[[wire.Found], None]) -> Rows:
        """An engine is waiting, so it is answered first. Gives the pages then marked as used."""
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
            num_seen=self._trail.num_seen(keys, per_page),
        )
        if not self._shapes.are_all(request.listing.layout):
            layouts = [request.listing.layout]
            numbers = self.layouts(np.concatenate([prefix, checkpoints]), layouts)
            found.layouts, found.written_as = layouts[1:], numbers.tobytes() * (len(layouts) > 1)
        answer(found)

        self._trail.leave(keys)
        # Earlier turns' short pages and checkpoints lie along the chain too. Let those age.
        last = [rows[rows != NONE][-1:] for rows in (short_pages, checkpoints)]
        used = np.concatenate([pages[pages != NONE], *last])
        if len(set(used.tolist())) < len(used):
            raise wire.ProtocolError("a chain in which a key comes twice")
        self._policy.use(used)
        return used

    def use(self, rows: Rows) -> None:
        self._policy.use(np.fromiter(dict.fromkeys(rows.tolist()), np.int32))

    def find(self, keys: Keys) -> Rows:
        rows = self._index.find(keys)
        return rows * self._index.whole.take(rows)

    def layouts(self, rows: Rows, known: list[bytes]) -> NDArray[np.uint8]:
        """Each page's place in `known`, to which new layouts are added. 0 for no page."""
        places, at = np.zeros(len(rows), np.uint8), np.flatnonzero(rows)
        numbers = self._index.shape[rows[at]]
        for number in set(numbers.tolist()):
            if place := place_in(known, self._shapes[number].layout):
                places[at[numbers == number]] = place
        return places

    def rows(self, pages: Pages) -> Rows:
        """Also of pages that are still being written or fetched."""
        return self._index.find(salted(unpack(pages.keys), pages.shape))

    def present(self, pages: Pages) -> Rows:
        return self.find(salted(unpack(pages.keys), pages.shape))

    def offsets(self, rows: Rows) -> NDArray[np.int64]:
        return self._index.offset[rows]

    def pages(self, rows: Rows) -> Iterator[Pages]:
        """The same rows in the same order, by their keys, which outlast a row."""
        numbers = self._index.shape[rows]
        for run in filter(len, np.split(rows, np.flatnonzero(numbers[:-1] != numbers[1:]) + 1)):
            shape = self._shapes[self._index.shape.item(run[0])]
            yield Pages(salted(self._index.keys(run), shape).tobytes(), b"", shape)

    def best(self, size_bytes: int) -> Rows:
        """The most valuable pages first, as many as fit in so many bytes."""
        rows = np.fromiter(self._policy.victims(HEAD), np.int32)[::-1]
        rows = rows[self._index.whole[rows]]
        sizes = -(-self._index.size[rows] // GRAIN) * GRAIN
        return rows[: sizes.cumsum().searchsorted(size_bytes, "right")]

    # Clients' leases

    def can_hold(self, runs: Sequence[Pages]) -> bool:
        sizes = [run.num_pages * run.shape.size_bytes for run in runs]
        return sum(sizes) <= self.capacity_bytes // 2

    def read(self, tenure: Tenure, lease_id: int, pages: Pages) -> Rows:
        """Add to a lease the leading pages that are present, as far as the cap allows."""
        size = pages.shape.size_bytes
        room = self.capacity_bytes // 2 - tenure.read_bytes
        rows = self.present(pages.cut(0, max(room // size, not tenure.read_bytes)))
        rows = rows[: np.append(rows, NONE).argmin()]
        if len(rows):
            if (self._index.shape[rows] != self._shapes.number(pages.shape)).any():
                raise PoolError(Reason.EVICTED)
            np.add.at(self._index.num_leases, rows, 1)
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
        placed = self._place(request.pages, urgent, spared)
        rows: list[int] = []
        offsets = []
        while (len(rows) + 1) * size <= room and (row := next(placed, NONE)):
            page = self._unfinished.get(row)
            fits = self._shapes[self._index.shape.item(row)] == shape
            if page and page.missing & ~page.being_written & bits == bits and fits:
                page.being_written |= bits
                page.was_idle = False
                self._index.num_leases[row] += 1
                rows.append(row)
                offsets.append(self._index.offset.item(row))
            else:
                offsets.append(wire.SKIP)
        lease = _Lease(np.array(rows, np.int32), len(rows) * size, bits)
        self._open(tenure, request.id, lease)
        return np.array(offsets, np.int64)

    def end(self, tenure: Tenure, lease_id: int, commit: bool = False) -> Rows:
        """Gives the pages that this has made present."""
        if (lease := tenure.leases.pop(lease_id, None)) is None:
            return _NO_ROWS
        self._charge(tenure, lease, -1)
        np.subtract.at(self._index.num_leases, lease.rows, 1)
        if lease.shards is None:
            self.counts["pages_read"] += len(lease.rows)
            return _NO_ROWS
        bits, stored = lease.shards, []
        for row in lease.rows.tolist():
            page = self._unfinished[row]
            page.being_written &= ~bits
            if commit:
                page.missing &= ~bits
                page.has_data = True
            if not page.missing:
                self._make_present(row)
                stored.append(row)
            elif not page.has_data and not page.being_written:
                self._remove(row)()
                self.counts["pages_abandoned"] += 1
        self.counts["pages_stored"] += len(stored)
        return np.array(stored, np.int32)

    def sweep(self) -> None:
        """Drop the pages to which no rank has added a missing shard since the last sweep."""
        for row, page in list(self._unfinished.items()):
            if page.was_idle and not page.being_written:
                self._remove(row)()
                self.counts["pages_abandoned"] += 1
            page.was_idle = not page.being_written

    def disconnect(self, tenure: Tenure) -> None:
        for lease_id in list(tenure.leases):
            self.end(tenure, lease_id)

    # The node's own copies

    def hold(self, rows: Rows) -> Callable[[], None]:
        """Keep these until the result is called."""
        np.add.at(self._index.num_leases, rows, 1)
        return partial(np.subtract.at, self._index.num_leases, rows, 1)

    def claim(self, pages: Pages, urgent: bool) -> Rows:
        """Room for the leading pages that nobody has or is writing. Each must `land`, or be
        `abandon`ed.
        """
        rows = []
        for row in self._place(pages, urgent):
            page = self._unfinished.get(row)
            if not page or page.being_written:
                break
            if self._shapes[self._index.shape.item(row)] != pages.shape:
                break
            page.being_written = -1
            self._index.num_leases[row] += 1
            rows.append(row)
        return np.array(rows, np.int32)

    def land(self, rows: Rows) -> None:
        self._index.num_leases[rows] -= 1
        for row in rows.tolist():
            self._make_present(row)

    def abandon(self, row: int) -> Callable[[], None]:
        """Its key is free at once, and its memory when the result is called."""
        self._index.num_leases[row] -= 1
        return self._remove(row)

    def _place(self, pages: Pages, urgent: bool, spared: Spared = ()) -> Iterator[int]:
        """Each page's row, made if need be, until there is no room.

        A page replaces none of more worth than its parent, unless it is `urgent`: with a tier
        below, a chain is of use even if its head leaves the memory.
        """
        index, shape, size = self._index, pages.shape, pages.shape.size_bytes
        shards = sum(bool(size) << shard for shard, size in enumerate(shape.sizes))
        parent = HEAD
        if pages.parent:
            parent = index.get(*salted(unpack(pages.parent), shape)[0].tolist())
        last_victim = self.counts["pages_evicted"] + _MAX_VICTIMS
        for low, high in salted(unpack(pages.keys), shape).tolist():
            if (row := index.get(low, high)) == NONE:
                offset = None
                if parent != NONE or not urgent:
                    offset = self._make_room(size, parent, last_victim, spared)
                if offset is None and urgent:
                    parent = HEAD
                    offset = self._make_room(size, HEAD, last_victim, spared)
                if offset is None:
                    return
                row = index.add(low, high, offset, size)
                index.shape[row] = self._shapes.add_page(shape)
                self._policy.add(row, parent)
                self._unfinished[row] = _Unfinished(shards)
            yield row
            parent = row

    def _make_room(self, size: int, parent: int, last_victim: int, spared: Spared) -> int | None:
        if rounded(size) > self.capacity_bytes:
            return None
        victims = (
            row
            for row in islice(
                self._policy.victims(parent), last_victim - self.counts["pages_evicted"]
            )
            if not self._index.num_leases.item(row) and not any(test(row) for test in spared)
        )
        while (
            len(self._index) == self.max_pages or (offset := self._allocator.allocate(size)) is None
        ):
            if (victim := next(victims, NONE)) == NONE:
                return None
            self._remove(victim)()
            self.counts["pages_evicted"] += 1
        self.high_water = max(self.high_water, offset + size)
        return offset

    def _make_present(self, row: int) -> None:
        del self._unfinished[row]
        self._index.whole[row] = True

    def _remove(self, row: int) -> Callable[[], None]:
        """Gives the function that frees its memory."""
        index = self._index
        free = partial(self._allocator.free, index.offset.item(row), index.size.item(row))
        self._unfinished.pop(row, None)
        self._shapes.remove_page(index.shape.item(row))
        self._policy.remove(row)
        index.remove(row)
        return free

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
