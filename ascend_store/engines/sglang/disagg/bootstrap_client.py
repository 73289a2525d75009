"""A rank's connection to the room server of one prefill server."""

import itertools
import logging
import select
import socket
import threading
import time
from typing import Protocol

import msgspec

from ascend_store.engines.sglang.disagg.bootstrap_server import IDLE_S, TICK_S
from ascend_store.engines.sglang.disagg.room_messages import Ping, Reply
from ascend_store.ipc.channel import Channel
from ascend_store.protocol.wire import Message, ProtocolError

logger = logging.getLogger(__name__)

_decoder: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)
_session_ids = itertools.count(1)


class RoomParticipant(Protocol):
    """One rank's transfer session, as `BootstrapClient` sees it.

    The client calls these methods on its own thread.
    """

    def on_message(self, message: Reply) -> None: ...

    def check_timeouts(self, now: float) -> None: ...

    def fail(self, reason: str) -> None: ...


class BootstrapClient:
    """A non-blocking connection that many sessions share. If it ends, all its sessions fail."""

    def __init__(self, host: str, port: int, timeout_s: float) -> None:
        self._address, self._timeout_s = (host, port), timeout_s
        self._lock = threading.Lock()
        self._members: dict[int, RoomParticipant] = {}
        self._channel: Channel[Reply] | None = None
        self._unsent: list[Message] = []
        self._last_read_at = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="ascend-store-link", daemon=True)
        self.has_ended = False

    def join(self, member: RoomParticipant, first: Message) -> bool:
        """Send a session's `Join` message, `first`, to the room server, under a new session id.

        Return False if the connection has ended. The first call starts the thread that connects.
        """
        with self._lock:
            if self.has_ended:
                return False
            if not self._members:
                self._last_read_at = time.monotonic()
            first.id = next(_session_ids)
            self._members[first.id] = member
            self._send(first)
            if self._thread.ident is None:
                self._thread.start()
        return True

    def send(self, message: Message, is_last: bool = False) -> None:
        """Send a session's message to the room server, unless the session has left its room.

        With `is_last`, the session leaves, and receives no further messages.
        """
        with self._lock:
            if message.id in self._members:
                self._send(message)
                if is_last:
                    del self._members[message.id]

    def _send(self, message: Message) -> None:
        if self._channel is None:
            self._unsent.append(message)
        else:
            self._channel.send(message)

    def _run(self) -> None:
        try:
            cause = self._serve(self._connect())
        except OSError as error:
            cause = f"cannot be reached: {error}"
        except ProtocolError as error:
            cause = f"sent {error}. Is its transfer backend ascend_store?"
        except Exception as error:  # a bug must fail only this connection's requests
            logger.exception("a transfer failed")
            cause = f"sent a message that could not be handled: {error!r}"
        with self._lock:
            self.has_ended, members, self._members = True, self._members, {}
            if self._channel is not None:
                self._channel.close()
        for member in members.values():
            member.fail(f"the prefill server at {self._address[0]}:{self._address[1]} {cause}")

    def _connect(self) -> Channel[Reply]:
        sock = socket.create_connection(self._address, self._timeout_s)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._lock:
            self._channel, self._last_read_at = Channel(sock, _decoder), time.monotonic()
            for message in self._unsent:
                self._channel.send(message)
            self._unsent.clear()
        return self._channel

    def _serve(self, channel: Channel[Reply]) -> str:
        """Serve the connection until it ends, and return why it ended."""
        poller, next_check, next_ping = select.poll(), 0.0, 0.0
        while not channel.ended:
            # Read the clock first, so that a stall of this thread does not time out the server.
            now = time.monotonic()
            events = select.POLLIN | select.POLLOUT if channel.backlog else select.POLLIN
            poller.register(channel.sock, events)
            poller.poll(1000 * TICK_S)
            if channel.fill():
                self._last_read_at = time.monotonic()
            for message in channel.take():
                if (member := self._members.get(message.id)) is not None:
                    member.on_message(message)
            with self._lock:
                channel.flush()
                if now < next_check:
                    continue
                next_check, members = now + TICK_S, list(self._members.values())
                if now > self._last_read_at + (self._timeout_s if members else IDLE_S):
                    self.has_ended = True
                    return f"has not answered for {self._timeout_s:g} s. Is this a bootstrap port?"
                if members and now >= next_ping:
                    next_ping = now + min(1.0, self._timeout_s / 4)
                    channel.send(Ping())
            for member in members:
                member.check_timeouts(now)
        return "is gone: its connection closed"
