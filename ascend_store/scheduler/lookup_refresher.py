"""Refreshes the lookups of the requests that the engine will admit next."""

from collections import OrderedDict
from itertools import islice

from ascend_store.scheduler.pending_lookup import PendingLookup

LOOKAHEAD = 32
"""The number of requests at the front of the queue whose lookups are refreshed in any case."""


class LookupRefresher:
    """Keeps the lookups at the front of the engine's queue fresh, so that admitting a request does
    not block on a round trip to the node. A refresh also delays the eviction of the found pages.

    The front is taken to be the oldest requests. If the engine admits another request first, that
    request's `PendingLookup.poll` refreshes the lookup itself.
    """

    def __init__(self) -> None:
        self._queue: OrderedDict[str, PendingLookup] = OrderedDict()
        self._num_removed = 0
        """How many requests have left the queue since the last `step`."""

    def add(self, request_id: str, lookup: PendingLookup) -> None:
        """Follow a waiting request's lookup, until `remove` is called."""
        self._queue[request_id] = lookup

    def remove(self, request_id: str) -> None:
        """Forget a request's lookup, which must not be sent again."""
        if self._queue.pop(request_id, None) is not None:
            self._num_removed += 1

    def step(self, now: float) -> None:
        """Send the refreshes that are due, without waiting for a reply. Call this in each step.

        A step sends about twice as many as it has admitted requests. That keeps ahead of the
        admissions, at a cost that does not depend on the queue's length.
        """
        budget, self._num_removed = 1 + 2 * self._num_removed, 0
        for lookup in islice(self._queue.values(), max(LOOKAHEAD, budget)):
            budget -= lookup.refresh(now)
            if not budget:
                break
