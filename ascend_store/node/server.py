"""The node's sockets and main loop: it accepts clients, decodes their messages and sends replies.

`node.py` decides what each message does.
"""

import logging
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import msgspec

from ascend_store.core.errors import StoreError
from ascend_store.ipc.channel import Channel
from ascend_store.node.engine_sessions import EngineSession
from ascend_store.node.invalidation.roster import RosterLimits
from ascend_store.node.memory.memory_tier import MemoryTier
from ascend_store.node.node import Node
from ascend_store.node.runtime import NodeRuntime
from ascend_store.node.status import StatusReporter
from ascend_store.node.tiers.processes import NodeConfig, TierProcesses
from ascend_store.protocol import wire

logger = logging.getLogger(__name__)

_decoder: msgspec.msgpack.Decoder[wire.Request] = msgspec.msgpack.Decoder(wire.Request)
_EMBEDDED_HEADROOM_BYTES = 1 << 30
"""An embedded node pre-faults only this much of its shared memory beyond the part that pages have
used, because no operator has set memory aside for it. A served node pre-faults all of its memory
as soon as it starts.
"""
_MAX_BACKLOG_BYTES = 4 << 20
_READ_BYTES_WITH_TIERS = 8 << 10
"""How much a node with lower tiers reads from one client in a turn of its main loop. While the node
worked through a whole burst of lookups, the tiers' replies would lie unread and seem to be late.
"""
_ACCEPT_PAUSE_S = 0.25
_BUSY_POLL_S, _IDLE_POLL_S = 0.02, 0.25


@dataclass(eq=False)
class _Client:
    channel: Channel[wire.Request]
    session: EngineSession = field(init=False)
    hello: wire.Hello | None = None
    refused: bool = False
    has_missed_removals: bool = False
    """Whether this client has fallen too far behind in reading its socket to be sent each
    `PagesRemoved`. It has been sent one notice that any page may be gone, and gets no more until it
    catches up.
    """


class NodeServer:
    """Serves every client of one node in turn, on the calling thread."""

    def __init__(
        self,
        listener: socket.socket,
        memory: MemoryTier,
        embedded: bool,
        config: NodeConfig,
        runtime: NodeRuntime,
        roster_limits: RosterLimits,
    ) -> None:
        """Create the shared memory that `memory` allocates from, and start the lower tiers."""
        self._listener, self._embedded = listener, embedded
        self._runtime, self._clock = runtime, runtime.clock
        self._wake = runtime.new_event_fd()
        self._accept_again_at: float | None = None
        """After `accept` has failed, for example for lack of file descriptors, the time at which
        the node tries to accept clients again. Otherwise None.
        """
        self.loop = runtime.new_event_loop()
        self.loop.on_readable(listener.fileno(), self._accept)
        self.loop.on_readable(self._wake.descriptor, self._on_memory_touched)
        self._region = region = runtime.new_memory_region(memory.capacity_bytes, self.wake)
        self._tiers = TierProcesses(config, self.loop, region, memory.eviction.disk_scores, runtime)
        self.node = Node(
            memory,
            self._tiers.tier_clients,
            refresh_s=config.settings.refresh_interval,
            clock=self._clock,
            roster_limits=roster_limits,
            identity=config.identity,
            touched_bytes=lambda: region.ready_bytes,
        )
        self.reporter = StatusReporter(
            config.settings.node_name, embedded, self.node, region, self._tiers, self._clock
        )
        self._clients: dict[_Client, None] = {}
        """The connected clients. This is a dict used as an ordered set, so that clients are served
        in a reproducible order, which a `set` of objects would not give.
        """
        self._last_engine = self._clock()
        if not embedded:
            region.want(memory.capacity_bytes)

    @property
    def idle_s(self) -> float:
        """The seconds since an engine was last attached to the node, which is 0 while one is. A
        client that only asks for the status does not count as an engine.
        """
        workers = (client.hello and client.hello.maps_memory for client in self._clients)
        if self.node.sessions or self.node.ranks or any(workers):
            self._last_engine = self._clock()
        return self._clock() - self._last_engine

    def replace_listener(self, listener: socket.socket) -> None:
        """Accept new clients on `listener`. Connected clients stay connected."""
        self.loop.forget(self._listener.fileno())
        self._listener.close()
        self._listener, self._accept_again_at = listener, None
        self.loop.on_readable(listener.fileno(), self._accept)

    def wake(self) -> None:
        """Make the current `serve` return soon. Any thread or signal handler may call this."""
        self._wake.set()

    def serve(self) -> None:
        """Run one turn of the main loop: wait briefly for messages, then do background work."""
        node, plugins = self.node, self.node.plugins
        if node.has_more or plugins.has_more:
            timeout_s = 0.0
        elif node.is_busy or plugins.is_waiting:
            timeout_s = _BUSY_POLL_S
        else:
            timeout_s = _IDLE_POLL_S
        self.loop.turn(timeout_s)
        node.advance()
        node.namespaces.tick()
        plugins.tick()
        self._resume_accepting()
        self._tiers.tick()
        if node.memory.high_water:
            self._touch_ahead()

    def close(self, should_abort: Callable[[], bool]) -> None:
        """Disconnect the engines, and write pages to the lower tiers for at most the grace period.

        The writing stops early once `should_abort` returns True.
        """
        self.loop.forget(self._listener.fileno())
        self._listener.close()
        self._accept_again_at = None
        self.node.leases.is_draining = True
        for client in list(self._clients):  # Notice the engines that have just disconnected.
            self._serve(client)
        self.node.tier_lookups.leave(has_engines=bool(self.node.sessions))
        for client in list(self._clients):
            self._drop(client)
        for _ in self._tiers.flush(self.node):
            if should_abort():
                break
            self.serve()
        self.node.plugins.close()
        self._tiers.close()

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except OSError as error:
            logger.warning("cannot accept a client: %s", error.strerror)
            # The listener stays readable, so watching it would keep the node's thread spinning.
            self.loop.forget(self._listener.fileno())
            self._accept_again_at = self._clock() + _ACCEPT_PAUSE_S
            return
        client = _Client(Channel(sock, _decoder))
        client.session = EngineSession(self._runtime.peer_pid(sock), partial(self._send, client))
        self._clients[client] = None
        self._watch(client)

    def _resume_accepting(self) -> None:
        if self._accept_again_at is not None and self._clock() >= self._accept_again_at:
            self._accept_again_at = None
            self.loop.on_readable(self._listener.fileno(), self._accept)

    def _serve(self, client: _Client) -> None:
        channel = client.channel
        channel.flush()
        if channel.backlog < _MAX_BACKLOG_BYTES:
            if self.node.tier_clients:
                channel.fill(_READ_BYTES_WITH_TIERS)
            else:
                channel.fill()
        try:
            for request in () if client.refused else channel.take():
                self._handle(client, request)
        except wire.ProtocolError as error:
            # The client keeps its leases until it closes the socket: it may still be copying.
            logger.warning("refusing process %d, which sent %s", client.session.pid, error)
            self.node.memory.counts["clients_refused"] += 1
            client.refused = True
            self.node.leases.drop_unstarted_saves(client.session.leases)
            channel.send(wire.Refused(error=f"the node was sent {error}"))
        if client.refused:
            channel.discard()
        if channel.ended:
            self._drop(client)
        else:
            self._watch(client)

    def _drop(self, client: _Client) -> None:
        self.loop.close(client.channel)
        del self._clients[client]
        self.node.disconnect(client.session.leases)
        self.node.sessions.disconnect(client.session)

    def _watch(self, client: _Client) -> None:
        """Have the event loop serve this client's socket. While too many replies to the client are
        still unsent, read no more of its requests, so that the replies cannot pile up without
        limit.
        """
        reading = client.channel.backlog < _MAX_BACKLOG_BYTES
        self.loop.watch(client.channel, partial(self._serve, client), reading)

    def _send(self, client: _Client, reply: wire.Reply) -> None:
        channel = client.channel
        if client not in self._clients or (isinstance(reply, wire.InProgress) and channel.backlog):
            return
        if isinstance(reply, wire.PagesRemoved):  # An idle engine does not read these.
            was_notified = client.has_missed_removals
            client.has_missed_removals = channel.backlog > _MAX_BACKLOG_BYTES // 4
            if client.has_missed_removals:
                if was_notified:
                    return
                reply = wire.PagesRemoved(keys=b"", everything=True)
        channel.send(reply)
        if channel.backlog:
            self._watch(client)

    def _handle(self, client: _Client, request: wire.Request) -> None:
        if (client.hello is None) != isinstance(request, wire.Hello):
            raise wire.ProtocolError(f"{type(request).__name__} out of turn")
        if isinstance(request, wire.Hello):
            self._handshake(client, request)
        elif isinstance(request, wire.StatusRequest):
            self._send(client, wire.StatusReply(id=request.id, status=self.reporter.status()))
        else:
            self.node.handle(client.session, request)

    def _handshake(self, client: _Client, hello: wire.Hello) -> None:
        if hello.protocol != wire.PROTOCOL:
            raise wire.ProtocolError(
                f"protocol {hello.protocol}, and speaks {wire.PROTOCOL}: upgrade the older side"
            )
        client.hello = hello
        welcome = wire.Welcome(
            id=hello.id,
            capacity_bytes=self.node.memory.capacity_bytes,
            embedded=self._embedded,
            tiers={tier_client.tier: tier_client.label for tier_client in self.node.tier_clients},
            direct_only=not all(tier_client.moves_data for tier_client in self.node.tier_clients),
            supports_holds=True,
            supports_hold_renewal=True,
        )
        client.channel.send(welcome, self._region.descriptor if hello.maps_memory else None)
        if hello.maps_memory:
            client.channel.send(wire.MemoryReady(size_bytes=self._region.ready_bytes))
            self._touch_ahead()

    def _touch_ahead(self) -> None:
        """Have more of the shared memory pre-faulted, beyond the highest offset that has been
        allocated, so that later saves need not wait for the kernel to supply physical pages.
        """
        self._region.want(self.node.memory.high_water + _EMBEDDED_HEADROOM_BYTES)

    def _on_memory_touched(self) -> None:
        self._wake.clear()
        if self._region.error is not None:
            raise StoreError(f"the host refuses the node's memory: {self._region.error.strerror}")
        self.node.memory.store.allocator.usable_bytes = self._region.usable_bytes
        ready = self._region.ready_bytes
        for tier_client in self.node.tier_clients:
            tier_client.memory_is_ready(ready)
        for client in self._clients:
            self.node.leases.on_memory_touched(client.session.leases)
            if client.hello and client.hello.maps_memory and not client.channel.backlog:
                client.channel.send(wire.MemoryReady(size_bytes=ready))
            self._watch(client)
