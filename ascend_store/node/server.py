"""The node's one thread: it owns the tiers, and answers every client in turn."""

import logging
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from typing import Any

import msgspec

from ascend_store.admin.handlers.context import HandlerContext
from ascend_store.admin.handlers.pins import PinManager
from ascend_store.admin.handlers.table import all_handlers
from ascend_store.admin.supervisor import AdminProcessSupervisor
from ascend_store.core.errors import StoreError
from ascend_store.core.reasons import Reason
from ascend_store.features.capacity.workload_sampler import WorkloadSampler
from ascend_store.features.hints.node_hints import NodeHints
from ascend_store.features.kv_events.eviction_notifier import EvictionNotifier
from ascend_store.features.miss_analysis.request_log import RequestLog
from ascend_store.ipc.channel import Channel
from ascend_store.ipc.event_loop import EventLoop
from ascend_store.node import usage
from ascend_store.node.engine_sessions import EngineSession, EngineSessions
from ascend_store.node.eviction import EVICTIONS
from ascend_store.node.eviction.fallback import with_lru_fallback
from ascend_store.node.feature_guard import FeatureGuard, FeatureGuards
from ascend_store.node.lease_scheduler import LeaseScheduler
from ascend_store.node.memory.memory_tier import ClientLeases, MemoryTier
from ascend_store.node.memory.region import MemoryRegion
from ascend_store.node.namespace_registry import NamespaceRegistry
from ascend_store.node.tiers.processes import NodeConfig, TierProcesses
from ascend_store.pool_client.node_control import peer_pid
from ascend_store.protocol import wire
from ascend_store.protocol.hints import REFUSED, HintMessage, HintRefusal
from ascend_store.rules import rule_file
from ascend_store.rules.store import RuleStore

logger = logging.getLogger(__name__)

_decoder: msgspec.msgpack.Decoder[wire.Request] = msgspec.msgpack.Decoder(wire.Request)
_VERSION = version("ascend-store")
_EMBEDDED_HEADROOM_BYTES = 1 << 30
"""Nobody asked an embedded node for its memory, so it takes only this much ahead of need."""
_MAX_BACKLOG_BYTES = 4 << 20
_ACCEPT_PAUSE_S = 0.25
_GIVE_WAY_S = 0.005
"""How long a save lets lookups and loads go first. A hand-over may be waiting for it."""


@dataclass(eq=False)
class _Client:
    channel: Channel[wire.Request]
    engine: EngineSession = field(init=False)
    hello: wire.Hello | None = None
    refused: bool = False
    has_lost_track: bool = False
    tenure: ClientLeases = field(default_factory=ClientLeases)
    held_back: dict[int, tuple[int, wire.Reply]] = field(default_factory=dict)
    """By lease, grants that wait until so many bytes of the memory have been touched."""


class NodeServer:
    def __init__(
        self, listener: socket.socket, capacity_bytes: int, embedded: bool, plan: NodeConfig
    ) -> None:
        self._listener, self._embedded = listener, embedded
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._accept_again_at: float | None = None
        """When to watch the listener again, after the node has failed to accept a client."""
        self._loop = EventLoop()
        self._loop.on_readable(listener.fileno(), self._accept)
        self._loop.on_readable(self._wake, self._lend_touched_memory)
        self._memory = MemoryRegion(capacity_bytes, self.wake)
        self._settings, self._rules = plan.settings, RuleStore()
        self._rules.is_current = not plan.settings.fleet
        self._features = features = FeatureGuards()
        eviction = with_lru_fallback(EVICTIONS[plan.settings.eviction], features.learned_eviction)
        self._tier = MemoryTier(capacity_bytes, eviction, self._rules, features)
        self._lower = TierProcesses(plan, self._loop, self._memory, self._tier.eviction.outlook)
        refresh_s = plan.settings.refresh_interval
        self._tiers = LeaseScheduler(
            self._tier, self._lower.links, refresh_s, time.monotonic, plan.identity
        )
        self._clients: set[_Client] = set()
        self._writes: dict[_Client, tuple[wire.WriteLeaseRequest, float]] = {}
        """The saves that are giving way, and until when. The oldest is first."""
        self._started = self._last_engine = time.monotonic()
        self._journal = RequestLog(self._tiers, self._rules)
        self._engines = EngineSessions(self._tiers, self._rules, self._journal)
        self._demand = WorkloadSampler(self._tier)
        self._removals = EvictionNotifier(self._tier, self._lower.links, self._engines.followers)
        self._profiles = NamespaceRegistry(self._rules, self._engines.descriptions)
        self._hints = NodeHints(self._tier, plan.settings.max_keep, time.monotonic)
        node = self._context()
        self._pins = PinManager(node)
        self._engines.listeners += [
            features.pins.listener(self._pins.looked_up),
            features.hints.listener(self._hints.forks.looked_up),
        ]
        self._background: list[tuple[FeatureGuard, PinManager | NodeHints | EvictionNotifier]] = [
            (features.pins, self._pins),
            (features.hints, self._hints),
            (features.events, self._removals),
        ]
        features.hints.on_failure.append(self._hints.end_all_keeps)
        features.events.on_failure.append(self._removals.withdraw_all)
        self._rules.merge(rule_file.load(plan.settings))  # once all that follow rules listen
        handlers = all_handlers(node, self._pins, self._demand)
        self._admin = AdminProcessSupervisor(
            plan.settings, self._loop, self._rules, handlers, not embedded
        )

    @property
    def idle_s(self) -> float:
        """How long no engine has been attached. Asking for the status does not count."""
        workers = (client.hello and client.hello.maps_memory for client in self._clients)
        if self._engines or self._tiers.ranks or any(workers):
            self._last_engine = time.monotonic()
        return time.monotonic() - self._last_engine

    @property
    def admin(self) -> AdminProcessSupervisor:
        return self._admin

    def replace_listener(self, listener: socket.socket) -> None:
        """Accept new clients on `listener`. Those that are connected stay."""
        self._loop.forget(self._listener.fileno())
        self._listener.close()
        self._listener, self._accept_again_at = listener, None
        self._loop.on_readable(listener.fileno(), self._accept)

    def wake(self) -> None:
        """From any thread or signal handler: end `serve` soon."""
        os.eventfd_write(self._wake, 1)

    def serve(self) -> None:
        """Whatever has come, or comes within a moment."""
        tiers, desk = self._tiers, self._admin.desk
        is_busy = tiers.is_busy or desk.is_waiting
        has_more = tiers.has_more or desk.has_more
        for feature, task in self._background:
            has_more = has_more or (feature.is_on and task.has_more)
        self._loop.turn(0 if has_more or self._writes else 0.02 if is_busy else 0.25)
        self._take_writes()
        tiers.advance()
        self._admin.tick()
        self._profiles.tick()
        for feature, task in self._background:
            feature.call(task.tick)
        self._resume_accepting()
        self._lower.tick()
        if self._tier.high_water:
            self._touch_ahead()

    def close(self, give_up: Callable[[], bool]) -> None:
        """Let the engines go, and then spend the grace period on the lower tiers."""
        self._loop.forget(self._listener.fileno())
        self._listener.close()
        self._accept_again_at = None
        self._tiers.is_draining = True
        for client in list(self._clients):  # An engine may have gone just before.
            self._serve(client)
        self._tiers.searches.leave(has_engines=bool(self._engines))
        for client in list(self._clients):
            self._drop(client)
        for _ in self._lower.wind_up(self._tiers):
            if give_up():
                break
            self.serve()
        self._admin.close()
        self._lower.close()

    def _context(self) -> HandlerContext:
        return HandlerContext(
            self._settings.node_name,
            self._settings,
            self._tiers,
            self._rules,
            self._journal,
            self._engines.descriptions,
            self._status,
        )

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except OSError as error:
            logger.warning("cannot accept a client: %s", error.strerror)
            # The listener stays readable, so watching it would keep the node's thread spinning.
            self._loop.forget(self._listener.fileno())
            self._accept_again_at = time.monotonic() + _ACCEPT_PAUSE_S
            return
        client = _Client(Channel(sock, _decoder))
        client.engine = EngineSession(peer_pid(sock), partial(self._send, client))
        self._clients.add(client)
        self._watch(client)

    def _resume_accepting(self) -> None:
        if self._accept_again_at is not None and time.monotonic() >= self._accept_again_at:
            self._accept_again_at = None
            self._loop.on_readable(self._listener.fileno(), self._accept)

    def _serve(self, client: _Client) -> None:
        channel = client.channel
        channel.flush()
        if channel.backlog < _MAX_BACKLOG_BYTES:
            channel.fill()
        with self._answering(client):
            for request in () if client.refused else channel.take():
                self._handle(client, request)

    @contextmanager
    def _answering(self, client: _Client) -> Iterator[None]:
        channel = client.channel
        try:
            yield
        except wire.ProtocolError as error:
            # Its leases stand until it closes the socket: it may still be copying.
            logger.warning("refusing process %d, which sent %s", client.engine.pid, error)
            self._tier.counts["clients_refused"] += 1
            client.refused = True
            self._writes.pop(client, None)
            channel.send(wire.Refused(error=f"the node was sent {error}"))
        if client.refused:
            channel.discard()
        if channel.ended:
            self._drop(client)
        else:
            self._watch(client)

    def _drop(self, client: _Client) -> None:
        self._loop.close(client.channel)
        self._clients.remove(client)
        self._writes.pop(client, None)
        self._tiers.disconnect(client.tenure)
        self._engines.disconnect(client.engine)

    def _watch(self, client: _Client) -> None:
        """A client that does not read its answers is not read from either."""
        reading = client.channel.backlog < _MAX_BACKLOG_BYTES
        self._loop.watch(client.channel, partial(self._serve, client), reading)

    def _send(self, client: _Client, reply: wire.Reply) -> None:
        channel = client.channel
        if client not in self._clients or (isinstance(reply, wire.InProgress) and channel.backlog):
            return
        if isinstance(reply, wire.PagesRemoved):  # an engine that nobody steps reads none of them
            was_told = client.has_lost_track
            client.has_lost_track = channel.backlog > _MAX_BACKLOG_BYTES // 4
            if client.has_lost_track:
                if was_told:
                    return
                reply = wire.PagesRemoved(keys=b"", everything=True)
        channel.send(reply)
        if channel.backlog:
            self._watch(client)

    def _handle(self, client: _Client, request: wire.Request) -> None:
        send, tiers, estimates = client.engine.send, self._tiers, self._features.estimates
        waiting, _ = self._writes.get(client, (None, 0))
        if waiting and (isinstance(request, wire.WriteLeaseRequest) or request.id == waiting.id):
            self._take_write(client)
        if (client.hello is None) != isinstance(request, wire.Hello):
            raise wire.ProtocolError(f"{type(request).__name__} out of turn")
        match request:
            case wire.Hello():
                self._greet(client, request)
            case wire.EngineInfo():
                self._profiles.hear(request)
                self._engines.describe(client.engine, request)
            case wire.Lookup():
                self._engines.lookup(client.engine, request)
                if not request.is_repeat:
                    estimates.call(self._demand.looked_up, client.engine.said, request)
            case wire.ReadLeaseRequest():
                tiers.lease(client.tenure, request, send)
            case wire.WriteLeaseRequest():
                self._writes[client] = request, time.monotonic() + _GIVE_WAY_S
            case wire.EndLease():
                # A grant that never left was never written, and is still owed an answer.
                unsent = client.held_back.pop(request.id, None)
                tiers.end(client.tenure, request.id, request.commit and not unsent)
                if unsent:
                    send(wire.LeaseGrant(id=request.id, trouble=Reason.CANCELLED))
            case wire.StatsReport():
                self._engines.report(client.engine, request)
                estimates.call(self._demand.reported, client.engine.said, request)
            case wire.DirectRankStatus():
                tiers.ranks.hear(client.tenure, client.engine.pid, send, request)
            case wire.ProxyReply():
                tiers.ranks.listed(client.tenure, request)
            case wire.HintUpdate():
                self._hear_hint(request.notice)
            case wire.CreateHold():
                tiers.promises.make(client.tenure, request, send)
            case wire.RenewHold():
                tiers.promises.renew(request.name, request.seconds)
            case wire.ReleaseHold():
                tiers.promises.release(request.name)
            case wire.StatusRequest():
                send(wire.StatusReply(id=request.id, status=self._status()))

    def _hear_hint(self, notice: HintMessage) -> None:
        self._features.hints.call_for_client(self._hints.hear, notice)
        if notice.has_ended and not self._features.hints.is_on:
            self._tier.counts[REFUSED + HintRefusal.NO_NODE] += notice.hint.num_for_node

    def _take_writes(self) -> None:
        """The first, and any that have given way for long enough."""
        now = time.monotonic()
        for place, (client, (_, due)) in enumerate(list(self._writes.items())):
            if place and now < due:
                return
            with self._answering(client):
                self._take_write(client)

    def _take_write(self, client: _Client) -> None:
        request, _ = self._writes.pop(client)
        self._tiers.lease(client.tenure, request, partial(self._grant, client, request))
        if not request.pages.origin.is_in_transit:
            self._features.estimates.call(self._demand.saving, request.pages)

    def _greet(self, client: _Client, hello: wire.Hello) -> None:
        if hello.protocol != wire.PROTOCOL:
            raise wire.ProtocolError(
                f"protocol {hello.protocol}, and speaks {wire.PROTOCOL}: upgrade the older side"
            )
        client.hello = hello
        welcome = wire.Welcome(
            id=hello.id,
            capacity_bytes=self._tier.capacity_bytes,
            embedded=self._embedded,
            tiers={link.tier: link.label for link in self._lower.links},
            direct_only=not all(link.moves_data for link in self._lower.links),
            takes_promises=True,
            takes_renewals=True,
        )
        client.channel.send(welcome, self._memory.descriptor if hello.maps_memory else None)
        if hello.maps_memory:
            client.channel.send(wire.MemoryReady(size_bytes=self._memory.ready_bytes))
            self._touch_ahead()

    def _grant(self, client: _Client, request: wire.WriteLeaseRequest, reply: wire.Reply) -> None:
        offsets = reply.offsets if isinstance(reply, wire.LeaseGrant) else b""
        last = max(memoryview(offsets).cast("q"), default=wire.SKIP)
        needed = last + request.pages.shape.size_bytes
        if last == wire.SKIP or needed <= self._memory.ready_bytes:
            self._send(client, reply)
        else:
            client.held_back[request.id] = (needed, reply)

    def _touch_ahead(self) -> None:
        headroom = _EMBEDDED_HEADROOM_BYTES if self._embedded else self._tier.capacity_bytes
        self._memory.want(self._tier.high_water + headroom)

    def _lend_touched_memory(self) -> None:
        os.eventfd_read(self._wake)
        if self._memory.error is not None:
            raise StoreError(f"the host refuses the node's memory: {self._memory.error.strerror}")
        ready = self._memory.ready_bytes
        for link in self._lower.links:
            link.memory_is_ready(ready)
        for client in self._clients:
            for lease_id, (needed, grant) in list(client.held_back.items()):
                if needed <= ready:
                    del client.held_back[lease_id]
                    client.channel.send(grant)
            if client.hello and client.hello.maps_memory and not client.channel.backlog:
                client.channel.send(wire.MemoryReady(size_bytes=ready))
            self._watch(client)

    def _status(self) -> dict[str, Any]:
        tier, tiers = self._tier, self._tiers
        queues = tiers.queues()
        queues["saves"] += len(self._writes)
        latencies = {"lookup": self._engines.lookups} | tiers.latencies
        for link in self._lower.links:
            latencies |= link.latencies
        features = self._features
        shares = features.usage.call(usage.status, tier, self._rules) or {}
        recent = features.miss_analysis.call(self._journal.recent) or {}
        estimates = features.estimates.call(self._demand.status) or {}
        counts = self._engines.counts + tiers.counts + Counter(features.counts())
        return {
            "node": self._settings.node_name,
            "version": _VERSION,
            "pid": os.getpid(),
            "embedded": self._embedded,
            "uptime_s": round(time.monotonic() - self._started, 1),
            "draining": tiers.is_draining,
            "pages": tier.num_pages,
            "capacity_bytes": tier.capacity_bytes,
            "used_bytes": tier.used_bytes,
            "leased_bytes": tier.leased_bytes,
            "promises": len(tiers.promises),
            "resident_bytes": self._memory.ready_bytes,
            "pinned_bytes": tier.pinned_bytes,
            **shares,
            "queues": queues,
            "recent": recent,
            **estimates,
            "counts": dict(sorted(counts.items())),
            "latencies": {name: each.status() for name, each in latencies.items()},
            **self._admin.status,
            **self._lower.status(tiers),
            "engines": self._engines.status(),
        }
