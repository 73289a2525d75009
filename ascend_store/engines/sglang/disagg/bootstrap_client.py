"""A rank's connection to the rooms of one prefill server."""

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
_tickets = itertools.count(1)


class RoomParticipant(Protocol):
    """A session that is in a room. The client calls it on the client's own thread."""

    def on_message(self, message: Reply) -> None: ...

    def check(self, now: float) -> None: ...

    def fail(self, reason: str) -> None: ...


class BootstrapClient:
    """A connection on which no call waits for the network. If it ends, all its sessions fail."""

    def __init__(self, host: str, port: int, timeout_s: float) -> None:
        self._address, self._timeout_s = (host, port), timeout_s
        self._lock = threading.Lock()
        self._members: dict[int, RoomParticipant] = {}
        self._channel: Channel[Reply] | None = None
        self._unsent: list[Message] = []
        self._last_read_at = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="ascend-store-link", daemon=True)
        self.has_ended = False

    def admit(self, member: RoomParticipant, first: Message) -> bool:
        """Gives the message its ticket, and sends it. False if the link has ended."""
        with self._lock:
            if self.has_ended:
                return False
            if not self._members:
                self._last_read_at = time.monotonic()
            first.id = next(_tickets)
            self._members[first.id] = member
            self._send(first)
            if self._thread.ident is None:
                self._thread.start()
        return True

    def send(self, message: Message, is_last: bool = False) -> None:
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
            why = self._listen(self._connect())
        except OSError as error:
            why = f"cannot be reached: {error}"
        except ProtocolError as error:
            why = f"sent {error}. Is its transfer backend ascend_store?"
        except Exception as error:  # a fault of ours must end its requests, and no others
            logger.exception("a transfer failed")
            why = f"could not be heard: {error!r}"
        with self._lock:
            self.has_ended, members, self._members = True, self._members, {}
            if self._channel is not None:
                self._channel.close()
        for member in members.values():
            member.fail(f"the prefill server at {self._address[0]}:{self._address[1]} {why}")

    def _connect(self) -> Channel[Reply]:
        sock = socket.create_connection(self._address, self._timeout_s)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._lock:
            self._channel, self._last_read_at = Channel(sock, _decoder), time.monotonic()
            for message in self._unsent:
                self._channel.send(message)
            self._unsent.clear()
        return self._channel

    def _listen(self, channel: Channel[Reply]) -> str:
        """Serve the connection until it ends, and return why it ended."""
        poller, next_check, next_ping = select.poll(), 0.0, 0.0
        while not channel.ended:
            now = time.monotonic()  # before reading, or our own stall would seem the server's
            poller.register(channel.sock, select.POLLIN | select.POLLOUT * bool(channel.backlog))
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
                member.check(now)
        return "is gone: its connection closed"
