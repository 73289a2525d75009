"""Test the disk tier through a real node."""

import os
import random
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from ascend_store import Group, Kind, Store
from ascend_store.core import shard_format
from ascend_store.core.reasons import Reason
from ascend_store.pool_client import node_control
from ascend_store.storage.disk.files import fan_out
from tests.support.clients import LAYOUT, Client
from tests.support.disks import MiB, du, shard_files
from tests.support.fakes.memory_tier import chain
from tests.support.nodes import COMMAND, eventually

KEYS = chain("a", 20)
SAMPLE = Path(__file__).parents[2] / "samples"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "disk"


@pytest.fixture
def serve(nodes, folder):
    def serve(memory="8MiB", disk_size="64MiB", **settings):
        nodes.serve(memory, disk=folder, disk_size=disk_size, **{"tier_timeout": 10} | settings)
        nodes.settled()

    return serve


@pytest.fixture
def client(nodes):
    with Client(nodes) as client:
        yield client


def file_of(folder, key, shard=0):
    return shard_files(folder)[shard_format.name(key, shard, LAYOUT)]


def test_pages_outlive_the_memory_and_a_killed_node(nodes, serve):
    serve()
    with Client(nodes, num_shards=2) as client:
        assert client.save(KEYS) is client.save(chain("flood", 100)) is None
        nodes.settled()
        assert client.tiers(KEYS) == "2" * 20
        assert client.load(KEYS) is None
        assert client.tiers(KEYS) == "1" * 20
        child = nodes.status()["disk"]["pid"]
        nodes.kill()
        serve()
        assert client.tiers(KEYS) == "2" * 20
        assert client.load(KEYS) is None
    assert nodes.count("pages_fetched.disk") == 20
    assert nodes.count("pages_written.disk") == 0
    assert node_control._wait_for_exit(child, 5)


def test_readers_of_far_more_than_the_memory_all_hit(nodes, serve, client):
    serve(memory="2MiB")
    chains = [chain(i, 60) for i in range(8)]  # each twice the memory
    for keys in chains:
        assert client.save(keys) is None
    nodes.settled()

    def load(keys):
        with Client(nodes) as reader:
            return reader.load(keys)

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(load, chains)) == [None] * 8
    assert nodes.count("pages_shed.disk") == 0


def test_the_limit_holds_and_recent_pages_hit(nodes, serve, folder, client):
    for life in range(2):
        serve(memory="2MiB", disk_size="8MiB")
        for i in range(40):
            assert client.save(chain((life, i), 16)) is None
            nodes.settled()
            assert du(folder) <= 8 * MiB
        node_control.stop(nodes.dir)
        assert 6 * MiB < du(folder) <= 8 * MiB
    serve(memory="2MiB", disk_size="8MiB")
    assert [client.load(chain((1, i), 16)) for i in (39, 35, 20)] == [None, None, Reason.EVICTED]


def test_a_damaged_file_is_a_counted_miss_and_is_stored_afresh(nodes, serve, folder, client):
    serve()
    client.save(KEYS)
    node_control.stop(nodes.dir)
    flipped, one, other, cut, grown = (file_of(folder, key) for key in KEYS[3:8])
    data = bytearray(flipped.read_bytes())
    data[40_000] ^= 4
    flipped.write_bytes(data)
    data = one.read_bytes()
    one.write_bytes(other.read_bytes())
    other.write_bytes(data)
    os.truncate(cut, 5000)
    os.truncate(grown, 100_000)

    serve()
    assert client.load(KEYS) is Reason.CORRUPT
    assert client.load_each(KEYS)[None] == 15
    assert nodes.count("pages_corrupt.disk") == 5
    assert client.save(KEYS) is None
    nodes.settled()
    nodes.kill()
    serve()
    assert client.load(KEYS) is None


def test_nothing_torn_is_served_after_kill_9_at_any_moment(nodes, serve, folder):
    chance, written = random.Random(0), []
    with Client(nodes, size_bytes=512 << 10, num_shards=2) as client:
        for life in range(6):
            serve(memory="32MiB", disk_size="96MiB")
            killer = threading.Timer(chance.uniform(0.05, 0.3), nodes.kill)
            killer.start()
            while killer.is_alive():
                written += (keys := chain((life, len(written)), 8))
                if client.save(keys):
                    time.sleep(0.02)
            assert du(folder) <= 96 * MiB
        serve(memory="32MiB", disk_size="96MiB")
        outcomes = client.load_each(written)
    assert outcomes[None] > 0
    # A kill between the files of a page's two shards leaves one of them, which is a miss too.
    assert set(outcomes) <= {None, Reason.EVICTED, Reason.SHARD_MISSING}


def test_sigterm_writes_the_most_valuable_pages_that_the_disk_lacks(nodes, serve, folder, client):
    serve(memory="16MiB", disk_size="4MiB")
    chains = [chain(i, 16) for i in range(12)]
    for keys in chains:
        client.save(keys)
    nodes.settled()
    for i in (2, 1, 0):  # long gone from the disk, and now the hottest
        assert client.tiers(chains[i]) == "1" * 16
    assert shard_format.name(chains[0][0], 0, LAYOUT) not in shard_files(folder)
    nodes.process.terminate()
    assert nodes.process.wait(30) == 0

    serve(memory="16MiB", disk_size="4MiB")
    client.save(chain("new", 32))  # These are the last pages to be evicted.
    nodes.settled()
    assert client.tiers(chains[0] + chains[2]) == "2" * 16 + "0" * 16


def test_a_stalled_disk_costs_hits_and_nothing_else(nodes, serve):
    serve(tier_timeout=0.5, grace_period=1)
    with Client(nodes, lookup_timeout=0.3) as client:
        client.save(KEYS)
        client.save(chain("flood", 150))
        nodes.settled()
        os.kill(nodes.status()["disk"]["pid"], signal.SIGSTOP)
        found = client.find(KEYS)
        assert (any(found.prefix), found.error) == (False, Reason.DISK_LATE)
        assert client.save(chain("b", 8)) is client.load(chain("b", 8)) is None
        eventually(lambda: client.tiers(KEYS) == "2" * 20)
        assert client.load(KEYS) is None
        assert nodes.count("outages.disk") >= 1

        os.kill(nodes.status()["disk"]["pid"], signal.SIGSTOP)
        client.save(chain("c", 8))
        nodes.process.terminate()
        assert nodes.process.wait(30) == 0


def test_a_node_serves_and_writes_while_it_scans_100_000_shards(nodes, serve, folder, client):
    serve()
    client.save(KEYS)
    node_control.stop(nodes.dir)
    for key in chain("old", 100_000):
        name = shard_format.name(key, 0, LAYOUT)
        path = folder / "v1" / fan_out(name)
        path.mkdir(exist_ok=True)
        os.mknod(path / name)
    nodes.serve(disk=folder, disk_size="1PiB")  # No file system holds more, so there is room.
    assert client.load(KEYS) is client.save(chain("b", 4)) is None
    eventually(lambda: nodes.count("pages_written.disk") == 4)
    assert nodes.status()["disk"]["scanning"]
    nodes.settled()
    eventually(lambda: nodes.status()["disk"]["shards"] == 100_024)


def test_two_nodes_cannot_share_a_disk_and_the_second_reports_that(nodes, serve, folder, tmp_path):
    serve()
    with type(nodes)(tmp_path / "second") as second, Client(second) as client:
        second.serve(disk=folder, disk_size="8MiB")
        eventually(lambda: "in use by another node" in second.status()["disk"]["error"])
        assert client.save(KEYS) is client.load(KEYS) is None
        shown = subprocess.check_output([*COMMAND, "status", "--dir", second.dir], text=True)
    assert "down: the disk tier's" in " ".join(shown.split())


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--disk", "d"], "disk and disk_size go together"),
        (["--disk", "d", "--disk", "d/e", "--disk-size", "1GiB"], "d/e is inside"),
        (["--disk", __file__, "--disk-size", "1GiB"], "is not a folder"),
        (["--backend", "memcached://x"], "there is no backend 'memcached'"),
        (["--backend", "redis://127.0.0.1:1", "--backend-memory", "1GiB"], "needs a backend to"),
    ],
)
def test_a_bad_tier_stops_the_node_with_its_cause(nodes, flags, error):
    command = [*COMMAND, "serve", "--dir", nodes.dir, *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert error in result.stderr


def sample_store(nodes, folder):
    groups = [Group(Kind.FULL, 16), Group(Kind.WINDOW, 16, 32)]
    settings = {"dir": nodes.dir, "memory": "1MiB", "disk": folder, "disk_size": "1MiB"}
    caches = [[torch.arange(80, dtype=torch.int16).reshape(10, 8) + 100 * g] for g in range(2)]
    return Store({"name": "sample"}, groups, lookup_timeout=10, **settings), range(161), caches


def test_the_sample_of_format_1_opens_and_a_newer_format_is_left_alone(nodes, folder):
    """The sample has a whole page, a short page and a checkpoint from the first release."""
    shutil.copytree(SAMPLE / "v1", folder / "v1")
    newer = folder / "v2" / "00" / "as2-page"
    newer.parent.mkdir(parents=True)
    newer.write_bytes(bytes(2 * MiB))
    store, tokens, stored = sample_store(nodes, folder)
    loaded = [[torch.zeros_like(tensor) for tensor in group] for group in stored]
    with store:
        assert store.load(tokens, loaded) == 160
        assert store.save(range(1, 162), stored)
    node_control.stop(nodes.dir)
    assert torch.equal(loaded[0][0], stored[0][0])
    assert torch.equal(loaded[1][0][8:], stored[1][0][8:])
    assert newer.read_bytes() == bytes(2 * MiB)


def test_an_embedded_node_takes_a_list_of_folders_and_finds_the_sample_in_one(nodes, folder):
    shutil.copytree(SAMPLE / "v1", folder / "old/v1")
    store, tokens, stored = sample_store(nodes, [folder / "new", str(folder / "old")])
    with store:
        assert store.load(tokens, stored) == 160
        assert nodes.status()["disk"]["capacity_bytes"] == 2 * MiB
