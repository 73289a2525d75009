"""Pins, keeps, holds, reservations and pages in transit together leave room to work."""

from itertools import permutations

import pytest

from ascend_store.core.pages import PageOwner, Tier
from ascend_store.core.reasons import Reason
from ascend_store.node.memory.memory_tier import ClientLeases
from ascend_store.node.memory.retention_set import Retention
from tests.support.fakes.lower_tiers import Node
from tests.support.fakes.memory_tier import PAGE, chain, present, run
from tests.support.fakes.transfer_holds import TRANSIT, create_hold, flood, send

NUM_PAGES = 32
HALF = NUM_PAGES // 2


def fill_pins(node, as_keeps=False):
    keys = chain("kept" if as_keeps else "pinned", HALF)
    entries = node.memory.retention.keeps if as_keeps else node.memory.retention.pins
    entries.put(Retention(id="full", keys=b"".join(keys)))
    for key in keys:
        node.save([key])


def fill_keeps(node):
    fill_pins(node, as_keeps=True)


def fill_transfer_holds(node):
    for key in chain("held", NUM_PAGES):
        create_hold(node, run([key]))
        node.save([key])


def fill_transit(node):
    for key in chain("pages", NUM_PAGES):
        create_hold(node, pages := run([key], owner=TRANSIT), name="outgoing")
        send(node, pages)


def fill_reservations(node):
    """Use a new client for each reservation, so that the limit per client does not apply."""
    for key in chain("reserved", NUM_PAGES):
        node.save([key])
        node.read(run([key]), ClientLeases(), every_page=True)


@pytest.mark.parametrize(
    "fills",
    list(
        permutations(
            [fill_pins, fill_keeps, fill_transfer_holds, fill_transit, fill_reservations], 2
        )
    ),
    ids=lambda fills: "-".join(fill.__name__ for fill in fills),
)
def test_saves_and_fetches_go_on_with_everything_at_its_limit(fills):
    node, stored, new = Node(NUM_PAGES), chain("in the backend", 6), chain("new", 6)
    node.backend.shards |= {(key, 0) for key in stored}
    for fill in (*fills, fill_pins, fill_transfer_holds, fill_transit, fill_reservations):
        fill(node)
    assert node.save(new) is None and present(node.memory, new) == "111111"
    assert node.load(run(stored, tiers=bytes([Tier.BACKEND]) * 6)) is None


@pytest.mark.parametrize("eviction", ["lru", "learned"])
@pytest.mark.parametrize("owner", [PageOwner(), TRANSIT], ids=["vllm", "sglang"])
def test_a_transfer_survives_other_traffic_beside_full_pins(eviction, owner):
    node, keys = Node(NUM_PAGES, tiers=(), eviction=eviction), chain("transferred", 8)
    fill_pins(node)
    create_hold(node, pages := run(keys, owner=owner))
    assert send(node, pages) is None
    flood(node)
    assert node.load(pages) is None
    node.holds.release("a")
    assert node.memory.store.budget.used_bytes == node.memory.retained_bytes == HALF * PAGE


def test_a_node_whose_budget_is_spent_still_receives_a_transfer():
    node, keys = Node(NUM_PAGES), chain("incoming", 6)
    fill_pins(node)
    fill_transit(node)
    node.backend.shards |= {(key, 0) for key in keys}
    create_hold(node, pages := run(keys, owner=TRANSIT, tiers=bytes([Tier.BACKEND]) * 6), name="in")
    assert node.load(pages.sliced(0, 4)) is None
    assert node.load(pages) is Reason.POOL_FULL
    assert node.save(chain("new", 4)) is None


def test_a_pin_that_had_to_wait_for_transfers_takes_effect_after_them():
    node = Node(NUM_PAGES, tiers=())
    fill_transit(node)
    fill_pins(node)
    assert node.memory.retained_bytes == 8 * PAGE
    node.holds.release("outgoing")
    for _ in range(10):
        node.settle(1)
    assert node.memory.retained_bytes == HALF * PAGE


def test_a_page_that_is_pinned_and_reserved_counts_once_and_until_both_have_ended():
    node, all_leases = Node(NUM_PAGES, tiers=()), [ClientLeases() for _ in range(3)]
    fill_pins(node)
    for client_leases in all_leases:
        (grant,) = node.read(run(chain("pinned", HALF)), client_leases, every_page=True)
        assert grant.error is None
    pins = node.memory.retention.pins
    pins.release(pins.get("full"))
    assert node.memory.store.budget.used_bytes == HALF * PAGE
    for client_leases in all_leases:
        node.tiers.disconnect(client_leases)
    assert node.memory.store.budget.used_bytes == 0


def test_a_reservation_waits_for_others_and_is_refused_at_once_if_pins_leave_no_room():
    node, keys, first = Node(NUM_PAGES, tiers=()), chain("hit", 12), ClientLeases()
    fill_pins(node)
    node.save(keys)
    answers = node.read(run(keys), every_page=True)
    node.settle()
    assert [grant.error for grant in answers] == [Reason.NOT_HELD]

    node.read(run(keys[:8]), first, every_page=True)
    assert not (answers := node.read(run(keys[8:]), every_page=True))
    node.tiers.disconnect(first)
    node.settle()
    assert [grant.error for grant in answers] == [None]
