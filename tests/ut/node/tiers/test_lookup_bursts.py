"""Test a burst of lookups on a node whose backend takes time to answer."""

from collections import Counter

import pytest

from ascend_store.core.pages import LayoutEntry, PageOwner, Tier
from ascend_store.core.reasons import Reason
from ascend_store.node.engine_sessions import EngineSession
from ascend_store.node.tiers.child_messages import TierOp
from ascend_store.node.tiers.lookup_bursts import MAX_SEARCHES
from ascend_store.protocol import wire
from tests.support.fakes.lower_tiers import Node
from tests.support.fakes.memory_tier import chain, lookup

WAIT_S = 0.4


class Client:
    """An engine that records the result of each lookup, and how long that took."""

    def __init__(self, node):
        self.node, self.session = node, EngineSession(0, self.receive)
        self.sent_at, self.results, self.took_s = [], {}, {}

    def send(self, keys):
        request = lookup(keys)
        request.id, request.wait_s, request.directory = len(self.sent_at), WAIT_S, bytes(16)
        request.layout_entry, request.owner = LayoutEntry(num_shards=(1, 1)), PageOwner("model")
        self.sent_at.append(self.node.now)
        self.node.tiers.handle(self.session, request)

    def receive(self, reply):
        if isinstance(reply, wire.LookupResult):
            assert reply.id not in self.results
            self.results[reply.id] = reply
            self.took_s[reply.id] = self.node.now - self.sent_at[reply.id]

    @property
    def errors(self):
        return Counter(result.error for result in self.results.values())


def run(node, call_s, until=None):
    """Let the backend answer one call in each `call_s`. Return how many such turns it took."""
    for num_turns in range(10_000):
        if until() if until else not node.tiers.tier_lookups:
            return num_turns
        node.now += call_s
        node.backend.work()
        node.tiers.advance()
    raise AssertionError("the lookups never end")


def burst(client, count, num_pages=4):
    """Look up prompts that share their first page. The backend lacks every third's last page."""
    for i in range(count):
        keys = chain("shared", 1) + chain(f"prompt {i}", num_pages - 1)
        client.node.backend.add(keys if i % 3 else keys[:-1])
        client.send(keys)


@pytest.mark.parametrize(("count", "num_pages"), [(1000, 4), (40, 600)])
def test_a_burst_that_outlasts_the_lookup_timeout_hits_with_few_calls(count, num_pages):
    client = Client(node := Node())
    burst(client, count, num_pages)
    assert run(node, call_s=0.03) < 200
    assert max(client.took_s.values()) > WAIT_S
    assert client.errors == {None: count} and not node.tiers.counts["outages.backend"]
    found = bytes([Tier.BACKEND]) * num_pages
    for i, result in client.results.items():
        assert result.prefix == (found if i % 3 else found[:-1] + b"\0")
    assert list(client.results) == list(range(count))
    node.assert_nothing_left()


@pytest.mark.parametrize("stalled", [{TierOp.EXISTS}, set(TierOp)], ids=["queries", "all"])
def test_a_stalled_backend_delays_a_burst_no_longer_than_one_lookup(stalled):
    client = Client(node := Node())
    node.backend.stalled = stalled
    for _ in range(3):
        burst(client, 100)
        node.settle(0.1)
    run(node, call_s=0.01)
    assert client.errors == {Reason.BACKEND_LATE: 300}
    assert max(client.took_s.values()) < WAIT_S + 0.02
    assert len(node.backend.children[0].calls) < 8, "abandoned queries would delay the recovery"


def test_a_stall_in_the_middle_of_a_burst_ends_the_rest_within_one_timeout():
    client = Client(node := Node())
    burst(client, 1000)
    run(node, call_s=0.03, until=lambda: len(client.results) > 500)
    node.backend.stalled = set(TierOp)
    assert run(node, call_s=0.01) <= WAIT_S / 0.01 + 1
    assert set(client.errors) == {None, Reason.BACKEND_LATE}


def test_a_backend_that_fails_during_a_burst_ends_every_lookup_at_once():
    client = Client(node := Node())
    burst(client, 200)
    run(node, call_s=0.001, until=lambda: client.results)
    num_answered, child = len(client.results), node.backend.children[0]
    child.on_message(child, wire.FatalError(error="it has crashed"))
    node.tiers.advance()
    assert client.errors == {None: num_answered, Reason.BACKEND_DOWN: 200 - num_answered}


def test_a_burst_delays_neither_a_hit_in_memory_nor_another_engine():
    node = Node()
    busy, quiet = Client(node), Client(node)
    node.save(chain("in memory", 4))
    quiet.send(chain("in memory", 4))
    node.settle()
    burst(busy, 500)
    busy.send(chain("in memory", 4))
    assert list(busy.results) == [500]
    quiet.send(chain("absent", 4))
    run(node, call_s=0.001, until=lambda: 1 in quiet.results)
    assert len(busy.results) <= 2 * MAX_SEARCHES
