"""Test eviction in a real node."""

import pytest

from ascend_store.features.capacity.replay import replay
from ascend_store.features.eviction_policies import EVICTIONS
from tests.support.fakes.memory_tier import PAGE
from tests.support.traces import traffic
from tests.support.traces.replays import replay_on


@pytest.mark.parametrize("setting", [{}, {"eviction": "lru"}], ids=["default", "lru"])
def test_a_nodes_hit_ratio_matches_the_simulator(nodes, setting):
    """The traffic is a loop that is longer than the memory, so LRU never hits."""
    requests = traffic.trace(traffic.loop(count=40, length=10), 300)
    nodes.serve(memory="1MiB", **setting)
    simulated = replay(requests, 256 * PAGE, EVICTIONS[setting.get("eviction", "learned")])
    real = replay_on(nodes, requests)
    assert real.hit_ratio == pytest.approx(simulated.hit_ratio, abs=0.01)
    assert real.hit_ratio < 0.01 if setting else real.hit_ratio > 0.25
