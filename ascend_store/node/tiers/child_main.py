"""The child: a backend's client over the node's memory, or the owner of memory lent to one."""

import ctypes
import mmap
import os
import select
import signal
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import msgspec

from ascend_store.core import shard_format
from ascend_store.core.backend import Backend, one_line
from ascend_store.core.pages import KEY_BYTES
from ascend_store.ipc.channel import Channel
from ascend_store.ipc.shared_memory import SharedMapping
from ascend_store.node.tiers import child_calls
from ascend_store.node.tiers.child_messages import (
    LANES,
    DiskEvicted,
    FromTier,
    StartTier,
    TierCall,
    TierState,
    ToTier,
)
from ascend_store.protocol.wire import FatalError, MemoryReady
from ascend_store.settings import load_settings
from ascend_store.storage.tier_config import driver_of
from ascend_store.utils import logs

_PR_SET_PDEATHSIG = 1


class _Child:
    def __init__(self) -> None:
        decoder: msgspec.msgpack.Decoder[ToTier] = msgspec.msgpack.Decoder(ToTier)
        self._channel = Channel(socket.socket(fileno=0), decoder)
        self._sending = threading.RLock()
        self._touched = threading.Condition()
        self._ready_bytes = 0
        self._scratch = ctypes.c_char.from_buffer(mmap.mmap(-1, child_calls.SCRATCH_BYTES))

    def run(self) -> None:
        with self._ending_on_error():
            while not isinstance(start := next(self._orders(1.0), None), StartTier):
                if self._channel.ended:
                    return
            # A library that holds the GIL would keep this process from seeing its socket close.
            last_signal = signal.SIGTERM if start.lend_bytes else signal.SIGKILL
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, last_signal)
            if os.getppid() != start.node_pid:  # it has died already, so no signal will come
                return
            settings = load_settings(start.settings, env={})
            logs.start(settings.log_format)
            driver = driver_of(start.tier, settings)
            assert driver is not None
            if start.lend_bytes:
                driver.lend(
                    start.lend_bytes, lambda n: self._send(TierState(figures={"lent_bytes": n}))
                )
            else:
                self._serve(driver.connect(settings.tier_timeout), not driver.needs_device)

    def _serve(self, backend: Backend, moves_data: bool) -> None:
        # A service manager signals every process, and the node needs this one until it has ended.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        assert self._channel.descriptor is not None
        memory = SharedMapping(self._channel.descriptor)
        if moves_data:
            backend.register(memory.address, memory.size_bytes)
            backend.register(ctypes.addressof(self._scratch), child_calls.SCRATCH_BYTES)
        # A login may be allowed no names but those of shards.
        backend.exists([shard_format.name(bytes(KEY_BYTES), 0, b"")])
        lanes = {op: ThreadPoolExecutor(count) for op, count in LANES.items()}
        figures, populating = None, True
        while not self._channel.ended:
            if figures != (figures := backend.status()):
                self._tell_evicted(backend)
                self._send(TierState(figures=figures))
            for order in self._orders(0.001 if populating else 0.1):
                if isinstance(order, TierCall):
                    lanes[order.op].submit(self._call, backend, memory.address, order)
                elif isinstance(order, MemoryReady):
                    with self._touched:
                        self._ready_bytes = order.size_bytes
                        self._touched.notify_all()
            populating = moves_data and memory.populate_piece(self._ready_bytes)
        backend.close()

    def _call(self, backend: Backend, base_address: int, call: TierCall) -> None:
        if call.offsets:
            end = max(call.offsets) + call.shape.size_bytes
            with self._touched:  # the node's first touch would wipe the page
                self._touched.wait_for(lambda: self._ready_bytes >= end)
        with self._ending_on_error():
            done = child_calls.run(backend, base_address, call, ctypes.addressof(self._scratch))
            self._tell_evicted(backend)  # first, since this call may have stored one again
            self._send(done)

    def _tell_evicted(self, backend: Backend) -> None:
        with self._sending:
            if keys := child_calls.evicted(backend):
                self._send(DiskEvicted(keys=keys))

    def _orders(self, timeout_s: float) -> Iterator[ToTier]:
        select.select([self._channel.sock], [], [], timeout_s)
        self._channel.fill()
        return self._channel.take()

    def _send(self, word: FromTier) -> None:
        with self._sending:
            self._channel.send(word)
            while self._channel.backlog:
                select.select([], [self._channel.sock], [])
                self._channel.flush()

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._send(FatalError(error=one_line(error)))
            os._exit(1)


if __name__ == "__main__":
    _Child().run()
    os._exit(0)  # without waiting for calls that hang
