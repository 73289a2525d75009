"""Helpers and fixtures that start Redis and Valkey servers on loopback."""

import shutil
import tempfile
import time
from contextlib import ExitStack, closing
from mmap import mmap
from pathlib import Path

import pytest
import redis

from ascend_store.backend import Server, Servers, free_port
from ascend_store.backend.conformance import Client, MiB
from ascend_store.backend.driver import open_driver
from tests.support.paths import ROOT

HOST = "127.0.0.1"
MANUAL = ROOT / "docs/guides/storage/redis.md"
MANUALS_ACL = next(line for line in MANUAL.read_text().splitlines() if line.startswith("~as1-*"))


def server(*options, program="redis-server", port_option="--port"):
    if not shutil.which(program):
        pytest.skip(f"{program} is not on the PATH")
    port = free_port(HOST)
    command = [program, "--bind", HOST, "--save", "", "--port", 0, port_option, port, *options]
    return Server(f"{program}-{port}", list(map(str, command)), (HOST, port))


def admin(member, **options):
    return redis.Redis(*member.address, decode_responses=True, protocol=2, **options)


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def where(member):
    return f"{HOST}:{member.address[1]}"


class Cluster(Servers):
    def __init__(self, folder, *options):
        members = [
            server(
                *("--cluster-enabled", "yes", "--cluster-config-file", f"nodes-{i}.conf"),
                *("--cluster-port", free_port(HOST), *options),
                program="valkey-server",
            )
            for i in range(3)
        ]
        super().__init__(folder, f"redis+cluster://{','.join(map(where, members))}", members)

    def start(self):
        super().start()
        nodes = [admin(member) for member in self.members]
        if not nodes[0].execute_command("CLUSTER", "SLOTS"):
            bus = nodes[0].config_get("cluster-port")["cluster-port"]
            for i, node in enumerate(nodes):
                slots = (16384 * i // 3, 16384 * (i + 1) // 3 - 1)
                node.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
                node.execute_command("CLUSTER", "SET-CONFIG-EPOCH", i + 1)
                node.execute_command("CLUSTER", "MEET", *self.members[0].address, bus)
        wait_until(lambda: all(node.cluster("info")["cluster_state"] == "ok" for node in nodes))


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def connect(url):
            backend = stack.enter_context(closing(open_driver(url).connect(10)))
            return Client.register(backend, mmap(-1, 8 * MiB))

        yield connect


@pytest.fixture
def start():
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

        def start(*options, **keywords):
            member = server(*options, **keywords)
            stack.enter_context(Servers(Path(folder), "", [member]))
            return member

        start.folder = Path(folder)
        yield start
