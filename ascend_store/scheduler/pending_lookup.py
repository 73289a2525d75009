"""One request's lookup, from the request's arrival until the engine admits it."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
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
"""How long the scheduler blocks for the node's reply to a lookup or a reservation. Without this
wait, the request would be put off to the next engine step, which usually takes longer.
"""
FRESH_S = 1.0
"""The TTL of a lookup's result. A request that is still queued then is looked up again."""
OUTDATED_FAILURE_S = 2 * FRESH_S
"""The age at which a lookup's failure no longer says anything about the state of the pool. The
lookups that are refreshed after each `FRESH_S` do not reach that age.
"""
_MARGIN_S = 0.05
"""The time by which recomputing a stored prefix must beat fetching it, for the scheduler to choose
recomputing. The margin exists because computing also takes the device from other requests.
"""


class ReservationStatus(Enum):
    """The state of a reservation, in which the node protects a hit's pages from eviction."""

    PENDING = auto()
    GRANTED = auto()
    FAILED = auto()


class _Reservation(NamedTuple):
    ticket: int
    keys: list[bytes]
    asked_at: float


class PendingLookup:
    """The lookup of one request that is waiting for admission.

    The constructor sends the lookup to the node. The scheduler then calls `poll` until a result is
    ready, and `choose_hit` to turn the result into a hit. It must end the lookup with `close`.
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
        announced_salt: bytes = b"",
    ) -> None:
        """Send the lookup.

        `on_control` receives each result's namespace, epoch and mode, and must update `control`.
        `announced_salt` is that attribute of the request's previous lookup, if it had one.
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
        """Why the node gave no result or did not reserve the hit, or None if neither has failed."""
        self.num_seen_tokens: int | None = None
        """The node's estimate of how many leading tokens an earlier prompt shared with this one.
        A refresh does not set it, since that would match the request's own first lookup.
        """
        self.announced_salt = announced_salt
        """The salt of the keys under which the node has been sent this request, or empty. Further
        lookups of keys with that salt are refreshes, from which the node learns nothing.
        """
        self.farthest = Tier.BACKEND
        """The farthest tier that the last `choose_hit` allowed. Pages beyond it were too slow to
        fetch, so `stored` treats them as absent and the request saves them again.
        """
        self.declined: Hit | None = None
        """The longer hit that the last `choose_hit` declined to fetch, or None."""
        self.declined_reason = Reason.TOO_SLOW
        """Why `declined` was declined: its tier is slow or busy, or the node has no room for it."""
        self.takes_any_tier = False
        """Whether to take the longest hit, however slow its tier is."""
        self.queue_s = 0.0
        """How long the hit's reservation or load may queue for a busy tier."""
        self.asked_at = self._waits_until = now
        self._ticket: int | None = None
        self._is_refresh = False
        self._reservation: _Reservation | None = None
        self._may_await_retry = True
        """Whether the request may still wait for a second lookup, in place of an outdated failure.
        It does so only once, so that a pool which keeps failing cannot keep delaying it.
        """
        self._send(now)

    @property
    def is_in_flight(self) -> bool:
        return self._ticket is not None

    def is_awaited(self, now: float) -> bool:
        """Return whether `poll` would return False without blocking, unless the reply has arrived
        since the client last read its socket. Unlike `poll`, this does no I/O.
        """
        if self.result is not None or self._ticket is None:
            return False
        return self._pool.is_pending(self._ticket, self._waits_until - now)

    def is_stale(self, now: float) -> bool:
        """Return whether the lookup was last sent more than `FRESH_S` ago."""
        return now > self.asked_at + FRESH_S

    def refresh(self, now: float) -> bool:
        """Send the lookup again if its result is older than `FRESH_S`, and return whether it was
        sent. This never blocks, and `poll` does not block for the reply either.
        """
        if not self.is_stale(now):
            return False
        self._receive(now)
        if self._ticket is not None or self._control.is_behind(self.chain.scope):
            return False
        self._send(now, wait_s=0)
        return True

    def repeat(self, now: float) -> None:
        """Send the lookup again, to find pages that a prefill engine is still saving. `poll` does
        not block for the reply to a repeated lookup.
        """
        self._send(now, wait_s=0, is_repeat=True)

    def poll(self, now: float) -> bool:
        """Receive the node's reply, and return whether `choose_hit` may be called.

        The lookup is sent again if its result is older than `FRESH_S`, or if its namespace has been
        invalidated. This blocks for up to `BRIEF_WAIT_S` after each send. Until the reply comes,
        the previous result stands.

        A lookup that has failed counts as ready, and gives no hit. But if it failed longer than
        `OUTDATED_FAILURE_S` ago, the request waits for the new reply, as a new request would.
        """
        self._receive(now)
        if self._ticket is None and self.is_stale(now):
            self._send(now)
            self._receive(now)
        if self._ticket is not None and self._may_await_retry and self._has_outdated_failure(now):
            self.result, self._may_await_retry = None, False
        if self._control.is_behind(self.chain.scope):
            self._restart_at_current_epoch(now)
            self._receive(now)
        return self.result is not None and not self._control.is_behind(self.chain.scope)

    def choose_hit(self, num_local: int) -> Hit:
        """Return the best hit in the latest result. Call this after `poll` has returned True.

        `num_local` is the engine's own hit, in tokens. This does no I/O. It records its choice in
        `farthest`, `declined` and `declined_reason`, which describe it until the next call.
        """
        result, farthest, declined = self.result, Tier.BACKEND, None
        if result is None or self.error is not None:
            hit = Hit(num_local, 0)
        else:
            hit = longest = self._hit_within(farthest, result, num_local)
            if result.speeds and longest.position > num_local and not self.takes_any_tier:
                hit, within, reason = self._best_to_fetch(longest, result, num_local)
                if within is not Tier.BACKEND:
                    declined, self.declined_reason = longest, reason
                if reason is Reason.TOO_SLOW:
                    farthest = within
        self.farthest, self.declined = farthest, declined
        return hit

    def reserve(self, hit: Hit, num_local: int, now: float) -> ReservationStatus:
        """Ask the node for a read lease on a hit's pages, so that they stay in memory until
        `close`.

        Call this again while it returns `PENDING`. After `FAILED`, `error` has the reason.
        """
        runs = [run.pages(0) for run in self._runs(hit, num_local)]
        keys = [run.keys for run in runs]
        try:
            if self.chain.shards.spans_nodes:
                raise PoolError(Reason.NOT_HELD)  # the scheduler is connected to only one of them
            if self._reservation is None or self._reservation.keys != keys:
                self._drop_reservation()
                self._reservation = _Reservation(self._pool.reserve(runs, self.queue_s), keys, now)
            ticket, _, asked_at = self._reservation
            if self._pool.poll_reservation(ticket, asked_at + BRIEF_WAIT_S - now):
                return ReservationStatus.GRANTED
            return ReservationStatus.PENDING
        except PoolError as error:
            self.error = error.reason
        self._drop_reservation()
        return ReservationStatus.FAILED

    def farthest_page(self, hit: Hit, num_local: int) -> PageRun | None:
        """Return the first of the hit's pages that lie in the farthest tier that the hit uses, as a
        run of one page. Return None if the whole hit is in memory.
        """
        runs = self._runs(hit, num_local)
        tier = max(b"".join(run.tiers for run in runs), default=0)
        for run in runs:
            if (index := run.tiers.find(tier)) >= 0:
                return run.pages(0).sliced(index, index + 1)
        return None

    def stored(self, for_other_hosts: bool) -> LookupResult:
        """Return a `LookupResult` with a 1 for each page that the request need not save, because
        the pool has it in a tier that is fast enough to load from. Call this after `choose_hit`.

        Set `for_other_hosts` if the pages are for a decode engine, which cannot read this host's
        disk. If any page is on the disk, only the pages in memory then count as stored.
        """
        result = self.result
        if result is None or self.error is not None:
            return LookupResult()
        if for_other_hosts and Tier.DISK in result.prefix + result.checkpoints:
            return result.within(Tier.MEMORY)  # other hosts cannot read this host's disk
        return result.within(self.farthest)

    def close(self) -> None:
        self._drop_ticket()
        self._drop_reservation()

    def _has_outdated_failure(self, now: float) -> bool:
        """Return whether the node or a tier failed to answer the last lookup, some time ago."""
        if self.result is None or not (self.error or self.result.error):
            return False
        return now > self.result_asked_at + OUTDATED_FAILURE_S

    def _hit_within(self, farthest: Tier, result: LookupResult, num_local: int) -> Hit:
        return find_hit(self.chain.spec, result.within(farthest), self.num_tokens, num_local)

    def _best_to_fetch(
        self, longest: Hit, result: LookupResult, num_local: int
    ) -> tuple[Hit, Tier, Reason]:
        """Return the hit to load, the farthest tier that it may use, and the miss reason for the
        part of `longest` that it leaves out.
        """
        runs = self._runs(longest, num_local)
        if not all(result.can_fetch(run.plan.shapes[0].size_bytes) for run in runs if run.tiers):
            in_memory = self._hit_within(Tier.MEMORY, result, num_local)
            return in_memory, Tier.MEMORY, result.no_room_reason
        hit, farthest = self._quickest(longest, runs, result, num_local, result.queued_bytes)
        if farthest is not Tier.BACKEND and result.queued_bytes:
            _, farthest_if_idle = self._quickest(longest, runs, result, num_local, {})
            if farthest_if_idle > farthest:
                return hit, farthest, Reason.TIER_BUSY
        return hit, farthest, Reason.TOO_SLOW

    def _quickest(
        self,
        longest: Hit,
        runs: Sequence[PageCopy],
        result: LookupResult,
        num_local: int,
        queued_bytes: Mapping[Tier, Sequence[int]],
    ) -> tuple[Hit, Tier]:
        """Return the hit that gives the lowest TTFT, and the farthest tier that it may use.

        The candidates are `longest`, whose pages are `runs`, the hit without the backend, and the
        hit from memory alone. Each costs the time to fetch its pages beside the loads of
        `queued_bytes`, plus the time to compute the tokens that it lacks.
        """
        best, farthest = longest, Tier.BACKEND
        best_s = fetch_time_s(runs, result.speeds, queued_bytes)
        for tier in (Tier.DISK, Tier.MEMORY):
            if best_s <= _MARGIN_S:
                break
            hit = self._hit_within(tier, result, num_local)
            cost_s = _MARGIN_S + self._prefill_rate.compute_time_s(longest.position - hit.position)
            if hit.position > num_local:
                cost_s += fetch_time_s(self._runs(hit, num_local), result.speeds, queued_bytes)
            if cost_s < best_s:
                best, farthest, best_s = hit, tier, cost_s
        return best, farthest

    def _runs(self, hit: Hit, num_local: int) -> tuple[PageCopy, ...]:
        result = self.result or LookupResult()
        return self.chain.load_copies(hit, num_local, placeholder_blocks, result)

    def _restart_at_current_epoch(self, now: float) -> None:
        """Discard the result and any reservation, and look up the keys of the latest epoch."""
        self.close()
        self.result = self.num_seen_tokens = None
        old = self.chain
        self.chain = HashChain(old.spec, old.shards, self._control.current(old.scope), old.hashes)
        self._send(now)

    def _send(self, now: float, wait_s: float = BRIEF_WAIT_S, is_repeat: bool = False) -> None:
        """Send the lookup. For the next `wait_s`, `_receive` blocks for the reply."""
        self.asked_at, self._waits_until = now, now + wait_s
        self._is_refresh = self.announced_salt == self.chain.scope.prefix
        request = self.chain.lookup_request(
            self.chain.shards.layout_entry,
            self.num_tokens,
            spans_nodes=self.chain.shards.spans_nodes,
            request_id=self._request_id,
            is_repeat=is_repeat,
            is_refresh=self._is_refresh,
        )
        try:
            self._ticket = self._pool.start_lookup(request)
        except PoolError as error:
            self._fail(error.reason)
        else:
            if not is_repeat:
                self.announced_salt = self.chain.scope.prefix

    def _receive(self, now: float) -> None:
        if self._ticket is None:
            return
        try:
            result = self._pool.poll_lookup(self._ticket, self._waits_until - now)
        except PoolError as error:
            self._fail(error.reason)
        else:
            if result is None:
                return
            self.result, self.error, self.result_asked_at = result, None, self.asked_at
            self._on_control(self.chain.scope.namespace.id, result.epoch, result.mode)
            if self.num_seen_tokens is None and not self._is_refresh:
                self.num_seen_tokens = result.num_seen * self.chain.spec.alignment
        self._drop_ticket()

    def _fail(self, reason: Reason) -> None:
        self.result, self.error, self.result_asked_at = LookupResult(), reason, self.asked_at
        if reason is Reason.NODE_DOWN:
            self.announced_salt = b""  # The next node will not know of this request.

    def _drop_ticket(self) -> None:
        if self._ticket is not None:
            self._pool.end_ticket(self._ticket)
            self._ticket = None

    def _drop_reservation(self) -> None:
        if self._reservation is not None:
            self._pool.end_ticket(self._reservation.ticket)
            self._reservation = None
