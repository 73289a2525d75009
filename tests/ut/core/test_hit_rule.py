import random

import pytest

from ascend_store import Group, Kind, UnsupportedError
from ascend_store.core.hit_rule import find_hit
from ascend_store.core.lookup import LookupResult
from ascend_store.core.specs import CacheSpec
from tests.support.naive_hit_rule import naive_hit, random_case

FULL, MAMBA = Group(Kind.FULL, 16), Group(Kind.STATE, 16)
WINDOW, CHUNKED = Group(Kind.WINDOW, 16, 33), Group(Kind.CHUNKED, 16, 64)


def hit(groups, num_tokens, prefix=(), checkpoints=(), num_local=0, lookahead=0):
    ends = range(16, num_tokens + 1, 16)
    presence = LookupResult(
        prefix=bytes(e in prefix for e in ends), checkpoints=bytes(e in checkpoints for e in ends)
    )
    return find_hit(CacheSpec(groups, 16, lookahead), presence, num_tokens, num_local).position


def test_the_hit_rule_agrees_with_a_naive_implementation():
    chance, num_hits = random.Random(0), 0
    for _ in range(2000):
        case = random_case(chance)
        expected = naive_hit(*case)
        assert find_hit(*case).position == expected, case
        num_hits += expected > case[-1]
    assert num_hits > 500


@pytest.mark.parametrize("groups", [(FULL,), (WINDOW,), (MAMBA,), (FULL, WINDOW, MAMBA)])
@pytest.mark.parametrize(("num_tokens", "expected"), [(255, 240), (256, 240), (257, 256)])
def test_a_hit_is_aligned_and_shorter_than_the_prompt(groups, num_tokens, expected):
    everything = range(16, 300, 16)
    assert hit(groups, num_tokens, everything, everything) == expected


def test_a_checkpoint_beyond_the_prefix_pages_does_not_extend_the_hit():
    assert hit((FULL, MAMBA), 130, prefix=[112], checkpoints=[64, 128]) == 64


def test_pages_that_the_engine_has_cached_need_not_be_in_the_pool():
    assert hit((FULL,), 600, prefix=[384, 512]) == 0
    assert hit((FULL,), 600, prefix=[384, 512], num_local=256) == 512
    assert hit((FULL,), 600, prefix=[384, 512], num_local=240) == 240


def test_a_short_page_ends_the_hit():
    assert hit((FULL,), 600, prefix=[128, 160, 384]) == 160


def test_a_chunked_group_needs_nothing_at_a_chunks_end():
    assert hit((FULL, CHUNKED), 120, prefix=[112]) == 64
    assert hit((FULL, CHUNKED), 120, prefix=[112], checkpoints=[80]) == 80


def test_lookahead_shortens_the_hit():
    assert hit((FULL,), 258, prefix=[128, 256], lookahead=2) == 256
    assert hit((FULL,), 258, prefix=[128, 256], lookahead=3) == 240


@pytest.mark.parametrize(
    ("arguments", "error"),
    [((Kind.WINDOW, 16), "span"), (("ful", 16), "kind"), (("full", 16.0), "block_size")],
)
def test_a_bad_group_is_named(arguments, error):
    with pytest.raises(UnsupportedError, match=error):
        Group(*arguments)
