"""The hit rule spelled out token by token, and random cases for it."""

import math

from ascend_store.core.lookup import LookupResult
from ascend_store.core.specs import CacheSpec, Group, Kind


def random_case(chance, lookaheads=(0, 0, 1, 3), least_window=1):
    groups = []
    for kind in chance.choices(list(Kind), k=chance.randint(1, 4)):
        block_size = chance.choice([16, 16, 32, 48, 64, 256])
        span = {Kind.WINDOW: chance.choice([least_window, 33, 64, 65, 200]), Kind.CHUNKED: 192}
        groups.append(Group(kind, block_size, span.get(kind, 0)))
    unit = math.gcd(*(group.block_size for group in groups))
    spec = CacheSpec(tuple(groups), unit, chance.choice(lookaheads))
    num_tokens = chance.choice([chance.randint(1, 1600), spec.alignment * chance.randint(1, 6)])
    ends = range(spec.alignment, num_tokens - spec.lookahead + 1, spec.alignment)
    whole, short, checkpoint = chance.choice([0.7, 0.95, 1]), chance.random(), chance.random()
    presence = LookupResult(
        prefix=bytes(
            chance.random() < (short if end % spec.page_tokens else whole) for end in ends
        ),
        checkpoints=bytes(chance.random() < checkpoint for _ in ends),
    )
    num_local = chance.choice([0, spec.align(chance.randint(0, spec.longest_hit(num_tokens)))])
    return spec, presence, num_tokens, num_local


def ends_of(present, spec):
    return [(i + 1) * spec.alignment for i, is_there in enumerate(present) if is_there]


def tokens_in_prefix_pages(spec, presence):
    tokens = set()
    for end in ends_of(presence.prefix, spec):
        tokens.update(range((end - 1) // spec.page_tokens * spec.page_tokens, end))
    return tokens


def tokens_needed(group, position):
    return {
        Kind.FULL: range(position),
        Kind.WINDOW: range(max(0, position - (group.span - 1)), position),
        Kind.CHUNKED: range(position // max(1, group.span) * group.span, position),
        Kind.STATE: range(position - 1, position),
    }[group.kind]


def naive_hit(spec, presence, num_tokens, num_local):
    at_hand = tokens_in_prefix_pages(spec, presence) | set(range(num_local))
    checkpoints = ends_of(presence.checkpoints, spec)
    for position in range(num_tokens - max(1, spec.lookahead), num_local, -1):
        if all(position % group.block_size == 0 for group in spec.groups) and all(
            at_hand.issuperset(tokens_needed(group, position))
            if group.kind is Kind.FULL
            else position in checkpoints or not tokens_needed(group, position)
            for group in spec.groups
        ):
            return position
    return num_local
