"""Test a real node with a backend that moves only registered memory, as RDMA does."""

import os
import signal

import pytest

from ascend_store.core.pages import PageOwner
from ascend_store.core.reasons import Reason
from tests.support.backends.unruly_backend import install
from tests.support.clients import Client
from tests.support.fakes.memory_tier import chain
from tests.support.nodes import eventually

MiB = 1 << 20
KEYS = chain("a", 4)


@pytest.fixture
def serve(nodes, tmp_path):
    env = install(tmp_path)
    return lambda memory, **settings: nodes.serve(
        memory, env, backend=f"unruly+rdma://{tmp_path}", **{"tier_timeout": 10} | settings
    )


def test_no_client_registers_the_nodes_memory(nodes, serve, tmp_path):
    serve("200MiB", backend_lanes=1)
    with Client(nodes) as client:
        for name in "ab":
            nodes.settled()
            assert client.save(chain(name, 4)) is None
            nodes.settled()
            os.kill(pid := nodes.status()["backend"]["pid"], signal.SIGKILL)
            eventually(lambda pid=pid: nodes.status()["backend"]["pid"] not in (pid, None))
    assert nodes.count("pages_written.backend") == 8
    sizes = map(int, (tmp_path / "registered").read_text().split())
    assert [size for size in sizes if size > MiB] == [32 * MiB] * 2


def test_a_failed_get_that_writes_late_retires_no_memory_and_no_client(nodes, serve, tmp_path):
    serve("2MiB")
    with Client(nodes) as client:
        assert client.save(KEYS) is None
        nodes.settled()
        assert client.save(chain("flood", 40)) is None
        nodes.settled()
        assert client.load(KEYS[:1]) is None
        pid = nodes.status()["backend"]["pid"]
        (tmp_path / "fault").write_text("FAILED")
        assert client.load(KEYS) is Reason.BACKEND_DOWN
        for name in range(5):  # Every free byte of the memory is reused, and read back.
            assert client.save(pages := chain(name, 10)) is client.load(pages) is None
    backend = nodes.status()["backend"]
    assert (backend["pid"], backend["retired_bytes"]) == (pid, 0)


@pytest.mark.parametrize("how", ["hangs", "fails"])
def test_the_disk_does_not_wait_for_a_registration(nodes, serve, tmp_path, how):
    (tmp_path / "fault-register").write_text(how)
    serve("2MiB", disk=tmp_path / "disk", disk_size="64MiB")
    eventually(lambda: nodes.status()["backend"]["state"] == "up")
    with Client(nodes) as client:
        client.owner = PageOwner("ab" * 16)  # so that a disk hit needs the backend's epoch record
        assert client.save(KEYS) is None
        eventually(lambda: nodes.count("pages_written.disk") == len(KEYS))
        if how == "fails":
            eventually(lambda: "cannot lock" in nodes.status()["backend"]["put_error"])
        nodes.restart("2MiB")
        eventually(lambda: client.tiers(KEYS) == "2222")
        assert client.load(KEYS) is None
