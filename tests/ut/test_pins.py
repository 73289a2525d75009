import os
import time

import pytest

from ascend_store.core.profile import Hashed, Profile
from ascend_store.node.desk import pins
from ascend_store.node.desk.context import Context
from ascend_store.node.desk.desk import Desk
from ascend_store.node.desk.messages import Call
from ascend_store.node.tier import MemoryTier
from ascend_store.node.tiers import Tiers
from ascend_store.v1 import admin_pb2 as pb
from tests.ut.test_profiles import LISTING, SPEC

PROFILE = Profile("0" * 32, "default", bytes(16), SPEC, LISTING)


@pytest.mark.parametrize(
    ("limit", "value", "error"),
    [("MAX_PINS", 2, "the limit is 2 pins"), ("_MAX_CHAIN_BYTES", 4096, "the limit is 4 KiB")],
)
def test_pins_are_bounded_and_a_renewal_adds_none(monkeypatch, limit, value, error):
    monkeypatch.setattr(pins, limit, value)
    memory, answers = MemoryTier(64 << 20), []
    node = Context("n", None, Tiers(memory, [], 60, time.monotonic), memory.rules, None, list, dict)
    desk = Desk(pins.Pins(node).handlers(), answers.append)

    def pin(hashes):
        request = pb.PinRequest(ttl={"seconds": 3600}).SerializeToString()
        desk.take(Call(method="Pin", request=request, prompts=[Hashed(PROFILE, hashes, 3201)]))
        while desk.has_more:
            desk.advance()
        memory.rules.merge(pb.PinResponse.FromString(answers[-1].response).outcome.rules)
        return answers[-1].error

    first, second, third = (os.urandom(1600) for _ in range(3))
    assert [pin(first), pin(second), pin(first)] == ["", "", ""]
    assert pin(third).startswith(error)
