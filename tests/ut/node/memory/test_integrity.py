"""`check_integrity` accepts a busy memory tier, and names each kind of corruption."""

from types import SimpleNamespace

import numpy as np
import pytest

from ascend_store.core.pages import PageOwner
from ascend_store.features.eviction_policies import EVICTIONS
from ascend_store.node.memory.integrity import IntegrityError
from ascend_store.node.memory.memory_tier import ClientLeases, MemoryTier
from ascend_store.node.memory.retention_set import Retention
from tests.support.fakes.memory_tier import PAGE, chain, run, store, write


@pytest.fixture(params=EVICTIONS)
def busy(request):
    """Return a memory tier that has a page in every state, and handles on its parts."""
    tier, client, keys = (
        MemoryTier(32 * PAGE, EVICTIONS[request.param]),
        ClientLeases(),
        chain(0, 6),
    )
    store(tier, keys)
    store(tier, chain("other tenant", 2), owner=PageOwner(tenant="other"))
    idle, leased, reserved, dropped, _, freed = tier.present(run(keys)).tolist()
    tier.read(client, -1, run(keys[1:2]))
    tier.read(client, -2, run(keys[2:3]), True)
    tier.read(client, -3, run(keys[3:4]))
    tier.write(client, write(chain("being written", 1)))
    tier.allocate_for_fetch(run(chain("being fetched", 1)), urgent=True)
    tier.retention.pins.put(Retention(id="pin", keys=keys[4]))
    tier.evict(np.array([dropped, freed], np.int32))
    tier.check_integrity()
    return SimpleNamespace(
        tier=tier,
        client=client,
        store=tier.store,
        index=tier.store.index,
        tenant=tier.store.class_of(idle).tenant,
        idle=idle,
        leased=leased,
        reserved=reserved,
        freed=freed,
    )


def miscount(owner, counter):
    setattr(owner, counter, getattr(owner, counter) + 1)


CORRUPTIONS = {
    "does not find that row": lambda s: s.index.unlink(s.idle),
    "free list": lambda s: s.index.class_number.put(s.idle, 0),
    "free row": lambda s: s.index.refcount.put(s.freed, 1),
    "number of present pages": lambda s: miscount(s.store, "num_present"),
    "unfinished and dropped pages": lambda s: s.store.unfinished.clear(),
    "of page class": lambda s: miscount(s.store.class_of(s.idle), "num_rows"),
    "node's retained bytes": lambda s: miscount(s.store, "retained_bytes"),
    "allocator's used bytes": lambda s: s.store.allocator.allocate(PAGE),
    "overlap": lambda s: s.index.offset.put(s.leased, s.index.offset[s.idle]),
    "bytes of tenant": lambda s: miscount(s.tenant, "used_bytes"),
    "evictor of tenant": lambda s: s.tenant.evictor.remove(s.idle),
    "node's leased bytes": lambda s: s.client.leases.pop(-1),
    "under write leases": lambda s: miscount(s.client, "write_bytes"),
    "1 leases but refcount 0": lambda s: s.index.refcount.put(s.leased, 0),
    "negative refcount": lambda s: s.index.refcount.put(s.idle, -1),
    "sum of all refcounts": lambda s: s.index.refcount.put(s.idle, 1),
    "rows in the budget": lambda s: s.store.budget.charge(s.reserved, PAGE, -1),
    "budget's used bytes": lambda s: miscount(s.store.budget, "used_bytes"),
    "no entry names it": lambda s: s.store.retain(s.idle),
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_corrupt_state_is_found_and_named(busy, message):
    CORRUPTIONS[message](busy)
    with pytest.raises(IntegrityError, match=message):
        busy.tier.check_integrity()
