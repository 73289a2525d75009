"""Measures writes through a real node to its disk tier, against raw direct writes to that device.

Each round moves 512 MiB of random bytes, and ends with a `sync`.

- Through the node, the time runs from the first save until the disk tier has every page. It covers
  the leases, the checksums, a file for each 1 MiB shard, and evicting as much as is written, since
  the tier is full. It leaves out the engine's copy into the node's memory.
- The raw writes overwrite one file with O_DIRECT, in requests of 4 MiB from aligned memory, so the
  file system allocates nothing. They run on 1 thread and on 8, and the faster counts.

All folders are under `TMPDIR`, so the row for two folders shows the cost of spreading the pages,
and not the gain from a second drive.
"""

import ctypes
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from ascend_store.core.pages import KEY_BYTES, PageRun
from ascend_store.pool_client.connection import Connection
from ascend_store.protocol import wire
from benchmarks.measure import Row, medians, seconds
from tests.support.clients import Client
from tests.support.nodes import Nodes, eventually

MiB = 1 << 20
ROUND_BYTES, MEMORY_BYTES, DISK_BYTES = 512 * MiB, 640 * MiB, 768 * MiB
RAW_REQUEST_BYTES = 4 * MiB
ROUNDS = 9
CASES = {
    "1 shard a page": {"num_shards": 1, "num_folders": 1},
    "8 shards a page": {"num_shards": 8, "num_folders": 1},
    "8 shards a page, 2 folders": {"num_shards": 8, "num_folders": 2},
}


def raw_timers(path, data, stack):
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    stack.callback(os.close, descriptor)

    def write(start):
        request = memoryview(data)[start : start + RAW_REQUEST_BYTES]
        assert os.pwrite(descriptor, request, start) == RAW_REQUEST_BYTES

    def write_all(num_threads):
        with ThreadPoolExecutor(num_threads) as threads:
            list(threads.map(write, range(0, ROUND_BYTES, RAW_REQUEST_BYTES)))
        os.sync()

    return {f"raw {count}": partial(seconds, write_all, count) for count in (1, 8)}


def node_timer(folder, data, stack, num_shards, num_folders):
    nodes = stack.enter_context(Nodes(folder / "pool"))
    nodes.serve(
        str(MEMORY_BYTES),
        disk=[folder / f"disk{number}" for number in range(num_folders)],
        disk_size=DISK_BYTES // num_folders,
        disk_write_budget="unlimited",
        eviction="lru",  # The learned policy may decline pages that are never reused.
    )
    client = stack.enter_context(Client(nodes, MiB, num_shards))
    client.memory.start()
    eventually(lambda: nodes.status()["resident_bytes"] == MEMORY_BYTES)
    nodes.settled()
    watcher = stack.enter_context(closing(Connection(nodes.dir, 10)))
    num_pages, source = ROUND_BYTES // (num_shards * MiB), np.frombuffer(data, np.uint8).ctypes.data

    def save(fills=False):
        wanted = nodes.count("pages_written.disk") + num_pages
        pages = PageRun(os.urandom(num_pages * KEY_BYTES), b"", client.shape)
        while pages.keys:
            with client.memory.write(pages, list(range(num_shards))) as lease:
                if fills:
                    for address in lease.addresses[lease.addresses > 0].tolist():
                        ctypes.memmove(address, source, MiB)
                lease.commit()
            pages = pages.sliced(len(lease.addresses), pages.num_pages)
        while (status := watcher.call(wire.StatusRequest()).status)["disk"]["backlog_bytes"]:
            time.sleep(0.01)  # Each status takes CPU time from the writes.
        assert status["counts"]["pages_written.disk"] == wanted
        os.sync()

    for _ in range(2):  # This fills the disk tier, and all of the memory with random bytes.
        save(fills=True)
    return partial(seconds, save)


def run(folder):
    data = mmap.mmap(-1, ROUND_BYTES)
    data[:] = np.random.default_rng().bytes(ROUND_BYTES)
    for number, (name, case) in enumerate(CASES.items()):
        with ExitStack() as stack:
            (own := folder / str(number)).mkdir()
            raw = raw_timers(folder / "raw", data, stack)
            times = medians(ROUNDS, ours=node_timer(own, data, stack, **case), **raw)
        raw_s = min(times[timer] for timer in raw)
        yield Row(f"disk: write, {name}", ROUND_BYTES / times["ours"] / 1e9, "GB/s")
        yield Row(f"disk: write, {name}", raw_s / times["ours"], "x raw direct", at_least=0.85)
