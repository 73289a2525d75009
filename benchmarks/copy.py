"""Whole loads and saves of scattered blocks through a real node, on one thread."""

import os
from contextlib import closing

import numpy as np
import torch

from ascend_store.core.jobs import Job, Run
from ascend_store.core.pages import KEY_BYTES, Shape
from ascend_store.core.shard_format import HEADER_BYTES
from ascend_store.pool.memory_client import MemoryClient
from ascend_store.worker.cache import Cache
from ascend_store.worker.worker import Worker
from benchmarks.measure import Row, medians, memcpy, seconds
from tests.nodes import Nodes, eventually

TOKENS, PAGE_BYTES, NUM_PAGES = 2048, 16 << 20, 16  # with Llama-3.1-8B's cache


def bandwidth(pool, block_size):
    num_blocks = 2 * TOKENS // block_size
    layers = torch.ones(32, num_blocks, 8, block_size, 256, dtype=torch.bfloat16)
    cache = Cache([dict(enumerate(layers))], [num_blocks], copy_threads=1)
    keys = []

    def copy(is_load):
        if not is_load:
            keys[:] = [os.urandom(NUM_PAGES * KEY_BYTES)]  # new pages, which evict older ones
        ids = np.random.permutation(num_blocks)[: num_blocks // 2].tolist()
        job = Job(
            1, "", is_load, (Run(keys[0], b"", (ids,), (Shape((HEADER_BYTES + PAGE_BYTES,)),)),)
        )
        elapsed = seconds(lambda: (worker.submit([job], cache), worker.wait_for_all()))
        assert worker.take_ended() == [(job, None)]
        return elapsed

    with closing(Worker(pool, 0)) as worker:
        timers = {"save": lambda: copy(False), "load": lambda: copy(True)}
        times = medians(41, memcpy=memcpy(NUM_PAGES * PAGE_BYTES), **timers)
    for name in timers:
        ratio = times["memcpy"] / times[name]
        yield Row(f"{name} bandwidth, blocks of {block_size}", ratio, "x memcpy", at_least=0.8)


def run(folder):
    with Nodes(folder) as nodes, closing(MemoryClient(nodes.settings(autostart=False))) as pool:
        nodes.serve(memory="1GiB")
        pool.start()
        eventually(lambda: nodes.status()["resident_bytes"] == 1 << 30)
        for block_size in (16, 128):
            yield from bandwidth(pool, block_size)
