"""Test NPU copies on the stand-in, whose streams run late. No real NPU has run these tests."""

import os
import re
from contextlib import closing, contextmanager

import pytest
import torch
import torch_npu
from torch_npu import npu

from ascend_store.cli.doctor import device_check
from ascend_store.core.jobs import Job, PageCopy
from ascend_store.core.pages import KEY_BYTES
from ascend_store.core.shard_map import ShardMap
from ascend_store.core.specs import CacheSpec, Group, Kind
from ascend_store.pool_client.transfer_client import NodeTransferClient
from ascend_store.worker import live_weights
from ascend_store.worker.devices.npu import NpuDevice
from ascend_store.worker.kv_cache import KVCache
from ascend_store.worker.worker import Worker
from tests.support.devices.gpu_rig import pin_all
from tests.support.models import tokens
from tests.support.nodes import eventually

BLOCK_SIZE = 128
PAGE_BYTES = 4 << 20


class QwenRank:
    """One of Qwen3-32B's eight ranks. Each layer's K and V is an allocation of its own."""

    def __init__(self, pool, num_blocks):
        shape = (num_blocks, BLOCK_SIZE, 1, 128)
        self.tensors = [torch.empty(shape, dtype=torch.bfloat16, device="npu") for _ in range(128)]
        layers = {str(i): self.tensors[2 * i : 2 * i + 2] for i in range(64)}
        self.cache, self.worker = KVCache([layers], [num_blocks], 1), Worker(pool, 0)
        spec = CacheSpec((Group(Kind.FULL, BLOCK_SIZE),), BLOCK_SIZE)
        self.shards, self.keys = ShardMap(spec, [self.cache.layout]), os.urandom(1 << 16)

    def copy(self, block_ids, is_load):
        """Save or load one prompt's first pages, and return the counts of device operations."""
        cut = self.shards.plan((1,), self.shards.layout_entry.layout if is_load else None)
        run = PageCopy(self.keys[: len(block_ids) * KEY_BYTES], b"", (list(block_ids),), cut)
        before = npu.side_stream_counts()
        self.worker.submit([job := Job(1, "", is_load, (run,))], self.cache)
        self.worker.wait_for_all()
        assert self.worker.take_ended() == [(job, None)]
        return npu.side_stream_counts() - before


@contextmanager
def qwen_rank(nodes, num_blocks, memory):
    nodes.serve(memory)
    with closing(NodeTransferClient(nodes.settings(transfer_timeout=120))) as pool:
        pool.start()
        rank = QwenRank(pool, num_blocks)
        pin_all(pool, rank.cache.device)
        with closing(rank.worker):
            yield rank


def test_32k_tokens_of_qwen3_32b_take_at_most_one_transfer_for_each_4_mib(nodes, monkeypatch):
    num_pages = 32768 // BLOCK_SIZE
    with qwen_rank(nodes, num_pages, memory="1056MiB") as rank:
        # The work is counted and not run: Triton's interpreter would take minutes for a GiB.
        monkeypatch.setattr(npu.SyncLaunchStream, "queue", lambda *_: None)
        for is_load, direction in ((False, "device_to_host"), (True, "host_to_device")):
            counts = rank.copy(range(num_pages)[::-1], is_load)
            assert counts[f"{direction}_bytes"] == num_pages * PAGE_BYTES
            # The only operators are the uploads of the kernel's tables, which are transfers too.
            assert counts[direction] + counts["operators"] <= num_pages
            assert counts["kernels"] <= num_pages // 3 and not counts["device_to_device"]


def test_qwen3_32bs_blocks_come_back_exactly(nodes):
    with qwen_rank(nodes, 3, memory="32MiB") as rank:
        for tensor in rank.tensors:
            tensor.normal_()
        expected = torch.stack(rank.tensors).cpu()[:, [2, 1, 2]]
        rank.copy([2], is_load=False)
        assert rank.copy([0], is_load=True)["kernels"] == 1
    assert torch.equal(torch.stack(rank.tensors).cpu(), expected)


def test_the_slow_path_passes_the_self_test_that_a_broken_kernel_fails(caplog):
    before = npu.side_stream_counts()
    device = NpuDevice(torch.device("npu", 0), launch=lambda *_: None)
    assert "slow path" in device.method and "wrong bytes" in caplog.text
    assert (npu.side_stream_counts() - before)["device_to_device"]


def test_doctor_passes_on_the_npu(nodes, monkeypatch, capsys):
    monkeypatch.setattr(device_check, "_LAYERS", 1)  # the interpreter is slow
    monkeypatch.setattr(device_check, "_TOKEN_BYTES", device_check._TOKEN_BYTES // 32)
    device_check.check(device_check.find_device(), nodes.dir, 256 << 10)
    said = capsys.readouterr().out
    assert re.search(r"Device +npu:0", said) and re.search(r"Copy +a Triton kernel", said)
    assert re.search(r"Round trip +exact", said) and re.search(r"Weights +the digest", said)


def test_weights_in_the_nz_format_are_hashed_by_our_own_copy(monkeypatch, capsys):
    def tiled(weight, acl_format):
        strips = weight.unflatten(-1, (-1, 32)).transpose(-2, -3)
        return strips.contiguous().view(weight.shape)

    monkeypatch.setattr(torch_npu, "npu_format_cast", tiled)
    monkeypatch.setattr(torch_npu, "get_npu_format", lambda weight: 29)
    monkeypatch.setattr(live_weights, "_SAMPLES", 1)  # one strip, as of a real model's weights
    before = npu.side_stream_counts()
    device_check._check_weights(device_check.find_device())
    assert (
        "the digest of weights in the NZ format detects a changed byte" in capsys.readouterr().out
    )
    assert (npu.side_stream_counts() - before)["device_to_host"] >= 5


def _worker_side():
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    return get_kv_transfer_group()._worker


def _skip_the_engines_event(device):
    device.mark = lambda: lambda: None


def _skip_our_own_streams(device):
    device._wait_for_streams = lambda is_load: None


@contextmanager
def planted(engine, fault):
    def mend(llm):
        device = _worker_side()._cache.device
        for name in ("mark", "_wait_for_streams"):
            vars(device).pop(name, None)

    if fault:
        engine.call(lambda llm: fault(_worker_side()._cache.device))
    yield
    engine.call(mend)


def test_without_any_one_of_our_waits_a_hit_gives_wrong_output(start):
    """The cases share an engine, which is slow to start. Each has a prompt of its own."""
    # With four usable blocks, a load lands in blocks that the last request has just written.
    engine = start("llama", max_model_len=512, num_gpu_blocks_override=5)
    # A save to memory that is not pinned has to wait for its bounce buffer anyway.
    eventually(
        lambda: engine.call(lambda llm: _worker_side()._pool._attachment.is_registered),
        timeout_s=120,
    )
    seeds = iter(range(100))

    def hit_is_right(in_save=None, in_load=None):
        prompt = tokens(300, seed=next(seeds))
        with planted(engine, in_save):
            cold = engine.ask(prompt, max_tokens=2)
            engine.forget()
        with planted(engine, in_load):
            warm = engine.ask(prompt, max_tokens=2)
            engine.forget()
        engine.call(lambda llm: torch.npu.synchronize())  # the work that nobody waited for
        assert (cold.cached, warm.cached) == (0, 256)
        return (warm.tokens, warm.logprobs) == (cold.tokens, pytest.approx(cold.logprobs, abs=0.01))

    assert hit_is_right()
    assert not engine.call(lambda llm: torch.npu.side_stream_counts()["lost_accesses"])
    assert not hit_is_right(in_save=_skip_the_engines_event)
    assert not hit_is_right(in_load=_skip_the_engines_event)
    assert not hit_is_right(in_save=_skip_our_own_streams)
    assert not hit_is_right(in_load=_skip_our_own_streams)
    assert hit_is_right()
