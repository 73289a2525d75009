"""Everything that a node's clients get from the operating system, behind one object."""

import itertools
import select
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from ascend_store.ipc import socket_dir
from ascend_store.ipc.channel import Channel
from ascend_store.ipc.shared_memory import SharedMapping
from ascend_store.protocol import wire


class ClientRuntime:
    """The clock, sockets, shared memory and threads that a client of a node uses.

    The product always uses `SYSTEM_RUNTIME`. The seeded simulation passes a subclass to the
    clients' constructors, so that only its seed decides the order of events.
    """

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.clock = clock
        self.sleep = sleep
        self.request_ids = itertools.count(1)
        """The source of ids for the requests that clients send to a node. All connections share it,
        so an id stays unique after a reconnect.
        """

    def connect(
        self, directory: Path, decoder: msgspec.msgpack.Decoder[wire.Reply]
    ) -> Channel[wire.Reply]:
        """Connect to the node whose socket is in `directory`."""
        return Channel(socket_dir.connect(directory), decoder)

    def wait_for_io(self, channel: Channel[wire.Reply], timeout_s: float) -> None:
        """Block until the channel can be read or can send its backlog, or until the timeout."""
        poller = select.poll()
        poller.register(channel.sock, select.POLLIN | (select.POLLOUT if channel.backlog else 0))
        poller.poll(timeout_s * 1000)

    def map_memory(self, descriptor: int) -> SharedMapping:
        """Map the node's shared memory, given the file descriptor that the node has sent."""
        return SharedMapping(descriptor)

    def new_thread(self, target: Callable[[], None], name: str) -> threading.Thread:
        """Return a daemon thread that has not been started."""
        return threading.Thread(target=target, name=name, daemon=True)

    def new_condition(self) -> threading.Condition:
        """Return a condition variable for the threads of `new_thread` and their callers."""
        return threading.Condition()


SYSTEM_RUNTIME = ClientRuntime()
