"""Deletes pages from the disk tier when a full file system keeps the node from writing its own
small files.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from ascend_store.core.shard_format import VERSION
from ascend_store.storage.disk.files import FAN_OUT, NO_SPACE, fan_out, is_key

T = TypeVar("T")

_FIRST_ATTEMPT_BYTES = 64 << 10
_NUM_ATTEMPTS = 14


def with_room(write: Callable[[], T], target: Path, disk: Sequence[Path]) -> T:
    """Call `write`, which writes to the path `target`, and return its result. While it fails for
    lack of space, delete pages from one of the disk tier's folders, `disk`, and try again.

    The disk tier leaves some space free, but cannot foresee a quota or a lack of inodes. It treats
    a deleted file as a miss, so its process need not be told. That process may fill the space
    again, so each attempt frees twice as much as the last.
    """
    for attempt in range(_NUM_ATTEMPTS):
        try:
            return write()
        except OSError as error:
            if error.errno not in NO_SPACE:
                raise
            folders = (folder for folder in disk if _is_same_file_system(target, folder))
            if not any(_delete_pages(each, _FIRST_ATTEMPT_BYTES << attempt) for each in folders):
                raise
    return write()


def _is_same_file_system(target: Path, disk: Path) -> bool:
    existing = next(path for path in (target, *target.parents) if path.exists())
    try:
        return existing.stat().st_dev == disk.stat().st_dev
    except OSError:
        return False


def _delete_pages(disk: Path, wanted_bytes: int) -> int:
    """Delete page files from the disk tier until `wanted_bytes` are freed, and return the bytes
    freed. It empties one subfolder after another, each from its least recently used file.
    """
    freed_bytes = 0
    for name in FAN_OUT:
        with suppress(OSError), os.scandir(disk / f"v{VERSION}" / name) as entries:
            ours = [each for each in entries if is_key(each.name) and fan_out(each.name) == name]
            for entry in sorted(ours, key=lambda each: each.stat().st_mtime_ns):
                Path(entry.path).unlink()
                freed_bytes += entry.stat().st_blocks * 512
                if freed_bytes >= wanted_bytes:
                    return freed_bytes
    return freed_bytes
