"""A histogram of latencies, with fixed buckets."""

from bisect import bisect_left

_BOUNDS_S = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0)


class Histogram:
    def __init__(self) -> None:
        self._counts = [0] * (len(_BOUNDS_S) + 1)
        self._total_s = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(_BOUNDS_S, seconds)] += 1
        self._total_s += seconds

    def status(self) -> dict[str, object]:
        """Return the fields of the admin API's `Latencies` message."""
        return {"bounds_s": _BOUNDS_S, "counts": self._counts, "total_s": self._total_s}
