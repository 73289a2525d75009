"""Builds a container's root from the mounts that it is given, and becomes its command.

It runs as root in new mount and process namespaces, so it changes nothing outside them.
"""

import ctypes
import json
import os
import sys
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE = 1, 32, 4096, 16384


def mount(source, target, kind="", flags=0, options=""):
    if _libc.mount(*map(os.fsencode, (source, target, kind)), flags, options.encode()):
        raise OSError(ctypes.get_errno(), f"cannot mount {source} at {target}")


def main(root, mounts, command):
    os.umask(0o022)
    mount("root", root, "tmpfs", options="mode=755")
    for source, target, is_read_only in mounts:
        target = Path(root + target)
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.mkdir() if Path(source).is_dir() else target.touch()
        mount(source, target, flags=_BIND | _RECURSIVE)
        if is_read_only:
            mount("", target, flags=_REMOUNT | _BIND | _READ_ONLY)
    Path(root, "proc").mkdir()
    mount("proc", f"{root}/proc", "proc")
    mount("", root, flags=_REMOUNT | _READ_ONLY)
    os.chroot(root)
    os.chdir("/")
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
