"""One open folder of the disk tier: keeps its files, its index and its size limit in agreement."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ascend_store.core.backend import Item, is_record
from ascend_store.storage.disk.cancellation import Cancellation
from ascend_store.storage.disk.direct_io import DIRECT_BYTES
from ascend_store.storage.disk.files import FAN_OUT, DiskFiles, fan_out
from ascend_store.storage.disk.index import DiskIndex, page_of

_MAX_STUCK = 4
"""Eviction gives up after failing to delete this many pages, since the disk must be at fault."""
_SHORT_SCAN_S = 0.3
"""A write that lacks room waits for the end of a scan that began less than this long ago. A small
folder has been scanned by then, and may turn out to have room.
"""


@dataclass
class Reservation:
    """The space for writing one page. Part of it may be files of evicted pages, to be overwritten.

    Overwriting a large file is up to twice as fast as deleting it and creating another, because the
    file system neither frees, discards nor allocates blocks.
    """

    need_bytes: int
    held_bytes: int = 0
    reusable: Counter[int] = field(default_factory=Counter)
    """For each cost in bytes, how many more files of that cost the write could overwrite."""
    recycled: dict[str, int] = field(default_factory=dict)
    """The name and the cost of each temporary file that waits to be overwritten."""

    def take_file(self, cost: int) -> str | None:
        """Remove a file of this cost from `recycled`, and return its name if there is one."""
        name = next((name for name, each in self.recycled.items() if each == cost), None)
        if name is not None:
            del self.recycled[name]
        return name


class PageFolder:
    """Adds, deletes and evicts the shards in one folder, from any number of threads at once.

    A page's *stamp* is the time of its last use in nanoseconds. It is saved as the mtime of the
    page's files, so the eviction order survives a restart.

    A write first reserves its space, then fills temporary files with no lock held, and then renames
    them. Each subfolder has a lock, under which its files and their index entries change together.
    `index_lock` guards the index and the reservations, and is never held during I/O.

    Until the scan has ended, the index lacks files that take space. The folder may then grow only
    by its *headroom*: the size limit, less the most that it can have held when it was opened. Any
    further write evicts as many bytes as it adds, from the pages that the scan has found so far.
    """

    def __init__(
        self,
        path: Path,
        capacity_bytes: int,
        on_evicted: Callable[[str], None],
        warn: Callable[[str, OSError], None],
    ) -> None:
        """Open and lock the folder, or raise `StoreError`.

        `on_evicted` receives the name of one shard of each evicted page, and `warn` receives what
        could not be done to a file and why.
        """
        self.files = DiskFiles(path)
        self.index = DiskIndex()
        self.index_lock = threading.Condition(threading.Lock())
        self.is_scanning = True
        self.is_closing = False
        self.is_lost = False
        """Whether `held` has found that the folder was deleted or replaced."""
        self._capacity_bytes = capacity_bytes
        self._on_evicted, self._warn = on_evicted, warn
        self._subfolder_locks = {name: threading.Lock() for name in FAN_OUT}
        self._clock = self._saved_until = time.time_ns()
        self._num_users = 0
        self._reserved_bytes = 0
        self._evicting: set[str] = set()
        self._reads: list[set[str]] = []
        self._max_growth_bytes = capacity_bytes
        """The most `_growth_bytes` for which the file system had room at the latest write."""
        self._opened_at = time.monotonic()
        self._unscanned = list(FAN_OUT)
        self._found_bytes = 0
        """The space of all that the scan has found, even if it has been deleted since."""
        self._headroom_bytes: int | None = None
        """How much the folder may grow during the scan. It is None until the scan has begun."""
        self._scanned_records: set[str] = set()
        """The records that the scan has found. They are not evicted before it ends, because an
        epoch's record must outlast the older pages that the scan has yet to find.
        """

    @property
    def used_bytes(self) -> int:
        return self.index.used_bytes + self.files.overhead_bytes

    @property
    def room_bytes(self) -> int:
        """About how much can be written without evicting a page."""
        return self._limit_bytes(self._max_growth_bytes) - self.used_bytes - self._reserved_bytes

    @property
    def _growth_bytes(self) -> int:
        """The bytes written since the folder was opened, less the bytes deleted. Unlike
        `used_bytes`, this does not rise as the scan goes on.
        """
        return self.used_bytes - self._found_bytes

    @contextmanager
    def held(self) -> Iterator[bool]:
        """Keep the folder from being closed until the context ends. Yield whether it may be
        changed, which it may not if it is closing, or was deleted or replaced.
        """
        with self.index_lock:
            self._num_users += 1
        try:
            yield not self.is_closing and not self._check_lost()
        finally:
            with self.index_lock:
                self._num_users -= 1
                self.index_lock.notify_all()

    @contextmanager
    def reading(self, items: list[Item]) -> Iterator[None]:
        """Keep the files of these shards from being overwritten until the context ends."""
        keys = {item.key for item in items}
        with self.index_lock:
            self._reads.append(keys)
        try:
            yield
        finally:
            with self.index_lock:
                self._reads.remove(keys)

    def close(self) -> None:
        """Wait for the changes in progress, save what the next start can use, and unlock."""
        with self.index_lock:
            self.is_closing = True
            self.index_lock.notify_all()
            self.index_lock.wait_for(lambda: not self._num_users)
        if not self._check_lost():
            if not self.is_scanning:
                self.files.note_size(self.used_bytes)
            self.save_stamps()
        self.files.close()

    def use(self, keys: list[str]) -> tuple[list[bool], int]:
        """Mark these shards as used. Return whether the index has each, and the first's stamp."""
        with self.index_lock:
            self._clock = max(time.time_ns(), self._clock + len(keys))
            return self.index.use(keys, self._clock), self._clock

    def save_stamps(self) -> None:
        """Write the stamp of each recently used page to its files' mtimes.

        The most recent go first, so that a crash leaves no chain's head older than its tail.
        """
        with self.index_lock:
            rows = self.index.used_since(self._saved_until)
            self._saved_until = self._clock
        for row in rows:
            with self.index_lock:
                keys, stamp = self.index.page(row)
            for key in keys:
                self.files.touch(key, stamp)

    def _check_lost(self) -> bool:
        if self.files.is_lost():
            self.is_lost = True
        return self.is_lost

    # The methods from here on may be called only within `held`.

    def is_stored(self, key: str) -> bool:
        """Return whether a shard has a file, and correct the index if it says otherwise."""
        if not self.is_scanning and key not in self.index:
            return False
        with self._subfolder_locks[fan_out(key)], suppress(OSError):
            self._index_file(key)
        return key in self.index

    def reserve(
        self, items: list[Item], spared: Set[str], spared_bytes: int, may_grow: bool = True
    ) -> Reservation | None:
        """Reserve the space to `write` these shards of one page. Return None if there is none.

        This evicts pages as needed, but none of the `spared` pages, which take `spared_bytes`.
        Unless `may_grow`, it deletes at least as much as it reserves, and waits for no other write.
        That is for the retry of a write, whose thread the other writes may be queued for.
        """
        need_bytes = sum(self.files.cost(item.size_bytes) for item in items)
        need_bytes += self.files.cost_of_names(len(items))
        reservation = Reservation(need_bytes)
        if may_grow:
            large = (item for item in items if item.size_bytes >= DIRECT_BYTES)
            reservation.reusable.update(self.files.cost(item.size_bytes) for item in large)
        free_bytes = self.files.free_bytes()
        with self.index_lock:
            if free_bytes is not None:
                self._max_growth_bytes = self._growth_bytes + free_bytes
            max_growth_bytes = self._max_growth_bytes
            if not may_grow:
                max_growth_bytes = min(max_growth_bytes, self._growth_bytes + self._reserved_bytes)
        if self.is_scanning and self.room_bytes < need_bytes:
            with self.index_lock:
                wait_s = self._opened_at + _SHORT_SCAN_S - time.monotonic()
                self.index_lock.wait_for(lambda: not self.is_scanning, wait_s)
        limit_bytes = partial(self._limit_bytes, max_growth_bytes)
        if spared_bytes + need_bytes > limit_bytes():
            return None
        if self._make_room(limit_bytes, reservation, spared, may_wait=may_grow):
            return reservation
        self._release(reservation)
        return None

    def write(
        self,
        items: list[Item],
        stamp: int,
        reservation: Reservation,
        cancellation: Cancellation | None,
    ) -> None:
        """Write all of these shards of one page or none, since a part of a page is of no use. End
        the reservation either way. This may raise `OSError`.
        """
        staged: dict[str, tuple[str, int]] = {}
        try:
            for item in items:
                is_large = item.size_bytes >= DIRECT_BYTES
                cost = self.files.cost(item.size_bytes)
                recycled = reservation.take_file(cost) if is_large else None
                staged[item.key] = self.files.stage(item, stamp, recycled)
            if cancellation is None or not cancellation.is_cancelled:
                self._publish(staged, stamp)
        finally:
            for name, _ in staged.values():
                self.files.discard(name)
            self._release(reservation)

    def delete(self, keys: list[str]) -> bool:
        """Delete these shards of one page, and return whether all were deleted. A shard whose file
        could not be deleted stays in the index.
        """
        subfolder = fan_out(keys[0])
        with self._subfolder_locks[subfolder]:
            return self._delete(keys, subfolder)

    def scan(self) -> None:
        """Add the folder's files to the index. If a subfolder cannot be listed, scan the others and
        then raise its `OSError`. The next call tries that subfolder again.
        """
        if not self.is_scanning:
            return
        if self._headroom_bytes is None:
            self.files.clean()
            self._found_bytes = self.used_bytes
            self._headroom_bytes = max(0, self._capacity_bytes - self.files.most_used_bytes())
        errors = []
        for subfolder in list(self._unscanned):
            try:
                self._scan_subfolder(subfolder)
            except OSError as error:
                errors.append(error)
                continue
            if self.is_closing or self._check_lost():
                return
            self._unscanned.remove(subfolder)
            self._trim()
        if errors:
            raise errors[0]
        self._scanned_records = set()
        self._trim()
        with self.index_lock:
            self.is_scanning = False
            self.index_lock.notify_all()

    def _scan_subfolder(self, subfolder: str) -> None:
        lock = self._subfolder_locks[subfolder]
        for key in self.files.keys(subfolder):
            if self.is_closing:
                return
            with lock:
                try:
                    self._index_file(key)
                except OSError:
                    self._delete([key], subfolder)  # A file of unknown size could break the limit.
        with lock:
            self.files.tidy(subfolder)

    def _trim(self) -> None:
        """Evict pages until the folder is within its size limit, which may be lower than before a
        restart.
        """
        if self.used_bytes > self._capacity_bytes:
            self._make_room(lambda: self._capacity_bytes, Reservation(need_bytes=0), spared=set())

    def _limit_bytes(self, max_growth_bytes: int) -> int:
        """Return the present limit on `used_bytes`, given a limit on `_growth_bytes`."""
        if self.is_scanning:
            if self._headroom_bytes is None:
                return 0
            max_growth_bytes = min(max_growth_bytes, self._headroom_bytes)
        return min(self._capacity_bytes, self._found_bytes + max_growth_bytes)

    def _make_room(
        self,
        limit_bytes: Callable[[], int],
        reservation: Reservation,
        spared: Set[str],
        may_wait: bool = True,
    ) -> bool:
        """Evict pages until the reservation fits under the limit, and fill it. Return whether that
        succeeded. With `may_wait`, the pages that other threads are writing can be evicted too.
        """
        num_stuck = 0
        while not self.is_closing and num_stuck < _MAX_STUCK:
            with self.index_lock:
                missing_bytes = reservation.need_bytes - reservation.held_bytes
                if self.used_bytes + self._reserved_bytes + missing_bytes <= limit_bytes():
                    self._hold(reservation, missing_bytes)
                    return True
                if keys := self.index.coldest({*spared, *self._evicting, *self._scanned_records}):
                    self._evicting.add(page_of(keys[0]))
                elif not reservation.held_bytes:
                    if not self._evicting and not (may_wait and self._reserved_bytes):
                        return False
                    self.index_lock.wait()  # Another thread is about to add or to free a page.
                    continue
            if keys:
                num_stuck += not self._evict(keys, reservation)
            else:  # Two threads that waited with a part of their space could wait for each other.
                self._release(reservation)
        return False

    def _hold(self, reservation: Reservation, size_bytes: int) -> None:
        """Add space to a reservation. The caller has `index_lock`."""
        reservation.held_bytes += size_bytes
        self._reserved_bytes += size_bytes

    def _release(self, reservation: Reservation) -> None:
        """Give back all of a reservation's space, and delete the files that it has not used."""
        while reservation.recycled:
            self.files.discard(reservation.recycled.popitem()[0])
        with self.index_lock:
            self._hold(reservation, -reservation.held_bytes)
            self.index_lock.notify_all()

    def _evict(self, keys: list[str], reservation: Reservation) -> bool:
        """Remove the shards of a page in `_evicting`, and return whether all were removed. The
        reservation gets the files that it can reuse.
        """
        subfolder = fan_out(keys[0])
        with self._subfolder_locks[subfolder]:
            rest = [key for key in keys if not self._recycle(key, reservation)]
            # Under this lock, no write of the same page can end before its eviction is reported.
            if is_removed := self._delete(rest, subfolder):
                self._on_evicted(keys[0])
        if not is_removed:
            self.use(keys)  # Otherwise every later write would try this page first.
        with self.index_lock:
            self._evicting.remove(page_of(keys[0]))
            self.index_lock.notify_all()
        return is_removed

    def _publish(self, staged: dict[str, tuple[str, int]], stamp: int) -> None:
        """Rename one page's temporary files, and add them to the index. `staged` maps each shard to
        its temporary file's name and cost, and loses the shards that are renamed.
        """
        subfolder, renamed = fan_out(next(iter(staged))), []
        with self._subfolder_locks[subfolder]:
            try:
                for key, (name, cost) in list(staged.items()):
                    if key in self.index:  # Another thread has written it meanwhile.
                        continue
                    self.files.publish(name, key)
                    del staged[key]
                    renamed.append(key)
                    with self.index_lock:
                        self.index.add(key, cost, stamp)
            except OSError:
                self._delete(renamed, subfolder)
                raise
            self.files.measure(subfolder, ".")

    # For the methods from here on, the caller has the lock of the shards' subfolder.

    def _index_file(self, key: str) -> None:
        """Make the index agree with a shard's file, or with its absence."""
        found = self.files.find(key)
        with self.index_lock:
            if found is None:
                self.index.discard(key)
            elif self.is_scanning and self._headroom_bytes is not None and key not in self.index:
                cost, stamp = found
                self._clock = max(self._clock, stamp)  # The clock may have been set back.
                self.index.add(key, cost, stamp, is_new=False)
                self._found_bytes += cost
                if is_record(key):
                    self._scanned_records.add(page_of(key))

    def _recycle(self, key: str, reservation: Reservation) -> bool:
        """Remove a shard if the reservation can reuse its file. Return whether it was removed."""
        if not reservation.reusable:
            return False
        with self.index_lock:
            cost = self.index.shard_bytes(key)
        if not reservation.reusable[cost] or (name := self.files.recycle(key)) is None:
            return False
        with self.index_lock:
            self.index.discard(key)
            self._hold(reservation, cost)
            # A read that starts from now on cannot open the file, which has lost its name.
            is_being_read = any(key in keys for keys in self._reads)
        reservation.reusable[cost] -= 1
        if is_being_read:
            self.files.discard(name)
        else:
            reservation.recycled[name] = cost
        return True

    def _delete(self, keys: list[str], subfolder: str) -> bool:
        deleted = []
        for key in keys:
            try:
                self.files.delete(key)
                deleted.append(key)
            except OSError as error:
                self._warn("delete", error)
        with self.index_lock:
            for key in deleted:
                self.index.discard(key)
        self.files.tidy(subfolder)
        return len(deleted) == len(keys)
