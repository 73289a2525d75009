"""One lower tier: calls with deadlines, and the circuit breaker. A state machine."""

import itertools
import logging
import signal
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from ascend_store.core.backend import Result
from ascend_store.core.pages import KEY_BYTES, LayoutEntry, PageShape, Tier
from ascend_store.core.reasons import Reason
from ascend_store.ipc.child_process import ChildProcess
from ascend_store.node.tiers.child_messages import (
    LANES,
    DiskEvicted,
    FromTier,
    TierCall,
    TierOp,
    TierReply,
    TierState,
)
from ascend_store.protocol.eviction_scores import EvictionScores
from ascend_store.protocol.slot_call import OnRecords, SlotCall
from ascend_store.protocol.wire import FatalError, MemoryReady
from ascend_store.storage.layout_directory import Listings, OnListed
from ascend_store.storage.page_io import GET_BYTES, PUT_BYTES
from ascend_store.storage.throughput import WINDOW_S, ThroughputEstimator
from ascend_store.utils.histogram import Histogram

logger = logging.getLogger(__name__)

CALL_BYTES = {TierOp.GET: GET_BYTES, TierOp.PUT: PUT_BYTES}
_SLOWEST_BYTES_PER_S, _SLOWEST_KEYS_PER_S = 4 << 20, 10_000
"""Add to a call's deadline. Above these, a tier is slow, and not down."""
_CONNECT_S, _REGISTER_BYTES_PER_S = 15.0, 1 << 30
_PROBE_INTERVAL_S = 1.0
_MIN_PAUSE_S, _MAX_PAUSE_S = 0.25, 4.0
_STABLE_S = 30.0

Action = Callable[[], None]
OnDone = Callable[[bytes, Callable[[Action], None]], None]
"""Gets a `Result` for each page, and a function that runs an action once nothing can still touch
the memory of the pages that are not `OK`."""
Spawn = Callable[[Callable[[ChildProcess, FromTier], None]], ChildProcess]


class _Pending(NamedTuple):
    call: TierCall
    on_done: Callable[[TierReply, Callable[[Action], None]], None]
    size_bytes: int
    sent_at: float
    allowed_s: float
    mark: float


@dataclass(eq=False)
class _Client:
    child: ChildProcess
    started_at: float
    up_at: float | None = None
    pending: dict[int, _Pending] = field(default_factory=dict)
    retired_bytes: int = 0
    after_exit: list[Action] = field(default_factory=list)
    killed: bool = False


class TierClient:
    """At a deadline or an error the child is killed, its callers are answered, and `trouble` holds
    until a new child has connected. A child whose library might write late is replaced too, but
    serves on until its successor is there.
    """

    def __init__(
        self,
        tier: Tier,
        label: str,
        spawn: Spawn,
        timeout_s: float,
        capacity_bytes: int,
        clock: Callable[[], float],
        moves_data: bool = True,
    ) -> None:
        self.tier, self.label = tier, label
        self.moves_data = moves_data
        """If not, it only tells which keys it has, for engines that move their pages themselves."""
        self.down, self.late = Reason(f"{tier}_down"), Reason(f"{tier}_late")
        self.speeds = {op: ThroughputEstimator() for op in TierOp}
        self.latency_s = 0.0
        """Of the last `EXISTS`."""
        self.refusal = ""
        """As the last `PUT` gave it."""
        self.num_unrecorded = 0
        """Namespaces whose last invalidation is not yet written down in this tier."""
        self.figures: dict[str, int] = {}
        self.counts: Counter[str] = Counter()
        self.latencies: dict[str, Histogram] = defaultdict(Histogram)
        self.on_evicted: Callable[[bytes], None] = lambda keys: None
        self.outlook: Callable[[bytes], EvictionScores | None] = lambda keys: None
        self._spawn, self._timeout_s, self._clock = spawn, timeout_s, clock
        self._capacity_bytes, self._ready_bytes = capacity_bytes, 0
        self._ids = itertools.count(1)
        self._clients: list[_Client] = []
        self.error = ""
        self._pause_s, self._retry_at, self._probe_at = _MIN_PAUSE_S, 0.0, 0.0
        self._serving: _Client | None = None
        """The first child takes calls while it connects. Later ones must show that they can."""
        self._serving = self._start()

    @property
    def is_open(self) -> bool:
        return self._serving is not None

    @property
    def knows_its_keys(self) -> bool:
        """A disk that is still finding its files would show a stored value as absent."""
        return self.is_connected and not self.figures.get("scanning")

    @property
    def is_connected(self) -> bool:
        return self._serving is not None and self._serving.up_at is not None

    @property
    def is_busy(self) -> bool:
        return len(self._clients) != 1 or bool(self._clients[0].pending)

    def trouble(self, wait_s: float) -> Reason | None:
        """Why a lookup that can wait so long should not even ask."""
        if not self.is_open:
            return self.down
        slow = (
            max(self.latency_s, self.oldest_s(TierOp.EXISTS), self.oldest_s(TierOp.LIST)) > wait_s
        )
        return self.late if slow or self.oldest_s(TierOp.GET) > self._timeout_s else None

    def oldest_s(self, op: TierOp) -> float:
        now = self._clock()
        return now - min((pending.sent_at for pending in self._calls(op)), default=now)

    def num_pages_to_send(self, op: TierOp, shape: PageShape) -> int:
        """How many the next put or get may have. 0 until one in flight has ended."""
        calls = self._calls(op)
        window = min(self.speeds[op].bytes_per_s * WINDOW_S, self._capacity_bytes / 4)
        room = window - sum(pending.size_bytes for pending in calls)
        if not self.is_open or len(calls) >= LANES[op] or (calls and room < shape.size_bytes):
            return 0
        return max(1, int(min(room, window / 4, CALL_BYTES[op])) // shape.size_bytes)

    def call(
        self, op: TierOp, keys: bytes, shape: PageShape, offsets: Sequence[int], on_done: OnDone
    ) -> None:
        """Only while `is_open`. `on_done` is called once, later."""
        call = TierCall(op=op, keys=keys, shape=shape, offsets=list(offsets))
        self.send(call, lambda done, when_safe: on_done(done.results, when_safe))

    def exchange(
        self,
        key: bytes,
        ours: Listings,
        on_listed: OnListed,
        superseded: Sequence[LayoutEntry] = (),
    ) -> None:
        """The same, for a directory."""
        self.send(
            TierCall(
                op=TierOp.LIST, keys=key, listings=(*ours.items(),), superseded=(*superseded,)
            ),
            lambda done, _: on_listed(
                None if Result.FAILED in done.results else dict(done.listings)
            ),
        )

    def run_slot_call(self, call: SlotCall, on_records: OnRecords) -> None:
        """The same, for the table that holds the roster."""
        self.send(
            TierCall(op=TierOp.SLOTS, slot_call=call), lambda done, _: on_records(done.records)
        )

    def send(
        self, call: TierCall, on_done: Callable[[TierReply, Callable[[Action], None]], None]
    ) -> None:
        """The same, for any call, and with all of its answer."""
        assert self._serving is not None
        call.id, keys, shape = next(self._ids), call.keys, call.shape
        if self.tier is Tier.DISK and call.op in (TierOp.EXISTS, TierOp.PUT, TierOp.GET):
            call.outlook = self.outlook(keys)
        now, size_bytes = self._clock(), len(call.offsets) * shape.size_bytes
        others = self._serving.pending.values()
        ahead_bytes = size_bytes and sum(pending.size_bytes for pending in others)
        allowed_s = self._timeout_s + (ahead_bytes + size_bytes) / _SLOWEST_BYTES_PER_S
        allowed_s += len(keys) // KEY_BYTES * len(shape.sizes) / _SLOWEST_KEYS_PER_S
        mark = self.speeds[call.op].begin(now)
        self._serving.pending[call.id] = _Pending(call, on_done, size_bytes, now, allowed_s, mark)
        self._serving.child.send(call)

    def memory_is_ready(self, size_bytes: int) -> None:
        self._ready_bytes = size_bytes
        for client in self._clients:
            client.child.send(MemoryReady(size_bytes=size_bytes))

    def tick(self) -> None:
        now = self._clock()
        for client in list(self._clients):
            if client.killed:
                if client.child.has_exited:
                    self._clients.remove(client)
                    for action in client.after_exit:
                        action()
            elif now > self._deadline(client):
                self._break(client, "it does not answer")
            elif client.up_at is not None and client is not self._serving and not client.pending:
                self._kill(client)
        # A killed child that does not go is stuck in the kernel, and the next would be too.
        wanted = len(self._clients) < 2 and all(
            client.retired_bytes and not client.killed for client in self._clients
        )
        if wanted and now >= self._retry_at:
            self._start()
        if self.is_connected and now > self._probe_at and not self._calls(TierOp.EXISTS):
            self.call(TierOp.EXISTS, bytes(KEY_BYTES), PageShape((1,)), (), lambda *_: None)

    def close(self, timeout_s: float) -> None:
        for client in self._clients:
            client.child.end(signal.SIGTERM)
            client.child.wait(timeout_s if client.up_at is not None else 0)
            client.child.end()

    def status(self) -> dict[str, Any]:
        speeds = {op.name.lower(): self.speeds[op].bytes_per_s for op in (TierOp.GET, TierOp.PUT)}
        return {
            "name": self.label,
            "state": "up" if self.is_connected else "connecting" if self.is_open else "down",
            "error": self.error,
            "pid": self._serving.child.pid if self._serving else None,
            "unrecorded_invalidations": self.num_unrecorded,
            "retired_bytes": sum(client.retired_bytes for client in self._clients),
            **{f"{op}_bytes_per_s": None if s == inf else round(s) for op, s in speeds.items()},
            **self.figures,
        }

    def _calls(self, op: TierOp) -> list[_Pending]:
        return [p for client in self._clients for p in client.pending.values() if p.call.op is op]

    def _deadline(self, client: _Client) -> float:
        if (up_at := client.up_at) is None:
            return client.started_at + _CONNECT_S + self._capacity_bytes / _REGISTER_BYTES_PER_S
        ends = (max(p.sent_at, up_at) + p.allowed_s for p in client.pending.values())
        return min(ends, default=inf)

    def _start(self) -> _Client | None:
        self._retry_at = self._clock() + self._pause_s
        try:
            client = _Client(self._spawn(self._hear), self._clock())
        except OSError as error:
            self._say(f"cannot start its process: {error.strerror}")
            return None
        client.child.send(MemoryReady(size_bytes=self._ready_bytes))
        self._clients.append(client)
        return client

    def _hear(self, child: ChildProcess, word: FromTier) -> None:
        client = next((c for c in self._clients if c.child is child and not c.killed), None)
        if client is None:
            return
        match word:
            case FatalError():
                self._break(client, word.error)
            case TierState():
                self.figures = word.figures
                if client.up_at is None:
                    client.up_at, self._serving, self.latency_s = self._clock(), client, 0.0
                    self._say("")
            case DiskEvicted():
                self.on_evicted(word.keys)
            case TierReply():
                self._end(client, client.pending.pop(word.id), word)
                if client.retired_bytes > max(self._capacity_bytes // 4, CALL_BYTES[TierOp.GET]):
                    self._break(client, "too many of its gets fail")

    def _end(self, client: _Client, pending: _Pending, done: TierReply) -> None:
        now, op, num_pages = self._clock(), pending.call.op, len(done.results)
        moved_bytes = pending.size_bytes * done.results.count(Result.OK) // num_pages
        telling = client.up_at is not None and pending.sent_at >= client.up_at
        # A library that gives up by itself after a long wait has shown how fast the tier is not.
        gave_up = not client.killed and now - pending.sent_at > self._timeout_s / 2
        measured_bytes = pending.size_bytes if gave_up else moved_bytes
        self.speeds[op].end(now, pending.mark, measured_bytes if telling else 0)
        if telling:
            self.latencies[f"{op.name.lower()}.{self.tier}"].add(now - pending.sent_at)
        if op is TierOp.EXISTS:
            self.latency_s = now - pending.sent_at if telling else 0.0
            self._probe_at = now + _PROBE_INTERVAL_S
        if op is TierOp.PUT:
            self.refusal = done.refusal
        if done.tainted:
            client.retired_bytes += pending.size_bytes - moved_bytes
        pending.on_done(done, client.after_exit.append if done.tainted else _at_once)

    def _break(self, client: _Client, error: str) -> None:
        now = self._clock()
        if client.up_at is not None and now > client.up_at + _STABLE_S:
            self._pause_s = _MIN_PAUSE_S
        self._retry_at, self._pause_s = now + self._pause_s, min(2 * self._pause_s, _MAX_PAUSE_S)
        if client is self._serving:
            self._serving = None
            self.counts[f"outages.{self.tier}"] += 1
        if self._serving is None:
            self._say(error)
        self._kill(client)
        while client.pending:
            pending = client.pending.pop(next(iter(client.pending)))
            results = bytes([Result.FAILED]) * (len(pending.call.keys) // KEY_BYTES)
            self._end(client, pending, TierReply(results=results, tainted=True))

    def _kill(self, client: _Client) -> None:
        client.killed = True
        client.child.end()

    def _say(self, error: str) -> None:
        """One line when the state changes, not one for each attempt."""
        if error and not self.error:
            logger.warning("the %s (%s) is down: %s", self.tier, self.label, error)
        elif self.error and not error:
            logger.info("the %s (%s) is up again", self.tier, self.label)
        self.error = error


def _at_once(action: Action) -> None:
    action()
