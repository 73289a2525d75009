"""Test Mooncake's real master, segment owner and library."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from mmap import mmap

import pytest

from ascend_store.backend import Result, Server, free_port
from ascend_store.backend.conformance import (
    Child,
    Client,
    Conformance,
    KiB,
    MiB,
    expect,
    new_values,
)
from ascend_store.core.errors import StoreError
from ascend_store_mooncake import MooncakeDriver
from tests.support import clients
from tests.support.backends import mooncake_peer
from tests.support.backends.records import new_record
from tests.support.direct import Apart
from tests.support.fakes.memory_tier import chain
from tests.support.nodes import eventually

OK, MISSING, WRONG_SIZE, FULL, FAILED, *_ = Result
HOST = "127.0.0.1"
LEND = """
import os, sys
from ascend_store_mooncake import MooncakeDriver
driver = MooncakeDriver(sys.argv[1], os.environ)
driver.lend(driver.memory_bytes, lambda _: None)
"""
DAMAGE = """
import mmap, sys
from ascend_store.backend.conformance import Client, new_values
from ascend_store_mooncake import MooncakeDriver
backend = MooncakeDriver(sys.argv[1], {}).connect(30)
client, values = Client.register(backend, mmap.mmap(-1, 1 << 20)), new_values(1024)
client.put(values)
held = backend._nearest(backend._store.get_replica_desc(values[0][0]))
engine, backend._engine = backend._engine, None  # so gets take the library's path, as over RDMA
engine.transfer_sync_write(held.transport_endpoint, client.address, held.buffer_address, 16)
print("answer:", client.get(values)[0].name, flush=True)
"""


class TestMooncake(Conformance):
    driver = MooncakeDriver
    memory_bytes = 96 * MiB
    timeout_s = 1.0

    @classmethod
    def make_servers(cls, folder):
        servers = super().make_servers(folder)
        # A full store waits for this lease TTL before it evicts.
        servers.members[0].command.append("--default_kv_lease_ttl=2s")
        return servers


def wait_until(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while True:
        with suppress(StoreError):
            if holds():
                return
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)


def takes_values(client: Client) -> bool:
    values = new_values(64 * KiB)
    return client.put(values) == client.get(values) == [OK]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def servers(tmp_path, stack):
    """Provide Mooncake's servers, not yet started."""
    servers = MooncakeDriver.servers(tmp_path, HOST, 64 * MiB)
    stack.callback(servers.kill)
    return servers


@pytest.fixture
def connect(servers, stack):
    def connect(url: str, timeout_s: float = 10, memory_bytes: int = 8 * MiB) -> Client:
        backend = stack.enter_context(closing(MooncakeDriver(url, {}).connect(timeout_s)))
        return Client.register(backend, mmap(-1, memory_bytes))

    return connect


@pytest.fixture
def lend(servers, stack):
    def lend(url: str, **env: str) -> subprocess.Popen:
        command = [sys.executable, "-c", LEND, url]
        env = {**os.environ, "MOONCAKE_GLOBAL_SEGMENT_SIZE": "32MB", **env}
        process = stack.enter_context(subprocess.Popen(command, env=env, stderr=subprocess.PIPE))
        stack.callback(process.kill)
        return process

    return lend


@pytest.mark.parametrize("protocol", ["tcp", "rdma"])
def test_another_client_reaches_no_memory_of_a_node_or_a_rank(servers, nodes, protocol):
    """With no RDMA card, the library silently uses TCP for `rdma` too."""
    servers.start()
    nodes.serve("8MiB", backend=f"{servers.url}?protocol={protocol}", tier_timeout=20)
    nodes.settled()
    keys = chain("a", 4)
    with clients.Client(nodes) as writer, Apart(nodes, staging_memory="8MiB") as rank:
        assert writer.save(keys) is None
        eventually(lambda: nodes.count("pages_written.backend") == len(keys))
        assert rank.load(keys) is None
        pids = (servers.members[1].process.pid, nodes.status()["backend"]["pid"], rank.process.pid)
        of_owner, of_node, of_rank = mooncake_peer.reachable_ranges(pids)
        assert of_owner, "an owner's memory is open, so the other client must have reached it"
        assert (of_node, of_rank) == ([], [])
        assert writer.load(keys) is rank.load(keys) is None


def test_a_record_outlasts_a_flood_of_pages_and_can_be_removed(servers, connect):
    servers.members[0].command.append("--default_kv_lease_ttl=100ms")
    servers.start()
    client, record, page = connect(servers.url), new_record(), new_values(16 * KiB)
    expect(client.put(record + page), OK)
    for _ in range(48):
        values = new_values(4 * MiB)
        wait_until(lambda: client.put(values) == [OK])  # noqa: B023 (called at once)
    assert client.get(record + page) == [OK, MISSING]
    assert client.remove(record) + client.exists(record) == [OK, MISSING]


def test_a_record_is_refused_while_an_unfinished_put_occupies_its_key(servers, connect):
    servers.start()
    client, other, record = connect(servers.url), connect(servers.url), new_record()
    ((key, data),) = record
    other.backend._store.batch_put_session_start([key], [len(data)])
    expect(client.put(record), FULL)
    assert "unfinished put" in client.backend.refusal
    other.backend._store.batch_put_session_revoke([key])
    expect(client.put(record) + client.get(record), OK)


def test_a_contributed_segment_outlasts_its_master_and_leaves_no_stale_key(servers, connect, lend):
    master = servers.members[0]
    too_early = lend(servers.url)
    assert b"cannot reach Mooncake" in too_early.communicate(timeout=60)[1]
    assert too_early.returncode != 0

    master.start(servers.folder)
    client = connect(servers.url)
    expect(client.put(new_values(KiB)), FULL)
    owner = lend(servers.url)
    wait_until(lambda: takes_values(client))

    servers.kill()
    master.start(servers.folder)
    wait_until(lambda: takes_values(client))

    values = new_values(MiB, KiB)
    expect(client.put(values), OK)
    owner.terminate()
    assert owner.wait(60) == 0
    expect(client.exists(values), MISSING)


def test_a_put_that_the_master_refuses_is_no_outage_and_names_the_cause(servers, connect):
    (servers.folder / "quotas.yaml").write_text("version: 1\ntenants: [{name: a, quota: 2MB}]")
    servers.members[0].command += [
        "--memory_allocator=cachelib",
        "--enable_multi_tenants=true",
        "--tenant_quota_connector_uri=quotas.yaml",
    ]
    servers.start()
    known, unknown = (connect(f"{servers.url}?tenant_id={name}", 10, 17 * MiB) for name in "ab")
    for client, size_bytes, cause in [
        (known, 4 * MiB, "used up"),
        (known, 16 * MiB, "cachelib"),
        (unknown, KiB, "no quota for this tenant_id"),
    ]:
        expect(client.put(new_values(size_bytes)), FULL)
        assert cause in client.backend.refusal
    assert takes_values(known)


def test_a_value_that_fails_the_librarys_own_checksum_is_corrupt(servers, monkeypatch):
    """Reported as a failure, the value would never be removed and each get would retire memory."""
    monkeypatch.setenv("MOONCAKE_STORE_CHECKSUM", "1")
    servers.start()
    ended = subprocess.run(
        [sys.executable, "-c", DAMAGE, servers.url], capture_output=True, timeout=60, check=False
    )
    assert b"answer: WRONG_SIZE" in ended.stdout, ended.stderr


def test_a_stopped_or_killed_owner_is_a_failure_and_never_a_miss(servers, connect, capfd):
    servers.start()
    client, values = connect(servers.url, timeout_s=2), new_values(MiB, 64 * KiB)
    expect(client.put(values) + client.get(values), OK)
    assert capfd.readouterr() == ("", "")
    owner = servers.members[1].process
    owner.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, owner.pid, os.WSTOPPED | os.WNOWAIT)
    expect(client.get(values), FAILED)
    assert client.backend.writes_late
    owner.kill()
    owner.wait()
    expect(client.get(values) + client.put(new_values(KiB)), FAILED)
    expect(connect(servers.url).get(values), FAILED)
    expect(client.remove(values), OK)


def test_replicas_go_to_different_owners(servers, connect, lend):
    servers.start()
    owner = lend(servers.url)
    client = connect(f"{servers.url}?replica_num=2")
    values = []

    def has_two_replicas():
        values[:] = new_values(*[KiB] * 16)
        expect(client.put(values), OK)
        return len(client.backend._store.get_replica_desc(values[0][0])) == 2

    wait_until(has_two_replicas)
    owner.terminate()
    owner.wait(60)
    expect(client.get(values), OK)


def test_values_evicted_from_a_segment_are_read_from_its_owners_disk(
    servers, connect, lend, tmp_path
):
    master = servers.members[0]
    master.command += ["--enable_offload=true", "--default_kv_lease_ttl=500ms"]
    master.start(servers.folder)
    owner = lend(
        f"{servers.url}?enable_ssd_offload=true&ssd_offload_path={tmp_path}/ssd",
        MOONCAKE_OFFLOAD_LOCAL_BUFFER_SIZE_BYTES=str(32 * MiB),
        MOONCAKE_OFFLOAD_BUCKET_KEYS_LIMIT="1",
        MOONCAKE_OFFLOAD_HEARTBEAT_INTERVAL_SECONDS="1",
    )
    client, first = connect(servers.url), new_values(MiB)
    wait_until(lambda: takes_values(client) and any(tmp_path.glob("ssd/owner_0/*")))
    assert (tmp_path / "ssd/owner_0").stat().st_mode & 0o077 == 0
    expect(client.put(first), OK)
    for _ in range(5):  # The master evicts the value only after it has reached the disk.
        for _ in range(12):
            values = new_values(4 * MiB)
            wait_until(lambda: client.put(values) == [OK])  # noqa: B023 (called at once)
        replicas = client.backend._store.get_replica_desc(first[0][0])
        if all(replica.is_local_disk_replica() for replica in replicas):
            break
    (replica,) = replicas
    assert replica.is_local_disk_replica()
    expect(client.get(first), OK)
    owner.terminate()
    owner.wait(60)
    expect(client.exists(first), MISSING)


def test_values_that_the_master_keeps_only_as_files_can_be_read(
    servers, connect, lend, monkeypatch, caplog
):
    monkeypatch.setattr("ascend_store_mooncake.client.FILE_BUFFER_BYTES", 8 * MiB)
    master = servers.members[0]
    master.command += [f"--root_fs_dir={servers.folder}"]
    master.start(servers.folder)
    owner = lend(servers.url)
    client = connect(servers.url, memory_bytes=32 * MiB)
    wait_until(lambda: takes_values(client))
    *values, too_large = everything = new_values(*[3 * MiB] * 4, 9 * MiB)
    expect(client.put(everything), OK)

    def replicas():
        return [client.backend._store.get_replica_desc(key) for key, _ in everything]

    wait_until(lambda: all(len(each) == 2 for each in replicas()))
    owner.terminate()
    wait_until(lambda: all(replica.is_disk_replica() for each in replicas() for replica in each))

    expect(client.get(values), OK)  # together they are more than the buffer holds
    expect(client.get([too_large]) + client.exists([too_large]), MISSING)
    assert "only as a file" in caplog.text


def test_a_client_that_prefers_its_own_segment_puts_there(servers, stack):
    """This runs over TCP, with the calls that the `ascend` protocol makes."""
    servers.start()
    driver = MooncakeDriver(servers.url, {})
    driver.config = replace(driver.config, preferred_segment=True)
    backend = stack.enter_context(closing(driver.connect_in_engine(10, None, 16 * MiB)))
    client, values = Client.register(backend, mmap(-1, MiB)), new_values(*[KiB] * 32)
    expect(client.put(values), OK)
    servers.members[1].process.kill()
    servers.members[1].process.wait()
    expect(client.get(values), OK)


def test_etcd_names_the_master_and_holds_the_metadata(servers, lend, stack):
    """With a metadata server, gets take the library's own path, as they do over RDMA."""
    assert shutil.which("etcd"), "this test needs etcd on the PATH"
    port, dead_port = free_port(HOST), free_port(HOST)
    clients, peers = f"http://{HOST}:{port}", f"http://{HOST}:{free_port(HOST)}"
    etcd = ["etcd", f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"]
    etcd += [f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"]
    etcd += [f"--initial-cluster=default={peers}", "--data-dir=etcd"]
    master = servers.members[0]
    master.command += ["--enable_ha=true", f"--etcd_endpoints={HOST}:{port}"]
    servers.members = [Server("etcd", etcd, (HOST, port)), master]
    servers.start()
    url = f"mooncake+etcd://{HOST}:{dead_port},{HOST}:{port}?metadata_server=etcd://{HOST}:{port}"
    owner = lend(url)
    child = stack.enter_context(closing(Child(TestMooncake(), url)))  # closing would take 30 s

    def call(name, *values):
        return child.call(name, values, 60)

    key, data = value = new_values(64 * KiB)[0]
    wait_until(lambda: call("put", value) == [OK])
    assert call("get", value, *new_values(KiB)) == [OK, MISSING]
    expect(call("get", (key, data[1:])) + call("get", (key, data + b"x")), WRONG_SIZE)
    owner.terminate()
    assert owner.wait(20) == 0
    expect(call("exists", value), MISSING)

    owner = lend(url)
    wait_until(lambda: call("put", value) == [OK])
    owner.kill()
    owner.wait()
    expect(call("get", value), FAILED)
    shutil.rmtree(servers.folder / "etcd")


def test_a_start_that_fails_reports_the_librarys_cause(servers, lend):
    servers.members[0].start(servers.folder)
    url = f"{servers.url}?metadata_server=http://{HOST}:{free_port(HOST)}/metadata"
    last_line = lend(url).communicate(timeout=60)[1].decode().splitlines()[-1]
    assert "cannot join Mooncake" in last_line
    assert "connect" in last_line
