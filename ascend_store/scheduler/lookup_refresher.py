"""Refreshes the lookups of the requests that the engine will admit next."""

from collections import OrderedDict
from itertools import islice

from ascend_store.protocol.clients import LookupClient
from ascend_store.scheduler.pending_lookup import PendingLookup

LOOKAHEAD = 16
"""The number of requests at the front of the queue whose lookups are always kept fresh."""


class LookupRefresher:
    """Keeps the lookups at the front of the engine's queue fresh, so that admitting a request does
    not block on a round trip to the node. A refresh also delays the eviction of the found pages.

    The front is taken to be the oldest requests. If the engine admits another request first, that
    request's `PendingLookup.poll` refreshes the lookup itself.
    """

    def __init__(self, pool: LookupClient) -> None:
        self._pool = pool
        self._queue: OrderedDict[str, PendingLookup] = OrderedDict()
        self._num_removed = 0
        """How many requests have left the queue since the last `step`."""
        self._budget = 1
        """The most lookups that the next batch may refresh."""

    def add(self, request_id: str, lookup: PendingLookup) -> None:
        """Follow a waiting request's lookup, until `remove` is called."""
        self._queue[request_id] = lookup

    def remove(self, request_id: str) -> None:
        """Forget a request's lookup, which must not be sent again."""
        if self._queue.pop(request_id, None) is not None:
            self._num_removed += 1

    def step(self, now: float) -> None:
        """Send the refreshes that are due, without waiting for a reply. Call this in each step.

        Waking the node costs more than a lookup. So nothing is sent until a lookup near the front
        is stale, and then twice as many requests are refreshed in one batch. The batch is limited
        to about twice the number of admissions since the last one, so its cost does not depend on
        the queue's length.
        """
        num_near = max(LOOKAHEAD, 2 * self._num_removed)
        self._budget += 2 * self._num_removed
        self._num_removed = 0
        lookups = self._queue.values()
        if not any(lookup.is_stale(now) for lookup in islice(lookups, num_near)):
            return
        budget, self._budget = self._budget, 1
        with self._pool.batch():
            for lookup in islice(lookups, 2 * num_near):
                budget -= lookup.refresh(now)
                if not budget:
                    break
