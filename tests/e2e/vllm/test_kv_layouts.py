"""Copy each KV layout of vLLM's GPU runner, as vLLM itself builds it, between TP sizes."""

import copy

import numpy as np
import pytest
import torch
from vllm.engine.arg_utils import EngineArgs
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.kv_cache_layout import KVCacheLayout

from ascend_store import Group, Kind
from ascend_store.core.jobs import PageCopy
from ascend_store.core.shard_format import HEADER_BYTES
from ascend_store.core.shard_map import ShardMap
from ascend_store.core.specs import CacheSpec
from ascend_store.engines.vllm.kv_layout.layer_shards import committed_blocks, layer_shard
from ascend_store.worker.kv_cache import KVCache

HEADS, BLOCKS, LAYERS = 4, 12, ["a", "b", "c"]


@pytest.fixture(scope="module")
def config(model):
    arguments = EngineArgs(model("llama"), skip_tokenizer_init=True, enforce_eager=True)
    return arguments.create_engine_config()


def open_ranks(config, size, layout, dtype, kernel_block_size):
    """Return each rank's heads, its cache, and its tensors.

    The tensors have the shape [layers][blocks, heads, tokens, bytes].
    """
    held = max(1, HEADS // size)
    spec = interface.AttentionSpec(block_size=32, num_kv_heads=held, head_size=8, dtype=dtype)
    strides = interface.compute_layout_strides(spec, BLOCKS, len(LAYERS), layout)
    size_bytes = spec.page_size_bytes * BLOCKS * len(LAYERS)
    placement = interface.KVCacheTensor(size_bytes, LAYERS, *strides[:2])
    for rank in range(size):
        own = copy.copy(config)
        own.parallel_config = parallel = copy.copy(config.parallel_config)
        parallel.rank, parallel.tensor_parallel_size = rank, size
        raw = torch.zeros(size_bytes, dtype=torch.int8)
        views = interface.create_kv_cache_views(
            raw, spec, BLOCKS, layout, placement, kernel_block_size
        )
        shares = {
            name: layer_shard(own, name, spec, view, num_replicas=max(1, size // HEADS))
            for name, view in zip(LAYERS, views, strict=True)
        }
        heads = slice(rank * HEADS // size, rank * HEADS // size + held)
        yield heads, [view.view(torch.uint8) for view in views], KVCache([shares], [BLOCKS], 1)


def copy_page(ranks, cut, block_ids, page, is_load):
    run = PageCopy(bytes(16), b"", (block_ids,), cut)
    for rank, (_, _, cache) in enumerate(ranks):
        if shards := cut.shards[rank]:
            starts = [page.ctypes.data + cut.shapes[rank].offset(i) + HEADER_BYTES for i in shards]
            for blocks in cache.blocks_of(run, 0, np.array([starts]), rank, is_load):
                (cache.device.load if is_load else cache.device.save)(*blocks)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(
    ("layout", "kernel_block_size"),
    [*((each, 32) for each in KVCacheLayout), (KVCacheLayout.LBNHC, 16), (KVCacheLayout.LBHNC, 8)],
)
def test_every_rank_gets_its_own_heads(config, layout, kernel_block_size, dtype):
    spec, per_block = CacheSpec((Group(Kind.FULL, 32),), 32), 32 // kernel_block_size
    engines = [list(open_ranks(config, n, layout, dtype, kernel_block_size)) for n in (1, 2, 4, 8)]
    maps = [ShardMap(spec, [cache.layout for *_, cache in ranks]) for ranks in engines]
    assert len({each.id for each in maps}) == 1
    truth = [torch.randint_like(tensor, 1, 256) for tensor in engines[0][0][1]]
    for writers, written in zip(engines, maps, strict=True):
        for heads, tensors, _ in writers:
            for tensor, whole in zip(tensors, truth, strict=True):
                tensor.copy_(whole[:, heads])
        cut = written.plan((4,))
        page = np.zeros(cut.shapes[0].size_bytes, np.uint8)
        copy_page(writers, cut, [2, 3, 4, 5], page, is_load=False)
        for readers, reading in zip(engines, maps, strict=True):
            for tensor in (tensor for _, tensors, _ in readers for tensor in tensors):
                tensor.zero_()
            cut = reading.plan((4,), written.layout_entry.layout)
            copy_page(readers, cut, [7, 8, 9, 10], page, is_load=True)
            for heads, tensors, _ in readers:
                for tensor, whole in zip(tensors, truth, strict=True):
                    expected = torch.zeros_like(tensor)
                    expected[7 * per_block : 11 * per_block] = whole[
                        2 * per_block : 6 * per_block, heads
                    ]
                    assert torch.equal(tensor, expected)


@pytest.mark.parametrize("num_reserved", [2 * BLOCKS, BLOCKS + 5])
@pytest.mark.parametrize(
    ("layout", "kernel_block_size"),
    [(KVCacheLayout.LHBNC, 32), (KVCacheLayout.BHLNC, 32), (KVCacheLayout.LBNHC, 16)],
)
def test_an_extensible_cache_is_truncated_to_its_committed_blocks(
    layout, kernel_block_size, num_reserved
):
    """Otherwise twice as many reserved blocks would look like two kernel blocks for each block."""
    spec = interface.AttentionSpec(
        block_size=32, num_kv_heads=HEADS, head_size=8, dtype=torch.bfloat16
    )
    strides = interface.compute_layout_strides(spec, num_reserved, 1, layout)
    raw = torch.zeros(spec.page_size_bytes * num_reserved, dtype=torch.int8)
    placement = interface.KVCacheTensor(len(raw), ["a"], *strides[:2])
    (view,) = interface.create_kv_cache_views(
        raw, spec, num_reserved, layout, placement, kernel_block_size
    )
    committed = committed_blocks(view, spec, BLOCKS)
    (layers,) = KVCache([{"a": committed}], [BLOCKS], 1).layout.layers
    assert layers["a"].block_bytes == spec.page_size_bytes
    assert (committed.data_ptr(), committed.stride()) == (view.data_ptr(), view.stride())


def test_a_cache_whose_order_is_not_certain_gets_no_head_axis(config):
    tensor = torch.zeros(BLOCKS, HEADS, 32, 16, dtype=torch.uint8)
    fields = {"block_size": 32, "num_kv_heads": HEADS, "head_size": 8, "dtype": torch.uint8}
    specs = [interface.AttentionSpec(**fields, kv_quant_mode=m) for m in interface.KVQuantMode]
    told = [
        spec.kv_quant_mode.name for spec in specs if layer_shard(config, "a", spec, tensor).axes
    ]
    assert told == ["NONE", "FP8_PER_TENSOR"]


def test_a_state_of_an_unknown_layer_gets_no_head_axis(config):
    """Nemotron's GDP calls itself a gated delta net, and has its channels in another order."""
    shapes = (3, 96), (2, 16, 16)
    spec = interface.MambaSpec(
        16,
        shapes=shapes,
        dtypes=(torch.float32,) * 2,
        mamba_type=MambaAttentionBackendEnum.GDN_ATTN,
    )
    states = [torch.zeros(BLOCKS, *shape) for shape in shapes]
    layers = config.compilation_config.static_forward_context
    layers |= {name: type(name, (), {})() for name in ("GatedDeltaNetAttention", "GDPMixer")}
    assert layer_shard(config, "GatedDeltaNetAttention", spec, states).axes
    assert layer_shard(config, "GDPMixer", spec, states).axes is None
