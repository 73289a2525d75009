"""The node's one thread: it owns the tiers, and answers every client in turn."""

import logging
import os
import socket
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from ascend_store.core.errors import StoreError
from ascend_store.core.reasons import Reason
from ascend_store.core.rules import Rules
from ascend_store.node.desk import lower, pages, pins, prompts, rule_file
from ascend_store.node.desk.context import Context
from ascend_store.node.desk.keeper import Keeper
from ascend_store.node.journal import Journal
from ascend_store.node.loop import Loop
from ascend_store.node.lower.family import Lower, Plan
from ascend_store.node.memory import Memory
from ascend_store.node.tier import MemoryTier, Tenure
from ascend_store.node.tiers import Tiers
from ascend_store.pool import wire
from ascend_store.pool.channel import Channel
from ascend_store.pool.control import peer_pid

logger = logging.getLogger(__name__)

_decoder: msgspec.msgpack.Decoder[wire.Request] = msgspec.msgpack.Decoder(wire.Request)
_EMBEDDED_HEADROOM_BYTES = 1 << 30
"""Nobody asked an embedded node for its memory, so it takes only this much ahead of need."""
_MAX_BACKLOG_BYTES = 4 << 20
_MAX_COUNT_NAMES = 256


@dataclass(eq=False)
class _Client:
    channel: Channel[wire.Request]
    pid: int
    hello: wire.Hello | None = None
    description: wire.Describe | None = None
    refused: bool = False
    tenure: Tenure = field(default_factory=Tenure)
    held_back: dict[int, tuple[int, wire.Reply]] = field(default_factory=dict)
    """By lease, grants that wait until so many bytes of the memory have been touched."""


class Server:
    def __init__(
        self, listener: socket.socket, capacity_bytes: int, embedded: bool, plan: Plan
    ) -> None:
        self._listener, self._embedded = listener, embedded
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._loop = Loop()
        self._loop.on_readable(listener.fileno(), self._accept)
        self._loop.on_readable(self._wake, self._lend_touched_memory)
        self._memory = Memory(capacity_bytes, self.wake)
        self._settings, self._rules = plan.settings, Rules()
        self._rules.is_current = not plan.settings.fleet
        self._tier = MemoryTier(capacity_bytes, rules=self._rules)
        self._lower = Lower(plan, self._loop, self._memory)
        refresh_s = plan.settings.refresh_interval
        self._tiers = Tiers(self._tier, self._lower.links, refresh_s, time.monotonic)
        self._reported: Counter[str] = Counter()
        self._clients: set[_Client] = set()
        self._started = self._last_engine = time.monotonic()
        self._journal = Journal(self._tiers, self._rules)
        node = Context(
            plan.settings.node_name,
            plan.settings,
            self._tiers,
            self._rules,
            self._journal,
            self._engines,
            self._status,
        )
        handlers = {
            name: handler
            for part in (lower, pages, pins, prompts)
            for name, handler in part.handlers(node).items()
        }
        self._rules.merge(rule_file.load(plan.settings))
        self._admin = Keeper(plan.settings, self._loop, self._rules, handlers, not embedded)

    @property
    def idle_s(self) -> float:
        """How long no engine has been attached. Asking for the status does not count."""
        attached = (c.description or (c.hello and c.hello.maps_memory) for c in self._clients)
        if self._tiers.ranks or any(attached):
            self._last_engine = time.monotonic()
        return time.monotonic() - self._last_engine

    def wake(self) -> None:
        """From any thread or signal handler: end `serve` soon."""
        os.eventfd_write(self._wake, 1)

    def serve(self) -> None:
        """Whatever has come, or comes within a moment."""
        tiers, desk = self._tiers, self._admin.desk
        is_busy = tiers.is_busy or desk.is_waiting
        self._loop.turn(0 if tiers.has_more or desk.has_more else 0.02 if is_busy else 0.25)
        tiers.advance()
        self._admin.tick()
        self._lower.tick()
        if self._tier.high_water:
            self._touch_ahead()

    def close(self, give_up: Callable[[], bool]) -> None:
        """Let the engines go, and then spend the grace period on the lower tiers."""
        self._loop.forget(self._listener.fileno())
        self._listener.close()
        for client in list(self._clients):
            self._drop(client)
        for _ in self._lower.wind_up(self._tiers):
            if give_up():
                break
            self.serve()
        self._admin.close()
        self._lower.close()

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except OSError as error:
            logger.warning("cannot accept a client: %s", error.strerror)
            time.sleep(0.01)  # out of descriptors, and the listener stays readable
            return
        client = _Client(Channel(sock, _decoder), peer_pid(sock))
        self._clients.add(client)
        self._watch(client)

    def _serve(self, client: _Client) -> None:
        channel = client.channel
        channel.flush()
        if channel.backlog < _MAX_BACKLOG_BYTES:
            channel.fill()
        try:
            for request in () if client.refused else channel.take():
                self._handle(client, request)
        except wire.ProtocolError as error:
            # Its leases stand until it closes the socket: it may still be copying.
            logger.warning("refusing process %d, which sent %s", client.pid, error)
            self._tier.counts["clients_refused"] += 1
            client.refused = True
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
        self._tiers.disconnect(client.tenure)

    def _watch(self, client: _Client) -> None:
        """A client that does not read its answers is not read from either."""
        reading = client.channel.backlog < _MAX_BACKLOG_BYTES
        self._loop.watch(client.channel, partial(self._serve, client), reading)

    def _send(self, client: _Client, reply: wire.Reply) -> None:
        channel = client.channel
        if client not in self._clients or (isinstance(reply, wire.Working) and channel.backlog):
            return
        channel.send(reply)
        if channel.backlog:
            self._watch(client)

    def _handle(self, client: _Client, request: wire.Request) -> None:
        send, tiers = partial(self._send, client), self._tiers
        if (client.hello is None) != isinstance(request, wire.Hello):
            raise wire.ProtocolError(f"{type(request).__name__} out of turn")
        match request:
            case wire.Hello():
                self._greet(client, request)
            case wire.Describe():
                client.description = request
            case wire.Lookup():
                tiers.lookup(request, partial(self._answer, client, request))
            case wire.Read():
                tiers.lease(client.tenure, request, send)
            case wire.Write():
                tiers.lease(client.tenure, request, partial(self._grant, client, request))
            case wire.End():
                # A grant that never left was never written, and is still owed an answer.
                unsent = client.held_back.pop(request.id, None)
                tiers.end(client.tenure, request.id, request.commit and not unsent)
                if unsent:
                    send(wire.Grant(id=request.id, trouble=Reason.CANCELLED))
            case wire.Report():
                for name, count in self._journal.hear(client.description, request).items():
                    if name in self._reported or len(self._reported) < _MAX_COUNT_NAMES:
                        self._reported[name] = min(self._reported[name] + count, 1 << 62)
            case wire.Rank():
                tiers.ranks.hear(client.tenure, client.pid, send, request)
            case wire.Listed():
                tiers.ranks.listed(client.tenure, request)
            case wire.Status():
                send(wire.State(id=request.id, status=self._status()))

    def _answer(self, client: _Client, lookup: wire.Lookup, reply: wire.Reply) -> None:
        self._send(client, reply)
        if isinstance(reply, wire.Found):
            self._journal.looked_up(client.description, lookup, reply)

    def _engines(self) -> list[wire.Describe]:
        return [client.description for client in self._clients if client.description]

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
        )
        client.channel.send(welcome, self._memory.descriptor if hello.maps_memory else None)
        if hello.maps_memory:
            client.channel.send(wire.Ready(size_bytes=self._memory.ready_bytes))
            self._touch_ahead()

    def _grant(self, client: _Client, request: wire.Write, reply: wire.Reply) -> None:
        offsets = reply.offsets if isinstance(reply, wire.Grant) else b""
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
                client.channel.send(wire.Ready(size_bytes=ready))
            self._watch(client)

    def _status(self) -> dict[str, Any]:
        tier = self._tier
        return {
            "pid": os.getpid(),
            "embedded": self._embedded,
            "uptime_s": round(time.monotonic() - self._started, 1),
            "pages": tier.num_pages,
            "capacity_bytes": tier.capacity_bytes,
            "used_bytes": tier.used_bytes,
            "leased_bytes": tier.leased_bytes,
            "resident_bytes": self._memory.ready_bytes,
            "counts": dict(sorted((self._reported + self._tiers.counts).items())),
            **self._admin.status,
            **self._lower.status(self._tiers),
            "engines": [
                {
                    "pid": client.pid,
                    "model": said.model,
                    "role": said.role,
                    "namespace": said.namespace,
                    "fields": said.fields,
                }
                for client in sorted(self._clients, key=lambda client: client.pid)
                if (said := client.description)
            ],
        }
