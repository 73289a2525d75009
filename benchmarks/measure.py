"""Timing helpers, and the result rows that every benchmark returns."""

import time
from statistics import median
from typing import NamedTuple

import numpy as np


class Row(NamedTuple):
    name: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self):
        return (self.at_least or -np.inf) <= self.value <= (self.at_most or np.inf)

    def __str__(self):
        target = f"at most {self.at_most:.3g}" if self.at_most else ""
        target = f"at least {self.at_least:.3g}" if self.at_least else target
        verdict = target and f"{'ok' if self.met else 'MISSED'}: {target}"
        return f"{self.name:<58}{self.value:>9.3g} {self.unit:<14}{verdict}"


def seconds(function, *args):
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


def memcpy(size_bytes):
    """Return a timer of one copy of `size_bytes`, between buffers that are already mapped."""
    source, target = np.ones(size_bytes, np.uint8), np.ones(size_bytes, np.uint8)
    return lambda: seconds(np.copyto, target, source)


def medians(rounds, **timers):
    """Return each timer's median. Timers alternate to share noise, and round one is a warm-up."""
    samples = [{name: timer() for name, timer in timers.items()} for _ in range(rounds + 1)]
    return {name: median(sample[name] for sample in samples[1:]) for name in timers}
