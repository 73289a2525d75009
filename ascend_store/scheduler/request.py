"""One request as the scheduler knows it: what it missed, and what of it is to be saved."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ascend_store.core.hit_rule import Hit, LookupResult
from ascend_store.core.keys import BlockTable, KeyScope
from ascend_store.core.pages import Tier
from ascend_store.core.reasons import Mode, Reason
from ascend_store.features.disagg.scheduler import DecodeWait, PrefillTransfer
from ascend_store.features.hints.request_hints import HintedRequest
from ascend_store.features.kv_events.tracker import EventSource
from ascend_store.protocol.hints import Hint
from ascend_store.scheduler.miss_reasons import Misses, all_missed, beyond_hit, replace_after
from ascend_store.scheduler.pending_lookup import PendingLookup
from ascend_store.scheduler.prefill_rate import PrefillRateEstimator
from ascend_store.scheduler.save_plan import SavePlan, SavePolicy
from ascend_store.scheduler.saver import RequestSaver

_NO_HIT = Hit(0, 0)


class RequestInfo(NamedTuple):
    """A request as it stands. After a preemption, `num_tokens` covers what it had generated."""

    id: str
    """Empty if it is no user's request. Then its misses do not count."""
    scope: KeyScope
    hashes: Sequence[bytes]
    num_tokens: int
    num_prompt_tokens: int
    may_load: bool = True
    source: EventSource | None = None
    """For the catalog."""
    hint: Hint | None = None
    handover: PrefillTransfer | DecodeWait | None = None
    """The engine makes it, gives the same each time, and ends it."""
    cut_by: Reason | None = None
    """Why `hashes` ends before the request does, if it does."""


@dataclass(slots=True)
class RequestState:
    prompt: RequestInfo
    inquiry: PendingLookup | None = None
    """From arrival, or a preemption, until admission."""
    num_local: int = 0
    hit: Hit = _NO_HIT
    tiers: dict[Tier, int] | None = None
    """The tokens of its last load."""
    mode: Mode = Mode.ON
    fork: int = 0
    was_admitted: bool = False
    load_failed: bool = False
    saver: RequestSaver | None = None
    computing: bool = False
    prefill_start: int | None = None
    """In tokens, from admission until the prefill has been timed."""
    prefill_started_at: float | None = None
    hinted: HintedRequest | None = None
    wait: DecodeWait | None = None
    """Until its first admission."""

    @property
    def offer(self) -> PrefillTransfer | None:
        return self.prompt.handover if isinstance(self.prompt.handover, PrefillTransfer) else None

    def misses(self, inquiry: PendingLookup, start: int) -> Misses:
        """Why it is computed from that token on."""
        num_tokens = inquiry.chain.spec.longest_hit(self.prompt.num_tokens) - start
        if self.mode is not Mode.ON:
            return all_missed(Reason.SWITCHED_OFF, num_tokens)
        if inquiry.trouble or not self.prompt.may_load or start < self.hit.position:
            return all_missed(inquiry.trouble or Reason.BYPASSED, num_tokens)
        misses = beyond_hit(inquiry, self.hit, start, self.wait.trouble if self.wait else None)
        if self.prompt.cut_by is None:
            return misses
        return replace_after(misses, inquiry.chain.end - start, self.prompt.cut_by)

    def plan_saves(
        self, inquiry: PendingLookup, sources: BlockTable, saving: SavePolicy, start: int, fork: int
    ) -> SavePlan | None:
        """Also starts its offer. None if nothing is to be saved."""
        chain, offer, num_prompt_tokens = inquiry.chain, self.offer, self.prompt.num_prompt_tokens
        if (hint := self.prompt.hint) is not None:
            is_last_turn = hint.is_last_turn and offer is None
            if not hint.stores or (is_last_turn and not self.fork):
                return None
            if is_last_turn:  # only what an earlier prompt had too can serve a later one
                saving = saving._replace(output=False)
                num_prompt_tokens, fork = self.fork + max(1, chain.spec.lookahead), 0
        if not (saving.prompt or saving.output):
            return None
        stored = LookupResult() if self.load_failed else inquiry.stored(for_other_hosts=bool(offer))
        fork = max(self.fork, chain.spec.align(fork))
        plan = SavePlan(chain, sources, stored, saving, num_prompt_tokens, start, fork, bool(offer))
        if offer is not None:
            offer.start(inquiry, plan.prompt_end)
        return plan

    def time_prefill(self, pace: PrefillRateEstimator, now: float) -> None:
        start, self.prefill_start = self.prefill_start, None
        if start is not None and self.prefill_started_at is not None:
            pace.record(self.prompt.num_tokens - start, now - self.prefill_started_at)

    def lose_blocks(self) -> None:
        if self.saver is not None:
            self.saver.release()
        self.saver, self.computing, self.prefill_start = None, False, None

    def abandon(self, reason: Reason) -> None:
        """Save no more of it."""
        if self.saver is not None:
            self.saver.abandon(reason)
            self.lose_blocks()
