"""A stand-in for `torch.cuda` or `torch.npu` over CPU memory, whose streams run late.

Work runs only when somebody waits. Then the stream that is waited for catches up, and the other
side streams each advance by a random amount. The engine's stream runs only as far as an event
forces it to. So a missing wait gives wrong bytes.
"""

import random
import threading
from collections import deque
from contextlib import contextmanager

from ascend_store.protocol.host_memory import REGISTER_BYTES


class LateStream:
    def __init__(self, runtime):
        self._runtime, self._work = runtime, deque()
        self.num_queued = self.num_done = 0

    def queue(self, work):
        with self._runtime.lock:
            self._work.append(work)
            self.num_queued += 1

    def synchronize(self):
        assert self is not self._runtime.engine_stream, "this waits for the engine's later work too"
        self._runtime.wait(self, self.num_queued)

    def run_to(self, count):
        with self._runtime.lock:
            while self.num_done < count:
                self.num_done += 1
                self._work.popleft()()


class LateEvent:
    def __init__(self, runtime):
        self._runtime, self._place = runtime, None

    def record(self, stream=None):
        stream = stream or self._runtime.current_stream()
        self._place = stream, stream.num_queued

    def synchronize(self):
        self._runtime.check_device()
        if self._place:
            self._runtime.wait(*self._place)


class LateRuntime:
    def __init__(self, seed=0):
        self.lock = threading.RLock()
        self.engine_stream = LateStream(self)
        self.side_streams = []
        self.pinned = {}
        """The size of each registered host range, by its address."""
        self.pin_limit_bytes = float("inf")
        self._random, self._thread = random.Random(seed), threading.local()

    # What the torch modules have.

    def Stream(self, device=None, priority=0):
        self.side_streams.append(LateStream(self))
        return self.side_streams[-1]

    def Event(self, enable_timing=False, blocking=False, interprocess=False):
        return LateEvent(self)

    def set_device(self, device):
        self._thread.device = device

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self.engine_stream)

    @contextmanager
    def stream(self, stream):
        before, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = before

    # For the fakes of a driver's calls, and for tests.

    def queue(self, work, stream=None):
        """Queue one of the pool's copies or kernels, which must not use the engine's stream."""
        self.check_device()
        stream = stream or self.current_stream()
        assert stream is not self.engine_stream, "a copy on the engine's stream"
        stream.queue(work)

    def compute(self, work):
        """Queue work of the engine's own, such as a forward pass."""
        self.engine_stream.queue(work)

    def finish(self):
        for stream in (*self.side_streams, self.engine_stream):
            stream.run_to(stream.num_queued)

    @property
    def is_idle(self):
        return all(stream.num_done == stream.num_queued for stream in self.side_streams)

    def register_host(self, address, size_bytes):
        """Register a host range, or return False if that would exceed the limit."""
        self.check_device()
        with self.lock:
            assert not self._pins_under(address, size_bytes), "pinned twice"
            if sum(self.pinned.values()) + size_bytes > self.pin_limit_bytes:
                return False
            self.pinned[address] = size_bytes
            return True

    def unregister_host(self, address):
        self.check_device()
        with self.lock:
            del self.pinned[address]

    def check_transfer(self, host_address, size_bytes):
        """Check that a transfer lies within one range, since each may be registered at any time."""
        assert host_address % REGISTER_BYTES + size_bytes <= REGISTER_BYTES, (
            "it may lie in two pinned pieces"
        )

    def check_device(self):
        assert hasattr(self._thread, "device"), "this thread never set its device"

    def wait(self, stream, count):
        with self.lock:
            while stream.num_done < count:
                some = self._random.choice([stream, *self.side_streams])
                some.run_to(min(some.num_done + 1, some.num_queued))

    def _pins_under(self, address, size_bytes):
        return [a for a, n in self.pinned.items() if a < address + size_bytes and address < a + n]
