"""Test NPU copies on a fake whose streams run late. This proves nothing about a real NPU."""

import dataclasses
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from ascend_store import Kind, UnsupportedError
from ascend_store.protocol.host_memory import REGISTER_BYTES
from ascend_store.worker import devices
from ascend_store.worker.devices import npu, npu_kernel, staged
from ascend_store.worker.devices.cpu import CpuDevice
from ascend_store.worker.devices.streamed import DriverError
from ascend_store.worker.kv_cache import KVCache
from tests.support.devices.copy_plans import named, own_route
from tests.support.devices.fake_npu import FakeNpu
from tests.support.devices.tensor_layouts import LAYOUTS, open_cache
from tests.support.ranks import Engine, ModelLayer

BLOCKS = 800
IDS = np.random.default_rng(0).permutation(BLOCKS)[:750]
KERNEL, SLOW_PATH = "a Triton kernel", "a call to CANN for each piece"


class Bench:
    """A fake NPU with 750 blocks of six pieces each, which span two registered host ranges."""

    def __init__(self, monkeypatch, num_pins=2, **options):
        monkeypatch.setattr(staged, "BUFFER_BYTES", 40_000)  # six batches, the last one short
        self.memory = torch.randint(1, 256, (6, BLOCKS, 50), dtype=torch.uint8)
        self.route = own_route(KVCache([named(self.memory)], [BLOCKS], 1))
        self.fake = FakeNpu(self.memory, **options)
        self.device = self.fake.open()
        host = np.frombuffer(mmap.mmap(-1, 3 * REGISTER_BYTES), np.uint8)
        start = -host.ctypes.data % REGISTER_BYTES + REGISTER_BYTES - 1234
        self.host = host[start : start + len(IDS) * 300].reshape(len(IDS), 6, 50)
        self.stored = self.host.ctypes.data + np.arange(len(IDS))[:, None] * 300
        edge = self.host.ctypes.data + 1234
        self.pins = [
            self.device.register_host(at, REGISTER_BYTES)
            for at in (edge - REGISTER_BYTES, edge)[:num_pins]
        ]
        self.num_bounced = 0
        """The blocks that the CPU has copied."""
        real_copy = npu.hostcopy.copy

        def counted_copy(targets, *rest):
            self.num_bounced += len(targets.bases)
            real_copy(targets, *rest)

        monkeypatch.setattr(npu, "hostcopy", SimpleNamespace(copy=counted_copy))

    def copy(self, direction):
        """Copy as the worker does: record the event on this thread, and run the copy on another."""
        after = self.device.mark()

        def job():
            after()
            getattr(self.device, direction)(self.route, IDS, self.stored)

        with ThreadPoolExecutor(1) as thread:
            thread.submit(job).result()
        assert self.fake.is_idle and not self.fake.errors

    def round_trip(self):
        computed, expected = self.memory.flip(1), torch.zeros_like(self.memory)
        expected[:, IDS] = computed[:, IDS]
        self.fake.compute(lambda: self.memory.copy_(computed))
        self.copy("save")
        assert np.array_equal(self.host, computed[:, IDS].transpose(0, 1))
        self.fake.compute(self.memory.zero_)
        self.copy("load")
        self.fake.finish()
        assert torch.equal(self.memory, expected)


@pytest.mark.parametrize(("num_pins", "num_bounced"), [(2, 1), (1, 746), (0, 750)])
def test_copies_wait_for_the_engines_work_and_bounce_data_that_spans_registered_pieces(
    monkeypatch, num_pins, num_bounced
):
    bench = Bench(monkeypatch, num_pins)
    bench.round_trip()
    assert bench.num_bounced == 2 * num_bounced and KERNEL in bench.device.method


def test_a_large_block_is_split_at_registration_boundaries_and_not_bounced(monkeypatch):
    monkeypatch.setattr(npu, "_MIN_TRANSFER_BYTES", 299)
    bench = Bench(monkeypatch)
    bench.round_trip()
    assert not bench.num_bounced and 1234 in bench.fake.transfers


@pytest.mark.parametrize("is_load", [True, False], ids=["load", "save"])
def test_32k_tokens_of_qwen3_32b_at_tp_8_take_at_most_one_transfer_for_each_4_mib(is_load):
    """The fake only queues the copies. The pages are laid out as in the node's memory."""
    piece_bytes, num_pages = 128 * 128 * 2, 32768 // 128
    layers = [torch.empty(1, piece_bytes, dtype=torch.uint8) for _ in range(2 * 64)]
    route = own_route(KVCache([named(layers)], [1], 1))
    fake = FakeNpu()
    device = fake.open()
    fake.queue = lambda work, stream=None: None
    pool = np.frombuffer(mmap.mmap(-1, 66 * REGISTER_BYTES), np.uint8)
    first = pool.ctypes.data + -pool.ctypes.data % REGISTER_BYTES
    assert all(device.register_host(first + i * REGISTER_BYTES, REGISTER_BYTES) for i in range(65))
    stored = first + 64 + np.arange(num_pages)[:, None] * ((4 << 20) + 4096)
    (device.load if is_load else device.save)(route, np.zeros(num_pages, np.int64), stored)
    assert sum(fake.transfers) == 1 << 30 and not fake.errors
    assert min(fake.transfers) == 4 << 20 and len(fake.transfers) == 208
    assert sum(fake.launches) == 32768 and len(fake.launches) == 64


@pytest.mark.parametrize(
    ("name", "interprets"),
    [(name, False) for name in LAYOUTS]
    + [(name, True) for name in ("LBHNC", "LHBNC", "kernel blocks", "an indexer beside the cache")],
)
def test_every_layout_moves_the_same_bytes_as_on_the_cpu(name, interprets, monkeypatch):
    monkeypatch.setattr(staged, "BUFFER_BYTES", 500)  # most blocks take two batches
    monkeypatch.setattr(npu, "_ROW_BYTES", 300)
    monkeypatch.setattr(npu_kernel, "_TILE_BYTES", 128)
    monkeypatch.setattr(npu_kernel, "_MAX_PROGRAMS", 5)
    fake = FakeNpu()
    on_npu = fake.open()
    fake.interprets = interprets
    raw, results = torch.randint(1, 256, (4096,), dtype=torch.uint8), []
    for device in (CpuDevice(1), on_npu):
        memory, host = raw.clone(), np.zeros(4096, np.uint8)
        fake.memory = [memory]
        route = own_route(open_cache(LAYOUTS[name](memory), "cpu"))
        stored = host.ctypes.data + np.array([[int(route.sizes.sum()) + 1], [0]])
        device.save(route, np.array([4, 1]), stored)
        device.load(route, np.array([0, 5]), stored)
        results.append((memory, host))
    assert torch.equal(results[0][0], results[1][0]) and not torch.equal(results[0][0], raw)
    assert np.array_equal(results[0][1], results[1][1]) and not fake.errors


@pytest.mark.parametrize("is_load", [True, False], ids=["load", "save"])
def test_the_kernel_is_valid_triton_and_has_one_variant_for_each_direction(
    is_load, tmp_path, monkeypatch
):
    """triton-ascend needs CANN, so NVIDIA's back end compiles it here."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(npu_kernel, "_TILE_BYTES", 128)  # it compiles faster
    kernel, target = npu_kernel.move_npu_rows, GPUTarget("cuda", 90, 32)
    bind = create_function_from_signature(kernel.signature, kernel.params, make_backend(target))
    bound = []

    class Binder:
        def __getitem__(self, grid):
            return lambda *args, **kwargs: bound.append(bind(*args, **kwargs))

    table = torch.zeros(64, dtype=torch.int64)
    npu_kernel.launch(table[:1], table, range(1), 0, is_load, Binder())
    npu_kernel.launch(table[1:17], table[3:], range(5, 99), 7 << 44, is_load, Binder())
    (values, types, options), (_, other_types, _) = bound
    assert types == other_types
    signature = {name: kind for name, (kind, _) in zip(values, types, strict=True)}
    constants = {name: values[name] for name, kind in signature.items() if kind == "constexpr"}
    assert triton.compile(ASTSource(kernel, signature, constants), target, options).asm["cubin"]


def _does_not_compile(*_):
    raise RuntimeError("the compiler gave up")


@pytest.mark.parametrize(
    ("launch", "cause"),
    [(_does_not_compile, "the compiler gave up"), (lambda *_: None, "wrong bytes")],
)
def test_a_kernel_that_fails_its_self_test_is_replaced_by_canns_copies(
    monkeypatch, caplog, launch, cause
):
    monkeypatch.setattr(FakeNpu, "_launch", launch)
    bench = Bench(monkeypatch)
    bench.round_trip()
    assert SLOW_PATH in bench.device.method and len(bench.fake.transfers) < 20
    assert caplog.text.count(SLOW_PATH) == 1 and cause in caplog.text


def test_without_triton_ascend_copies_take_the_slow_path(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, npu_kernel.__name__)
    monkeypatch.delattr(devices, "npu_kernel")
    monkeypatch.setattr(FakeNpu, "_launch", staticmethod(npu._launch_kernel))
    assert SLOW_PATH in FakeNpu().open().method and "triton" in caplog.text


def test_the_operator_can_keep_the_kernel_from_ever_running(monkeypatch):
    launches = []
    monkeypatch.setattr(FakeNpu, "_launch", lambda *args: launches.append(args))
    monkeypatch.setenv("ASCEND_STORE_NPU_KERNEL", "0")
    bench = Bench(monkeypatch)
    bench.round_trip()
    assert SLOW_PATH in bench.device.method and not launches


def test_an_npu_whose_every_copy_is_wrong_is_refused(monkeypatch):
    monkeypatch.setattr(FakeNpu, "aclrtMemcpyAsync", lambda *_: 0)
    broken = SimpleNamespace(NpuDevice=lambda device: FakeNpu().open())
    monkeypatch.setattr(devices, "import_module", lambda name: broken)
    view = SimpleNamespace(bytes=SimpleNamespace(device=OnNpu.device))
    with pytest.raises(UnsupportedError, match=r"cannot copy .* a trial copy gave wrong bytes"):
        devices.open_device([[view]], copy_threads=1)


@pytest.mark.parametrize(
    ("linux", "can_pin"),
    [("4.19.90-24.4.v2101.ky10.aarch64", False), ("5.10.0-60.oe2203", False), ("6.6.0", True)],
)
def test_nothing_is_registered_on_an_old_linux(monkeypatch, caplog, linux, can_pin):
    bench = Bench(monkeypatch, linux=linux)
    assert bench.pins == [can_pin] * 2 and bool(bench.fake.pinned) == can_pin
    assert caplog.text.count(f"newer than 5.10, not {linux}") == (not can_pin)
    bench.round_trip()


def test_memory_from_allocate_host_is_neither_registered_nor_bounced(monkeypatch):
    bench = Bench(monkeypatch, num_pins=0, linux="5.10.0-60.oe2203")
    memory = np.frombuffer(bench.device.allocate_host(2 * REGISTER_BYTES), np.uint8)
    address = memory.ctypes.data
    start = -(address + 1234) % REGISTER_BYTES  # where two registered pieces would meet
    bench.host = memory[start:][: bench.host.size].reshape(bench.host.shape)
    bench.stored += address + start - bench.stored[0]
    assert address % mmap.PAGESIZE == 0 and bench.device.register_host(address, memory.nbytes)
    bench.device.unregister_host(address)
    bench.round_trip()
    assert not bench.num_bounced and not bench.fake.pinned and len(bench.fake.transfers) == 12


def test_a_failed_host_allocation_raises_memory_error():
    fake = FakeNpu()
    device = fake.open()
    fake.refuses = {"aclrtMallocHost"}
    for each in (device, CpuDevice(1)):
        with pytest.raises(MemoryError):
            each.allocate_host(1 << 60)


@pytest.mark.parametrize("num_pins", [0, 2])
def test_a_save_of_some_layers_leaves_the_others_alone(monkeypatch, num_pins):
    bench, own = Bench(monkeypatch, num_pins), [0, 2, 5]
    names = ("starts", "addresses", "block_strides", "source_ids", "offsets", "sizes")
    bench.route = dataclasses.replace(
        bench.route, **{name: getattr(bench.route, name)[own] for name in names}
    )
    bench.copy("save")
    assert np.array_equal(bench.host[:, own], bench.memory[own][:, IDS].transpose(0, 1))
    assert not bench.host[:, [1, 3, 4]].any()


def test_a_copy_that_fails_raises_once_nothing_of_it_runs(monkeypatch):
    bench = Bench(monkeypatch)
    bench.fake.refuses = {"aclrtMemcpyAsync"}
    with pytest.raises(DriverError, match="aclrtMemcpyAsync returned error 207000"):
        bench.copy("save")
    assert bench.fake.launches and bench.fake.is_idle
    bench.fake.refuses = set()
    bench.round_trip()


@pytest.mark.parametrize("lacks", [(), ("aclrtHostRegisterV2",)], ids=["refused", "absent"])
def test_memory_that_cannot_be_registered_is_still_copied(monkeypatch, caplog, lacks):
    bench = Bench(monkeypatch, num_pins=0, lacks=lacks)
    bench.fake.pin_limit_bytes = 4096
    assert [bench.device.register_host(at, 4096) for at in (4096, 8192, 12288)] == [
        not lacks,
        False,
        False,
    ]
    assert caplog.text.count("aclrtHostRegisterV2") == 1
    bench.round_trip()
    bench.device.unregister_host(4096)
    assert not bench.fake.pinned


def _open_as_if_pinned(rank):
    """Give the rank an NPU on which only the page's layout decides whether a block is bounced."""
    fake = FakeNpu(*rank.tensors.values())
    rank.cache.device = fake.open()
    rank.cache.device._are_registered = lambda hosts, _: np.ones(len(hosts), bool)
    return fake


def test_another_layouts_small_pieces_reach_the_kernel_as_whole_blocks(node, monkeypatch):
    monkeypatch.setattr(staged, "BUFFER_BYTES", 8192)  # two blocks of the first group, then less
    monkeypatch.setattr(npu, "_ROW_BYTES", 2048)
    model = [ModelLayer(head_major=False)] * 2 + [ModelLayer(Kind.STATE, head_major=False)] * 5
    with Engine(model, [node], tp=4) as writer, Engine(model, [node]) as reader:
        fake = _open_as_if_pinned(*reader.ranks)
        writer.ask(300)
        assert reader.ask(300, saves=False) == 288
    assert sum(fake.transfers) == 2048 * sum(fake.launches)  # the page has pieces of 32 bytes
    assert not fake.errors


def test_other_ranks_heads_do_not_cross_the_bus(node):
    model = [ModelLayer()] * 4
    with Engine(model, [node]) as writer, Engine(model, [node], tp=2) as reader:
        fakes = [_open_as_if_pinned(rank) for rank in reader.ranks]
        writer.ask(300)
        assert reader.ask(300, saves=False) == 288
    own_bytes = 288 * len(model) * 4 * 16  # four heads of 16 bytes
    assert [sum(fake.transfers) for fake in fakes] == [own_bytes] * 2


class NpuName:
    type = "npu"


class OnNpu(torch.Tensor):
    device = NpuName()


def test_a_cache_in_a_private_format_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(get_npu_format=lambda _: 29))
    with pytest.raises(UnsupportedError, match=r"layers\.0.*FRACTAL_NZ"):
        KVCache([named([torch.zeros(4, 8, 16, 16).as_subclass(OnNpu)])], [4], 1)
