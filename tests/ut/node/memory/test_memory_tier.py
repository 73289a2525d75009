import random

import numpy as np
import pytest

from ascend_store.node.memory.index import PageIndex
from ascend_store.node.memory.memory_tier import ClientLeases, MemoryTier
from ascend_store.utils.allocator import Allocator
from tests.support.fakes.memory_tier import PAGE, chain, find, present, read, run, store, write


def test_the_index_agrees_with_a_dict():
    chance, index, model = random.Random(0), PageIndex(64), {}
    keys = [(chance.getrandbits(64) & ~0x70, chance.getrandbits(1) << 63) for _ in range(100)]
    keys += [(low, high + 1) for low, high in keys]  # so that buckets and first words collide
    for _ in range(3000):
        key = chance.choice(keys)
        if key in model:
            assert index.unlink(model[key]) == key
            index.free(model.pop(key))
        elif len(model) < 64:
            model[key] = index.add(*key, 0, 0)
        assert index.get(*key) == model.get(key, 0)
        assert len(index) == len(model) == len(set(model.values()))
    assert index.find(np.array(keys, np.uint64)).tolist() == [model.get(key, 0) for key in keys]


def test_the_allocator_never_overlaps_and_merges_back_to_one_hole():
    chance, allocator, taken = random.Random(0), Allocator(100 * PAGE), {}
    for _ in range(3000):
        size = chance.randint(1, 9 * PAGE)
        if (start := allocator.allocate(size)) is not None:
            assert start + size <= 100 * PAGE
            assert all(start + size <= at or at + length <= start for at, length in taken.items())
            taken[start] = size
        else:
            allocator.free(victim := chance.choice(list(taken)), taken.pop(victim))
    for start, size in taken.items():
        allocator.free(start, size)
    assert (allocator.used_bytes, allocator.allocate(100 * PAGE)) == (0, 0)


def test_the_least_recently_used_chain_loses_its_tail_first():
    tier, a, b = MemoryTier(12 * PAGE), chain("a", 6), chain("b", 6)
    for keys in (a, b):
        for i in range(0, 6, 2):  # in chunks, so that the tail is the last to be written
            store(tier, keys[i : i + 2], keys[i - 1] if i else b"")
    store(tier, chain("c", 2))
    assert (present(tier, a), present(tier, b)) == ("111100", "111111")
    find(tier, a)
    store(tier, chain("d", 3))
    assert (present(tier, a), present(tier, b)) == ("111100", "111000")


def test_the_eviction_ranking_agrees_with_a_naive_list():
    chance, tier = random.Random(0), MemoryTier(40 * PAGE)
    keys, ranking = chain("k", 40), []
    for key in keys:
        store(tier, [key])
        ranking.insert(0, key)
    for _ in range(300):
        start = chance.randrange(40)
        used = list(dict.fromkeys(ranking[start : start + 5] + chance.sample(keys, 4)))
        find(tier, used)
        ranking = used + [key for key in ranking if key not in used]
    for count in range(1, 40):
        store(tier, chain(count, 1))
        assert present(tier, ranking) == "1" * (40 - count) + "0" * count


def test_a_prompt_larger_than_the_pool_keeps_its_head():
    tier, keys = MemoryTier(8 * PAGE), chain("long", 30)
    for i in range(0, 30, 3):
        store(tier, keys[i : i + 3], keys[i - 1] if i else b"")
    assert present(tier, keys) == "1" * 8 + "0" * 22


def test_a_lookup_refreshes_only_the_last_of_a_chains_checkpoints():
    tier, checkpoints = MemoryTier(4 * PAGE), chain("state", 3)
    for key in [*checkpoints, *chain("other", 1)]:
        store(tier, [key])
    find(tier, [], checkpoints=checkpoints)
    store(tier, chain("new", 3))
    assert present(tier, checkpoints) == "001"


def test_a_lookup_reports_the_prefix_that_it_shares_with_an_earlier_one():
    tier, shared = MemoryTier(PAGE), chain("system", 37)
    assert find(tier, shared + chain("a", 9)).num_seen == 0
    assert find(tier, shared + chain("b", 9), keys_per_page=8).num_seen == 37


def test_short_pages_are_found_where_a_run_of_whole_pages_ends():
    tier, keys = MemoryTier(16 * PAGE), chain("a", 19)
    for i in (1, 3, 5, 11, 15, 17):
        store(tier, keys[i : i + 1])
    found = find(tier, keys, keys_per_page=4).prefix
    assert [i for i, is_there in enumerate(found) if is_there] == [3, 5, 11, 15, 17]


def test_a_page_is_present_only_with_all_its_shards():
    tier, keys = MemoryTier(8 * PAGE), chain("a", 3)
    store(tier, keys, shard=0, num_shards=2)
    store(tier, keys[:1], shard=1, num_shards=2)
    assert find(tier, keys).prefix == b"\1\0\0"
    assert (tier.num_pages, tier.leased_bytes) == (1, 0)
    assert tier.read(ClientLeases(), 1, run(keys, num_shards=2)).tolist() == [1]


def test_a_shard_that_exists_or_is_being_written_is_skipped():
    tier, keys, first = MemoryTier(64 * PAGE), chain("a", 3), ClientLeases()
    store(tier, keys[:1])
    tier.write(first, write(keys[1:2]))
    assert tier.write(ClientLeases(), write([*keys, keys[2]])).tolist() == [-1, -1, 2 * PAGE, -1]


def test_a_write_that_is_not_committed_leaves_nothing():
    tier, keys, writer = MemoryTier(8 * PAGE), chain("a", 2), ClientLeases()
    tier.write(writer, write(keys))
    assert present(tier, keys) == "00"
    tier.disconnect(writer)
    assert (tier.used_bytes, tier.leased_bytes) == (0, 0)
    assert store(tier, keys) == 2
    assert present(tier, keys) == "11"


def test_a_leased_page_is_never_evicted():
    tier, keys, reader = MemoryTier(8 * PAGE), chain("a", 2), ClientLeases()
    store(tier, keys)
    granted = read(tier, reader, [*keys, keys[0]], lease_id=7)
    assert granted == [0, PAGE, 0]
    for i in range(20):
        assert store(tier, chain(i, 3)) == 3
    assert present(tier, keys) == "11"
    tier.end(reader, 7)
    store(tier, chain("last", 8))
    assert present(tier, keys) == "00"


def test_one_client_cannot_lease_the_whole_pool():
    tier, keys, greedy = MemoryTier(16 * PAGE), chain("a", 16), ClientLeases()
    store(tier, keys)
    for i in range(5):
        read(tier, greedy, keys)
        tier.write(greedy, write(chain(i, 16)))
    assert tier.leased_bytes == 12 * PAGE
    assert store(tier, chain("other", 4)) == 4


def test_a_lookup_does_not_protect_pages_from_eviction():
    tier, old = MemoryTier(16 * PAGE), chain("old", 16)
    store(tier, old)
    for i in range(50):
        find(tier, old)
        assert store(tier, chain(i, 4)) == 4


@pytest.mark.parametrize("sizes", [(1, 13), (13, 1), (5, 7)])
def test_the_memory_can_be_reused_for_another_page_size(sizes):
    tier = MemoryTier(1000 * PAGE)
    for size in sizes:
        chains = [chain((size, i), 5) for i in range(300)]
        for keys in chains:
            assert store(tier, keys, size=size * PAGE) == 5
        kept = sum(present(tier, keys).count("1") for keys in chains)
        assert kept * size >= 970  # all the memory, but for a few holes too small to use


def test_a_page_larger_than_the_pool_evicts_nothing():
    tier, keys = MemoryTier(4 * PAGE), chain("a", 4)
    store(tier, keys)
    assert store(tier, chain("huge", 1), size=5 * PAGE) == 0
    assert present(tier, keys) == "1111"


def test_keys_that_never_repeat_leave_every_table_bounded():
    tier = MemoryTier(50 * PAGE)
    for i in range(3000):
        keys = chain(i, 4)
        find(tier, keys)
        store(tier, keys, size=(1 + i % 3) * PAGE, num_shards=1 + i % 2)  # half stay unfinished
    tables = [
        tier.store.unfinished,
        tier._index._free_rows,
        tier.store.classes._by_name,
        tier.store.allocator._size_at,
        tier.store.allocator._starts_of,
    ]
    assert max(map(len, tables)) <= 50
    assert tier._index.num_rows <= 50


def test_a_page_that_some_rank_never_saves_is_swept_out():
    tier, client_leases = MemoryTier(16 * PAGE), ClientLeases()
    lost, late, slow = ([key] for key in chain("a", 3))
    for keys in (lost, late):
        store(tier, keys, num_shards=3, size=3072)
    tier.write(client_leases, request := write(slow))
    tier.reaper.advance(0)
    store(tier, late, shard=1, num_shards=3, size=3072)
    tier.reaper.advance(30)
    assert tier.used_bytes == 2 * PAGE
    store(tier, late, shard=2, num_shards=3, size=3072)
    tier.end(client_leases, request.id, commit=True)
    assert present(tier, lost + late + slow) == "011"
