"""The TCP server for the rooms, on the prefill server's bootstrap port. It carries no KV."""

import logging
import selectors
import socket
import threading
import time
from contextlib import suppress

import msgspec

from ascend_store.core.errors import SettingsError
from ascend_store.engines.sglang.disagg.room_messages import Request
from ascend_store.engines.sglang.disagg.rooms import Rooms
from ascend_store.ipc.channel import Channel
from ascend_store.protocol.wire import MAX_MESSAGE_BYTES, ProtocolError

logger = logging.getLogger(__name__)

IDLE_S = 60.0
"""A rank closes its connection after this long with no transfer in progress. The room server closes
an idle connection after twice as long.
"""
TICK_S = 0.1
_decoder: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)


class RoomServer:
    """Accepts the ranks' connections, and passes their messages to `Rooms` on its own thread."""

    def __init__(self, host: str, port: int, timeout_s: float, failure_ttl_s: float) -> None:
        """Start listening. If a rank sends nothing for `timeout_s`, all of its rooms fail."""
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._listener = socket.create_server((host, port), family=family, backlog=1024)
        except OSError as error:
            raise SettingsError(f"cannot listen on the bootstrap port {port}: {error}") from None
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self.rooms, self._timeout_s = Rooms(failure_ttl_s, time.monotonic), timeout_s
        self._last_read_at: dict[Channel[Request], float] = {}
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="ascend-store-rooms", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._thread.join()

    def _run(self) -> None:
        next_check = 0.0
        try:
            while not self._is_closed:
                # Read the clock first, so that a stall of this thread does not time out a rank.
                now = time.monotonic()
                for key, _ in self._selector.select(TICK_S):
                    if key.data is None:
                        self._accept()
                    else:
                        self._read(key.data)
                if now >= next_check:
                    next_check = now + TICK_S
                    self._check_timeouts(now)
        finally:
            self._listener.close()
            self._selector.close()
            for connection in self._last_read_at:
                connection.close()

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except OSError as error:
            logger.warning("the bootstrap port cannot accept a client: %s", error.strerror)
            # The listener stays readable, so watching it until the next check would spin.
            self._selector.unregister(self._listener)
            return
        with suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = Channel(sock, _decoder)
            self._selector.register(sock, selectors.EVENT_READ, connection)
            self._last_read_at[connection] = time.monotonic()

    def _read(self, connection: Channel[Request]) -> None:
        if connection.fill():
            self._last_read_at[connection] = time.monotonic()
        try:
            for message in connection.take():
                self.rooms.on_message(connection, message)
        except ProtocolError as error:
            logger.warning("a client of the bootstrap port sent %s", error)
            self._drop(connection, f"sent {error}")
        else:
            if connection.ended:
                self._drop(connection, "is gone: its connection closed")

    def _check_timeouts(self, now: float) -> None:
        if self._listener not in self._selector.get_map():
            self._selector.register(self._listener, selectors.EVENT_READ)
        for connection, last_read_at in list(self._last_read_at.items()):
            connection.flush()
            limit_s = self._timeout_s if self.rooms.has_members(connection) else 2 * IDLE_S
            if now > last_read_at + limit_s or connection.backlog > MAX_MESSAGE_BYTES:
                self._drop(connection, f"has not answered for {limit_s:g} s")

    def _drop(self, connection: Channel[Request], cause: str) -> None:
        self.rooms.drop(connection, cause)
        self._selector.unregister(connection.sock)
        del self._last_read_at[connection]
        connection.close()
