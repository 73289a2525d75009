"""Measures the overhead of `hit` with the pages in Redis, against one raw TCP stream of their size.

The server is the first of `valkey-server` and `redis-server` on the PATH. The stream comes from
another process over loopback, as the pages do, and takes turns with the hits.
"""

import numpy as np

from ascend_store_redis import RedisDriver
from benchmarks.hit import KV_BYTES, engines, wait_for_idle_workers
from benchmarks.measure import Row, medians
from benchmarks.remote_hit import backend_hit_timer
from benchmarks.tiers import MiB, raw_tcp
from tests.support.nodes import Nodes
from tests.support.vllm.engine import connector


def run(folder):
    with (
        RedisDriver.servers(folder, "127.0.0.1", 8 * KV_BYTES) as servers,
        Nodes(folder / "pool") as nodes,
        engines(folder, 0, 0) as (_, start),
    ):
        nodes.serve(memory="512MiB", backend=servers.url)
        hit = backend_hit_timer(start("ours", connector(nodes.dir)), nodes)
        stream = raw_tcp(np.ones((KV_BYTES // MiB, MiB), np.uint8))
        times = medians(11, ours=hit, tcp=lambda: wait_for_idle_workers() or stream())
    yield Row("one raw TCP stream of 256 MiB", times["tcp"] * 1000, "ms")
    yield Row("Redis hit overhead", times["ours"] / times["tcp"], "x raw TCP", at_most=1.3)
