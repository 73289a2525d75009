"""Attributes a request's missed tokens to reasons, from what its engine knows."""

from ascend_store.core.hit_rule import Hit
from ascend_store.core.reasons import Reason
from ascend_store.scheduler.pending_lookup import PendingLookup

Misses = tuple[tuple[Reason, int], ...]
"""A request's missed tokens, as (reason, number of tokens) pairs in the order of the prompt."""


def all_missed(reason: Reason, num_tokens: int) -> Misses:
    return _without_empty((reason, num_tokens))


def beyond_hit(lookup: PendingLookup, hit: Hit, start: int, cause: Reason | None) -> Misses:
    """Split the tokens that the engine must compute, from token `start` on, by miss reason.

    First are the tokens that were stored but not worth fetching, then those that had prefix pages
    but no checkpoint, and then those without pages. `cause`, if given, replaces the last two
    reasons.
    """
    spec, result = lookup.chain.spec, lookup.result
    longest, hit = spec.longest_hit(lookup.num_tokens), lookup.declined or hit
    stored = max(hit.position, start)
    pages_end = min(max(hit.reach, stored), longest) if spec.has_prefix else stored
    cause = (result.error if result else None) or cause
    return _without_empty(
        (lookup.declined_reason, stored - start),
        (cause or Reason.NO_CHECKPOINT, pages_end - stored),
        (cause or _why_absent(lookup), longest - pages_end),
    )


def replace_after(misses: Misses, num_tokens: int, reason: Reason) -> Misses:
    """Return a copy of `misses` in which the first `num_tokens` tokens have their original reasons,
    and all later tokens have `reason`.
    """
    leading, left = [], max(0, num_tokens)
    for cause, count in misses:
        leading.append((cause, min(count, left)))
        left -= leading[-1][1]
    num_replaced = sum(count for _, count in misses) - sum(count for _, count in leading)
    return _without_empty(*leading, (reason, num_replaced))


def _why_absent(lookup: PendingLookup) -> Reason:
    if not (lookup.result and lookup.result.incompatible_layouts):
        return Reason.NOT_STORED
    # Each of these differences causes the later ones, so the first is the one to report.
    own, theirs = lookup.chain.shards.layout_entry.compat_key, lookup.result.incompatible_layouts[0]
    if theirs.context != own.context:
        return Reason.NEEDS_SAME_CP_SIZE
    if theirs.block_sizes != own.block_sizes:
        return Reason.NEEDS_SAME_BLOCK_SIZE
    return Reason.NEEDS_SAME_TP_SIZE


def _without_empty(*misses: tuple[Reason, int]) -> Misses:
    return tuple([miss for miss in misses if miss[1] > 0])
