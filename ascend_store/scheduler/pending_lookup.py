"""One request's questions to the pool, from its arrival until the engine admits it."""

from ascend_store.core.hit_rule import Hit, LookupResult, find_hit
from ascend_store.core.jobs import PageCopy
from ascend_store.core.keys import HashChain
from ascend_store.core.pages import PageRun, Tier
from ascend_store.core.reasons import PoolError, Reason
from ascend_store.protocol.clients import MAX_REQUEST_CHARS, LookupClient
from ascend_store.scheduler.control_state import ControlState
from ascend_store.scheduler.prefill_rate import PrefillRateEstimator, fetching_s

BRIEF_WAIT_S = 0.01
"""Letting a step pass costs a request more than waiting this long for a healthy node."""
FRESH_S = 1.0
"""A request that has queued for longer asks again: pages have come and gone meanwhile."""
_MARGIN_S = 0.05
"""Computing must win by this much. It also takes the device from other requests."""


class PendingLookup:
    def __init__(
        self,
        pool: LookupClient,
        pace: PrefillRateEstimator,
        standing: ControlState,
        chain: HashChain,
        request_id: str,
        num_tokens: int,
        now: float,
    ) -> None:
        self._standing, self._request_id = standing, request_id[:MAX_REQUEST_CHARS]
        self._pool, self._pace, self.chain, self.num_tokens = pool, pace, chain, num_tokens
        self.presence: LookupResult | None = None
        self.found_at = now
        """When the question that `presence` answers was asked."""
        self.trouble: Reason | None = None
        self.seen: int | None = None
        """How far an earlier prompt ran alongside. Only the first answer can tell."""
        self.farthest = Tier.BACKEND
        """The last hit draws on no tier beyond this."""
        self.declined: Hit | None = None
        """A longer hit than that, which would take too long to fetch."""
        self.takes_any_tier = False
        """However long its pages take to fetch."""
        self.asked_at = self._waits_until = now
        self._ticket: int | None = None
        self._hold: tuple[int, list[bytes], float] | None = None
        self._ask(now)

    @property
    def is_asking(self) -> bool:
        return self._ticket is not None

    def poll(self, now: float) -> None:
        """Ask again, for pages that are on their way. No step waits for the answer."""
        self._ask(now, is_repeat=True)

    def hit(self, num_local: int, now: float) -> Hit | None:
        """None until the pool has answered or failed to."""
        self._collect(now)
        if self._ticket is None and now > self.asked_at + FRESH_S:
            self._ask(now)
            self._collect(now)
        if self._standing.is_behind(self.chain.scope):
            self.close()
            old, self.presence, self.seen = self.chain, None, None
            self.chain = HashChain(
                old.spec, old.shards, self._standing.current(old.scope), old.hashes
            )
            self._ask(now)
            self._collect(now)
        if self.presence is None or self._standing.is_behind(self.chain.scope):
            return None
        self.farthest, self.declined = Tier.BACKEND, None
        if self.trouble is not None:
            return Hit(num_local, 0)
        hit = self._hit_within(Tier.BACKEND, self.presence, num_local)
        if self.presence.speeds and hit.position > num_local and not self.takes_any_tier:
            return self._quickest(hit, self.presence, num_local)
        return hit

    def hold(self, hit: Hit, num_local: int, now: float) -> bool | None:
        """Have the node keep a hit's pages until `close`. None until it has answered."""
        runs = [run.pages(0) for run in self._runs(hit, num_local)]
        keys = [run.keys for run in runs]
        try:
            if self.chain.shards.spans_nodes:
                raise PoolError(Reason.NOT_HELD)  # the scheduler speaks to one of them only
            if self._hold is None or self._hold[1] != keys:
                self._drop_hold()
                self._hold = (self._pool.hold(runs), keys, now)
            ticket, _, asked_at = self._hold
            return self._pool.held(ticket, asked_at + BRIEF_WAIT_S - now) or None
        except PoolError as error:
            self.trouble = error.reason
        self._drop_hold()
        return False

    def far_page(self, hit: Hit, num_local: int) -> PageRun | None:
        """The hit's first page that is in its farthest tier."""
        runs = self._runs(hit, num_local)
        tier = max(b"".join(run.tiers for run in runs), default=0)
        for run in runs:
            if (at := run.tiers.find(tier)) >= 0:
                return run.pages(0).cut(at, at + 1)
        return None

    def stored(self, for_other_hosts: bool) -> LookupResult:
        """The pages that need not be saved again."""
        if (presence := self.presence) is None or self.trouble is not None:
            return LookupResult()
        if for_other_hosts and Tier.DISK in presence.prefix + presence.checkpoints:
            return presence.within(Tier.MEMORY)  # they cannot read this one's disk
        return presence.within(self.farthest)

    def close(self) -> None:
        self._drop_ticket()
        self._drop_hold()

    def _hit_within(self, farthest: Tier, presence: LookupResult, num_local: int) -> Hit:
        return find_hit(self.chain.spec, presence.within(farthest), self.num_tokens, num_local)

    def _quickest(self, longest: Hit, presence: LookupResult, num_local: int) -> Hit:
        """Leave out the farthest tiers, if computing what they add would be quicker."""
        best, best_s = longest, fetching_s(self._runs(longest, num_local), presence.speeds)
        for tier in (Tier.DISK, Tier.MEMORY):
            if best_s <= _MARGIN_S:
                break
            hit = self._hit_within(tier, presence, num_local)
            cost_s = _MARGIN_S + self._pace.computing_s(longest.position - hit.position)
            if hit.position > num_local:
                cost_s += fetching_s(self._runs(hit, num_local), presence.speeds)
            if cost_s < best_s:
                best, best_s, self.farthest, self.declined = hit, cost_s, tier, longest
        return best

    def _runs(self, hit: Hit, num_local: int) -> tuple[PageCopy, ...]:
        return self.chain.load_runs(
            hit,
            num_local,
            lambda _, start, stop: [0] * (stop - start),
            self.presence or LookupResult(),
        )

    def _ask(self, now: float, is_repeat: bool = False) -> None:
        self.asked_at, self._waits_until = now, now if is_repeat else now + BRIEF_WAIT_S
        shards = self.chain.shards
        question = self.chain.lookup_request(
            shards.listing,
            self.num_tokens,
            spans_nodes=shards.spans_nodes,
            request_id=self._request_id,
            is_repeat=is_repeat,
        )
        try:
            self._ticket = self._pool.ask(question)
        except PoolError as error:
            self.presence, self.trouble = LookupResult(), error.reason

    def _collect(self, now: float) -> None:
        if self._ticket is None:
            return
        try:
            presence = self._pool.presence(self._ticket, self._waits_until - now)
        except PoolError as error:
            self.presence, self.trouble = LookupResult(), error.reason
        else:
            if presence is None:
                return
            self.presence, self.trouble, self.found_at = presence, None, self.asked_at
            self._standing.hear(self.chain.scope.namespace.id, presence.epoch, presence.mode)
            if self.seen is None:
                self.seen = presence.num_seen * self.chain.spec.alignment
        self._drop_ticket()

    def _drop_ticket(self) -> None:
        if self._ticket is not None:
            self._pool.drop(self._ticket)
            self._ticket = None

    def _drop_hold(self) -> None:
        if self._hold is not None:
            self._pool.drop(self._hold[0])
            self._hold = None
