"""A real GPU and a model's cache on it, for the GPU's tests and its benchmark."""

import os

import numpy as np
import torch

from ascend_store.core.jobs import Job, PageCopy
from ascend_store.core.pages import KEY_BYTES
from ascend_store.core.shard_map import ShardMap
from ascend_store.core.specs import CacheSpec, Group, Kind
from ascend_store.worker import devices
from ascend_store.worker.kv_cache import KVCache
from ascend_store.worker.tensor_layout import LayerShard, ShardedAxis
from ascend_store.worker.worker import Worker
from tests.support.nodes import eventually

NO_GPU = f"this needs an NVIDIA GPU, and torch {torch.__version__} finds none"
BLOCK_SIZE, BLOCKS_PER_PAGE = 16, 8


class Gpu:
    def __init__(self):
        self.torch_device = torch.device("cuda", torch.cuda.device_count() - 1)
        self.device = devices._streamed(self.torch_device)
        assert self.device, "the CUDA path did not open: the warning in the log says why"
        torch.cuda.set_device(self.torch_device)

    def compute(self, work):
        """Queue `work` on the engine's stream, behind a delay of about a second."""
        torch.cuda._sleep(2_000_000_000)
        work()

    @property
    def is_computing(self):
        return not torch.cuda.current_stream().query()

    def finish(self):
        torch.cuda.synchronize()


def pin_all(pool, device):
    pool.register_for(device)
    eventually(lambda: pool._attachment.is_registered, timeout_s=60)


class Model:
    """A cache with Llama's 8 KV heads, for the ranks of one TP size, all on one device."""

    def __init__(self, pool, device, num_blocks, tp=1, head_major=True, layers=32, head_size=128):
        inner = (8 // tp, BLOCK_SIZE) if head_major else (BLOCK_SIZE, 8 // tp)
        shape = (layers, num_blocks, *inner, 2 * head_size)
        self.head_dim = 2 if head_major else 3
        self.tensors = [torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(tp)]
        axes = [ShardedAxis(self.head_dim - 1, ((8 // tp, 8),))]
        self.caches = [
            KVCache(
                [{str(i): LayerShard(t, rank, tp, axes) for i, t in enumerate(own)}],
                [num_blocks],
                1,
            )
            for rank, own in enumerate(self.tensors)
        ]
        spec = CacheSpec((Group(Kind.FULL, BLOCK_SIZE),), BLOCK_SIZE)
        self.shards = ShardMap(spec, [cache.layout for cache in self.caches])
        self.workers = [Worker(pool, rank) for rank in range(tp)]

    def blocks(self, block_ids):
        """Return these blocks on the CPU, with the heads of all ranks."""
        return torch.cat(self.tensors, self.head_dim)[:, list(block_ids)].cpu()

    def save_job(self, block_ids):
        """Return a job that saves these blocks as new pages."""
        self.keys = os.urandom(len(block_ids) // BLOCKS_PER_PAGE * KEY_BYTES)
        return self._job(block_ids, self.keys, None)

    def load_job(self, block_ids, writer=None):
        """Return a job that loads the pages that `writer` saved last into these blocks."""
        return self._job(
            block_ids, (writer or self).keys, (writer or self).shards.layout_entry.layout
        )

    def start(self, *jobs):
        for worker, cache in zip(self.workers, self.caches, strict=True):
            worker.submit(jobs, cache)

    def wait(self):
        for worker in self.workers:
            worker.wait_for_all()
            assert {failure for _, failure in worker.take_ended()} == {None}

    def run(self, job):
        self.start(job)
        self.wait()

    def _job(self, block_ids, keys, layout):
        cut = self.shards.plan((BLOCKS_PER_PAGE,), layout)
        return Job(
            1, "", layout is not None, (PageCopy(keys, b"", (np.array(block_ids).tolist(),), cut),)
        )
