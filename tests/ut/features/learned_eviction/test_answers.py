"""Test what the learned policy makes of the answers that engines report."""

import itertools
import random

import pytest

from ascend_store.features.capacity.replay import (
    Replay,
    ReplayEngine,
    ReplayRequest,
    SimulatedNode,
    page_keys,
)
from ascend_store.features.learned_eviction import policy
from ascend_store.features.learned_eviction.access_history import RING_MASK
from ascend_store.features.learned_eviction.policy import LearnedPolicy
from ascend_store.protocol.answers import Answer
from tests.support.fakes.memory_tier import PAGE
from tests.support.traces import traffic


@pytest.fixture(autouse=True)
def the_same_keys_in_any_order_of_tests(monkeypatch):
    monkeypatch.setattr(traffic, "_ids", itertools.count(1))


def played(requests, num_pages):
    node = SimulatedNode(num_pages * PAGE, LearnedPolicy)
    player = Replay(node, ReplayEngine(asks_for_all=True))
    for request in requests:
        player.play(request)
    return node.tier.eviction, player


def percent(requests, num_pages):
    return 100 * played(requests, num_pages)[1].counts.hit_ratio


def request(timestamp, ids, **fields):
    return ReplayRequest(timestamp, len(ids) * traffic.BLOCK_TOKENS, ids, **fields)


def scores(eviction, runs):
    return eviction.history.log_scores[[run & RING_MASK for run in runs]].tolist()


def test_answers_raise_the_hits_of_agents_but_only_once_they_have_ended():
    requests = traffic.agents(800)
    without = percent([each._replace(answer=None) for each in requests], 90)
    assert percent(requests, 90) > without + 4
    assert percent([each._replace(duration_ms=1e9) for each in requests], 90) == without


def test_answers_that_predict_nothing_cost_few_hits():
    chance = random.Random(0)
    requests = traffic.trace(traffic.conversations(gap=30, length=4), 800)
    noisy = [
        each._replace(answer=Answer(chance.randrange(2000), chance.choice(["stop", "tool_calls"])))
        for each in requests
    ]
    assert percent(noisy, 90) > percent(requests, 90) - 1


@pytest.mark.parametrize("meanwhile", ["nothing", "the next turn", "a last_turn hint"])
def test_an_answer_changes_the_scores_only_while_the_next_turn_is_awaited(meanwhile):
    eviction, player = played(traffic.agents(150), 90)
    ids, first_run = traffic.fresh(6), eviction.history.last_run + 1
    is_last = meanwhile == "a last_turn hint"
    player.play(request(1e9, ids, is_last=is_last, answer=Answer(50, "stop"), duration_ms=10))
    if meanwhile == "the next turn":
        player.play(request(1e9 + 1, ids + traffic.fresh(1)))
    runs = range(first_run, eviction.history.last_run + 1)
    before = scores(eviction, runs)
    player.end_requests(2e9)
    assert (scores(eviction, runs) != before) == (meanwhile == "nothing")


def test_pages_that_the_engine_did_not_need_to_load_are_spared_only_until_the_answer():
    eviction, player = played(traffic.agents(300), 200)
    first = request(1e9, traffic.fresh(3))
    player.play(first)
    player.play(first._replace(local_blocks=2, answer=Answer(5, "stop"), duration_ms=10))
    (row,) = eviction.index.find(page_keys(first, ReplayEngine())[:1])
    assert eviction.is_awaited(row)
    player.end_requests(2e9)
    assert not eviction.is_awaited(row)


def test_unreported_answers_take_bounded_memory_and_unknown_ones_are_ignored(monkeypatch):
    monkeypatch.setattr(policy, "_MAX_UNANSWERED", 8)
    eviction, player = played([each._replace(duration_ms=1e9) for each in traffic.agents(30)], 90)
    assert len(eviction._unanswered) == 8
    player.end_requests(2e9)
    assert not eviction._unanswered


def test_a_turn_that_fills_no_block_is_a_new_turn_and_not_a_repeat():
    first = request(0, traffic.fresh(3))
    turns = [first._replace(input_length=first.input_length + more) for more in (0, 20, 40, 40)]
    history = played(turns, 90)[0].history
    turn = history._turns[history.last_run]
    assert (turn.number, turn.repeats) == (2, 1)
