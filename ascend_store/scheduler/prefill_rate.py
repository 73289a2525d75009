"""How fast the engine computes, against which a load from a slow tier is weighed."""

from collections.abc import Mapping, Sequence
from math import inf

from ascend_store.core.jobs import PageCopy
from ascend_store.core.pages import Tier

_MIN_TOKENS = 128
"""A shorter prefill shows the cost of a step, and not of a token."""
_MEMORY = 0.8
_MIN_PATIENCE_S = 3.0


class PrefillRateEstimator:
    """It is measured by the clock and under the engine's real load, as a request would feel it."""

    def __init__(self) -> None:
        self._num_tokens = self._seconds = 0.0

    def record(self, num_tokens: int, seconds: float) -> None:
        if num_tokens >= _MIN_TOKENS:
            self._num_tokens = _MEMORY * self._num_tokens + num_tokens
            self._seconds = _MEMORY * self._seconds + seconds

    def computing_s(self, num_tokens: int) -> float:
        """Until the engine has computed a prompt, any load is thought better."""
        return num_tokens * self._seconds / self._num_tokens if self._num_tokens else inf

    def patience_s(self, num_tokens: int) -> float:
        """How long to go on with a load that is slower than its tier had been."""
        return max(_MIN_PATIENCE_S, 2 * self.computing_s(num_tokens))


def fetching_s(runs: Sequence[PageCopy], speeds: Mapping[Tier, float]) -> float:
    return sum(
        run.tiers.count(tier) * run.cut.fetched_bytes / speed
        for run in runs
        for tier, speed in speeds.items()
    )
