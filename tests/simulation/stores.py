"""Unreliable stores that stand for the disk and the backend, and the tier processes on them."""

import signal
from functools import partial

import numpy as np

from ascend_store.core.backend import Backend, Result
from ascend_store.core.errors import StoreError
from ascend_store.core.pages import Tier
from ascend_store.node.tiers import child_calls
from ascend_store.node.tiers.child_messages import TierCall, TierOp, TierState, max_calls
from ascend_store.protocol.wire import FatalError
from tests.simulation.kernel import Executor, Process, Signal, kernel
from tests.simulation.sockets import Wire


class Store:
    """A disk or a backend. Its values outlive every node."""

    def __init__(self, name):
        self.name, self.values, self.refuses_writes = name, {}, False
        self._is_stalled, self._resumed = False, Signal()

    def stop(self):
        self._is_stalled = True

    def resume(self):
        self._is_stalled = False
        self._resumed.notify_all()

    def reach(self):
        """Wait for one network trip to or from the store, and for as long as it is stalled."""
        kernel.sleep(kernel.a_while() if kernel.strikes("slow store") else 5 * kernel.moment())
        self._resumed.wait_for(lambda: not self._is_stalled)

    def damaged(self, value):
        rng, at = kernel.rng, kernel.rng.randrange(len(value))
        alike = [other for other in self.values.values() if len(other) == len(value)]
        flipped = value[:at] + bytes([value[at] ^ 1 << rng.randrange(8)]) + value[at + 1 :]
        torn = value[:at].ljust(len(value), b"\0")
        return rng.choice([flipped, flipped, torn, value[: at or 1], rng.choice(alike)])


class _Client(Backend):
    def __init__(self, store, node):
        self._store, self._values, self._node = store, store.values, node

    def _exists(self, keys):
        self._reach()
        return [Result.OK if key in self._values else Result.MISSING for key in keys]

    def _put(self, items):
        self._reach()  # so the memory is read well after the call was made
        return [self._put_one(item) for item in items]

    def _put_one(self, item):
        if self._store.refuses_writes:
            return Result.FULL
        if kernel.strikes("refused put", item.key):
            return kernel.rng.choice([Result.FULL, Result.FAILED])
        if not kernel.strikes("lost value", item.key):
            self._values.setdefault(item.key, bytes(item.view()))
        return Result.OK

    def _get_into(self, items):
        self._reach()
        return [self._get_one(item) for item in items]

    def _get_one(self, item):
        if item.key in self._values and kernel.strikes("lost value", item.key):
            del self._values[item.key]
        if (value := self._values.get(item.key)) is None:
            return Result.MISSING
        if kernel.strikes("corrupt value", item.key):
            value = self._values[item.key] = self._store.damaged(value)
        if len(value) != item.size_bytes:
            return Result.WRONG_SIZE
        if kernel.strikes("late write", item.key):
            kernel.later(kernel.a_while() / 4, kernel.process.run, _write, item, value)
            return Result.FAILED
        _write(item, value)
        return Result.OK

    def _remove(self, keys):
        self._reach()
        for key in keys:
            self._values.pop(key, None)
        return [Result.OK] * len(keys)

    def _reach(self):
        self._store.reach()
        if _is_cut_off(self._node, self._store) or kernel.strikes("store error"):
            raise StoreError("it cannot be reached")


def _is_cut_off(node, store):
    return node.is_cut_off and store is node.stores.get(Tier.BACKEND)


def _write(item, value):
    item.view()[:] = value


class TierProcess:
    """A simulated `ChildProcess` of a lower tier, which runs the real calls on a `Store`."""

    def __init__(self, node, loop, start, on_message):
        self._node, self._memory, self._store = node, node.memory, node.stores[start.tier]
        self.pid, self._process = next(kernel.ids), Process(f"{node.name}/{start.tier}")
        node.process.on_exit.append(self._process.kill)
        self._on_message, self._is_connected = on_message, True
        self._replies = Wire(lambda reply: loop.post(partial(self._forward, reply)))
        self._calls, self._lanes = [], start.lanes
        self._call_arrived = Signal()
        self._scratch = np.empty(child_calls.SCRATCH_BYTES, np.uint8)
        kernel.spawn(self._process, self._serve)

    @property
    def has_exited(self):
        return not self._process.is_alive

    def send(self, message):
        if isinstance(message, TierCall):
            self._calls.append(message)
            self._call_arrived.notify_all()

    def end(self, number=signal.SIGKILL):
        """Kill the process after a delay, as a signal does. Its calls continue meanwhile."""
        self._is_connected = False
        is_slow = kernel.strikes("slow exit", self._process.name)
        kernel.later(kernel.a_while() if is_slow else kernel.moment(), self._process.kill)

    def wait(self, timeout_s):
        kernel.sleep(0)

    def _serve(self):
        self._store.reach()
        if _is_cut_off(self._node, self._store):
            self._replies.send(FatalError(error="it cannot be reached"))
            return
        self._replies.send(TierState(figures={}))
        backend, lanes = _Client(self._store, self._node), {}
        while True:
            self._call_arrived.wait_for(lambda: self._calls)
            call = self._calls.pop(0)
            if call.op not in lanes:
                lanes[call.op] = Executor(max_calls(self._lanes, call.op))
            lanes[call.op].submit(self._call, backend, call)

    def _call(self, backend, call):
        memory, name = self._memory, self._process.name
        if call.offsets:
            end = max(call.offsets) + call.shape.size_bytes
            memory.touched.wait_for(lambda: memory.ready_bytes >= end)
        try:
            done = child_calls.run(
                backend, memory.address, call, self._scratch.ctypes.data, kernel.sleep
            )
        except StoreError as error:
            self._replies.send(FatalError(error=str(error)))
            self._process.kill()
            kernel.sleep(None)
        if call.op not in (TierOp.LIST, TierOp.SLOTS):
            kernel.note(name, call.op.name, call.keys[:4].hex(), call.offsets, [*done.results])
        if not kernel.strikes("lost answer", name):
            self._replies.send(done)

    def _forward(self, reply):
        if self._is_connected:
            self._on_message(self, reply)
