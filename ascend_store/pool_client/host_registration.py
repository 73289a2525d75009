"""Registers (page-locks) host memory with a device, in the background."""

import threading
import time
from collections.abc import Callable
from typing import Protocol

from ascend_store.ipc.shared_memory import touch
from ascend_store.protocol.clients import HostRegistrar
from ascend_store.protocol.host_memory import REGISTER_BYTES

_PAUSE_FACTOR = 3
"""The pause after each registration, as a multiple of the time that the registration took.

The driver holds a lock while it registers memory, and the engine needs that lock for every kernel.
"""
_POLL_S = 0.1


class HostRange(Protocol):
    """A range of host memory."""

    @property
    def address(self) -> int: ...

    @property
    def size_bytes(self) -> int: ...


class HostRegistration:
    """Registers (page-locks) a region of host memory with a device, piece by piece on a background
    thread, until the whole region is registered or the device refuses a piece.
    """

    def __init__(
        self, region: HostRange, device: HostRegistrar, ready_bytes: Callable[[], int]
    ) -> None:
        """Start the background thread.

        `ready_bytes()` returns how many leading bytes of the region the node has faulted in. Only
        those are registered, because the first process to touch memory is charged for it, and that
        should be the node rather than the engine.
        """
        self.is_complete = False
        self._region = region
        self._device = device
        self._ready_bytes = ready_bytes
        self._registered: list[int] = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=self._register_all, name="ascend-store-register", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Unregister the memory. Call this after the last copy, and before unmapping it."""
        self._stopping.set()
        self._thread.join()
        for address in self._registered:
            started = time.monotonic()
            self._device.unregister_host(address)
            # The pause is shorter here, because a dead node's memory is not freed until this ends.
            time.sleep(time.monotonic() - started)

    def _register_all(self) -> None:
        first = at = self._region.address
        end, pause_s = first + self._region.size_bytes, 0.0
        while at < end and not self._stopping.wait(pause_s):
            stop = min(end, (at // REGISTER_BYTES + 1) * REGISTER_BYTES)
            if stop > first + self._ready_bytes():
                pause_s = _POLL_S
                continue
            touch(at, stop - at)  # Take the page faults before the driver takes its lock.
            started = time.monotonic()
            if not self._device.register_host(at, stop - at):
                return
            self._registered.append(at)
            at, pause_s = stop, _PAUSE_FACTOR * (time.monotonic() - started)
        self.is_complete = at == end
