"""usage: python -m benchmarks.write_budget TRACE [learned|lru...]

Counts the hits that a trace, in Mooncake's format, gets for the bytes written to the disk.

The trace is replayed to a real memory tier of 5,000 blocks. Each budget has its own real
write-back and admission, over a stand-in for a disk that never fills up. One replay serves all of
them, because a page enters the memory whether it is fetched or saved again.

A budget is given as a share of the bytes that a node without one writes. The trace's timestamps are
stretched over ten days, so that the daily budget has time to act. Each budget starts as spent down
to its last tenth, since a new node's first day of budget would otherwise hide the small ones.
"""

import sys

import numpy as np

from ascend_store.core.pages import Tier, split_keys
from ascend_store.features.capacity import trace_file
from ascend_store.features.capacity.replay import (
    Replay,
    ReplayEngine,
    ReplayRequest,
    SimulatedNode,
    page_keys,
)
from ascend_store.features.eviction_policies import EVICTIONS
from ascend_store.features.write_budget.admission import BudgetAdmission
from ascend_store.features.write_budget.budget import DAY_S, WriteBudget
from ascend_store.node.memory.memory_tier import ClientLeases
from ascend_store.node.tiers.tier_client import TierClient
from ascend_store.node.tiers.write_back import WriteAdmission, WriteBack
from ascend_store.protocol import wire
from ascend_store.utils.allocator import GRAIN
from benchmarks.measure import Row
from tests.support.fakes.lower_tiers import FakeStore
from tests.support.traces import traffic

SHARES = (0.1, 0.25, 0.5)
DAYS = 10
_NEVER_S = 1e9


class FirstCome(WriteAdmission):
    """Writes each page that is saved or hit, for as long as the budget lasts."""

    def __init__(self, budget, memory, write_back, is_draining):
        self._budget, self._write_back = budget, write_back

    def admit(self, rows):
        available = self._budget.remaining_bytes() - self._write_back.backlog_bytes
        return rows[: max(0, int(available // GRAIN))]

    def on_written(self, size_bytes):
        self._budget.spend(size_bytes)


class Disk:
    """One way of writing to a disk, and the hits that it gets together with the memory."""

    def __init__(self, node, admission_type, bytes_per_day):
        def clock():
            return node.now_s

        self.hit_blocks, self._store = 0, FakeStore()
        client = TierClient(Tier.DISK, "fake", self._store.spawn, 2.0, 1 << 40, lambda: 0.0)
        self.write_back = WriteBack(node.tier, client, _NEVER_S, clock)
        budget = WriteBudget(bytes_per_day, clock)
        budget.spend(int(0.9 * bytes_per_day))
        self.write_back.admission = admission_type(
            budget, node.tier, self.write_back, lambda: False
        )
        self._fetched = set()

    @property
    def written_bytes(self):
        return self.write_back.counts["bytes_written.disk"]

    def on_lookup(self, keys, is_in_memory, used_rows):
        self._fetched = set()
        for key, is_there in zip(keys, is_in_memory, strict=True):
            if not is_there:
                if (key, 0) not in self._store.shards:
                    break
                self._fetched.add(key)
            self.hit_blocks += 1
        self.write_back.on_used(used_rows)
        self._finish_writes()

    def on_arrived(self, keys, rows):
        is_fetched = np.array([key in self._fetched for key in keys])
        self.write_back.on_fetched(rows[is_fetched], is_stored=True)
        if not is_fetched.all():
            self.write_back.on_saved(rows[~is_fetched])
            self._finish_writes()

    def _finish_writes(self):
        while self.write_back.backlog_bytes:
            self.write_back.pump()
            self._store.work()
        self._store.log.clear()


class NodeWithDisks(SimulatedNode):
    """A simulated node that reports its lookups and its new pages to any number of disks."""

    def __init__(self, num_blocks, policy):
        super().__init__(num_blocks * GRAIN, EVICTIONS[policy])
        self.disks, self._client = {}, ClientLeases()

    def lookup(self, request, now_s):
        self.now_s = now_s
        match = self.tier.match(request)
        used_rows, keys = self.tier.touch(request, match), split_keys(request.prefix)
        for disk in self.disks.values():
            disk.on_lookup(keys, match.result.prefix, used_rows)
        return match.result

    def write(self, pages):
        request = wire.WriteLeaseRequest(pages=pages, shards=[0])
        offsets = self.tier.write(self._client, request, True)  # as on a node with a lower tier
        if len(rows := self.tier.end(self._client, 0, commit=True)):
            keys = split_keys(self.tier.store.index.keys(rows).tobytes())
            for disk in self.disks.values():
                disk.on_arrived(keys, rows)
        return len(offsets)


def compare(requests, policy, num_blocks=5000, shares=SHARES):
    """Yield the bytes written and the hit rate for each budget, first come and then by rank."""
    engine, start, end = ReplayEngine(), requests[0].timestamp, requests[-1].timestamp
    stretch = 1000 * DAYS * DAY_S / (end - start)
    first_words = np.concatenate([page_keys(each, engine)[:, 0] for each in requests])
    num_distinct = len(np.unique(first_words))
    all_bytes = num_distinct * GRAIN

    node = NodeWithDisks(num_blocks, policy)
    for share in shares:
        for admission_type in (FirstCome, BudgetAdmission):
            bytes_per_day = int(share * all_bytes / DAYS)
            node.disks[share, admission_type] = Disk(node, admission_type, bytes_per_day)
    player = Replay(node, engine)
    for request in requests:
        player.play(request._replace(timestamp=(request.timestamp - start) * stretch))

    total = player.counts.num_blocks
    yield Row(f"{policy}, no disk: hits", 100 * player.counts.hit_ratio, "%")
    for share in shares:
        naive, ours = node.disks[share, FirstCome], node.disks[share, BudgetAdmission]
        name, naive_hits = f"{policy}, a budget of {share:.0%}", 100 * naive.hit_blocks / total
        yield Row(f"{name}, first come: written", 100 * naive.written_bytes / all_bytes, "%")
        yield Row(f"{name}, first come: hits", naive_hits, "%")
        limit = 100 * share * (1 + 0.1 / DAYS)
        yield Row(f"{name}: written", 100 * ours.written_bytes / all_bytes, "%", at_most=limit)
        yield Row(f"{name}: hits", 100 * ours.hit_blocks / total, "%", at_least=naive_hits)
    yield Row(f"{policy}, no budget: hits", 100 * (len(first_words) - num_distinct) / total, "%")


def run(_):
    requests = traffic.trace(traffic.conversations(gap=300, length=24), 4000)
    for policy in EVICTIONS:
        for row in compare(requests, policy, num_blocks=2000, shares=(0.25,)):
            yield row._replace(name=f"write budget: {row.name}")


def main():
    if len(sys.argv) < 2 or set(sys.argv[2:]) - set(EVICTIONS):
        sys.exit(__doc__)
    entries, missed = trace_file.read(sys.argv[1]), False
    requests = [ReplayRequest(e.timestamp, e.input_length, e.hash_ids.tolist()) for e in entries]
    for policy in sys.argv[2:] or EVICTIONS:
        for row in compare(requests, policy):
            print(row, flush=True)
            missed |= not row.met
    sys.exit(missed)


if __name__ == "__main__":
    main()
