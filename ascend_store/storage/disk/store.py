"""The disk as a backend: its size limit, eviction, and the scan that rebuilds the index."""

import errno
import logging
import os
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Container, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from ascend_store.core.backend import Item, Result
from ascend_store.core.errors import StoreError
from ascend_store.protocol.eviction_scores import EvictionScores
from ascend_store.storage.disk.files import FAN_OUT, NO_SPACE, DiskFiles, fan_out, is_key
from ascend_store.storage.disk.index import DiskIndex, page_of
from ascend_store.storage.disk.reader import DiskReader
from ascend_store.storage.local_backend import LocalBackend

logger = logging.getLogger(__name__)

_UPKEEP_S = 5.0
_OPEN_FILES = 32
"""How many files one get opens at once. Gets run in parallel, and `ulimit -n` may be 1,024."""
_MAX_STUCK = 4
"""Eviction gives up after failing to delete this many pages, since the disk must be at fault."""
_MAX_EVICTED = 1 << 16
_RESOURCE_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class DiskBackend(LocalBackend):
    """Stores each shard in a file, and evicts whole pages to stay within a size limit.

    A page's *stamp* is the time of its last use in nanoseconds. A background thread saves it as the
    mtime of the page's files, so the eviction order survives a restart.

    `_folder_lock` lets one thread at a time change the folder. So no eviction races a write, and no
    other write takes the space that a write has freed. `_index_lock` guards the index. It is never
    held during I/O, so `exists` answers even on a stalled disk.
    """

    max_keys = sys.maxsize  # If a call were split, its later pages would outrank its first.
    writes_late = False

    def __init__(self, folder: Path, size_bytes: int) -> None:
        self._folder = folder.absolute()
        self._capacity_bytes = size_bytes
        self._files = DiskFiles(self._folder)
        self._index = DiskIndex()
        self._reader = DiskReader()
        self._folder_lock = threading.Lock()
        self._index_lock = threading.Lock()
        self._clock = self._saved_until = time.time_ns()
        self._scanning = True
        self._outage = ""
        self._last_warning = ""
        self._num_evicted = 0
        self._evicted: deque[str] = deque(maxlen=_MAX_EVICTED)
        self._closing = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run_upkeep, name="disk-upkeep", daemon=True)
        self._thread.start()

    def status(self) -> dict[str, int]:
        return {
            "used_bytes": self._used_bytes,
            "capacity_bytes": self._capacity_bytes,
            "shards": self._index.num_shards,
            "scanning": int(self._scanning),
            "pages_evicted": self._num_evicted,
        }

    def set_scores(self, names: dict[int, str], scores: EvictionScores) -> None:
        with self._index_lock:
            self._index.grade(names, scores)

    def take_evicted(self) -> list[str]:
        return [self._evicted.popleft() for _ in range(len(self._evicted))]

    def scan(self, after: str = "") -> Iterator[tuple[str, int]]:
        first = fan_out(after) if after else FAN_OUT[0]
        for folder in FAN_OUT[FAN_OUT.index(first) :]:
            pages = defaultdict(list)
            for key in self._files.keys(folder):
                pages[page_of(key)].append(key)
            for page in sorted(page for page in pages if folder != first or page > after):
                if size_bytes := sum(map(self._files.size, pages[page])):
                    yield page, size_bytes

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join()
        self._save_stamps()
        with self._folder_lock:
            self._outage = "the disk tier is closed"
            self._files.close()

    @property
    def _used_bytes(self) -> int:
        return self._index.used_bytes + self._files.overhead_bytes

    def _exists(self, keys: list[str]) -> list[Result]:
        return self._use(keys)[0]

    def _peek(self, keys: list[str]) -> list[Result]:
        if self._outage:
            raise StoreError(self._outage)
        if self._scanning:
            return [self._check_file(key) for key in keys]
        with self._index_lock:
            return [Result.OK if key in self._index else Result.MISSING for key in keys]

    def _get_into(self, items: list[Item]) -> list[Result]:
        results, _ = self._use([item.key for item in items])
        present = [i for i, result in enumerate(results) if result is Result.OK]
        errors: dict[int, OSError] = {}
        for start in range(0, len(present), _OPEN_FILES):
            with ExitStack() as stack:
                descriptors = {}
                for i in present[start : start + _OPEN_FILES]:
                    try:
                        descriptor = self._files.open(items[i].key)
                        stack.callback(os.close, descriptor)
                        self._reader.announce(descriptor, items[i])
                        descriptors[i] = descriptor
                    except OSError as error:
                        errors[i] = error
                for i, descriptor in descriptors.items():
                    try:
                        results[i] = self._reader.read(descriptor, items[i])
                    except OSError as error:
                        errors[i] = error
        for i, fault in errors.items():
            results[i] = self._on_read_error(items[i].key, fault)
        return results

    def _put(self, items: list[Item]) -> list[Result]:
        found, first_stamp = self._use([item.key for item in items])
        if self._scanning:
            return [Result.OK if result is Result.OK else Result.FULL for result in found]
        pages: dict[str, tuple[int, list[Item]]] = {}
        for i, item in enumerate(items):
            pages.setdefault(page_of(item.key), (first_stamp - i, []))[1].append(item)
        results: dict[str, Result] = {}
        spared: set[str] = set()
        spared_bytes = 0
        with self._folder_lock:
            if not self._holds_folder() or self._scanning:
                return [Result.FULL] * len(items)
            for page, (stamp, shards) in pages.items():
                spared.add(page)
                new = [item for item in shards if not self._is_stored(item.key)]
                stored_bytes = self._index.page_bytes(page)
                if new:
                    result = self._put_page(new, stamp, spared, spared_bytes + stored_bytes)
                    results |= {item.key: result for item in new}
                spared_bytes += self._index.page_bytes(page)
        return [results.get(item.key, Result.OK) for item in items]

    def _remove(self, keys: list[str]) -> list[Result]:
        with self._folder_lock:
            if not self._holds_folder():
                return [Result.FAILED] * len(keys)
            return [Result.OK if self._delete([key]) else Result.FAILED for key in keys]

    def _use(self, keys: list[str]) -> tuple[list[Result], int]:
        """Mark these shards as used. Return whether each exists, and the last-use time in
        nanoseconds that the first key was given.
        """
        if self._outage:
            raise StoreError(self._outage)
        scanning = self._scanning
        found, stamp = self._stamp(keys)
        ok, missing = Result.OK, Result.MISSING
        results = [ok if here else missing for here in found]
        if scanning:
            for i, key in enumerate(keys):
                if not found[i]:
                    results[i] = self._check_file(key, stamp - i)
        return results, stamp

    def _stamp(self, keys: list[str]) -> tuple[list[bool], int]:
        with self._index_lock:
            self._clock = max(time.time_ns(), self._clock + len(keys))
            return self._index.use(keys, self._clock), self._clock

    def _check_file(self, key: str, stamp: int | None = None) -> Result:
        """Return whether a shard's file exists, by asking the file system. This is needed while the
        scan is still rebuilding the index. If `stamp` is given, set the file's mtime to it.
        """
        try:
            if not self._files.find(key):
                return Result.MISSING
        except OSError:
            return Result.FAILED
        if stamp is not None:
            self._files.touch(key, stamp)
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
            with self._folder_lock:
                # A file that was gone may have been evicted and then written again.
                if self._holds_folder() and not (gone and self._is_stored(key)):
                    self._delete([key])
        return Result.MISSING if gone else Result.FAILED

    # From here to `_run_upkeep`, the caller holds `_folder_lock`.

    def _holds_folder(self) -> bool:
        """Return whether this process still has the lock on the tier's folder. If the folder was
        deleted or replaced, clear the index and have the upkeep thread reopen the folder.
        """
        if self._files.is_lost():
            self._forget_all()
            self._wake.set()
            return False
        return True

    def _forget_all(self) -> None:
        self._scanning = True
        with self._index_lock:
            self._index = DiskIndex()

    def _is_stored(self, key: str) -> bool:
        """Return whether a shard has a file, and drop it from the index if its file was deleted."""
        if key not in self._index:
            return False
        with suppress(OSError):
            if not self._files.find(key):
                with self._index_lock:
                    self._index.discard(key)
                return False
        return True

    def _put_page(
        self, items: list[Item], stamp: int, spared: Container[str], spared_bytes: int
    ) -> Result:
        """Make room for one page's shards, without evicting the `spared` pages, and write them."""
        files = self._files
        if not all(is_key(item.key) for item in items):
            return Result.FAILED
        need = sum(files.cost(item.size_bytes) for item in items) + files.cost_of_names(len(items))
        try:
            limit = self._capacity_bytes
            if (free := files.free_bytes()) is not None:
                limit = min(limit, self._used_bytes + free)
            # A quota, a lack of inodes or another writer shows only when the write fails.
            for _ in range(2):
                if spared_bytes + need > limit or not self._evict_to(limit - need, spared):
                    break
                try:
                    self._write(items, stamp)
                    return Result.OK
                except OSError as error:
                    if error.errno not in NO_SPACE:
                        raise
                    self._warn("write", error)
                limit = self._used_bytes
        except OSError as error:
            self._warn("write", error)
            return Result.FAILED
        return Result.FULL

    def _write(self, items: list[Item], stamp: int) -> None:
        """Write all of these shards or none, since a part of a page is of no use."""
        costs: dict[str, int] = {}
        try:
            for item in items:
                costs[item.key] = self._files.write(item, stamp)
        except OSError:
            costs = {key: cost for key, cost in costs.items() if not self._delete([key])}
            with suppress(OSError):
                self._files.clean()
            raise
        finally:
            self._files.tidy(fan_out(items[0].key))
            with self._index_lock:
                for key, cost in costs.items():
                    self._index.add(key, cost, stamp)

    def _evict_to(self, limit: int, spared: Container[str] = ()) -> bool:
        """Evict pages until at most `limit` bytes are used. Return whether that succeeded."""
        num_stuck = 0
        while self._used_bytes > limit and not self._closing:
            with self._index_lock:
                keys = self._index.coldest(spared)
            if not keys:
                break
            if self._delete(keys):
                self._num_evicted += 1
                self._evicted.append(keys[0])
                continue
            self._stamp(keys)  # Otherwise every later write would try this page first.
            num_stuck += 1
            if num_stuck == _MAX_STUCK:
                break
        return self._used_bytes <= limit

    def _delete(self, keys: list[str]) -> bool:
        """Delete these shards of one page, and return whether all were deleted. A shard whose file
        could not be deleted stays in the index.
        """
        deleted = []
        for key in keys:
            try:
                self._files.delete(key)
                deleted.append(key)
            except OSError as error:
                self._warn("delete", error)
        with self._index_lock:
            for key in deleted:
                self._index.discard(key)
        self._files.tidy(fan_out(keys[0]))
        return len(deleted) == len(keys)

    def _run_upkeep(self) -> None:
        while not self._closing:
            try:
                if self._files.is_lost():
                    self._reopen()
                if self._scanning:
                    self._scan()
                self._save_stamps()
            except StoreError as error:
                self._outage = str(error)
            except OSError as error:
                self._warn("list", error)
            self._wake.wait(_UPKEEP_S)
            self._wake.clear()

    def _reopen(self) -> None:
        with self._folder_lock:
            self._forget_all()
            self._files.close()
            self._files = DiskFiles(self._folder)
            self._outage = ""
        logger.warning("disk tier: %s was deleted or replaced; reopening it", self._folder)

    def _scan(self) -> None:
        """Rebuild the index from the files in the tier's folder. New pages are refused until one
        such scan has finished without an error.
        """
        index = self._index
        with self._folder_lock, suppress(OSError):
            if self._holds_folder():
                self._files.clean()
        for folder in FAN_OUT:
            for key in self._files.keys(folder):
                if self._closing or self._index is not index:
                    return
                with self._folder_lock:
                    self._index_file(key)
            with self._folder_lock:
                self._files.tidy(folder)
            self._trim()
        with self._folder_lock:
            self._scanning = not self._holds_folder() or self._index is not index

    def _index_file(self, key: str) -> None:
        try:
            found = self._files.find(key)
        except OSError:
            self._delete([key])  # A file of unknown size could break the limit.
            return
        if found and key not in self._index:
            cost, stamp = found
            with self._index_lock:
                self._clock = max(self._clock, stamp)  # The clock may have been set back.
                self._index.add(key, cost, stamp, is_new=False)

    def _trim(self) -> None:
        """Evict pages until the disk tier is within its size limit, which may be lower than before
        a restart. The lock is released after each page, so that no other call waits long.
        """
        while self._used_bytes > self._capacity_bytes:
            with self._folder_lock:
                if self._files.is_lost() or not self._evict_to(self._used_bytes - 1):
                    return

    def _save_stamps(self) -> None:
        """Write the last-use time of each recently used page to its files' mtimes, so that the
        eviction order survives a restart.

        The most recent go first, so that a crash leaves no chain's head older than its tail.
        """
        with self._index_lock:
            index, rows = self._index, self._index.used_since(self._saved_until)
            self._saved_until = self._clock
        for row in rows:
            with self._index_lock:
                keys, stamp = index.page(row)
            for key in keys:
                self._files.touch(key, stamp)

    def _warn(self, action: str, error: OSError) -> None:
        warning = f"disk tier: cannot {action} files in {self._folder}: {error.strerror}"
        if warning != self._last_warning:
            self._last_warning = warning
            logger.warning(warning)
