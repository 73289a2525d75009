"""Measures Locate's latency, and how much admin calls delay lookups, at a million pages."""

import multiprocessing
import os
import time
from contextlib import closing
from functools import partial
from http.client import HTTPConnection

from ascend_store.client import Prompt, pb
from ascend_store.core.keys import HashChain, KeyScope
from ascend_store.core.layouts import LayerPart, RankLayout
from ascend_store.core.namespace import Namespace, NamespaceInfo
from ascend_store.core.pages import KEY_BYTES, PageRun
from ascend_store.core.shard_map import ShardMap
from ascend_store.core.specs import CacheSpec, Group, Kind
from ascend_store.pool_client.connection import Connection
from ascend_store.protocol import wire
from benchmarks.measure import Row, medians, seconds
from tests.support import admin
from tests.support.nodes import Nodes, eventually

NUM_PAGES, NUM_HASHES = 1_000_000, 1024
SPEC = CacheSpec((Group(Kind.FULL, 16),), 16)
SHARDS = ShardMap(SPEC, [RankLayout(({f"layers.{i}": LayerPart("form", 8) for i in range(32)},))])
NAMESPACE = Namespace.of(SPEC, "", **{f"config.key_{i}": i for i in range(100)})
SCOPE = KeyScope(NAMESPACE, SHARDS.id)
NAMESPACE_INFO = NamespaceInfo(
    NAMESPACE.id,
    NAMESPACE.tenant,
    NAMESPACE.directory,
    SPEC,
    SHARDS.layout_entry,
    models=("model",),
    fields=tuple(NAMESPACE.summary()),
)


def fill(nodes, hashes, num_pages=NUM_PAGES):
    """Fill the node with the prompt's pages, and with other pages of the same namespace."""
    run = HashChain(SPEC, SHARDS, SCOPE, hashes).prefix_copy(
        0, len(hashes) * 16, lambda _, start, stop: list(range(start, stop))
    )
    own = run.pages(0)
    sizes = [min(250, left) for left in range(num_pages - own.num_pages, 0, -250)]
    others = (PageRun(os.urandom(n * KEY_BYTES), b"", own.shape, b"", own.owner) for n in sizes)
    with closing(Connection(nodes.dir, timeout_s=60)) as connection:
        said = wire.EngineInfo(
            model="model",
            role="",
            namespace=NAMESPACE_INFO.id,
            fields={},
            namespace_info=NAMESPACE_INFO,
        )
        connection.channel.send(said)
        own_batches = (own.sliced(i, i + 250) for i in range(0, own.num_pages, 250))
        for pages in (*others, *own_batches):
            request = wire.WriteLeaseRequest(pages=pages, shards=[0])
            connection.call(request)
            connection.channel.send(wire.EndLease(id=request.id, commit=True))
        assert connection.call(wire.StatusRequest()).status["pages"] == num_pages


def look_up(folder, hashes, pipe):
    """Send lookups as an engine does. Answer each message on `pipe` with the worst time since the
    last.
    """
    keys, times = HashChain(SPEC, SHARDS, SCOPE, hashes).prefix_keys, [0.0]
    lookup = wire.LookupRequest(
        prefix=keys,
        keys_per_page=8,
        checkpoints=b"",
        layout_entry=SHARDS.layout_entry,
        owner=SCOPE.prefix_owner,
    )
    with closing(Connection(folder, timeout_s=60)) as connection:
        while True:
            times.append(seconds(connection.call, lookup))
            if pipe.poll(0.001):
                pipe.recv()
                pipe.send(max(times))
                times.clear()


def locate(client, hashes):
    request = pb.LocateRequest(prompt=Prompt(model="model", block_hashes=hashes))
    assert client.call(request).locations[0].hit_tokens == 16 * len(hashes)
    empty = pb.ListRulesRequest()  # unlike a health check, it does not go as far as the node
    assert not client.call(empty).ByteSize()
    times = medians(
        1000,
        empty=partial(seconds, client.call, empty),
        locate=partial(seconds, client.call, request),
    )
    yield Row("admin: an empty gRPC call", times["empty"] * 1e6, "µs")
    name = f"admin: Locate of {len(hashes):,} hashes"
    yield Row(name, times["locate"] / times["empty"], "x empty call", at_most=3)


def delays(nodes, client, hashes):
    metrics_address = nodes.status()["metrics_address"]

    def scrape():
        for _ in range(20):
            with closing(HTTPConnection(metrics_address)) as connection:
                connection.request("GET", "/metrics")
                assert b"ascend_store_" in connection.getresponse().read()

    def list_all():
        assert sum(1 for _ in client.list_pages()) == NUM_PAGES

    def invalidate():
        client.invalidate(NAMESPACE_INFO.id)
        eventually(lambda: not nodes.status()["pages"], timeout_s=300)

    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    engine = spawn.Process(target=look_up, args=(nodes.dir, hashes, theirs))
    engine.start()
    try:
        for name, call, at_most in (
            ("with no admin call", partial(time.sleep, 5), None),
            ("during scrapes", scrape, 20),
            ("while all pages are listed", list_all, 20),
            ("while all pages are invalidated", invalidate, 20),
        ):
            ours.send(None)
            ours.recv()
            call()
            ours.send(None)
            yield Row(f"admin: slowest lookup {name}", ours.recv() * 1e3, "ms", at_most)
    finally:
        engine.kill()
        engine.join()


def run(folder):
    hashes = [os.urandom(32) for _ in range(NUM_HASHES)]
    with Nodes(folder / "pool") as nodes:
        nodes.serve(memory="4GiB", metrics="127.0.0.1:0")
        fill(nodes, hashes)
        with admin.client(nodes) as client:
            yield from locate(client, hashes)
            yield from delays(nodes, client, hashes)
