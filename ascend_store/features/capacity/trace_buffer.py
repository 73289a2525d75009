"""Buffers the node's latest request events until `ascend-store record` fetches them."""

from collections import deque
from typing import NamedTuple

from ascend_store.features.capacity.hit_rate_estimator import PageSizes

_MAX_BYTES, _EVENT_OVERHEAD_BYTES = 32 << 20, 256
_SUBSCRIPTION_S = 60.0


class TraceEvent(NamedTuple):
    """A request's arrival, its admission, or pages that it has generated."""

    request_id: int
    keys: bytes = b""
    """The packed keys of the prompt or the generated pages, with `keys_per_page` for each page."""
    keys_per_page: int = 1
    local_tokens: int = 0
    """For an admission, the tokens that the engine had in its own cache."""
    arrival: tuple[float, int, PageSizes] | None = None
    """For an arrival: the Unix time, the prompt's length in tokens, and the size of its pages."""


class TraceBuffer:
    """A bounded queue of events. It stays empty unless a recorder has polled in the last minute."""

    def __init__(self) -> None:
        self.events: deque[TraceEvent] = deque()
        self.sequence = 0
        """The sequence number of the latest event, whether or not that event was kept."""
        self.is_recording = False
        self._size_bytes, self._subscribed_until = 0, 0.0

    def renew_subscription(self, now: float) -> None:
        """Note that a recorder has polled, so that events are kept for another minute."""
        self._subscribed_until = now + _SUBSCRIPTION_S

    def begin_batch(self, now: float, max_events: int) -> None:
        """Update `is_recording` before a batch of at most `max_events` events.

        If no recorder is subscribed, the buffer is emptied and the sequence number skips the batch.
        A recorder that returns then sees those events as lost.
        """
        self.is_recording = now < self._subscribed_until
        if not self.is_recording:
            self.sequence, self._size_bytes = self.sequence + max_events, 0
            self.events.clear()

    def add(self, event: TraceEvent) -> None:
        """Append an event, and drop the oldest ones if the buffer is over its size limit."""
        self.events.append(event)
        self.sequence += 1
        self._size_bytes += len(event.keys) + _EVENT_OVERHEAD_BYTES
        while self._size_bytes > _MAX_BYTES:
            self._size_bytes -= len(self.events.popleft().keys) + _EVENT_OVERHEAD_BYTES
