"""Finds and closes the TCP port through which Mooncake exposes a client's memory.

Every transfer engine that uses TCP listens on a *data port*, on every address and without
authentication. That port serves reads and writes of all registered memory, and in older releases of
any address in the process. The library can also choose TCP silently, for example when `rdma` finds
no card. It has no setting to prevent any of this, and does not report which ports it has opened. So
this module finds them among the process's own sockets.
"""

import ctypes
import os
import socket
import struct
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ascend_store.core.errors import StoreError

_DEFAULT_PORTS = range(15000, 17001)
_SO_ATTACH_FILTER = 26
_ACCEPT_QUEUE_LENGTH = struct.Struct("24xI")
"""The field of TCP_INFO that holds the length of a listener's accept queue."""
_ONLY_LOOPBACK = (
    (0x20, 0, 0, 0xFFFFF000 + 28),  # Load the type of the packet's incoming interface.
    (0x15, 0, 1, 772),  # If it is ARPHRD_LOOPBACK,
    (0x06, 0, 0, 0xFFFFFFFF),  # keep the whole packet,
    (0x06, 0, 0, 0),  # and otherwise drop it.
)
"""A socket filter, in classic BPF, that drops every packet that did not arrive on the loopback
interface. It is used instead of SO_BINDTODEVICE, which needs a privilege on old kernels.
"""


class Listener(NamedTuple):
    """A listening socket that the library has opened."""

    descriptor: int
    """The file descriptor through which Mooncake's library uses the socket."""
    sock: socket.socket
    """A Python socket on a duplicate of `descriptor`, so closing it leaves the library's descriptor
    open.
    """

    @property
    def port(self) -> int:
        return int(self.sock.getsockname()[1])

    @property
    def is_handshake(self) -> bool:
        """Whether this is the port on which Mooncake's peers exchange metadata, and not its data
        port. Only the metadata port has a receive timeout.
        """
        return any(self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, 16))


@contextmanager
def watch() -> Iterator[Callable[[], list[Listener]]]:
    """Watch for ports that this process opens. Yield a function that returns the TCP sockets that
    listen on all addresses and were opened since this context began.
    """
    with ExitStack() as stack:
        before = {_inode(sock) for _, sock in _tcp_sockets() if _listens_on_all_addresses(sock)}
        yield lambda: [
            Listener(descriptor, stack.enter_context(_wrap(os.dup(sock.fileno()))))
            for descriptor, sock in _tcp_sockets()
            if _listens_on_all_addresses(sock) and _inode(sock) not in before
        ]


def find_data_port(listeners: list[Listener], is_expected: bool) -> Listener | None:
    """Return the *data port* of a newly started Mooncake transfer engine, which is the listener
    through which it serves memory over TCP. Return None if it has none.

    `listeners` are the ports that were opened while the transfer engine started. Raise `StoreError`
    if the data port is ambiguous, or if there is none and `is_expected` is true.
    """
    candidates = [listener for listener in listeners if listener.port in _port_range()]
    data_ports = [listener for listener in candidates if not listener.is_handshake]
    if len(data_ports) > 1 or len(candidates) - len(data_ports) > 1:
        raise StoreError(
            "cannot tell Mooncake's data port from a port that this process opened at the same time"
        )
    if is_expected and not data_ports:
        raise StoreError(
            "cannot find Mooncake's TCP data port, which would leave this process's memory open to "
            "the network; use a release of Mooncake that docs/guides/storage/mooncake.md names"
        )
    return data_ports[0] if data_ports else None


def close(listener: Listener) -> None:
    """Close one of the library's ports without its knowledge, and end the port's connections.

    The descriptor is pointed at a listener that nobody can reach. If it were closed or shut down
    instead, the library would retry its `accept` in a busy loop.
    """
    with socket.socket(socket.AF_UNIX) as unreachable:
        with tempfile.TemporaryDirectory() as folder, _opened(folder) as descriptor:
            unreachable.bind(f"/proc/self/fd/{descriptor}/s")  # a socket's path must be short
        unreachable.setblocking(False)
        unreachable.listen()
        os.dup2(unreachable.fileno(), listener.descriptor, inheritable=False)
    port = listener.port
    listener.sock.close()
    _end_connections(port)


def confine_to_loopback(listener: Listener) -> None:
    """Make a port ignore other hosts, and end the connections that it has."""
    program = ctypes.create_string_buffer(
        b"".join(struct.pack("HBBI", *instruction) for instruction in _ONLY_LOOPBACK)
    )
    header = struct.pack("HP", len(_ONLY_LOOPBACK), ctypes.addressof(program))
    listener.sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, header)
    while _num_waiting(listener.sock):
        time.sleep(0.01)
    _end_connections(listener.port)


def _num_waiting(listener: socket.socket) -> int:
    info = listener.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _ACCEPT_QUEUE_LENGTH.size)
    return int(_ACCEPT_QUEUE_LENGTH.unpack(info)[0])


def _end_connections(port: int) -> None:
    for _, sock in _tcp_sockets():
        with suppress(OSError):  # the listener itself has no peer
            if sock.getsockname()[1] == port and sock.getpeername():
                sock.shutdown(socket.SHUT_RDWR)


def _port_range() -> range:
    """Return the ports on which Mooncake may listen. Its variables `MC_MIN_RPC_PORT` and
    `MC_MAX_RPC_PORT` widen the range, and it also accepts them with `PRC` for `RPC`.
    """
    names = (f"MC_{end}_{word}_PORT" for end in ("MIN", "MAX") for word in ("RPC", "PRC"))
    given = [int(text) for name in names if (text := os.environ.get(name, "")).isdigit()]
    ends = [_DEFAULT_PORTS[0], _DEFAULT_PORTS[-1], *given]
    return range(min(ends), max(ends) + 1)


def _tcp_sockets() -> Iterator[tuple[int, socket.socket]]:
    """Yield each TCP socket's descriptor, with a duplicate that is valid until the next one.

    Other files are never duplicated, since closing a duplicate would release the file's locks.
    """
    for link in list(Path("/proc/self/fd").iterdir()):
        try:
            if not str(link.readlink()).startswith("socket:"):
                continue
            duplicate = os.dup(int(link.name))
        except OSError:  # another thread has closed it
            continue
        try:
            sock = _wrap(duplicate)
        except OSError:
            os.close(duplicate)
            continue
        with sock:
            is_stream = sock.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
            if is_stream and sock.family in (socket.AF_INET, socket.AF_INET6):
                yield int(link.name), sock


def _wrap(descriptor: int) -> socket.socket:
    """Return a Python socket that owns this file descriptor. It is created with SOCK_NONBLOCK,
    which stops Python from changing the underlying socket's blocking mode.
    """
    return socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)


def _listens_on_all_addresses(sock: socket.socket) -> bool:
    is_listening = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    return bool(is_listening) and sock.getsockname()[0] in ("0.0.0.0", "::")


def _inode(sock: socket.socket) -> int:
    return os.fstat(sock.fileno()).st_ino


@contextmanager
def _opened(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
