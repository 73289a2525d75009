"""One of the disk tier's several folders: takes it out of service when it fails, and back in."""

import ctypes
import logging
import mmap
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Generic, TypeVar

from ascend_store.compat import result_within
from ascend_store.core.backend import Result, one_line
from ascend_store.core.errors import StoreError
from ascend_store.core.pages import LayoutEntry
from ascend_store.storage import layout_directory, page_io
from ascend_store.storage.disk.cancellation import Cancellation
from ascend_store.storage.disk.store import DiskBackend
from ascend_store.storage.layout_directory import DirectoryEntries
from ascend_store.storage.local_backend import FolderStatus
from ascend_store.utils.threads import Threads

logger = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_S = 5.0
"""How often a folder that is out of service is tested again."""
_MIN_TEST_INTERVAL_S = 0.2
_NUM_THREADS = 8
"""How many calls of each kind run on one folder at once. Each get may hold a buffer of 4 MiB."""
_STALLED = "it does not answer"


class Drive:
    """Runs the calls to one folder on threads of its own, so that a caller can give up on them.

    The folder is out of service while it cannot be opened, while a call that was given up has not
    returned, and from a failed test until a successful one. A background thread runs that test, a
    write and a read, after any call fails.

    A folder that has missed a read of the records, or was replaced, may have an epoch that the node
    does not know, beside the pages that this epoch invalidates. It therefore stays out of service
    until `check_records` has compared its records with what the node was told.
    """

    def __init__(
        self,
        path: Path,
        size_bytes: int,
        num_open_files: int,
        check_records: Callable[[DiskBackend], bool],
    ) -> None:
        """Start to open the folder in the background. `was_tried` is set after the first try."""
        self.path = path
        self.backend: DiskBackend | None = None
        self.was_tried = threading.Event()
        self._size_bytes, self._num_open_files = size_bytes, num_open_files
        self._check_records = check_records
        self._threads: dict[str, Threads] = {}
        self._fault = _STALLED
        self._overdue: set[Future[Any]] = set()
        self._num_missed_reads = 0
        self._checked_version = (0, 0)
        self._needs_test = False
        self._closing = threading.Event()
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run_monitor, name="disk-monitor", daemon=True)
        self._thread.start()

    @property
    def error(self) -> str:
        """Why the folder is out of service, or an empty string."""
        if self._overdue:
            return _STALLED
        if self._fault:
            return self._fault
        if self._checked_version != self._version():
            self._wake.set()
            return "its records of invalidations have not been read yet"
        return ""

    def status(self) -> FolderStatus:
        figures, error = self.backend.status() if self.backend else {}, self.error
        return FolderStatus(
            path=str(self.path),
            error=error,
            used_bytes=figures.get("used_bytes", 0),
            capacity_bytes=self._size_bytes,
            is_scanning=bool(figures.get("scanning")) and not error,
        )

    def start(self, kind: str, work: Callable[[DiskBackend, Cancellation], T]) -> "DriveCall[T]":
        """Start a call on the open folder. It never waits for a call of another `kind`."""
        backend, cancellation = self.backend, Cancellation()
        assert backend is not None
        threads = self._threads.get(kind) or self._threads.setdefault(
            kind, Threads(_NUM_THREADS, f"disk-{kind}")
        )
        return DriveCall(self, threads.submit(lambda: work(backend, cancellation)), cancellation)

    def on_failure(self) -> None:
        """Have the folder tested, because a call failed or was refused."""
        self._needs_test = True
        self._wake.set()

    def on_overdue(self, call: Future[Any]) -> None:
        """Keep the folder out of service until this call has returned."""
        if not self._overdue:
            logger.warning("disk tier: %s is out of service: %s", self.path, _STALLED)
        self._overdue.add(call)
        call.add_done_callback(self._overdue.discard)

    def on_missed_records(self) -> None:
        """Note that the node was given records without this folder's part of them."""
        self._num_missed_reads += 1

    def start_closing(self) -> None:
        self._closing.set()
        self._wake.set()
        for threads in list(self._threads.values()):
            threads.close()

    def wait_until_closed(self, deadline: float) -> None:
        self._thread.join(max(0.0, deadline - time.monotonic()))

    def _version(self) -> tuple[int, int]:
        """Return a value that changes whenever the folder's records must be checked again."""
        return self._num_missed_reads, self.backend.num_losses if self.backend else 0

    def _run_monitor(self) -> None:
        while not self._closing.is_set():
            self._wake.clear()
            try:
                fault = self._examine()
            except StoreError as error:
                fault = one_line(error)
            if fault and fault != self._fault:
                logger.warning("disk tier: %s is out of service: %s", self.path, fault)
            elif self._fault and not fault and self.was_tried.is_set():
                logger.info("disk tier: %s is in service", self.path)
            self._fault = fault
            self.was_tried.set()
            if not self._closing.wait(_RETRY_S if fault else _MIN_TEST_INTERVAL_S) and not fault:
                self._wake.wait(_RETRY_S)
        if self.backend is not None:
            self.backend.close()

    def _examine(self) -> str:
        """Open the folder, test it, and check its records, each only if that is due. Return why it
        cannot serve, or "".
        """
        if self.backend is None:
            self.backend = DiskBackend(self.path, self._size_bytes, self._num_open_files)
        if self._needs_test:
            was_scanning, error = self.backend.is_scanning, round_trip(self.backend)
            # A sound folder may refuse writes until its scan has found pages to evict.
            if error and (self.backend.last_warning or not was_scanning):
                return error
            self._needs_test = False
        if (version := self._version()) != self._checked_version:
            if not self._check_records(self.backend):
                return "its records of invalidations cannot be read"
            self._checked_version = version
        return ""


class DriveCall(Generic[T]):
    """A call in flight on one folder."""

    def __init__(self, drive: Drive, future: Future[T], cancellation: Cancellation) -> None:
        self.drive = drive
        self._future, self._cancellation = future, cancellation

    def result_by(self, deadline: float) -> T | None:
        """Wait for the call's result until this monotonic time. Return None if the folder fails or
        is late. The call then no longer touches its caller's memory.
        """
        try:
            return result_within(self._future, max(0.0, deadline - time.monotonic()))
        except StoreError:
            self.drive.on_failure()
        except TimeoutError:
            self._cancellation.cancel()
            self.drive.on_overdue(self._future)
        return None


def round_trip(backend: DiskBackend) -> str:
    """Write a test value to a folder and read it back. Return what failed, or ""."""
    scratch = ctypes.create_string_buffer(page_io.PROBE.size_bytes)
    result, error = page_io.round_trip(backend, ctypes.addressof(scratch))
    if result in (Result.FAILED, Result.FULL) and backend.last_warning:
        return backend.last_warning
    return error


def exchange(
    backend: DiskBackend,
    directory: bytes,
    ours: Mapping[LayoutEntry, int],
    superseded: Collection[LayoutEntry] = (),
) -> DirectoryEntries | None:
    """Exchange a directory with one folder, through memory that outlives a caller who gives up."""
    scratch = ctypes.c_char.from_buffer(mmap.mmap(-1, layout_directory.SCRATCH_BYTES))
    return backend.exchange(ctypes.addressof(scratch), directory, ours, superseded)
