"""The entry point of a tier's child process.

The child either runs a backend's client over the node's memory, or owns the segment that this host
contributes to a backend. `StartTier` says which.
"""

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

from ascend_store.backend.driver import Lanes
from ascend_store.core import shard_format
from ascend_store.core.backend import Backend, one_line
from ascend_store.core.pages import KEY_BYTES
from ascend_store.ipc.channel import Channel
from ascend_store.ipc.shared_memory import SharedMapping
from ascend_store.node.tiers import child_calls
from ascend_store.node.tiers.child_messages import (
    DiskEvicted,
    FromTier,
    StartTier,
    TierCall,
    TierOp,
    TierState,
    ToTier,
    max_calls,
)
from ascend_store.protocol.wire import FatalError, MemoryReady
from ascend_store.settings import load_settings
from ascend_store.storage.bounce_buffer import BounceBuffer
from ascend_store.storage.local_backend import LocalBackend
from ascend_store.storage.tier_config import driver_of
from ascend_store.utils import logs
from ascend_store.utils.parent_death import signal_on_parent_death


class _TierProcess:
    """Reads the node's messages on the main thread, and runs its calls on thread pools."""

    def __init__(self) -> None:
        decoder: msgspec.msgpack.Decoder[ToTier] = msgspec.msgpack.Decoder(ToTier)
        self._channel = Channel(socket.socket(fileno=0), decoder)
        self._send_lock = threading.RLock()
        self._memory_ready = threading.Condition()
        self._ready_bytes = 0
        self._bounce: dict[TierOp, BounceBuffer] = {}
        self._scratch = ctypes.c_char.from_buffer(mmap.mmap(-1, child_calls.SCRATCH_BYTES))

    def run(self) -> None:
        with self._exit_on_error():
            while not isinstance(start := next(self._receive(1.0), None), StartTier):
                if self._channel.ended:
                    return
            # A library that holds the GIL would keep this process from seeing its socket close.
            signal_on_parent_death(signal.SIGTERM if start.lend_bytes else signal.SIGKILL)
            if os.getppid() != start.node_pid:  # The node has died, so no signal will come.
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
                backend = driver.connect(settings.tier_timeout)
                self._serve(backend, start.lanes, moves_data=not driver.needs_device)

    def _serve(self, backend: Backend, lanes: Lanes, moves_data: bool) -> None:
        # A service manager signals all processes, but the node needs this one for its shutdown.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        assert self._channel.descriptor is not None
        memory = SharedMapping(self._channel.descriptor)
        self._bounce = child_calls.bounce_buffers(backend, lanes)
        if moves_data and backend.needs_registration:
            backend.register(ctypes.addressof(self._scratch), child_calls.SCRATCH_BYTES)
        # Test the connection with a shard's name, since the login may be allowed no other names.
        backend.exists([shard_format.name(bytes(KEY_BYTES), 0, b"")])
        threads = {op: ThreadPoolExecutor(max_calls(lanes, op)) for op in TierOp}
        state, populating = None, True
        while not self._channel.ended:
            folders = backend.folders() if isinstance(backend, LocalBackend) else []
            previous_state, state = state, TierState(figures=backend.status(), folders=folders)
            if state != previous_state:
                self._send_evictions(backend)
                self._send(state)
            for message in self._receive(0.001 if populating else 0.1):
                if isinstance(message, TierCall):
                    threads[message.op].submit(self._run_call, backend, memory.address, message)
                elif isinstance(message, MemoryReady):
                    with self._memory_ready:
                        self._ready_bytes = message.size_bytes
                        self._memory_ready.notify_all()
            populating = moves_data and memory.populate_piece(self._ready_bytes)
        backend.close()

    def _run_call(self, backend: Backend, base_address: int, call: TierCall) -> None:
        if call.offsets:
            end = max(call.offsets) + call.shape.size_bytes
            # The node's first touch of its memory would wipe a page that was fetched before it.
            with self._memory_ready:
                self._memory_ready.wait_for(lambda: self._ready_bytes >= end)
        with self._exit_on_error():
            scratch = ctypes.addressof(self._scratch)
            reply = child_calls.run(backend, base_address, call, scratch, bounce=self._bounce)
            # Evictions go first, since this call may have stored an evicted page again.
            self._send_evictions(backend)
            self._send(reply)

    def _send_evictions(self, backend: Backend) -> None:
        if not isinstance(backend, LocalBackend):
            return
        with self._send_lock:
            if keys := child_calls.take_evicted_keys(backend):
                self._send(DiskEvicted(keys=keys))

    def _receive(self, timeout_s: float) -> Iterator[ToTier]:
        select.select([self._channel.sock], [], [], timeout_s)
        self._channel.fill()
        return self._channel.take()

    def _send(self, message: FromTier) -> None:
        with self._send_lock:
            self._channel.send(message)
            while self._channel.backlog:
                select.select([], [self._channel.sock], [])
                self._channel.flush()

    @contextmanager
    def _exit_on_error(self) -> Iterator[None]:
        """Send any exception to the node as a `FatalError`, and end the process."""
        try:
            yield
        except Exception as error:
            self._send(FatalError(error=one_line(error)))
            os._exit(1)


if __name__ == "__main__":
    _TierProcess().run()
    os._exit(0)  # A normal exit would wait for calls that hang.
