"""Reads files into memory, without holding the GIL or leaving a copy in the page cache."""

import ctypes
import errno
import fcntl
import mmap
import os
from contextlib import suppress

from ascend_store.core.backend import Item, Result

_DIRECT_BYTES = 512 << 10
"""The smallest file that is read with O_DIRECT. Smaller files go through the kernel's page cache,
whose readahead gains more than its extra copy costs.
"""
_BUFFER_BYTES = 4 << 20
_ALIGNMENT = 4096


class DiskReader:
    """Reads large files with O_DIRECT, and small ones through the kernel's page cache.

    A large file is read into an aligned buffer and then copied, because the target memory is not
    aligned for O_DIRECT. That is still cheaper than the page cache, which needs the same copy and
    costs three times the CPU to fill and free.
    """

    def __init__(self) -> None:
        self._buffers: list[mmap.mmap] = []
        self._can_be_direct = True

    def announce(self, descriptor: int, item: Item) -> None:
        """Ask the kernel to start reading a file ahead, unless it will be read with O_DIRECT. Call
        this for several files before reading the first, so that their I/O overlaps.
        """
        if not self._is_direct(item):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)

    def read(self, descriptor: int, item: Item) -> Result:
        """Read a whole file into the item's memory. Return `WRONG_SIZE` if their sizes differ."""
        if os.fstat(descriptor).st_size != item.size_bytes:
            return Result.WRONG_SIZE
        if self._is_direct(item):
            try:
                fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
                return self._read_direct(descriptor, item)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
            self._can_be_direct = False
            fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
        view, done = item.view(), 0
        while done < item.size_bytes:
            if not (count := os.preadv(descriptor, [view[done:]], done)):
                return Result.WRONG_SIZE
            done += count
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        return Result.OK

    def _is_direct(self, item: Item) -> bool:
        return self._can_be_direct and item.size_bytes >= _DIRECT_BYTES

    def _read_direct(self, descriptor: int, item: Item) -> Result:
        try:
            buffer = self._buffers.pop()
        except IndexError:
            buffer = mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE)
            with suppress(OSError):
                buffer.madvise(mmap.MADV_HUGEPAGE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        try:
            for start in range(0, item.size_bytes, _BUFFER_BYTES):
                size = min(_BUFFER_BYTES, item.size_bytes - start)
                aligned = memoryview(buffer)[: size + -size % _ALIGNMENT]
                if os.preadv(descriptor, [aligned], start) != size:
                    return Result.WRONG_SIZE
                ctypes.memmove(item.address + start, address, size)
            return Result.OK
        finally:
            self._buffers.append(buffer)
