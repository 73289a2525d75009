"""One request's lookup, from the request's arrival until the engine admits it."""

from collections.abc import Callable
from typing import NamedTuple

from ascend_store.core.hit_rule import Hit, find_hit
from ascend_store.core.jobs import PageCopy
from ascend_store.core.keys import HashChain, placeholder_blocks
from ascend_store.core.lookup import LookupResult
from ascend_store.core.pages import PageRun, Tier
from ascend_store.core.reasons import Mode, PoolError, Reason
from ascend_store.protocol.clients import LookupClient
from ascend_store.scheduler.control_state import ControlState
from ascend_store.scheduler.prefill_rate import PrefillRateEstimator, fetch_time_s

BRIEF_WAIT_S = 0.01
"""How long the scheduler blocks for a result. Skipping a step would delay the request more."""
FRESH_S = 1.0
"""The TTL of a lookup's result. A request that is still queued then is looked up again."""
_MARGIN_S = 0.05
"""Computing must beat loading by this much, since it also takes the device from other requests."""


class _Reservation(NamedTuple):
    ticket: int
    keys: list[bytes]
    asked_at: float


class PendingLookup:
    """Sends a lookup when it is made, and turns the latest result into a hit on demand.

    Its owner must end it with `close`.
    """

    def __init__(
        self,
        chain: HashChain,
        request_id: str,
        num_tokens: int,
        *,
        pool: LookupClient,
        prefill_rate: PrefillRateEstimator,
        control: ControlState,
        on_control: Callable[[str, int, Mode], None],
        now: float,
    ) -> None:
        """Send the lookup.

        `on_control` receives each result's namespace, epoch and mode, and must update `control`.
        """
        self.chain = chain
        self.num_tokens = num_tokens
        self._request_id = request_id
        self._pool = pool
        self._prefill_rate = prefill_rate
        self._control = control
        self._on_control = on_control
        self.result: LookupResult | None = None
        self.result_asked_at = now
        """The time at which the lookup that returned `result` was sent."""
        self.error: Reason | None = None
        """Why the node gave no result, or did not reserve the hit."""
        self.num_seen_tokens: int | None = None
        """How many tokens an earlier prompt shared with this one. It is from the first result."""
        self.farthest = Tier.BACKEND
        """The farthest tier that the latest result of `hit` may use."""
        self.declined: Hit | None = None
        """A longer hit than `hit` returned, which was declined as too slow to fetch."""
        self.takes_any_tier = False
        """Whether to take the longest hit, however slow its tier is."""
        self.asked_at = self._waits_until = now
        self._ticket: int | None = None
        self._reservation: _Reservation | None = None
        self._send(now)

    @property
    def is_in_flight(self) -> bool:
        return self._ticket is not None

    def repeat(self, now: float) -> None:
        """Resend the lookup, for pages that are still being saved. No step blocks for it."""
        self._send(now, is_repeat=True)

    def hit(self, num_local: int, now: float) -> Hit | None:
        """Return the best hit, or None until the node has replied or failed to.

        The lookup is sent again if its result has grown old, or its epoch was invalidated.
        """
        self._receive(now)
        if self._ticket is None and now > self.asked_at + FRESH_S:
            self._send(now)
            self._receive(now)
        if self._control.is_behind(self.chain.scope):
            self.close()
            self.result = self.num_seen_tokens = None
            old = self.chain
            scope = self._control.current(old.scope)
            self.chain = HashChain(old.spec, old.shards, scope, old.hashes)
            self._send(now)
            self._receive(now)
        if self.result is None or self._control.is_behind(self.chain.scope):
            return None
        self.farthest, self.declined = Tier.BACKEND, None
        if self.error is not None:
            return Hit(num_local, 0)
        hit = self._hit_within(Tier.BACKEND, self.result, num_local)
        if self.result.speeds and hit.position > num_local and not self.takes_any_tier:
            return self._quickest(hit, self.result, num_local)
        return hit

    def reserve(self, hit: Hit, num_local: int, now: float) -> bool | None:
        """Take a read lease on a hit's pages, which keeps them in memory until `close`.

        Return whether that succeeded, or None until the node has replied.
        """
        runs = [run.pages(0) for run in self._runs(hit, num_local)]
        keys = [run.keys for run in runs]
        try:
            if self.chain.shards.spans_nodes:
                raise PoolError(Reason.NOT_HELD)  # the scheduler is connected to only one of them
            if self._reservation is None or self._reservation.keys != keys:
                self._drop_reservation()
                self._reservation = _Reservation(self._pool.reserve(runs), keys, now)
            ticket, _, asked_at = self._reservation
            return self._pool.poll_reservation(ticket, asked_at + BRIEF_WAIT_S - now) or None
        except PoolError as error:
            self.error = error.reason
        self._drop_reservation()
        return False

    def farthest_page(self, hit: Hit, num_local: int) -> PageRun | None:
        """Return the hit's first page in its farthest tier, or None if all are in memory."""
        runs = self._runs(hit, num_local)
        tier = max(b"".join(run.tiers for run in runs), default=0)
        for run in runs:
            if (index := run.tiers.find(tier)) >= 0:
                return run.pages(0).sliced(index, index + 1)
        return None

    def stored(self, for_other_hosts: bool) -> LookupResult:
        """Return a result with a 1 for each page that need not be saved again."""
        result = self.result
        if result is None or self.error is not None:
            return LookupResult()
        if for_other_hosts and Tier.DISK in result.prefix + result.checkpoints:
            return result.within(Tier.MEMORY)  # other hosts cannot read this host's disk
        return result.within(self.farthest)

    def close(self) -> None:
        self._drop_ticket()
        self._drop_reservation()

    def _hit_within(self, farthest: Tier, result: LookupResult, num_local: int) -> Hit:
        return find_hit(self.chain.spec, result.within(farthest), self.num_tokens, num_local)

    def _quickest(self, longest: Hit, result: LookupResult, num_local: int) -> Hit:
        """Return the hit without its farthest tiers, if computing what they add is quicker."""
        best, best_s = longest, fetch_time_s(self._runs(longest, num_local), result.speeds)
        for tier in (Tier.DISK, Tier.MEMORY):
            if best_s <= _MARGIN_S:
                break
            hit = self._hit_within(tier, result, num_local)
            cost_s = _MARGIN_S + self._prefill_rate.compute_time_s(longest.position - hit.position)
            if hit.position > num_local:
                cost_s += fetch_time_s(self._runs(hit, num_local), result.speeds)
            if cost_s < best_s:
                best, best_s = hit, cost_s
                self.farthest, self.declined = tier, longest
        return best

    def _runs(self, hit: Hit, num_local: int) -> tuple[PageCopy, ...]:
        result = self.result or LookupResult()
        return self.chain.load_runs(hit, num_local, placeholder_blocks, result)

    def _send(self, now: float, is_repeat: bool = False) -> None:
        self.asked_at = now
        self._waits_until = now if is_repeat else now + BRIEF_WAIT_S
        request = self.chain.lookup_request(
            self.chain.shards.layout_entry,
            self.num_tokens,
            spans_nodes=self.chain.shards.spans_nodes,
            request_id=self._request_id,
            is_repeat=is_repeat,
        )
        try:
            self._ticket = self._pool.start_lookup(request)
        except PoolError as error:
            self.result, self.error = LookupResult(), error.reason

    def _receive(self, now: float) -> None:
        if self._ticket is None:
            return
        try:
            result = self._pool.poll_lookup(self._ticket, self._waits_until - now)
        except PoolError as error:
            self.result, self.error = LookupResult(), error.reason
        else:
            if result is None:
                return
            self.result, self.error, self.result_asked_at = result, None, self.asked_at
            self._on_control(self.chain.scope.namespace.id, result.epoch, result.mode)
            if self.num_seen_tokens is None:
                self.num_seen_tokens = result.num_seen * self.chain.spec.alignment
        self._drop_ticket()

    def _drop_ticket(self) -> None:
        if self._ticket is not None:
            self._pool.end_ticket(self._ticket)
            self._ticket = None

    def _drop_reservation(self) -> None:
        if self._reservation is not None:
            self._pool.end_ticket(self._reservation.ticket)
            self._reservation = None
