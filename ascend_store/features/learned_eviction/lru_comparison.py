"""Compares the policy's hits with those that LRU would have had, and falls back to LRU if behind.

Each lookup updates three decaying sums, and from them the weight of the learned scores:

    decay     = 1 - 1 / max(512, 4 * age of the oldest run that LRU would hold)
    requested = decay * requested + pages in the lookup
    gain      = pages hit - pages that LRU would hit
    variance  = decay ** 2 * variance + gain ** 2
    lead      = min(decay * lead + gain, 0.02 * requested + 3 * sqrt(variance))
    trust     = clip(1 + (lead + sqrt(variance)) / (0.003 * requested), 0.001, 1)

So trust is 1 while the policy is ahead, or behind by no more than the noise of one standard
deviation. It falls to its minimum when the hit ratio is a further 0.3 percentage points behind. A
lookup counts against the policy only if the policy evicted or declined a page of its runs.
"""

from math import sqrt

import numpy as np
from numpy.typing import NDArray

from ascend_store.features.learned_eviction.access_history import (
    NUM_RUNS,
    RING_MASK,
    WARMUP_LOOKUPS,
    AccessHistory,
    ChainSpan,
)
from ascend_store.node.memory.index import column

_MIN_TRUST = 1e-3
"""The smallest weight that the learned scores can have against LRU's. At this weight pages are
evicted in LRU's order, except that conversations which are known to have ended are evicted first.
"""
_TOLERANCE = 0.003
"""If the policy's hit ratio is this far below that of the simulated LRU cache, the policy falls
back to LRU entirely. A smaller deficit blends the two.
"""
_MAX_CREDIT = 0.02
"""The largest lead in hit ratio over LRU that the learned policy is credited with. The lead is
capped so that past gains cannot hide that the policy has begun to hit less than LRU.
"""
_CREDIT_DEVIATIONS = 3
"""The cap is raised by this many standard deviations of the lead. If the memory holds only a few
dozen long prompts, the lead swings widely, and a short streak of bad luck would otherwise use up
the credit of a policy that is far ahead.
"""
_MIN_WINDOW_LOOKUPS = 512
_WINDOW_HORIZONS = 4
_MAX_STEPS = 256
"""The most runs of pages that the simulated LRU cache evicts during one lookup. This bounds the
time that the simulation adds to a lookup.
"""


class LruComparison:
    """Simulates an LRU cache of the node's size on the same lookups, to find out whether the
    learned policy hits more than LRU would. All sizes are in pages.

    Each lookup moves its pages into new runs, which are numbered in order of creation. An LRU cache
    therefore holds the newest runs that fit in the memory, each without the pages that have since
    moved to newer runs. So the simulation needs only the runs' sizes and the number of the oldest
    run that fits, and no table of keys.
    """

    def __init__(self, history: AccessHistory) -> None:
        self.trust = _MIN_TRUST
        """The weight, up to 1, of the learned score in a page's eviction score. The score that LRU
        would give the page has the weight 1 - `trust`.
        """
        self.capacity = 0.0
        """The size of the simulated LRU cache: the evictable pages that the memory holds."""
        self.has_lost_page: NDArray[np.bool_] = column(NUM_RUNS, np.bool_)
        """For each run, whether the policy has evicted or declined one of its pages."""
        self._history = history
        self._size: NDArray[np.float64] = column(NUM_RUNS, np.float64)
        self._oldest, self._total_size = 1, 0.0
        self._lead = self._variance = self._requested = 0.0
        self._num_returns = 0

    @property
    def is_lru(self) -> bool:
        """Whether the policy has fallen back to LRU, or has not finished its warm-up."""
        return self.trust == _MIN_TRUST

    def open(self, run: int, size: float) -> None:
        """Add a new run of `size` pages to the simulated LRU cache, as its most recently used
        entry.
        """
        if run - self._oldest == NUM_RUNS:
            self._drop_oldest()
        self._size[run & RING_MASK], self.has_lost_page[run & RING_MASK] = size, False
        self._total_size += size

    def grow(self, run: int, size: float) -> None:
        """Change a run's size in the simulated LRU cache by `size` pages, which may be negative. Do
        nothing if that cache has already evicted the run.
        """
        if run >= self._oldest:
            size = max(size, -self._size.item(run & RING_MASK))
            self._size[run & RING_MASK] += size
            self._total_size += size

    def compare(
        self, known: list[ChainSpan], num_hit: int, num_requested: int, is_hybrid: bool
    ) -> None:
        """Compare one lookup's real hit with the hit that LRU would have had, and update `trust`,
        the weight of the learned scores.

        The lookup asked for `num_requested` pages, and `num_hit` of them hit. `known` is the
        prompt's prefix that earlier requests have used, from `AccessHistory.known_spans`.
        """
        history, num_known = self._history, sum(num_pages for _, num_pages in known)
        lru_hits = self._lru_hits(known)
        if is_hybrid and lru_hits < num_known:  # LRU would have evicted the checkpoint first.
            lru_hits = self._lru_hits(
                [span for span in known if not history.is_awaiting_next_turn(span.run)]
            )
        lead = min(num_hit, num_known) - lru_hits
        has_lost_page = lead < 0 and any(
            self.has_lost_page.item(run & RING_MASK) for run, _ in known
        )

        horizon = history.now - history.opened_at.item(self._oldest & RING_MASK)
        decay = 1 - 1 / max(_MIN_WINDOW_LOOKUPS, _WINDOW_HORIZONS * horizon)
        self._requested = decay * self._requested + num_requested
        gain = lead if lead > 0 or has_lost_page else 0
        self._variance = decay**2 * self._variance + gain**2
        noise = sqrt(self._variance)
        max_lead = _MAX_CREDIT * self._requested + _CREDIT_DEVIATIONS * noise
        self._lead = min(decay * self._lead + gain, max_lead)
        self._num_returns += bool(known)
        if self._num_returns >= WARMUP_LOOKUPS:  # Until prompts return, there is no evidence.
            deficit = -(self._lead + noise) / (_TOLERANCE * self._requested)
            self.trust = min(1, max(_MIN_TRUST, 1 - deficit))

    def _lru_hits(self, known: list[ChainSpan]) -> float:
        """Return how many pages of a prompt the simulated LRU cache would hit. `known` lists the
        earlier runs that the prompt's pages belong to. This first evicts runs until the cache fits
        `capacity`.
        """
        for _ in range(min(_MAX_STEPS, self._history.last_run - self._oldest)):
            if self._total_size - self._size.item(self._oldest & RING_MASK) < self.capacity:
                break
            self._drop_oldest()
        excess = max(0, self._total_size - self.capacity)
        return sum(
            max(0, num_pages - excess) if run == self._oldest else num_pages
            for run, num_pages in known
            if run >= self._oldest
        )

    def _drop_oldest(self) -> None:
        self._total_size -= self._size.item(self._oldest & RING_MASK)
        self._oldest += 1
