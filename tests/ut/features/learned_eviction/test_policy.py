import itertools
import random
from contextlib import closing

import numpy as np
import pytest

from ascend_store.core.pages import PageOwner, Tier
from ascend_store.core.reasons import Reason
from ascend_store.features.capacity.replay import (
    Replay,
    ReplayEngine,
    ReplayRequest,
    SimulatedNode,
    checkpoint_keys,
    page_keys,
    replay,
)
from ascend_store.features.learned_eviction import access_history, leaf_evictor, lru_comparison
from ascend_store.features.learned_eviction.policy import LearnedPolicy
from ascend_store.features.learned_eviction.predictor import ReusePredictor, log_scores
from ascend_store.features.miss_analysis.eviction_reasons import REASONS
from ascend_store.node.eviction import HEAD
from ascend_store.node.eviction.lru import LruPolicy
from ascend_store.node.memory.index import unpack
from ascend_store.node.memory.memory_tier import ClientLeases, MemoryTier
from ascend_store.node.memory.retention_set import Retention
from ascend_store.node.tiers import child_calls
from ascend_store.node.tiers.child_messages import TierOp
from ascend_store.rules.store import RuleStore
from ascend_store.storage.disk import DiskBackend
from ascend_store.storage.disk.index import DiskIndex
from tests.support.disks import scanned
from tests.support.fakes.lower_tiers import FakeStore, Node
from tests.support.fakes.memory_tier import PAGE, chain, find, present, read, run, store
from tests.support.traces import traffic


@pytest.fixture(autouse=True)
def the_same_keys_in_any_order_of_tests(monkeypatch):
    monkeypatch.setattr(traffic, "_ids", itertools.count(1))


def percent(requests, num_pages, eviction, **engine):
    return 100 * replay(requests, num_pages * PAGE, eviction, ReplayEngine(**engine)).hit_ratio


def gain(requests, num_pages, **engine):
    ours, theirs = (
        percent(requests, num_pages, each, **engine) for each in (LearnedPolicy, LruPolicy)
    )
    return ours - theirs


def trained(requests, num_pages, **engine):
    player = Replay(node := SimulatedNode(num_pages * PAGE, LearnedPolicy), ReplayEngine(**engine))
    for request in requests:
        player.play(request)
    return node, player


def keys_of(request):
    return [key.tobytes() for key in page_keys(request, ReplayEngine())]


def test_an_lru_replay_agrees_with_a_naive_list():
    requests = traffic.trace(traffic.conversations(gap=10, length=4), 300)
    requests = [r._replace(input_length=r.input_length - i % 2) for i, r in enumerate(requests)]
    cache, hits = [], 0
    for _, num_tokens, ids, *_ in requests:
        full = ids[: num_tokens // 512]
        hits += sum(block in cache for block in full)
        cache = (full + [block for block in cache if block not in full])[:60]
    tally = replay(requests, 60 * PAGE, LruPolicy)
    assert (tally.hit_blocks, tally.num_blocks) == (hits, sum(len(r.hash_ids) for r in requests))


@pytest.mark.parametrize(
    ("chains", "num_pages", "engine"),
    [
        (traffic.conversations(gap=30, length=4), 90, {}),
        (traffic.documents(length=4), 80, {}),
        (traffic.loop(count=40, length=4), 80, {}),
        (traffic.conversations(gap=30, length=4), 90, {"cache_blocks": 40}),
        (traffic.conversations(gap=30, length=4), 150, {"checkpoint_bytes": 3 * PAGE}),
        (traffic.conversations(gap=30, length=4), 20, {"checkpoint_bytes": PAGE, "page_bytes": 0}),
    ],
    ids=["conversations", "documents", "loop", "hidden prefixes", "hybrid", "states alone"],
)
def test_the_learned_policy_hits_more_than_lru(chains, num_pages, engine):
    assert gain(traffic.trace(chains, 500), num_pages, **engine) > 3


def test_the_learned_policy_matches_lru_where_lru_is_best():
    assert gain(traffic.trace(traffic.recent(depth=15, length=4), 700), 80) > -1


def test_the_learned_policy_recovers_soon_after_the_traffic_changes():
    before = traffic.trace(traffic.loop(count=40, length=4), 400)
    after = traffic.trace(traffic.pairs(gap=5, length=4), 400)
    hits = []
    for eviction in (LearnedPolicy, LruPolicy):
        player = Replay(SimulatedNode(80 * PAGE, eviction), ReplayEngine())
        for request in before + after[:200]:
            player.play(request)
        player.counts.hit_blocks = player.counts.num_blocks = 0
        for request in after[200:]:
            player.play(request)
        hits.append(100 * player.counts.hit_ratio)
    assert hits[0] > hits[1] - 1


def test_the_lru_comparison_bounds_the_harm_of_inverted_scores(monkeypatch):
    monkeypatch.setattr(access_history, "log_scores", lambda hazards: -log_scores(hazards))
    monkeypatch.setattr(ReusePredictor, "learn", lambda *_: None)
    requests = traffic.trace(traffic.recent(depth=15, length=4), 700)
    assert gain(requests, 80) > -1
    monkeypatch.setattr(lru_comparison, "_TOLERANCE", 1e9)
    assert gain(requests[:250], 80) < -10


def test_timestamps_do_not_matter():
    requests = traffic.trace(traffic.conversations(gap=10, length=4), 200, interval_ms=0)
    slow = [request._replace(timestamp=i * 1e7) for i, request in enumerate(requests)]
    assert percent(requests, 40, LearnedPolicy) == percent(slow, 40, LearnedPolicy)


def test_a_finished_conversation_is_evicted_first_except_for_its_shared_prefix():
    tier, system = MemoryTier(12 * PAGE, LearnedPolicy), chain("system", 1)
    a, b, c = (system + chain(name, 3) for name in "abc")
    for keys in (a, b, c):
        find(tier, keys)
        store(tier, keys)
    tier.eviction.on_conversation_ended(unpack(b"".join(c)))
    store(tier, chain("new", 6))
    assert [present(tier, keys) for keys in (a, b, c)] == ["1110", "1111", "1000"]


def test_pages_that_a_lookup_found_stay_until_they_are_read_or_abandoned():
    node, _ = trained(traffic.trace(traffic.pairs(gap=3, length=2), 300), 40)
    tier, client = node.tier, ClientLeases()

    def flood():
        for _ in range(4):
            find(tier, keys := chain(traffic.fresh(1), 3))
            store(tier, keys)

    for is_read in (True, False):
        for _ in range(2):  # No prompt has been requested a third time yet.
            find(tier, keys := chain(is_read, 3))
            store(tier, keys)
        tier.eviction.on_conversation_ended(unpack(b"".join(keys)))
        flood()
        assert present(tier, keys) == "111"
        if is_read:
            read(tier, client, keys, lease_id=1)
            tier.end(client, 1)
        else:
            node.now_s += 3
        flood()
        assert present(tier, keys) == "000"


def test_of_two_checkpoints_the_one_that_saves_fewer_tokens_is_evicted(monkeypatch):
    monkeypatch.setattr(ReusePredictor, "learn", lambda *_: None)
    engine = {"checkpoint_bytes": 8 * PAGE}
    _, player = trained(traffic.trace(traffic.loop(count=1, length=1), 70), 60, **engine)
    long, *short = (ReplayRequest(0, n * 512, traffic.fresh(n)) for n in (24, 1, 1, 1, 1, 1))
    for request in (long, *short):
        player.play(request)
    before = player.counts.hit_blocks
    player.play(long)
    assert player.counts.hit_blocks - before == 24


def test_the_evictor_yields_every_page_once_and_children_first(monkeypatch):
    monkeypatch.setattr(leaf_evictor, "_SAMPLE_SIZE", 8)
    monkeypatch.setattr(leaf_evictor, "_SHORTLIST_SIZE", 2)
    chance, tier = random.Random(0), MemoryTier(100 * PAGE, LearnedPolicy)
    eviction, ours, parents = tier.eviction, [{}, {}], {}
    policies = [eviction.new_evictor(), eviction.new_evictor()]
    for step in range(800):
        policy, rows = policies[step % 2], ours[step % 2]
        row = chance.randint(1, 100)
        if row in rows and chance.random() < 0.5:
            row = next(policy.victims(HEAD))
            assert row not in [parents[other] for other in rows]
        if row in rows:
            policy.remove(row)
            del rows[row]
            parents = {child: HEAD if up == row else up for child, up in parents.items()}
        elif row not in ours[1 - step % 2]:
            parents[row] = chance.choice([HEAD, *rows])
            find(tier, chain(step, 1))
            policy.add(row, parents[row])
            rows[row] = None
        for order in (list(policy.victims(HEAD)), list(eviction.walk(policy))) * (step % 25 == 0):
            assert sorted(order) == sorted(rows)
            assert all(parents[row] not in order[:i] for i, row in enumerate(order))


def test_pages_older_than_the_history_are_evicted_first_and_oldest_first():
    tier = MemoryTier(6 * PAGE, LearnedPolicy)
    a, b, c = (chain(name, 2) for name in "abc")
    for keys in (a, b):
        store(tier, keys)
    tier.eviction.history.last_run += access_history.NUM_RUNS - 1
    tier.eviction.lru_comparison._oldest = tier.eviction.history.last_run
    store(tier, c)
    store(tier, chain("new", 3))
    assert [present(tier, keys) for keys in (a, b, c)] == ["00", "10", "11"]


def test_the_disk_prefers_pages_that_tend_to_be_reused_over_newer_pages():
    again = traffic.trace(traffic.loop(count=20, length=3), 150)
    once = traffic.trace(traffic.flood(length=1), 150)
    node, _ = trained([request for pair in zip(again, once, strict=True) for request in pair], 80)
    index = DiskIndex()
    index.grade({}, node.tier.eviction.disk_scores(b""))
    index.add("ungraded-0", 1, 0)
    for name, request, stamp in [("again", again[-10], 10), ("once", once[-1], 20)]:
        names = [f"{name}{i}-0" for i in range(len(request.hash_ids))]
        for i, key in enumerate(names):
            index.add(key, 1, stamp - i)
        index.grade(
            dict(enumerate(names)), node.tier.eviction.disk_scores(b"".join(keys_of(request)))
        )
    order = []
    while keys := index.coldest(()):
        index.discard(*keys)
        order.append(keys[0].removesuffix("-0"))
    assert order[-5:] == ["once0", "again2", "again1", "again0", "ungraded"]


class RealDisk(FakeStore):
    def __init__(self, disk):
        super().__init__()
        self.disk, self.memory = disk, np.zeros(64 * PAGE, np.uint8)

    def _answer(self, call):
        if call.op is TierOp.LIST:
            return super()._answer(call)
        return child_calls.run(self.disk, self.memory.ctypes.data, call)


@pytest.mark.parametrize("eviction", ["learned", "lru"])
def test_the_disk_retains_part_of_a_loop_that_exceeds_its_capacity(tmp_path, eviction):
    chains, num_hits = [chain(i, 2) for i in range(30)], 0
    with closing(scanned(DiskBackend(tmp_path, 56 * PAGE))) as disk:
        node = Node(8, stores={Tier.DISK: RealDisk(disk)}, eviction=eviction)
        for keys in chains * 7:
            found = node.find(keys).prefix
            num_hits += found == bytes([Tier.DISK] * 2)
            assert not (node.load(run(keys, tiers=found)) if all(found) else node.save(keys))
    assert num_hits > 5 if eviction == "learned" else num_hits == 0


def busy_node():
    """Return a full node without lower tiers, trained on a loop that exceeds its memory."""
    node = Node(40, tiers=(), eviction="learned")
    node.memory.eviction.clock = itertools.count(0, 10).__next__  # no page is awaited
    for keys in [chain(i, 4) for i in range(15)] * 20:
        node.find(keys)
        node.save(keys)
    return node


def test_a_save_with_a_low_score_is_declined_until_its_prompt_is_periodic():
    node, keys = busy_node(), chain("new", 5)
    node.find(keys)
    assert node.save(keys[:4]) is node.save(keys[4:], keys[3]) is Reason.DECLINED
    assert REASONS[node.memory.reasons.of(unpack(keys[3]))[0][0]] is Reason.DECLINED
    for _ in range(2):
        node.find(keys)
        node.save(keys)
    assert all(node.find(keys).prefix)


def test_a_checkpoint_that_is_saved_again_joins_the_current_run_of_its_prompt():
    node, player = trained([], 20, checkpoint_bytes=3 * PAGE)
    request, tier = ReplayRequest(0, 1024, traffic.fresh(2)), node.tier
    keys = page_keys(request, ReplayEngine())
    player.play(request)
    tier.evict(tier.find(checkpoint_keys(keys)))
    player.play(request)
    page, checkpoint = tier.find(keys)[-1], tier.find(checkpoint_keys(keys))[-1]
    assert checkpoint and tier.eviction.runs[checkpoint] == tier.eviction.runs[page]


def test_a_memory_that_is_all_leased_is_full_whatever_the_policy():
    node = busy_node()
    node.memory.ref(np.arange(1, 41, dtype=np.int32))
    assert node.save(chain("new", 1)) is Reason.POOL_FULL


def test_the_memory_moves_over_to_a_model_with_smaller_pages():
    node, _ = trained(
        traffic.trace(traffic.loop(count=15, length=2), 200), 160, page_bytes=8 * PAGE
    )
    requests = traffic.trace(traffic.loop(count=64, length=2), 320)
    for some in (requests[:256], requests[256:]):
        player = Replay(node, ReplayEngine())
        for request in some:
            player.play(request)
    assert player.counts.hit_ratio > 0.9


def test_a_write_does_not_scan_every_page_that_lookups_found(monkeypatch):
    node, _ = trained(traffic.trace(traffic.loop(count=1, length=1), 70), 300)
    chains = [chain(i, 1) for i in range(300)]
    for keys in chains:
        store(node.tier, keys)
    for keys in chains:
        find(node.tier, keys)
    assert not node.tier.eviction.lru_comparison.is_lru
    looks, is_awaited = [], LearnedPolicy.is_awaited
    monkeypatch.setattr(
        LearnedPolicy, "is_awaited", lambda *args: looks.append(1) or is_awaited(*args)
    )
    assert store(node.tier, chain("new", 10)) == 10
    assert len(looks) < 10 * 50


def test_a_tenant_without_reuse_does_not_evict_a_tenant_with_reuse():
    def hits(eviction):
        now = itertools.count(0, 10)
        tier, num_hits = MemoryTier(60 * PAGE, eviction, RuleStore(now.__next__)), 0
        for i in range(200):
            for tenant, keys in [("a", chain(i % 12, 4)), ("b", chain(("once", i), 4))]:
                num_hits += all(find(tier, keys).prefix)
                store(tier, keys, owner=PageOwner(tenant, tenant))
        return num_hits

    assert hits(LearnedPolicy) > hits(LruPolicy) + 90


def test_a_row_may_pass_to_another_tenant_during_a_walk():
    tier = MemoryTier(4 * PAGE, LearnedPolicy)
    a, b, c = (PageOwner(name, name) for name in "abc")
    for name, owner in [(0, b), (1, b), (2, b), (3, a)]:
        store(tier, chain(name, 1), owner=owner)
    with tier.store.tenants.frozen():
        for name, owner in [(3, b), (0, c)]:
            tier.evict(tier.find(unpack(*chain(name, 1))))
            store(tier, chain(("new", name), 1), owner=owner)
    assert sorted(np.concatenate(list(tier.best_first(4 * PAGE)))) == [1, 2, 3, 4]


def test_an_unpinned_page_counts_with_its_original_size():
    tier, keys = MemoryTier(20 * PAGE, LearnedPolicy), chain("a", 2)
    store(tier, keys)
    store(tier, chain("state", 1), keys[-1], size=8 * PAGE, owner=PageOwner(is_checkpoint=True))
    tier.retention.pins.put(pin := Retention(id="pin", keys=b"".join(keys)))
    tier.retention.pins.release(pin)
    assert tier.eviction.evictable_bytes == 10 * PAGE
