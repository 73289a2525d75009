"""Lets the caller of a read or a write stop waiting for a drive that has stalled."""

import ctypes
import threading


class Cancellation:
    """Cuts a call off from its caller's memory, which may then be reused.

    A thread that is blocked in a system call cannot be stopped. But once `cancel` has returned, a
    read copies nothing more into that memory, and a write stores nothing that it has read there.
    """

    def __init__(self) -> None:
        self.is_cancelled = False
        self._lock = threading.Lock()

    def cancel(self) -> None:
        with self._lock:
            self.is_cancelled = True

    def copy(self, target: int, source: int, size_bytes: int) -> None:
        """Copy between two addresses, unless the call was cancelled."""
        with self._lock:
            if not self.is_cancelled:
                ctypes.memmove(target, source, size_bytes)
