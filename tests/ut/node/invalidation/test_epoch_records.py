"""Test a namespace's epoch record in the lower tiers, through simulated outages."""

import time

import msgspec
import pytest

from ascend_store.core.backend import Result
from ascend_store.core.pages import PageOwner, Tier
from ascend_store.core.reasons import Mode, Reason
from ascend_store.features.fleet.membership import membership
from ascend_store.node.invalidation.membership import (
    LISTED_FOR_S,
    SERVES_FOR_S,
    NodeIdentity,
)
from ascend_store.node.invalidation.roster import RosterEntry
from ascend_store.node.tiers.child_messages import TierOp
from ascend_store.rules.store import RuleStore, invalidation
from ascend_store.storage.layout_directory import epoch_entries, epochs_key
from ascend_store.v1 import admin_pb2 as pb
from tests.support.fakes.lower_tiers import FakeStore, Node
from tests.support.fakes.memory_tier import chain

KEYS, RECORD, OLD = chain("a", 3), epochs_key("ns"), PageOwner("ns")


@pytest.fixture
def node():
    node = Node(tiers=(Tier.DISK, Tier.BACKEND))
    offset_s = time.time() - node.now
    node.memory.rules.clock = lambda: node.now + offset_s
    node.disk.add(KEYS[:2])
    node.backend.add(KEYS)
    return node


def ask(node):
    found = node.find(KEYS, owner=OLD)
    return "".join(map(str, found.prefix)), found.error


def recorded(store):
    return list(store.directories[RECORD].values())


def unrecorded(node):
    return [link.status()["unrecorded_invalidations"] for link in node.tiers.tier_clients]


@pytest.mark.parametrize("tier", [Tier.DISK, Tier.BACKEND])
def test_the_epoch_record_of_either_tier_is_read_before_any_page_and_copied_to_the_other(
    node, tier
):
    node.stores[tier].directories[RECORD] = epoch_entries(7)
    assert (ask(node), node.memory.rules.epoch("ns")) == (("000", None), 7)
    assert not node.disk.asked(TierOp.EXISTS) and not node.backend.asked(TierOp.EXISTS)
    node.settle(0.1)
    assert recorded(node.disk) == recorded(node.backend) == [7, 7, 7]


def test_a_record_that_cannot_be_read_is_not_an_empty_one(node):
    node.backend.list_result = Result.FAILED
    assert ask(node) == ("000", Reason.BACKEND_DOWN)
    node.backend.list_result = Result.OK
    assert ask(node) == ("223", None)
    node.backend.list_result = Result.FAILED
    node.settle(1.1)
    assert ask(node) == ("220", Reason.BACKEND_DOWN)


def test_the_disk_is_not_used_until_the_fleets_rules_arrive(node):
    node.memory.rules.is_current = False
    assert ask(node) == ("333", Reason.FLEET_DOWN)
    node.memory.rules.is_current = True
    assert ask(node) == ("223", None)


def test_a_namespace_in_use_is_polled_and_an_idle_one_is_read_at_its_next_lookup(node):
    ask(node)
    node.backend.directories[RECORD] = epoch_entries(7)
    node.settle(1.1)
    assert node.memory.rules.epoch("ns") == 7
    node.find(KEYS, owner=PageOwner("idle"))
    node.settle(700)
    node.backend.directories[epochs_key("idle")] = epoch_entries(8)
    node.settle(5)
    assert node.memory.rules.epoch("idle") == 0
    assert not any(node.find(KEYS, owner=PageOwner("idle")).prefix)


def test_a_record_is_written_without_an_engine_after_an_outage_and_again_if_it_is_lost(node):
    node.backend.list_result = Result.FAILED
    node.memory.rules.merge([invalidation("ns", 7)])
    node.settle()
    assert unrecorded(node) == [0, 1]
    node.backend.list_result = Result.OK
    for _ in range(3):
        node.settle(1.1)
    assert unrecorded(node) == [0, 0]
    node.backend.directories.clear()
    node.settle(31)
    assert recorded(node.backend) == [7, 7, 7]


def test_an_invalidation_first_read_from_a_tier_still_gets_its_author():
    rules, signed = RuleStore(), invalidation("ns", 7, "alice")
    rules.learn_epoch("ns", 7)
    assert rules.merge([signed, invalidation("ns", 7)]) == [signed]


def test_a_new_switch_overrides_one_dated_by_a_faster_clock():
    rules = RuleStore(lambda: 1000.0)
    ahead = pb.Rule(name="switch/a", switch={"engine": "a", "mode": pb.MODE_ON})
    ahead.update_time.FromSeconds(2000)
    rules.merge([ahead])
    rules.merge([rules.dated(pb.Rule(name="switch/", switch={"mode": pb.MODE_OFF}))])
    assert rules.mode("a") is Mode.OFF


def test_a_long_disconnected_node_raises_its_epoch_before_it_rejoins_the_roster():
    node = Node()
    node.save(KEYS)
    assert ask(node) == ("111", None)
    node.backend.list_result = Result.FAILED
    node.settle(LISTED_FOR_S)
    node.backend.directories.clear()
    node.backend.list_result, node.backend.stalled = Result.OK, {TierOp.SLOTS}
    ask(node)
    assert node.memory.rules.epoch("ns") > 0


def test_a_node_that_is_on_the_roster_again_serves_nothing_until_it_has_read_the_record():
    node = Node()
    node.save(KEYS)
    assert ask(node) == ("111", None)
    node.backend.stalled = {TierOp.LIST}
    node.settle(LISTED_FOR_S)
    answers = node.lookup(KEYS, owner=OLD)
    node.settle(0.5)
    assert node.tiers.tier_lookups.roster.may_trust_cached_epochs
    assert [any(found.prefix) for found in answers] == [False]


def test_a_short_lived_node_removes_the_entries_of_nodes_that_left_long_ago():
    store = FakeStore()
    gone = RosterEntry("run", "other", "b", False, time.time() - 2 * LISTED_FOR_S, has_left=True)
    store.records[20] = msgspec.msgpack.encode(gone)
    Node(stores={Tier.BACKEND: store}).settle(1)
    assert msgspec.msgpack.encode(gone) not in store.records.values()


@pytest.mark.parametrize("tiers", [(), (Tier.BACKEND,)])
@pytest.mark.parametrize("has_disk", [False, True])
def test_a_node_that_its_fleet_no_longer_waits_for_serves_nothing(has_disk, tiers):
    """The node may use a different backend from the node that invalidates."""
    node = Node(tiers=tiers, identity=NodeIdentity("id", "a", has_disk, is_in_fleet=True))
    rules = node.memory.rules
    node.save(KEYS)
    rules.merge([rules.dated(membership("a", has_disk, rules.clock()))])
    node.settle(SERVES_FOR_S - 1)
    assert ask(node) == ("111", None)
    node.settle(2)
    assert ask(node) == (("111", None) if has_disk else ("000", Reason.FLEET_DOWN))
    rules.merge([rules.dated(membership("a", has_disk, rules.clock()))])
    assert ask(node) == ("111", None)
