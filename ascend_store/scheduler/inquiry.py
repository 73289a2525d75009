"""One request's questions to the pool, from its arrival until the engine admits it."""

from ascend_store.core.chain import Chain
from ascend_store.core.hit_rule import Hit, Presence, find_hit
from ascend_store.core.pool import PoolIndex
from ascend_store.core.reasons import PoolError, Reason

BRIEF_WAIT_S = 0.01
"""Letting a step pass costs a request more than waiting this long for a healthy node."""
FRESH_S = 1.0
"""A request that has queued for longer asks again: pages have come and gone meanwhile."""


class Inquiry:
    def __init__(self, pool: PoolIndex, chain: Chain, num_tokens: int, now: float) -> None:
        self._pool, self.chain, self.num_tokens = pool, chain, num_tokens
        self.presence: Presence | None = None
        self.trouble: Reason | None = None
        self.seen: int | None = None
        """How far an earlier prompt ran alongside. Only the first answer can tell."""
        self._ticket: int | None = None
        self._hold: tuple[int, bytes, float] | None = None
        self._ask(now)

    def hit(self, num_local: int, now: float) -> Hit | None:
        """None until the pool has answered or failed to."""
        self._collect(now)
        if self._ticket is None and now > self._asked_at + FRESH_S:
            self._ask(now)
            self._collect(now)
        if self.presence is None:
            return None
        if self.trouble is not None:
            return Hit(num_local, 0)
        return find_hit(self.chain.spec, self.presence, self.num_tokens, num_local)

    def hold(self, hit: Hit, num_local: int, now: float) -> bool | None:
        """Have the node keep a hit's pages until `close`. None until it has answered."""
        runs = self.chain.load_runs(hit, num_local, lambda _, start, stop: [0] * (stop - start))
        keys = b"".join(run.keys for run in runs)
        try:
            if self._hold is None or self._hold[1] != keys:
                self._drop_hold()
                self._hold = (self._pool.hold(keys), keys, now)
            ticket, _, asked_at = self._hold
            held = self._pool.held(ticket, asked_at + BRIEF_WAIT_S - now)
            if held is not False:
                return held
            self.trouble = Reason.NOT_HELD
        except PoolError as error:
            self.trouble = error.reason
        self._drop_hold()
        return False

    def close(self) -> None:
        self._drop_ticket()
        self._drop_hold()

    def _ask(self, now: float) -> None:
        chain, spec, step = self.chain, self.chain.spec, self.chain.spec.alignment
        last_checkpoint = spec.longest_hit(self.num_tokens) if spec.has_checkpoints else 0
        self._asked_at = now
        try:
            self._ticket = self._pool.ask(
                chain.prefix_keys,
                spec.page_tokens // step,
                chain.keys(chain.scope.checkpoint, 0, last_checkpoint, step),
            )
        except PoolError as error:
            self.presence, self.trouble = Presence(), error.reason

    def _collect(self, now: float) -> None:
        if self._ticket is None:
            return
        try:
            presence = self._pool.presence(self._ticket, self._asked_at + BRIEF_WAIT_S - now)
        except PoolError as error:
            self.presence, self.trouble = Presence(), error.reason
        else:
            if presence is None:
                return
            self.presence, self.trouble = presence, None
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
