"""Test the order in which the node replies to its clients."""

import pytest

from ascend_store.node import lease_scheduler
from ascend_store.protocol import wire
from tests.fuzz.node import Node
from tests.support.fakes import memory_tier

KEYS = memory_tier.chain("prompt", 2)


@pytest.fixture
def node(monkeypatch):
    monkeypatch.setattr(lease_scheduler, "_GIVE_WAY_S", 600)
    with Node(has_backend=False) as node:
        yield node


def after_one_turn(node, clients):
    node.server.serve()
    for client in clients:
        client.channel.fill()
    return [[type(reply) for reply in client.channel.take()] for client in clients]


def test_lookups_are_served_before_queued_saves_and_no_save_is_lost(node):
    *writers, reader = clients = [node.connect() for _ in range(3)]
    for writer, key in zip(writers, KEYS, strict=True):
        writer.channel.send(memory_tier.write([key]))
    reader.channel.send(memory_tier.lookup(KEYS))
    assert after_one_turn(node, clients) == [[wire.LeaseGrant], [], [wire.LookupResult]]
    assert after_one_turn(node, clients) == [[], [wire.LeaseGrant], []]


def test_a_save_that_is_cancelled_while_queued_leases_nothing(node):
    client, write = node.connect(), memory_tier.write(KEYS)
    client.channel.send(write)
    (grant,) = client.send(wire.EndLease(id=write.id, commit=False))
    assert grant.id == write.id
    (state,) = client.send(wire.StatusRequest())
    assert state.status["leased_bytes"] == state.status["used_bytes"] == 0


def test_a_malformed_queued_save_disconnects_only_its_own_client(node):
    client, other = node.connect(), node.connect()
    assert [type(reply) for reply in client.send(memory_tier.write(KEYS, shard=5))] == [
        wire.Refused
    ]
    assert [type(reply) for reply in other.send(memory_tier.write(KEYS))] == [wire.LeaseGrant]


def test_saves_yield_to_lookups_only_briefly(node, monkeypatch):
    monkeypatch.setattr(lease_scheduler, "_GIVE_WAY_S", 0)
    writers = [node.connect() for _ in KEYS]
    for writer, key in zip(writers, KEYS, strict=True):
        writer.channel.send(memory_tier.write([key]))
    assert after_one_turn(node, writers) == [[wire.LeaseGrant]] * 2


def test_a_save_that_waits_shows_in_the_status(node):
    client = node.connect()
    client.channel.send(memory_tier.write(KEYS))
    state, _ = client.send(wire.StatusRequest())
    assert state.status["queues"]["saves"] == 1


def test_a_client_that_is_refused_while_its_save_waits_gets_no_lease(node):
    client = node.connect()
    client.channel.send(memory_tier.write(KEYS))
    assert [type(reply) for reply in client.send(b"\xc1")] == [wire.Refused]
