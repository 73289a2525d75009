"""Test the Yuanrong backend on a cluster of two real workers."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from mmap import mmap
from pathlib import Path

import pytest

from ascend_store.backend import Server, Servers, free_port
from ascend_store.backend.conformance import (
    FAILED,
    FULL,
    MISSING,
    OK,
    Client,
    Conformance,
    KiB,
    MiB,
    expect,
    new_values,
)
from ascend_store.core.errors import StoreError
from ascend_store_yuanrong import YuanrongDriver, worker
from ascend_store_yuanrong import servers as worker_commands
from ascend_store_yuanrong.client import YuanrongError


@pytest.fixture(scope="module", autouse=True)
def client_logs(tmp_path_factory) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DATASYSTEM_CLIENT_LOG_DIR", str(tmp_path_factory.mktemp("logs")))
        yield


@pytest.fixture
def connect():
    def connect(url: str, env=None, memory_bytes: int = 16 * MiB) -> Client:
        backend = stack.enter_context(closing(YuanrongDriver(url, env or {}).connect(30)))
        return Client.register(backend, mmap(-1, memory_bytes))

    with ExitStack() as stack:
        yield connect


def url_of(member: Server) -> str:
    return "yuanrong://{}:{}".format(*member.address)


class TestYuanrong(Conformance):
    driver = YuanrongDriver
    memory_bytes = 128 * MiB

    def test_a_value_put_through_one_worker_is_read_and_removed_through_the_other(
        self, servers, client, connect
    ):
        other = connect(url_of(servers.members[1]))
        *values, absent = new_values(100, 64 * KiB + 64, 4 * MiB, 100)
        expect(client.put(values), OK)
        assert (
            other.exists([*values, absent]) == other.get([*values, absent]) == [OK] * 3 + [MISSING]
        )
        expect(other.remove(values), OK)
        expect(client.get(values) + other.get(values), MISSING)

    def test_vllm_ascends_variables_reach_a_worker_by_its_hosts_name(self, servers, connect):
        env = {
            "DS_WORKER_ADDR": f"localhost:{servers.members[0].address[1]}",
            "DS_ENABLE_EXCLUSIVE_CONNECTION": "1",
        }
        self.test_threads_share_one_client(connect("yuanrong", env, 32 * MiB))

    @pytest.mark.parametrize("is_exclusive", [False, True])
    def test_a_client_with_the_constructor_of_0_9_1_connects(
        self, servers, connect, monkeypatch, caplog, is_exclusive
    ):
        from yr.datasystem import KVClient

        class NewerClient(KVClient):
            def __init__(
                self,
                host="",
                port=0,
                connect_timeout_ms=9000,
                token="",
                client_public_key="",
                client_private_key="",
                server_public_key="",
                access_key="",
                secret_key="",
                tenant_id="",
                enable_cross_node_connection=False,
                req_timeout_ms=0,
                fast_transport_mem_size=256 * MiB,
                service_discovery=None,
            ):
                super().__init__(host, port, connect_timeout_ms, req_timeout_ms=req_timeout_ms)

        monkeypatch.setattr("ascend_store_yuanrong.client.KVClient", NewerClient)
        client = connect(f"{servers.url}?enable_exclusive_connection={is_exclusive}")
        values = new_values(KiB)
        expect(client.put(values) + client.get(values), OK)
        assert ("enable_exclusive_connection has no effect" in caplog.text) == is_exclusive

    def test_a_value_larger_than_the_worker_is_full_and_no_outage(self, servers, connect):
        client = connect(f"{servers.url}?request_timeout_ms=1000", memory_bytes=130 * MiB)
        # The library retries until its timeout, and on a busy host its last try may time out.
        results = []
        for _ in range(3):
            with suppress(YuanrongError):
                results = results or client.put([("too-large", bytes(129 * MiB))])
        assert results == [FULL]
        expect(client.put(new_values(MiB)), OK)

    def test_a_peek_reads_nothing_and_does_not_count_as_a_use(self, client, monkeypatch):
        backend, read = client.backend, []
        monkeypatch.setattr(backend._client, "read", read.extend)
        peeked, used = values = new_values(KiB, KiB)
        expect(client.put(values) + backend.peek([peeked[0]]) + client.exists([used]), OK)
        backend._toucher.submit(lambda: None).result(60)
        assert [each.key for each in read] == [used[0]]

    def test_keys_that_are_queried_outlive_those_that_are_not(self, client):
        def fill(size_bytes: int, hot) -> None:
            for _ in range(size_bytes // (4 * MiB)):
                expect(client.put([(key, bytes(MiB)) for key, _ in new_values(0, 0, 0, 0)]), OK)
                client.exists(hot)
                time.sleep(0.01)

        # The worker's CLOCK eviction separates hot keys from cold ones only after one full sweep.
        fill(self.memory_bytes, [])
        hot, cold = new_values(*[MiB] * 8), new_values(*[MiB] * 8)
        expect(client.put(hot + cold), OK)
        fill(3 * self.memory_bytes, hot)
        expect(client.get(cold), MISSING)
        assert OK in client.get(hot)


@pytest.mark.parametrize("spreads_metadata", ["false", "true"])
def test_a_dead_second_worker_is_never_a_miss(connect, spreads_metadata):
    host = "127.0.0.1"
    metastore, *addresses = [(host, free_port(host)) for _ in range(3)]
    with tempfile.TemporaryDirectory() as name:
        members = [
            worker(
                Path(name),
                address,
                metastore,
                64 * MiB,
                is_head=address == addresses[0],
                enable_distributed_master=spreads_metadata,
            )
            for address in addresses
        ]
        with Servers(Path(name), url_of(members[0]), members) as servers:
            if spreads_metadata == "true":
                time.sleep(2)  # a worker is ready before it has its share of the hash ring
            client = connect(f"{servers.url}?request_timeout_ms=1000")
            other = connect(url_of(members[1]))
            ours, theirs = new_values(*[KiB] * 16), new_values(*[KiB] * 16)
            expect(client.put(ours) + other.put(theirs), OK)
            other.backend.close()
            members[1].process.kill()
            members[1].process.wait()

            def outcome(call, values):
                try:
                    return call(values)
                except StoreError:
                    return [FAILED] * len(values)

            expect(outcome(client.get, ours + theirs)[16:], FAILED)
            expect(outcome(client.get, theirs), FAILED)
            expect(outcome(client.exists, ours + theirs), OK, FAILED)
            if spreads_metadata == "false":
                expect(client.put(theirs) + client.get(ours + theirs), OK)
            else:
                fresh = new_values(*[KiB] * 32)
                if OK in outcome(client.put, fresh):
                    expect(client.get(fresh), OK)
            client.backend.close()


def test_a_worker_is_given_only_the_tuning_flags_that_its_release_has(tmp_path, monkeypatch):
    ours = dict(worker_commands._FLAGS)
    monkeypatch.setitem(worker_commands._FLAGS, "removed_in_this_release", 1)
    address = ("127.0.0.1", 1)
    _, *arguments = worker(tmp_path, address, address, MiB, is_head=True).command
    assert {f"--{flag}={value}" for flag, value in ours.items()} <= set(arguments)
    assert "--removed_in_this_release=1" not in arguments
