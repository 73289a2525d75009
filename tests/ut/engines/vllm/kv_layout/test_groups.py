"""Which of vLLM's cache groups the pool stores, and which models it refuses."""

import pytest

from ascend_store import Group, Kind, UnsupportedError
from ascend_store.engines.vllm.config_checks import check_launcher
from ascend_store.engines.vllm.kv_layout.groups import stored_groups, why_no_hits
from tests.support.vllm import fake_configs as fake
from tests.support.vllm.fake_configs import vllm_release  # noqa: F401

FULL = fake.KVCacheGroup("FullAttentionManager")


def test_groups_are_translated_and_a_ring_buffer_is_left_out():
    ring = fake.KVCacheGroup("CircularBufferManager", prefix_cacheable=False)
    window = fake.KVCacheGroup("SlidingWindowManager", sliding_window_reach=127, dcp_sharded=False)
    config = fake.VllmConfig(parallel_config=fake.ParallelConfig(decode_context_parallel_size=2))
    spec, group_ids = stored_groups(config, fake.KVCacheConfig([FULL, ring, window]))
    assert (spec.groups, group_ids) == ((Group(Kind.FULL, 32), Group(Kind.WINDOW, 16, 128)), (0, 2))


def test_what_the_pool_cannot_store_is_refused_by_name():
    cache = fake.KVCacheConfig([FULL, fake.KVCacheGroup("QuantumManager")])
    with pytest.raises(UnsupportedError, match=r"QuantumManager \(layers.0.attn\)"):
        stored_groups(fake.VllmConfig(), cache)
    parallel = fake.ParallelConfig(world_size=2, distributed_executor_backend="external_launcher")
    with pytest.raises(UnsupportedError, match="external_launcher"):
        check_launcher(fake.VllmConfig(parallel_config=parallel))


def test_models_that_cannot_hit_are_recognised_with_a_reason():
    uncached = fake.VllmConfig(cache_config=fake.CacheConfig(enable_prefix_caching=False))
    non_causal = fake.VllmConfig(fake.ModelConfig(architecture="HrmTextForCausalLM"))
    assert not why_no_hits(uncached, fake.KVCacheConfig([FULL]))
    assert "no KV cache" in why_no_hits(uncached, fake.KVCacheConfig([]))
    assert "Mamba" in why_no_hits(uncached, fake.KVCacheConfig([fake.KVCacheGroup("MambaManager")]))
    assert "tokens after" in why_no_hits(non_causal, fake.KVCacheConfig([FULL]))
    bidirectional = fake.VllmConfig(fake.ModelConfig(hf_config=fake.HfConfig(is_causal=False)))
    assert "tokens after" in why_no_hits(bidirectional, fake.KVCacheConfig([FULL]))
