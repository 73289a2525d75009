"""Measures whole loads and saves of scattered blocks through a real node, on one thread."""

import os
from contextlib import closing

import numpy as np
import torch

from ascend_store.core.jobs import Job, PageCopy
from ascend_store.core.pages import KEY_BYTES
from ascend_store.core.shard_map import ShardMap
from ascend_store.core.specs import CacheSpec, Group, Kind
from ascend_store.pool_client.transfer_client import NodeTransferClient
from ascend_store.worker.kv_cache import KVCache
from ascend_store.worker.tensor_layout import LayerShard, ShardedAxis
from ascend_store.worker.worker import Worker
from benchmarks.measure import Row, medians, memcpy, seconds
from tests.support.nodes import Nodes, eventually

TOKENS, PAGE_BYTES, NUM_PAGES = 2048, 16 << 20, 16  # with Llama-3.1-8B's cache


class Engine:
    """An engine whose ranks copy one after another, so a timing covers the bytes of all ranks."""

    def __init__(self, pool, block_size, tp=1, head_major=True):
        self.pool, self.num_blocks, self.keys_per_page = (
            pool,
            2 * TOKENS // block_size,
            128 // block_size,
        )
        self.caches = []
        for rank in range(tp):
            inner = (8 // tp, block_size) if head_major else (block_size, 8 // tp)
            layers = torch.ones(32, self.num_blocks, *inner, 256, dtype=torch.bfloat16)
            axes = [ShardedAxis(1 if head_major else 2, ((8 // tp, 8),))]
            shares = {str(i): LayerShard(layer, rank, tp, axes) for i, layer in enumerate(layers)}
            self.caches.append(KVCache([shares], [self.num_blocks], copy_threads=1))
        spec = CacheSpec((Group(Kind.FULL, block_size),), block_size)
        self.shards = ShardMap(spec, [cache.layout for cache in self.caches])
        self.workers = [Worker(pool, rank) for rank in range(tp)]

    def save(self):
        self.keys = os.urandom(NUM_PAGES * KEY_BYTES)  # new pages, which evict older ones
        return self._copy(self.keys, None)

    def load(self, writer=None):
        return self._copy((writer or self).keys, (writer or self).shards.layout_entry.layout)

    def _copy(self, keys, layout):
        ids = np.random.permutation(self.num_blocks)[: self.num_blocks // 2].tolist()
        run = PageCopy(keys, b"", (ids,), self.shards.plan((self.keys_per_page,), layout))
        job, elapsed = Job(1, "", layout is not None, (run,)), 0.0
        for worker, cache in zip(self.workers, self.caches, strict=True):
            elapsed += seconds(worker.submit, [job], cache) + seconds(worker.wait_for_all)
            assert worker.take_ended() == [(job, None)]
        return elapsed


def bandwidth(pool, block_size):
    engine = Engine(pool, block_size)
    times = medians(41, memcpy=memcpy(NUM_PAGES * PAGE_BYTES), save=engine.save, load=engine.load)
    for name in ("save", "load"):
        ratio = times["memcpy"] / times[name]
        yield Row(f"{name} bandwidth, blocks of {block_size}", ratio, "x memcpy", at_least=0.8)


def other_layout(pool, head_major, tp):
    one, many = (Engine(pool, 16, size, head_major) for size in (1, tp))
    one.save(), many.save()
    times = medians(
        21, one=one.load, up=lambda: one.load(many), many=many.load, down=lambda: many.load(one)
    )
    order = "HND" if head_major else "NHD"
    for name, own, other in (
        (f"1 reads TP {tp}", "one", "up"),
        (f"{tp} reads TP 1", "many", "down"),
    ):
        yield Row(f"TP {name}, {order}", times[own] / times[other], "x its own", at_least=0.7)


def run(folder):
    with (
        Nodes(folder) as nodes,
        closing(NodeTransferClient(nodes.settings(autostart=False))) as pool,
    ):
        nodes.serve(memory="1GiB")
        pool.start()
        eventually(lambda: nodes.status()["resident_bytes"] == 1 << 30)
        for block_size in (16, 128):
            yield from bandwidth(pool, block_size)
        for head_major in (True, False):
            for tp in (2, 8):
                yield from other_layout(pool, head_major, tp)
