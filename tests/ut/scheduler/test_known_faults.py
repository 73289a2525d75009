"""Test for known faults of KV pools that show only with a scheduler, workers and a node."""

import gc
import time
from collections import deque
from contextlib import ExitStack, closing
from types import FunctionType, ModuleType

import pytest

from ascend_store.core.pages import Tier
from ascend_store.core.reasons import Reason
from ascend_store.features.capacity import workload_sampler
from ascend_store.features.learned_eviction import policy
from ascend_store.features.miss_analysis import request_log
from ascend_store.pool_client import node_control
from ascend_store.pool_client.connection import Connection
from ascend_store.pool_client.runtime import ClientRuntime
from ascend_store.protocol import wire
from tests.fuzz import model
from tests.fuzz.node import Node
from tests.support.clients import payload
from tests.support.disks import shard_files
from tests.support.fakes import lower_tiers, scheduler_engine
from tests.support.fakes.memory_tier import chain, run, write
from tests.support.nodes import eventually
from tests.support.ranks import Engine, ModelLayer

DENSE = [ModelLayer()] * 2
HOURS_S = 6 * 3600


def test_pages_that_the_engine_has_cached_are_not_fetched_and_need_not_be_in_the_pool(
    nodes, tmp_path
):
    nodes.serve(disk=(disk := tmp_path / "disk"), disk_size="64MiB")
    with Engine(DENSE, [nodes]) as engine:
        engine.ask(257, text=1)
        nodes.settled()
        first_pages = [path for path in shard_files(disk).values() if path.stat().st_size > 1 << 15]
        for text in (1, 2):
            engine.ask(513, text)
    node_control.stop(nodes.dir)
    assert len(first_pages) == 2
    for path in first_pages:
        path.unlink()
    nodes.serve()
    nodes.settled()
    with Engine(DENSE, [nodes]) as engine:
        assert engine.ask(513, text=2, num_local=384) == 128
        assert nodes.count("pages_fetched.disk") == 1
        assert engine.ask(513, text=1, saves=False) == 0
        assert engine.ask(513, text=1, num_local=256) == 256


def test_a_request_that_saves_and_loads_in_one_step_releases_each_block_once():
    engine, prompt = scheduler_engine.Engine(), scheduler_engine.prompt
    engine.serve(prompt(300))
    engine.admit(prompt(600), num_local=288)
    engine.store.on_tokens_scheduled("r", 600)
    engine.store.request_preempted("r")
    assert engine.admit(prompt(600)) == 288
    jobs = engine.store.take_jobs()
    assert [job.is_load for job in jobs] == [False, True] and engine.blocks.held
    engine.work(jobs)
    engine.store.request_finished("r", 0)
    engine.assert_nothing_left()


def test_a_page_on_disk_is_a_counted_miss_while_all_memory_is_leased(nodes, tmp_path):
    nodes.serve(disk=tmp_path / "disk", disk_size="64MiB")
    with Engine(DENSE, [nodes]) as engine:
        engine.ask(129)
    node_control.stop(nodes.dir)
    nodes.serve("1MiB")
    nodes.settled()
    with Engine(DENSE, [nodes], settings={"transfer_timeout": 1}) as engine, ExitStack() as holders:
        for i in range(4):  # a writer may lease a quarter
            holder = holders.enter_context(closing(Connection(nodes.dir, 20, maps_memory=True)))
            assert holder.call(write(chain(i, 1), size=256 << 10)).offsets
        reason = engine.ask(129, saves=False)
        # Depending on which side times out first.
        assert reason in (Reason.POOL_FULL, Reason.NODE_LATE)
        assert engine.misses() == {reason: 128}
        holders.close()
        eventually(lambda: engine.ask(129, saves=False) == 128)


def test_an_engine_that_was_idle_for_hours_hits_at_once(node):
    idle_s = 0
    runtime = ClientRuntime(clock=lambda: time.monotonic() + idle_s)
    with Engine(DENSE, [node], runtime=runtime) as idle, Engine(DENSE, [node]) as other:
        idle.ask(257, text=1)
        other.ask(257, text=2)
        idle_s = HOURS_S
        assert [idle.ask(257, text) for text in (1, 2)] == [256, 256]


def test_a_node_that_was_idle_for_hours_hits_in_every_tier_at_once():
    node, keys = lower_tiers.Node(tiers=(Tier.DISK, Tier.BACKEND)), chain("a", 3)
    node.save(keys[:1])
    node.disk.add(keys[1:2])
    node.backend.add(keys[2:])
    for _ in range(60):
        node.settle(HOURS_S / 60)
    found = node.find(keys)
    assert (list(found.prefix), found.error) == (list(Tier), None)
    assert node.load(run(keys, tiers=found.prefix)) is None


def num_entries(root):
    """Count the entries of every container reachable from `root`, so that no table is missed."""
    seen, waiting, total = set(), [root], 0
    while waiting:
        if id(each := waiting.pop()) in seen or isinstance(each, type | ModuleType | FunctionType):
            continue
        seen.add(id(each))
        total += len(each) if isinstance(each, dict | list | set | deque) else 0
        waiting += gc.get_referents(each)
    return total


@pytest.mark.parametrize("eviction", ["learned", "lru"])
def test_no_table_of_a_node_grows_with_keys_and_ids_that_never_repeat(monkeypatch, eviction):
    monkeypatch.setattr(request_log, "MAX_REQUESTS", 20)
    monkeypatch.setattr(workload_sampler, "_MAX_OPEN", 20)
    monkeypatch.setattr(policy, "_MAX_UNANSWERED", 20)
    with Node(eviction=eviction) as node:
        client, sizes = node.connect(), []
        client.send(model.describe())
        for i in range(360):
            keys = model.chain(i)
            client.send(model.lookup(keys, request=str(i)))
            if i % 3:  # the others are aborted
                assert client.save(model.pages(keys)[0], payload)
                client.send(model.report(keys, request=str(i)))
            if i % 180 == 179:
                node.backend.values.clear()
                client.send(wire.StatusRequest())
                client.replies.clear()
                sizes.append(num_entries(node.server))
    assert sizes[1] - sizes[0] < 100  # an entry for each saved request would be 120
