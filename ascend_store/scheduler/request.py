"""One request as the scheduler knows it: what it missed, and what of it is to be saved."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ascend_store.core.chain import BlockTable, Scope
from ascend_store.core.hints import Hint
from ascend_store.core.hit_rule import Hit, Presence
from ascend_store.core.pages import Tier
from ascend_store.core.reasons import Mode, Reason
from ascend_store.scheduler.catalog import Source
from ascend_store.scheduler.handover import Offer, Wait
from ascend_store.scheduler.hints import Hinted
from ascend_store.scheduler.inquiry import Inquiry
from ascend_store.scheduler.misses import Misses, all_missed, beyond_hit, replace_after
from ascend_store.scheduler.pace import Pace
from ascend_store.scheduler.saver import Saver
from ascend_store.scheduler.saves import SavePlan, Saving

_NO_HIT = Hit(0, 0)


class Prompt(NamedTuple):
    """A request as it stands. After a preemption, `num_tokens` covers what it had generated."""

    id: str
    """Empty if it is no user's request. Then its misses do not count."""
    scope: Scope
    hashes: Sequence[bytes]
    num_tokens: int
    num_prompt_tokens: int
    may_load: bool = True
    source: Source | None = None
    """For the catalog."""
    hint: Hint | None = None
    handover: Offer | Wait | None = None
    """The engine makes it, gives the same each time, and ends it."""
    cut_by: Reason | None = None
    """Why `hashes` ends before the request does, if it does."""


@dataclass(slots=True)
class Request:
    prompt: Prompt
    inquiry: Inquiry | None = None
    """From arrival, or a preemption, until admission."""
    num_local: int = 0
    hit: Hit = _NO_HIT
    tiers: dict[Tier, int] | None = None
    """The tokens of its last load."""
    mode: Mode = Mode.ON
    fork: int = 0
    was_admitted: bool = False
    load_failed: bool = False
    saver: Saver | None = None
    computing: bool = False
    prefill_start: int | None = None
    """In tokens, from admission until the prefill has been timed."""
    prefill_started_at: float | None = None
    hinted: Hinted | None = None
    wait: Wait | None = None
    """Until its first admission."""

    @property
    def offer(self) -> Offer | None:
        return self.prompt.handover if isinstance(self.prompt.handover, Offer) else None

    def misses(self, inquiry: Inquiry, start: int) -> Misses:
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
        self, inquiry: Inquiry, sources: BlockTable, saving: Saving, start: int, fork: int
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
        stored = Presence() if self.load_failed else inquiry.stored(for_other_hosts=bool(offer))
        fork = max(self.fork, chain.spec.align(fork))
        plan = SavePlan(chain, sources, stored, saving, num_prompt_tokens, start, fork, bool(offer))
        if offer is not None:
            offer.start(inquiry, plan.prompt_end)
        return plan

    def time_prefill(self, pace: Pace, now: float) -> None:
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
