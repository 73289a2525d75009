"""One folder as a backend: its calls, its writer threads and its background upkeep."""

import errno
import logging
import os
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ascend_store.core.backend import Item, Result
from ascend_store.core.errors import StoreError
from ascend_store.protocol.eviction_scores import EvictionScores
from ascend_store.storage.disk.cancellation import Cancellation
from ascend_store.storage.disk.direct_io import DIRECT_BYTES
from ascend_store.storage.disk.files import FAN_OUT, NO_SPACE, fan_out, is_key
from ascend_store.storage.disk.index import page_of
from ascend_store.storage.disk.page_folder import PageFolder, Reservation
from ascend_store.storage.disk.reader import DiskReader
from ascend_store.storage.local_backend import LocalBackend
from ascend_store.utils.threads import Threads

logger = logging.getLogger(__name__)

_UPKEEP_S = 5.0
OPEN_FILES = 32
"""How many files one get opens at once. Gets run in parallel, and `ulimit -n` may be 1,024."""
_NUM_WRITERS = 8
"""How many large pages are written to one folder at once. A direct write waits for the drive, which
needs several requests in flight to reach its speed.
"""
_MAX_EVICTED = 1 << 16
_RESOURCE_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)

Reserve = Callable[[bool], Reservation | None]
"""`PageFolder.reserve` for one page, which takes only `may_grow`."""


class DiskBackend(LocalBackend):
    """Stores each shard in a file of one folder, and evicts whole pages to stay within a size
    limit.

    A background thread scans the folder, saves the eviction order, and reopens the folder if it was
    deleted or replaced. Once the scan has ended, `exists` answers even on a stalled disk.
    """

    max_keys = sys.maxsize  # If a call were split, its later pages would outrank its first.
    writes_late = False

    def __init__(self, folder: Path, size_bytes: int, num_open_files: int = OPEN_FILES) -> None:
        self.last_warning = ""
        """The latest error in reading, writing, deleting or listing the files."""
        self._path = folder.absolute()
        self._capacity_bytes = size_bytes
        self._num_open_files = num_open_files
        self._num_evicted = self._num_reopens = 0
        self._evicted: deque[str] = deque(maxlen=_MAX_EVICTED)
        self._folder = self._open()
        self._reader = DiskReader()
        self._writers = Threads(_NUM_WRITERS, "disk-writer")
        self._outage = ""
        self._closing = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run_upkeep, name="disk-upkeep", daemon=True)
        self._thread.start()

    @property
    def is_scanning(self) -> bool:
        """Whether the index may differ from the files, so that a lookup must ask the drive."""
        return self._folder.is_lost or self._folder.is_scanning

    @property
    def num_losses(self) -> int:
        """How often the folder was found to have been deleted or replaced."""
        return self._folder.is_lost + self._num_reopens

    @property
    def room_bytes(self) -> int:
        """About how much can be written without evicting a page."""
        return self._folder.room_bytes

    def status(self) -> dict[str, int]:
        return {
            "used_bytes": self._folder.used_bytes,
            "capacity_bytes": self._capacity_bytes,
            "shards": self._folder.index.num_shards,
            "scanning": int(self.is_scanning),
            "pages_evicted": self._num_evicted,
        }

    def set_scores(self, names: dict[int, str], scores: EvictionScores) -> None:
        folder = self._folder
        with folder.index_lock:
            folder.index.grade(names, scores)

    def take_evicted(self) -> list[str]:
        return [self._evicted.popleft() for _ in range(len(self._evicted))]

    def scan(self, after: str = "") -> Iterator[tuple[str, int]]:
        files, first = self._folder.files, fan_out(after) if after else FAN_OUT[0]
        for folder in FAN_OUT[FAN_OUT.index(first) :]:
            pages = defaultdict(list)
            for key in files.keys(folder):
                pages[page_of(key)].append(key)
            for page in sorted(page for page in pages if folder != first or page > after):
                if size_bytes := sum(map(files.size, pages[page])):
                    yield page, size_bytes

    def close(self) -> None:
        self._closing = True
        self._folder.is_closing = True
        self._wake.set()
        self._thread.join()
        self._outage = "the disk tier is closed"
        self._folder.close()
        self._writers.close()

    def _exists(self, keys: list[str]) -> list[Result]:
        return self._use(keys)[0]

    def _peek(self, keys: list[str]) -> list[Result]:
        if self._outage:
            raise StoreError(self._outage)
        if self.is_scanning:
            return [self._check_file(key) for key in keys]
        folder = self._folder
        with folder.index_lock:
            return [Result.OK if key in folder.index else Result.MISSING for key in keys]

    def _get_into(self, items: list[Item]) -> list[Result]:
        return self.read(items)

    def _put(self, items: list[Item]) -> list[Result]:
        return self.write(items)

    def _remove(self, keys: list[str]) -> list[Result]:
        folder = self._folder
        with folder.held() as is_held:
            if not is_held:
                self._wake.set()
                return [Result.FAILED] * len(keys)
            return [Result.OK if folder.delete([key]) else Result.FAILED for key in keys]

    def read(self, items: list[Item], cancellation: Cancellation | None = None) -> list[Result]:
        """Do what `get_into` does, for distinct keys, in a call that can be cancelled."""
        results, _ = self._use([item.key for item in items])
        present = [i for i, result in enumerate(results) if result is Result.OK]
        errors: dict[int, OSError] = {}
        for start in range(0, len(present), self._num_open_files):
            batch, folder = present[start : start + self._num_open_files], self._folder
            with folder.reading([items[i] for i in batch]), ExitStack() as stack:
                descriptors = {}
                for i in batch:
                    try:
                        descriptor = folder.files.open(items[i].key)
                        stack.callback(os.close, descriptor)
                        self._reader.announce(descriptor, items[i])
                        descriptors[i] = descriptor
                    except OSError as error:
                        errors[i] = error
                for i, descriptor in descriptors.items():
                    try:
                        results[i] = self._reader.read(descriptor, items[i], cancellation)
                    except OSError as error:
                        errors[i] = error
        for i, fault in errors.items():
            results[i] = self._on_read_error(items[i].key, fault)
        return results

    def write(self, items: list[Item], cancellation: Cancellation | None = None) -> list[Result]:
        """Do what `put` does, for distinct keys, in a call that can be cancelled."""
        _, first_stamp = self._use([item.key for item in items])
        pages: dict[str, tuple[int, list[Item]]] = {}
        for i, item in enumerate(items):
            pages.setdefault(page_of(item.key), (first_stamp - i, []))[1].append(item)
        folder = self._folder
        with folder.held() as is_held:
            if not is_held:
                self._wake.set()
                return [Result.FULL] * len(items)
            results = self._write_pages(folder, pages, cancellation)
        return [results.get(item.key, Result.OK) for item in items]

    def _write_pages(
        self,
        folder: PageFolder,
        pages: dict[str, tuple[int, list[Item]]],
        cancellation: Cancellation | None,
    ) -> dict[str, Result]:
        """Write the shards that the folder lacks, and return their results. `pages` has each page's
        stamp and shards.

        Space is reserved in the pages' order and no page evicts an earlier one, so a chain that
        does not fit keeps its head.
        """
        results: dict[str, Result] = {}
        writes: list[Future[None]] = []
        spared: set[str] = set()
        spared_bytes = 0

        def write(new: list[Item], stamp: int, reservation: Reservation, reserve: Reserve) -> None:
            attempt = partial(folder.write, new, stamp, cancellation=cancellation)
            result = self._write_page(attempt, reservation, reserve)
            results.update({item.key: result for item in new})

        for page, (stamp, shards) in pages.items():
            spared.add(page)
            new = [item for item in shards if not folder.is_stored(item.key)]
            with folder.index_lock:
                spared_bytes += folder.index.page_bytes(page)
            if not new:
                continue
            if len(writes) >= _NUM_WRITERS:  # A reservation that waits would evict pages early.
                wait([writes[-_NUM_WRITERS]])
            reserve = partial(folder.reserve, new, spared, spared_bytes)
            is_valid = all(is_key(item.key) for item in new)
            reserved = self._reserve(reserve) if is_valid else Result.FAILED
            if isinstance(reserved, Result):
                results.update({item.key: reserved for item in new})
                continue
            spared_bytes += sum(folder.files.cost(item.size_bytes) for item in new)
            if max(item.size_bytes for item in new) >= DIRECT_BYTES:
                writes.append(self._writers.submit(partial(write, new, stamp, reserved, reserve)))
            else:  # A write to the page cache does not wait, so another thread would only cost.
                write(new, stamp, reserved, reserve)
        for each in writes:
            each.result()
        return results

    def _reserve(self, reserve: Reserve, may_grow: bool = True) -> Reservation | Result:
        """Return the reservation for one page, or the page's result if there is none."""
        try:
            return reserve(may_grow) or Result.FULL
        except OSError as error:
            self._warn("write", error)
            return Result.FAILED

    def _write_page(
        self,
        attempt: Callable[[Reservation], None],
        reservation: Reservation,
        reserve: Reserve | None,
    ) -> Result:
        """Write one page. If its reserved space runs out, use `reserve` to evict as much again, and
        retry once. A quota, a lack of inodes or another writer shows only in that way.
        """
        try:
            attempt(reservation)
            return Result.OK
        except OSError as error:
            self._warn("write", error)
            if error.errno not in NO_SPACE:
                return Result.FAILED
        again = self._reserve(reserve, may_grow=False) if reserve else Result.FULL
        return again if isinstance(again, Result) else self._write_page(attempt, again, None)

    def _use(self, keys: list[str]) -> tuple[list[Result], int]:
        """Mark these shards as used. Return whether each exists, and the last-use time in
        nanoseconds that the first key was given.
        """
        if self._outage:
            raise StoreError(self._outage)
        is_scanning, is_lost = self.is_scanning, self._folder.is_lost
        found, stamp = self._folder.use(keys)
        ok, missing = Result.OK, Result.MISSING
        results = [ok if here else missing for here in found]
        if is_scanning:
            for i, key in enumerate(keys):
                if is_lost or not found[i]:
                    results[i] = self._check_file(key, stamp - i)
        return results, stamp

    def _check_file(self, key: str, stamp: int | None = None) -> Result:
        """Return whether a shard's file exists, by asking the file system. This is needed while the
        scan is still rebuilding the index. If `stamp` is given, set the file's mtime to it.
        """
        files = self._folder.files
        try:
            if not files.find(key):
                return Result.MISSING
        except OSError as error:
            self._warn("find", error)
            return Result.FAILED
        if stamp is not None:
            files.touch(key, stamp)
        return Result.OK

    def _on_read_error(self, key: str, error: OSError) -> Result:
        """Handle a failed read of a shard's file. Return `MISSING` if the file was gone, and
        otherwise `FAILED`.

        The shard is deleted, so that it can be stored again, unless the error only means that the
        process is short of resources.
        """
        gone = isinstance(error, FileNotFoundError | NotADirectoryError)
        if not gone:
            self._warn("read", error)
        if error.errno not in _RESOURCE_ERRNOS:
            folder = self._folder
            with folder.held() as is_held:
                if not is_held:
                    self._wake.set()
                elif gone:
                    folder.is_stored(key)  # It may have been evicted and then written again.
                else:
                    folder.delete([key])
        return Result.MISSING if gone else Result.FAILED

    def _open(self) -> PageFolder:
        return PageFolder(self._path, self._capacity_bytes, self._on_evicted, self._warn)

    def _on_evicted(self, key: str) -> None:
        self._num_evicted += 1
        self._evicted.append(key)

    def _run_upkeep(self) -> None:
        while not self._closing:
            try:
                with self._folder.held() as is_held:
                    if is_held:
                        self._folder.scan()
                if self._folder.is_lost:
                    self._reopen()
                    continue
            except StoreError as error:
                self._outage = str(error)
            except OSError as error:
                self._warn("list", error)
            if not self._folder.is_lost:
                self._folder.save_stamps()
            self._wake.wait(_UPKEEP_S)
            self._wake.clear()

    def _reopen(self) -> None:
        self._folder.close()
        folder = self._open()
        self._num_reopens += 1
        self._folder = folder
        self._outage = ""
        logger.warning("disk tier: %s was deleted or replaced; reopening it", self._path)

    def _warn(self, action: str, error: OSError) -> None:
        warning = f"cannot {action} files in {self._path}: {error.strerror}"
        if warning != self.last_warning:
            self.last_warning = warning
            logger.warning("disk tier: %s", warning)
