"""Test holds for P/D transfer, both on ordinary pages and on pages in transit."""

import signal

import pytest

from ascend_store.core.backend import Result
from ascend_store.core.pages import Tier
from ascend_store.core.reasons import Reason
from ascend_store.node.memory import retention
from ascend_store.node.memory.memory_tier import ClientLeases
from ascend_store.node.tiers.child_messages import TierOp
from ascend_store.pool_client.lookup_client import NodeLookupClient
from ascend_store.protocol import wire
from ascend_store.settings import load_settings
from tests.support.fakes.lower_tiers import Node
from tests.support.fakes.memory_tier import PAGE, chain, present, run
from tests.support.fakes.transfer_holds import TRANSIT, begin, create_hold, flood, send
from tests.support.nodes import eventually

KEYS = chain("held", 4)
CHUNK = run(KEYS, owner=TRANSIT)
either_eviction = pytest.mark.parametrize("eviction", ["lru", "learned"])


@either_eviction
@pytest.mark.parametrize("ends_by", ["release", "time"])
def test_held_pages_enter_a_full_memory_and_stay_until_the_hold_ends(eviction, ends_by):
    node = Node(16, tiers=(), eviction=eviction)
    flood(node)
    create_hold(node, run(KEYS))
    assert node.save(KEYS, parent=chain("evicted", 1)[0]) is None
    flood(node, "more")
    assert present(node.memory, KEYS) == "1111"
    if ends_by == "release":
        node.holds.release("a")
    node.settle(11 if ends_by == "time" else 0)
    assert (node.memory.retained_bytes, len(node.holds)) == (0, 0)
    assert node.memory.counts["promises_lapsed"] == (ends_by == "time")


def test_pages_stay_held_until_each_holder_has_released_them():
    node = Node(16, tiers=())
    for holder in "xyz":
        create_hold(node, run(KEYS), f"a#{holder}")
    assert node.save(KEYS) is None
    for name in ("a#y", "a#y", "a"):  # the last one ends the oldest, which is x's
        node.holds.release(name)
    flood(node)
    assert present(node.memory, KEYS) == "1111" and len(node.holds) == 1
    node.holds.release("a#z")
    assert (node.memory.retained_bytes, len(node.holds)) == (0, 0)


def test_a_renewal_extends_a_hold_but_does_not_revive_an_ended_one():
    node = Node(tiers=())
    for name in "ab":
        create_hold(node, run(KEYS), name)
    node.holds.release("b")
    node.settle(8)
    for name in "ab":
        node.holds.renew(name, 10)
    node.settle(8)
    assert len(node.holds) == 1
    node.settle(3)
    assert (len(node.holds), node.memory.counts["promises_lapsed"]) == (0, 1)


def test_a_client_sends_renewals_only_to_a_node_that_supports_them(node):
    pool = NodeLookupClient(load_settings({"dir": node.dir}))
    welcome = eventually(pool.welcome)
    node.process.send_signal(signal.SIGSTOP)  # so that it reads all of these in one turn
    try:
        assert pool.create_hold("renewed", [run(KEYS)], 0)
        pool.renew_hold("renewed", 600)
        welcome.supports_hold_renewal = False
        assert pool.create_hold("not renewed", [run(KEYS)], 0)
        pool.renew_hold("not renewed", 600)
    finally:
        node.process.send_signal(signal.SIGCONT)
    eventually(lambda: node.count("promises_lapsed"))
    assert (node.status()["promises"], node.count("promises_lapsed")) == (1, 1)
    pool.close()


def test_held_pages_are_written_back_first_and_that_ends_the_hold():
    node, others = Node(), chain("other", 40)
    node.backend.stalled = {TierOp.PUT}
    node.save(others)
    create_hold(node, run(KEYS), to_backend=True)
    node.save(KEYS)
    node.backend.stalled = set()
    node.settle()
    puts = node.backend.asked(TierOp.PUT)
    assert puts.index(KEYS[-1]) < puts.index(others[-1])
    assert (node.memory.retained_bytes, len(node.holds)) == (0, 0)
    node.assert_nothing_left()


def test_a_held_page_that_the_backend_has_lost_is_put_again():
    node = Node()
    node.save(KEYS)
    node.backend.shards.clear()
    create_hold(node, run(KEYS), to_backend=True)
    node.settle()
    assert node.backend.shards == {(key, 0) for key in KEYS}
    node.assert_nothing_left()


def test_a_repeated_lookup_finds_pages_and_has_no_side_effects():
    node = Node()
    node.backend.add(KEYS)
    answers = [node.find(KEYS, is_repeat=True) for _ in range(2)]
    assert [(found.prefix, found.num_seen) for found in answers] == [(b"\3" * 4, 0)] * 2


@either_eviction
def test_pages_in_transit_are_never_evicted_and_leave_no_trace(eviction):
    node = Node(16, tiers=(Tier.DISK, Tier.BACKEND), eviction=eviction)
    create_hold(node, CHUNK)
    assert send(node, CHUNK) is None and node.load(CHUNK) is None
    assert not node.memory.events.sequence and not +node.memory.counts
    flood(node)
    assert present(node.memory, KEYS) == "1111"
    node.holds.release("a")
    assert present(node.memory, KEYS) == "0000"
    assert not set(KEYS) & {key for store in node.stores.values() for _, key in store.log}
    node.assert_nothing_left()


def test_pages_in_transit_reach_another_node_and_are_then_removed_everywhere():
    near = Node(tiers=(Tier.DISK, Tier.BACKEND))
    far = Node(stores={Tier.BACKEND: near.backend})
    errors = create_hold(near, CHUNK, to_backend=True)
    send(near, CHUNK)
    assert errors == [None]
    create_hold(far, CHUNK)
    assert far.load(CHUNK._replace(tiers=b"\3" * 4)) is None
    for node in (far, near):
        node.holds.release("a")
        node.settle()
        assert not node.memory.used_bytes and not node.memory.events.sequence
    assert not near.backend.shards and not near.disk.shards


@pytest.mark.parametrize("commit", [True, False])
def test_a_read_that_arrives_before_the_commit_waits_for_it(commit):
    node = Node(tiers=())
    create_hold(node, CHUNK)
    grant = begin(node, CHUNK)
    answers = node.ask(wire.ReadLeaseRequest(runs=[CHUNK], wait_s=5))
    assert not answers
    node.tiers.leases.end(node.client_leases, grant.id, commit)
    node.settle()
    assert [answer.error for answer in answers] == [None if commit else Reason.EVICTED]


def test_a_put_that_ends_after_the_release_is_undone():
    node = Node()
    node.backend.stalled = {TierOp.PUT}
    create_hold(node, CHUNK, to_backend=True)
    send(node, CHUNK)
    node.holds.release("a")
    node.settle()
    node.backend.stalled = set()
    node.settle()
    assert node.backend.asked(TierOp.PUT) and not node.backend.shards
    node.assert_nothing_left()


def test_the_writer_is_told_when_its_pages_cannot_reach_the_backend():
    assert create_hold(Node(tiers=()), CHUNK, to_backend=True) == [Reason.NO_BACKEND]
    node = Node()
    node.backend.put_result = Result.FULL
    errors = create_hold(node, CHUNK, to_backend=True)
    send(node, CHUNK)
    assert set(errors) == {Reason.SAVE_SHED}


@pytest.mark.parametrize("num_shards", [1, 2])
def test_pages_in_transit_are_deleted_with_their_last_hold_even_while_they_are_written(num_shards):
    node, owner = Node(), ClientLeases()
    pages = run(KEYS, num_shards=num_shards, owner=TRANSIT)
    create_hold(node, pages, "a")
    create_hold(node, pages, "b", owner=owner)
    grant = begin(node, pages)
    node.holds.release("a")
    node.tiers.disconnect(owner)
    assert node.memory.used_bytes == 4 * PAGE
    node.tiers.leases.end(node.client_leases, grant.id, commit=True)
    node.settle()
    assert node.memory.used_bytes == node.memory.store.in_transit_bytes == 0


def test_pages_in_transit_have_half_of_the_memory_and_a_write_gets_all_or_nothing():
    node = Node(20, tiers=())
    transfers = [run(chain(name, 4), owner=TRANSIT) for name in "abc"]
    for name, pages in zip("abc", transfers, strict=True):
        create_hold(node, pages, name)
    assert [send(node, pages) for pages in transfers] == [None, None, Reason.POOL_FULL]
    node.holds.release("a")
    assert send(node, transfers[2]) is None


def test_holds_beyond_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr(retention, "HOLD_LIMITS", retention.HOLD_LIMITS._replace(max_entries=1))
    node = Node()
    assert [create_hold(node, CHUNK, name) for name in "ab"] == [[], [Reason.POOL_FULL]]
    assert (len(node.holds), node.memory.counts["promises_refused"]) == (1, 1)
