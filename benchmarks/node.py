"""Measures a node's start, its memory overhead, and how well pages of many sizes fill it."""

import gc
import os
import random
import re
import threading
from contextlib import closing
from pathlib import Path
from statistics import mean, median
from unittest import mock

from ascend_store.core.pages import KEY_BYTES
from ascend_store.node.memory.memory_tier import MemoryTier
from ascend_store.node.memory.region import MemoryRegion
from ascend_store.pool_client.connection import Connection
from ascend_store.protocol import wire
from benchmarks.measure import Row, medians, seconds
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


def touch_s(size_bytes):
    """Return how long a node takes to fault in this much memory."""
    gc.collect()  # This unmaps the previous round's memory.
    is_ready = threading.Event()
    region = MemoryRegion(size_bytes, lambda: region.ready_bytes == size_bytes and is_ready.set())
    elapsed_s = seconds(lambda: (region.want(size_bytes), is_ready.wait()))
    os.close(region.descriptor)
    return elapsed_s


def touch_speeds(size_bytes=1 << 30):
    def on_one_thread():
        with mock.patch("ascend_store.node.memory.region._MAX_THREADS_PER_NUMA_NODE", 1):
            return touch_s(size_bytes)

    times = medians(5, all=lambda: touch_s(size_bytes), one=on_one_thread)
    yield Row("node: faults in its memory", size_bytes / times["all"] / 1e9, "GB/s")
    yield Row("node: faults in its memory", times["one"] / times["all"], "x one thread")


def run(folder):
    yield from touch_speeds()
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
