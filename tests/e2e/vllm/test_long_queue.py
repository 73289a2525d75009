"""Count what a long queue of requests costs each pass of vLLM's real scheduler."""

import time
from collections import Counter

import pytest

from ascend_store.engines.vllm.scheduler import ConnectorScheduler
from ascend_store.scheduler.lookup_refresher import LOOKAHEAD
from ascend_store.scheduler.pending_lookup import FRESH_S, PendingLookup
from tests.support.models import tokens
from tests.support.nodes import eventually
from tests.support.vllm.stand_in import full

NUM_QUEUED = 500


@pytest.fixture
def calls(monkeypatch):
    """Provide the number of calls of some methods of the scheduler side, by their names."""
    calls = Counter()

    def count(owner, name):
        method = getattr(owner, name)

        def counted(*args, **kwargs):
            calls[name] += 1
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    count(ConnectorScheduler, "match")
    count(PendingLookup, "poll")
    count(PendingLookup, "_send")
    return calls


@pytest.fixture
def engine(stand_in, node):
    engine = stand_in([full()], chunk=256)
    engine.ask(tokens(64, NUM_QUEUED))
    return engine


def enqueue(engine):
    for seed in range(NUM_QUEUED):
        engine.add(tokens(64, seed))


def answer_every_lookup(engine):
    store, last = engine.scheduler.connector._scheduler.store, engine.scheduler.waiting[-1]
    eventually(lambda: store.poll_node() or not store.awaits_lookup(last.request_id))


def test_a_pass_costs_as_much_as_it_admits_however_old_and_long_the_queue(engine, node, calls):
    enqueue(engine)
    answer_every_lookup(engine)
    time.sleep(FRESH_S)
    for _ in range(20):
        calls.clear()
        engine.turn()
        assert calls["match"] <= 5 and calls["_send"] <= 2 * LOOKAHEAD


def test_a_pass_over_unanswered_lookups_polls_none_of_them(engine, node, calls):
    with node.stalled():
        enqueue(engine)
        time.sleep(0.02)
        calls.clear()
        engine.turn()
        assert calls == {"match": NUM_QUEUED}
    eventually(lambda: engine.turn() or engine.scheduler.running)


def test_a_pass_that_holds_requests_back_refreshes_only_the_front(engine, node, calls):
    enqueue(engine)
    answer_every_lookup(engine)
    time.sleep(FRESH_S)
    engine.scheduler.connector._scheduler._pool._connection.channel.may_have_been_full = True
    with node.stalled():
        calls.clear()
        engine.turn()
        assert (calls["match"], calls["poll"]) == (NUM_QUEUED, 0) and calls["_send"] <= 3
    eventually(lambda: engine.turn() or engine.scheduler.running)
