"""Test Memcache's real MetaService and library, and a fake where they need an Ascend driver."""

import inspect
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing
from mmap import mmap
from pathlib import Path
from types import SimpleNamespace

import pytest

from ascend_store.backend import Result, Servers
from ascend_store.backend.conformance import (
    FAILED,
    FULL,
    MISSING,
    OK,
    Child,
    Client,
    DataConformance,
    MiB,
    expect,
    new_values,
)
from ascend_store.backend.npu_series import NpuSeries
from ascend_store.core.errors import StoreError
from ascend_store_memcache import MemcacheDriver, client, config
from tests.support.backends import fake_memcache as fake

CALLS = ("exists", "get", "put", "remove")
HEALTHY = {"exists": MISSING, "get": MISSING, "put": FULL, "remove": OK}
"""With no memory lent."""


@pytest.fixture
def host() -> str:
    return "127.0.0.1"


@pytest.fixture
def servers(tmp_path, host) -> Iterator[Servers]:
    """Start the MetaService with a private lock file, since it locks one for the whole machine."""
    servers = MemcacheDriver.servers(tmp_path, host, 64 * MiB)
    lock = "/tmp/mmc_meta_service.lock"
    script = f'touch lock; test -e {lock} || touch {lock}; mount --bind lock {lock} && exec "$@"'
    (member,) = servers.members
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    member.command = [*private, *member.command]
    with servers:
        yield servers


def python(code: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Run code in a subprocess, since the library's client takes over the process's signals."""
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


class TestRealMetaService:
    @pytest.fixture
    def children(self, servers):
        suite = SimpleNamespace(driver=fake.MetadataDriver, env={}, timeout_s=1)
        with ExitStack() as stack:
            yield lambda: stack.enter_context(closing(Child(suite, servers.url)))

    @staticmethod
    def expect_health(child: Child, count: int = 2) -> None:
        for call, result in HEALTHY.items():
            assert child.call(call, new_values(*[8] * count), 60) == [result] * count, call

    def test_an_empty_store_misses_and_has_no_room_in_batches_of_any_size(self, children):
        child = children()
        self.expect_health(child, 1)
        self.expect_health(child, 1100)

    def test_a_killed_service_is_an_outage_that_ends_when_it_restarts(self, servers, children):
        child = children()
        self.expect_health(child)
        servers.kill()
        for call in CALLS:
            expect(child.call(call, new_values(8, 8), 60), FAILED)
        expect(children().call("exists", new_values(8), 60), FAILED)
        servers.start()
        self.expect_health(children())

    def test_a_stopped_service_is_an_outage_that_ends_when_it_resumes(self, servers, children):
        child = children()
        self.expect_health(child)
        servers.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, servers.members[0].process.pid, os.WSTOPPED | os.WNOWAIT)
        expect(child.call("exists", new_values(8, 8), 2), FAILED)
        servers.signal(signal.SIGCONT)
        self.expect_health(children())

    @pytest.mark.skipif(Path("/dev/davinci_manager").exists(), reason="there is an Ascend driver")
    @pytest.mark.parametrize("call", ["connect(2)", "lend(64 << 20, print)"])
    def test_a_host_without_an_ascend_driver_gets_a_clear_error(self, servers, call):
        code = "import sys, ascend_store_memcache as m; m.MemcacheDriver(sys.argv[1], {})."
        ended = python(code + call, servers.url)
        assert ended.returncode == 1
        assert "StoreError: Memcache needs an Ascend driver" in ended.stderr
        assert "Failed to determine driver version" in ended.stdout + ended.stderr

    @pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
    def test_with_a_devices_protocol_a_node_needs_no_driver(self, servers):
        code = """if True:
            import sys, ascend_store_memcache as m
            driver = m.MemcacheDriver(sys.argv[1].replace("host_tcp", "device_rdma"), {})
            print("answer:", driver.connect(2).exists(["a"]))
        """
        node = python(code, servers.url)
        assert "answer: [<Result.MISSING: 1>]" in node.stdout, node.stderr

    def test_a_key_that_the_library_refuses_is_named(self, servers):
        code = (
            "import sys, ascend_store_memcache as m; m.MemcacheDriver(sys.argv[1], {}).connect(2)"
        )
        url = servers.url.replace("host_tcp", "device_rdma")
        ended = python(code, f"{url}&ock.mmc.log_levle=warn")
        assert "ock.mmc.log_levle (did you mean ock.mmc.log_level?)" in ended.stderr

    def test_a_client_in_an_engine_keeps_the_engines_signal_handlers(self, servers):
        """The library installs its signal handlers before it finds that there is no driver."""
        code = """if True:
            import signal, sys, ascend_store_memcache as m
            from ascend_store.backend import Threads

            numbers = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
            for number in numbers:
                signal.signal(number, lambda *_: print("the engine's own handler", flush=True))
            driver = m.MemcacheDriver(sys.argv[1], {})
            Threads(1, "").submit(lambda: driver.connect_in_engine(2, 0, 0)).exception()
            assert "memcache_hybrid" in sys.modules
            for number in numbers:
                signal.raise_signal(number)
        """
        ended = python(code, servers.url)
        assert (ended.returncode, ended.stdout.count("own handler")) == (0, 3), ended.stderr

    def test_the_library_takes_every_key_and_answers_as_the_fake_does(self, servers):
        code = """if True:
            import ctypes, sys
            from ascend_store_memcache import MemcacheDriver, config, library
            from tests.support.backends import fake_memcache as fake

            def example(key):
                if key.endswith((".enable", ".enabled", ".io")):
                    return "false"
                if key.endswith(("num", "count", "size", "seconds", "interval")):
                    return "0" if "hbm" in key else "2"
                return ""

            ours = MemcacheDriver(sys.argv[1], {}).config
            disks = {"ubsio.disk.path": "/dev/none", "ubsio.mem.size_in_gb": "1"}
            named = {"ock.mmc.log_level": "warn"}
            values = {key: example(key) for key in config.KEYS} | disks | named
            values |= ours.for_lender(64 << 20)
            real = library.open_store(ours, values, 2, moves_data=False)

            memory = ctypes.create_string_buffer(8)
            ranges = (["key"], [[ctypes.addressof(memory)]], [[8]])
            empty = fake.DistributedObjectStore()
            empty.capacity_bytes = 0
            empty.register_buffer(ctypes.addressof(memory), 8)
            for call in (
                lambda store: store.batch_is_exist(["a", "b"]),
                lambda store: store.remove_batch(["a", "b"]),
                lambda store: [info.size() for info in store.batch_get_key_info(["a", "b"], 0)],
                lambda store: store.batch_put_from_layers(*ranges, fake.H2G),
                lambda store: store.batch_get_into_layers(*ranges, fake.G2H),
                lambda store: store.batch_put_from_layers(*ranges, fake.G2H),
                lambda store: store.batch_get_into_layers(*ranges, fake.H2G),
            ):
                assert call(real) == call(empty), (call(real), call(empty))
        """
        ended = python(code, servers.url)
        assert ended.returncode == 0, ended.stdout[-2000:] + ended.stderr


class TestRealSignatures:
    """The fake accepts only the calls that it declares, so this checks the backend's too."""

    @pytest.fixture
    def real(self):
        import memcache_hybrid

        return memcache_hybrid

    @pytest.mark.parametrize("name", ["DistributedObjectStore", "KeyInfo"])
    def test_each_method_of_the_fake_has_the_librarys_signature(self, real, name):
        methods = {
            key: value
            for key, value in vars(getattr(fake, name)).items()
            if inspect.isfunction(value) and not key.startswith("_")
        }
        assert methods
        for method, function in methods.items():
            theirs = getattr(getattr(real, name), method).__doc__.splitlines()[0]
            theirs = re.sub(r", replicateConfig: [^,]* = <.*?>", "", theirs)
            theirs = re.sub(r"self: [\w.]+", "self", theirs).replace("typing.SupportsInt", "int")
            ours = f"{method}{inspect.signature(function)}".replace(fake.__name__, "_pymmc")
            assert ours == theirs

    def test_the_copy_directions_match_the_library(self, real):
        assert client.HOST_TO_GLOBAL == fake.H2G == real.H2G.value
        assert client.GLOBAL_TO_HOST == fake.G2H == real.G2H.value

    def test_the_librarys_own_sample_file_is_accepted(self, real):
        sample = Path(real.__file__).with_name("config") / "mmc-local.conf"
        driver = MemcacheDriver("memcache", {config.FILE: str(sample)})
        assert (driver.memory_bytes, driver.notes) == (1 << 30, ())


class TestFakeDataPath(DataConformance):
    memory_bytes = fake.DistributedObjectStore.capacity_bytes

    @pytest.fixture
    def driver(self, monkeypatch) -> Iterator[MemcacheDriver]:
        monkeypatch.setitem(sys.modules, "memcache_hybrid", fake)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
            yield MemcacheDriver(f"memcache://127.0.0.1:{port}?dram.size=1GB&max.dram.size=4GB", {})

    @pytest.fixture
    def backend(self, driver):
        with closing(driver.connect(2)) as backend:
            yield backend

    def test_over_tcp_no_memory_is_registered_where_peers_could_reach_it(self, driver):
        driver = MemcacheDriver(f"{driver.label}?protocol=host_tcp", {})
        for connect in (driver.connect, lambda s: driver.connect_in_engine(s, None, 0)):
            with closing(connect(2)) as backend:
                user, values = Client.register(backend, mmap(-1, MiB)), new_values(4096)
                expect(user.put(values) + user.get(values), OK)
                assert not backend._store._registered

    def test_the_client_contributes_no_memory_and_leaves_nothing_behind(self, backend):
        assert "local_service.dram.size = 0\n" in backend._store.file
        assert config.FILE not in os.environ

    @pytest.mark.parametrize(("asked_gib", "lent_gib"), [(2, 2), (8, 4)])
    def test_the_segment_owner_contributes_the_requested_memory_up_to_the_stores_limit(
        self, driver, monkeypatch, caplog, asked_gib, lent_gib
    ):
        monkeypatch.setattr(threading.Event, "wait", lambda _: None)
        driver.lend(asked_gib << 30, lambda _: None)
        assert f"local_service.dram.size = {lent_gib << 30}\n" in driver._lender.file
        assert ("max.dram.size" in caplog.text) == (asked_gib != lent_gib)

    def test_a_rank_opens_its_own_device_and_contributes_its_own_segment(self, driver):
        url = f"{driver.label}?protocol=device_sdma"
        store = MemcacheDriver(url, {}).connect_in_engine(2, 5, 1 << 30)._store
        assert (store.device_id, store.init_bm) == (5, True)
        assert "protocol = device_sdma\n" in store.file
        assert f"local_service.dram.size = {1 << 30}\n" in store.file

    @pytest.mark.parametrize("series", [NpuSeries.A2, NpuSeries.A3])
    def test_a_rank_contributes_the_configured_memory_except_on_a3(
        self, driver, monkeypatch, caplog, series
    ):
        monkeypatch.setattr("ascend_store_memcache.npu_series", lambda: series)
        url = f"{driver.label}?protocol=device_sdma&hbm.size=2GB&storage.enabled=true"
        driver, is_a3 = MemcacheDriver(url, {}), series is NpuSeries.A3
        backend = driver.connect_in_engine(2, 0, lent_bytes := driver.bytes_lent_by_rank(1 << 30))
        values = dict(line.split(" = ") for line in backend._store.file.splitlines())
        keys = ("dram.size", "hbm.size", "storage.enabled")
        lent = [values[f"ock.mmc.local_service.{key}"] for key in keys]
        assert lent == (["0", "0", "false"] if is_a3 else [str(1 << 30), "2GB", "true"])
        assert str(lent_bytes) == lent[0]
        assert ("standalone" in caplog.text) == ("standalone" in backend.refusal) == is_a3

    def test_the_first_key_of_a_query_is_the_last_to_be_evicted(self, client):
        values = new_values(*[8] * 600)
        expect(client.put(values) + client.exists(values), OK)
        assert list(client.backend._store.values) == [key for key, _ in reversed(values)]

    @pytest.mark.parametrize(
        ("code", "results"), [(-1, [FAILED, MISSING]), (-3004, [FAILED, FAILED])]
    )
    def test_a_failed_copy_is_an_error_and_not_a_miss(
        self, client, monkeypatch, code, results: list[Result]
    ):
        """Older versions of the library return -1 both for a failed copy and for a miss."""
        values = new_values(8, 8)
        expect(client.put(values[:1]), OK)
        monkeypatch.setattr(client.backend._store, "batch_get_into_layers", lambda *_: [code] * 2)
        assert client.get(values) == results

    @pytest.mark.parametrize("answer", [[], [fake.INVALID]])
    @pytest.mark.parametrize("call", CALLS)
    def test_a_batch_that_fails_as_a_whole_raises(self, client, monkeypatch, call, answer):
        for method in vars(fake.DistributedObjectStore):
            if "batch" in method:
                monkeypatch.setattr(client.backend._store, method, lambda *_: answer)
        with pytest.raises(StoreError, match="whole batch"):
            getattr(client, call)(new_values(8, 8))

    def test_memory_that_cannot_be_registered_is_an_error(self, backend, monkeypatch):
        monkeypatch.setattr(backend._store, "register_buffer", lambda *_: -1)
        with pytest.raises(StoreError, match="could not register"):
            backend.register(4096, 4096)
