"""Keeps the pool below Redis's own limit, by evicting the pool's least recently used pages.

Redis's eviction policies cannot do this job. At its limit a server either refuses every
application's writes, or evicts keys regardless of which application owns them. Every client runs
this code and there is no leader, so any client may be killed at any moment.

To *renew* a value is to move it to the most recently used end of the index.
"""

import logging
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from ascend_store.backend import is_record
from ascend_store.core.errors import StoreError
from ascend_store.settings import format_size
from ascend_store_redis.connections import Connections, ErrorReply, key_commands
from ascend_store_redis.index import Entry, Index, PrivateIndex, SharedIndex
from ascend_store_redis.memory import RESERVE_BYTES, MemoryReader, ServerMemory
from ascend_store_redis.sweep import Sweep

logger = logging.getLogger(__name__)

_CHECK_INTERVAL_S = 1.0
"""How often an idle client checks whether other applications' memory usage has grown."""
_BACKGROUND_WORK_S = 0.05
_RENEWAL_DELAY_S = 0.02
"""The keys of hits are collected for this long, and then marked as recently used in one batch."""
_MAX_RENEWALS = 4096
_BATCHES_PER_BUDGET = 128
"""A client writes at most the pool's budget divided by this number before it reads Redis's memory
usage again.

Other clients do not see those writes in time, so each client can exceed the budget by that much.
"""
_MIN_BATCH_BYTES, _MAX_BATCH_BYTES = 64 << 10, 32 << 20
_SLACK_SHARE = 1 / 32
"""An eviction frees this share of the budget beyond what is needed, so most puts evict nothing."""
_RECORDS_SHARE, _MIN_RECORDS_BYTES = 1 / 16, 4 << 20
"""The pool's records (small values such as epochs) may use this fraction of the pages' budget in
addition to it, and at least this many bytes. Each namespace leaves a few records.
"""
_RECORD_RENEWAL_S = 5.0
"""A record is marked as recently used at most this often, since nodes read some records several
times a second.
"""
_CEILING_TTL_S = 600.0
"""After an OOM error from a server whose limit is unknown, the pool's budget is lowered for this
long (see `Budget.on_out_of_memory`).
"""


class _Usage(NamedTuple):
    """A snapshot of the memory that the pool and the servers use."""

    stored_bytes: int
    servers: list[ServerMemory]
    inherited_bytes: int


class Budget:
    """Admits pages to Redis, and evicts older pages to make room. It is thread-safe.

    A background thread renews the pages that were hit, so that no lookup or get waits for the
    renewal. The thread also evicts pages when other applications grow while the pool is idle.
    """

    def __init__(self, connections: Connections, size_bytes: int | None, timeout_s: float) -> None:
        """Start the background thread. `size_bytes` is the value of the URL's option `size`."""
        self._connections, self._size_bytes = connections, size_bytes
        self._eviction_timeout_s = timeout_s / 4
        self._memory = MemoryReader(connections)
        shared = SharedIndex(connections, b"pages")
        self._sweep = Sweep(connections, shared) if shared.is_allowed() else None
        self._pages: Index = shared if self._sweep else PrivateIndex()
        self._records = SharedIndex(connections, b"records") if self._sweep else PrivateIndex()
        self.page_options = self._pages.set_options
        self.batch_bytes = _MIN_BATCH_BYTES
        """How much this client may write before it reads the servers' memory usage again."""
        self.stats: dict[str, int] = {}
        self._lock = threading.Lock()
        self._credit_bytes, self._credit_ends_at = 0, 0.0
        self._ceiling_bytes, self._ceiling_ends_at = 0, 0.0
        self._hits: dict[str, None] = {}
        self._used_records: set[bytes] = set()
        self._renew_records_at = 0.0
        self._hits_lock = threading.Lock()
        self._has_hits, self._closed = threading.Event(), threading.Event()
        self._warn_of_limits(self._read_usage())
        self._thread = threading.Thread(target=self._maintain, name="redis-budget", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._has_hits.set()
        self._thread.join(self._eviction_timeout_s)

    def admit_pages(self, entries: Sequence[Entry]) -> ErrorReply | str | None:
        """Make room for these pages and index them. Return the reason if they are refused."""
        cost_bytes = sum(entry.cost_bytes for entry in entries)
        with self._lock:
            if cost_bytes > self._credit_bytes or time.monotonic() > self._credit_ends_at:
                self._credit_bytes, wanted_bytes = 0, max(cost_bytes, self.batch_bytes)
                if refusal := self._make_room(wanted_bytes, self._eviction_timeout_s):
                    return refusal
                self._credit_bytes = wanted_bytes
                self._credit_ends_at = time.monotonic() + _CHECK_INTERVAL_S
            self._credit_bytes -= cost_bytes
            return self._pages.add(entries)

    def admit_records(self, entries: Sequence[Entry]) -> None:
        """Make room for these records, which are never refused.

        Records have their own index, so they are evicted only for other records, least recently
        used first. Pages are evicted for records only when a server is nearly full.
        """
        deadline = time.monotonic() + self._eviction_timeout_s
        with self._lock:
            while self._free_reserve(usage := self._read_usage()) and time.monotonic() < deadline:
                pass
            allowed_bytes = max(self._budget_bytes(usage, 0) * _RECORDS_SHARE, _MIN_RECORDS_BYTES)
            if (excess_bytes := self._records.stored_bytes() - int(allowed_bytes)) > 0:
                self._renew_records()
                self._evict(self._records, excess_bytes)
            self._records.add(entries)

    def forget(self, keys: Sequence[str]) -> None:
        """Remove the index entries of values that have been deleted."""
        for index, holds_records in ((self._pages, False), (self._records, True)):
            if own_keys := [key.encode() for key in keys if is_record(key) == holds_records]:
                index.remove(own_keys)

    def on_out_of_memory(self, error: ErrorReply) -> None:
        """React to Redis's refusal of a write for lack of memory.

        The next write reads the memory usage again. If INFO does not show the server's limit, this
        also lowers the pool's budget to half of what it stores, for `_CEILING_TTL_S`.
        """
        with self._lock:
            self._credit_bytes = 0
            usage = self._read_usage()
            if any(
                server.address == error.address and server.max_bytes for server in usage.servers
            ):
                return
            deadline = time.monotonic() + self._eviction_timeout_s
            if self._sweep and self._sweep.delete_strays(error.address, RESERVE_BYTES):
                while self._sweep.adopt_strays() and time.monotonic() < deadline:
                    pass
                usage = self._read_usage()
            if usage.stored_bytes:
                self._ceiling_bytes = usage.stored_bytes // 2
                self._ceiling_ends_at = time.monotonic() + _CEILING_TTL_S
                self._make_room(0, self._eviction_timeout_s)

    def record_hits(self, keys: Iterable[str]) -> None:
        """Queue these keys for the background thread, which marks them as recently used in the LRU
        index.
        """
        if hits := dict.fromkeys(keys):
            with self._hits_lock:
                self._hits |= hits
            self._has_hits.set()

    def _maintain(self) -> None:
        next_check_at = time.monotonic() + _CHECK_INTERVAL_S
        while not self._closed.wait(_RENEWAL_DELAY_S):
            self._has_hits.wait(next_check_at - time.monotonic())
            self._has_hits.clear()
            with suppress(StoreError), self._lock:  # the callers' own commands report an outage
                self._renew_hits()
                if time.monotonic() >= self._renew_records_at:
                    self._renew_records()
                if time.monotonic() >= next_check_at:
                    next_check_at = time.monotonic() + _CHECK_INTERVAL_S
                    # Pages that predate the index are not evicted until a new page is stored.
                    if self._read_usage().stored_bytes:
                        self._make_room(0, _BACKGROUND_WORK_S)

    def _renew_hits(self) -> None:
        with self._hits_lock:
            hits, self._hits = self._hits, {}
        records = set(filter(is_record, hits))
        self._used_records.update(map(str.encode, records))
        if keys := [key.encode() for key in hits if key not in records]:
            self._pages.stored_bytes()  # also reads the highest score that any client has written
        for start in reversed(range(0, len(keys), _MAX_RENEWALS)):
            self._pages.renew(keys[start : start + _MAX_RENEWALS])

    def _renew_records(self) -> None:
        self._renew_records_at = time.monotonic() + _RECORD_RENEWAL_S
        self._renew_hits()
        keys, self._used_records = list(self._used_records), set()
        if keys:
            self._records.stored_bytes()
            self._records.renew(keys)

    def _make_room(self, incoming_bytes: int, timeout_s: float) -> str | None:
        """Evict pages until `incoming_bytes` more fit in the pool's budget. Return None if the
        bytes may be written, or else the reason why not.
        """
        deadline, freed_bytes = time.monotonic() + timeout_s, 0
        while True:
            usage = self._read_usage()
            is_late = time.monotonic() > deadline
            is_full = any(server.shortfall_bytes for server in usage.servers)
            if is_full and not is_late and self._free_reserve(usage):
                continue
            has_time = time.monotonic() < deadline - timeout_s / 2
            if has_time and not is_full and self._adopt_strays(usage, is_put=incoming_bytes > 0):
                continue
            budget_bytes = self._budget_bytes(usage, incoming_bytes)
            if is_full or incoming_bytes > budget_bytes:
                return self._explain_refusal(usage, incoming_bytes)
            excess_bytes = usage.stored_bytes + incoming_bytes - budget_bytes
            if excess_bytes <= 0 or (is_late and freed_bytes >= incoming_bytes):
                return None
            if is_late and freed_bytes:
                return "the pool is over its budget, and is still evicting its oldest pages"
            evicted = self._evict(self._pages, excess_bytes + int(budget_bytes * _SLACK_SHARE))
            if isinstance(evicted, ErrorReply):
                return evicted.message
            if evicted >= excess_bytes:
                return None
            if is_late and not evicted:
                return "the pool is at its budget, and other clients take the room that it frees"
            freed_bytes += evicted

    def _adopt_strays(self, usage: _Usage, is_put: bool) -> bool:
        """Scan a few more of Redis's keys for *strays* (pages that the LRU index lacks), and add
        them to the index. Return whether to continue the scan.

        A stray counts as another application's key, so newer pages are evicted in its place. For
        that reason a put (`is_put`) spends time on a scan that is likely to find strays. It skips a
        routine scan.
        """
        if self._sweep is None:
            return False
        self._sweep.expects_strays |= not usage.stored_bytes
        return (self._sweep.expects_strays or not is_put) and self._sweep.adopt_strays()

    def _free_reserve(self, usage: _Usage) -> bool:
        """Delete some of the pool's pages if a server has too little free memory even for small
        writes.

        Return whether the caller should read the memory usage and call this again.
        """
        for server in usage.servers:
            if not (wanted_bytes := server.shortfall_bytes):
                continue
            if self._sweep and self._sweep.delete_strays(server.address, wanted_bytes):
                return True
            if usage.stored_bytes:
                evicted = self._evict(self._pages, int(wanted_bytes / server.key_share))
                return isinstance(evicted, int)
        return False

    def _evict(self, index: Index, wanted_bytes: int) -> int | ErrorReply:
        """Delete the least recently used values in `index`, aiming to free `wanted_bytes`. Return
        the bytes freed, or Redis's error if it refuses.

        A value that another client deleted first does not count toward the result.
        """
        self._renew_hits()
        victims = index.oldest(wanted_bytes)
        replies = self._connections.run(key_commands(b"UNLINK", (key for key, _ in victims)))
        if error := next((reply for reply in replies if isinstance(reply, ErrorReply)), None):
            return error
        if victims:
            index.remove([key for key, _ in victims])
        return sum(cost * count for (_, cost), count in zip(victims, replies, strict=True))

    def _read_usage(self) -> _Usage:
        servers, inherited_bytes = self._memory.read(), 0
        if self._sweep and self._size_bytes is None and not all(s.max_bytes for s in servers):
            inherited_bytes = self._sweep.inherited_bytes()
        usage = _Usage(self._pages.stored_bytes(), servers, inherited_bytes)
        budget_bytes = self._budget_bytes(usage, 0)
        batch_bytes = budget_bytes // _BATCHES_PER_BUDGET
        self.batch_bytes = min(max(batch_bytes, _MIN_BATCH_BYTES), _MAX_BATCH_BYTES)
        # Round down to MiB, or the server's buffers would change the capacity at every reading.
        capacity_bytes = budget_bytes >> 20 << 20
        self.stats = {"used_bytes": usage.stored_bytes, "capacity_bytes": capacity_bytes}
        return usage

    def _budget_bytes(self, usage: _Usage, incoming_bytes: int) -> int:
        """Return the pool's current budget, which is the lowest of all limits that apply."""
        limits = [
            server.budget_bytes(usage.stored_bytes, incoming_bytes, usage.inherited_bytes)
            for server in usage.servers
            if server.max_bytes or self._size_bytes is None
        ]
        if self._size_bytes is not None:
            limits.append(self._size_bytes)
        if time.monotonic() < self._ceiling_ends_at:
            limits.append(max(self._ceiling_bytes, incoming_bytes))
        return min(limits)

    def _explain_refusal(self, usage: _Usage, incoming_bytes: int) -> str:
        budget = format_size(self._budget_bytes(usage, incoming_bytes))
        cause = "its other keys leave no more below maxmemory"
        if self._size_bytes is not None and incoming_bytes > self._size_bytes:
            cause = "raise the URL's option size"
        elif not any(server.max_bytes for server in usage.servers):
            cause = "set maxmemory, or the URL's option size"
        return f"the pool's budget of {budget} cannot hold {format_size(incoming_bytes)}: {cause}"

    def _warn_of_limits(self, usage: _Usage) -> None:
        budget = format_size(self._budget_bytes(usage, 0))
        if self._sweep is None:
            logger.warning(
                "this Redis login may not use sorted sets, so each client evicts only its own "
                "pages, keeps at most %s, and lets them expire after an hour: grant the ACL in "
                "docs/guides/storage/redis.md, and restart",
                budget,
            )
        elif self._size_bytes is None and not all(server.max_bytes for server in usage.servers):
            logger.warning(
                "Redis shows no maxmemory, so the pool keeps at most %s there: set maxmemory, or "
                "add an option such as ?size=64GiB to the URL",
                budget,
            )
