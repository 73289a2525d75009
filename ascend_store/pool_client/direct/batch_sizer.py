"""The size of a rank's calls to its backend, which follows how the last ones went."""

import threading
import time
from concurrent.futures import Future
from math import inf

from ascend_store.core.backend import Result
from ascend_store.core.pages import PageShape
from ascend_store.storage.throughput import WINDOW_S, ThroughputEstimator

GETS_AHEAD, PUTS_BEHIND = 4, 2
_SPEED_LASTS_S = 10.0
"""A store that is thought too slow gets no loads, and would never be seen to have recovered."""


class BatchSizer:
    """How much one call may move. After an outage it starts again from one page, so that a store
    which goes on failing retires little staging.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = self._earned_bytes = limit_bytes
        self._speed, self._measured_at = ThroughputEstimator(), -inf
        self._lock = threading.Lock()

    @property
    def bytes_per_s(self) -> float:
        with self._lock:
            is_fresh = time.monotonic() < self._measured_at + _SPEED_LASTS_S
            return self._speed.bytes_per_s if is_fresh else inf

    @property
    def is_wary(self) -> bool:
        return not self._earned_bytes

    def num_pages(self, shape: PageShape) -> int:
        size_bytes = min(self._earned_bytes, self.bytes_per_s * WINDOW_S / GETS_AHEAD)
        return max(1, int(size_bytes) // shape.size_bytes)

    def measure(self, results: Future[bytes], shape: PageShape) -> None:
        with self._lock:
            mark = self._speed.begin(time.monotonic())

        def end(_: object) -> None:
            codes = codes_of(results, 1)
            moved_bytes = codes.count(Result.OK) * shape.size_bytes
            with self._lock:
                self._speed.end(time.monotonic(), mark, moved_bytes)
                self._measured_at = time.monotonic() if moved_bytes else self._measured_at
                earned_bytes = min(self._limit_bytes, self._earned_bytes + moved_bytes)
                self._earned_bytes = 0 if Result.FAILED in codes else earned_bytes

        results.add_done_callback(end)

    def start_over(self) -> None:
        self._earned_bytes = 0


def codes_of(results: Future[bytes], count: int) -> bytes:
    failed = results.cancelled() or results.exception()
    return bytes([Result.FAILED]) * count if failed else results.result()
