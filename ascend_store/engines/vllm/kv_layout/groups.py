"""Translates vLLM's KV cache groups into a `CacheSpec`, and detects models that cannot hit."""

from typing import TYPE_CHECKING, NamedTuple

from ascend_store.core.errors import UnsupportedError
from ascend_store.core.specs import CacheSpec, Group, Kind
from ascend_store.engines.vllm.versions import release

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

# The kind of group for each of vLLM's cache managers. Class names must match exactly, because a
# subclass may change which blocks a hit needs, or what a block's bytes depend on.
_KIND_BY_MANAGER = {
    "FullAttentionManager": Kind.FULL,
    "SinkFullAttentionManager": Kind.FULL,
    "SlidingWindowManager": Kind.WINDOW,
    # This drafter's manager has blocks only near the end of a step. A hit needs no more of them
    # than it would for a sliding window.
    "DFlashSlidingWindowManager": Kind.WINDOW,
    "ChunkedLocalAttentionManager": Kind.CHUNKED,
    "MambaManager": Kind.STATE,
}
# vLLM disables its own prefix caching for these architectures. Only their name identifies them.
_NON_CAUSAL_PREFILL = {"HrmTextForCausalLM"}
# With these attention backends, a hit changes the output slightly. So under VLLM_BATCH_INVARIANT,
# vLLM disables its own prefix caching once a worker has chosen one of them.
_NOT_BATCH_INVARIANT = {"FlashInferBackend", "TritonMLABackend"}


class StoredGroups(NamedTuple):
    """The subset of vLLM's KV cache groups that the pool stores."""

    spec: CacheSpec
    group_ids: tuple[int, ...]
    """For each group of `spec`, its index in vLLM's `kv_cache_groups`."""


def why_no_hits(config: "VllmConfig", cache: "KVCacheConfig") -> str:
    """Return why this engine cannot have hits and must run without the pool, or "" if it can."""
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
    """Return why the workers' attention backends (given by class name) rule out hits, or ""."""
    from vllm import envs

    offending = attention_backends & _NOT_BATCH_INVARIANT
    if envs.VLLM_BATCH_INVARIANT and offending:
        return f"VLLM_BATCH_INVARIANT is set, and with {min(offending)} a hit changes the output"
    return ""


def stored_groups(config: "VllmConfig", cache: "KVCacheConfig") -> StoredGroups:
    """Return the groups that vLLM reuses across requests, which are those that the pool stores.

    Raises `UnsupportedError` if the pool does not know how to store one of them.
    """
    parallel = config.parallel_config
    groups = {
        i: _to_group(group, parallel.decode_context_parallel_size)
        for i, group in enumerate(cache.kv_cache_groups)
        if group.prefix_cacheable
    }
    lookahead = release().lookahead_tokens(config)
    return StoredGroups(
        CacheSpec(tuple(groups.values()), cache.hash_block_size, lookahead), tuple(groups)
    )


def _to_group(group: "KVCacheGroup", dcp_size: int) -> Group:
    manager = group.manager_cls.__name__
    if manager not in _KIND_BY_MANAGER or group.host_resident or not group.enable_kv_transfer:
        layer = next(iter(group.layer_names), "another stage's layers")
        raise UnsupportedError(f"the pool cannot store a KV cache group of {manager} ({layer})")
    kind, span = _KIND_BY_MANAGER[manager], 0
    if kind is Kind.WINDOW:
        span = group.sliding_window_reach + 1  # includes the tokens that a drafter keeps
    elif kind is Kind.CHUNKED:
        span = group.manager_config.params.attention_chunk_size
    return Group(kind, group.block_size * (dcp_size if group.dcp_sharded else 1), span)
