"""Creates and maps the memory that processes share.

This module calls libc directly, because Python's own functions fall short. Python's `mmap` keeps a
descriptor that forked children would inherit, and holds the GIL while it pre-faults the memory.
Conda's builds of Python lack `memfd_create`.
"""

import ctypes
import fcntl
import mmap
import os

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_MADV_POPULATE_READ = 22  # Linux 5.14. For shared memory the entries that it makes are writable.
_MADV_COLLAPSE = 25  # Linux 6.1
_MAP_FIXED = 0x10
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 1, 2, 4
HUGE_PAGE_BYTES = 2 << 20
_PIECE_BYTES = 8 << 20  # The engine's own mmap calls wait while a piece is populated.


def memory_file(name: str, size_bytes: int) -> int:
    """Create a memfd whose size nobody can change, and return its descriptor."""
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise _last_error()
    try:
        os.ftruncate(descriptor, size_bytes)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class SharedMapping:
    """A writable mapping of a whole memfd. It is left out of forked children and core dumps."""

    def __init__(self, descriptor: int) -> None:
        self.size_bytes = os.fstat(descriptor).st_size
        # Huge pages need an aligned address, so reserve a larger range and map inside it.
        self._reserved_address = _map(
            None, self.size_bytes + HUGE_PAGE_BYTES, 0, mmap.MAP_PRIVATE, -1
        )
        self.address = self._reserved_address + -self._reserved_address % HUGE_PAGE_BYTES
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        try:
            _map(self.address, self.size_bytes, protection, flags, descriptor)
        except OSError:
            self.close()
            raise
        for advice in (mmap.MADV_DONTFORK, mmap.MADV_DONTDUMP):
            _libc.madvise(self.address, self.size_bytes, advice)
        self._populated = 0

    def populate_piece(self, ready_bytes: int) -> bool:
        """Pre-fault up to 8 MiB more of the mapping's first `ready_bytes`, so that later copies
        take no page faults there.

        Return False if nothing is left to pre-fault.
        """
        size = min(_PIECE_BYTES, ready_bytes - self._populated)
        if size <= 0:
            return False
        if _libc.madvise(self.address + self._populated, size, _MADV_POPULATE_READ):
            self._populated = self.size_bytes  # An older kernel. The copies take the faults.
        self._populated += size
        return True

    def make_huge(self, start: int, size_bytes: int) -> None:
        """Ask the kernel to back a range of the mapping with huge pages. The kernel may decline,
        and no error is reported.

        If it agrees, it allocates a whole huge page wherever at least one byte of that huge page
        has already been written.
        """
        # For shared memory, MADV_DONTNEED only unmaps the pages from this process.
        for advice in (_MADV_COLLAPSE, mmap.MADV_DONTNEED):
            _libc.madvise(self.address + start, size_bytes, advice)

    def close(self) -> None:
        _libc.munmap(self._reserved_address, self.size_bytes + HUGE_PAGE_BYTES)


def touch(address: int, size_bytes: int) -> None:
    """Fault in a range of shared memory by reading one byte of each OS page, without the GIL.

    Nothing is written, so copies may be running in the range.
    """
    memory = np.ctypeslib.as_array((ctypes.c_uint8 * size_bytes).from_address(address))
    memory[:: mmap.PAGESIZE].max()


def _map(address: int | None, size_bytes: int, protection: int, flags: int, descriptor: int) -> int:
    if descriptor < 0:
        flags |= mmap.MAP_ANONYMOUS
    if (mapped := _libc.mmap(address, size_bytes, protection, flags, descriptor, 0)) == -1:
        raise _last_error()
    return int(mapped)


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
