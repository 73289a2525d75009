"""Estimates the time to compute tokens and to fetch them, so that the quicker can be chosen."""

from collections.abc import Mapping, Sequence
from math import inf

from ascend_store.core.jobs import PageCopy
from ascend_store.core.pages import Tier

_MIN_TOKENS = 128
"""The shortest prefill that is sampled. In a shorter one, a step's fixed overhead dominates."""
_DECAY = 0.8
_MIN_LOAD_TIMEOUT_S = 3.0


class PrefillRateEstimator:
    """A moving average of prefill throughput, in wall-clock time and under the engine's load."""

    def __init__(self) -> None:
        self._num_tokens = self._seconds = 0.0

    def record(self, num_tokens: int, seconds: float) -> None:
        if num_tokens >= _MIN_TOKENS:
            self._num_tokens = _DECAY * self._num_tokens + num_tokens
            self._seconds = _DECAY * self._seconds + seconds

    def compute_time_s(self, num_tokens: int) -> float:
        """Return the estimated time to prefill `num_tokens` tokens. It is infinite until the first
        prefill has been recorded.
        """
        return num_tokens * self._seconds / self._num_tokens if self._num_tokens else inf

    def load_timeout_s(self, num_tokens: int) -> float:
        """Return the timeout for loading `num_tokens` tokens: twice the time to compute them, but
        at least `_MIN_LOAD_TIMEOUT_S`. It guards against a tier that is slower than measured.
        """
        return max(_MIN_LOAD_TIMEOUT_S, 2 * self.compute_time_s(num_tokens))


def fetch_time_s(
    runs: Sequence[PageCopy],
    speeds: Mapping[Tier, float],
    queued_bytes: Mapping[Tier, Sequence[int]],
) -> float:
    """Return the time to bring these pages from the lower tiers into memory.

    `queued_bytes` has what each of a tier's other loads has yet to get. Loads take turns, so each
    of those delays this one by its own size or by this one's, whichever is less.
    """
    seconds = 0.0
    for tier, speed in speeds.items():
        own_bytes = sum(run.tiers.count(tier) * run.plan.fetched_bytes for run in runs)
        other_bytes = sum(min(size, own_bytes) for size in queued_bytes.get(tier, ()))
        seconds += (own_bytes + other_bytes) / speed
    return seconds
