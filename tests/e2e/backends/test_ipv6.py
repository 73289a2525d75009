"""Test each backend's real servers on an IPv6 address. No backend's library is imported here."""

import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from ascend_store.backend.conformance import OK, Child, expect, new_values
from ascend_store.backend.driver import find_driver
from tests.support.clients import Client
from tests.support.direct import Apart
from tests.support.fakes.memory_tier import chain
from tests.support.nodes import eventually


@pytest.fixture
def folder(monkeypatch):
    """Provide a short folder, since `tmp_path` is too long for Yuanrong's unix socket."""
    with tempfile.TemporaryDirectory() as name:
        monkeypatch.setenv("DATASYSTEM_CLIENT_LOG_DIR", name)
        yield Path(name)


@pytest.mark.parametrize("name", ["redis", "mooncake", "yuanrong"])
def test_a_store_on_an_ipv6_address_keeps_values(name, folder):
    driver = find_driver(name)
    with driver.servers(folder, "::1", 64 << 20) as servers:
        assert driver(servers.url, {}).label.startswith(f"{name}://[::1]:")
        suite = SimpleNamespace(driver=driver, env={}, timeout_s=30)
        with closing(Child(suite, servers.url)) as client:
            values = new_values(1000)
            expect(client.call("put", values, 60) + client.call("get", values, 60), OK)


def test_a_node_contributes_memory_to_a_mooncake_master_on_ipv6_and_a_direct_rank_hits(
    nodes, folder
):
    servers = find_driver("mooncake").servers(folder, "::1", 0)
    servers.members = servers.members[:1]
    keys = chain("a", 4)
    with servers:
        nodes.serve(backend=servers.url, backend_memory="32MiB", tier_timeout=20)
        nodes.settled()
        eventually(lambda: nodes.status()["lent_bytes"], timeout_s=60)
        with Client(nodes) as writer:
            assert writer.save(keys) is None
        eventually(lambda: nodes.count("pages_written.backend") == 4)
        with Apart(nodes) as reader:
            assert (reader.tiers(keys), reader.load(keys)) == ("3333", None)
