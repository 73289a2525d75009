"""Registered (page-locked) host memory: the size of its pieces, and its allocator."""

from typing import Protocol

from ascend_store.protocol.clients import HostRegistrar

REGISTER_BYTES = 16 << 20
"""The size of the pieces in which host memory is registered (page-locked) with a device. Each
boundary between pieces is at an address that is a multiple of this size.

A driver refuses a copy that spans two pieces, so every copy is split at these addresses. A copy
then need not know which pieces are registered, which can change while it runs. The pieces are small
because the engine's own calls to the driver block during each registration.
"""


class HostAllocator(HostRegistrar, Protocol):
    """A `HostRegistrar` that can also allocate the host staging buffers that direct transfer uses.
    It is thread-safe.
    """

    def allocate_host(self, num_bytes: int) -> memoryview:
        """Return page-aligned host memory that a transfer library may register.

        The memory is writable, and its first contents are undefined. It stays valid for as long as
        the caller keeps the view. On an NPU it comes from `aclrtMallocHost`, is page-locked from
        the start and is never freed. The caller may treat all devices alike: `register_host` and
        `unregister_host` leave such memory alone, and `register_host` returns True for it.

        Raises `MemoryError` if there is not that much.
        """
