"""One attachment to one node: questions, their answers, and whether the node is keeping up."""

import itertools
import os
import select
import time
import weakref
from pathlib import Path

import msgspec

from ascend_store.core.reasons import Mode, PoolError, Reason
from ascend_store.ipc import socket_dir
from ascend_store.ipc.channel import Channel
from ascend_store.protocol import reply_checks, wire

_decoder: msgspec.msgpack.Decoder[wire.Reply] = msgspec.msgpack.Decoder(wire.Reply)
_MAX_REMOVED_BYTES = 16 << 20
_OVERDUE_S = 0.01
"""A node that keeps up has answered by then, or has said that it is working."""
_ids = itertools.count(1)
_open: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Connection:
    """Not thread-safe. Nothing but `wait` and `call` blocks."""

    def __init__(self, directory: Path, timeout_s: float, maps_memory: bool = False) -> None:
        self.channel = Channel(socket_dir.connect(directory), _decoder)
        self.welcome: wire.Welcome | None = None
        self.refusal = ""
        self.ready_bytes = 0
        self.mode = Mode.ON
        """The latest that the node has said. An answer that is taken late may have an older one."""
        self.orders: wire.ControlUpdate | None = None
        self.removed: bytearray | None = bytearray()
        """As in `News`. Whoever takes this or `orders` resets it."""
        self.delivered: list[tuple[str, Reason | None]] = []
        self._timeout_s = timeout_s
        self._unanswered: dict[int, wire.Request | None] = {}  # None once no answer is wanted
        self._answers: dict[int, wire.Reply] = {}
        self._imminent: dict[int, float] = {}  # and when it was asked
        self._last_progress = 0.0
        _open.add(self)
        self.forget(self.ask(wire.Hello(maps_memory=maps_memory)))

    @property
    def ended(self) -> bool:
        return self.channel.ended or bool(self.refusal)

    @property
    def late(self) -> bool:
        """The node owes an answer and has been silent for the whole timeout.

        This is the circuit breaker: callers fail at once while it holds, and it ends by itself
        with the node's next word.
        """
        return bool(self._unanswered) and time.monotonic() > self._last_progress + self._timeout_s

    def check(self) -> None:
        if self.ended:
            raise PoolError(Reason.NODE_DOWN)
        if self.late:
            raise PoolError(Reason.NODE_LATE)

    def ask(self, request: wire.Request) -> int:
        request.id, now = next(_ids), time.monotonic()
        if not self._unanswered:
            self._last_progress = now
        if now < next(iter(self._imminent.values()), now) + _OVERDUE_S:
            self._imminent[request.id] = now
        self._unanswered[request.id] = request
        self.channel.send(request)
        return request.id

    def answer(self, request_id: int) -> wire.Reply | None:
        """The answer, if it has come. Raises `PoolError` if it is not worth waiting for."""
        if request_id not in self._answers:
            self.check()
        return self._answers.get(request_id)

    def is_slow(self, request_id: int) -> bool:
        """The node has said so, or an earlier answer was overdue when this was asked."""
        return request_id not in self._imminent

    def forget(self, request_id: int) -> None:
        self._answers.pop(request_id, None)
        if request_id in self._unanswered:
            self._unanswered[request_id] = None

    def pump(self) -> None:
        """Move what bytes can be moved."""
        progressed = self.channel.flush()
        while not self.ended and self.channel.fill():
            progressed = True
            try:
                for reply in self.channel.take():
                    reply_checks.check(reply, self._unanswered.get(reply.id), self.welcome)
                    self._file(reply)
            except wire.ProtocolError as error:
                self.refusal = f"the node sent {error}"
        if progressed:
            self._last_progress = time.monotonic()

    def wait(self, timeout_s: float) -> None:
        """Until there is something to pump. Safe beside another thread's calls."""
        poller = select.poll()
        poller.register(
            self.channel.sock, select.POLLIN | (select.POLLOUT if self.channel.backlog else 0)
        )
        poller.poll(max(0.0, timeout_s) * 1000)

    def call(self, request: wire.Request) -> wire.Reply:
        request_id = self.ask(request)
        while (reply := self.answer(request_id)) is None:
            self.wait(0.05)
            self.pump()
        self.forget(request_id)
        return reply

    def close(self) -> None:
        self.channel.close()

    def _file(self, reply: wire.Reply) -> None:
        self._imminent.pop(reply.id, None)
        if isinstance(reply, wire.InProgress):
            return
        if isinstance(reply, wire.Found):
            self.mode = reply.mode
        elif isinstance(reply, wire.ControlUpdate):
            self.mode, self.orders = reply.mode, reply
        elif isinstance(reply, wire.PagesRemoved):
            if self.removed is None or reply.everything or len(self.removed) > _MAX_REMOVED_BYTES:
                self.removed = None
            else:
                self.removed += reply.keys
        elif isinstance(reply, wire.HoldDelivered):
            self.delivered.append((reply.name, reply.trouble))
        elif isinstance(reply, wire.Refused):
            self.refusal = reply.error
        elif isinstance(reply, wire.MemoryReady):
            self.ready_bytes = reply.size_bytes
        elif isinstance(reply, wire.Welcome):
            self.welcome = reply
        if self._unanswered.pop(reply.id, None) is not None:
            self._answers[reply.id] = reply


def _close_in_child() -> None:
    """Leases end when the socket closes, so a forked child must not keep its parent's open."""
    for connection in _open:
        connection.close()


os.register_at_fork(after_in_child=_close_in_child)
