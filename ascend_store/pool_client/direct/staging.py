"""The memory through which a rank's pages pass under direct transfer."""

import ctypes
import io
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ascend_store.core.allocator import Allocator, rounded
from ascend_store.core.errors import SettingsError
from ascend_store.ipc.shared_memory import SharedMapping, memory_file
from ascend_store.pool_client.host_registration import HostRegistration
from ascend_store.protocol.clients import HostRegistrar
from ascend_store.protocol.host_memory import HostAllocator

_BOUNCE_FROM_SHARE = 0.25
"""Gets use bounce slots once this share of the staging is retired. Each costs a copy."""

_open_views: dict[int, memoryview] = {}
"""By address. The garbage collector must not free memory that a library may still write to."""


class _DeviceAllocation:
    """Host memory from the device's allocator. Like a `SharedMapping`, it lasts until it is closed."""

    def __init__(self, device: HostAllocator, size_bytes: int) -> None:
        view = device.allocate_host(size_bytes)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(view))
        self.size_bytes = size_bytes
        _open_views[self.address] = view

    def close(self) -> None:
        del _open_views[self.address]


def _allocate(size_bytes: int, device: HostAllocator | None) -> _DeviceAllocation | SharedMapping:
    try:
        if device is not None:
            return _DeviceAllocation(device, size_bytes)
        with io.FileIO(memory_file("ascend-store-staging", size_bytes)) as file:
            return SharedMapping(file.fileno())
    except (OSError, MemoryError) as error:
        raise SettingsError(f"setting staging_memory: cannot allocate so much: {error}") from None


class StagingBuffer:
    """A slot holds one page, and ends by being freed or retired. Thread-safe.

    A slot is retired if the library may still write to it. No time limit makes it safe again, so it
    never holds another page. It can still be a *bounce slot*: a get lands there, and is copied to a
    sound slot before its checksum is verified. A get that fails in a bounce slot retires nothing.

    It is one region for the life of the process: a device's link is told of memory only once.
    """

    def __init__(
        self, size_bytes: int, scratch_bytes: int, device: HostAllocator | None = None
    ) -> None:
        """The scratch comes on top, and never holds a page.

        The memory comes from `device`'s allocator. Without one, it is ordinary memory.
        """
        self.size_bytes, self.retired_bytes = rounded(size_bytes), 0
        self._memory = _allocate(self.size_bytes + rounded(scratch_bytes), device)
        self.region = (self._memory.address, self._memory.size_bytes)
        self.scratch = self._memory.address + self.size_bytes
        self._allocator = Allocator(self.size_bytes)
        self._bounce_allocator = Allocator(self.size_bytes)
        self._bounce_allocator.allocate(self.size_bytes)  # only what is retired becomes free in it
        self._changed = threading.Condition()
        self._pinning = threading.Lock()
        self._pins: HostRegistration | None = None
        self._is_closed = False

    @property
    def leased_bytes(self) -> int:
        return self._allocator.used_bytes - self.retired_bytes

    def take(self, count: int, size_bytes: int, wait_s: float = 0.0) -> list[int] | None:
        """The addresses of up to so many slots. None if no wait could ever bring one."""
        with self._changed:
            addresses: list[int] = []

            def is_settled() -> bool:
                while len(addresses) < count:
                    if (offset := self._allocator.allocate(size_bytes)) is None:
                        break
                    addresses.append(self._memory.address + offset)
                return bool(addresses) or not self.leased_bytes

            return (addresses or None) if self._changed.wait_for(is_settled, wait_s) else []

    def end(self, addresses: Iterable[int], size_bytes: int, retire: bool = False) -> None:
        with self._changed:
            for address in addresses:
                offset = address - self._memory.address
                if retire:
                    self.retired_bytes += rounded(size_bytes)
                    self._bounce_allocator.free(offset, size_bytes)
                else:
                    self._allocator.free(offset, size_bytes)
            self._changed.notify_all()

    @contextmanager
    def bounce_slots(self, count: int, size_bytes: int) -> Iterator[list[int]]:
        """Lend up to `count` bounce slots, by address. There are none while little is retired."""
        offsets: list[int] = []
        with self._changed:
            while (
                len(offsets) < count and self.retired_bytes >= _BOUNCE_FROM_SHARE * self.size_bytes
            ):
                if (offset := self._bounce_allocator.allocate(size_bytes)) is None:
                    break
                offsets.append(offset)
        try:
            yield [self._memory.address + offset for offset in offsets]
        finally:
            with self._changed:
                for offset in offsets:
                    self._bounce_allocator.free(offset, size_bytes)

    def pin(self, device: HostRegistrar) -> None:
        """In the background. A device skips memory that its allocator has already pinned."""
        with self._pinning:
            if self._pins is None and not self._is_closed:
                self._pins = HostRegistration(self._memory, device, lambda: self._memory.size_bytes)

    def close(self, may_be_written: bool) -> None:
        """Memory that a library may still write to stays mapped, or another use could get it."""
        with self._pinning:
            self._is_closed = True
            if self._pins is not None:
                self._pins.close()
            if not may_be_written and not self._allocator.used_bytes:
                self._memory.close()
