"""Reads files into memory, without holding the GIL or leaving a copy in the page cache."""

import ctypes
import errno
import fcntl
import os

from ascend_store.core.backend import Item, Result
from ascend_store.storage.disk.cancellation import Cancellation
from ascend_store.storage.disk.direct_io import (
    ALIGNMENT,
    BUFFER_BYTES,
    DIRECT_BYTES,
    AlignedBuffers,
)


class DiskReader:
    """Reads large files with O_DIRECT, and small ones through the kernel's page cache."""

    def __init__(self) -> None:
        self._buffers = AlignedBuffers()
        self._can_be_direct = True

    def announce(self, descriptor: int, item: Item) -> None:
        """Ask the kernel to start reading a file ahead, unless it will be read with O_DIRECT. Call
        this for several files before reading the first, so that their I/O overlaps.
        """
        if not self._is_direct(item):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)

    def read(self, descriptor: int, item: Item, cancellation: Cancellation | None) -> Result:
        """Read a whole file into the item's memory. Return `WRONG_SIZE` if their sizes differ."""
        if os.fstat(descriptor).st_size != item.size_bytes:
            return Result.WRONG_SIZE
        if self._is_direct(item):
            try:
                fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
                return self._read_through_buffer(descriptor, item, cancellation)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
            self._can_be_direct = False
            fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
        if cancellation is None:
            result = _read_in_place(descriptor, item)
        else:  # The kernel must not have the item's address, since it cannot be told to stop.
            result = self._read_through_buffer(descriptor, item, cancellation)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        return result

    def _is_direct(self, item: Item) -> bool:
        return self._can_be_direct and item.size_bytes >= DIRECT_BYTES

    def _read_through_buffer(
        self, descriptor: int, item: Item, cancellation: Cancellation | None
    ) -> Result:
        copy = cancellation.copy if cancellation else ctypes.memmove
        with self._buffers.borrow() as (buffer, address):
            for start in range(0, item.size_bytes, BUFFER_BYTES):
                size = min(BUFFER_BYTES, item.size_bytes - start)
                if os.preadv(descriptor, [buffer[: size + -size % ALIGNMENT]], start) != size:
                    return Result.WRONG_SIZE
                copy(item.address + start, address, size)
        return Result.OK


def _read_in_place(descriptor: int, item: Item) -> Result:
    view, done = item.view(), 0
    while done < item.size_bytes:
        if not (count := os.preadv(descriptor, [view[done:]], done)):
            return Result.WRONG_SIZE
        done += count
    return Result.OK
