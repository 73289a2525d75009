"""The NPU's copies, on a fake whose streams run late. None of this shows what an NPU does."""

import dataclasses
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ascend_store import Kind, UnsupportedError
from ascend_store.core.pinning import PIN_BYTES
from ascend_store.worker.cache import Cache
from ascend_store.worker.devices import npu
from ascend_store.worker.devices.streamed import DriverError
from ascend_store.worker.weights import sample_weights
from tests.fake_npu import FakeNpu
from tests.ranks import Engine, ModelLayer
from tests.routes import named, own_route

BATCH, SINGLE = "aclrtMemcpyBatchAsync", "aclrtMemcpyAsync"
BLOCKS = 800
IDS = np.random.default_rng(0).permutation(BLOCKS)[:750]


class Bench:
    """Six pieces to a block, so more than one batch. The host's side spans two pinned pieces."""

    def __init__(self, monkeypatch, num_pins=2, **options):
        monkeypatch.setattr(npu, "_STAGING_BYTES", 40_000)  # six turns, the last one short
        self.memory = torch.randint(1, 256, (6, BLOCKS, 50), dtype=torch.uint8)
        self.route = own_route(Cache([named(self.memory)], [BLOCKS], 1))
        self.fake = FakeNpu(self.memory, **options)
        self.device = self.fake.open(monkeypatch)
        host = np.frombuffer(mmap.mmap(-1, 3 * PIN_BYTES), np.uint8)
        start = -host.ctypes.data % PIN_BYTES + PIN_BYTES - 1234
        self.host = host[start : start + len(IDS) * 300].reshape(len(IDS), 6, 50)
        self.stored = self.host.ctypes.data + np.arange(len(IDS))[:, None] * 300
        edge = self.host.ctypes.data + 1234
        self.pins = [self.device.pin(at, PIN_BYTES) for at in (edge - PIN_BYTES, edge)[:num_pins]]

    def copy(self, direction):
        """As the worker does: marked on this thread, and run on another."""
        after = self.device.mark()

        def job():
            after()
            getattr(self.device, direction)(self.route, IDS, self.stored)

        with ThreadPoolExecutor(1) as thread:
            thread.submit(job).result()
        assert self.fake.is_idle and not self.fake.errors and not self.fake.num_unpinned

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


@pytest.mark.parametrize("lacks", [(), (BATCH,)], ids=["batched", "an older CANN"])
def test_w7_copies_follow_the_forward_pass_and_the_zeroing(monkeypatch, lacks):
    bench = Bench(monkeypatch, lacks=lacks)
    bench.round_trip()
    assert ("batched" in bench.device.method) == (not lacks) and not bench.fake.buffers


@pytest.mark.parametrize("num_pins", [0, 1])
def test_w7_memory_that_is_not_all_pinned_is_copied_through_pinned_buffers(monkeypatch, num_pins):
    bench = Bench(monkeypatch, num_pins)
    bench.round_trip()
    assert len(bench.fake.buffers) == 2  # a load and a save may run at once


@pytest.mark.parametrize(
    ("linux", "can_pin"),
    [("4.19.90-24.4.v2101.ky10.aarch64", False), ("5.10.0-60.oe2203", False), ("6.6.0", True)],
)
def test_nothing_is_registered_on_an_old_linux(monkeypatch, caplog, linux, can_pin):
    bench = Bench(monkeypatch, linux=linux)
    assert bench.pins == [can_pin] * 2 and bool(bench.fake.pinned) == can_pin
    assert caplog.text.count(f"newer than 5.10 for that, not {linux}") == (not can_pin)
    bench.round_trip()


def test_memory_from_allocate_host_is_neither_registered_nor_bounced(monkeypatch):
    bench = Bench(monkeypatch, num_pins=0, linux="5.10.0-60.oe2203")
    memory = np.frombuffer(bench.device.allocate_host(bench.host.nbytes), np.uint8)
    address = memory.ctypes.data
    bench.host = memory.reshape(bench.host.shape)
    bench.stored += address - bench.stored[0]
    assert address % mmap.PAGESIZE == 0 and bench.device.pin(address, memory.nbytes)
    bench.device.unpin(address)
    bench.round_trip()
    assert len(bench.fake.buffers) == 1 and not bench.fake.pinned


def test_a_save_of_some_layers_leaves_the_others_alone(monkeypatch):
    bench, own = Bench(monkeypatch, num_pins=0), [0, 2, 5]
    names = ("starts", "addresses", "block_strides", "source_ids", "offsets", "sizes")
    bench.route = dataclasses.replace(
        bench.route, **{name: getattr(bench.route, name)[own] for name in names}
    )
    bench.copy("save")
    assert np.array_equal(bench.host[:, own], bench.memory[own][:, IDS].transpose(0, 1))
    assert not bench.host[:, [1, 3, 4]].any()


def test_a_chip_without_batches_is_found_out_once(monkeypatch, caplog):
    bench = Bench(monkeypatch)
    bench.fake.refuses = {BATCH}
    bench.round_trip()
    assert caplog.text.count("piece by piece") == 1 and "207000" in caplog.text


def test_a_copy_that_fails_raises_and_changes_no_method(monkeypatch):
    bench = Bench(monkeypatch)
    bench.fake.refuses = {BATCH, SINGLE}
    with pytest.raises(DriverError, match="aclrtMemcpyAsync gave error 207000"):
        bench.copy("load")
    bench.fake.refuses = {SINGLE}
    bench.round_trip()


@pytest.mark.parametrize("lacks", [(), ("aclrtHostRegisterV2",)], ids=["refused", "absent"])
def test_h13_memory_that_cannot_be_pinned_is_still_copied(monkeypatch, caplog, lacks):
    bench = Bench(monkeypatch, num_pins=0, lacks=lacks)
    bench.fake.pin_limit_bytes = 4096
    assert [bench.device.pin(at, 4096) for at in (4096, 8192, 12288)] == [not lacks, False, False]
    assert caplog.text.count("aclrtHostRegisterV2") == 1
    bench.round_trip()
    bench.device.unpin(4096)
    assert not bench.fake.pinned


def test_another_layouts_small_pieces_cross_the_bus_as_whole_blocks(node, monkeypatch):
    monkeypatch.setattr(npu, "_STAGING_BYTES", 8192)  # two blocks of the first group, then more
    model = [ModelLayer(head_major=False)] * 2 + [ModelLayer(Kind.STATE, head_major=False)] * 5
    with Engine(model, [node], tp=4) as writer, Engine(model, [node]) as reader:
        (rank,) = reader.ranks
        fake = FakeNpu(*rank.tensors.values())
        rank.cache.device = fake.open(monkeypatch)
        rank.cache.device._is_pinned = lambda *_: True  # so that only the pieces' size decides
        writer.ask(300)
        assert reader.ask(300, saves=False) == 288
    assert np.median(fake.sizes) == 2048  # the page has pieces of 32 bytes
    assert len(fake.buffers[-1]) == 2 * 16384 and not fake.errors


class OnNpu(torch.Tensor):
    device = SimpleNamespace(type="npu")


@pytest.fixture
def torch_npu(monkeypatch):
    """Every tensor is in the NZ format, and its plain copy is all ones."""
    module = SimpleNamespace(
        get_npu_format=lambda tensor: 29,
        npu_format_cast=lambda tensor, format: torch.full(tensor.shape, format - 1.0),
    )
    monkeypatch.setitem(sys.modules, "torch_npu", module)


def test_a_cache_in_a_private_format_is_refused(torch_npu):
    with pytest.raises(UnsupportedError, match=r"layers\.0.*FRACTAL_NZ"):
        Cache([named([torch.zeros(4, 8, 16, 16).as_subclass(OnNpu)])], [4], 1)


def test_weights_in_a_private_format_are_sampled_from_a_plain_copy(torch_npu):
    tiled = torch.zeros(32, 32).as_subclass(OnNpu)
    models = [
        SimpleNamespace(named_parameters=lambda weight=weight: [("w", weight)])
        for weight in (tiled, torch.ones(32, 32))
    ]
    assert sample_weights(models[0]) == sample_weights(models[1])
