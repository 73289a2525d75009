"""Keeps score against LRU, and says how far to trust the forecast."""

import numpy as np
from numpy.typing import NDArray

from ascend_store.features.learned_eviction.access_history import (
    FIRST_LESSON,
    NUM_RUNS,
    SLOT,
    AccessHistory,
    ChainSpan,
)
from ascend_store.node.memory.index import column

_LEAST_TRUST = 1e-3
"""This is LRU, but for the pages that a hint has given up."""
_TOLERANCE = 0.003
"""So great a loss, as a share of the pages asked for, ends all trust."""
_MAX_CREDIT = 0.02
"""More would let yesterday's gains hide today's losses."""
_MIN_MEMORY = 512
_HORIZONS = 4
_MAX_STEPS = 256


class LruComparison:
    """LRU holds the latest runs that fill the pool, less what later requests took from them.

    So its shadow is one position in the history, and needs no table of its own. Sizes are in pages.
    """

    def __init__(self, history: AccessHistory) -> None:
        self.trust = _LEAST_TRUST
        self.capacity = 0.0
        """What the pool holds now."""
        self.was_cut: NDArray[np.bool_] = column(NUM_RUNS, np.bool_)
        """By run, whether a page was evicted or refused. Other misses are no policy's fault."""
        self._history = history
        self._size: NDArray[np.float64] = column(NUM_RUNS, np.float64)
        self._oldest, self._held = 1, 0.0
        self._lead = self._asked = 0.0
        self._num_returns = 0

    @property
    def is_lru(self) -> bool:
        return self.trust == _LEAST_TRUST

    def open(self, run: int, size: float) -> None:
        if run - self._oldest == NUM_RUNS:
            self._drop_oldest()
        self._size[run & SLOT], self.was_cut[run & SLOT] = size, False
        self._held += size

    def grow(self, run: int, size: float) -> None:
        if run >= self._oldest:
            size = max(size, -self._size.item(run & SLOT))
            self._size[run & SLOT] += size
            self._held += size

    def compare(self, old: list[ChainSpan], num_hit: int, num_asked: int, is_hybrid: bool) -> None:
        """A lookup had these stretches, and so many of its pages were a hit."""
        history, known = self._history, sum(num_pages for _, num_pages in old)
        theirs = self._hit(old)
        if is_hybrid and theirs < known:  # a conversation's checkpoint would have gone first
            theirs = self._hit([stretch for stretch in old if not history.is_own(stretch.run)])
        lead = min(num_hit, known) - theirs
        was_cut = lead < 0 and any(self.was_cut.item(run & SLOT) for run, _ in old)

        horizon = history.now - history.opened_at.item(self._oldest & SLOT)
        keep = 1 - 1 / max(_MIN_MEMORY, _HORIZONS * horizon)
        self._asked = keep * self._asked + num_asked
        self._lead = keep * self._lead + (lead if lead > 0 or was_cut else 0)
        self._lead = min(self._lead, _MAX_CREDIT * self._asked)
        self._num_returns += bool(old)
        if self._num_returns >= FIRST_LESSON:  # until prompts come back, there is nothing to go by
            self.trust = min(1, max(_LEAST_TRUST, 1 + self._lead / (_TOLERANCE * self._asked)))

    def _hit(self, old: list[ChainSpan]) -> float:
        for _ in range(min(_MAX_STEPS, self._history.last_run - self._oldest)):
            if self._held - self._size.item(self._oldest & SLOT) < self.capacity:
                break
            self._drop_oldest()
        excess = max(0, self._held - self.capacity)
        return sum(
            max(0, num_pages - excess * (run == self._oldest))
            for run, num_pages in old
            if run >= self._oldest
        )

    def _drop_oldest(self) -> None:
        self._held -= self._size.item(self._oldest & SLOT)
        self._oldest += 1
