"""vLLM 0.36, in those points where another version differs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol
from weakref import WeakSet

from ascend_store.engines.installed import Needs
from ascend_store.engines.patching import Call, Patcher
from ascend_store.engines.vllm.versions import interface
from ascend_store.engines.vllm.versions.interface import Ability
from ascend_store.scheduler.store_scheduler import StoreScheduler

if TYPE_CHECKING:
    import torch
    from vllm.config import KVTransferConfig, VllmConfig
    from vllm.lora.request import LoRARequest
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec
    from vllm.v1.request import Request

Checkpoints = Mapping[int, Mapping[str, tuple[int, int]]]
"""By vLLM's group number and request id: after how many of a step's tokens the step writes a
Mamba state to a block that is in no table, and that block's id.
"""


class SchedulerSide(Protocol):
    """What a release's patches need from `ConnectorScheduler`, which documents these members."""

    store: StoreScheduler
    loaded: "WeakSet[Request]"

    def run_schedule(self, schedule: Call, *args: object, **kwargs: object) -> object: ...
    def wait_for_copies(self) -> None: ...
    def on_request_dropped(self, request_id: str) -> None: ...
    def make_counts_due(self) -> None: ...


def extra_keys(generate: Call, request: "Request", starts: range) -> list[object]:
    every, next_medium = [], 0
    for start in starts:
        keys, next_medium = generate(request, start, start + starts.step, next_medium)
        every.append(keys)
    return every


class VllmCompat:
    """The operations that differ between releases. Older releases override them."""

    name = "0.36"
    hash_scheme = "vllm-0.35"
    """The name of its block hashes in `core.hashing`, which is that of the first such release."""
    needs: ClassVar[Needs] = (*interface.SINCE_0_35, *interface.SINCE_0_36)
    optional: ClassVar[Mapping[Ability, Needs]] = interface.OPTIONAL_SINCE_0_35 | {
        Ability.STATES_ACROSS_TP_SIZES: (
            *interface.MAMBA_STATES,
            (f"{interface.CACHE}:MambaSpec", "split_states(cache)"),
        ),
    }
    """What each ability needs beyond `interface.OPTIONAL`. One that is not here is unavailable."""

    caching_methods: ClassVar[Sequence[str]] = (
        "BlockPool.cache_full_blocks",
        "BlockPool.cache_partial_block",
    )
    """The methods of `BlockPool` through which a request's blocks enter the prefix cache."""

    def lookahead_tokens(self, config: "VllmConfig") -> int:
        """Return how many tokens after a block its hash covers, for the sake of a drafter."""
        return int(config.num_hash_lookahead_tokens)

    def kv_cache_layout(self, config: "VllmConfig") -> object:
        """Return the order of the dimensions of the cache, for the namespace."""
        return config.cache_config.kv_cache_layout

    def has_extensible_cache(self, config: "VllmConfig") -> bool:
        """Return whether the cache tensors may span addresses with no memory behind them."""
        return bool(config.cache_config.enable_extensible_kv_cache)

    def uses_hisparse(self, config: "VllmConfig") -> bool:
        """Return whether HiSparse keeps a part of the KV in host memory."""
        return config.attention_config.hisparse_config is not None

    def video_pruning_method(self, media_config: Any) -> object:
        """Return how video tokens are pruned, for the namespace."""
        return media_config.video_pruning_method

    def lora_embedding_modules(self, lora_config: Any) -> object:
        """Return whether LoRA adapters apply to embeddings, for their fingerprints."""
        return lora_config.enable_embedding_modules

    def kv_hints(self, request: "Request") -> Any:
        """Return the request's `KvHintsEnvelope`, or None."""
        return request.kv_hints

    def skips_external_kv(self, request: "Request") -> bool:
        """Return whether the request must not load KV from a connector."""
        return bool(request.skip_reading_external_kv)

    def num_in_flight_tokens(self, request: "Request") -> int:
        """Return how many of the request's computed tokens are in steps that have not ended."""
        return int(request.num_in_flight_tokens)

    def may_have_sync_loads(self, step: "SchedulerOutput") -> bool:
        """Return whether another connector may load KV within this step."""
        return bool(step.has_sync_kv_loads)

    def child_connectors(self, connector: object) -> Sequence[Any] | None:
        """Return a MultiConnector's children, or None for any other connector."""
        return getattr(connector, "sub_connectors", None)

    def unreserve_blocks(self, scheduler: Any, request: "Request") -> None:
        """Make vLLM stop reserving blocks for a request whose load was undone."""
        scheduler._unreserve_parked(request)

    def refresh_queued_workload(self, scheduler: Any, request: "Request") -> None:
        """Make vLLM recount the request's uncomputed tokens."""
        scheduler._refresh_queued_workload(request)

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

    def on_lookup(
        self, config: "VllmConfig", check_settings: Callable[["KVTransferConfig"], None]
    ) -> None:
        """Check the config, if this release has no later hook before it loads the weights."""

    def why_no_hits(self, config: "VllmConfig") -> str:
        return ""

    def cache_config(self, config: "VllmConfig", cache: "KVCacheConfig") -> "KVCacheConfig":
        return cache

    def tensors(self, config: "VllmConfig", name: str, spec: "KVCacheSpec", cache: Any) -> object:
        """Return a layer's cache with blocks first. If it has four dimensions, heads come
        second.
        """
        return cache

    def draft_model(self, worker: Any) -> "torch.nn.Module | None":
        """Return the drafter's model on this rank, if it has one."""
        has_drafter = worker.vllm_config.speculative_config is not None
        model: torch.nn.Module | None = worker.get_draft_model() if has_drafter else None
        return model

    def split_states(self, spec: "KVCacheSpec", pages: "torch.Tensor") -> list["torch.Tensor"]:
        """Return a view of each of a Mamba layer's states within its pages of bytes."""
        return list(spec.split_states(pages))

    def block_hashes(self, request: "Request", lookahead: int) -> Sequence[bytes]:
        hashes: Sequence[bytes] = request.block_hashes
        return hashes

    def hashed_name(self, lora: "LoRARequest") -> tuple[str, str]:
        """Return the values that identify a LoRA adapter in vLLM's own prefix cache."""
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

    def clear_failed_load(self, request: "Request") -> None:
        """Let the connector defer this request again.

        After a failed load, vLLM takes any answer for the request as a miss, even "not yet".

        The store scheduler itself offers such a request no second load. Earlier releases never
        read this flag.
        """
        request.has_failed_kv_load = False

    def detached_checkpoints(self, step: "SchedulerOutput") -> "Checkpoints | None":
        """Return the Mamba states that the step's kernels export from the middle of a prefill.

        Earlier releases keep those in the request's block table.
        """
        return getattr(step, "mamba_prefill_checkpoints", None)

    def starting(self, step: "SchedulerOutput") -> Iterable[str]:
        """Return the requests that run for the first time, or the first since a preemption."""
        return [new.req_id for new in step.scheduled_new_reqs]

    def patch_engine(
        self,
        core: "EngineCore",
        connector: SchedulerSide,
        patcher: Patcher,
        is_only_connector: bool,
    ) -> None:
        """Patch the scheduler as this release needs. Call this once, before the first request."""
        scheduler = core.scheduler
        patcher.wrap(scheduler, "Scheduler.schedule", connector.run_schedule)
        if is_only_connector:
            # vLLM frees blocks late in case a load overtakes a step, and then cannot reset while a
            # step is in flight. The pool's loads wait for the steps before them.
            patcher.assign(scheduler, "Scheduler.defer_block_free", False)
        if scheduler.recompute_kv_load_failures or connector.store.reserve_hits:
            return

        def handle_failed_loads(call: Call, request_ids: set[str]) -> set[str]:
            """Recompute the pool's failed loads, and leave the others to the engine's policy."""
            ours = {
                each for each in request_ids if scheduler.requests.get(each) in connector.loaded
            }
            patcher.assign(scheduler, "Scheduler.recompute_kv_load_failures", True)
            try:
                call(ours)
            finally:
                patcher.assign(scheduler, "Scheduler.recompute_kv_load_failures", False)
            return set(call(request_ids - ours))

        patcher.wrap(scheduler, "Scheduler._handle_failed_recving", handle_failed_loads)

    def patch_worker(self) -> None:
        """Patch the worker that is building its connector, as this release needs."""
