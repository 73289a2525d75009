"""The shared memory that holds the pages, and the thread that faults it in."""

import os
import threading
import weakref
from collections.abc import Callable

from ascend_store.core.errors import SettingsError
from ascend_store.ipc.shared_memory import HUGE_PAGE_BYTES, SharedMapping, memory_file

_ZEROS_BYTES = 1 << 20
_STEP_BYTES = 32 << 20


class MemoryRegion:
    """The shared memory that holds the node's pages. It is a sealed memfd, so it needs no /dev/shm,
    and a crash leaves no file.

    The kernel charges a memory page to the process that first touches it, and that page fault takes
    many times longer than a copy. So the node touches the memory itself, from offset 0 upward, and
    grants no lease beyond the part that it has touched, `ready_bytes`.

    The node never reads the memory, but keeps all of it mapped so that the OOM killer chooses the
    node rather than an engine. The mapping makes the pool count toward the node's size, as it does
    toward each worker's. Raising the node's `oom_score_adj` would not be enough, because Kubernetes
    gives an engine in a Burstable pod a value of up to 999.
    """

    def __init__(self, size_bytes: int, on_progress: Callable[[], None]) -> None:
        """Create the shared memory, and start the thread that faults it in.

        That thread calls `on_progress` whenever `ready_bytes` or `error` changes.
        """
        try:
            self.descriptor = memory_file("ascend-store", size_bytes)
        except OSError as error:
            raise SettingsError(f"setting memory: the host refuses it: {error.strerror}") from None
        self.size_bytes = size_bytes
        self.ready_bytes = 0
        self.error: OSError | None = None
        self._wanted_bytes = 0
        self._wanted = threading.Condition()
        self._on_progress = on_progress
        threading.Thread(target=self._touch, name="first-touch", daemon=True).start()

    def want(self, size_bytes: int) -> None:
        """Have the background thread fault in the first `size_bytes`. This does not wait."""
        with self._wanted:
            if min(size_bytes, self.size_bytes) > self._wanted_bytes:
                self._wanted_bytes = min(size_bytes, self.size_bytes)
                self._wanted.notify()

    def _touch(self) -> None:
        try:
            mapping = SharedMapping(self.descriptor)
            weakref.finalize(self, mapping.close).atexit = False
            while self.ready_bytes < self.size_bytes:
                with self._wanted:
                    self._wanted.wait_for(lambda: self.ready_bytes < self._wanted_bytes)
                stop = min(self.ready_bytes + _STEP_BYTES, self.size_bytes)
                self._fill(mapping, self.ready_bytes, stop)
                self.ready_bytes = stop
                self._on_progress()
                while mapping.populate_piece(stop):
                    pass
        except OSError as error:
            self.error = error
            self._on_progress()

    def _fill(self, mapping: SharedMapping, at: int, stop: int) -> None:
        """Back a range with memory, preferring huge pages, which are quicker to copy and to map."""
        for start in range(at, stop, HUGE_PAGE_BYTES):
            os.pwrite(self.descriptor, b"\0", start)
        mapping.make_huge(at, stop - at)
        if os.fstat(self.descriptor).st_blocks * 512 < stop:
            zeros = memoryview(bytes(_ZEROS_BYTES))
            while at < stop:
                at += os.pwrite(self.descriptor, zeros[: stop - at], at)
