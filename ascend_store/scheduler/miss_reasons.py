"""Why a request's hit is no longer, as far as its engine can tell."""

from ascend_store.core.hit_rule import Hit
from ascend_store.core.reasons import Reason
from ascend_store.scheduler.pending_lookup import PendingLookup

Misses = tuple[tuple[Reason, int], ...]
"""In the prompt's order, each with its tokens."""


def all_missed(reason: Reason, num_tokens: int) -> Misses:
    return _some((reason, num_tokens))


def beyond_hit(inquiry: PendingLookup, hit: Hit, start: int, cause: Reason | None) -> Misses:
    """The engine computes from `start`. `cause` is why pages are absent, if that is known."""
    spec, presence = inquiry.chain.spec, inquiry.presence
    longest, hit = spec.longest_hit(inquiry.num_tokens), inquiry.declined or hit
    stored = max(hit.position, start)
    has_pages = min(max(hit.reach, stored), longest) if spec.has_prefix else stored
    cause = (presence.trouble if presence else None) or cause
    return _some(
        (Reason.TOO_SLOW, stored - start),
        (cause or Reason.NO_CHECKPOINT, has_pages - stored),
        (cause or _why_absent(inquiry), longest - has_pages),
    )


def replace_after(misses: Misses, num_tokens: int, reason: Reason) -> Misses:
    """Return these misses with `reason` for all but their first so many tokens."""
    kept, left = [], max(0, num_tokens)
    for cause, count in misses:
        kept.append((cause, min(count, left)))
        left -= kept[-1][1]
    num_replaced = sum(count for _, count in misses) - sum(count for _, count in kept)
    return _some(*kept, (reason, num_replaced))


def _why_absent(inquiry: PendingLookup) -> Reason:
    if not (inquiry.presence and inquiry.presence.strangers):
        return Reason.NOT_STORED
    # Each of these differences brings those after it.
    own, theirs = inquiry.chain.shards.listing.terms, inquiry.presence.strangers[0]
    if theirs.context != own.context:
        return Reason.NEEDS_SAME_CP_SIZE
    if theirs.block_sizes != own.block_sizes:
        return Reason.NEEDS_SAME_BLOCK_SIZE
    return Reason.NEEDS_SAME_TP_SIZE


def _some(*misses: tuple[Reason, int]) -> Misses:
    return tuple([miss for miss in misses if miss[1] > 0])
