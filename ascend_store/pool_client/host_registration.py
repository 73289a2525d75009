"""Pins host memory for a device, in the background."""

import ctypes
import mmap
import threading
import time
from collections.abc import Callable
from typing import Protocol

import numpy as np

from ascend_store.protocol.clients import HostRegistrar
from ascend_store.protocol.host_memory import PIN_BYTES

_REST_PER_WORK = 3
"""The driver holds a lock while it pins, which the engine needs for every kernel."""
_POLL_S = 0.1


class HostRange(Protocol):
    """A range of host memory."""

    @property
    def address(self) -> int: ...

    @property
    def size_bytes(self) -> int: ...


class HostRegistration:
    """From the start of the memory on, until all is pinned or the device refuses."""

    def __init__(
        self, region: HostRange, device: HostRegistrar, ready_bytes: Callable[[], int]
    ) -> None:
        """Pinning touches memory, so it stays within `ready_bytes`, which the node has paid for."""
        self.is_complete = False
        self._region, self._device, self._ready_bytes = region, device, ready_bytes
        self._pinned: list[int] = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._pin, name="ascend-store-pin", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """After the last copy, and before the memory is unmapped."""
        self._stopping.set()
        self._thread.join()
        for address in self._pinned:
            started = time.monotonic()
            self._device.unpin(address)
            time.sleep(time.monotonic() - started)  # less rest: a dead node's memory waits for this

    def _pin(self) -> None:
        first = at = self._region.address
        end, rest_s = first + self._region.size_bytes, 0.0
        while at < end and not self._stopping.wait(rest_s):
            stop = min(end, (at // PIN_BYTES + 1) * PIN_BYTES)
            if stop > first + self._ready_bytes():
                rest_s = _POLL_S
                continue
            _touch(at, stop - at)
            started = time.monotonic()
            if not self._device.pin(at, stop - at):
                return
            self._pinned.append(at)
            at, rest_s = stop, _REST_PER_WORK * (time.monotonic() - started)
        self.is_complete = at == end


def _touch(address: int, size_bytes: int) -> None:
    """Take the page faults outside the driver's lock. By reading, since copies may be under way."""
    memory = np.ctypeslib.as_array((ctypes.c_uint8 * size_bytes).from_address(address))
    memory[:: mmap.PAGESIZE].max()
