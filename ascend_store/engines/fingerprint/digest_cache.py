"""Caches the digests of weight files between starts, in the user's cache folder.

Each entry is a small file, named by a hash of a `FileStamp` and written with an atomic rename, so
any number of engines can share the folder. A failure here only means that the weights are read and
hashed again.
"""

import json
import logging
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from ascend_store.core.namespace import digest
from ascend_store.engines.fingerprint.files import FileStamp

logger = logging.getLogger(__name__)

_FORMAT = 1
"""The version of the entries. Increase it whenever the definition of the digests changes."""
_MAX_ENTRIES = 8192
_KEEP_CTIME = {"ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "overlay", "virtiofs"}
_KEEP_CTIME |= {"nfs", "nfs4", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "fuse.juicefs"}
"""The file systems on which every write changes a file's ctime. Digests are cached only for files
on these, because the cache relies on the ctime to detect changes.

Read-only images and object stores are left out because they invent a ctime, and tmpfs because it
misses writes through a memory map.
"""


def get(stamp: FileStamp) -> dict[str, str] | None:
    """Return the cached digest of each tensor, by name, for the weight file with exactly this stamp
    (its path and metadata). Return None if the cache has no such entry, or a corrupt one.
    """
    try:
        entry = _entry_path(stamp)
        checksum, digests = json.loads(entry.read_bytes())
        if checksum == digest(stamp, digests):
            with suppress(OSError):
                entry.touch()  # so that it is the last to be pruned
            return dict(digests)
    except (OSError, ValueError, TypeError, RuntimeError):
        pass
    return None


def is_cacheable(stamp: FileStamp) -> bool:
    """Return whether the file's digests may be cached, which requires that every later write will
    change its stamp (its metadata). Call this before hashing the file.

    This also flushes the file's dirty pages from the kernel's page cache, because a write through a
    memory map changes the ctime only if the page was clean.
    """
    try:
        with Path(stamp.path).open("rb", buffering=0) as file:
            fs_type = _file_system_type(file.fileno())
            # Except on Lustre, a ctime in whole seconds indicates that an image builder set it.
            if fs_type not in _KEEP_CTIME or (stamp.has_coarse_ctime and fs_type != "lustre"):
                return False
            if not os.fstatvfs(file.fileno()).f_flag & os.ST_RDONLY:
                os.fdatasync(file.fileno())
    except OSError:
        return False
    return True


def put(files: dict[FileStamp, dict[str, str]]) -> None:
    """Store each file's tensor digests. A failure is logged and not raised."""
    if not files:
        return
    try:
        for stamp, digests in files.items():
            entry = _entry_path(stamp)
            descriptor, temporary = tempfile.mkstemp(dir=entry.parent)
            with os.fdopen(descriptor, "w") as file:
                json.dump([digest(stamp, digests), digests], file)
            Path(temporary).replace(entry)
        _prune(entry.parent)
    except (OSError, RuntimeError) as error:
        logger.info("the weights will be hashed again at the next start: %s", error)


def _entry_path(stamp: FileStamp) -> Path:
    """Return the path of the stamp's entry, creating the cache folder if needed.

    Entries are trusted, so this raises `OSError` if another user can write to the folder.
    """
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(base, "ascend-store", "digests")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    stat = folder.stat()
    if stat.st_uid != os.geteuid() or stat.st_mode & 0o022:
        raise PermissionError(f"other users can write to {folder}")
    return folder / digest(_FORMAT, stamp)


def _prune(folder: Path) -> None:
    """Delete the least recently used entries, down to half the limit, if there are too many."""
    entries = list(folder.iterdir())
    if len(entries) > _MAX_ENTRIES:
        with suppress(FileNotFoundError):  # another engine is pruning
            entries.sort(key=lambda entry: entry.stat().st_mtime_ns)
            for entry in entries[: -_MAX_ENTRIES // 2]:
                entry.unlink()


def _file_system_type(descriptor: int) -> str:
    """Return the type of the file system that an open file is on, or "" if it is unknown."""
    mount = re.search(r"mnt_id:\s*(\d+)", Path(f"/proc/self/fdinfo/{descriptor}").read_text())
    mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
    line = mount and re.search(rf"^{mount[1]} .*? - (\S+)", mounts, re.MULTILINE)
    return line[1] if line else ""
