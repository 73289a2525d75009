"""The shared memory that holds the pages, and the threads that fault it in."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress

from ascend_store.core.errors import SettingsError
from ascend_store.ipc.shared_memory import HUGE_PAGE_BYTES, SharedMapping, memory_file, touch
from ascend_store.settings import format_size
from ascend_store.utils import host_memory
from ascend_store.utils.numa import cpus_by_numa_node

logger = logging.getLogger(__name__)

STRIPE_BYTES = 32 << 20
"""The memory is faulted in by stripes of this size, which go to the NUMA nodes in turn."""
_MAX_THREADS_PER_NUMA_NODE = 8
_CHECK_EVERY_BYTES = 512 << 20
_SPARE_BYTES = 2 << 30
"""A node whose memory does not fit on the host yet leaves at least this much of the host free."""
_RETRY_S = 0.5


class MemoryRegion:
    """The shared memory that holds the node's pages. It is a sealed memfd, so it needs no /dev/shm,
    and a crash leaves no file.

    The kernel charges a memory page to the process that first touches it, and that page fault takes
    many times longer than a copy. So the node touches the memory itself, from offset 0 upward, and
    grants no lease beyond the part that it has touched, `ready_bytes`.

    The kernel also places a memory page on the NUMA node of the CPU that first touches it. So each
    NUMA node has its own threads, which run on its CPUs and touch every n-th stripe. Calling
    `mbind` would not do, because the default seccomp profile of containers forbids it.

    The node never uses the memory, but keeps all of it mapped so that the OOM killer chooses the
    node rather than an engine. The mapping makes the pool count toward the node's size, as it does
    toward each worker's. Raising the node's `oom_score_adj` would not be enough, because Kubernetes
    gives an engine in a Burstable pod a value of up to 999.
    """

    def __init__(self, size_bytes: int, on_progress: Callable[[], None]) -> None:
        """Create the shared memory, and start the threads that fault it in.

        They call `on_progress` whenever `ready_bytes`, `usable_bytes` or `error` may have changed.
        """
        try:
            self.descriptor = memory_file("ascend-store", size_bytes)
            self._mapping = SharedMapping(self.descriptor)
        except OSError as error:
            raise SettingsError(f"setting memory: the host refuses it: {error.strerror}") from None
        weakref.finalize(self, self._mapping.close).atexit = False
        self.size_bytes = size_bytes
        self.ready_bytes = 0
        self.usable_bytes = size_bytes
        """How many leading bytes may be allocated to pages. It is less than `size_bytes` only while
        the host has too little free memory, as when engines still map the previous node's.
        """
        self.error: OSError | None = None
        self._wanted_bytes = 0
        self._affordable_bytes = 0
        """How many leading bytes the host has been found to have free memory for."""
        self._touched_stripes: set[int] = set()
        """The offsets of the stripes beyond `ready_bytes` that have been touched."""
        self._changed = threading.Condition()
        self._on_progress = on_progress

        numa_nodes = cpus_by_numa_node()
        for number, cpus in enumerate(numa_nodes):
            stripes = iter(range(number * STRIPE_BYTES, size_bytes, len(numa_nodes) * STRIPE_BYTES))
            for _ in range(min(len(cpus), _MAX_THREADS_PER_NUMA_NODE)):
                threading.Thread(
                    target=self._touch, args=(cpus, stripes), name="first-touch", daemon=True
                ).start()

    @property
    def untouched_bytes(self) -> int:
        """How much of the memory the kernel has not backed with physical pages yet."""
        return self.size_bytes - os.fstat(self.descriptor).st_blocks * 512

    def want(self, size_bytes: int) -> None:
        """Have the background threads fault in the first `size_bytes`. This does not wait."""
        if min(size_bytes, self.size_bytes) > self._wanted_bytes:
            with self._changed:
                self._wanted_bytes = min(size_bytes, self.size_bytes)
                self._changed.notify_all()

    def _touch(self, cpus: set[int], stripes: Iterator[int]) -> None:
        """Fault in stripes from these CPUs. The threads of one NUMA node share `stripes`."""
        with suppress(OSError):  # A sandbox may forbid it, which costs only the placement.
            os.sched_setaffinity(0, cpus)
        try:
            while (start := self._next_stripe(stripes)) is not None:
                self._fill(start, min(STRIPE_BYTES, self.size_bytes - start))
                with self._changed:
                    self._touched_stripes.add(start)
                    while self.ready_bytes in self._touched_stripes:
                        self._touched_stripes.remove(self.ready_bytes)
                        self.ready_bytes = min(self.ready_bytes + STRIPE_BYTES, self.size_bytes)
                self._on_progress()
        except OSError as error:
            self.error = error
            self._on_progress()

    def _next_stripe(self, stripes: Iterator[int]) -> int | None:
        """Take the next of `stripes`, and return its offset once the stripe is wanted and the host
        has memory for it. Return None if no stripe is left.
        """
        with self._changed:
            if (start := next(stripes, None)) is None:
                return None
            self._changed.wait_for(lambda: start < self._wanted_bytes)
            while start >= self._affordable_bytes:
                if not self._afford_more():
                    self._changed.wait(_RETRY_S)
            return start

    def _afford_more(self) -> bool:
        """Raise `_affordable_bytes` if the host has the free memory, and return whether it has."""
        # Both figures fall as other threads touch memory. In this order, that cannot make the rest
        # seem too large.
        free_bytes = host_memory.free_memory()
        rest_bytes = self.untouched_bytes
        has_room = free_bytes >= min(rest_bytes, _SPARE_BYTES + _CHECK_EVERY_BYTES)
        if has_room:
            self._affordable_bytes += _CHECK_EVERY_BYTES

        usable_bytes = self.size_bytes if has_room else self._affordable_bytes
        if usable_bytes < self.usable_bytes:
            logger.warning(
                "only %s is free here, so the node uses %s of its %s until more is. Engines free "
                "the memory of an earlier node once they have unmapped it.",
                *map(format_size, (free_bytes, usable_bytes, self.size_bytes)),
            )
        if usable_bytes != self.usable_bytes:
            self.usable_bytes = usable_bytes
            self._on_progress()
        return has_room

    def _fill(self, start: int, size_bytes: int) -> None:
        """Back a range with memory, preferring huge pages, which are quicker to copy and to map."""
        for at in range(start, start + size_bytes, HUGE_PAGE_BYTES):
            os.pwrite(self.descriptor, b"\0", at)
        self._mapping.make_huge(start, size_bytes)
        # Where there are no huge pages, this reserves small ones, and reports a refusal that a page
        # fault would turn into SIGBUS. It holds the file's lock, but leaves the slow part, clearing
        # the pages, to the faults, which run in parallel.
        os.posix_fallocate(self.descriptor, start, size_bytes)
        touch(self._mapping.address + start, size_bytes)
