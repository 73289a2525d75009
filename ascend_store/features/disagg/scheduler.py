"""The state that an engine's prefill/decode transfers share.

A transfer moves a request from a prefill engine to a decode engine in the pool's ordinary pages.
The prefill engine makes a `PrefillTransfer`, whose `TransferParams` travel with the request. The
decode engine makes a `DecodeWait` from them.

One API call can be many requests: one for each prompt of a list, times one for each of `n` samples.
These requests form a `PromptBatch`. The call's response is sent only when the last of them has
finished, so the prefill engine holds the pages of all of them until then. The response has room for
only one prompt's `TransferParams`, so the decode requests for the other prompts work out for
themselves which pages will come.
"""

import logging
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple, Protocol

from ascend_store.core.pages import PageRun
from ascend_store.features.disagg.params import BatchPosition, hold_name

logger = logging.getLogger(__name__)

_MAX_BACKOFF_STEPS = 6
_MAX_SENDERS = 1024
_MAX_WARNINGS = 64
ANY_SENDER, NO_SENDER = "any", "none"
"""A decode engine tracks timeouts for each prefill engine, by the id in `TransferParams.sender`.
These two ids are used for requests without such params: `ANY_SENDER` if the request is marked as
coming from a prefill engine, and `NO_SENDER` if it is not.
"""


@dataclass(eq=False)
class PromptBatch:
    """The requests of one API call that have reached this prefill engine."""

    id: str = field(default_factory=lambda: secrets.token_hex(16))
    arrived: set[BatchPosition] = field(default_factory=set)
    num_running: int = 0
    held: set[str] = field(default_factory=set)
    """For each finished request of this API call whose pages the node is holding, the name that
    `pages_name` gives those pages.
    """
    finished_at: float = inf
    """When a request of the batch last finished."""


class HoldClient(Protocol):
    """The calls with which a P/D transfer creates, renews and releases its holds on the node.
    `LookupClient` implements them, and documents `create_hold` and `release_hold`.
    """

    def create_hold(self, name: str, runs: Sequence[PageRun], seconds: float) -> bool: ...

    def renew_hold(self, name: str, seconds: float) -> None:
        """Reset the TTL of the holds with this name. A hold that has ended stays ended."""

    def release_hold(self, name: str) -> None: ...


class _Timeouts(NamedTuple):
    """How many of a decode engine's waits for one prefill engine's pages have timed out in a row,
    and when the last of them did.
    """

    number: int = 0
    last_at: float = -inf


class DisaggScheduler:
    """The state that all P/D transfers of one engine share.

    On a prefill engine, it groups requests by API call and renews the holds on their pages. On a
    decode engine, it counts the requests that wait for each hold, and backs off from a prefill
    engine whose pages do not arrive.
    """

    def __init__(self, pool: HoldClient, timeout_s: float, clock: Callable[[], float]) -> None:
        self.pool, self.timeout_s, self.clock = pool, timeout_s, clock
        self.sender = secrets.token_hex(16)
        self._timeouts: dict[str, _Timeouts] = {}
        self._warned: set[tuple[object, ...]] = set()
        self._batches: dict[str, PromptBatch] = {}
        self._next_renewal = -inf
        self._num_readers: Counter[tuple[str, str]] = Counter()

    def join_batch(self, position: BatchPosition) -> PromptBatch:
        """Add a request to its API call's batch, and return the batch.

        A client may reuse an API call's id. So if the batch with that id already has a request with
        the same prompt index and sample index, this request starts a new batch.
        """
        batch = self._batches.get(position.call_id)
        if batch is None or position in batch.arrived:
            batch = self._batches[position.call_id] = PromptBatch()
        batch.arrived.add(position)
        batch.num_running += 1
        return batch

    def renew_batches(self) -> None:
        """For each API call that still has running requests, renew the holds on the pages of its
        finished requests, because no decode engine can read them before the call has responded. The
        engine calls this in every step, but it acts only four times per `timeout_s`.

        A call with no running request is forgotten only after `timeout_s`, when its holds expire,
        because its first request can finish before its second arrives.
        """
        if (now := self.clock()) < self._next_renewal:
            return
        self._next_renewal = now + self.timeout_s / 4
        for call_id, batch in list(self._batches.items()):
            if batch.num_running:
                self.renew(batch)
            elif now > batch.finished_at + self.timeout_s:
                del self._batches[call_id]

    def renew(self, batch: PromptBatch) -> None:
        """Restart the TTL of the holds on the pages of one API call's finished requests."""
        for name in batch.held:
            self.pool.renew_hold(hold_name(name, batch.id), self.timeout_s)

    def add_reader(self, call_id: str, hold: str) -> None:
        """Record that one more request of this API call is waiting to read the pages of the hold
        named `hold`. The hold is released when `remove_reader` has been called for each such
        request.
        """
        self._num_readers[call_id, hold] += 1

    def remove_reader(self, call_id: str, hold: str) -> None:
        """Record that one request of this API call no longer needs the pages of `hold`, and release
        the hold if no other request of the call does. Requests with equal prompts share one hold.
        """
        self._num_readers[call_id, hold] -= 1
        if not self._num_readers[call_id, hold]:
            del self._num_readers[call_id, hold]
            self.pool.release_hold(hold)

    def is_backing_off(self, sender: str) -> bool:
        """Return whether requests should skip waiting for pages from the prefill engine `sender`,
        because recent waits for its pages have timed out.

        After n timeouts in a row, waits are skipped for (2^(n-1) - 1) * `timeout_s`. This backoff
        is needed because timeouts are the only sign that two engines share no node and no backend,
        so that the pages can never arrive.
        """
        number, last_at = self._timeouts.get(sender, _Timeouts())
        return number > 0 and self.clock() < last_at + (2 ** (number - 1) - 1) * self.timeout_s

    def on_pages_arrived(self, sender: str) -> None:
        """Record that pages from the prefill engine `sender` have arrived. This clears its count of
        timeouts, so that requests wait for its pages again.
        """
        self._timeouts.pop(sender, None)

    def on_wait_timed_out(self, sender: str, since: float) -> None:
        """Record that a request, which began to wait at `since`, has timed out waiting for pages
        from the prefill engine `sender`. This lengthens the backoff from that engine. Waits that
        overlap in time count as one.
        """
        number, last_at = self._timeouts.get(sender, _Timeouts())
        if since < last_at:
            return
        self._timeouts[sender] = _Timeouts(min(number + 1, _MAX_BACKOFF_STEPS), self.clock())
        if len(self._timeouts) > _MAX_SENDERS:
            del self._timeouts[next(iter(self._timeouts))]
        if number == 1 and sender != NO_SENDER:
            self.warn(
                "a prefill engine's pages have timed out twice in a row (handover_timeout is %gs), "
                "so most requests will stop waiting until a transfer succeeds. The engines must "
                "share a namespace, and a node or a backend: run `ascend-store doctor`",
                self.timeout_s,
            )

    def warn(self, text: str, *values: object) -> None:
        """Log a warning, unless the same text has been logged with the same values. At most
        `_MAX_WARNINGS` are ever logged, because the values come from clients' requests.
        """
        if len(self._warned) < _MAX_WARNINGS and (text, *values) not in self._warned:
            self._warned.add((text, *values))
            logger.warning(text, *values)
