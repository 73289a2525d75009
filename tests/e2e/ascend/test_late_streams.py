"""The stand-in's streams delay exactly the writes that a thread has not waited for."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from torch_npu import npu

from ascend_store.worker.devices.npu_driver import NpuDriver


@triton.jit
def fill_kernel(start, SIZE: tl.constexpr):
    tl.store(start + tl.arange(0, SIZE), 7)


def scatter_tokens(cache):
    cache[torch.tensor([1, 1], device="npu"), torch.tensor([0, 3], device="npu")] = 7


WRITES_TO_BLOCK_1 = {
    "indexed": scatter_tokens,
    "a strided view": lambda cache: cache[1, ::3].fill_(7),
    "a Triton kernel": lambda cache: fill_kernel[(1,)](cache[1], 128),
}


def read_blocks(cache, after):
    """Copy each block on a side stream, from a thread that has waited for only this event."""
    host = torch.full(cache.shape, 99, dtype=cache.dtype).pin_memory()

    def read():
        after.synchronize()
        stream = npu.SyncLaunchStream()
        for target, block in zip(host, cache, strict=True):
            NpuDriver().to_host(
                target.data_ptr(), block.data_ptr(), block.nbytes, stream.npu_stream
            )
        assert (host == 99).all(), "nothing runs before somebody waits"
        stream.synchronize()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(read).result()
    return host


@pytest.mark.parametrize("write", WRITES_TO_BLOCK_1.values(), ids=WRITES_TO_BLOCK_1)
def test_a_side_stream_misses_only_the_blocks_written_after_its_event(write):
    cache = torch.zeros(3, 4, 32, dtype=torch.uint8, device="npu")
    too_early, in_time = npu.Event(), npu.Event()
    too_early.record()
    write(cache)
    in_time.record()
    assert read_blocks(cache, too_early)[:, 0, 0].tolist() == [0, 99, 0]
    assert read_blocks(cache, in_time)[:, 0, 0].tolist() == [0, 7, 0]
