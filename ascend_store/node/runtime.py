"""Everything that a node gets from the operating system, behind one object."""

import socket
import time
from collections.abc import Callable

from ascend_store.ipc import peer_trust
from ascend_store.ipc.child_process import ChildProcess, OnMessage
from ascend_store.ipc.event_loop import EventFd, EventLoop
from ascend_store.node.memory.region import MemoryRegion
from ascend_store.node.tiers.child_messages import FromTier, StartTier


class NodeRuntime:
    """The clocks, event loop, shared memory and child processes that a node uses.

    The product uses this class as it is. The seeded simulation and the fuzz tests pass a subclass
    to `NodeServer`, so that they decide the order of events.
    """

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        """Create a runtime with these clocks. `clock` is monotonic, and is used for deadlines and
        durations. `wall_clock` returns Unix seconds.
        """
        self.clock = clock
        self.wall_clock = wall_clock

    def new_event_fd(self) -> EventFd:
        """Return the descriptor through which other threads wake the event loop."""
        return EventFd()

    def new_event_loop(self) -> EventLoop:
        """Return the loop that waits for the node's sockets."""
        return EventLoop()

    def new_memory_region(self, size_bytes: int, on_progress: Callable[[], None]) -> MemoryRegion:
        """Create the node's shared memory. The kernel backs it with physical pages gradually, and
        `on_progress` is called whenever more of it has been backed.
        """
        return MemoryRegion(size_bytes, on_progress)

    def peer_pid(self, sock: socket.socket) -> int:
        """Return the process id of the client at the other end of a socket."""
        return peer_trust.peer_pid(sock)

    def spawn_tier_process(
        self, loop: EventLoop, start: StartTier, descriptor: int | None, on_message: OnMessage
    ) -> ChildProcess:
        """Start a lower tier's child process, and pass it the shared memory's `descriptor`."""
        module = "ascend_store.node.tiers.child_main"
        return ChildProcess(module, FromTier, loop, start, descriptor, on_message)
