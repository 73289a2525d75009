"""Detects that a file has changed from its metadata, without reading it."""

import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from stat import S_ISDIR
from typing import NamedTuple

_NS_PER_S = 10**9
_FINE_TICK_S = 0.02
"""How long to wait until a new write is certain to get a later ctime, on a file system that stores
fractions of a second. Linux takes file times from a clock that advances at least every 10 ms, so
twice that is enough.
"""
_COARSE_TICK_S = 2.0
"""How long to wait until a new write is certain to get a later ctime, on a file system that stores
whole seconds. This is the coarsest timestamp resolution of such file systems.
"""
_MAX_CLOCK_SKEW_S = 3600


class FileStamp(NamedTuple):
    """The metadata that changes when a file is rewritten.

    It includes the ctime, because a program can restore the mtime but not the ctime.
    """

    path: str
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, path: Path) -> "FileStamp":
        """Return the file's current stamp, with symbolic links resolved."""
        # Opening the file makes NFS query its server. A plain `stat` may return cached attributes.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            stat = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        resolved = os.path.realpath(path)
        return cls(resolved, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    @property
    def has_coarse_ctime(self) -> bool:
        """Whether the ctime is a whole number of seconds."""
        return self.ctime_ns % _NS_PER_S == 0


def wait_for_next_tick(stamps: Iterable[FileStamp]) -> None:
    """Sleep until any further write to these files is certain to change their ctime.

    Two writes within one tick of the file system's clock leave the same stamp. This sleeps for a
    whole tick, because a file server's clock cannot be compared precisely with the local one.
    """
    recent_ns = time.time_ns() - _MAX_CLOCK_SKEW_S * _NS_PER_S
    if recent := [stamp for stamp in stamps if stamp.ctime_ns > recent_ns]:
        is_coarse = any(stamp.has_coarse_ctime for stamp in recent)
        time.sleep(_COARSE_TICK_S if is_coarse else _FINE_TICK_S)


def changed_since(files: Sequence[Path], time_ns: int) -> bool:
    """Return whether any of these files may have changed after the Unix time `time_ns`.

    That includes the replacement of a symbolic link or a parent folder on the file's path.
    """
    paths = {path for file in files for path in (file.absolute(), file.resolve())}
    paths |= {parent for path in paths for parent in path.parents}
    for path in paths:
        stat = path.lstat()
        # Ignore a folder whose ctime equals its mtime: it has only gained or lost an entry.
        is_relevant = not S_ISDIR(stat.st_mode) or stat.st_ctime_ns != stat.st_mtime_ns
        if is_relevant and stat.st_ctime_ns > time_ns:
            return True
    return False
