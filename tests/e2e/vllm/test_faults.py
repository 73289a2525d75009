"""Test the real engine with a pool that fails."""

import psutil
import pytest

from ascend_store.pool_client import node_control
from tests.support.models import tokens
from tests.support.nodes import eventually
from tests.support.vllm.engine import connector, device_class
from tests.support.vllm.hit_checks import check_preempted_requests_resume


def fail_loads(worker, rank, group):
    """Load some of a group's blocks, and then fail."""
    device = device_class()

    def load(self, route, block_ids, addresses, load=device.load):
        if route.group != group:
            return load(self, route, block_ids, addresses)
        load(self, route, block_ids[:-1], addresses[:-1])
        raise OSError("an injected fault")

    if worker.rank == rank:
        device.load = load


@pytest.mark.parametrize(("name", "ranks"), [("llama", 1), ("qwen3next", 1), ("gemma3", 2)])
def test_a_failed_load_is_recomputed_with_no_setting(start, node, name, ranks):
    options = {"tensor_parallel_size": ranks, "in_process": ranks == 1}
    writer, reader = start(name, **options), start(name, **options)
    cold = writer.ask(tokens(1000))
    writer.forget()
    reader.call(lambda llm: llm.collective_rpc(fail_loads, args=(ranks - 1, 0)))
    assert reader.ask(tokens(1000)) == cold
    assert node.count("tokens_missed.copy_failed") in (768, 896)


def test_an_engine_keeps_serving_through_node_failures(start, nodes):
    quick = {"autostart": False, "lookup_timeout": "1s", "transfer_timeout": "1s"}
    engine, plain = (
        start("gemma3", settings=quick, in_process=False),
        start("gemma3", transfer=None),
    )
    seeds = iter(range(100))

    def hit():
        prompt = tokens(400, next(seeds))
        assert engine.ask(prompt) == plain.ask(prompt)
        engine.forget()
        answer = engine.ask(prompt)
        assert answer.tokens == plain.ask(prompt).tokens
        return answer.cached

    assert hit() == 0
    assert "serving without the pool" in engine.log()
    nodes.serve()
    assert eventually(hit) == 384
    with nodes.stalled():
        assert [hit(), hit()] == [0, 0]
    assert eventually(hit) == 384
    nodes.kill()
    assert hit() == 0
    nodes.serve()
    assert eventually(hit) == 384
    assert nodes.count("tokens_missed.node_down") == 2 * 384


def test_engines_that_start_at_once_share_the_embedded_node_which_outlives_them(start, nodes):
    engines = [start("llama", in_process=False) for _ in range(3)]
    engines[0].ask(tokens(500))
    own_hit = engines[0].ask(tokens(500))
    engines[0].close()
    assert [engine.ask(tokens(500)) for engine in engines[1:]] == [own_hit] * 2
    assert "embedded node" in engines[1].log()

    node_control.stop(nodes.dir)
    engines[1].ask(tokens(500, 1))
    engines[1].forget()
    assert engines[2].ask(tokens(500, 1)).cached == 384


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_requests_are_preempted_and_come_back_through_the_pool(start, node, name):
    check_preempted_requests_resume(start, node, name)


def kill_node_before_the_load(llm, pid):
    """Kill the node when a worker is given a load, by which time the scheduler has its hit."""
    from ascend_store.worker.worker import Worker

    def submit(self, jobs, cache, submit=Worker.submit):
        jobs = list(jobs)
        if any(job.is_load for job in jobs):
            Worker.submit = submit
            node = psutil.Process(pid)
            node.kill()
            eventually(lambda: node.status() == psutil.STATUS_ZOMBIE and node.num_threads() == 1)
        submit(self, jobs, cache)

    Worker.submit = submit


def test_in_a_multiconnector_a_node_that_dies_between_lookup_and_load_fails_no_request(start, node):
    children = {"connectors": [connector(node.dir, lookup_timeout=10, autostart=False)]}
    parent = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    engine = start("qwen3next", transfer=parent | {"kv_connector_extra_config": children})
    cold = engine.ask(tokens(600))
    engine.forget()
    engine.call(kill_node_before_the_load, node.process.pid)
    assert engine.ask(tokens(600)) == cold
    assert "failed: node_down" in engine.log()
