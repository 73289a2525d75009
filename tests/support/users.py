"""Helpers that act as other users of this host. They need root."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

_HAS_OTHER_USERS = int(Path("/proc/self/uid_map").read_text().split()[2]) > 1
needs_root = pytest.mark.skipif(
    os.geteuid() != 0 or not _HAS_OTHER_USERS, reason="needs root, to act as other users"
)


@contextmanager
def acting_as(uid, gid=None, groups=()):
    """Change this process's effective ids, which are what files and sockets record."""
    before = os.getegid(), os.getgroups()
    os.setgroups(groups)
    os.setegid(uid if gid is None else gid)
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(before[0])
        os.setgroups(before[1])


@contextmanager
def visible_folder():
    """Yield a folder that root owns and every user can enter, unlike pytest's own folders."""
    with tempfile.TemporaryDirectory(prefix="ascend-store-test-") as name:
        Path(name).chmod(0o755)
        yield Path(name)


def make_folder(path, mode, uid=0, gid=None):
    path.mkdir()
    os.chown(path, uid, uid if gid is None else gid)
    path.chmod(mode)
    return path
