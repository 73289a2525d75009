"""A connection to a node: requests, their replies, and whether the node is keeping up."""

import os
import weakref
from pathlib import Path

import msgspec

from ascend_store.core.reasons import Mode, PoolError, Reason
from ascend_store.ipc.pending_calls import PendingCalls
from ascend_store.pool_client.runtime import SYSTEM_RUNTIME, ClientRuntime
from ascend_store.protocol import reply_checks, wire

_decoder: msgspec.msgpack.Decoder[wire.Reply] = msgspec.msgpack.Decoder(wire.Reply)
_MAX_REMOVED_BYTES = 16 << 20
_OVERDUE_S = 0.01
"""A healthy node replies to a request, or sends `InProgress`, within this many seconds."""
MAX_UNACKNOWLEDGED = 64
"""The most paced requests that the node may have been sent and not yet have reacted to.

The node reads a connection's messages in order. Without the limit, a burst of lookups would delay
every later message, such as the check for invalidations that all queued requests wait for.
"""
_open: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Connection:
    """Sends requests to a node and collects the replies. It is not thread-safe.

    Only `wait` and `call` block. Otherwise the owner calls `send_request`, then `pump` until
    `reply_to` returns the reply, and then `forget`.
    """

    def __init__(
        self,
        directory: Path,
        timeout_s: float,
        maps_memory: bool = False,
        runtime: ClientRuntime = SYSTEM_RUNTIME,
    ) -> None:
        self._runtime, self._clock = runtime, runtime.clock
        self.channel = runtime.connect(directory, _decoder)
        self.welcome: wire.Welcome | None = None
        self.refusal = ""
        self.ready_bytes = 0
        self.mode = Mode.ON
        """The engine's mode (on, save-only or off), as the node's latest message gave it. Use this
        rather than the mode in a reply, because a newer message may have arrived before the caller
        collects that reply.
        """
        self.control_update: wire.ControlUpdate | None = None
        self.removed: bytearray | None = bytearray()
        """The concatenated keys of the pages that the node has reported as removed, or None if any
        page may have been removed.

        The connection only accumulates these reports, so the code that reads this attribute must
        reset it afterwards. The code that reads `control_update` must likewise reset that
        attribute.
        """
        self.delivered: list[tuple[str, Reason | None]] = []
        self._timeout_s = timeout_s
        self._unanswered: PendingCalls[wire.Request] = PendingCalls(runtime.request_ids)
        self._answers: dict[int, wire.Reply] = {}
        self._imminent: dict[int, float] = {}
        """Maps the id of each request whose reply is expected within `_OVERDUE_S` to its send
        time.
        """
        self._held: dict[int, wire.Request] = {}
        """The paced requests that have not been sent yet, by id and oldest first."""
        self._unacknowledged: set[int] = set()
        self._last_progress = 0.0
        _open.add(self)
        self.forget(self.send_request(wire.Hello(maps_memory=maps_memory)))

    @property
    def ended(self) -> bool:
        return self.channel.ended or bool(self.refusal)

    @property
    def is_late(self) -> bool:
        """Whether a request is unanswered and the node has been silent for the whole timeout.

        While this is true, requests fail at once instead of waiting. The node's next message makes
        it false again, so the connection needs no probe or backoff to detect that the node has
        recovered.
        """
        return bool(self._unanswered) and self._clock() > self._last_progress + self._timeout_s

    def check(self) -> None:
        """Raise `PoolError` if the connection has ended or the node is late."""
        if self.ended:
            raise PoolError(Reason.NODE_DOWN)
        if self.is_late:
            raise PoolError(Reason.NODE_LATE)

    def send_request(self, request: wire.Request) -> int:
        """Give the request a new id, send it, and return that id."""
        request_id = self.queue_request(request)
        self.channel.flush()
        return request_id

    def queue_request(self, request: wire.Request, is_paced: bool = False) -> int:
        """Give the request a new id, queue it for the channel's next `flush`, and return that id.

        If `is_paced`, it may be held until a later `pump`, and other messages may overtake it.
        """
        now = self._clock()
        if not self._unanswered:
            self._last_progress = now
        request.id = self._unanswered.add(request, now)
        if is_paced:
            if self._held or len(self._unacknowledged) >= MAX_UNACKNOWLEDGED:
                self._held[request.id] = request
                return request.id
            self._unacknowledged.add(request.id)
        oldest_sent_at = next(iter(self._imminent.values()), now)
        if now < oldest_sent_at + _OVERDUE_S:
            self._imminent[request.id] = now
        self.channel.queue(request)
        return request.id

    def reply_to(self, request_id: int) -> wire.Reply | None:
        """Return the reply to a request, or None if it may still arrive. Raise `PoolError` if there
        is no reply and the node is down or late.

        The reply is kept until `forget`.
        """
        if request_id not in self._answers:
            self.check()
        return self._answers.get(request_id)

    def received_reply(self, request_id: int) -> wire.Reply | None:
        """Return the reply to a request if `pump` has received it, and otherwise None."""
        return self._answers.get(request_id)

    def awaits_reply(self, request_id: int) -> bool:
        """Return whether `reply_to` would return None."""
        return not (request_id in self._answers or self.ended or self.is_late)

    def is_slow(self, request_id: int) -> bool:
        """Return whether the reply to this request is likely to take a while, so that the caller
        should not block for it.

        That is so if the node has sent `InProgress`, or if an earlier reply was overdue when the
        request was sent.
        """
        return request_id not in self._imminent

    def forget(self, request_id: int) -> None:
        """Stop tracking a request, and discard its reply, whether or not that has arrived."""
        self._answers.pop(request_id, None)
        self._unanswered.cancel(request_id)
        if self._held.pop(request_id, None) is not None:
            self._unanswered.pop(request_id)  # The node will never reply to it.

    def pump(self) -> None:
        """Send and receive all that the socket allows without blocking."""
        progressed = self.channel.flush()
        while not self.ended and self.channel.fill():
            progressed = True
            try:
                for reply in self.channel.take():
                    reply_checks.check(reply, self._unanswered.get(reply.id), self.welcome)
                    self._on_reply(reply)
            except wire.ProtocolError as error:
                self.refusal = f"the node sent {error}"
        if self._held:
            self._send_held()
        if progressed:
            self._last_progress = self._clock()

    def wait(self, timeout_s: float) -> None:
        """Block until the socket is ready for `pump` to send or receive, or for at most
        `timeout_s`. Unlike the other methods, this may run while another thread uses the
        connection.
        """
        self._runtime.wait_for_io(self.channel, max(0.0, timeout_s))

    def call(self, request: wire.Request) -> wire.Reply:
        """Send a request and wait for its reply. Raise `PoolError` if the node is down or late."""
        request_id = self.send_request(request)
        while (reply := self.reply_to(request_id)) is None:
            self.wait(0.05)
            self.pump()
        self.forget(request_id)
        return reply

    def close(self) -> None:
        self.channel.close()

    def _send_held(self) -> None:
        while self._held and len(self._unacknowledged) < MAX_UNACKNOWLEDGED:
            request = self._held.pop(next(iter(self._held)))
            self._unacknowledged.add(request.id)
            self.channel.queue(request)
        self.channel.flush()

    def _on_reply(self, reply: wire.Reply) -> None:
        self._unacknowledged.discard(reply.id)
        self._imminent.pop(reply.id, None)
        if isinstance(reply, wire.InProgress):
            return
        if isinstance(reply, wire.LookupResult):
            self.mode = reply.mode
        elif isinstance(reply, wire.ControlUpdate):
            self.mode, self.control_update = reply.mode, reply
        elif isinstance(reply, wire.PagesRemoved):
            if self.removed is None or reply.everything or len(self.removed) > _MAX_REMOVED_BYTES:
                self.removed = None
            else:
                self.removed += reply.keys
        elif isinstance(reply, wire.HoldDelivered):
            self.delivered.append((reply.name, reply.error))
        elif isinstance(reply, wire.Refused):
            self.refusal = reply.error
        elif isinstance(reply, wire.MemoryReady):
            self.ready_bytes = reply.size_bytes
        elif isinstance(reply, wire.Welcome):
            self.welcome = reply
        if self._unanswered.pop(reply.id) is not None:
            self._answers[reply.id] = reply


def _close_in_child() -> None:
    """In a newly forked child process, close the inherited copies of all connections. The node ends
    a dead client's leases only when its socket closes, which a copy in the child would prevent.
    """
    for connection in _open:
        connection.close()


os.register_at_fork(after_in_child=_close_in_child)
