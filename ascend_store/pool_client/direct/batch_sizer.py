"""Sizes a rank's calls to its backend from the speed and the results of the earlier calls."""

import threading
import time
from concurrent.futures import Future
from math import inf

from ascend_store.core.backend import Result
from ascend_store.core.pages import PageShape
from ascend_store.storage.throughput import WINDOW_S, ThroughputEstimator

MAX_GETS_IN_FLIGHT = 4
"""The most backend gets that one load may have started for pages that it has not yet copied to the
device. This limits how far a load reads ahead.
"""
MAX_PUTS_IN_FLIGHT = 2
"""The most backend puts that one rank may have in flight. A put continues in the background after
its save has been committed, and a further save waits until fewer than this many remain.
"""
_SPEED_TTL_S = 10.0
"""How long a measured backend speed stays valid. The scheduler sends no loads to a backend that is
too slow, so without an expiry its speed would never be measured again.
"""


class BatchSizer:
    """Decides how many pages one get or put to the backend may move.

    After a failure the size starts again from one page, and grows by what each call moves, as in
    TCP's slow start. This keeps a backend that fails repeatedly from using up the staging buffer,
    because a failed get can make the memory that it was to fill unusable for good.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = self._allowed_bytes = limit_bytes
        self._speed, self._measured_at = ThroughputEstimator(), -inf
        self._lock = threading.Lock()

    @property
    def bytes_per_s(self) -> float:
        """The backend's speed in recent calls, or infinity if there is no recent measurement."""
        with self._lock:
            is_fresh = time.monotonic() < self._measured_at + _SPEED_TTL_S
            return self._speed.bytes_per_s if is_fresh else inf

    @property
    def is_after_failure(self) -> bool:
        """Whether no page has been moved since the last failure."""
        return not self._allowed_bytes

    def num_pages(self, shape: PageShape) -> int:
        """Return how many pages the next call may have. It is at least one."""
        size_bytes = min(self._allowed_bytes, self.bytes_per_s * WINDOW_S / MAX_GETS_IN_FLIGHT)
        return max(1, int(size_bytes) // shape.size_bytes)

    def num_pages_to_get(self, shape: PageShape, num_in_flight: int) -> int:
        """Return how many pages a load's next get may have, given that `num_in_flight` of its pages
        are being fetched. Return 0 if the load must first wait for one of those.

        A load has at most `WINDOW_S` worth of pages in flight, and only one page while the speed is
        not known. On a slow or shared link, more would make all of them miss their deadlines.
        """
        if (speed := self.bytes_per_s) == inf:
            return 0 if num_in_flight else 1
        count = self.num_pages(shape)
        fits = (num_in_flight + count) * shape.size_bytes <= speed * WINDOW_S
        return count if fits or not num_in_flight else 0

    def measure(self, results: Future[bytes], shape: PageShape) -> None:
        """Time a get or put that has just started, and adjust the batch size when it ends.
        `results` gives one `Result` byte for each page.
        """
        with self._lock:
            mark = self._speed.begin(time.monotonic())

        def on_done(_: object) -> None:
            codes = result_codes(results, 1)
            moved_bytes = codes.count(Result.OK) * shape.size_bytes
            with self._lock:
                self._speed.end(time.monotonic(), mark, moved_bytes)
                if moved_bytes:
                    self._measured_at = time.monotonic()
                allowed_bytes = min(self._limit_bytes, self._allowed_bytes + moved_bytes)
                self._allowed_bytes = 0 if Result.FAILED in codes else allowed_bytes

        results.add_done_callback(on_done)

    def reset(self) -> None:
        """Reduce the batch size to one page, as after a failure."""
        self._allowed_bytes = 0


def result_codes(results: Future[bytes], count: int) -> bytes:
    """Return the `Result` bytes, one for each page, of a finished backend call. If the call raised
    or was cancelled, return `count` bytes of `Result.FAILED`.
    """
    failed = results.cancelled() or results.exception()
    return bytes([Result.FAILED]) * count if failed else results.result()
