"""A real `Node` with real tier clients, over fake child processes and a fake clock."""

import itertools

import numpy as np

from ascend_store.core.backend import Result
from ascend_store.core.pages import LayoutEntry, Tier
from ascend_store.features.disagg.transfer_holds import TransferHolds
from ascend_store.features.eviction_policies import EVICTIONS
from ascend_store.node.engine_sessions import EngineSession
from ascend_store.node.invalidation.membership import NodeIdentity
from ascend_store.node.memory.memory_tier import ClientLeases
from ascend_store.node.node import Node as RealNode
from ascend_store.node.tiers.child_messages import TierCall, TierOp, TierReply, TierState
from ascend_store.node.tiers.tier_client import TierClient
from ascend_store.protocol import wire
from tests.support.fakes.memory_tier import PAGE, ObservedMemory, lookup, run

_ALONE = NodeIdentity("id", "node")


def split(keys):
    return [keys[at : at + 16] for at in range(0, len(keys), 16)]


class FakeChild:
    pid = 0

    def __init__(self, on_message):
        self.on_message, self.calls = on_message, []
        self.is_up = self.is_killed = self.has_exited = False

    def send(self, order):
        if isinstance(order, TierCall):
            self.calls.append(order)

    def end(self, number=None):
        self.is_killed = True


class FakeStore:
    """A fake lower tier of (key, shard) pairs. `faults` forces the result of a key's get."""

    def __init__(self):
        self.shards, self.faults, self.children, self.log = set(), {}, [], []
        self.stalled, self.put_result = set(), Result.OK
        self.directories, self.list_result, self.saved_at = {}, Result.OK, {}
        self.connects = self.dies = True
        self.records = {}

    def add(self, keys, shards=(0,)):
        self.shards |= set(itertools.product(keys, shards))

    def asked(self, op):
        return [key for done, key in self.log if done is op and any(key)]

    def spawn(self, on_message):
        self.children.append(FakeChild(on_message))
        return self.children[-1]

    def work(self):
        """Let the children start, exit and answer calls. Return whether any of them did."""
        worked = False
        for child in self.children:
            if child.is_killed:
                worked |= child.has_exited != self.dies and self.dies
                child.has_exited |= self.dies
            elif not child.is_up and self.connects:
                worked = child.is_up = True
                child.on_message(child, TierState(figures={}))
            elif child.is_up:
                for call in [call for call in child.calls if call.op not in self.stalled][:1]:
                    worked = True
                    child.calls.remove(call)
                    child.on_message(child, self._answer(call))
        return worked

    def _answer(self, call):
        if call.op is TierOp.LIST:
            self.log.append((call.op, call.keys))
            layout_entries = self.directories.setdefault(call.keys, {})
            layout_entries |= dict(call.layout_entries)
            for entry in call.superseded if call.layout_entries else ():
                layout_entries.pop(entry, None)
            results = bytes([self.list_result])
            return TierReply(id=call.id, results=results, layout_entries=(*layout_entries.items(),))
        if call.op is TierOp.SLOTS:
            self.records = call.slot_call.write | self.records
            for slot in call.slot_call.remove:
                self.records.pop(slot, None)
            read = {
                slot: self.records[slot] for slot in call.slot_call.read if slot in self.records
            }
            records = read if self.list_result is Result.OK else None
            return TierReply(id=call.id, results=bytes([Result.OK]), records=records)
        results = bytes(self._do(call, key) for key in split(call.keys))
        tainted = call.op is TierOp.GET and any(
            Result.MISSING < r <= Result.FAILED for r in results
        )
        if call.op is TierOp.PUT:
            self.saved_at |= zip(split(call.keys), call.saved_at, strict=False)
        saved_at = [self.saved_at.get(key, 0) for key in split(call.keys)]
        return TierReply(id=call.id, results=results, tainted=tainted, saved_at=saved_at)

    def _do(self, call, key):
        self.log.append((call.op, key))
        wanted = {(key, shard) for shard, size in enumerate(call.shape.sizes) if size}
        if call.op is TierOp.PUT:
            if self.put_result is not Result.OK:
                return self.put_result
            self.shards |= wanted
        if call.op is TierOp.REMOVE:
            self.shards -= wanted
            return Result.OK
        if call.op is TierOp.GET and key in self.faults:
            return self.faults[key]
        return Result.OK if wanted <= self.shards else Result.MISSING


class Node:
    def __init__(
        self,
        num_pages=64,
        tiers=(Tier.BACKEND,),
        stores=None,
        moves_data=True,
        eviction="lru",
        identity=_ALONE,
    ):
        self.now, self._ids = 100.0, itertools.count(1)
        self.memory = ObservedMemory(num_pages * PAGE, EVICTIONS[eviction])
        self.stores = stores or {tier: FakeStore() for tier in tiers}
        self.backend, self.disk = self.stores.get(Tier.BACKEND), self.stores.get(Tier.DISK)
        tier_clients = [
            TierClient(
                tier,
                "fake",
                store.spawn,
                2.0,
                num_pages * PAGE,
                lambda: self.now,
                moves_data,
                self.memory.eviction.disk_scores,
            )
            for tier, store in self.stores.items()
        ]
        self.tiers = RealNode(self.memory, tier_clients, 30.0, lambda: self.now, identity)
        self.holds = TransferHolds(self.memory, self.tiers.write_backs, lambda: self.now)
        self.holds.attach(self.memory.plugins)
        self.client_leases = ClientLeases()
        self.settle()

    def settle(self, seconds=0.0):
        self.now += seconds
        self.tiers.advance()
        while any([store.work() for store in self.stores.values()]):  # noqa: C419 (all work)
            self.tiers.advance()

    def ask(self, request, client_leases=None):
        """Send a request to the node, and return the list to which its reply will be appended."""
        answers = []

        def send(reply):
            if not isinstance(reply, wire.InProgress):
                answers.append(reply)

        request.id = next(self._ids)
        self.tiers.handle(EngineSession(0, send, client_leases or self.client_leases), request)
        if isinstance(request, wire.WriteLeaseRequest):
            self.tiers.leases.start_due_saves()
        return answers

    def lookup(self, keys, keys_per_page=1, checkpoints=(), num_shards=1, **fields):
        request = lookup(keys, keys_per_page, checkpoints)
        request.layout_entry = LayoutEntry(num_shards=(num_shards, num_shards))
        for name, value in ({"wait_s": 0.4} | fields).items():
            setattr(request, name, value)
        return self.ask(request)

    def find(self, *args, **fields):
        answers = self.lookup(*args, **fields)
        self.settle()
        (found,) = answers
        return found

    def read(self, pages, client_leases=None, every_page=False):
        return self.ask(
            wire.ReadLeaseRequest(runs=[pages], every_page=every_page, wait_s=3.0), client_leases
        )

    def _in_turns(self, pages, request):
        while pages.keys:
            answers = self.ask(request(pages))
            self.settle()
            if not answers:
                self.settle(3.1)
            (grant,) = answers
            if grant.error:
                return grant.error
            self.tiers.leases.end(self.client_leases, grant.id, commit=True)
            pages = pages.sliced(len(np.frombuffer(grant.offsets, np.int64)), pages.num_pages)
        self.settle()
        return None

    def load(self, pages):
        """Load pages as a worker does. Return the reason for a failure, or None."""
        return self._in_turns(pages, lambda rest: wire.ReadLeaseRequest(runs=[rest], wait_s=3.0))

    def save(self, keys, parent=b"", shard=0, shape=None):
        pages = run(keys, parent)
        pages = pages._replace(shape=shape or pages.shape)
        return self._in_turns(
            pages,
            lambda rest: wire.WriteLeaseRequest(
                pages=rest.sliced(0, 256), shards=[shard], wait_s=1.0
            ),
        )

    def assert_nothing_left(self):
        self.settle(10)
        self.settle(10)
        memory = self.memory
        memory.check_integrity()
        assert not memory.store.index.refcount.any()
        assert not self.tiers.leases._waiting and not self.tiers.tier_lookups
        assert not self.tiers.leases._fetcher._in_flight and not self.tiers.leases._fetcher._failed
        admission = self.tiers.leases._admission
        assert not (admission._admitted or admission._queued or admission._expected_keys)
        assert not any(back.backlog_bytes for back in self.tiers.write_backs)
