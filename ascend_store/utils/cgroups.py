"""Finds the cgroups whose limits apply to this process."""

from collections.abc import Iterator
from pathlib import Path


def folders(controller: str, root: Path = Path("/")) -> Iterator[tuple[Path, bool]]:
    """Yield each folder that may hold a limit of `controller` on this process, and whether that
    folder belongs to cgroup v1. A folder need not exist.
    """
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        own = Path(path.lstrip("/"))
        # A limit may be on any ancestor, and a container may see its own group as the root.
        for group in (own, *own.parents):
            yield mount / group, bool(controllers)
