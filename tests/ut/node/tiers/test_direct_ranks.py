"""Test direct transfer: the ranks move the data, and the node's own tier client moves none."""

from math import inf

import pytest

from ascend_store.core.pages import LayoutEntry, Tier
from ascend_store.core.reasons import Reason
from ascend_store.node.memory.memory_tier import ClientLeases
from ascend_store.node.tiers.child_messages import TierOp
from ascend_store.protocol import wire
from tests.support.fakes.lower_tiers import Node
from tests.support.fakes.memory_tier import chain

KEYS = chain("a", 3)
DIRECT = {"direct_engine": "ours", "spans_nodes": True}


@pytest.fixture
def node():
    node = Node(moves_data=False)
    node.backend.add(KEYS)
    yield node
    assert {op for op, _ in node.backend.log} <= {TierOp.EXISTS}
    node.assert_nothing_left()


def attach(node, engine="ours", state="up", **said):
    """Attach a rank. Return it, and the list that receives the node's requests to it."""
    rank, errands = ClientLeases(), []
    said = wire.DirectRankStatus(engine=engine, name="fake", state=state, **said)
    node.tiers.ranks.on_status(rank, 1, errands.append, said)
    assert errands.pop() == wire.MaxAgeUpdate(max_age_s={})
    return rank, errands


def test_a_rank_that_is_down_costs_its_own_engine_its_hits_and_no_other(node):
    attach(node)
    attach(node, "theirs", "down")
    assert node.find(KEYS, **DIRECT).prefix == bytes([Tier.BACKEND] * 3)
    rank, _ = attach(node, "ours", "down")
    found = node.find(KEYS, **DIRECT)
    assert (any(found.prefix), found.error) == (False, Reason.BACKEND_DOWN)
    node.tiers.disconnect(rank)
    assert all(node.find(KEYS, **DIRECT).prefix)


def test_the_backends_throughput_is_that_of_the_engines_slowest_rank(node):
    attach(node, "theirs", get_bytes_per_s=1000)
    assert node.find(KEYS, **DIRECT).speeds == {Tier.BACKEND: inf}
    attach(node, get_bytes_per_s=2000)
    attach(node, get_bytes_per_s=3000)
    assert node.find(KEYS, **DIRECT).speeds == {Tier.BACKEND: 2000}


def test_a_rank_that_stalls_on_the_layout_directory_is_skipped(node):
    asked = DIRECT | {"directory": bytes(16)}
    stalled, errands = attach(node)
    answers = node.lookup(KEYS, **asked)
    node.settle(2)
    assert ([found.error for found in answers], len(errands)) == ([Reason.BACKEND_LATE], 1)
    assert all(node.find(KEYS, **asked).prefix)
    assert len(errands) == 1

    rank, errands = attach(node)
    answers = node.lookup(KEYS, **asked)
    node.tiers.ranks.on_proxy_reply(
        rank, wire.ProxyReply(id=errands[0].id, layout_entries=errands[0].layout_entries)
    )
    node.settle()
    assert all(answers[0].prefix)
    node.tiers.disconnect(stalled)


def test_a_lookup_continues_when_the_rank_that_it_waits_for_dies(node):
    rank, _ = attach(node)
    answers = node.lookup(KEYS, directory=bytes(16), **DIRECT)
    node.tiers.disconnect(rank)
    node.settle()
    assert all(answers[0].prefix)


@pytest.mark.parametrize(("shift", "num_shards"), [(1, 1), (0, 1 << 40), (0, -1)])
def test_a_bad_reply_from_a_rank_fails_only_that_rank(node, shift, num_shards):
    rank, errands = attach(node)
    node.lookup(KEYS, directory=bytes(16), **DIRECT)
    layout_entries = ((LayoutEntry(b"x", (num_shards, 0)), 0),)
    with pytest.raises(wire.ProtocolError):
        node.tiers.ranks.on_proxy_reply(
            rank, wire.ProxyReply(id=errands[0].id + shift, layout_entries=layout_entries)
        )
