"""Tests that run both on a GPU and on `LateCuda`, whichever the `gpu` fixture gives."""

import dataclasses
from contextlib import closing

import numpy as np
import pytest
import torch

from ascend_store.pool_client.transfer_client import NodeTransferClient
from ascend_store.protocol.host_memory import REGISTER_BYTES
from ascend_store.worker import kv_cache as cache_module
from ascend_store.worker.devices import staged
from ascend_store.worker.devices.cpu import CpuDevice
from tests.support.devices.copy_plans import own_route
from tests.support.devices.gpu_rig import Model, pin_all
from tests.support.devices.tensor_layouts import LAYOUTS, open_cache

PAGE, NEXT_PAGE = [9, 3, 14, 0, 7, 12, 5, 2], [1, 15, 4, 13, 6, 11, 8, 10]


class Copies:
    @pytest.fixture(autouse=True)
    def _caches_use_it(self, gpu, monkeypatch):
        monkeypatch.setattr(cache_module, "open_device", lambda *_: gpu.device)

    @pytest.fixture
    def pool(self, node):
        with closing(NodeTransferClient(node.settings(transfer_timeout=60))) as pool:
            pool.start()
            yield pool

    @pytest.fixture
    def model(self, gpu, pool, monkeypatch):
        monkeypatch.setattr(staged, "BUFFER_BYTES", 20_000)  # a page takes each buffer twice
        return lambda **layout: Model(pool, gpu.torch_device, 16, layers=2, head_size=8, **layout)

    @pytest.fixture
    def host(self, gpu):
        """Yield 4,096 bytes that span two registered ranges, with 700 bytes in the first."""
        memory = np.zeros(REGISTER_BYTES + 8192, np.uint8)
        edge = -(memory.ctypes.data + 4096) % REGISTER_BYTES + 4096
        pieces = [memory.ctypes.data + edge - 4096, memory.ctypes.data + edge]
        assert all(gpu.device.register_host(address, 4096) for address in pieces)
        yield memory[edge - 700 :][:4096]
        for address in pieces:
            gpu.device.unregister_host(address)

    @pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
    def test_every_layout_moves_the_same_bytes_as_on_the_cpu(self, gpu, host, layout, monkeypatch):
        monkeypatch.setattr(staged, "BUFFER_BYTES", 1200)
        raw = torch.randint(1, 256, (4096,), dtype=torch.uint8)
        results = []
        for device, where in ((CpuDevice(1), "cpu"), (gpu.device, gpu.torch_device)):
            host[:] = 0
            memory = raw.to(where, copy=True)
            route = own_route(open_cache(layout(memory), "cpu"))
            size = int(route.sizes.sum())
            stored = host.ctypes.data + np.array([[size + 1], [2 * size + 1], [0]])
            device.mark()()
            device.save(route, np.array([4, 1, 3]), stored)
            device.load(route, np.array([0, 5, 2]), stored)
            results.append((memory.cpu(), host.copy()))
        assert torch.equal(results[0][0], results[1][0])
        assert np.array_equal(results[0][1], results[1][1])

    def test_a_save_writes_no_byte_between_its_pieces(self, gpu, host):
        tensors = torch.randint(1, 256, (2, 6, 32), dtype=torch.uint8, device=gpu.torch_device)
        route = own_route(open_cache(list(tensors), "cpu"))
        route = dataclasses.replace(route, offsets=np.array([0, 48]))
        gpu.device.mark()()
        gpu.device.save(route, np.array([5, 2]), host.ctypes.data + np.array([[0], [80]]))
        expected = np.zeros_like(host)
        for block, at in ((5, 0), (2, 80)):
            expected[at:][:32], expected[at + 48 :][:32] = tensors[:, block].cpu().numpy()
        assert np.array_equal(host, expected)

    @pytest.mark.parametrize("is_pinned", [False, True], ids=["unpinned", "pinned"])
    @pytest.mark.parametrize("head_major", [True, False], ids=["HND", "NHD"])
    def test_each_rank_reads_its_heads_of_another_layout(
        self, gpu, pool, model, head_major, is_pinned
    ):
        if is_pinned:
            pin_all(pool, gpu.device)
        one, two = (model(tp=tp, head_major=head_major) for tp in (1, 2))
        expected, untouched = one.blocks(PAGE), two.blocks(PAGE)
        one.run(one.save_job(PAGE))
        two.run(two.load_job(NEXT_PAGE, one))
        assert torch.equal(two.blocks(NEXT_PAGE), expected)
        assert torch.equal(two.blocks(PAGE), untouched)
        two.run(two.save_job(PAGE))
        one.run(one.load_job(NEXT_PAGE, two))
        assert torch.equal(one.blocks(NEXT_PAGE), untouched)

    def test_a_save_waits_for_the_forward_pass(self, gpu, model):
        assert saves_what_is_computed(gpu, model())

    def test_a_load_waits_for_the_zeroing_of_its_blocks(self, gpu, model):
        assert loads_after_zeroing(gpu, model())

    def test_a_copy_does_not_wait_for_the_engines_later_work(self, gpu, pool, model):
        pin_all(pool, gpu.device)
        engine = model()
        engine.run(engine.save_job(PAGE))
        engine.run(engine.load_job(NEXT_PAGE))
        engine.start(engine.load_job(NEXT_PAGE), engine.save_job(PAGE))
        gpu.compute(lambda: None)
        engine.wait()
        assert gpu.is_computing

    def test_two_loads_and_a_save_at_once_while_the_memory_is_pinned(self, gpu, pool, model):
        engines = [model() for _ in range(2)]
        for engine in engines:
            engine.run(engine.save_job(PAGE))
        jobs = [engine.load_job(NEXT_PAGE) for engine in engines]
        pool.register_for(gpu.device)
        engines[0].start(jobs[0], engines[0].save_job(PAGE))
        engines[1].start(jobs[1])
        for engine in engines:
            engine.wait()
            assert torch.equal(engine.blocks(NEXT_PAGE), engine.blocks(PAGE))
        engines[1].run(engines[1].load_job(PAGE, engines[0]))
        assert torch.equal(engines[1].blocks(PAGE), engines[0].blocks(PAGE))

    def test_a_refused_pin_is_logged_once_and_harms_nothing(self, gpu, model, caplog):
        assert not gpu.device.register_host(0, 4096) and not gpu.device.register_host(0, 4096)
        assert [
            r.message.count("ulimit -l") for r in caplog.records if "register" in r.message
        ] == [1]
        assert saves_what_is_computed(gpu, model())

    def test_transformers_gets_its_cache_back(self, gpu, node):
        # Here, so that an older Transformers fails this test alone.
        from ascend_store.engines.transformers import PromptCache
        from tests.support.models import build, tokens

        model = build("llama").to(gpu.torch_device)
        prompt = torch.tensor([tokens(40)], device=gpu.torch_device)
        with PromptCache(model, dir=node.dir, lookup_timeout=10, transfer_timeout=60) as pool:
            with torch.no_grad():
                model(prompt, cache=(computed := pool.restore(prompt)), use_cache=True)
            assert pool.save(prompt, computed)
            restored = pool.restore(prompt)
        assert restored.get_seq_length() == 32
        for mine, theirs in zip(restored.layers, computed.layers, strict=True):
            assert torch.equal(mine.keys, theirs.keys[:, :, :32])
            assert torch.equal(mine.values, theirs.values[:, :, :32])


def saves_what_is_computed(gpu, engine):
    engine.tensors[0].fill_(1)  # a kernel's first launch may wait for the device
    gpu.compute(lambda: engine.tensors[0].fill_(7))
    engine.run(engine.save_job(PAGE))
    gpu.finish()
    engine.tensors[0].zero_()
    engine.run(engine.load_job(NEXT_PAGE))
    return bool((engine.blocks(NEXT_PAGE) == 7).all())


def loads_after_zeroing(gpu, engine):
    expected = engine.blocks(PAGE)
    engine.run(engine.save_job(PAGE))
    gpu.compute(engine.tensors[0].zero_)
    engine.run(engine.load_job(NEXT_PAGE))
    gpu.finish()
    return torch.equal(engine.blocks(NEXT_PAGE), expected)
