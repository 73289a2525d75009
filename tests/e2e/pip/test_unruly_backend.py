"""Test a real node with a misbehaving third-party backend."""

import os
import socket
import subprocess
import sys

import msgspec
import pytest

from ascend_store.cli.render.status import show
from ascend_store.core.pages import Tier
from ascend_store.core.reasons import Reason
from ascend_store.ipc.channel import Channel
from ascend_store.node.tiers.child_messages import FromTier, StartTier
from ascend_store.pool_client import startup_check
from tests.support.backends.unruly_backend import install
from tests.support.clients import Client
from tests.support.fakes.memory_tier import chain
from tests.support.nodes import eventually


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("FAILED", Reason.BACKEND_DOWN),
        ("OK", Reason.CORRUPT),
        ("hangs", Reason.BACKEND_DOWN),
        ("crashes", Reason.BACKEND_DOWN),
    ],
)
def test_a_get_that_writes_late_harms_no_other_page(nodes, tmp_path, how, reason):
    nodes.serve("2MiB", install(tmp_path), backend=f"unruly://{tmp_path}", tier_timeout=1)
    keys, others = chain("a", 4), (chain(i, 20) for i in range(100_000))
    with Client(nodes) as client:
        client.save(keys)
        client.save(chain("flood", 40))
        nodes.settled()
        first = nodes.status()["backend"]["pid"]
        (tmp_path / "fault").write_text(how)
        assert client.load(keys) is reason
        (tmp_path / "fault").unlink()

        def is_over():
            # Every free byte of the memory is reused, and read back.
            client.save(pages := next(others))
            client.load_each(pages)
            backend = nodes.status()["backend"]
            return backend["pid"] not in (first, None) and not backend["retired_bytes"]

        eventually(is_over)
        eventually(lambda: client.load(keys) is None)


@pytest.fixture
def url(tmp_path, monkeypatch):
    """Return the URL of a backend that this process and its children can import."""
    monkeypatch.setenv("PYTHONPATH", install(tmp_path)["PYTHONPATH"])
    monkeypatch.syspath_prepend(tmp_path)
    return f"unruly://{tmp_path}"


def test_start_up_waits_for_a_new_nodes_tiers_and_warns_of_settings_that_a_running_node_ignores(
    nodes, tmp_path, url, caplog, monkeypatch, capsys
):
    monkeypatch.setattr(startup_check, "_NODE_STARTUP_S", 60)  # a loaded machine is slow
    given = {"backend": url, "backend_memory": "1MiB", "disk": tmp_path / "a", "disk_size": "8MiB"}
    with Client(nodes, autostart=True, memory="2MiB", **given) as client:
        client.memory.start()
        assert [nodes.status()[tier]["state"] for tier in ("disk", "backend")] == ["up", "up"]
        assert not caplog.messages
        eventually(lambda: nodes.status()["lent_bytes"] == 1 << 20)
        (tmp_path / "fault-put").write_text("FULL")
        client.save(chain("a", 1))
        eventually(lambda: nodes.count("pages_refused.backend"))
        show(nodes.status() | {"dir": nodes.dir})
        assert "refuses writes: it has no room" in " ".join(capsys.readouterr().out.split())
    with Client(nodes, **given | {"disk": tmp_path / "b", "backend_memory": "2MiB"}) as client:
        client.memory.start()
    disk, lent = caplog.messages
    assert all(str(each) in disk for each in (tmp_path / "a", tmp_path / "b", "ascend-store stop"))
    assert "would contribute 2 MiB" in lent and "the 1 MiB" in lent


def test_start_up_does_not_wait_for_the_unresponsive_backend_of_an_older_node(
    nodes, tmp_path, url, monkeypatch
):
    monkeypatch.setattr(startup_check, "_NODE_STARTUP_S", 0.1)
    (tmp_path / "silent").touch()
    nodes.serve("2MiB", backend=url)
    with Client(nodes) as client:
        client.memory.start()
    assert nodes.status()["backend"]["state"] == "connecting"


def test_a_segment_owner_exits_if_its_node_dies_while_it_starts(url):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        not_its_parent = os.getppid()
        start = StartTier(
            tier=Tier.BACKEND, settings={"backend": url}, node_pid=not_its_parent, lend_bytes=1
        )
        Channel(ours, msgspec.msgpack.Decoder(FromTier)).send(start)
        command = [sys.executable, "-m", "ascend_store.node.tiers.child_main"]
        subprocess.run(command, stdin=theirs, timeout=30, check=True)
