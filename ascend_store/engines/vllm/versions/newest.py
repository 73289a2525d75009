"""vLLM 0.35, in those points where another version differs."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from ascend_store.engines.installed import Needs
from ascend_store.engines.patching import Call
from ascend_store.engines.vllm.versions.interface import (
    BASE,
    CACHE,
    CONNECTOR,
    CORE,
    REQUEST,
    SCHEDULER,
    STEP,
)

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig
    from vllm.lora.request import LoRARequest
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec
    from vllm.v1.request import Request

    from ascend_store.engines.vllm.scheduler_side import SchedulerSide


def extra_keys(generate: Call, request: "Request", starts: range) -> list[object]:
    every, next_medium = [], 0
    for start in starts:
        keys, next_medium = generate(request, start, start + starts.step, next_medium)
        every.append(keys)
    return every


class Release:
    name = "0.35"
    has_weight_versions = True
    needs: ClassVar[Needs] = (
        (BASE, "KVConnectorTransferResults"),
        (CONNECTOR, "get_transfer_results has_pending_push_work unregister_kv_caches"),
        (CORE, "set_weight_version"),
        (SCHEDULER, "_unreserve_parked _refresh_queued_workload"),
        (STEP, "has_sync_kv_loads"),
        (REQUEST, "num_in_flight_tokens skip_reading_external_kv shared_prefix_boundary"),
        (REQUEST, "kv_hints"),
        (f"{CACHE}:KVCacheConfig", "hash_block_size"),
        (f"{CACHE}:KVCacheGroup", "manager_cls prefix_cacheable sliding_window_reach dcp_sharded"),
        (f"{CACHE}:KVCacheGroup", "kv_cache_specs host_resident enable_kv_transfer"),
        ("vllm.config:VllmConfig", "num_hash_lookahead_tokens"),
        ("vllm.config:CacheConfig", "kv_cache_layout"),
        ("vllm.v1.metrics.cache_hit_source", "CacheHitSource"),
    )

    def get(self, owner: object, name: str) -> Any:
        """An attribute of vLLM's that not every version has."""
        return getattr(owner, name)

    def connector_base(self) -> type:
        """vLLM's base class, with the hook that reports the connector's `take_ended_loads`."""
        from vllm.distributed.kv_transfer.kv_connector.v1 import base

        class Base(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]  # untyped
            def get_transfer_results(self, finished_req_ids: set[str]) -> object:
                ended = self.take_ended_loads()
                failed = {request_id for request_id, has_failed in ended.items() if has_failed}
                return base.KVConnectorTransferResults(
                    finished_recving=set(ended), failed_recving=failed
                )

        return Base

    def on_lookup(self, check_settings: Callable[["KVTransferConfig"], None]) -> None:
        """vLLM is looking up the connector's class."""

    def why_no_hits(self, config: "VllmConfig") -> str:
        return ""

    def cache_config(self, config: "VllmConfig", cache: "KVCacheConfig") -> "KVCacheConfig":
        return cache

    def tensors(self, config: "VllmConfig", name: str, spec: "KVCacheSpec", cache: Any) -> object:
        """A layer's cache with its blocks first. In four dimensions, the second counts heads."""
        return cache

    def hashes_are_random(self, config: "VllmConfig") -> bool:
        is_weak = "xxhash" in config.cache_config.prefix_caching_hash_algo
        return is_weak and "PYTHONHASHSEED" not in os.environ

    def block_hashes(self, request: "Request", lookahead: int) -> Sequence[bytes]:
        hashes: Sequence[bytes] = request.block_hashes
        return hashes

    def hashed_name(self, lora: "LoRARequest") -> tuple[str, str]:
        """All that vLLM's own cache knows an adapter by."""
        return lora.lora_name, lora.lora_path

    def hashed_beside_tokens(
        self, manager: "KVCacheManager", request: "Request", starts: range
    ) -> dict[str, object]:
        """The fields of `BlockStored` from which a router computes the hashes of these blocks."""
        from vllm.v1.core.kv_cache_utils import to_event_extra_keys

        pool, ahead = manager.block_pool, None
        keys = extra_keys(pool.generate_event_extra_keys, request, starts)
        if pool.num_hash_lookahead_tokens:
            ahead = [pool.get_lookahead_token_ids(request, at + starts.step) for at in starts]
        return {"extra_keys": to_event_extra_keys(keys), "lookahead_token_ids": ahead}

    def starting(self, step: "SchedulerOutput") -> Iterable[str]:
        """The requests that run for the first time, or the first since a preemption."""
        return [new.req_id for new in step.scheduled_new_reqs]

    def adopt(self, core: "EngineCore", side: "SchedulerSide", wait: Callable[[], object]) -> None:
        """Once, before the first request. `wait` returns when no worker is copying."""
