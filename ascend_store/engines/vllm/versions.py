"""All that differs between vLLM's versions. The other files are written for the newest.

`Release` is 0.35, and `Release023` fills in what 0.23 lacks. To drop 0.23, delete that class,
what follows it, and its mentions above.
"""

import functools
import inspect
import os
import pkgutil
import re
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

from ascend_store.core.errors import UnsupportedError
from ascend_store.engines.vllm.patching import Call, caller, wrap

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig
    from vllm.lora.request import LoRARequest
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec
    from vllm.v1.request import Request

    from ascend_store.engines.vllm.scheduler_side import SchedulerSide

_TESTED = "0.23 and 0.35"

_BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"
_CONNECTOR = f"{_BASE}:KVConnectorBase_V1"
_CORE = "vllm.v1.engine.core:EngineCore"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_STEP = "vllm.v1.core.sched.output:SchedulerOutput"
_REQUEST = "vllm.v1.request:Request"
_CACHE = "vllm.v1.kv_cache_interface"
_ALWAYS_NEEDED = (
    (_BASE, "KVConnectorWorkerMetadata SupportsHMA"),
    (_CONNECTOR, "on_new_request build_connector_worker_meta update_connector_output reset_cache"),
    (_CORE, "collective_rpc reset_prefix_cache reset_encoder_cache _reset_caches sleep post_step"),
    (_CORE, "resume_scheduler add_lora remove_lora abort_requests get_supported_tasks"),
    (f"{_CORE}Proc", "run_busy_loop _notify_idle_state_callbacks"),
    (_SCHEDULER, "recompute_kv_load_failures failed_recving_kv_req_ids kv_cache_manager"),
    (_SCHEDULER, "enable_kv_cache_events kv_event_publisher"),
    (_STEP, "preempted_req_ids"),
    (_REQUEST, "block_hashes mm_features"),
    ("vllm.v1.executor:Executor", "get_kv_connector_handshake_metadata"),
    ("vllm.v1.core.kv_cache_utils", "hash_block_tokens"),
)


@functools.cache
def release() -> "Release":
    """By the installed vLLM's interface, since forks and nightlies number themselves freely."""
    try:
        from vllm.v1 import kv_cache_interface
    except ImportError:
        return Release()
    return Release023() if hasattr(kv_cache_interface, "KVCacheGroupSpec") else Release()


def check_installed() -> list[str]:
    """A warning if the version is untested. Raises if its interface does not fit."""
    from vllm import __version__

    advice = f"The pool is tested on vLLM {_TESTED}"
    if missing := release().missing():
        raise UnsupportedError(
            f"the pool cannot work with vLLM {__version__}, which lacks {', '.join(missing)}. "
            + advice
        )
    if re.fullmatch(rf"{release().name}\.\d+(\.post\d+)?(\+.*)?", __version__):
        return []
    return [f"vLLM {__version__} is untested, and is treated as {release().name}. {advice}"]


def _has(path: str, name: str) -> bool:
    try:
        owner = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    constructor = getattr(inspect.unwrap(owner.__init__), "__code__", None)
    return hasattr(owner, name) or (constructor is not None and name in constructor.co_names)


def _extra_keys(generate: Call, request: "Request", starts: range) -> list[object]:
    every, next_medium = [], 0
    for start in starts:
        keys, next_medium = generate(request, start, start + starts.step, next_medium)
        every.append(keys)
    return every


class Release:
    name = "0.35"
    has_weight_versions = True
    needs: ClassVar[tuple[tuple[str, str], ...]] = (
        (_BASE, "KVConnectorTransferResults"),
        (_CONNECTOR, "get_transfer_results has_pending_push_work unregister_kv_caches"),
        (_CORE, "set_weight_version"),
        (_SCHEDULER, "_unreserve_parked _refresh_queued_workload"),
        (_STEP, "has_sync_kv_loads"),
        (_REQUEST, "num_in_flight_tokens skip_reading_external_kv shared_prefix_boundary"),
        (_REQUEST, "kv_hints"),
        (f"{_CACHE}:KVCacheConfig", "hash_block_size"),
        (f"{_CACHE}:KVCacheGroup", "manager_cls prefix_cacheable sliding_window_reach dcp_sharded"),
        (f"{_CACHE}:KVCacheGroup", "kv_cache_specs host_resident enable_kv_transfer"),
        ("vllm.config:VllmConfig", "num_hash_lookahead_tokens"),
        ("vllm.config:CacheConfig", "kv_cache_layout"),
        ("vllm.v1.metrics.cache_hit_source", "CacheHitSource"),
    )

    def missing(self) -> list[str]:
        """What the adapter relies on, and the installed vLLM does not have."""
        return [
            f"{path.replace(':', '.')}.{name}"
            for path, names in (*_ALWAYS_NEEDED, *self.needs)
            for name in names.split()
            if not _has(path, name)
        ]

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
        keys = _extra_keys(pool.generate_event_extra_keys, request, starts)
        if pool.num_hash_lookahead_tokens:
            ahead = [pool.get_lookahead_token_ids(request, at + starts.step) for at in starts]
        return {"extra_keys": to_event_extra_keys(keys), "lookahead_token_ids": ahead}

    def starting(self, step: "SchedulerOutput") -> Iterable[str]:
        """The requests that run for the first time, or the first since a preemption."""
        return [new.req_id for new in step.scheduled_new_reqs]

    def adopt(self, core: "EngineCore", side: "SchedulerSide", wait: Callable[[], object]) -> None:
        """Once, before the first request. `wait` returns when no worker is copying."""


class Release023(Release):
    name = "0.23"
    has_weight_versions = False
    needs = (
        (_CONNECTOR, "get_finished"),
        (_SCHEDULER, "skipped_waiting _select_waiting_queue_for_scheduling _inflight_prefills"),
        (_SCHEDULER, "finished_recving_kv_req_ids has_finished_requests"),
        (_REQUEST, "num_output_placeholders skip_reading_prefix_cache"),
        ("vllm.v1.core.sched.output:CachedRequestData", "resumed_req_ids"),
        (f"{_CACHE}:KVCacheConfig", "has_mamba_layers"),
        ("vllm.v1.core.kv_cache_utils", "resolve_kv_cache_block_sizes"),
        ("vllm.v1.kv_cache_spec_registry:KVCacheSpecRegistry", "get_manager_class"),
        ("vllm.v1.attention.backend:AttentionBackend", "get_kv_cache_block_dim"),
    )

    def get(self, owner: object, name: str) -> Any:
        return _STAND_INS[name](owner) if name in _STAND_INS else getattr(owner, name)

    def connector_base(self) -> type:
        """Without `SupportsHMA`, so that vLLM folds window layers into the full ones' group."""
        from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

        class Base(KVConnectorBase_V1):  # type: ignore[misc]  # untyped
            def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
                return None, set(self.take_ended_loads())  # `_Scheduling` sees to the failures

        return Base

    def on_lookup(self, check_settings: Callable[["KVTransferConfig"], None]) -> None:
        """No hook sees the config before the weights are loaded, but building it leads here."""
        from vllm.config import KVTransferConfig, VllmConfig

        if (config := caller(VllmConfig)) is None or (model := config.model_config) is None:
            return
        if model.is_hybrid or (model.is_attention_free and model.has_inner_state):
            raise _no_states(config)
        if (transfer := caller(KVTransferConfig, "kv_transfer_config")) is not None:
            check_settings(transfer)

    def why_no_hits(self, config: "VllmConfig") -> str:
        if getattr(config.cache_config, "calculate_kv_scales", False):
            return "with --calculate-kv-scales each engine scales its KV by its own first batch"
        return ""

    def cache_config(self, config: "VllmConfig", cache: "KVCacheConfig") -> "KVCacheConfig":
        from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes

        if cache.has_mamba_layers:
            raise _no_states(config)
        return SimpleNamespace(
            num_blocks=cache.num_blocks,
            hash_block_size=resolve_kv_cache_block_sizes(cache, config)[1],
            kv_cache_groups=[_group(config, group) for group in cache.kv_cache_groups],
        )

    def tensors(self, config: "VllmConfig", name: str, spec: "KVCacheSpec", cache: Any) -> object:
        if isinstance(cache, tuple | list) or cache.ndim < 4:  # vllm-ascend's, or MLA's
            return cache
        backend = config.compilation_config.static_forward_context[name].get_attn_backend()
        if backend.__name__ == "CPUAttentionBackend":
            return cache
        if cache.ndim == 4:  # tokens come before heads
            return cache.unsqueeze(1)
        sizes = spec.block_size, spec.num_kv_heads, spec.head_size
        blocks_at = backend.get_kv_cache_block_dim(*sizes, config.cache_config.cache_dtype)
        cache = cache.movedim(blocks_at, 0)
        is_plain = backend.__name__ in _PLAIN_BACKENDS and not spec.kv_quant_mode.is_nvfp4
        return _heads_second(cache) if is_plain else cache

    def hashes_are_random(self, config: "VllmConfig") -> bool:
        return "PYTHONHASHSEED" not in os.environ

    def block_hashes(self, request: "Request", lookahead: int) -> Sequence[bytes]:
        return _NextHashes(request.block_hashes) if lookahead else super().block_hashes(request, 0)

    def hashed_name(self, lora: "LoRARequest") -> tuple[str, str]:
        return lora.lora_name, ""

    def hashed_beside_tokens(
        self, manager: "KVCacheManager", request: "Request", starts: range
    ) -> dict[str, object]:
        from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

        return {"extra_keys": _extra_keys(generate_block_hash_extra_keys, request, starts)}

    def starting(self, step: "SchedulerOutput") -> Iterable[str]:
        return [*super().starting(step), *step.scheduled_cached_reqs.resumed_req_ids]

    def adopt(self, core: "EngineCore", side: "SchedulerSide", wait: Callable[[], object]) -> None:
        def sleep(call: Call, *args: object, **kwargs: object) -> object:
            wait()  # the workers are not told that their tensors are about to go
            return call(*args, **kwargs)

        wrap(core.model_executor, "sleep", sleep)
        _Scheduling(core.scheduler, side)


def _no_states(config: "VllmConfig") -> UnsupportedError:
    return UnsupportedError(
        f"on vLLM 0.23 the pool cannot serve {config.model_config.architecture}, which has Mamba "
        "or linear-attention layers: that version offers a connector none of their states, and "
        f"cannot recover such a model from a failed load. Use vLLM {Release.name}"
    )


def _lookahead(config: "VllmConfig") -> int:
    """A whole block, since a block is then named by the next one's hash."""
    drafts, parallel = config.speculative_config, config.parallel_config
    if drafts is None or not (drafts.use_eagle() or drafts.uses_draft_model()):
        return 0
    ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    return int(config.cache_config.block_size * ranks)


def _draft_model(worker: Any) -> object:
    runner = worker.model_runner
    drafter = getattr(runner, "drafter", None) or getattr(runner, "speculator", None)
    return getattr(drafter, "model", None)


def _layout(cache_config: object) -> str:
    """Keeps these pages from a later version's, whose kernels may order a block's bytes anew."""
    from vllm import envs

    return "of vLLM 0.23" + (", shuffled" if envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT else "")


_STAND_INS: dict[str, Callable[[Any], object]] = {
    "num_hash_lookahead_tokens": _lookahead,
    "kv_cache_layout": _layout,
    "kv_hints": lambda request: None,
    "hisparse_config": lambda attention: None,
    "video_pruning_method": lambda media: None,
    "enable_embedding_modules": lambda lora: None,
    "skip_reading_external_kv": lambda request: request.skip_reading_prefix_cache,
    # Chunks of a prefill in flight are not counted, but a save is ordered after them.
    "num_in_flight_tokens": lambda request: request.num_output_placeholders,
    "has_sync_kv_loads": lambda step: True,
    "sub_connectors": lambda parent: parent._connectors,
    "get_draft_model": lambda worker: functools.partial(_draft_model, worker),
    "_unreserve_parked": lambda scheduler: scheduler._inflight_prefills.discard,
    "_refresh_queued_workload": lambda scheduler: lambda request: None,
}
# Their caches hold what their shapes say. ROCm's kernels have byte orders of their own.
_PLAIN_BACKENDS = {"FlashAttentionBackend", "FlashInferBackend", "TritonAttentionBackend"}


def _heads_second(cache: Any) -> object:
    """From [blocks, K and V, tokens, heads, head size], whether tokens or heads lie outermost."""
    blocks, _, tokens, heads, size = cache.shape
    block, half, token, head, element = cache.stride()
    if head > token == size * element:
        return cache.as_strided((blocks, heads, 2, tokens * size), (block, head, half, element))
    if half == tokens * token:
        return cache.as_strided((blocks, heads, 2 * tokens, size), (block, head, token, element))
    return cache


def _group(config: "VllmConfig", group: Any) -> SimpleNamespace:
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
    from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry

    whole = group.kv_cache_spec
    by_layer = getattr(whole, "kv_cache_specs", {})  # if the layers differ in size
    specs = list(by_layer.values()) or [whole]
    manager = KVCacheSpecRegistry.get_manager_class(specs[0])
    if manager.__name__ == "CompressAttentionManager" and all(
        getattr(spec, "compress_ratio", 1) == 1 for spec in specs
    ):
        manager = FullAttentionManager  # vllm-ascend has that one for every MLA layer
    return SimpleNamespace(
        layer_names=group.layer_names,
        kv_cache_specs={name: by_layer.get(name, whole) for name in group.layer_names},
        manager_cls=manager,
        manager_config=SimpleNamespace(params=specs[0]),
        sliding_window_reach=(getattr(specs[0], "sliding_window", None) or 1) - 1,
        block_size=whole.block_size * config.parallel_config.prefill_context_parallel_size,
        dcp_sharded=True,
        prefix_cacheable=True,
        host_resident=False,
        enable_kv_transfer=True,
    )


class _NextHashes(Sequence[bytes]):
    """A drafter's KV for a block rests on the token after it, which only the next hash covers."""

    def __init__(self, hashes: Sequence[bytes]) -> None:
        self._hashes = hashes

    def __len__(self) -> int:
        return max(0, len(self._hashes) - 1)

    def __getitem__(self, index: Any) -> Any:
        at = range(1, len(self._hashes))[index]
        return [self._hashes[i] for i in at] if isinstance(at, range) else self._hashes[at]


class _Scheduling:
    """What later schedulers do for a connector."""

    def __init__(self, scheduler: Any, side: "SchedulerSide") -> None:
        self._scheduler, self._side = scheduler, side
        wrap(scheduler, "has_finished_requests", self._keep_stepping)
        wrap(scheduler, "schedule", self._schedule)
        wrap(scheduler, "_select_waiting_queue_for_scheduling", self._select_queue)
        wrap(scheduler, "update_from_output", self._update)

    def _keep_stepping(self, call: Call) -> bool:
        """An idle engine would otherwise leave its last saves unsent, and their blocks held."""
        return call() or self._side.store.ledger.num_held_blocks > 0

    def _schedule(self, call: Call, *args: object, **kwargs: object) -> object:
        """vLLM stops at the first request that lacks room, though a loaded one behind it has the
        blocks that it waits for. So those without blocks go back to the ordinary queue.
        """
        scheduler = self._scheduler
        if self._side.loaded and (
            empty := [
                request
                for request in scheduler.skipped_waiting
                if request.status.name in ("WAITING", "PREEMPTED")
                and not request.num_computed_tokens
            ]
        ):
            scheduler.skipped_waiting.remove_requests(empty)
            for request in reversed(empty):
                scheduler.waiting.prepend_request(request)
        return call(*args, **kwargs)

    def _select_queue(self, call: Call) -> object:
        """The same holds for a request of higher priority."""
        return (self._side.loaded and self._scheduler.skipped_waiting) or call()

    def _update(self, call: Call, *args: object, **kwargs: object) -> object:
        outputs = call(*args, **kwargs)
        self._undo_failed_loads(outputs)
        for batch in outputs.values():
            if batch.outputs and batch.scheduler_stats is not None:  # `LLM` would drop the rest
                self._add_counts(batch.scheduler_stats)
        return outputs

    def _undo_failed_loads(self, outputs: dict[int, Any]) -> None:
        """A worker could only name the blocks that failed, and vLLM would go on from the first of
        them, even where the window before it was never loaded.
        """
        from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
        from vllm.v1.request import RequestStatus

        scheduler = self._scheduler
        for request_id in list(scheduler.finished_recving_kv_req_ids):
            request = scheduler.requests[request_id]
            if request not in self._side.loaded or not self._side.store.load_failed(request_id):
                continue
            if scheduler.recompute_kv_load_failures:
                request.num_computed_tokens = 0
                scheduler.failed_recving_kv_req_ids.add(request_id)
            else:
                scheduler.finish_requests(request_id, RequestStatus.FINISHED_ERROR)
                last = EngineCoreOutput(request_id, [], finish_reason=request.get_finished_reason())
                outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(last)

    def _add_counts(self, stats: Any) -> None:
        """vLLM asks the scheduler's side for them only when the workers have sent some."""
        if not self._scheduler.has_unfinished_requests():
            self._side.next_count = 0.0
        if stats.kv_connector_stats or not (
            ours := self._scheduler.connector.get_kv_connector_stats()
        ):
            return
        # In one process, the metrics fail on a MultiConnector's unless they look as if decoded.
        stats.kv_connector_stats = {
            name: value if isinstance(value, int) else {"data": value.data}
            for name, value in ours.data.items()
        }
