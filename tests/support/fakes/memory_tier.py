"""Helpers that build requests and run them on a memory tier."""

import hashlib
import itertools

from ascend_store.core.pages import PageOwner, PageRun, PageShape
from ascend_store.features.kv_events.event_log import PageEventLog
from ascend_store.features.miss_analysis.eviction_reasons import MissingPageTracker
from ascend_store.node.eviction import LruPolicy
from ascend_store.node.memory.memory_tier import ClientLeases, MemoryTier
from ascend_store.protocol import wire
from ascend_store.rules.store import RuleStore

PAGE = 4096
ANYONE = PageOwner()
_ids = itertools.count(1)


class ObservedMemory(MemoryTier):
    """A memory tier with the two observers that record what happens to its pages."""

    def __init__(self, capacity_bytes, eviction=LruPolicy, rules=None):
        super().__init__(capacity_bytes, eviction, rules or RuleStore())
        tracker = MissingPageTracker(lambda: self.rules.clock())
        self.reasons, self.events = tracker.table, PageEventLog(self.rules.clock)
        self.plugins.add_observer(tracker, self.plugins.guards["miss_analysis"])
        self.plugins.add_observer(self.events, self.plugins.guards["events"])


def chain(name, count):
    return [hashlib.md5(f"{name} {i}".encode()).digest() for i in range(count)]


def run(keys, parent=b"", size=PAGE, num_shards=1, tiers=b"", owner=ANYONE):
    return PageRun(
        b"".join(keys), parent, PageShape((size // num_shards,) * num_shards), tiers, owner
    )


def write(keys, parent=b"", size=PAGE, shard=0, num_shards=1, owner=ANYONE):
    pages = run(keys, parent, size, num_shards, owner=owner)
    return wire.WriteLeaseRequest(id=next(_ids), pages=pages, shards=[shard])


def lookup(keys, keys_per_page=1, checkpoints=()):
    return wire.LookupRequest(
        prefix=b"".join(keys), keys_per_page=keys_per_page, checkpoints=b"".join(checkpoints)
    )


def find(tier, keys, keys_per_page=1, checkpoints=()):
    return tier.lookup(lookup(keys, keys_per_page, checkpoints))


def read(tier, client_leases, keys, lease_id=0):
    return tier.offsets(tier.read(client_leases, lease_id or next(_ids), run(keys))).tolist()


def store(tier, keys, parent=b"", **options):
    """Save pages as a worker does, until the tier refuses. Return how many it stored or had."""
    client_leases, done = ClientLeases(), 0
    while done < len(keys):
        request = write(keys[done : done + 256], keys[done - 1] if done else parent, **options)
        granted = len(tier.write(client_leases, request))
        tier.end(client_leases, request.id, commit=True)
        if not granted:
            break
        done += granted
    return done


def present(tier, keys):
    """Return a 1 or a 0 for each key. Unlike a lookup, this marks no page as used."""
    rows = [tier._index.get(*memoryview(key).cast("Q")) for key in keys]
    return "".join(str(int(tier._index.is_present[row])) for row in rows)
