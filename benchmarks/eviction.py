"""usage: python -m benchmarks.eviction TRACE [PART...]

TRACE is in Mooncake's format. The parts are hits, answers, node, hints, hybrid and hidden; by
default all. The policy is given each answer when its request ends, as in `ascend-store simulate`.
Without a trace, `python -m benchmarks eviction` measures the cost.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from ascend_store.core.pages import KEY_BYTES, split_keys
from ascend_store.features.capacity import trace_file
from ascend_store.features.capacity.replay import Replay, ReplayEngine, SimulatedNode, replay
from ascend_store.features.capacity.simulation import replay_request
from ascend_store.features.eviction_policies import EVICTIONS
from ascend_store.features.hints.shared_prefixes import SharedPrefixTable
from ascend_store.protocol.answers import Answer
from ascend_store.utils.allocator import GRAIN
from benchmarks import textbook
from benchmarks.measure import Row
from tests.support.fakes import memory_tier
from tests.support.nodes import Nodes
from tests.support.traces import traffic
from tests.support.traces.replays import replay_on

SIZES = (3000, 5000, 10000, 30000)


def percent(requests, num_blocks, policy, **engine):
    return (
        100
        * replay(requests, num_blocks * GRAIN, EVICTIONS[policy], ReplayEngine(**engine)).hit_ratio
    )


def beside_lru(name, requests, num_blocks, **engine):
    lru = percent(requests, num_blocks, "lru", **engine)
    yield Row(f"{name}: LRU", lru, "%")
    ours = percent(requests, num_blocks, "learned", **engine)
    yield Row(f"{name}: learned", ours, "%", at_least=lru - 0.5)


def hits(requests):
    for size in SIZES:
        for name, cache in (("ARC", textbook.Arc), ("S3-FIFO", textbook.S3Fifo)):
            yield Row(
                f"{size} blocks: {name}", 100 * textbook.hit_ratio(cache(size), requests), "%"
            )
        yield from beside_lru(f"{size} blocks", requests, size)


def answers(requests):
    """Compare with engines that report no answers, and with requests that take no time."""
    for size in SIZES[:3]:
        without = percent([each._replace(answer=None) for each in requests], size, "learned")
        yield Row(f"{size} blocks: without answers", without, "%")
        at_once = percent([each._replace(duration_ms=0) for each in requests], size, "learned")
        yield Row(f"{size} blocks: with answers at once", at_once, "%", at_least=without - 0.5)


def node(requests, size=5000):
    yield Row(f"{size} blocks: simulated", simulated := percent(requests, size, "learned"), "%")
    with tempfile.TemporaryDirectory() as folder, Nodes(Path(folder)) as nodes:
        nodes.serve(memory=str(size * GRAIN))
        real = 100 * replay_on(nodes, requests).hit_ratio
    yield Row(f"{size} blocks: a real node", real, "%", at_least=simulated - 0.5)


class Hinted(SimulatedNode):
    """A simulated node that applies `last_turn` hints, and saves no new page of such a turn."""

    def __init__(self, *args):
        super().__init__(*args)
        self.forks, self.is_last, self.unsaved = SharedPrefixTable(), False, set()

    def lookup(self, request, now_s):
        found = super().lookup(request, now_s)
        self.forks.on_lookup_answered(None, request, found)
        self.unsaved = set(split_keys(request.prefix)[found.num_seen :] if self.is_last else ())
        return found

    def write(self, pages):
        count = sum(key not in self.unsaved for key in split_keys(pages.keys))
        return count and super().write(pages.sliced(0, count))

    def finish(self, keys):
        self.tier.demote_conversation(keys, 1, keys[:0], self.forks.num_shared(keys))


def hints(requests):
    requests = traffic.with_true_hints(requests)
    for size in SIZES[:3]:
        player = Replay(node := Hinted(size * GRAIN, EVICTIONS["learned"]), ReplayEngine())
        for request in requests:
            node.is_last = request.is_last
            player.play(request)
        yield Row(f"{size} blocks: learned, with true hints", 100 * player.counts.hit_ratio, "%")


def hybrid(requests):
    name = "10000 blocks, checkpoints of 3"
    yield from beside_lru(name, requests, 10000, checkpoint_bytes=3 * GRAIN)


def hidden(requests):
    for name, asks_for_all in (("hides them", False), ("asks for all", True)):
        name = f"5000 blocks, an engine has 1000 and {name}"
        yield from beside_lru(name, requests, 5000, cache_blocks=1000, asks_for_all=asks_for_all)


def costs(num_pages, requests):
    """Return each request's CPU time in a full pool, by policy. The policies alternate."""
    players = {}
    for name, eviction in EVICTIONS.items():
        players[name] = Replay(node := SimulatedNode(num_pages * GRAIN, eviction), ReplayEngine())
        for _ in range(num_pages // 64):
            memory_tier.store(node.tier, [os.urandom(64 * KEY_BYTES)])
    times = {name: [] for name in players}
    for request in requests:
        for name, player in players.items():
            started = time.thread_time()
            player.play(request)
            times[name].append(time.thread_time() - started)
    return times


def run(_):
    requests = traffic.trace(traffic.conversations(gap=300, length=24), 4000)
    requests = [each._replace(answer=Answer(300, "stop"), duration_ms=3000) for each in requests]
    num_blocks = sum(len(request.hash_ids) for request in requests)
    for num_pages in (10_000, 1_000_000):
        times = costs(num_pages, requests)
        ours, name = sum(times["learned"]), f"eviction: {num_pages:,} pages"
        yield Row(f"{name}, the tier's work", 1e6 * ours / num_blocks, "µs a page")
        yield Row(f"{name}, against LRU", ours / sum(times["lru"]), "times", at_most=3)
        yield Row(f"{name}, longest request", 1e3 * max(times["learned"]), "ms", at_most=20)


def main():
    parts = {part.__name__: part for part in (hits, answers, node, hints, hybrid, hidden)}
    if len(sys.argv) < 2 or set(sys.argv[2:]) - set(parts):
        sys.exit(__doc__)
    entries, missed = trace_file.read(sys.argv[1]), False
    requests = [replay_request(e)._replace(hash_ids=e.hash_ids.tolist()) for e in entries]
    for name in sys.argv[2:] or parts:
        for row in parts[name](requests):
            print(row, flush=True)
            missed |= not row.met
    sys.exit(missed)


if __name__ == "__main__":
    main()
