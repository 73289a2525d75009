"""A tier's calls are spread over its lanes and processes, which live and die together."""

import itertools

import pytest

from ascend_store.backend import Lanes
from ascend_store.core.backend import Result
from ascend_store.core.pages import KEY_BYTES, PageShape, Tier
from ascend_store.node.tiers import processes
from ascend_store.node.tiers.child_group import ChildGroup
from ascend_store.node.tiers.child_messages import TierOp, TierReply, TierState
from ascend_store.node.tiers.tier_client import TierClient
from ascend_store.protocol.wire import FatalError
from tests.support.fakes.lower_tiers import FakeStore

SHAPE = PageShape((1 << 16,))
LANES = Lanes(num_gets=12, num_puts=4, num_get_processes=3, num_put_processes=2)


class Tiered:
    def __init__(self, num_connected=3):
        self.store, self.now, self.results, self.freed = FakeStore(), 0.0, [], []
        self.client = TierClient(
            Tier.BACKEND,
            "fake",
            lambda on_message: ChildGroup(self.store.spawn, LANES, self.clock, on_message),
            2.0,
            1 << 40,
            self.clock,
            lanes=LANES,
        )
        self.children = self.store.children
        for child in self.children[:num_connected]:
            child.on_message(child, TierState(figures={}))

    def clock(self):
        return self.now

    def fill(self, op):
        """Send calls until the client takes no more, and return how many each process has."""
        while count := self.client.num_pages_to_send(op, SHAPE):
            self.client.call(op, bytes(count * KEY_BYTES), SHAPE, [0] * count, self.on_done)
        return [sum(call.op is op for call in child.calls) for child in self.children]

    def answer(self, child):
        while child.calls:
            call = child.calls.pop()
            child.on_message(child, TierReply(id=call.id, results=bytes(len(call.offsets))))

    def on_done(self, results, when_safe):
        self.results.append(results[0])
        when_safe(lambda: self.freed.append(results[0]))


def test_gets_and_puts_fill_every_lane_of_their_processes_and_other_calls_go_to_the_first():
    tier = Tiered()
    assert tier.fill(TierOp.GET) == [4, 4, 4]
    assert tier.fill(TierOp.PUT) == [2, 2, 0]
    tier.client.call(TierOp.EXISTS, bytes(KEY_BYTES), SHAPE, (), tier.on_done)
    assert tier.children[0].calls[-1].op is TierOp.EXISTS


def test_a_process_that_answers_first_gets_the_next_calls():
    tier = Tiered()
    tier.fill(TierOp.GET)
    tier.now += 0.01
    tier.answer(tier.children[2])
    assert tier.fill(TierOp.GET) == [4, 4, 4]


def test_a_process_that_is_still_connecting_delays_no_call():
    tier = Tiered(num_connected=2)
    assert tier.client.is_connected
    assert tier.fill(TierOp.GET) == [6, 6, 0]


def test_a_slow_link_is_shared_among_all_lanes():
    tier = Tiered()
    tier.fill(TierOp.GET)
    tier.now += 2.0  # so the window is an eighth of what 12 full calls carry
    for child in tier.children:
        tier.answer(child)
    assert tier.fill(TierOp.GET) == [4, 4, 4]


def test_one_failure_ends_every_process_and_memory_is_freed_once_the_last_has_exited():
    tier = Tiered()
    tier.fill(TierOp.GET)
    tier.children[1].on_message(tier.children[1], FatalError(error="it crashed"))
    assert all(child.is_killed for child in tier.children)
    assert (tier.client.error, tier.results) == ("it crashed", [Result.FAILED] * 12)
    for child in tier.children[:3]:
        tier.client.tick()
        assert not tier.freed
        child.has_exited = True
    tier.client.tick()
    assert len(tier.freed) == 12


def test_a_group_that_cannot_start_whole_leaves_no_process():
    store, attempts = FakeStore(), itertools.count()

    def spawn(on_message):
        if next(attempts) == 2:
            raise OSError("too many processes")
        return store.spawn(on_message)

    with pytest.raises(OSError, match="too many"):
        ChildGroup(spawn, LANES, lambda: 0.0, print)
    assert [child.is_killed for child in store.children] == [True, True]


@pytest.mark.parametrize(
    ("num_cores", "memory_gib", "expected"),
    [(2, 512, 4), (12, 512, 12), (192, 512, 32), (192, 3, 4)],
)
def test_lanes_grow_with_the_cores_unless_the_node_is_small(
    monkeypatch, num_cores, memory_gib, expected
):
    monkeypatch.setattr(processes, "num_usable_cores", lambda: num_cores)
    assert processes.default_num_lanes(memory_gib << 30) == expected
