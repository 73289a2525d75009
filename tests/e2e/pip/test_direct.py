"""Test direct transfer beside a real node, with a misbehaving third-party backend."""

import ctypes
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from ascend_store import Group, Kind, Store
from ascend_store.core import shard_format
from ascend_store.core.errors import SettingsError
from ascend_store.core.pages import PageRun
from ascend_store.core.reasons import Reason
from ascend_store.core.shard_map import ShardMap
from ascend_store.pool_client import node_control
from ascend_store.pool_client.transfer_mode import open_transfer_client
from ascend_store.scheduler.store_scheduler import StoreScheduler
from ascend_store.settings import load_settings
from ascend_store.storage.tier_config import checked_drivers, direct_driver
from ascend_store.worker.worker import Worker
from tests.support import admin
from tests.support.backends.unruly_backend import Unruly, UnrulyDriver, install
from tests.support.clients import LAYOUT, Client, payload
from tests.support.devices.fake_npu import FakeNpu
from tests.support.direct import Apart, Direct
from tests.support.fakes.memory_tier import chain
from tests.support.nodes import Nodes, eventually
from tests.support.ranks import PATIENT, Engine, ModelLayer


@pytest.fixture
def store(tmp_path, monkeypatch):
    (folder := tmp_path / "store").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", install(tmp_path)["PYTHONPATH"])
    monkeypatch.setattr(Unruly, "is_over", threading.Event())
    yield folder
    Unruly.is_over.set()


@pytest.fixture
def node(nodes, store):
    """Provide a node whose backend client crashes if it is asked to move data."""
    nodes.serve(backend=f"unruly+device://{store}")
    nodes.settled()
    return nodes


def rank(node):
    return next(iter(node.status()["direct"]), {})


def stored(client, keys):
    eventually(lambda: client.save(keys) is None)
    eventually(lambda: "0" not in client.tiers(keys))
    return keys


class DirectEngine(Engine):
    """An engine with a device-bound backend and no `transfer` setting."""

    def __init__(self, model, hosts, store, **sizes):
        given = {"backend": f"unruly+device://{store}", "staging_memory": "8MiB"}
        settings = [host.settings(**PATIENT, **given) for host in hosts]
        super().__init__(model, [SimpleNamespace(settings=lambda **_: settings[0])], **sizes)
        for i, each in enumerate(self.ranks):
            each.pool = open_transfer_client(settings[i % len(hosts)], each.cache.device, 1)
            each.worker = Worker(each.pool, i)
            each.layout = replace(each.layout, node=each.pool.location_id)
        self.shards = ShardMap(self.store.spec, [each.layout for each in self.ranks])
        self.store = StoreScheduler(self.store.spec, self.shards, self.index, self)


@pytest.mark.parametrize(
    ("backend", "transfer", "is_direct"),
    [
        ("unruly://", "auto", False),
        ("unruly://", "direct", True),
        ("unruly+device://", "auto", True),
        ("none", "auto", False),
        ("not-installed://", "auto", False),
    ],
)
def test_a_device_bound_protocol_selects_direct_transfer(store, backend, transfer, is_direct):
    settings = load_settings({"backend": backend, "transfer": transfer})
    assert (direct_driver(settings) is not None) is is_direct


@pytest.mark.parametrize("check", [direct_driver, checked_drivers])
@pytest.mark.parametrize(
    ("backend", "transfer", "cause"),
    [
        ("none", "direct", "needs the setting backend"),
        ("not-installed://", "direct", "there is no backend"),
        ("unruly+device://", "node", "its link is bound to the device"),
    ],
)
def test_a_transfer_that_cannot_work_is_refused(store, check, backend, transfer, cause):
    with pytest.raises(SettingsError, match=cause):
        check(load_settings({"backend": backend, "transfer": transfer}))


def test_layouts_find_each_other_though_their_nodes_move_no_data(node, store, tmp_path):
    model = [ModelLayer(), ModelLayer(heads=(2,), head_major=False)]
    with ExitStack() as stack:
        second, plain = (stack.enter_context(Nodes(tmp_path / name)) for name in "bc")
        second.serve(backend=f"unruly+device://{store}")
        plain.serve(backend=f"unruly://{store}")
        engines = [
            stack.enter_context(DirectEngine(model, [node], store, tp=4)),
            stack.enter_context(DirectEngine(model, [second], store, pp=2)),
            stack.enter_context(Engine(model, [plain], tp=2)),
        ]
        for text, writer in enumerate(engines):
            assert (writer.ask(300, text), writer.save_failure) == (0, None)
            for reader in engines:
                eventually(lambda r=reader, t=text: r.ask(300, t, saves=False) == 288)
        assert [each.status()["used_bytes"] for each in (node, second)] == [0, 0]
        assert node.count("outages.backend") == second.count("outages.backend") == 0


def test_a_replica_is_stored_once_and_hits_where_a_load_must_not_fail(node, store, tmp_path):
    with Nodes(tmp_path / "b") as second:
        second.serve(backend=f"unruly+device://{store}")
        with DirectEngine([ModelLayer(heads=(1,))], [node, second], store, tp=2) as engine:
            engine.store.reserve_hits = True
            engine.ask(257)
            eventually(lambda: engine.ask(257, saves=False) == 256)
        assert [each.count("pages_written.direct") for each in (node, second)] == [2, 0]
        assert node.count("pages_fetched.direct") == second.count("pages_fetched.direct") >= 2
        assert node.status()["used_bytes"] == 0


def test_a_direct_engine_neither_reads_nor_fills_its_nodes_memory(nodes, store):
    nodes.serve(backend=f"unruly://{store}")
    with Direct(nodes) as direct, Client(nodes) as client:
        keys = stored(direct, chain("a", 4))
        pages = PageRun(b"".join(keys), b"", direct.shape, bytes([3] * 4))
        direct.index.prefetch(pages)
        ticket = direct.index.reserve([pages])
        assert direct.index.poll_reservation(ticket, 0)
        direct.index.end_ticket(ticket)
        assert (direct.tiers(keys), nodes.status()["used_bytes"]) == ("3333", 0)
        assert client.load(keys) is None
        (store / shard_format.name(keys[3], 0, LAYOUT)).unlink()
        assert (client.tiers(keys), direct.tiers(keys)) == ("1111", "3330")


def test_an_engine_that_is_not_direct_uses_the_nodes_memory_and_gets_a_warning(node, store, caplog):
    with Client(node) as client:
        keys = chain("a", 4)
        assert client.save(keys) is client.load(keys) is client.find(chain("b", 1)).error is None
    assert "shares no page with other hosts" in caplog.text
    assert (list(store.iterdir()), node.count("outages.backend")) == ([], 0)


def test_a_save_skips_what_is_stored_and_one_that_is_not_committed_stores_nothing(node):
    keys = chain("a", 6)
    with Direct(node) as client:
        stored(client, keys[1::2])
        with client.memory.write(PageRun(b"".join(keys), b"", client.shape), [0]) as lease:
            assert (lease.addresses[:, 0] != 0).tolist() == [True, False] * 3
        assert client.tiers(keys) == "030303"
        assert client.load(stored(client, keys)) is None
        eventually(lambda: not rank(node)["leased_bytes"])
    assert node.count("bytes_written.direct") == 6 * client.shape.size_bytes


def test_pages_are_fetched_while_earlier_ones_are_copied_on_threads_with_the_device(
    node, monkeypatch
):
    fills = []

    def fill(self, item, fill=Unruly._fill):
        fills.append((item.address, threading.get_ident()))
        return fill(self, item)

    with Direct(node, staging_memory="2MiB", transfer_timeout=2) as client:
        client.memory.register_for(client.device)
        start, size = client.memory._staging.region
        eventually(lambda: sum(client.device.pinned.copy().values()) == size)
        keys = stored(client, chain("twice the staging", 64))
        monkeypatch.setattr(Unruly, "_fill", fill)
        with client.memory.read(PageRun(b"".join(keys), b"", client.shape), [0]) as lease:
            eventually(lambda: len(fills) > len(lease.addresses))
        eventually(lambda: rank(node)["leased_bytes"])
        eventually(lambda: not rank(node)["leased_bytes"])  # although that load was abandoned
        assert client.load(keys) is None
    assert all(0 <= at - start < size and thread in client.device.threads for at, thread in fills)
    assert not client.device.pinned


def test_a_value_that_is_listed_and_lost_is_a_miss_and_is_stored_afresh(node, store):
    with Direct(node) as client:
        keys = stored(client, chain("a", 8))
        (store / shard_format.name(keys[5], 0, LAYOUT)).write_bytes(b"")
        assert client.load(keys) is Reason.EVICTED
        assert client.load(stored(client, keys)) is None
    assert node.count("outages.direct") == 0


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("FAILED", Reason.BACKEND_DOWN),
        ("OK", Reason.CORRUPT),
        ("hangs", Reason.BACKEND_LATE),
        ("raises", Reason.BACKEND_DOWN),
    ],
)
def test_a_get_that_writes_late_harms_no_other_page(node, store, how, reason):
    with Direct(node, staging_memory="1MiB", transfer_timeout=2) as client:
        keys = stored(client, chain("a", 3))
        (store / "fault").write_text(how)
        assert client.load(keys) is reason
        (store / "fault").unlink()
        # Every free byte of the staging is reused, and read back.
        for i in range(5):
            pages = stored(client, chain(i, 40))
            assert client.load(pages) is None
        assert client.load(keys) is None
        Unruly.is_over.set()
        eventually(lambda: rank(node)["retired_bytes"] and not rank(node)["leased_bytes"])
    assert node.count("outages.direct") == (how != "OK")


def test_a_library_that_never_writes_late_retires_nothing(node, store, monkeypatch):
    monkeypatch.setattr(Unruly, "writes_late", False)
    monkeypatch.setattr(Unruly, "_scribble", lambda *_: None)
    with Direct(node) as client:
        keys = stored(client, chain("a", 3))
        (store / "fault").write_text("FAILED")
        assert client.load(keys) is Reason.BACKEND_DOWN
        eventually(lambda: node.count("outages.direct") and not rank(node)["leased_bytes"])
        assert rank(node)["retired_bytes"] == 0


def test_any_number_of_failed_gets_leaves_enough_staging_memory_for_hits(node, store, monkeypatch):
    """Each failure retires over a tenth of the staging buffer, and is followed by a late write."""
    late_writes = []
    monkeypatch.setattr(Unruly, "_scribble", lambda _, items: late_writes.extend(items))
    with Direct(node, size_bytes=120 << 10, staging_memory="1MiB") as client:
        keys = stored(client, chain("a", 1))
        (store / "fault").write_text("OK")
        for _ in range(20):
            assert client.load(keys) is Reason.CORRUPT
        (store / "fault").unlink()
        assert client.memory._staging.retired_bytes == 3 * (124 << 10)

        with client.memory.read(PageRun(keys[0], b"", client.shape), [0]) as lease:
            eventually(lambda: len(late_writes) == 20)
            for item in late_writes:  # after the checksum, and before the copy to the device
                item.view()[:] = b"!" * item.size_bytes
            loaded = ctypes.string_at(int(lease.addresses[0, 0]), client.size_bytes)
        assert loaded == payload(keys[0], 0, client.size_bytes)
        assert client.load(stored(client, chain("b", 20))) is None


def test_a_call_that_sets_up_a_link_gets_the_librarys_link_setup_timeout(nodes, store, monkeypatch):
    def fill_after_linking(self, item, fill=Unruly._fill):
        time.sleep(0.1)
        return fill(self, item)

    monkeypatch.setattr(Unruly, "_fill", fill_after_linking)
    monkeypatch.setattr(UnrulyDriver, "link_setup_s", 20.0)
    with Direct(nodes, backend=f"unruly://{store}", transfer_timeout="20ms") as client:
        keys = chain("a", 1)
        assert client.save(keys) is None
        eventually((store / shard_format.name(keys[0], 0, LAYOUT)).exists)
        assert client.load(keys) is None


@pytest.mark.parametrize("uses_host_nic", [False, True])
def test_on_an_npu_staging_comes_from_cann_unless_a_card_of_the_host_registers_it(
    nodes, store, monkeypatch, uses_host_nic
):
    npu = FakeNpu()
    device = npu.open()
    npu.aclrtMallocHost = allocate = Mock(wraps=npu.aclrtMallocHost)
    npu.aclrtHostRegisterV2 = register = Mock(wraps=npu.aclrtHostRegisterV2)
    monkeypatch.setattr(UnrulyDriver, "uses_host_nic", uses_host_nic)
    with Direct(nodes, backend=f"unruly://{store}", staging_memory="1MiB", device=device) as client:
        client.memory.register_for(device)
        eventually(lambda: client.memory._staging._registration.is_complete)
        assert client.save(chain("a", 1)) is None
    assert (allocate.called, register.called) == (not uses_host_nic, uses_host_nic)


def test_with_no_room_left_for_a_page_an_engine_gets_no_hits_and_logs_why(node, store, caplog):
    with Direct(node, size_bytes=600 << 10, staging_memory="1MiB") as client:
        keys = stored(client, chain("a", 2))
        (store / "fault").write_text("FAILED")
        eventually(lambda: client.load(keys) and "restart the engine" in rank(node)["error"])
        (store / "fault").unlink()
        assert rank(node)["retired_bytes"] == 604 << 10
        assert client.load(keys) is client.find(keys).error is Reason.BACKEND_DOWN
    assert "no longer fits" in caplog.text


def test_a_page_larger_than_the_staging_buffer_is_shed_with_a_remedy(node, caplog):
    with Direct(node, size_bytes=2 << 20, staging_memory="1MiB") as client:
        assert client.save(chain("a", 1)) is Reason.POOL_FULL
    assert "raise the setting staging_memory" in caplog.text


@pytest.mark.parametrize("how", ["FULL", "FAILED", "hangs"])
def test_puts_that_fail_are_counted_and_are_an_outage_unless_the_store_is_full(node, store, how):
    with Direct(node, transfer_timeout=2) as client:
        (store / "fault-put").write_text(how)
        keys = chain("a", 4)
        assert client.save(keys) is None
        if how != "FULL":
            eventually(lambda: client.find(keys).error is Reason.BACKEND_DOWN)
            assert client.save(keys) is Reason.BACKEND_DOWN
        Unruly.is_over.set()
        eventually(
            lambda: node.count(f"pages_{'refused' if how == 'FULL' else 'shed'}.direct") == 4
        )
        if how == "FULL":
            eventually(lambda: "no room for a page" in rank(node)["put_error"])
        (store / "fault-put").unlink()
        assert client.load(stored(client, keys)) is None
        eventually(lambda: not rank(node)["put_error"])
    assert node.count("outages.direct") == (how != "FULL")


def test_a_rank_starts_before_its_store_and_its_node_and_outlives_the_node(nodes, store):
    (store / "absent").touch()
    with Direct(nodes, backend=f"unruly://{store}") as client:
        keys = chain("a", 4)
        assert client.save(keys) is Reason.BACKEND_DOWN
        nodes.serve(backend=f"unruly://{store}")
        assert eventually(lambda: rank(nodes))["error"] == "nobody is there"
        assert client.find(keys).error is Reason.BACKEND_DOWN
        (store / "absent").unlink()
        stored(client, keys)
        nodes.kill()
        assert client.load(keys) is None
        nodes.serve()
        eventually(lambda: nodes.count("pages_fetched.direct") == 4)


def test_a_rank_starts_the_node_that_serves_its_lookups(nodes, store):
    with Direct(nodes, autostart=True, memory="8MiB", backend=f"unruly+device://{store}") as client:
        assert client.load(stored(client, chain("a", 4))) is None
        node_control.stop(nodes.dir)
        keys = chain("b", 4)
        assert client.save(keys) is None
        eventually(lambda: rank(nodes))
        assert (nodes.status()["embedded"], nodes.status()["resident_bytes"]) == (True, 0)
        stored(client, keys)


def test_the_python_api_transfers_directly_and_its_close_ends_the_puts(node, store):
    given = PATIENT | {"dir": node.dir, "backend": f"unruly+device://{store}"}
    tokens, saved, loaded = range(257), torch.rand(17, 16, 64), torch.zeros(17, 16, 64)
    with Store({"name": "m"}, [Group(Kind.FULL, 16)], **given) as pool:
        assert pool.save(tokens, [[saved]])
    with Store({"name": "m"}, [Group(Kind.FULL, 16)], **given) as pool:
        assert pool.load(tokens, [[loaded]]) == 256
    assert torch.equal(saved[:16], loaded[:16])
    assert node.status()["used_bytes"] == 0


def test_a_process_exits_while_its_library_hangs(node, store):
    with Apart(node, transfer_timeout=2) as client:
        keys = stored(client, chain("a", 4))
        (store / "fault").write_text("hangs")
        assert client.load(keys) is Reason.BACKEND_LATE


def test_a_rank_probes_the_store_and_keeps_the_record_of_an_invalidation(node, store, tmp_path):
    model = [ModelLayer()]
    with admin.client(node) as api:
        assert "no engine's rank" in api.probe_tiers().probes[0].error
        with DirectEngine(model, [node], store) as engine:
            eventually(lambda: engine.ask(257) == 256)
            assert api.probe_tiers().probes[0].error == ""
            assert not api.invalidate(model="m").unreached
        eventually(lambda: not node.status()["direct"])
        assert "no rank" in admin.refused("UNAVAILABLE", api.invalidate, model="m")
    node.kill()
    with Nodes(tmp_path / "new") as new:
        new.serve(backend=f"unruly+device://{store}")
        new.settled()
        with DirectEngine(model, [new], store) as engine:
            eventually(lambda: rank(new).get("state") == "up")
            assert engine.ask(257) == 0 and "backend_down" not in engine.misses()
            eventually(lambda: engine.ask(257) == 256)
