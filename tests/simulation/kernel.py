"""Simulated time, processes and threads.

A thread is a greenlet. It runs until it waits, and only the seed decides which goes next.
"""

import heapq
import itertools
import random
from collections import Counter, deque
from math import inf

from greenlet import GreenletExit, getcurrent, greenlet

_UNIX_START_S = 1_800_000_000
_MAX_EVENTS = 500_000


class Violation(BaseException):
    """The product has broken a guarantee.

    This is not an `Exception`, so that none of the product's handlers catches it.
    """

    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


class Process:
    def __init__(self, name):
        self.name, self.is_alive, self.on_exit = name, True, []
        self.work_ended = Signal()
        """This is notified whenever one of the process's executors finishes a call."""
        self._deferred = None

    def stop(self):
        if self._deferred is None:
            self._deferred = []

    def resume(self):
        deferred, self._deferred = self._deferred or (), None
        for call in deferred:
            kernel.later(kernel.moment(), self.run, *call)

    def run(self, function, *args):
        """Call a function in this process. A stopped process defers it, and a dead one drops it."""
        if self._deferred is not None:
            self._deferred.append((function, *args))
        elif self.is_alive:
            function(*args)

    def kill(self):
        if self.is_alive:
            self.is_alive = False
            for action in self.on_exit:
                action()


class _Thread(greenlet):
    turn = 0
    """This rises each time that the thread is woken, which cancels its other wake-ups."""


class Kernel:
    """The clock, the random numbers and the event queue of a run. `boot` resets them all."""

    def boot(self, seed):
        self.rng, self.now, self.ids = random.Random(seed), 100.0, itertools.count(1)
        self.trace, self.counts, self.odds = [], Counter(), {}
        self._events, self._threads, self._main = [], [], getcurrent()
        self._is_halted = False

    def note(self, *words):
        self.trace.append((self.now, *words))

    def count(self, name, *words):
        self.counts[name] += 1
        self.note(name, *words)

    def strikes(self, fault, *words):
        """Decide whether a fault of `faults.ODDS` occurs in this call, and count it if so."""
        if fault in self.odds and self.rng.random() < self.odds[fault]:
            self.count(f"fault.{fault}", *words)
            return True
        return False

    def moment(self):
        return 1e-6 + 2e-4 * self.rng.random()

    def a_while(self):
        """Return a random delay from 1 ms to 0.5 s, a range that includes every timeout."""
        return 0.001 * 500 ** self.rng.random()

    def later(self, delay_s, function, *args):
        heapq.heappush(self._events, (self.now + delay_s, next(self.ids), function, args))

    def run_until(self, is_done):
        for _ in range(_MAX_EVENTS):
            if is_done():
                return
            self.now, _, function, args = heapq.heappop(self._events)
            function(*args)
        raise Violation("stuck", "something spins")

    def halt(self):
        self._is_halted = True
        for thread in self._threads:
            thread.throw()
        for thread in self._threads:
            thread.process = None  # the collector does not free a cycle through a greenlet
        self._events, self._threads = [], []

    @property
    def process(self):
        return getcurrent().process

    def spawn(self, process, function):
        thread = _Thread(function, self._main)
        thread.process = process
        self._threads.append(thread)
        self.later(self.moment(), process.run, self._switch, thread, 0)

    def sleep(self, timeout_s, signal=None):
        """Suspend the calling thread until the timeout, or until `signal` is notified."""
        if self._is_halted:
            raise GreenletExit
        thread = getcurrent()
        if signal is not None:
            signal.sleepers[thread] = thread.turn
        if timeout_s is not None and timeout_s < inf:
            self.wake(thread, thread.turn, max(0, timeout_s))
        self._main.switch()

    def wake(self, thread, turn, delay_s=0):
        self.later(delay_s + self.moment(), thread.process.run, self._switch, thread, turn)

    def _switch(self, thread, turn):
        if thread.turn == turn:
            thread.turn += 1
            thread.switch()

    def monotonic(self):
        return self.now

    def time(self):
        return _UNIX_START_S + self.now


kernel = Kernel()


class Signal:
    """A simulated `threading.Condition`. Threads never run at once, so it needs no lock."""

    def __init__(self):
        self.sleepers = {}

    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass

    def notify_all(self):
        sleepers, self.sleepers = self.sleepers, {}
        for thread, turn in sleepers.items():
            if thread.turn == turn:
                kernel.wake(thread, turn)

    def wait(self, timeout_s=None):
        kernel.sleep(timeout_s, self)

    def wait_for(self, holds, timeout_s=None):
        deadline = inf if timeout_s is None else kernel.now + timeout_s
        while not holds() and kernel.now < deadline:
            self.wait(deadline - kernel.now)


class Thread:
    def __init__(self, target):
        self._target = target

    def start(self):
        kernel.spawn(kernel.process, self._target)


class Future:
    def __init__(self):
        self._results = []

    def done(self):
        return bool(self._results)

    def result(self):
        return self._results[0]


class Executor:
    """A simulated `ThreadPoolExecutor`."""

    def __init__(self, num_threads, *_):
        self._num_idle, self._queue = num_threads, deque()

    def submit(self, function, *args):
        self._queue.append((future := Future(), function, args))
        if self._num_idle:
            self._num_idle -= 1
            kernel.spawn(kernel.process, self._work)
        return future

    def _work(self):
        while self._queue:
            future, function, args = self._queue.popleft()
            future._results.append(function(*args))
            kernel.process.work_ended.notify_all()
        self._num_idle += 1


def wait_for_futures(futures, timeout_s=None, return_when="ALL_COMPLETED"):
    enough = all if return_when == "ALL_COMPLETED" else any
    if futures:
        kernel.process.work_ended.wait_for(lambda: enough(f.done() for f in futures), timeout_s)
