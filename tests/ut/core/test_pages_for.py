"""Compare `pages_for` and its helpers with a token-by-token version of the hit rule."""

import random
from collections import Counter

import pytest

from ascend_store.core.hit_rule import (
    find_hit,
    pages_for,
    pages_for_resume_points,
    split_by_layout,
    tokens_by_tier,
)
from ascend_store.core.keys import HashChain, KeyScope, PackedChain, placeholder_blocks
from ascend_store.core.layouts import LayerPart, RankLayout
from ascend_store.core.lookup import LookupResult
from ascend_store.core.namespace import Namespace
from ascend_store.core.pages import KEY_BYTES, Tier
from ascend_store.core.shard_map import ShardMap
from tests.support.naive_hit_rule import naive_hit, random_case


@pytest.fixture
def hits():
    chance, cases = random.Random(0), []
    while len(cases) < 100:
        spec, result, num_tokens, num_local = random_case(chance)
        hit = find_hit(spec, result, num_tokens, num_local)
        if hit.position > num_local:
            cases.append((chance, spec, result, hit, num_local))
    return cases


def pages_of(spec, spans):
    return [(end, span.is_checkpoint) for span in spans for end in span.ends(spec)]


def holding_only(spec, pages, num_positions):
    ends = [(i + 1) * spec.alignment for i in range(num_positions)]
    return LookupResult(
        prefix=bytes((end, False) in pages for end in ends),
        checkpoints=bytes((end, True) in pages for end in ends),
    )


def test_pages_for_returns_exactly_the_found_pages_that_the_hit_needs(hits):
    for _, spec, result, hit, num_local in hits:
        found = pages_for(spec, hit.position, hit.reach, num_local)
        assert all(0 not in span.tiers(spec, result) for span in found)
        num_tokens = hit.position + max(1, spec.lookahead)
        for spans in (found, pages_for(spec, hit.position, start=num_local)):
            pages = set(pages_of(spec, spans))
            stored = holding_only(spec, pages, len(result.prefix))
            assert naive_hit(spec, stored, num_tokens, num_local) == hit.position
            for page in pages:
                stored = holding_only(spec, pages - {page}, len(result.prefix))
                assert find_hit(spec, stored, num_tokens, num_local).position < hit.position


def test_resume_points_take_the_pages_of_each_of_their_hits(hits):
    for _, spec, _, hit, num_local in hits:
        spans = pages_for_resume_points(spec, hit.position, [num_local, hit.position])
        both = pages_for(spec, num_local) + pages_for(spec, hit.position)
        assert sorted(pages_of(spec, spans)) == sorted(set(pages_of(spec, both)))


def test_each_token_counts_for_the_tier_of_its_page(hits):
    for chance, spec, result, hit, num_local in hits:
        result.prefix = bytes(tier and chance.choice(list(Tier)) for tier in result.prefix)
        if spec.has_prefix:
            page, tokens = spec.page_tokens, range(num_local, hit.position)
            ends = [min(token - token % page + page, hit.reach) for token in tokens]
            expected = Counter(result.prefix[end // spec.alignment - 1] for end in ends)
            assert tokens_by_tier(spec, result, hit, num_local) == expected


def test_each_page_is_given_with_the_layout_that_it_was_written_in(hits):
    for chance, spec, result, hit, num_local in hits:
        result.layouts = [b"a", b"b"]
        result.layout_indices = bytes(chance.choices(range(3), k=2 * len(result.prefix)))
        spans = pages_for(spec, hit.position, hit.reach, num_local)
        parts = list(split_by_layout(spec, spans, result))
        assert pages_of(spec, [span for span, _ in parts]) == pages_of(spec, spans)
        for span, layout in parts:
            offset = len(result.prefix) if span.is_checkpoint else 0
            for end in span.ends(spec):
                number = result.layout_indices[offset + end // spec.alignment - 1]
                assert layout == [None, b"a", b"b"][number]


def test_a_packed_chain_names_the_same_pages_as_the_engine(hits):
    scope = KeyScope(Namespace({}), "")
    for chance, spec, _, hit, _ in hits:
        layers = tuple({str(i): LayerPart("", 64)} for i in range(len(spec.groups)))
        shards = ShardMap(spec, [RankLayout(layers)])
        hashes = [chance.randbytes(32) for _ in range(hit.position // spec.hash_block_size)]
        step = spec.alignment // spec.hash_block_size
        packed = b"".join(each[:KEY_BYTES] for each in hashes[step - 1 :: step])
        own, outside = HashChain(spec, shards, scope, hashes), PackedChain(spec, scope, packed)
        asked = shards.layout_entry, hit.position + 1
        assert outside.lookup_request(*asked) == own.lookup_request(*asked)
        for span in pages_for(spec, hit.position):
            expected = own.span_copy(span, placeholder_blocks).pages(0)
            assert outside.page_run(span, shards.layout_entry.layout) == expected
