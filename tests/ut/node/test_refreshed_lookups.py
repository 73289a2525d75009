"""Test that a refresh of a queued request's lookup protects its pages, and teaches nothing."""

import pytest

from ascend_store.features.hints.shared_prefixes import SharedPrefixTable
from ascend_store.node.memory.index import unpack
from ascend_store.node.plugins import NodeObserver
from tests.support.fakes.lower_tiers import Node
from tests.support.fakes.memory_tier import chain, present

PROMPT = chain("queued", 4)


class Counts(NodeObserver):
    num_requests = num_answers = 0

    def on_lookup(self, engine, lookup):
        self.num_requests += 1

    def on_lookup_answered(self, engine, lookup, found):
        self.num_answers += 1


def observe(node, observer):
    node.memory.plugins.add_observer(observer, node.memory.plugins.guards["estimates"])
    return observer


@pytest.mark.parametrize("is_refresh", [True, False])
def test_only_a_new_request_counts_as_reuse(is_refresh):
    node = Node(tiers=(), eviction="learned")
    counts, history = observe(node, Counts()), node.memory.eviction.history
    node.find(PROMPT)
    before = history.now, history.last_run
    for _ in range(5):
        node.find(PROMPT, is_refresh=is_refresh)
    assert ((history.now, history.last_run) == before) is is_refresh
    assert (counts.num_requests, counts.num_answers) == (1 if is_refresh else 6, 6)


def test_a_preempted_request_does_not_fork_from_itself():
    node = Node(tiers=())
    forks, output = observe(node, SharedPrefixTable()), chain("output", 2)
    node.find(PROMPT, request_id="r")
    node.find(PROMPT + output, request_id="r", is_refresh=True)
    next_turn = PROMPT + output + chain("next turn", 1)
    assert node.find(next_turn, request_id="s").num_seen == len(PROMPT)
    assert forks.num_shared(unpack(b"".join(next_turn))) == 0


@pytest.mark.parametrize("eviction", ["lru", "learned"])
@pytest.mark.parametrize("refreshes", [True, False])
def test_refreshes_keep_the_pages_of_a_queued_request(eviction, refreshes):
    node = Node(num_pages=32, tiers=(), eviction=eviction)
    node.memory.eviction.clock = lambda: node.now
    node.save(PROMPT)
    node.find(PROMPT)
    for second in range(20):
        node.settle(1.0)
        if refreshes:
            node.find(PROMPT, is_refresh=True)
        node.find(other := chain(f"other {second}", 4))
        node.save(other)
    assert present(node.memory, PROMPT) == ("1111" if refreshes else "0000")
