"""The memory tier's books: pages, leases and eviction. A state machine, with no I/O or clock."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from ascend_store.core.jobs import KEY_BYTES
from ascend_store.node.allocator import GRAIN, Allocator, rounded
from ascend_store.node.eviction import HEAD, Lru, Policy
from ascend_store.node.index import NONE, Index, Keys, Rows
from ascend_store.node.trail import Trail
from ascend_store.pool import wire

MAX_PAGES = 1 << 23
_MAX_VICTIMS = 4096
"""For one write. Beyond this it is shed, and the next goes on: lookups are waiting."""


class _Lease(NamedTuple):
    rows: Rows
    size_bytes: int
    shard: int | None
    """None for a read."""


@dataclass(slots=True)
class _Unfinished:
    """A page's shards, as bits."""

    missing: int
    being_written: int = 0
    has_data: bool = False


@dataclass(eq=False)
class Tenure:
    """One client's leases. They are capped, so that a stopped client cannot starve the rest."""

    leases: dict[int, _Lease] = field(default_factory=dict)
    read_bytes: int = 0
    write_bytes: int = 0


class MemoryTier:
    """A page is one stretch of memory for all its shards, so they come and go together."""

    def __init__(self, capacity_bytes: int, policy: Policy | None = None) -> None:
        self.capacity_bytes = capacity_bytes
        self.leased_bytes = 0
        self.high_water = 0
        """No memory beyond this has ever been lent."""
        self.counts: Counter[str] = Counter()
        self._index = Index(min(capacity_bytes // GRAIN, MAX_PAGES))
        self._policy = policy or Lru(self._index.max_pages)
        self._allocator = Allocator(capacity_bytes)
        self._trail = Trail()
        self._unfinished: dict[int, _Unfinished] = {}

    @property
    def num_pages(self) -> int:
        return len(self._index) - len(self._unfinished)

    @property
    def used_bytes(self) -> int:
        return self._allocator.used_bytes

    def lookup(self, request: wire.Lookup, answer: Callable[[wire.Found], None]) -> None:
        """An engine is waiting, so it is answered before its pages are marked as used."""
        keys, per_page = _unpack(request.prefix), request.per_page
        pages = self._present(keys[per_page - 1 :: per_page])
        # A short page is evicted before its parent, so look for them only where a run has ended.
        has_page = np.concatenate([[True], pages != NONE, [False]])
        inside = np.flatnonzero(has_page[:-1] > has_page[1:])[:, None] * per_page
        inside = (inside + np.arange(min(per_page - 1, len(keys)))).ravel()
        inside = inside[inside < len(keys)]
        short_pages = self._present(keys[inside])
        checkpoints = self._present(_unpack(request.checkpoints))
        prefix = np.zeros(len(keys), np.bool_)
        prefix[per_page - 1 :: per_page], prefix[inside] = pages, short_pages

        answer(
            wire.Found(
                id=request.id,
                prefix=prefix.tobytes(),
                checkpoints=(checkpoints != NONE).tobytes(),
                num_seen=self._trail.num_seen(keys, per_page),
            )
        )

        self._trail.leave(keys)
        # Earlier turns' short pages and checkpoints lie along the chain too. Let those age.
        last = [rows[rows != NONE][-1:] for rows in (short_pages, checkpoints)]
        used = np.concatenate([pages[pages != NONE], *last])
        if len(set(used.tolist())) < len(used):
            raise wire.ProtocolError("a chain in which a key comes twice")
        self._policy.use(used)

    def read(self, tenure: Tenure, request: wire.Read) -> wire.Grant:
        """Lease as many leading pages as the cap allows, or none if any page is missing."""
        self._check_new(tenure, request.id)
        rows = self._present(_unpack(request.keys))
        if not rows.all():
            return wire.Grant(id=request.id)
        sizes = self._index.size[rows]
        room = self.capacity_bytes // 2 - tenure.read_bytes
        count = max(int(sizes.cumsum().searchsorted(room, "right")), not tenure.read_bytes)
        rows, sizes = rows[:count], sizes[:count]
        np.add.at(self._index.num_leases, rows, 1)
        self._open(tenure, request.id, _Lease(rows, int(sizes.sum()), None))
        offsets = self._index.offset[rows]
        return wire.Grant(id=request.id, offsets=offsets.tobytes(), sizes=sizes.tobytes())

    def write(self, tenure: Tenure, request: wire.Write) -> wire.Grant:
        """Lease one shard of as many leading pages as there is room for."""
        self._check_new(tenure, request.id)
        if request.shard >= request.num_shards:
            raise wire.ProtocolError(f"shard {request.shard} of {request.num_shards}")
        keys, parents = _unpack(request.keys, wire.MAX_WRITE_KEYS), _unpack(request.parent, 1)
        index, size, bit = self._index, request.page_bytes, 1 << request.shard
        parent = index.get(*parents[0].tolist()) if len(parents) else HEAD
        room = max(self.capacity_bytes // 4 - tenure.write_bytes, 0 if tenure.write_bytes else size)
        last_victim = self.counts["pages_evicted"] + _MAX_VICTIMS
        rows: list[int] = []
        offsets = []
        for low, high in keys.tolist():
            if (len(rows) + 1) * size > room:
                break
            row = index.get(low, high)
            if row == NONE:
                offset = self._make_room(size, parent, last_victim - self.counts["pages_evicted"])
                if offset is None:
                    break
                row = index.add(low, high, offset, size)
                self._policy.add(row, parent)
                self._unfinished[row] = _Unfinished((1 << request.num_shards) - 1)
            page = self._unfinished.get(row)
            if page and page.missing & ~page.being_written & bit and index.size.item(row) == size:
                page.being_written |= bit
                index.num_leases[row] += 1
                rows.append(row)
                offsets.append(index.offset.item(row))
            else:
                offsets.append(wire.SKIP)
            parent = row
        lease = _Lease(np.array(rows, np.int32), len(rows) * size, request.shard)
        self._open(tenure, request.id, lease)
        return wire.Grant(id=request.id, offsets=np.array(offsets, np.int64).tobytes())

    def end(self, tenure: Tenure, lease_id: int, commit: bool = False) -> None:
        if (lease := tenure.leases.pop(lease_id, None)) is None:
            return
        self._charge(tenure, lease, -1)
        np.subtract.at(self._index.num_leases, lease.rows, 1)
        if lease.shard is None:
            self.counts["pages_read"] += len(lease.rows)
            return
        bit = 1 << lease.shard
        for row in lease.rows.tolist():
            page = self._unfinished[row]
            page.being_written &= ~bit
            if commit:
                page.missing &= ~bit
                page.has_data = True
            if not page.missing:
                del self._unfinished[row]
                self._index.whole[row] = True
                self.counts["pages_stored"] += 1
            elif not page.has_data and not page.being_written:
                self._remove(row)
                self.counts["pages_abandoned"] += 1

    def disconnect(self, tenure: Tenure) -> None:
        for lease_id in list(tenure.leases):
            self.end(tenure, lease_id)

    def _present(self, keys: Keys) -> Rows:
        rows = self._index.find(keys)
        return rows * self._index.whole.take(rows)

    def _make_room(self, size: int, parent: int, max_victims: int) -> int | None:
        if rounded(size) > self.capacity_bytes:
            return None
        victims = islice(self._policy.victims(parent), max_victims)
        while (
            len(self._index) == self._index.max_pages
            or (offset := self._allocator.allocate(size)) is None
        ):
            victim = next((row for row in victims if not self._index.num_leases.item(row)), NONE)
            if victim == NONE:
                return None
            self._remove(victim)
            self.counts["pages_evicted"] += 1
        self.high_water = max(self.high_water, offset + size)
        return offset

    def _remove(self, row: int) -> None:
        self._unfinished.pop(row, None)
        self._allocator.free(self._index.offset.item(row), self._index.size.item(row))
        self._policy.remove(row)
        self._index.remove(row)

    def _open(self, tenure: Tenure, lease_id: int, lease: _Lease) -> None:
        if len(lease.rows):
            tenure.leases[lease_id] = lease
            self._charge(tenure, lease, +1)

    def _charge(self, tenure: Tenure, lease: _Lease, sign: int) -> None:
        self.leased_bytes += sign * lease.size_bytes
        if lease.shard is None:
            tenure.read_bytes += sign * lease.size_bytes
        else:
            tenure.write_bytes += sign * lease.size_bytes

    @staticmethod
    def _check_new(tenure: Tenure, lease_id: int) -> None:
        if lease_id in tenure.leases:
            raise wire.ProtocolError(f"a second lease with id {lease_id}")


def _unpack(packed: bytes, limit: int = wire.MAX_KEYS) -> Keys:
    if len(packed) % KEY_BYTES:
        raise wire.ProtocolError(f"{len(packed)} bytes of keys, which are {KEY_BYTES} bytes each")
    if len(packed) > limit * KEY_BYTES:
        raise wire.ProtocolError(f"{len(packed) // KEY_BYTES} keys; the limit is {limit}")
    return np.frombuffer(packed, np.uint64).reshape(-1, 2)
