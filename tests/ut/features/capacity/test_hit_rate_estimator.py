"""Compare a node's hit-rate estimates and the optimum with simulations at each size."""

import random

import numpy as np
import pytest

from ascend_store.core.pages import PageRun, PageShape
from ascend_store.features.capacity import trace_buffer, workload_sampler
from ascend_store.features.capacity.belady import FutureAccesses
from ascend_store.features.capacity.replay import ReplayEngine, ReplayRequest, replay
from ascend_store.features.eviction_policies import EVICTIONS
from ascend_store.node.memory.memory_tier import MemoryTier
from ascend_store.protocol import wire
from ascend_store.protocol.request_stats import RequestStats
from ascend_store.utils.allocator import GRAIN
from tests.support.traces import traffic
from tests.support.traces.estimates import description, estimate, rates, renumbered

ENGINE = ReplayEngine(asks_for_all=True)


@pytest.mark.parametrize(
    ("policy", "num_blocks", "checkpoint_blocks", "num_traces"),
    # The learned policy's own hit ratio varies by two points on one trace this short.
    [("learned", 250, 0, 3), ("lru", 250, 0, 1), ("lru", 1000, 3, 1)],
)
def test_estimates_follow_the_policy_at_every_size(
    policy, num_blocks, checkpoint_blocks, num_traces
):
    engine, errors = ENGINE._replace(checkpoint_bytes=checkpoint_blocks * GRAIN), []
    for seed in range(num_traces):
        requests = renumbered(traffic.trace(traffic.conversations(seed), 1000))
        tally, estimates = estimate(requests, num_blocks, EVICTIONS[policy], engine)
        truth = {
            f: replay(requests, int(num_blocks * f) * GRAIN, EVICTIONS[policy], engine).hit_ratio
            for f in (0.5, 2)
        }
        unlimited = replay(requests, 1 << 30, EVICTIONS["lru"], engine).hit_ratio
        truth |= {1: tally.hit_ratio, 0: unlimited}
        assert truth[2] - truth[0.5] > 0.1
        errors.append([abs(estimates[factor] - truth[factor]) for factor in truth])
    assert np.mean(errors, axis=0).max() <= 0.02


@pytest.mark.parametrize("policy", EVICTIONS)
def test_a_hybrid_model_hits_at_an_end_and_at_a_fork_from_its_third_request(policy):
    chains = [[1, 2, 3], [1, 2, 4], [1, 2, 5], [1, 2, 5, 6], [1, 7]]
    requests = [ReplayRequest(0, 512 * len(ids), ids) for ids in chains]
    engine = ENGINE._replace(checkpoint_bytes=GRAIN)
    tally, estimates = estimate(requests, 100, EVICTIONS[policy], engine)
    assert tally.hit_blocks == 2 + 3
    assert estimates == dict.fromkeys((0.5, 1, 2, 4, 0), pytest.approx(5 / 15))


def test_generated_pages_count_and_an_engines_own_hit_does_not():
    requests = [
        ReplayRequest(0, 1024, [1, 2], output_ids=[3, 4]),
        ReplayRequest(1, 2560, [1, 2, 3, 4, 5], local_blocks=1),
        ReplayRequest(2, 3584, [1, 2, 3, 4, 5, 6, 7]),
    ]
    tally, estimates = estimate(requests, 100, EVICTIONS["learned"])
    assert tally.hit_blocks == 3 + 5
    assert estimates == dict.fromkeys((0.5, 1, 2, 4, 0), pytest.approx(8 / 13))
    assert (
        FutureAccesses([(each, ENGINE) for each in requests]).tokens_hit_without_limit() == 8 * 512
    )


def test_a_repeated_lookup_of_a_request_does_not_hit_its_own_pages():
    node, said = workload_sampler.WorkloadSampler(MemoryTier(1 << 20)), description()
    lookup = wire.LookupRequest(
        prefix=random.randbytes(64),
        keys_per_page=1,
        checkpoints=b"",
        request_id="r",
        num_tokens=2048,
    )
    node.on_lookup(said, lookup)
    node.on_lookup(said, lookup)
    assert not node.status()
    node.on_report(
        said, wire.StatsReport(counts={}, requests=[RequestStats("r", 2048, 0, (), ())] * 2)
    )
    assert node.status()["estimates"]["tokens_asked"] == 2048
    assert set(rates(node.status()).values()) == {0}


@pytest.mark.parametrize("checkpoint", [0, GRAIN])
def test_any_order_of_any_calls_leaves_sane_figures_and_bounded_tables(checkpoint, monkeypatch):
    monkeypatch.setattr(workload_sampler, "_MAX_OPEN", 8)
    monkeypatch.setattr(trace_buffer, "_MAX_BYTES", 10_000)
    chance, said = random.Random(0), description(ReplayEngine(checkpoint_bytes=checkpoint))
    node = workload_sampler.WorkloadSampler(memory := MemoryTier(1 << 16, EVICTIONS["learned"]))
    node.trace.renew_subscription(float("inf"))
    chains = [chance.randbytes(16 * 300) for _ in range(20)]
    for _ in range(1500):
        name, chain = str(chance.randrange(12)), chance.choice(chains)
        cut = 16 * chance.choice([0, 1, 2, 40, 200])
        if (dice := chance.random()) < 0.4:
            lookup = wire.LookupRequest(
                prefix=chain[:cut],
                keys_per_page=chance.choice([1, 1, 8, 1 << 40]),
                checkpoints=b"",
                request_id=name,
                num_tokens=10**5,
            )
            memory.lookup(lookup)
            node.on_lookup(said, lookup)
        elif dice < 0.6:
            node.on_save(PageRun(chance.randbytes(32), chain[:cut][-16:], PageShape((GRAIN,))))
        elif dice < 0.85:
            visit = RequestStats(name, 10**5, chance.choice([0, 600, -1, 1 << 63]), (), ())
            node.on_report(said, wire.StatsReport(counts={}, requests=[visit]))
        else:
            node.status()
    estimates = list(rates(node.status()).values())
    assert estimates == sorted(estimates) and 0 <= estimates[0] < estimates[-1] <= 1
    assert len(node._waiting) <= 8 and len(node._chain_ends) <= 8
    assert 0 < len(node.trace.events) < 40 < node.trace.sequence


def naive_optimum(chains, capacity):
    cache, hits = set(), 0
    for now, chain in enumerate(chains):
        hits += next((i for i, block in enumerate(chain) if block not in cache), len(chain))
        need = {}
        for later in range(len(chains) - 1, now, -1):
            need |= {block: (later, i) for i, block in enumerate(chains[later])}
        cache = set(sorted(cache | set(chain), key=lambda b: need.get(b, (np.inf,)))[:capacity])
    return hits


def test_the_optimum_matches_beladys_algorithm():
    requests = traffic.trace(traffic.mixed(traffic.documents(count=20), traffic.pairs()), 150)
    future, chains = (
        FutureAccesses([(each, ENGINE) for each in requests]),
        [r.hash_ids for r in requests],
    )
    for capacity in (1, 10, 60):
        assert sum(future.tokens_hit(capacity * GRAIN)) == 512 * naive_optimum(chains, capacity)
    assert future.tokens_hit_without_limit() == 512 * naive_optimum(chains, 10**6)
