"""Messages over a unix socket, in both directions, without ever blocking."""

import os
import socket
import struct
from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec

from ascend_store.protocol import forward_compat
from ascend_store.protocol.wire import MAX_MESSAGE_BYTES, Message, ProtocolError

T = TypeVar("T")

_HEADER_BYTES = 4
_BUFFER_BYTES = 256 << 10
_MIN_SOCKET_BUFFER_BYTES = 200 << 10
"""Slightly less than Linux's default size of a socket buffer. A message occupies up to twice its
own size in that buffer, plus `_MESSAGE_OVERHEAD_BYTES`.
"""
_MESSAGE_OVERHEAD_BYTES = 1024
_encoder = msgspec.msgpack.Encoder()


class Channel(Generic[T]):
    """A non-blocking connection that sends and receives msgpack messages, each preceded by its
    length in four bytes.

    To receive, call `fill` to read from the socket, and then `take` to get the messages. When
    sending, any bytes that the socket does not accept at once are queued, so the channel's owner
    must call `flush` until `backlog` is 0.
    """

    def __init__(self, sock: socket.socket, decoder: msgspec.msgpack.Decoder[T]) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)  # The kernel may give less.
        self.sock = sock
        self.ended = False
        """Whether the peer has closed. `take` still returns the messages that it sent before."""
        self.descriptor: int | None = None
        """The first file descriptor that the peer sent. Code that takes ownership of the descriptor
        must set this attribute to None.
        """
        self.may_have_been_full = False
        """Whether so much data has arrived in one burst that the socket's buffer may have filled
        up. If so, the peer may still have messages queued although the socket is now empty. The
        channel only sets this flag, and the code that reads it must reset it.
        """
        self._occupied_bytes = 0
        """An estimate of the space that the recently received data took up in the kernel's socket
        buffer. It counts all data read since the socket was last empty, and decides whether to set
        `may_have_been_full`.
        """
        self._decoder = decoder
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._received = bytearray()
        self._unsent = bytearray()

    @property
    def backlog(self) -> int:
        """How many bytes are queued and not yet sent."""
        return len(self._unsent)

    def send(self, message: Message, descriptor: int | None = None) -> None:
        """Queue a message, and send as much as the socket accepts.

        A file descriptor may go only with the first message, which always fits in the socket.
        """
        self.queue(message)
        self.flush(descriptor)

    def queue(self, message: Message) -> None:
        """Queue a message for the next `flush`, which sends all queued messages in one call."""
        start = len(self._unsent)
        self._unsent += bytes(_HEADER_BYTES)  # msgspec 0.18 cannot write beyond the end.
        _encoder.encode_into(message, self._unsent, start + _HEADER_BYTES)
        size = len(self._unsent) - start - _HEADER_BYTES
        self._unsent[start : start + _HEADER_BYTES] = size.to_bytes(_HEADER_BYTES, "little")

    def flush(self, descriptor: int | None = None) -> bool:
        """Send as much of the backlog as the socket accepts. Return whether it accepted any."""
        if not self._unsent:
            return False
        rights = []
        if descriptor is not None:
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))]
        try:
            sent = self.sock.sendmsg([self._unsent], rights, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return False
        except OSError:  # The peer is gone, which the next read will show.
            sent = len(self._unsent)
        del self._unsent[:sent]
        return True

    def fill(self, max_bytes: int = _BUFFER_BYTES) -> bool:
        """Read from the socket once, and return whether any bytes had arrived. Read no more than
        `max_bytes`, unless it takes more to complete a partly received message.
        """
        if self._received:
            message_bytes = _HEADER_BYTES + int.from_bytes(self._received[:_HEADER_BYTES], "little")
            max_bytes = max(max_bytes, message_bytes - len(self._received))
        try:
            size, rights, _, _ = self.sock.recvmsg_into(
                [self._buffer[:max_bytes]], socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC
            )
        except BlockingIOError:
            self.may_have_been_full |= self._occupied_bytes >= _MIN_SOCKET_BUFFER_BYTES
            self._occupied_bytes = 0
            return False
        except OSError:
            size, rights = 0, []
        for _, _, packed in rights:
            for descriptor in memoryview(packed).cast("i"):
                if self.descriptor is None:
                    self.descriptor = descriptor
                else:
                    os.close(descriptor)
        self.ended = not size
        self._occupied_bytes += 2 * size
        self._received += self._buffer[:size]
        return bool(size)

    def take(self) -> Iterator[T]:
        """Remove and yield each complete message. Raise `ProtocolError` for an invalid one."""
        while len(self._received) >= _HEADER_BYTES:
            size = int.from_bytes(self._received[:_HEADER_BYTES], "little")
            if size > MAX_MESSAGE_BYTES:
                raise ProtocolError(f"a message of {size} bytes; the limit is {MAX_MESSAGE_BYTES}")
            if len(self._received) < _HEADER_BYTES + size:
                return
            body = self._received[_HEADER_BYTES : _HEADER_BYTES + size]
            del self._received[: _HEADER_BYTES + size]
            self._occupied_bytes += _MESSAGE_OVERHEAD_BYTES
            try:
                message = forward_compat.decode(self._decoder, body)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise ProtocolError(f"a malformed message, or a later release's: {error}") from None
            yield message

    def discard(self) -> None:
        """Drop the bytes that were received and not yet taken."""
        self._received.clear()

    def close(self) -> None:
        self.sock.close()
        self.ended = True
        self.close_descriptor()

    def close_descriptor(self) -> None:
        """Close the file descriptor that the peer sent, if there is one."""
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None
