"""Allocates host memory for a device that has no host allocator of its own."""

import mmap


def map_host_memory(num_bytes: int) -> memoryview:
    """Map anonymous memory, which is unmapped when the last view of it is released."""
    try:
        mapping = mmap.mmap(-1, num_bytes)
    except OSError as error:
        raise MemoryError(error.strerror) from None
    for advice in (mmap.MADV_DONTFORK, mmap.MADV_DONTDUMP):
        mapping.madvise(advice)
    return memoryview(mapping)
