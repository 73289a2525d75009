"""Writes memory to files, without holding the GIL or leaving a copy in the page cache."""

import ctypes
import errno
import fcntl
import os

from ascend_store.core.backend import Item
from ascend_store.storage.disk.direct_io import (
    ALIGNMENT,
    BUFFER_BYTES,
    DIRECT_BYTES,
    AlignedBuffers,
)

# Where a file system cannot allocate, `os.posix_fallocate` would write to every block instead.
_fallocate = ctypes.CDLL(None).fallocate
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


class DiskWriter:
    """Writes large files with O_DIRECT, and small ones through the kernel's page cache.

    O_DIRECT writes only whole blocks, so a large file's last block goes through the page cache. It
    is padded and then truncated there, since any other way makes the file system read a block. A
    new file is allocated first, so that its last block lies beside the others.
    """

    def __init__(self) -> None:
        self._buffers = AlignedBuffers()
        self._can_be_direct = True

    def write(self, descriptor: int, item: Item) -> None:
        """Make the item's memory the content of a file, which must be empty if the item is smaller
        than `DIRECT_BYTES`. Any number of threads may call this at once.
        """
        rest: bytes | memoryview = item.view()
        if self._can_be_direct and item.size_bytes >= DIRECT_BYTES:
            rest = rest[self._write_whole_blocks(descriptor, item) :]
            if 0 < len(rest) < ALIGNMENT:
                rest = bytes(rest).ljust(ALIGNMENT, b"\0")
        while rest:
            rest = rest[os.write(descriptor, rest) :]
        if item.size_bytes >= DIRECT_BYTES:
            os.ftruncate(descriptor, item.size_bytes)
        # This only starts the write-back. `DiskFiles.touch` frees the cache once it is clean.
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def _write_whole_blocks(self, descriptor: int, item: Item) -> int:
        """Write the item's whole blocks with O_DIRECT, and return how many bytes were written. That
        is fewer after a short write, or if the file system has no O_DIRECT.
        """
        done, end = 0, item.size_bytes - item.size_bytes % ALIGNMENT
        _fallocate(descriptor, 0, 0, item.size_bytes)  # If its error matters, the write has it too.
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
            with self._buffers.borrow() as (buffer, address):
                while done < end and not done % ALIGNMENT:
                    size = min(BUFFER_BYTES, end - done)
                    ctypes.memmove(address, item.address + done, size)
                    done += os.write(descriptor, buffer[:size])
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self._can_be_direct = False
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
        return done
