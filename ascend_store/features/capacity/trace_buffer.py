"""The latest steps of requests, for whoever records a trace."""

from collections import deque
from typing import NamedTuple

from ascend_store.features.capacity.hit_rate_estimator import PageSizes

_MAX_BYTES, _STEP_BYTES = 32 << 20, 256
_LISTENER_S = 60.0


class TraceEvent(NamedTuple):
    """A request's arrival, its admission, or pages that it has generated."""

    request_id: int
    keys: bytes = b""
    """With `per_page` keys to each page."""
    keys_per_page: int = 1
    local_tokens: int = 0
    arrival: tuple[float, int, PageSizes] | None = None
    """The time, and the prompt's tokens."""


class TraceBuffer:
    """It keeps none unless somebody has listened within the last minute."""

    def __init__(self) -> None:
        self.latest: deque[TraceEvent] = deque()
        self.sequence = 0
        """Of the last step, kept or not."""
        self.is_heard = False
        self._size_bytes, self._until = 0, 0.0

    def listen(self, now: float) -> None:
        self._until = now + _LISTENER_S

    def tick(self, now: float, num_steps: int) -> None:
        """At most so many are about to come. If nobody listens, they count as lost."""
        self.is_heard = now < self._until
        if not self.is_heard:
            self.sequence, self._size_bytes = self.sequence + num_steps, 0
            self.latest.clear()

    def add(self, step: TraceEvent) -> None:
        self.latest.append(step)
        self.sequence += 1
        self._size_bytes += len(step.keys) + _STEP_BYTES
        while self._size_bytes > _MAX_BYTES:
            self._size_bytes -= len(self.latest.popleft().keys) + _STEP_BYTES
