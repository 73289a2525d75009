"""The table of calls that were sent to a peer and have no reply yet."""

import itertools
from collections.abc import Iterator, ValuesView
from math import inf
from typing import Generic, TypeVar

T = TypeVar("T")


class PendingCalls(Generic[T]):
    """Gives each call an id, and keeps the call until its reply comes.

    A call is whatever its owner needs to handle the reply: a callback, a future or a request. The
    table does no I/O and reads no clock. It is not thread-safe.
    """

    def __init__(self, ids: Iterator[int] | None = None) -> None:
        """Create an empty table. Tables that are given the same `ids` never use the same id."""
        self._ids = itertools.count(1) if ids is None else ids
        self._calls: dict[int, T] = {}
        # The send time and the timeout of each id that awaits a reply, cancelled or not.
        self._timing: dict[int, tuple[float, float]] = {}

    def __len__(self) -> int:
        """Return how many replies the peer owes, including those to cancelled calls."""
        return len(self._timing)

    def add(self, call: T, now: float = 0.0, timeout_s: float = inf) -> int:
        """Store a call that is about to be sent, and return a new id, which the caller puts in the
        message so that the reply can be matched to it. The call times out `timeout_s` after `now`.
        """
        call_id = next(self._ids)
        self._calls[call_id] = call
        self._timing[call_id] = (now, timeout_s)
        return call_id

    def get(self, call_id: int) -> T | None:
        """Return the call, or None if the id is unknown or the call is cancelled."""
        return self._calls.get(call_id)

    def values(self) -> ValuesView[T]:
        """Return a live view of the calls that are not cancelled, oldest first."""
        return self._calls.values()

    def pop(self, call_id: int) -> T | None:
        """Remove the id and return its call, or None if it is unknown or was cancelled."""
        self._timing.pop(call_id, None)
        return self._calls.pop(call_id, None)

    def cancel(self, call_id: int) -> None:
        """Forget the call, so that `get` and `pop` return None for it. Its id still counts as
        awaiting a reply, and can still time out, until `pop` is called.
        """
        self._calls.pop(call_id, None)

    def pop_all(self) -> Iterator[T]:
        """Remove and yield the calls one at a time, oldest first, so that the caller can fail each.

        While the caller handles one call, the later ones are still in the table.
        """
        while self._timing:
            call = self.pop(next(iter(self._timing)))
            if call is not None:
                yield call

    def oldest_sent_at(self) -> float:
        """Return the earliest send time of a call, or infinity if the table is empty."""
        return min((sent_at for sent_at, _ in self._timing.values()), default=inf)

    def next_deadline(self, peer_ready_at: float = -inf) -> float:
        """Return the earliest time at which a call times out, or infinity if none can.

        `peer_ready_at` is when the peer became able to answer. For a call that was sent earlier,
        the timeout counts from `peer_ready_at`, so that the peer's startup does not count against
        it.
        """
        deadlines = (
            max(sent_at, peer_ready_at) + timeout_s for sent_at, timeout_s in self._timing.values()
        )
        return min(deadlines, default=inf)

    def clear_deadlines(self) -> None:
        """Keep the calls that are in the table from timing out. Later calls are not affected."""
        self._timing = {call_id: (sent_at, inf) for call_id, (sent_at, _) in self._timing.items()}
