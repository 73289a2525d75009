"""The mounts that this process sees."""

import os
import re
from pathlib import Path


def mount_points() -> dict[Path, str]:
    """Return the type of the file system at each mount point."""
    types = {}
    for line in Path("/proc/self/mountinfo").read_bytes().split(b"\n")[:-1]:
        before, _, after = line.partition(b" - ")
        escaped = before.split(b" ")[4]
        point = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), escaped)
        types[Path(os.fsdecode(point))] = os.fsdecode(after.split(b" ")[0])
    return types


def file_system_type(path: Path) -> str:
    """Return the type of the path's file system, such as `ext4`, or "" if it is not known."""
    path, types = path.resolve(), mount_points()
    return next((types[each] for each in (path, *path.parents) if each in types), "")
