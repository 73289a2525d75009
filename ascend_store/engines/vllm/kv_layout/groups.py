"""vLLM's description of a cache, in the pool's terms."""

from typing import TYPE_CHECKING, NamedTuple

from ascend_store.core.errors import UnsupportedError
from ascend_store.core.specs import CacheSpec, Group, Kind
from ascend_store.engines.vllm.versions import release

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

# By exact name: a subclass changes what a hit needs, or what a block's bytes depend on.
_KINDS = {
    "FullAttentionManager": Kind.FULL,
    "SinkFullAttentionManager": Kind.FULL,
    "SlidingWindowManager": Kind.WINDOW,
    # A drafter's, which has blocks only near a step's end. A hit needs no more than a window's.
    "DFlashSlidingWindowManager": Kind.WINDOW,
    "ChunkedLocalAttentionManager": Kind.CHUNKED,
    "MambaManager": Kind.STATE,
}
# vLLM turns its own prefix caching off for these, and nothing else marks them.
_NON_CAUSAL_PREFILL = {"HrmTextForCausalLM"}
# Under VLLM_BATCH_INVARIANT it does the same for these, once a worker has chosen one of them.
_VARIANT_AFTER_A_HIT = {"FlashInferBackend", "TritonMLABackend"}


class StoredGroups(NamedTuple):
    spec: CacheSpec
    group_ids: tuple[int, ...]
    """vLLM's number for each of the spec's groups."""


def why_no_hits(config: "VllmConfig", cache: "KVCacheConfig") -> str:
    """Return why this engine can have no hits and runs without the pool, or an empty string."""
    model = config.model_config
    managers = {group.manager_cls.__name__ for group in cache.kv_cache_groups}
    if not any(group.prefix_cacheable for group in cache.kv_cache_groups):
        return "this model has no KV cache that a later request could use"
    if model.runner_type == "pooling" and not model.is_prefix_caching_supported:
        return "this model pools over every token of a prompt, so none can be skipped"
    is_causal = getattr(model.hf_config, "is_causal", True) is not False
    if model.architecture in _NON_CAUSAL_PREFILL or not is_causal:
        return "this model's KV for a token depends on the tokens after it"
    if "MambaManager" in managers and not config.cache_config.enable_prefix_caching:
        return "vLLM keeps Mamba states for reuse only with --enable-prefix-caching"
    return release().why_no_hits(config)


def why_backends_allow_no_hits(attention_backends: set[str]) -> str:
    """Like `why_no_hits`, for the classes of the attention backends that the workers chose."""
    from vllm import envs

    if envs.VLLM_BATCH_INVARIANT and (variant := attention_backends & _VARIANT_AFTER_A_HIT):
        return f"VLLM_BATCH_INVARIANT is set, and with {min(variant)} a hit changes the output"
    return ""


def pooled_groups(config: "VllmConfig", cache: "KVCacheConfig") -> StoredGroups:
    """Return the groups that vLLM reuses across requests. Raise if one is of an unknown kind."""
    parallel = config.parallel_config
    groups = {
        i: _group(group, parallel.decode_context_parallel_size)
        for i, group in enumerate(cache.kv_cache_groups)
        if group.prefix_cacheable
    }
    lookahead = release().lookahead_tokens(config)
    return StoredGroups(
        CacheSpec(tuple(groups.values()), cache.hash_block_size, lookahead), tuple(groups)
    )


def _group(group: "KVCacheGroup", dcp_size: int) -> Group:
    manager = group.manager_cls.__name__
    if manager not in _KINDS or group.host_resident or not group.enable_kv_transfer:
        layer = next(iter(group.layer_names), "another stage's layers")
        raise UnsupportedError(f"the pool cannot store a KV cache group of {manager} ({layer})")
    kind, span = _KINDS[manager], 0
    if kind is Kind.WINDOW:
        span = group.sliding_window_reach + 1  # with what a drafter keeps behind the window
    elif kind is Kind.CHUNKED:
        span = group.manager_config.params.attention_chunk_size
    return Group(kind, group.block_size * (dcp_size if group.dcp_sharded else 1), span)
