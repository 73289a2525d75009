"""The node's memory, mapped into a worker.

This calls libc itself. Python's `mmap` keeps a descriptor that forked children would inherit, and
holds the GIL while it populates.
"""

import ctypes
import mmap
import os

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_MADV_POPULATE_READ = 22  # Linux 5.14. For shared memory the entries that it makes are writable.
_PIECE_BYTES = 8 << 20  # the engine's own mmap calls wait while one is populated


class Mapping:
    def __init__(self, descriptor: int) -> None:
        self.size_bytes = os.fstat(descriptor).st_size
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        self.address: int = _libc.mmap(
            None, self.size_bytes, protection, mmap.MAP_SHARED, descriptor, 0
        )
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        for advice in (mmap.MADV_DONTFORK, mmap.MADV_DONTDUMP):
            _libc.madvise(self.address, self.size_bytes, advice)
        self._populated = 0

    def populate_piece(self, ready_bytes: int) -> bool:
        """Take some page faults ahead of the copies. False if there are none left to take."""
        size = min(_PIECE_BYTES, ready_bytes - self._populated)
        if size <= 0:
            return False
        if _libc.madvise(self.address + self._populated, size, _MADV_POPULATE_READ):
            self._populated = self.size_bytes  # an older kernel: the copies fault for themselves
        self._populated += size
        return True

    def close(self) -> None:
        _libc.munmap(self.address, self.size_bytes)
