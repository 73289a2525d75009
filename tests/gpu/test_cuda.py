"""Test copies on a real GPU. `tests/ut/worker/devices/test_cuda.py` runs `Copies` without one."""

from contextlib import closing

import numpy as np
import pytest
import torch

from ascend_store.pool_client.transfer_client import NodeTransferClient
from tests.support.devices.gpu_copy_suite import NEXT_PAGE, PAGE, Copies
from tests.support.devices.gpu_rig import Model, pin_all


class TestCopies(Copies):
    def test_graph_capture_works_during_host_registration_and_copies_and_a_save_waits_for_replay(
        self, gpu, pool, model
    ):
        engine, other = model(), model()
        engine.tensors[0].fill_(1)
        other.run(other.save_job(PAGE))
        graph = torch.cuda.CUDAGraph()
        before = other.caches[0].device.mark()
        with torch.cuda.graph(graph), pytest.MonkeyPatch.context() as patch:
            patch.setattr(gpu.device, "mark", lambda: before)  # no step begins during a capture
            engine.tensors[0].fill_(7)
            pin_all(pool, gpu.device)
            other.run(other.load_job(NEXT_PAGE))
        assert torch.equal(other.blocks(NEXT_PAGE), other.blocks(PAGE))
        gpu.compute(graph.replay)
        engine.run(engine.save_job(PAGE))
        other.run(other.load_job(PAGE, engine))
        assert (other.blocks(PAGE) == 7).all()


def test_llamas_own_shape_survives_a_restart_of_the_node(gpu, nodes):
    nodes.serve("1GiB")
    with closing(NodeTransferClient(nodes.settings(transfer_timeout=60))) as pool:
        for _ in range(2):
            pool.start()
            one, two = (Model(pool, gpu.torch_device, 256, tp) for tp in (1, 2))
            assert one.caches[0].device is gpu.device
            pin_all(pool, gpu.device)
            saved, loaded = np.random.permutation(256).reshape(2, -1)
            one.run(one.save_job(saved))
            for reader in (one, two):
                reader.run(reader.load_job(loaded, one))
                assert torch.equal(reader.blocks(loaded), one.blocks(saved))
            nodes.restart("1GiB")
