"""Test the configurations refused on real vLLM 0.23, and its GPU attention backends' caches."""

import copy
import pkgutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.attention.backends.utils import set_kv_cache_layout
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from ascend_store import Group, Kind
from ascend_store.core.jobs import PageCopy
from ascend_store.core.shard_format import HEADER_BYTES
from ascend_store.core.shard_map import ShardMap
from ascend_store.core.specs import CacheSpec
from ascend_store.engines.vllm.kv_layout.groups import why_no_hits
from ascend_store.engines.vllm.kv_layout.layer_shards import layer_shard
from ascend_store.engines.vllm.versions import release
from ascend_store.worker.kv_cache import KVCache
from tests.support.vllm.engine import connector

BLOCKS = 9


def build_config(folder, transfer):
    config = KVTransferConfig(**transfer)
    return EngineArgs(
        folder, skip_tokenizer_init=True, kv_transfer_config=config
    ).create_engine_config()


def test_a_mamba_model_and_a_bad_setting_are_refused_before_the_weights_are_loaded(model, nodes):
    parent = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    for name, settings, error in [
        ("qwen3next", {}, r"on vLLM 0\.23 .* Mamba .* Use vLLM 0\.36"),
        ("llama", {"memory": "plenty"}, "setting 'memory' is 'plenty'"),
    ]:
        ours = connector(nodes.dir, **settings)
        for transfer in (ours, parent | {"kv_connector_extra_config": {"connectors": [ours]}}):
            with pytest.raises(ValueError, match=error):
                build_config(model(name), transfer)


@pytest.fixture(scope="module")
def config(model):
    yield build_config(model("llama"), connector("/unused"))
    set_kv_cache_layout(None)


def test_scales_that_each_engine_calculates_leave_no_hits(config, monkeypatch):
    cache = KVCacheConfig(BLOCKS, [], [KVCacheGroupSpec(["a"], layer_spec(2))])
    assert not why_no_hits(config, release().cache_config(config, cache))
    monkeypatch.setattr(config.cache_config, "calculate_kv_scales", True)
    assert "--calculate-kv-scales" in why_no_hits(config, release().cache_config(config, cache))


def layer_spec(num_heads):
    return FullAttentionSpec(32, num_kv_heads=num_heads, head_size=128, dtype=torch.bfloat16)


def open_rank(config, backend, rank, size):
    """Open a rank's cache for a layer of two heads, as vLLM's GPU runner shapes it.

    Each block is two of the kernel's blocks.
    """
    spec = layer_spec(2 // size)
    layers = SimpleNamespace(
        kv_cache_spec=spec, backend=backend, kv_cache_group_id=0, layer_names=["a"]
    )
    runner = SimpleNamespace(
        _kv_cache_spec_attn_group_iterator=lambda: [layers],
        runner_only_attn_layers=(),
        cache_config=config.cache_config,
    )
    raw = {"a": torch.zeros(BLOCKS * spec.page_size_bytes, dtype=torch.int8)}
    tensor = GPUModelRunner._reshape_kv_cache_tensors(runner, raw, [16])["a"]

    layer = SimpleNamespace(get_attn_backend=lambda: backend)
    config.compilation_config.static_forward_context["a"] = layer
    own = copy.copy(config)
    own.parallel_config = parallel = copy.copy(config.parallel_config)
    parallel.rank, parallel.tensor_parallel_size = rank, size
    share = layer_shard(own, "a", spec, release().tensors(own, "a", spec, tensor))
    return tensor, KVCache([{"a": share}], [BLOCKS], 1)


def copy_page(ranks, cut, block_ids, page, is_load):
    run = PageCopy(bytes(16), b"", (block_ids,), cut)
    for rank, (_, cache) in enumerate(ranks):
        starts = [cut.shapes[rank].offset(i) + HEADER_BYTES for i in cut.shards[rank]]
        for blocks in cache.blocks_of(run, 0, page.ctypes.data + np.array([starts]), rank, is_load):
            (cache.device.load if is_load else cache.device.save)(*blocks)


@pytest.mark.parametrize("order", ["NHD", "HND"])
@pytest.mark.parametrize(
    ("path", "blocks_at", "heads_at", "crosses_sizes"),
    [
        ("flash_attn:FlashAttentionBackend", 0, 3, True),
        ("triton_attn:TritonAttentionBackend", 0, 3, True),
        ("flex_attention:FlexAttentionBackend", 0, 3, False),
        ("flash_attn_diffkv:FlashAttentionDiffKVBackend", 0, 2, False),
        ("rocm_attn:RocmAttentionBackend", 1, 3, False),
    ],
)
def test_each_gpu_attention_backends_cache_survives_a_round_trip(
    config, path, blocks_at, heads_at, crosses_sizes, order
):
    set_kv_cache_layout(order)
    backend = pkgutil.resolve_name(f"vllm.v1.attention.backends.{path}")
    spec = CacheSpec((Group(Kind.FULL, 32),), 32)
    engines = [[open_rank(config, backend, rank, n) for rank in range(n)] for n in (1, 2)]
    maps = [ShardMap(spec, [cache.layout for _, cache in ranks]) for ranks in engines]
    assert (maps[0].id == maps[1].id) is crosses_sizes
    truth = torch.randn_like(engines[0][0][0])
    expected = torch.zeros_like(truth)
    expected.narrow(blocks_at, 10, 8).copy_(truth.narrow(blocks_at, 2, 8))
    for writers, written in zip(engines, maps, strict=True):
        for (tensor, _), heads in zip(writers, truth.chunk(len(writers), heads_at), strict=True):
            tensor.copy_(heads)
        cut = written.plan((4,))
        page = np.zeros(cut.shapes[0].size_bytes, np.uint8)
        copy_page(writers, cut, [1, 2, 3, 4], page, is_load=False)
        for readers, reading in zip(engines, maps, strict=True):
            if reading.id == written.id:
                tensors = [tensor.zero_() for tensor, _ in readers]
                cut = reading.plan((4,), written.layout_entry.layout)
                copy_page(readers, cut, [5, 6, 7, 8], page, is_load=True)
                assert torch.equal(torch.cat(tensors, heads_at), expected)
