"""Keeps the pool below Redis's own limit, by evicting the pool's least recently used pages.

Redis's policies cannot do this job. At its limit a server either refuses every application's
writes, or evicts keys without regard to whose they are. Every client runs this code, and none of
them leads, so any client may be killed at any moment.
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
"""How often an idle client looks whether other applications have grown."""
_BACKGROUND_WORK_S = 0.05
_RENEWAL_PAUSE_S = 0.02
"""The hits of this long are renewed together."""
_MAX_RENEWALS = 4096
_BATCHES_PER_BUDGET = 128
"""Each client may write one batch that the others have not seen, so a batch must be small."""
_MIN_BATCH_BYTES, _MAX_BATCH_BYTES = 64 << 10, 32 << 20
_SLACK_SHARE = 1 / 32
"""An eviction frees this much of the budget beyond what is needed, so most puts need none."""
_RECORDS_SHARE, _MIN_RECORDS_BYTES = 1 / 16, 4 << 20
"""Records may take this much beside the budget. Each namespace leaves a few behind."""
_RECORD_RENEWAL_S = 5.0
"""Nodes read some records several times a second, so records are renewed only this often."""
_CEILING_S = 600.0
"""How long a budget holds that was learnt from an OOM error."""


class _Usage(NamedTuple):
    stored_bytes: int
    servers: list[ServerMemory]
    inherited_bytes: int


class Budget:
    """Admits pages, and makes room for them. Thread-safe.

    A thread of its own renews the pages that were hit, so that no lookup or get waits for that. It
    also evicts while the pool is idle, when other applications grow.
    """

    def __init__(self, connections: Connections, size_bytes: int | None, timeout_s: float) -> None:
        """`size_bytes` is the URL's option `size`."""
        self._connections, self._size_bytes = connections, size_bytes
        self._patience_s = timeout_s / 4
        self._memory = MemoryReader(connections)
        shared = SharedIndex(connections, b"pages")
        self._sweep = Sweep(connections, shared) if shared.is_allowed() else None
        self._pages: Index = shared if self._sweep else PrivateIndex()
        self._records = SharedIndex(connections, b"records") if self._sweep else PrivateIndex()
        self.page_options = self._pages.set_options
        self.batch_bytes = _MIN_BATCH_BYTES
        """How much a client may write between two looks at the servers' memory."""
        self.figures: dict[str, int] = {}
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
        self._thread.join(self._patience_s)

    def admit_pages(self, entries: Sequence[Entry]) -> ErrorReply | str | None:
        """Make room for these pages, and list them in the index. Return any cause of a refusal."""
        cost_bytes = sum(entry.cost_bytes for entry in entries)
        with self._lock:
            if cost_bytes > self._credit_bytes or time.monotonic() > self._credit_ends_at:
                self._credit_bytes, wanted_bytes = 0, max(cost_bytes, self.batch_bytes)
                if refusal := self._make_room(wanted_bytes, self._patience_s):
                    return refusal
                self._credit_bytes = wanted_bytes
                self._credit_ends_at = time.monotonic() + _CHECK_INTERVAL_S
            self._credit_bytes -= cost_bytes
            return self._pages.add(entries)

    def admit_records(self, entries: Sequence[Entry]) -> None:
        """Make room for these records, which are never refused.

        They have an index of their own, so they are evicted only for other records, the longest
        unused first. Pages give them room only on a server that is all but full.
        """
        deadline = time.monotonic() + self._patience_s
        with self._lock:
            while self._relieve(usage := self._read_usage()) and time.monotonic() < deadline:
                pass
            allowed_bytes = max(self._budget_bytes(usage, 0) * _RECORDS_SHARE, _MIN_RECORDS_BYTES)
            if (excess_bytes := self._records.stored_bytes() - int(allowed_bytes)) > 0:
                self._renew_records()
                self._evict(self._records, excess_bytes)
            self._records.add(entries)

    def forget(self, keys: Sequence[str]) -> None:
        """Remove the entries of values that have been deleted."""
        for index, holds_records in ((self._pages, False), (self._records, True)):
            if own := [key.encode() for key in keys if is_record(key) == holds_records]:
                index.remove(own)

    def note_out_of_memory(self, error: ErrorReply) -> None:
        """React to an OOM error. If INFO does not show the server's limit, halve the pool."""
        with self._lock:
            self._credit_bytes = 0
            usage = self._read_usage()
            if any(
                server.address == error.address and server.max_bytes for server in usage.servers
            ):
                return
            deadline = time.monotonic() + self._patience_s
            if self._sweep and self._sweep.delete_strays(error.address, RESERVE_BYTES):
                while self._sweep.adopt_strays() and time.monotonic() < deadline:
                    pass
                usage = self._read_usage()
            if usage.stored_bytes:
                self._ceiling_bytes = usage.stored_bytes // 2
                self._ceiling_ends_at = time.monotonic() + _CEILING_S
                self._make_room(0, self._patience_s)

    def note_hits(self, keys: Iterable[str]) -> None:
        """Have these values renewed soon."""
        if hits := dict.fromkeys(keys):
            with self._hits_lock:
                self._hits |= hits
            self._has_hits.set()

    def _maintain(self) -> None:
        next_check_at = time.monotonic() + _CHECK_INTERVAL_S
        while not self._closed.wait(_RENEWAL_PAUSE_S):
            self._has_hits.wait(next_check_at - time.monotonic())
            self._has_hits.clear()
            with suppress(StoreError), self._lock:  # the callers' own commands report an outage
                self._renew_hits()
                if time.monotonic() >= self._renew_records_at:
                    self._renew_records()
                if time.monotonic() >= next_check_at:
                    next_check_at = time.monotonic() + _CHECK_INTERVAL_S
                    # Pages from before the index stay untouched until a new page is stored.
                    if self._read_usage().stored_bytes:
                        self._make_room(0, _BACKGROUND_WORK_S)

    def _renew_hits(self) -> None:
        with self._hits_lock:
            hits, self._hits = self._hits, {}
        records = set(filter(is_record, hits))
        self._used_records.update(map(str.encode, records))
        if keys := [key.encode() for key in hits if key not in records]:
            self._pages.stored_bytes()  # to learn of the other clients' newest entries
        for start in reversed(range(0, len(keys), _MAX_RENEWALS)):
            self._pages.renew(keys[start : start + _MAX_RENEWALS])

    def _renew_records(self) -> None:
        self._renew_records_at = time.monotonic() + _RECORD_RENEWAL_S
        self._renew_hits()
        keys, self._used_records = list(self._used_records), set()
        if keys:
            self._records.stored_bytes()
            self._records.renew(keys)

    def _make_room(self, incoming_bytes: int, patience_s: float) -> str | None:
        """Evict until `incoming_bytes` more would fit the budget. Return why they do not, if so."""
        deadline, freed_bytes = time.monotonic() + patience_s, 0
        while True:
            usage = self._read_usage()
            is_late = time.monotonic() > deadline
            is_full = any(server.shortfall_bytes for server in usage.servers)
            if is_full and not is_late and self._relieve(usage):
                continue
            has_time = time.monotonic() < deadline - patience_s / 2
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
                return evicted.words
            if evicted >= excess_bytes:
                return None
            if is_late and not evicted:
                return "the pool is at its budget, and other clients take the room that it frees"
            freed_bytes += evicted

    def _adopt_strays(self, usage: _Usage, is_put: bool) -> bool:
        """Take a step of the sweep, and return whether to go on.

        Until strays are adopted they pass for other applications' keys, and newer pages are evicted
        in their place. So a put helps with a sweep that may find some, but not with a routine one.
        """
        if self._sweep is None:
            return False
        self._sweep.expects_strays |= not usage.stored_bytes
        return (self._sweep.expects_strays or not is_put) and self._sweep.adopt_strays()

    def _relieve(self, usage: _Usage) -> bool:
        """Free some memory on a server that is all but full. Return whether to go on."""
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
        """Delete the oldest values. Return the cost of those that no other client deleted first."""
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
        # In whole MiB, or the server's buffers would change the figure at every look.
        capacity_bytes = budget_bytes >> 20 << 20
        self.figures = {"used_bytes": usage.stored_bytes, "capacity_bytes": capacity_bytes}
        return usage

    def _budget_bytes(self, usage: _Usage, incoming_bytes: int) -> int:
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
