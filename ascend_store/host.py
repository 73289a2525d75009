"""How much memory this host, or this container, has to spare."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ascend_store.core.errors import SettingsError
from ascend_store.settings import format_size

# By cgroup version: the mount, the limit, the use, and the part of the use that can be reclaimed.
_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_V2 = ("", "memory.max", "memory.current", "inactive_file")


def capacity(memory: int | None) -> int:
    """The size of a node that starts now."""
    free = free_memory()
    if memory is None:
        return max(1, free // 4 >> 20) << 20
    if memory > free:
        raise SettingsError(
            f"setting memory is {format_size(memory)}, but only {format_size(free)} is free here"
        )
    return memory - memory % mmap.PAGESIZE


def free_memory(root: Path = Path("/")) -> int:
    available = _table(root / "proc/meminfo")["MemAvailable:"] * 1024
    return max(0, min([available, *_room_in_cgroups(root)]))


def _room_in_cgroups(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, use, reclaimable = _V1 if controllers else _V2
        own = Path(path.lstrip("/"))
        # A limit may be on any ancestor, and a container may see its own group as the root.
        for group in (own, *own.parents):
            files = root / "sys/fs/cgroup" / mount / group
            with suppress(OSError, ValueError):  # no such group here, or "max"
                room = int((files / limit).read_text()) - int((files / use).read_text())
                yield room + _table(files / "memory.stat").get(reclaimable, 0)


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
