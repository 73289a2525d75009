"""The memory through which a rank's pages pass under direct transfer."""

import ctypes
import io
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ascend_store.core.errors import SettingsError
from ascend_store.ipc.shared_memory import SharedMapping, memory_file
from ascend_store.pool_client.host_registration import HostRegistration
from ascend_store.protocol.clients import HostRegistrar
from ascend_store.protocol.host_memory import HostAllocator
from ascend_store.utils.allocator import Allocator, rounded

_BOUNCE_FROM_SHARE = 0.25
"""Once this fraction of the staging buffer is retired (unusable after failed gets), gets start to
land in the retired slots, at the cost of an extra copy. See `StagingBuffer`.
"""

_open_views: dict[int, memoryview] = {}
"""The open staging allocations, by address. These references keep the garbage collector from
freeing memory that a backend's client library may still write to.
"""


class _DeviceAllocation:
    """Host memory from the device's allocator. It stays allocated until it is closed."""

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
    """Hands out slots of host memory, each of which holds one page. It is thread-safe.

    A slot is freed after use, or *retired* if the backend's client library may still write to it
    after a failed get. No time limit makes a retired slot safe again, so it never holds another
    page. It can still be a *bounce slot*: a get lands there, and is copied to a safe slot before
    its checksum is verified. A get that fails in a bounce slot retires nothing.

    The buffer is one region for the life of the process, because memory can be registered with a
    device's link only once.
    """

    def __init__(
        self, size_bytes: int, scratch_bytes: int, device: HostAllocator | None = None
    ) -> None:
        """Allocate `size_bytes` for pages, plus `scratch_bytes` for metadata.

        The memory comes from `device`'s allocator. Without a device, it is ordinary memory.
        """
        self.size_bytes, self.retired_bytes = rounded(size_bytes), 0
        self._memory = _allocate(self.size_bytes + rounded(scratch_bytes), device)
        self.region = (self._memory.address, self._memory.size_bytes)
        self.scratch = self._memory.address + self.size_bytes
        self._allocator = Allocator(self.size_bytes)
        self._bounce_allocator = Allocator(self.size_bytes)
        self._bounce_allocator.allocate(self.size_bytes)  # Only retired slots become free in it.
        self._changed = threading.Condition()
        self._registration_lock = threading.Lock()
        self._registration: HostRegistration | None = None
        self._is_closed = False

    @property
    def leased_bytes(self) -> int:
        return self._allocator.used_bytes - self.retired_bytes

    def allocate(self, count: int, size_bytes: int, wait_s: float = 0.0) -> list[int] | None:
        """Allocate up to `count` slots of `size_bytes` each, and return their addresses. Wait up to
        `wait_s` for the first slot, and return an empty list if none becomes free in that time.

        Return None if waiting cannot help, because a slot of this size does not fit even though no
        slot is in use.
        """
        with self._changed:
            addresses: list[int] = []

            def is_settled() -> bool:
                while len(addresses) < count:
                    if (offset := self._allocator.allocate(size_bytes)) is None:
                        break
                    addresses.append(self._memory.address + offset)
                return bool(addresses) or not self.leased_bytes

            if not self._changed.wait_for(is_settled, wait_s):
                return []
            return addresses or None

    def release(self, addresses: Iterable[int], size_bytes: int, retire: bool = False) -> None:
        """Return the slots at these addresses to the free list. With `retire`, take them out of
        normal use for ever instead, because a backend's client library may still write to them.
        """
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
        """Lend the caller up to `count` retired slots for the `with` block, and yield their
        addresses. A slot is retired if a failed get may still write to it. A new get can land in
        such slots and be copied to safe ones, so that its failure retires no more of the buffer.

        The list is empty while less than `_BOUNCE_FROM_SHARE` of the buffer is retired.
        """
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

    def register_host(self, device: HostRegistrar) -> None:
        """Start to register (page-lock) the staging buffer with a device in the background, unless
        that has already been started or the buffer is closed.

        If the buffer came from the device's own allocator, it is registered already, and the device
        skips it.
        """
        with self._registration_lock:
            if self._registration is None and not self._is_closed:
                self._registration = HostRegistration(
                    self._memory, device, lambda: self._memory.size_bytes
                )

    def close(self, may_be_written: bool) -> None:
        """Unregister the memory, and free it unless a library may still write to it."""
        with self._registration_lock:
            self._is_closed = True
            if self._registration is not None:
                self._registration.close()
            if not may_be_written and not self._allocator.used_bytes:
                self._memory.close()
