"""Test which pages a node writes to its disk while the write budget is short."""

from functools import partial

import pytest

from ascend_store.core.pages import Tier
from ascend_store.core.reasons import Reason
from ascend_store.features.write_budget.admission import BudgetAdmission
from ascend_store.features.write_budget.budget import DAY_S, WriteBudget
from ascend_store.node.memory.retention_set import Retention
from ascend_store.node.tiers.child_messages import TierOp
from benchmarks.write_budget import compare
from tests.support.fakes.lower_tiers import Node
from tests.support.fakes.memory_tier import PAGE, chain, run
from tests.support.traces import traffic

PAGE_BYTES = run([]).shape.size_bytes


class RationedNode(Node):
    """A node whose disk may take 1,000 pages a day, of which `num_left` are left."""

    def __init__(self, num_left, tiers=(Tier.DISK,), **options):
        super().__init__(num_pages=4096, tiers=tiers, **options)
        self.budget = WriteBudget(1000 * PAGE_BYTES, lambda: self.now)
        self.budget.spend((1000 - num_left) * PAGE_BYTES)
        disk = self.tiers.write_backs[0]
        is_draining = partial(getattr, self.tiers.leases, "is_draining")
        disk.admission = BudgetAdmission(self.budget, self.memory, disk, is_draining)

    def on_disk(self, keys):
        return "".join(str(int((key, 0) in self.disk.shards)) for key in keys)

    def reasons(self, keys):
        return {self.memory.observers.explain_missing_page(key) for key in keys}


def test_every_page_is_written_while_half_of_the_budget_is_left():
    node = RationedNode(num_left=1000)
    node.save(keys := chain("a", 500))
    assert node.on_disk(keys) == "1" * 500
    assert node.budget.remaining_bytes() == 500 * PAGE_BYTES
    node.assert_nothing_left()


@pytest.mark.parametrize("eviction", ["lru", "learned"])
def test_a_flood_stays_within_the_budget_and_spends_it(eviction):
    node = RationedNode(num_left=300, eviction=eviction)
    for i in range(200):
        node.find(keys := chain(i, 20))
        node.save(keys)
        node.settle(DAY_S / 200)
        assert "01" not in node.on_disk(keys)
    assert 800 <= len(node.disk.shards) <= 1300
    assert node.tiers.counts["pages_withheld.disk"] == 4000 - len(node.disk.shards)
    node.assert_nothing_left()


def test_a_page_that_is_used_again_is_written_before_a_new_one_even_after_its_eviction():
    node = RationedNode(num_left=200)
    node.save(others := chain("others", 100))
    node.save(hit := chain("hit", 3))
    node.save(evicted := chain("evicted", 3))
    assert node.on_disk(hit + evicted) == "000000"
    node.find(hit)
    node.memory.evict(node.memory.present(run(evicted)))
    node.save(evicted)
    assert node.on_disk(hit + evicted) == "111111" and "1" not in node.on_disk(others)
    node.assert_nothing_left()


def test_a_page_is_written_with_the_withheld_pages_before_it():
    node, keys = RationedNode(num_left=200), chain("a", 6)
    node.save(chain("others", 100))
    node.save(keys)
    node.find(keys[3:5])  # The engine has the first pages in its own cache.
    assert node.disk.asked(TierOp.PUT) == keys[:5]


def test_a_refilled_budget_writes_a_new_page_with_its_withheld_prefix():
    node, keys = RationedNode(num_left=0), chain("a", 6)
    node.save(keys[:4])
    node.settle(DAY_S)
    node.save(keys[4:], parent=keys[3])
    assert node.disk.asked(TierOp.PUT) == keys


def test_the_last_of_the_budget_goes_to_pins_and_ends_at_a_prefix():
    node, pinned = RationedNode(num_left=40), chain("pinned", 50)
    pins = node.memory.retention.pins
    pins.put(pin := Retention(id="pin"))
    pins.set_keys(pin, b"".join(pinned))
    node.settle()
    node.save(popular := chain("popular", 3))
    for _ in range(20):
        node.find(popular)
    node.save(pinned)
    assert node.on_disk(popular + pinned) == "000" + "1" * 40 + "0" * 10


def test_a_withheld_page_misses_with_its_own_reason_until_it_is_written():
    node, keys = RationedNode(num_left=0), chain("a", 3)
    node.save(keys)
    node.memory.evict(node.memory.present(run(keys)))
    assert node.reasons(keys) == {Reason.WRITE_BUDGET}
    node.settle(DAY_S)
    node.save(keys)
    node.memory.evict(node.memory.present(run(keys)))
    assert node.reasons(keys) == {Reason.EVICTED}


def test_the_budget_covers_pages_fetched_from_the_backend_and_spares_the_backend():
    node = RationedNode(num_left=0, tiers=(Tier.DISK, Tier.BACKEND))
    node.backend.add(fetched := chain("fetched", 3))
    assert node.load(run(fetched, tiers=bytes([Tier.BACKEND] * 3))) is None
    node.save(saved := chain("saved", 3))
    assert not node.disk.shards and node.backend.asked(TierOp.PUT) == saved
    assert node.tiers.counts["pages_withheld.disk"] == 6
    node.assert_nothing_left()


def test_pages_that_wait_for_a_stalled_disk_count_against_the_budget():
    node = RationedNode(num_left=600)
    node.disk.stalled = {TierOp.PUT}
    for i in range(100):
        node.save(chain(i, 20))
    assert 100 * PAGE < node.tiers.write_backs[0].backlog_bytes <= 550 * PAGE_BYTES


@pytest.mark.parametrize("policy", ["lru", "learned"])
def test_ranking_gets_more_hits_from_a_budget_than_first_come_does(policy):
    requests = traffic.trace(traffic.conversations(gap=100), 1500)
    rows = {row.name.split("%")[-1]: row for row in compare(requests, policy, 300, shares=(0.25,))}
    assert rows[": written"].met
    assert rows[": hits"].value > rows[", first come: hits"].value + 1
