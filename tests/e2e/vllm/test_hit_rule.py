"""Compare our hit rule with vLLM's own cache managers, given the same blocks."""

import random

from msgspec import structs
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils as hashing
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from ascend_store import Kind
from ascend_store.core.hit_rule import find_hit
from tests.support import naive_hit_rule
from tests.support.vllm import stand_in


def as_vllm(group):
    make = {Kind.FULL: stand_in.full, Kind.STATE: stand_in.mamba}.get(group.kind)
    if make:
        return make(group.block_size)
    return (stand_in.window if group.kind is Kind.WINDOW else stand_in.chunked)(
        group.span, group.block_size
    )


def stored_blocks(spec, presence, group):
    if group.kind is Kind.FULL:
        tokens = naive_hit_rule.tokens_in_prefix_pages(spec, presence)
    else:
        points = naive_hit_rule.ends_of(presence.checkpoints, spec)
        tokens = {token for point in points for token in naive_hit_rule.tokens_needed(group, point)}
    return {token // group.block_size for token in tokens}


def vllms_hit(spec, blocks, num_tokens):
    unit = spec.hash_block_size
    manager = KVCacheManager(
        stand_in.cache_config([as_vllm(group) for group in spec.groups], 500),
        max_model_len=4096,
        max_in_flight_tokens=4096,
        scheduler_block_size=spec.alignment,
        hash_block_size=unit,
        num_hash_lookahead_tokens=spec.lookahead,
    )
    hasher = hashing.get_request_block_hasher(unit, sha256, spec.lookahead)
    request = Request("r", list(range(num_tokens)), SamplingParams(), None, block_hasher=hasher)
    pool = manager.block_pool
    for number, (group, indices) in enumerate(zip(spec.groups, blocks, strict=True)):
        for index in indices:
            block_hash = request.block_hashes[(index + 1) * group.block_size // unit - 1]
            key = hashing.make_block_hash_with_group_id(block_hash, number)
            pool.cached_block_hash_to_block.insert(key, pool.get_new_blocks(1)[0])
    return manager.get_computed_blocks(request)[1]


def test_the_hit_rule_agrees_with_vllms_cache_managers():
    hashing.init_none_hash(sha256)
    chance, num_cases, num_hits = random.Random(0), 0, 0
    while num_cases < 1500:
        spec, presence, num_tokens, _ = naive_hit_rule.random_case(
            chance, lookaheads=(0, 1), least_window=2
        )
        if any(
            g.kind is Kind.CHUNKED and (g.block_size != spec.alignment or g.span % g.block_size)
            for g in spec.groups
        ):
            continue  # vLLM refuses these configurations.
        blocks = [stored_blocks(spec, presence, group) for group in spec.groups]
        # vLLM sees blocks, so two neighbouring checkpoints can imply another one between them.
        whole = bytes(
            all(
                group.kind is Kind.FULL
                or {t // group.block_size for t in naive_hit_rule.tokens_needed(group, end)} <= have
                for group, have in zip(spec.groups, blocks, strict=True)
            )
            for end in range(spec.alignment, num_tokens + 1, spec.alignment)
        )
        hit = find_hit(spec, structs.replace(presence, checkpoints=whole), num_tokens, 0).position
        assert hit == vllms_hit(spec, blocks, num_tokens), (spec, presence, num_tokens)
        num_cases += 1
        num_hits += hit > 0
    assert num_hits > 700
