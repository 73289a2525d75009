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

    O_DIRECT writes only whole blocks, so the rest of a large file goes through the page cache too.
    Padding the last block and truncating the file would make ext4 read that block back. The file is
    allocated first, so that its last block lies beside the others and one request reads them all.
    """

    def __init__(self) -> None:
        self._buffers = AlignedBuffers()
        self._can_be_direct = True

    def write(self, descriptor: int, item: Item) -> None:
        """Write the item's memory to an empty file. Any number of threads may call this at once."""
        done = 0
        if self._can_be_direct and item.size_bytes >= DIRECT_BYTES:
            _fallocate(descriptor, 0, 0, item.size_bytes)  # If an error matters, the write has it.
            try:
                fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
                self._write_whole_blocks(descriptor, item)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._can_be_direct = False
            fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
            done = os.lseek(descriptor, 0, os.SEEK_CUR)
        rest = item.view()[done:]
        while rest:
            rest = rest[os.write(descriptor, rest) :]
        # This only starts the write-back. `DiskFiles.touch` frees the cache once it is clean.
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def _write_whole_blocks(self, descriptor: int, item: Item) -> None:
        """Write the item's whole blocks, but stop after a short write, as on a full disk."""
        end = item.size_bytes - item.size_bytes % ALIGNMENT
        with self._buffers.borrow() as (buffer, address):
            for start in range(0, end, BUFFER_BYTES):
                size = min(BUFFER_BYTES, end - start)
                ctypes.memmove(address, item.address + start, size)
                if os.write(descriptor, buffer[:size]) < size:
                    return
