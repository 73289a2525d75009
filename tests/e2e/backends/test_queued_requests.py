"""Test prompts in a real Redis that wait in the queue of vLLM's real scheduler."""

import os
import signal
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from ascend_store.backend import Servers
from tests.support import models
from tests.support.backends import redis_servers
from tests.support.nodes import Nodes
from tests.support.vllm.engine import ENVIRONMENT, connector

os.environ.update(ENVIRONMENT)

NUM_TOKENS, NUM_HIT = 200, 192
PROMPTS = [models.tokens(NUM_TOKENS, seed) for seed in range(1000)]


def start_engine(model, nodes, **settings):
    from tests.support.vllm.stand_in import StandIn, full

    transfer = connector(nodes.dir, transfer_timeout=30, **settings)
    engine = StandIn(model, transfer, [full()], num_blocks=30_000, chunk=4096)
    engine.ask([7] * 40)  # This is too short to be timed, so no tier will count as too slow.
    return engine


def run(engine):
    """Run the engine until it is idle. The pauses let its workers' threads take the GIL."""
    engine.run(until=lambda: time.sleep(0.002) or not engine.scheduler.has_requests())


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Provide a Redis that has every prompt."""
    folder, member = tmp_path_factory.mktemp("queued"), redis_servers.server()
    model, url = models.save(folder / "model", "llama"), f"redis://{redis_servers.where(member)}"
    with Servers(folder, url, [member]) as redis:
        with Nodes(folder / "writer") as nodes:
            nodes.serve(backend=url)
            nodes.settled()
            writer = start_engine(model, nodes, lookup_timeout=30)
            for at in range(0, len(PROMPTS), 50):
                for prompt in PROMPTS[at : at + 50]:
                    writer.add(prompt, max_tokens=1)
                run(writer)
            writer.shutdown()
            nodes.settled()
        yield SimpleNamespace(model=model, url=url, redis=redis)


@pytest.fixture
def engine(stored, nodes):
    """Provide an engine with the default `lookup_timeout`, on a node with nothing in memory."""
    nodes.serve(backend=stored.url)
    nodes.settled()
    engine = start_engine(stored.model, nodes)
    yield engine
    engine.shutdown()


@contextmanager
def stalled(redis):
    redis.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        redis.signal(signal.SIGCONT)


def assert_all_hit(engine, nodes, requests):
    run(engine)
    counts = nodes.status()["counts"]
    assert [request.cached for request in requests] == [NUM_HIT] * len(requests), str(counts)
    assert not [name for name in counts if name.startswith("outages") or name.endswith("_late")]


@pytest.mark.parametrize("what", ["node", "redis"])
def test_prompts_that_arrive_during_a_stall_hit_when_they_are_admitted_later(
    stored, nodes, engine, what
):
    with nodes.stalled() if what == "node" else stalled(stored.redis):
        requests = []
        for prompt in PROMPTS[:12]:
            requests.append(engine.add(prompt, max_tokens=1))
            time.sleep(1 / 12)
    time.sleep(6)
    assert_all_hit(engine, nodes, requests)


def test_a_burst_of_prompts_that_are_admitted_at_once_hits(nodes, engine):
    assert_all_hit(engine, nodes, [engine.add(prompt, max_tokens=1) for prompt in PROMPTS])
