"""How many CPU cores this process can use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ascend_store.utils import cgroups


def num_usable_cores(root: Path = Path("/")) -> int:
    """Return the number of cores that this process may run on, within its cgroups' CPU limits."""
    return min([len(os.sched_getaffinity(0)), *_limits_in_cgroups(root)])


def _limits_in_cgroups(root: Path) -> Iterator[int]:
    for folder, is_v1 in cgroups.folders("cpu", root):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
        with suppress(OSError, ValueError):  # No such group, or the quota is "max".
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            if quota > 0:
                yield math.ceil(quota / period)
