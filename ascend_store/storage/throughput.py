"""How many bytes a second a tier moves."""

from collections import deque
from math import inf

WINDOW_S = 0.25
"""The bytes in flight take about this long, so that a slow link does not starve the lookups."""
_NUM_SAMPLES = 4
_TELLING_S = 0.5


class ThroughputEstimator:
    """The best of the last few calls. One hiccup shows nothing, and a recovery shows at once.

    Calls that overlap share the time between them.
    """

    def __init__(self) -> None:
        self._samples: deque[tuple[int, float]] = deque(maxlen=_NUM_SAMPLES)
        self._num_calls = 0
        self._share_s = self._now = 0.0

    @property
    def bytes_per_s(self) -> float:
        """Infinite until it is known."""
        if len(self._samples) < _NUM_SAMPLES and sum(s for _, s in self._samples) < _TELLING_S:
            return inf
        return max(size_bytes / max(seconds, 1e-9) for size_bytes, seconds in self._samples)

    def begin(self, now: float) -> float:
        """Gives a mark for `end`."""
        self._advance(now, +1)
        return self._share_s

    def end(self, now: float, mark: float, size_bytes: int) -> None:
        self._advance(now, -1)
        if size_bytes:
            self._samples.append((size_bytes, self._share_s - mark))

    def _advance(self, now: float, more_calls: int) -> None:
        if self._num_calls:
            self._share_s += (now - self._now) / self._num_calls
        self._now = now
        self._num_calls += more_calls
