"""Sample the memory, descriptors and threads of every process over its lifetime."""

import time
from collections import defaultdict
from contextlib import suppress
from statistics import median
from typing import NamedTuple

import psutil

from ascend_store.core.errors import StoreError


class Vitals(NamedTuple):
    memory_mib: float
    descriptors: float
    threads: float

    def __str__(self):
        return "{:7.1f} MiB {:4.0f} descriptors {:3.0f} threads".format(*self)


MOST_GROWTH = Vitals(memory_mib=8, descriptors=2, threads=1)
_NODE = "node on host 1"


class Trend(NamedTuple):
    """A process's median figures in the second and last quarters of its life.

    Medians ignore the brief spikes that faults cause. The first quarter is warm-up.
    """

    lived_s: float
    second_quarter: Vitals
    last_quarter: Vitals

    @property
    def is_flat(self):
        figures = zip(self.second_quarter, self.last_quarter, MOST_GROWTH, strict=True)
        return all(late - early <= most for early, late, most in figures)


def children_of(node):
    """Return the children's process ids by job, with None for a job that has no process now."""
    status = node.status()
    pids = {tier: status[tier]["pid"] for tier in ("disk", "backend")}
    return pids | {"admin": status.get("admin_pid")}


class Watch:
    def __init__(self, site, table):
        """Start monitoring. Every sample is also written to the file `table`."""
        self._site, self._table = site, table
        self._samples = defaultdict(lambda: defaultdict(list))

    def sample(self):
        for role, pid in self._roles().items():
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                # A node's fixed tables are allocated at its start, and become resident with use.
                memory = getattr(process.memory_info(), "data" if role == _NODE else "rss")
                vitals = Vitals(memory / 2**20, process.num_fds(), process.num_threads())
                self._samples[role][pid].append((now := time.monotonic(), vitals))
                print(f"{now:.0f}", role, pid, *vitals, sep="\t", file=self._table, flush=True)

    def trends(self):
        """Return, for each role, the trend of the process that had the role the longest."""
        trends = {}
        for role, lives in sorted(self._samples.items()):
            times, vitals = zip(*max(lives.values(), key=len), strict=True)
            size = max(1, len(vitals) // 4)
            quarters = vitals[size : 2 * size] or vitals, vitals[-size:]
            medians = (Vitals(*map(median, zip(*each, strict=True))) for each in quarters)
            trends[role] = Trend(times[-1] - times[0], *medians)
        return trends

    def _roles(self):
        """Return the process ids, by role, of the processes that the faults never kill."""
        roles = {}
        for seat in self._site.seats:
            if not seat.is_mortal:
                for i, process in enumerate(seat.engine.processes()):
                    roles[f"{seat.name}, {f'child {i}' if i else 'front end'}"] = process.pid
        roles[_NODE] = (node := self._site.nodes[0]).process.pid
        if psutil.Process(node.process.pid).status() != psutil.STATUS_STOPPED:
            with suppress(StoreError):
                children = children_of(node).items()
                roles |= {f"{_NODE}, {job} child": pid for job, pid in children if pid}
        return roles
