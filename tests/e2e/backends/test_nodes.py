"""Test real nodes on two hosts over each real backend, including backend faults."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest
import redis

from ascend_store.backend.driver import find_driver
from ascend_store.core import shard_format
from ascend_store.core.reasons import Reason
from ascend_store.pool_client import node_control
from tests.support import admin
from tests.support import hosts as network
from tests.support.backends.cluster import BACKENDS, cluster
from tests.support.clients import LAYOUT, Client
from tests.support.direct import Apart
from tests.support.fakes.memory_tier import chain
from tests.support.nodes import eventually
from tests.support.ranks import Engine, ModelLayer

OUTAGE = (Reason.BACKEND_DOWN, Reason.BACKEND_LATE)


@pytest.fixture(scope="module")
def hosts():
    with network.hosts(2) as made:
        yield made


@pytest.fixture(scope="module", params=BACKENDS)
def shared(request, hosts, tmp_path_factory):
    with cluster(request.param, hosts, tmp_path_factory.mktemp("c")) as made:
        yield made


@pytest.fixture
def keys(request):
    return chain(request.node.name, 20)


@pytest.fixture
def clients(shared):
    shared.settled()
    with Client(shared.nodes[0]) as writer, Client(shared.nodes[1]) as reader:
        yield writer, reader


@pytest.fixture(scope="module")
def direct(shared, hosts):
    """Provide a direct rank on the second host. Like an engine, it outlives every fault."""
    with Apart(shared.nodes[1], hosts[1].prefix, transfer_timeout=5) as client:
        yield client


def test_direct_transfer_and_nodes_read_each_others_pages(shared, clients, direct, keys):
    (writer, _), beside, theirs = clients, shared.nodes[1], chain((keys, "direct"), 20)
    used_bytes = beside.status()["used_bytes"]
    assert writer.save(keys) is direct.save(theirs) is None
    shared.settled()
    eventually(lambda: "0" not in writer.tiers(theirs))
    assert direct.tiers(keys) == writer.tiers(theirs) == "3" * 20
    assert direct.load([keys[0], *keys]) is writer.load(theirs) is None
    eventually(lambda: beside.count("bytes_fetched.direct") >= 21 * writer.shape.size_bytes)
    assert beside.status()["used_bytes"] == used_bytes


def test_an_invalidation_is_confirmed_by_the_other_host_through_the_backend(shared):
    first, second = shared.nodes

    def hit(node):
        with Engine([ModelLayer()], [node], name="invalidated") as engine:
            return engine.ask(257, saves=node is first)

    hit(first)
    eventually(lambda: hit(second) == 256)
    with admin.client(first) as api:
        outcome = api.invalidate(model="invalidated")
    assert (len(outcome.nodes), list(outcome.unreached), hit(second)) == (2, [], 0)
    assert hit(first) == 0
    eventually(lambda: hit(second) == 256)


def test_pages_saved_on_one_host_are_fetched_once_on_the_other(shared, keys):
    first, second = shared.nodes
    with Client(first, num_shards=2) as writer:
        assert writer.save(keys) is None
    shared.settled()
    fetched = second.count("pages_fetched.backend")

    def load(_):
        with Client(second, num_shards=2) as reader:
            assert "0" not in reader.tiers(keys)
            return reader.load([keys[0], *keys])

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(load, range(4))) == [None] * 4
    assert second.count("pages_fetched.backend") == fetched + 20


@pytest.mark.parametrize("way", ["backend", "direct"])
def test_a_damaged_value_is_a_counted_miss_and_is_stored_afresh(
    shared, hosts, clients, direct, keys, way
):
    (writer, reader), (first, second) = clients, shared.nodes
    reader = direct if way == "direct" else reader
    writer.save(keys)
    shared.settled()
    names = [shard_format.name(key, 0, LAYOUT) for key in keys[4:8]]
    url, size = first.env["ASCEND_STORE_BACKEND"], str(writer.shape.sizes[0])
    tamper = [sys.executable, "-m", "tests.support.backends.tamper", url, size, *names]
    subprocess.run([*hosts[0].prefix, *tamper], check=True)

    assert reader.load(keys) is Reason.CORRUPT
    assert reader.load_each(keys)[None] == 16
    eventually(lambda: second.count(f"pages_corrupt.{way}") == 4)
    assert second.count(f"outages.{way}") == 0
    assert reader.save(keys) is None
    eventually(lambda: "0" not in direct.tiers(keys))
    shared.empty_the_memory()
    assert writer.load(keys) is None


@contextmanager
def killed(shared, hosts):
    shared.servers.kill()
    yield
    shared.servers.start()


@contextmanager
def stopped(shared, hosts):
    shared.servers.signal(signal.SIGSTOP)
    yield
    shared.servers.signal(signal.SIGCONT)


def cut_off(shared, hosts):
    return hosts[1].cut_off()


@pytest.mark.parametrize("fault", [stopped, cut_off, killed])
def test_an_outage_is_reported_as_such_and_ends_by_itself(
    shared, hosts, clients, direct, keys, fault
):
    writer, reader = clients
    writer.save(keys)
    shared.settled()
    with fault(shared, hosts), Client(shared.nodes[1], lookup_timeout=1) as hurried:
        found = hurried.find(keys)
        assert (any(found.prefix), found.error in OUTAGE) == (False, True)
        assert reader.load(keys) in OUTAGE
        own = chain((keys, "own"), 4)
        assert reader.save(own) is reader.load(own) is None
        assert direct.load(keys) in OUTAGE
        assert {direct.save(own), direct.find(keys).error} <= set(OUTAGE)
    fresh = (chain((keys, i), 4) for i in range(10_000))

    def hits_are_back():
        writer.save(keys := next(fresh))
        shared.settled()
        return reader.load(keys) is direct.load(keys) is direct.find(keys).error is None

    eventually(hits_are_back, timeout_s=90)
    eventually(lambda: not shared.nodes[1].status()["backend"]["retired_bytes"])


def test_a_direct_rank_exits_while_its_store_is_stopped(shared, hosts, keys):
    shared.settled()
    rank = partial(Apart, shared.nodes[0], hosts[0].prefix, transfer_timeout=5)
    with ExitStack() as later, rank() as client, rank():  # the second does not know of the outage
        eventually(lambda: client.save(keys) is client.load(keys) is None, timeout_s=60)
        later.enter_context(stopped(shared, hosts))
        assert client.load(keys) in OUTAGE


@pytest.fixture
def servers(tmp_path):
    return lambda name, size: find_driver(name).servers(tmp_path, "127.0.0.1", size)


def test_pages_saved_before_the_backend_came_up_are_written_back_to_it(nodes, servers, keys):
    later = servers("redis", 64 << 20)
    nodes.serve(backend=later.url)
    with Client(nodes) as client:
        assert client.save(keys) is client.load(keys) is None
        assert client.find(chain("other", 1)).error is Reason.BACKEND_DOWN
        assert "refused" in nodes.status()["backend"]["error"]
        with later:
            nodes.settled()
            nodes.restart()
            assert client.load(keys) is None


def test_a_page_that_is_hot_in_memory_does_not_age_out_of_the_backend(nodes, servers):
    hot, cold = chain("hot", 8), chain("cold", 8)
    with servers("redis", 16 << 20) as running, Client(nodes) as client:
        nodes.serve(backend=running.url, refresh_interval="50ms")
        client.save(hot + cold)
        for i in range(60):
            client.save(chain(i, 12))
            nodes.settled()
            assert client.tiers(hot) == "1" * 8
            time.sleep(0.06)
        nodes.settled()
        nodes.restart()
        assert (client.tiers(hot), client.tiers(cold)) == ("3" * 8, "0" * 8)


def test_a_password_reaches_neither_the_process_list_nor_the_status(nodes, servers, keys):
    with servers("redis", 64 << 20) as running:
        redis.Redis.from_url(running.url).config_set("requirepass", "s3cret")
        url = running.url.replace("//", "//:s3cret@")
        with Client(nodes, autostart=True, memory="8MiB", backend=url) as client:
            assert client.save(keys) is None
            nodes.settled()
            status = nodes.status()
            assert nodes.count("pages_written.backend") == 20
        shown = [Path(f"/proc/{s['pid']}/cmdline").read_text() for s in (status, status["backend"])]
        node_control.stop(nodes.dir)
    assert "s3cret" not in str([status, shown, (nodes.dir / "node.log").read_text()])


@pytest.mark.parametrize("name", ["mooncake", "yuanrong"])
def test_more_lanes_run_in_more_processes_which_are_replaced_together(nodes, servers, keys, name):
    def clients():
        children = psutil.Process(nodes.process.pid).children()
        return {child.pid for child in children if "child_main" in " ".join(child.cmdline())}

    with servers(name, 256 << 20) as store, Client(nodes) as client:
        nodes.serve("2MiB", backend=store.url, backend_lanes=8, tier_timeout=10)
        nodes.settled()
        for pages in (keys, chain("flood", 20), chain("more", 20)):
            assert client.save(pages) is None
            nodes.settled()
        (second,) = (before := clients()) - {nodes.status()["backend"]["pid"]}
        assert client.load(keys) is None
        os.kill(second, signal.SIGKILL)
        eventually(lambda: nodes.count("outages.backend"))
        nodes.settled()
        assert len(clients()) == 2 and clients().isdisjoint(before)
        assert client.load(chain("flood", 20)) is None
    assert nodes.count("pages_fetched.backend") >= 30


def test_a_contributed_segment_outlasts_its_nodes_client(nodes, servers, tmp_path, keys):
    master = servers("mooncake", 0)
    master.members = master.members[:1]
    config = {"metadata_server": "P2PHANDSHAKE", "protocol": "tcp", "global_segment_size": "64MB"}
    config["master_server_address"] = master.url.removeprefix("mooncake://")
    (tmp_path / "mooncake.json").write_text(json.dumps(config))
    with master, Client(nodes) as client:
        env = {"MOONCAKE_CONFIG_PATH": str(tmp_path / "mooncake.json")}
        nodes.serve("2MiB", env, backend="mooncake")
        probes = (chain(i, 1) for i in range(10_000))
        eventually(lambda: client.save(next(probes)) or nodes.count("pages_written.backend"), 60)
        eventually(lambda: nodes.status()["lent_bytes"] == 64 << 20)
        client.save(keys)
        nodes.settled()
        client.save(chain("flood", 40))
        os.kill(nodes.status()["backend"]["pid"], signal.SIGKILL)
        eventually(lambda: nodes.count("outages.backend"))
        nodes.settled()
        assert client.tiers(keys) == "3" * 20
        assert client.load(keys) is None
