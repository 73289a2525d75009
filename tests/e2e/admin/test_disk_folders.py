"""Test a disk tier of several folders through real nodes and the command line."""

import subprocess
from contextlib import closing

import pytest

from ascend_store.pool_client import node_control
from ascend_store.storage.disk import DiskBackend
from tests.support import admin
from tests.support.cli import Cli
from tests.support.clients import Client
from tests.support.disks import MiB, shard_files
from tests.support.fakes.memory_tier import chain
from tests.support.metrics import scrape
from tests.support.nodes import COMMAND, Nodes, eventually
from tests.support.ranks import Engine, ModelLayer

KEYS = chain("a", 12)


@pytest.fixture
def nodes(tmp_path):
    with Nodes(tmp_path / "pool") as nodes:
        yield nodes


@pytest.fixture
def serve(nodes, tmp_path):
    """Provide a function that restarts the node on the folders with these one-letter names."""

    def serve(names, loses_state=False):
        if nodes.process:
            node_control.stop(nodes.dir)
        if loses_state:
            nodes.forget_rules()
        folders = [tmp_path / name for name in names]
        nodes.serve("8MiB", disk=folders, disk_size="16MiB", tier_timeout=20, metrics=0)
        nodes.settled()

    return serve


def hit(nodes, name, saves=False):
    """Return the hit of a new engine, which remembers no epoch."""
    with Engine([ModelLayer()], [nodes], name=name) as engine:
        num_tokens = engine.ask(257, saves=saves)
    nodes.settled()
    return num_tokens


def invalidate(nodes, model):
    with admin.client(nodes) as api:
        eventually(lambda: any(model in each.models for each in api.list_namespaces()))
        api.invalidate(model=model)
    eventually(lambda: not nodes.status()["disk"]["unrecorded_invalidations"])


def test_a_repeated_flag_spreads_the_pages_and_a_removed_folder_loses_only_its_own(
    nodes, serve, tmp_path
):
    flags = [f"--disk={tmp_path / name}" for name in "abc"]
    flags += ["--disk-size=16MiB", "--memory=8MiB", f"--dir={nodes.dir}"]
    nodes.process = subprocess.Popen([*COMMAND, "serve", *flags])
    nodes.settled()
    with Client(nodes) as client:
        assert client.save(KEYS) is None
    nodes.settled()
    assert [len(shard_files(tmp_path / name)) for name in "abc"] == [4, 4, 4]
    assert nodes.status()["disk"]["capacity_bytes"] == 48 * MiB

    serve("dca")
    with Client(nodes) as client:
        assert client.load_each(KEYS)[None] == 8


def test_status_doctor_and_the_metrics_show_the_folder_that_is_down(nodes, serve, tmp_path):
    with closing(DiskBackend(tmp_path / "b", MiB)):
        serve("ab")
        cli = Cli(nodes.dir)
        shown = " ".join(cli.text("status").split())
        report = " ".join(cli.text("doctor", status=1).split())
        assert scrape(nodes)["disk_folders_down",] == 1
        with Client(nodes) as client:
            assert client.save(KEYS) is None
        eventually(lambda: nodes.count("pages_written.disk") == 12)
    assert f"{tmp_path}/a, up" in shown
    assert f"{tmp_path}/b, down: the disk tier's folder {tmp_path}/b is in use" in shown
    assert f"{tmp_path}/a on" in report
    assert "is down, so its pages are misses" in report


def test_a_folder_that_was_away_during_an_invalidation_serves_none_of_its_pages(nodes, serve):
    serve("b")
    assert [hit(nodes, name, saves=True) for name in ("bad", "good")] == [0, 0]
    serve("a")
    hit(nodes, "bad")
    invalidate(nodes, "bad")
    serve("b")  # The state folder has the invalidation.
    assert [hit(nodes, name) for name in ("bad", "good")] == [0, 256]


def test_a_folder_that_comes_back_is_read_for_invalidations_before_it_serves(
    nodes, serve, tmp_path
):
    """Only the epoch record in the folder that comes back still tells of the invalidation."""
    serve("b")
    assert [hit(nodes, name, saves=True) for name in ("bad", "good")] == [0, 0]
    invalidate(nodes, "bad")
    node_control.stop(nodes.dir)
    nodes.process = None
    (tmp_path / "b/rules.v1").unlink()
    with closing(DiskBackend(tmp_path / "b", 16 * MiB)):
        serve("ab", loses_state=True)
        assert [hit(nodes, name) for name in ("bad", "good")] == [0, 0]
    eventually(lambda: hit(nodes, "good") == 256)
    assert hit(nodes, "bad") == 0
