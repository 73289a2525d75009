"""The memory through which a rank's pages pass under direct transfer."""

import io
import threading
from collections.abc import Iterable

from ascend_store.core.allocator import Allocator, rounded
from ascend_store.core.errors import SettingsError
from ascend_store.core.pool import Pinner
from ascend_store.pool.mapping import Mapping, memory_file
from ascend_store.pool.pins import Pins


class Staging:
    """A slot holds one page, and ends by being freed or retired. Thread-safe.

    It is one region for the life of the process: a device's link is told of memory only once.
    """

    def __init__(self, size_bytes: int, scratch_bytes: int) -> None:
        """The scratch comes on top, and never holds a page."""
        self.size_bytes, self.retired_bytes = rounded(size_bytes), 0
        total_bytes = self.size_bytes + rounded(scratch_bytes)
        try:
            with io.FileIO(memory_file("ascend-store-staging", total_bytes)) as file:
                self._mapping = Mapping(file.fileno())
        except OSError as error:
            raise SettingsError(f"setting staging_memory: {error.strerror}") from None
        self.region = (self._mapping.address, self._mapping.size_bytes)
        self.scratch = self._mapping.address + self.size_bytes
        self._allocator = Allocator(self.size_bytes)
        self._changed = threading.Condition()
        self._pinning = threading.Lock()
        self._pins: Pins | None = None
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
                    addresses.append(self._mapping.address + offset)
                return bool(addresses) or not self.leased_bytes

            return (addresses or None) if self._changed.wait_for(is_settled, wait_s) else []

    def end(self, addresses: Iterable[int], size_bytes: int, retire: bool = False) -> None:
        with self._changed:
            for address in addresses:
                if retire:
                    self.retired_bytes += rounded(size_bytes)
                else:
                    self._allocator.free(address - self._mapping.address, size_bytes)
            self._changed.notify_all()

    def pin(self, device: Pinner) -> None:
        """In the background."""
        with self._pinning:
            if self._pins is None and not self._is_closed:
                self._pins = Pins(self._mapping, device, lambda: self._mapping.size_bytes)

    def close(self, may_be_written: bool) -> None:
        """Memory that a library may still write to stays mapped, or another use could get it."""
        with self._pinning:
            self._is_closed = True
            if self._pins is not None:
                self._pins.close()
            if not may_be_written and not self._allocator.used_bytes:
                self._mapping.close()
