"""Measures the disk tier's drives, reports their wear, and keeps the budget across restarts."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from ascend_store.features.write_budget.budget import WriteBudget, WriteHistory
from ascend_store.node.plugins import BackgroundTask
from ascend_store.settings import Settings, WriteLimit, parse_write_limit
from ascend_store.utils import mounts, private_files
from ascend_store.utils.threads import Threads

logger = logging.getLogger(__name__)

_HISTORY_FILE = "disk-writes.json"
_MAX_HISTORY_BYTES = 1 << 16
_SAVE_INTERVAL_S = 10.0
_CLOSE_S = 1.0
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")
_ASSUMED_DWPD = 1.0
"""The drives' rating in drive writes per day, unless the setting `disk_write_budget` states one."""


def drive_bytes(folders: Sequence[Path]) -> int:
    """Return the capacity of the drives that hold these folders, or 0 if all are in memory.

    A container cannot see drives, so each file system stands for one. Every folder gets an equal
    share of the writes. If the drives differ, the result is therefore less than their sum: it is
    the number of bytes after which the most worn drive has been written once.

    A folder that cannot be measured is left out, since it takes no writes. Raise `OSError` if none
    can be measured.
    """
    sizes: dict[int, int] = {}
    num_folders: Counter[int] = Counter()
    num_working = len(folders)
    for folder in folders:
        try:
            if mounts.file_system_type(folder) not in _MEMORY_FILE_SYSTEMS:
                usage, device = os.statvfs(folder), folder.stat().st_dev
                sizes[device] = usage.f_blocks * usage.f_frsize
                num_folders[device] += 1
        except OSError:
            num_working -= 1
            if not num_working:
                raise
    return min((sizes[each] * num_working // num_folders[each] for each in sizes), default=0)


class DiskWear(BackgroundTask):
    """Creates the disk's `WriteBudget` from the settings, and saves its history in the node's state
    folder. Files are read and written on another thread, because a disk may stall.
    """

    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        """Measure the drives and read the history. `clock` returns Unix seconds."""
        assert settings.disk and settings.disk_size and settings.state_dir
        self._clock, self._path = clock, settings.state_dir / _HISTORY_FILE
        self._threads = Threads(2, "disk-wear")
        measuring = self._threads.submit(partial(drive_bytes, settings.disk))
        reading = self._threads.submit(self._read_history)
        self._drive_bytes, history = settings.disk_size * len(settings.disk), None
        try:
            self._drive_bytes = measuring.result(settings.tier_timeout)
        except (OSError, futures.TimeoutError):
            logger.warning("cannot measure the disk tier's drives; assuming each has disk_size")
        try:
            history = reading.result(settings.tier_timeout)
        except (OSError, ValueError, msgspec.DecodeError, futures.TimeoutError) as error:
            logger.warning("cannot read %s, so the write budget starts full: %r", self._path, error)
        limit = parse_write_limit(settings.disk_write_budget)
        self._rated_dwpd = limit.dwpd or _ASSUMED_DWPD
        self.budget = WriteBudget(self._bytes_per_day(limit), clock, history)
        self._saved_hours = dict(self.budget.history.bytes_by_hour)
        self._saved_at = 0.0
        self._saving: futures.Future[None] | None = None
        self._has_warned = False

    def status(self) -> dict[str, Any]:
        """Return the field `disk_wear` of the node's status."""
        budget, written_bytes = self.budget, self.budget.bytes_in_last_day()
        wear: dict[str, float] = {"written_bytes": written_bytes, "rated_dwpd": self._rated_dwpd}
        if self._drive_bytes:
            wear |= {"drive_bytes": self._drive_bytes, "dwpd": written_bytes / self._drive_bytes}
        if budget.bytes_per_day is not None:
            wear["budget_bytes"] = budget.bytes_per_day
            wear["budget_left_bytes"] = round(budget.remaining_bytes())
        return {"disk_wear": wear}

    def tick(self) -> None:
        is_due = abs(self._clock() - self._saved_at) > _SAVE_INTERVAL_S
        if is_due and (self._saving is None or self._saving.done()):
            self._save_if_changed()

    def close(self) -> None:
        if self._has_finished_saving():
            self._save_if_changed()
            self._has_finished_saving()
        self._threads.close()

    def _bytes_per_day(self, limit: WriteLimit) -> int | None:
        if limit.dwpd and self._drive_bytes:
            return max(1, round(limit.dwpd * self._drive_bytes))
        return limit.size_bytes

    def _read_history(self) -> WriteHistory | None:
        with suppress(FileNotFoundError):
            content = private_files.read(self._path, _MAX_HISTORY_BYTES)
            return msgspec.json.decode(content, type=WriteHistory)
        return None

    def _save_if_changed(self) -> None:
        history = self.budget.history
        if history.bytes_by_hour != self._saved_hours:
            self._saved_hours, self._saved_at = dict(history.bytes_by_hour), self._clock()
            self._saving = self._threads.submit(partial(self._write, msgspec.json.encode(history)))

    def _write(self, content: bytes) -> None:
        try:
            private_files.replace(self._path, content)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "cannot write %s, so a restart may refill the write budget: %s",
                    self._path,
                    error.strerror,
                )

    def _has_finished_saving(self) -> bool:
        """Wait briefly for the save in progress, if any. Return whether none is running now."""
        return self._saving is None or bool(futures.wait([self._saving], _CLOSE_S).done)
