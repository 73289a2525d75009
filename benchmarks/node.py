"""Measures a node's memory overhead, and how well pages of different sizes fill its capacity."""

import os
import random
import re
from contextlib import closing
from pathlib import Path
from statistics import mean, median

from ascend_store.core.pages import KEY_BYTES
from ascend_store.node.memory.memory_tier import MemoryTier
from ascend_store.pool_client.connection import Connection
from ascend_store.protocol import wire
from benchmarks.measure import Row, seconds
from tests.support.fakes import memory_tier
from tests.support.nodes import Nodes


def fill(nodes, num_pages):
    with closing(Connection(nodes.dir, timeout_s=60)) as connection:
        for _ in range(num_pages // 250):
            request = memory_tier.write([os.urandom(250 * KEY_BYTES)])
            connection.call(request)
            connection.channel.send(wire.EndLease(id=request.id, commit=True))
        assert connection.call(wire.StatusRequest()).status["pages"] == num_pages


def resident_bytes(nodes):
    """Return the node's resident memory, without the shared memory that holds the pages."""
    status = Path(f"/proc/{nodes.process.pid}/status").read_text()
    total, shared = (re.search(rf"{name}:\s*(\d+) kB", status)[1] for name in ("VmRSS", "RssShmem"))
    return (int(total) - int(shared)) * 1024


def use_of_a_full_pool():
    """Measure the fill under a window model like Gemma 3, whose checkpoint equals 41 pages."""
    chance, page, tier, used = random.Random(0), 10 << 20, MemoryTier(256 << 30), []
    conversations = []
    for turn in range(6000):
        if not conversations or chance.random() < 0.3:
            conversations.append([])
        keys = chance.choice(conversations[-150:])
        memory_tier.find(tier, keys)
        keys += memory_tier.chain(turn, chance.randint(1, 30))
        memory_tier.store(tier, keys, size=page)
        for size in (page * chance.randint(1, 7) // 8, 41 * page):
            memory_tier.store(tier, [os.urandom(KEY_BYTES)], keys[-1], size=size)
        used.append(tier.used_bytes / tier.capacity_bytes)
    return mean(used[2000:])


def run(folder):
    with Nodes(folder) as nodes:
        nodes.serve(memory="4GiB")
        ready = []
        for _ in range(5):
            nodes.kill()
            ready.append(seconds(nodes.serve, "4GiB"))
        empty = resident_bytes(nodes)
        fill(nodes, 1_000_000)
        index = resident_bytes(nodes) - empty
    yield Row("node: ready", median(ready), "s", at_most=1)
    yield Row("node: memory when empty", empty / 1e6, "MB", at_most=100)
    yield Row("node: index at a million pages", index / 1e6, "bytes a page", at_most=500)
    yield Row("node: memory in use when full, pages of nine sizes", 100 * use_of_a_full_pool(), "%")
