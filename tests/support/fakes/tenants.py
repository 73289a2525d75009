"""A memory tier with a fake clock, and helpers that set its tenants' quotas and pins."""

from ascend_store.core.pages import PageOwner
from ascend_store.features.eviction_policies import EVICTIONS
from ascend_store.node.memory.index import NONE, unpack
from ascend_store.node.memory.retention_set import Retention
from ascend_store.rules.store import RuleStore
from ascend_store.v1 import admin_pb2 as pb
from tests.support.fakes.memory_tier import PAGE, ObservedMemory

A, B = PageOwner("a", "a"), PageOwner("b", "b")


class Memory(ObservedMemory):
    """A memory tier whose clock only `settle` advances."""

    def __init__(self, num_pages, eviction=EVICTIONS["lru"]):
        self.now = 1000.0
        super().__init__(num_pages * PAGE, eviction, RuleStore(lambda: self.now))

    def settle(self, seconds=0):
        self.now += seconds
        self.reaper.advance(self.now)
        while self.reaper.has_more:
            self.reaper.advance(self.now)


def set_quota(tier, tenant, max_pages=0, reserved=0, pinned=None):
    quota = pb.Quota(tenant=tenant, max_bytes=max_pages * PAGE, reserved_bytes=reserved * PAGE)
    if pinned is not None:
        quota.max_pinned_bytes = pinned * PAGE
    tier.rules.merge([tier.rules.dated(pb.Rule(name=f"quota/{tenant}", quota=quota))])


def pin(tier, pin_id, keys):
    tier.retention.pins.put(Retention(id=pin_id, keys=b"".join(keys)))


def retained(tier, keys):
    rows = tier.find(unpack(b"".join(keys)))
    return "".join(str(int(row != NONE and not tier._index.ranked_by[row])) for row in rows)
