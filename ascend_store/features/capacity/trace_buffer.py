"""Buffers the node's latest request events until `ascend-store record` fetches them."""

from collections import deque
from typing import NamedTuple

from ascend_store.features.capacity.hit_rate_estimator import PageSizes
from ascend_store.protocol.answers import Answer

_MAX_BYTES, _EVENT_OVERHEAD_BYTES = 32 << 20, 256
_SUBSCRIPTION_S = 60.0


class TraceEvent(NamedTuple):
    """One event in a request's life, as `ascend-store record` receives it.

    There are four kinds: the request's first lookup (its arrival), the engine's report that it has
    scheduled the request (its admission), a save of pages that the request has generated, and the
    engine's report of its answer (its end).
    """

    request_id: int
    keys: bytes = b""
    """The concatenated keys of the request's prompt, or of the pages that it has generated. Each
    page has `keys_per_page` keys, of which the last is the full page's.
    """
    keys_per_page: int = 1
    local_tokens: int = 0
    """How many of the prompt's tokens the engine had in its own prefix cache. Only the event for a
    request's admission sets this.
    """
    arrival: tuple[float, int, PageSizes] | None = None
    """The Unix time of the request's first lookup, its prompt's length in tokens, and its model's
    page sizes. This is None in the request's later events.
    """
    end: tuple[float, Answer] | None = None
    """The Unix time at which the engine reported the request's answer, and that answer."""


class TraceBuffer:
    """Holds the latest events of the node's requests, up to a size limit, for `ascend-store
    record`. It stays empty unless that command has polled the node in the last minute.
    """

    def __init__(self) -> None:
        self.events: deque[TraceEvent] = deque()
        self.sequence = 0
        """The number of the latest event. It also advances while events are not being buffered, so
        that a reader can tell from the gap that it has missed some.
        """
        self.is_recording = False
        self._size_bytes, self._subscribed_until = 0, 0.0

    def renew_subscription(self, now: float) -> None:
        """Record that `ascend-store record` has polled the node, so that events are buffered for
        another minute.
        """
        self._subscribed_until = now + _SUBSCRIPTION_S

    def begin_batch(self, now: float, max_events: int) -> None:
        """Set `is_recording`, which decides whether the events that the caller is about to process
        will be buffered. There are at most `max_events` of them.

        They are buffered only if `ascend-store record` has polled in the last minute. Otherwise the
        buffer is emptied and the sequence number advances by `max_events`, so that the command sees
        that events were lost if it polls again.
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
