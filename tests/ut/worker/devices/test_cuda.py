"""Test the CUDA copy path without a GPU."""

import ctypes
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from ascend_store.core.reasons import Reason
from ascend_store.protocol.host_memory import REGISTER_BYTES
from ascend_store.worker import devices
from ascend_store.worker.copy_plan import CopyPlan
from ascend_store.worker.devices import cuda_driver, cuda_kernel, streamed
from ascend_store.worker.devices.coalescing import coalesce, find_batches
from ascend_store.worker.devices.streamed import DriverError
from benchmarks import gpu as benchmark
from tests.support.devices import gpu_copy_suite
from tests.support.devices.copy_plans import own_route
from tests.support.devices.gpu_copy_suite import NEXT_PAGE, PAGE
from tests.support.devices.gpu_rig import pin_all
from tests.support.devices.late_cuda import LateCuda
from tests.support.nodes import eventually


@pytest.fixture
def gpu():
    return LateCuda()


class TestCopies(gpu_copy_suite.Copies):
    @pytest.mark.parametrize(
        "is_right", [gpu_copy_suite.saves_what_is_computed, gpu_copy_suite.loads_after_zeroing]
    )
    def test_without_the_event_the_bytes_are_wrong(self, gpu, model, is_right):
        gpu.device.mark = lambda: lambda: None
        assert not is_right(gpu, model())

    def test_with_one_buffer_for_both_streams_the_bytes_are_wrong(self, gpu, model):
        gpu.device._staging = gpu.device._staging[:, :1].expand(-1, 2, -1)
        assert not gpu_copy_suite.loads_after_zeroing(gpu, model())

    def test_a_failed_copy_is_reported_once_nothing_of_it_runs(self, gpu, model):
        engine = model()
        engine.run(engine.save_job(PAGE))
        gpu.num_transfers_left = len(gpu.transfers) + 2
        engine.start(job := engine.load_job(NEXT_PAGE))
        engine.workers[0].wait_for_all()
        assert engine.workers[0].take_ended() == [(job, Reason.COPY_FAILED)]
        assert gpu.is_idle

    def test_a_kernel_reads_only_registered_host_memory(self, gpu, pool, model):
        one, two = model(), model(tp=2)
        one.run(one.save_job(PAGE))
        for is_pinned in (False, True):
            gpu.transfers.clear()
            two.run(two.load_job(PAGE, one))
            assert bool(gpu.transfers) != is_pinned
            pin_all(pool, gpu.device)

    def test_at_the_hosts_limit_registration_stops_and_copies_continue(
        self, gpu, pool, model, caplog
    ):
        gpu.pin_limit_bytes = REGISTER_BYTES
        pool.register_for(gpu.device)
        eventually(lambda: "CUDA_ERROR_OUT_OF_MEMORY" in caplog.text)
        assert gpu_copy_suite.loads_after_zeroing(gpu, model())
        assert caplog.text.count("ulimit -l") == 1 and not pool._attachment.is_registered

    def test_a_dead_nodes_memory_is_unregistered_after_the_last_copy(self, gpu, pool, model, node):
        engine = model()
        pin_all(pool, gpu.device)
        (run,) = engine.save_job(PAGE).runs
        with pool.write(run.pages(0), [0]):
            node.restart()
            eventually(lambda: pool._attachment.ended)
            assert sum(gpu.pinned.values()) == 64 << 20
        eventually(lambda: not gpu.pinned)
        engine.run(engine.save_job(PAGE))
        eventually(lambda: sum(gpu.pinned.values()) == 64 << 20)

    def test_the_benchmark_runs(self, gpu, tmp_path):
        small = {"num_pages": 1, "matrix": 64, "rounds": 1, "layers": 1, "head_size": 4}
        rows = list(benchmark.run(tmp_path / "bench", gpu.torch_device, memory="64MiB", **small))
        assert sum(bool(row.at_most or row.at_least) for row in rows) == 6
        assert sum("beside products" in row.name for row in rows) == 2
        assert all(np.isfinite(row.value) for row in rows)


def test_a_short_load_gets_a_turn_during_a_long_one(gpu, monkeypatch):
    monkeypatch.setattr(streamed, "TURN_BYTES", 64)
    tensor, host = torch.zeros(6, 32, dtype=torch.uint8), np.arange(192, dtype=np.uint8)
    plan = own_route(gpu_copy_suite.open_cache([tensor], "cpu"))
    addresses, turns = host.ctypes.data + 32 * np.arange(6)[:, None], []
    short = threading.Thread(target=gpu.device.load, args=(plan, np.array([5]), addresses[5:]))

    def queue(plan, block_ids, *args, queue=gpu.device._queue):
        if not turns:
            short.start()
            eventually(gpu.device._next_in_line[True].locked)
        turns.append(block_ids.tolist())
        queue(plan, block_ids, *args)

    gpu.device._queue = queue
    gpu.device.load(plan, np.arange(5), addresses[:5])
    short.join()
    assert turns == [[0, 1], [5], [2, 3], [4]]
    assert np.array_equal(tensor.flatten(), host)


def test_a_device_whose_self_test_copy_is_wrong_is_not_used(monkeypatch):
    monkeypatch.setattr(LateCuda, "_launch", lambda *_: None)
    with pytest.raises(DriverError, match="wrong bytes"):
        LateCuda()


def test_without_triton_there_is_one_warning_and_the_portable_path(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    for name in ("cuda", "cuda_kernel"):
        monkeypatch.delitem(sys.modules, f"{devices.__name__}.{name}")
        monkeypatch.delattr(devices, name)
    assert [devices._streamed(torch.device("cuda", 99)) for _ in range(2)] == [None, None]
    assert caplog.text.count("portable") == 1 and "triton" in caplog.text


@pytest.mark.parametrize("is_load", [True, False])
def test_batches_stage_each_row_once_whatever_the_gaps_and_sizes(is_load):
    random = np.random.default_rng(0)
    for _ in range(100):
        sizes, sources = random.integers(1, 1500, 5), random.integers(0, 2, 5)
        offsets = (sizes + random.choice([0, 0, 9, 5000], 5)).cumsum() - sizes
        plan = CopyPlan(0, (), offsets, offsets, sizes, sources, offsets, sizes)
        found, buffer_bytes = coalesce(plan, is_load, 512), int(random.integers(600, 9000))
        assert sum(region.rows[:, 3].sum() for region in found) == sizes.sum()
        for region in found:
            size, rows = region.size_bytes, []
            hosts = REGISTER_BYTES - 999 + random.permutation(4) * size
            for batch in find_batches(region, hosts, buffer_bytes):
                staged = np.zeros(buffer_bytes, np.int64)  # each staged byte's address on the host
                for host, at, count in batch.transfers:
                    assert host % REGISTER_BYTES + count <= REGISTER_BYTES
                    staged[at : at + count] = np.arange(host, host + count)
                for block, row in (divmod(each, len(region.rows)) for each in batch.rows):
                    own = region.rows[row, 2] + np.arange(region.rows[row, 3])
                    assert (staged[block * size + own - batch.start] == hosts[block] + own).all()
                    staged[block * size + own - batch.start] = 0
                assert is_load or not staged.any()
                rows += batch.rows
            assert rows == list(range(4 * len(region.rows)))


def test_llamas_blocks_cross_the_bus_in_large_pieces():
    layers, size = np.arange(32), 64 << 10
    columns = [layers * size, layers << 30, np.full(32, size), layers * 0, layers * size]
    (region,) = coalesce(CopyPlan(0, (), *columns, np.full(32, size)), False, 512)
    pages = np.random.permutation(200)[:79, None] * ((16 << 20) + 4096) + 64
    hosts = (pages + np.arange(8) * 32 * size).ravel()
    sizes = [size for b in find_batches(region, hosts, 16 << 20) for *_, size in b.transfers]
    assert region.is_aligned and sum(sizes) == 79 << 24 and len(sizes) <= 3 * 79


@pytest.mark.parametrize("is_aligned", [True, False])
def test_the_kernel_compiles_for_sm_90_once_whatever_its_arguments(
    is_aligned, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel, target = cuda_kernel.move_rows, GPUTarget("cuda", 90, 32)
    bind = create_function_from_signature(kernel.signature, kernel.params, make_backend(target))
    bound = []

    class Binder:
        def __getitem__(self, grid):
            return lambda *args, **kwargs: bound.append(bind(*args, **kwargs))

    cuda_kernel.launch(16, 1, 32, range(1), 0, True, is_aligned, Binder())
    cuda_kernel.launch(7 << 44, 4099, 7 << 44, range(5, 99), -1 << 40, False, is_aligned, Binder())
    (values, types, options), (_, other_types, _) = bound
    assert types == other_types

    signature = {name: kind for name, (kind, _) in zip(values, types, strict=True)}
    constants = {name: values[name] for name, kind in signature.items() if kind == "constexpr"}
    compiled = triton.compile(ASTSource(kernel, signature, constants), target, options)
    assert compiled.asm["cubin"] and ".target sm_90" in compiled.asm["ptx"]
    stores = set(re.findall(r"st\.global\S*", compiled.asm["ptx"]))
    assert stores == {"st.global.v4.b32" if is_aligned else "st.global.b8"}


def test_the_drivers_calls_and_constants_are_those_of_cuda_h():
    header = (Path(triton.__file__).parent / "backends/nvidia/include/cuda.h").read_text()
    numbers = ["int", "CUresult", "CUdevice", "CUdevice_attribute", "CUstreamCaptureMode"]
    types = dict.fromkeys(numbers, ctypes.c_int)
    types |= dict.fromkeys(["void*", "CUcontext", "CUstream"], ctypes.c_void_p)
    types |= {"unsignedint": ctypes.c_uint, "size_t": ctypes.c_size_t}
    types |= {"CUdeviceptr": ctypes.c_uint64, "char*": ctypes.c_char_p}
    types |= {f"{name}*": ctypes.POINTER(kind) for name, kind in types.items()}
    for symbol, expected in cuda_driver.SIGNATURES.items():
        name = symbol.removesuffix("_v2")
        renamed = re.search(rf"#define {name}\s.*\b({name}_v\d)", header)
        assert symbol == (renamed[1] if renamed else name)
        parameters = re.search(rf"CUresult CUDAAPI {name}\((.*)\);", header)[1].split(",")
        assert [types[re.sub(r"const|\w+$|\s", "", each)] for each in parameters] == expected
    for name, value in vars(cuda_driver).items():
        if name.startswith("CU_"):
            assert int(re.search(rf"{name}\s+=?\s*(\d\w*)", header)[1], 0) == value
