"""The simulated operating system, as the product's constructors take it. Nothing is patched."""

from ascend_store.ipc.channel import Channel
from ascend_store.node.runtime import NodeRuntime
from ascend_store.pool_client.runtime import ClientRuntime
from tests.simulation.kernel import Signal, Thread, kernel
from tests.simulation.sockets import Loop
from tests.simulation.stores import TierProcess


class SimulatedNodeRuntime(NodeRuntime):
    """The operating system of one host, as its node sees it."""

    def __init__(self, node):
        super().__init__(kernel.monotonic, node.wall_clock)
        self._node, self._loop = node, Loop()

    def new_event_fd(self):
        return _EventFd(self._loop)

    def new_event_loop(self):
        return self._loop

    def new_memory_region(self, size_bytes, on_progress):
        return self._node.new_memory(size_bytes, on_progress)

    def peer_pid(self, sock):
        return sock.number

    def spawn_tier_process(self, loop, start, descriptor, on_message):
        return TierProcess(self._node, loop, start, on_message)


class _EventFd:
    def __init__(self, loop):
        self._loop, self.descriptor = loop, next(kernel.ids)

    def set(self):
        self._loop.ring(self.descriptor)

    def clear(self):
        pass


class SimulatedClientRuntime(ClientRuntime):
    """The operating system of every engine in one run. The caller adds to `nodes` later."""

    def __init__(self, nodes):
        super().__init__(kernel.monotonic, kernel.sleep)
        self._nodes = nodes

    def connect(self, directory, decoder):
        node = next(node for node in self._nodes if node.settings.dir == directory)
        return _Channel(node.connect(), decoder)

    def wait_for_io(self, channel, timeout_s):
        channel.sock.readable.wait(0 if channel.sock.inbox else timeout_s)

    def map_memory(self, descriptor):
        node = next(node for node in self._nodes if descriptor in node.memories)
        return node.memories[descriptor]

    def new_thread(self, target, name):
        return Thread(target)

    def new_condition(self):
        return Signal()


class _Channel(Channel):
    def close_descriptor(self):
        """A simulated descriptor is only a number, which may belong to a real file."""
        self.descriptor = None
