"""The limits on pins, the replication of their rules, and the fetching of pinned pages."""

import itertools
import os
import time

import msgspec
import pytest

from ascend_store.admin.handlers.context import HandlerContext
from ascend_store.admin.handlers.runner import HandlerRunner
from ascend_store.admin.messages import HandlerCall
from ascend_store.core.backend import Result
from ascend_store.core.namespace import HashedPrompt, NamespaceInfo
from ascend_store.features.pins import handlers
from ascend_store.features.pins.manager import PinManager
from ascend_store.node.memory.memory_tier import MemoryTier
from ascend_store.node.node import Node as RealNode
from ascend_store.node.tiers.child_messages import TierOp
from ascend_store.rules import store
from ascend_store.rules.store import RuleStore
from ascend_store.settings import load_settings
from ascend_store.v1 import admin_pb2 as pb
from tests.support.fakes.dense_layout import LAYOUT_ENTRY, SPEC
from tests.support.fakes.lower_tiers import Node

NAMESPACE = NamespaceInfo("0" * 32, "default", bytes(16), SPEC, LAYOUT_ENTRY)


@pytest.mark.parametrize(
    ("limit", "value", "error"),
    [("MAX_PINS", 2, "the limit is 2 pins"), ("_MAX_CHAIN_BYTES", 4096, "the limit is 4 KiB")],
)
def test_pins_are_bounded_and_a_renewal_adds_none(monkeypatch, limit, value, error):
    monkeypatch.setattr(handlers, limit, value)
    memory, replies = MemoryTier(64 << 20, rules=RuleStore()), []
    node = HandlerContext(
        "n", None, RealNode(memory, [], 60, time.monotonic), memory.rules, None, dict
    )
    PinManager(node)  # It applies each rule that is merged.
    runner = HandlerRunner(handlers.PinHandlers(node).handlers(), replies.append)

    def pin(hashes):
        request = pb.PinRequest(ttl={"seconds": 3600}).SerializeToString()
        runner.submit(
            HandlerCall(
                method="Pin", request=request, prompts=[HashedPrompt(NAMESPACE, hashes, 3201)]
            )
        )
        while runner.has_more:
            runner.advance()
        memory.rules.merge(pb.PinResponse.FromString(replies[-1].response).outcome.rules)
        return replies[-1].error

    first, second, third = (os.urandom(1600) for _ in range(3))
    assert [pin(first), pin(second), pin(first)] == ["", "", ""]
    assert pin(third).startswith(error)


def test_a_pin_is_refused_if_other_tenants_pins_leave_it_no_room():
    hashes = os.urandom(1600)
    size_bytes = sum(handlers._page_sizes(HashedPrompt(NAMESPACE, hashes, 3201)).values())
    memory, replies = MemoryTier(3 * size_bytes, rules=RuleStore()), []
    node = HandlerContext(
        "n", None, RealNode(memory, [], 60, time.monotonic), memory.rules, None, dict
    )
    PinManager(node)  # It applies each rule that is merged.
    runner = HandlerRunner(handlers.PinHandlers(node).handlers(), replies.append)
    request = pb.PinRequest(ttl={"seconds": 3600}).SerializeToString()
    for tenant in "ab":
        prompt = HashedPrompt(NAMESPACE._replace(id=tenant * 32, tenant=tenant), hashes, 3201)
        runner.submit(HandlerCall(method="Pin", request=request, prompts=[prompt]))
        while runner.has_more:
            runner.advance()
        memory.rules.merge(pb.PinResponse.FromString(replies[-1].response).outcome.rules)
    assert [reply.code for reply in replies] == [None, "RESOURCE_EXHAUSTED"]
    assert replies[1].error.startswith("the pins of all tenants")


@pytest.mark.parametrize(
    "chains", [b"noise", msgspec.msgpack.encode([HashedPrompt(NAMESPACE, b"odd", 99)])]
)
def test_a_pin_that_cannot_be_applied_is_dropped_with_one_log_line(caplog, chains):
    memory = MemoryTier(64 << 20, rules=RuleStore())
    node = HandlerContext(
        "n", None, RealNode(memory, [], 60, time.monotonic), memory.rules, None, dict
    )
    manager = PinManager(node)
    rule = pb.Rule(name="pin/p", pin={"chains": chains}, expire_time={"seconds": 1 << 35})
    memory.rules.merge([rule])
    while manager.has_more:
        manager.tick()
    assert caplog.messages == ["cannot apply pin 'p'"]


def test_the_tombstones_of_pins_are_bounded_alike_on_every_node(monkeypatch):
    monkeypatch.setattr(store, "MAX_PIN_TOMBSTONES", 2)
    made = [pb.Rule(name=f"pin/{i}", update_time={"seconds": i // 2}) for i in range(3)]
    made += [pb.Rule(name="pin/held", pin={}), pb.Rule(name="switch/lifted")]
    for order in (made, made[::-1]):
        (copy := store.RuleStore()).merge(order)
        assert {rule.name for rule in copy} == {"pin/1", "pin/2", "pin/held", "switch/lifted"}


@pytest.mark.parametrize("last", [{"pin": {}}, {}], ids=["expired", "unpinned"])
def test_a_stale_node_does_not_restore_a_pin_that_was_shortened_or_removed(last):
    def version(made_s, until_s, **kind):
        times = {"update_time": {"seconds": made_s}, "expire_time": {"seconds": until_s}}
        return pb.Rule(name="pin/p", author="alice", **times, **kind)

    def restarted(held, now):
        (copy := store.RuleStore(lambda: now)).merge(held)
        copy.forget_expired()
        return copy

    made = [version(1, 1000, pin={}), version(2, 500, pin={}), version(3, 10, **last)]
    for order in itertools.permutations(made):
        copy = restarted(restarted(order, now=4), now=5)
        assert copy.in_force() == (made[2:] if last else [])
        copy = restarted(copy, now=20)
        assert copy.merge(made[:2]) == [] and copy.in_force() == []
        assert list(restarted(copy, now=1000)) == []


def test_a_pin_retries_its_lookup_soon_after_a_long_outage():
    node = Node()
    copy = node.memory.rules
    copy.clock = lambda: node.now
    manager = PinManager(HandlerContext("n", load_settings({}), node.tiers, copy, None, dict))
    chains = msgspec.msgpack.encode([HashedPrompt(NAMESPACE, os.urandom(64), 129)])
    copy.merge([pb.Rule(name="pin/p", pin={"chains": chains}, expire_time={"seconds": 1 << 35})])
    for result, seconds in ((Result.FAILED, 70), (Result.OK, 30)):
        assert not node.backend.asked(TierOp.PEEK)
        node.backend.list_result = result
        for _ in range(4 * seconds):
            node.settle(0.25)
            manager.tick()
    assert node.backend.asked(TierOp.PEEK)
