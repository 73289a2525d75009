"""The memory that pages live in, and the thread that touches it first."""

import os
import threading
import weakref
from collections.abc import Callable

from ascend_store.core.errors import SettingsError
from ascend_store.ipc.shared_memory import HUGE_PAGE_BYTES, SharedMapping, memory_file

_ZEROS_BYTES = 1 << 20
_STEP_BYTES = 32 << 20


class MemoryRegion:
    """A sealed memfd: it needs no /dev/shm, and nothing is left of it after a crash.

    Whoever touches a page first is charged for it, and waits many times longer than for a copy.
    So the node does that, from the start on, and lends nothing beyond `ready_bytes`.

    The node never reads a page, but keeps them all mapped, so that the OOM killer counts the pool
    toward its size as it does toward each worker's. `oom_score_adj` alone would not put the node
    first under Kubernetes, which gives a Burstable engine up to 999.
    """

    def __init__(self, size_bytes: int, on_progress: Callable[[], None]) -> None:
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
        """With huge pages if they are to be had: copies are quicker, and mapping costs nothing."""
        for start in range(at, stop, HUGE_PAGE_BYTES):
            os.pwrite(self.descriptor, b"\0", start)
        mapping.make_huge(at, stop - at)
        if os.fstat(self.descriptor).st_blocks * 512 < stop:
            zeros = memoryview(bytes(_ZEROS_BYTES))
            while at < stop:
                at += os.pwrite(self.descriptor, zeros[: stop - at], at)
