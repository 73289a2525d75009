"""Finds out which CPUs belong to which NUMA node."""

import os
from pathlib import Path


def cpus_by_numa_node(root: Path = Path("/")) -> list[set[int]]:
    """Return the CPUs that this thread may run on, as one set for each NUMA node that has any.

    A host that does not show its NUMA nodes counts as having one.
    """
    allowed = os.sched_getaffinity(0)
    numa_nodes = [
        allowed & {int(cpu.name.removeprefix("cpu")) for cpu in folder.glob("cpu[0-9]*")}
        for folder in sorted(root.glob("sys/devices/system/node/node[0-9]*"))
    ]
    return [cpus for cpus in numa_nodes if cpus] or [allowed]
