"""What vLLM does not tell a connector: changes of weights, resets, and an engine that stops.

This wraps methods of the one `EngineCore` that runs our connector.
"""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ascend_store.core.errors import UnsupportedError
from ascend_store.engines.patching import Call, caller, wrap
from ascend_store.engines.vllm import worker
from ascend_store.engines.vllm.identity.weight_checks import WeightChecks
from ascend_store.engines.vllm.scheduler import ConnectorScheduler
from ascend_store.engines.vllm.versions import Ability, has, release

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.engine.core import EngineCore

_UPDATES = {"reload_weights", "reset_weights", "update_weights", "finish_weight_update"}
_UPDATES |= {"start_weight_update", "start_draft_weight_update"}
_HARMLESS = {"has_incomplete_weight_update", "synchronize_device"}


def on_handshake(callback: Callable[["EngineCore"], None]) -> None:
    """Give `callback` the engine that is building this connector, once its workers are ready."""
    from vllm.v1.engine.core import EngineCore

    if (core := caller(EngineCore)) is None:
        raise UnsupportedError("the pool's connector works only in a scheduler of an EngineCore")

    def handshake(call: Call, *args: object, **kwargs: object) -> object:
        callback(core)
        return call(*args, **kwargs)

    wrap(core.model_executor, "get_kv_connector_handshake_metadata", handshake)


class EngineCoreHooks:
    def __init__(
        self, core: "EngineCore", side: ConnectorScheduler, position: int, in_process: bool
    ) -> None:
        self._core, self._side, self._position = core, side, position
        self._store, self._scopes, self._weights = side.store, side.scopes, side.scopes.weights
        self.pausing = False
        self._slept, self._in_process = False, in_process
        side.check_weights = self._check_weights
        side.unreserve = release().get(core.scheduler, "_unreserve_parked")
        side.undo_load = self._undo_load
        release().adopt(core, side, self._wait_for_copies)
        self._checks = WeightChecks(
            side.scopes,
            rpc=lambda function, *args: self._rpc(function, position, *args),
            has_requests=self._has_requests,
        )
        side.poll_digests = self._checks.poll

        wrap(core, "collective_rpc", self._collective_rpc)
        wrap(core, "reset_prefix_cache", self._reset_prefix_cache)
        wrap(core, "reset_encoder_cache", self._reset_encoder_cache)
        wrap(core, "_reset_caches", self._reset_for_pause)
        wrap(core, "sleep", self._sleep)
        wrap(core, "resume_scheduler", self._resume)
        if has(Ability.ADAPTERS):
            wrap(core, "add_lora", self._add_lora)
            wrap(core, "remove_lora", self._remove_lora)
        if has(Ability.WEIGHT_VERSIONS):
            wrap(core, "set_weight_version", self._set_weight_version)
        if in_process:
            self._watch_local_model()
            wrap(core, "post_step", self._drain_if_last)
            wrap(core, "abort_requests", self._drain_if_last)

    def _rpc(self, function: Call, *args: object) -> list[Any]:
        return list(self._core.model_executor.collective_rpc(function, args=args))

    def _has_requests(self) -> bool:
        """Return whether a request is under way, or waits in the queue of a server's engine."""
        from vllm.v1.engine import EngineCoreRequestType

        queued = () if self._in_process else tuple(self._core.input_queue.queue)
        is_queued = any(kind is EngineCoreRequestType.ADD for kind, _ in queued)
        return is_queued or bool(self._core.scheduler.has_unfinished_requests())

    def _check_weights(self) -> None:
        """Only where the engine is about to use its weights: in mid-update they may be gone."""
        if self._checks.is_due and not self._core.model_executor.is_sleeping:
            self._slept = False
            self._checks.start()
        self._checks.poll()

    def _watch_local_model(self) -> None:
        """A trainer in this process can load weights into the model with no call to the engine."""

        def load_weights(call: Call, *args: object, **kwargs: object) -> object:
            self._checks.doubt()
            return call(*args, **kwargs)

        if (worker := getattr(self._core.model_executor, "driver_worker", None)) is not None:
            model = worker.get_model()
            if hasattr(model, "load_weights"):
                wrap(model, "load_weights", load_weights)

    def _drain(self) -> None:
        """End the saves now, and hold none of the engine's blocks."""
        store = self._store
        if store.ledger.num_held_blocks:
            arguments = (self._position, store.take_jobs(), store.ledger.last_job_id)
            for outcomes in self._rpc(worker.rpc_drain, *arguments):
                store.settle(outcomes)
        store.release_blocks()

    def _wait_for_copies(self) -> None:
        self._rpc(worker.rpc_wait_for_copies, self._position)

    def _drain_if_last(self, call: Call, *args: object, **kwargs: object) -> object:
        """In the caller's process, nobody steps the engine after its last token."""
        result = call(*args, **kwargs)
        if not self._core.scheduler.has_unfinished_requests():
            self._drain()
        return result

    def _reset_prefix_cache(
        self, call: Call, reset_running_requests: bool = False, *args: object, **kwargs: object
    ) -> bool:
        self._drain()  # vLLM refuses to reset while any block is held
        if reset_running_requests:
            self._preempt_loads()
        if was_reset := bool(call(reset_running_requests, *args, **kwargs)):
            self._scopes.own_caches.prefix_cache_was_reset()
            self._scopes.adapters.prefix_cache_was_reset()
            self._store.withdraw_pages()  # some routers take vLLM's event to clear every medium
        return was_reset

    def _preempt_loads(self) -> None:
        """vLLM preempts only running requests for a reset, and raises if one is loading.

        So wait for the copies, and put those requests where a failed load would have put them.
        """
        scheduler = self._core.scheduler
        requests = [r for r in self._side.loaded if scheduler.requests.get(r.request_id) is r]
        if requests:
            self._wait_for_copies()
        for request in requests:
            self._undo_load(request)

    def _undo_load(self, request: Any) -> None:
        """Its copies have ended."""
        scheduler = self._core.scheduler
        scheduler.kv_cache_manager.free(request)
        request.num_computed_tokens = 0
        release().get(scheduler, "_refresh_queued_workload")(request)
        if request.status.name == "WAITING_FOR_REMOTE_KVS":
            scheduler.failed_recving_kv_req_ids.add(request.request_id)

    def _reset_encoder_cache(self, call: Call, *args: object, **kwargs: object) -> object:
        result = call(*args, **kwargs)
        self._scopes.own_caches.encoder_cache_was_reset()
        return result

    def _reset_for_pause(self, call: Call, *args: object, **kwargs: object) -> object:
        """The connector gets the same call for this as for a reset that the user asked for."""
        self.pausing = True
        try:
            return call(*args, **kwargs)
        finally:
            self.pausing = False

    def _sleep(self, call: Call, level: int = 1, *args: object, **kwargs: object) -> object:
        self._checks.before_change(is_falling_asleep=True)
        self._slept = level == 2
        return call(level, *args, **kwargs)

    def _resume(self, call: Call, *args: object, **kwargs: object) -> object:
        self._checks.doubt()
        return call(*args, **kwargs)

    def _collective_rpc(
        self,
        call: Call,
        method: object,
        timeout: float | None = None,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
        *more: object,
        **named: object,
    ) -> object:
        name = method if isinstance(method, str) else ""
        # A deep sleep discards the weights, and this is how they come back.
        restores = self._slept and name == "reload_weights" and not args and not kwargs
        if name in _UPDATES and not restores:
            self._checks.cancel()
            self._scopes.leave_namespace(f"the weights are being updated ({name})")
        if name not in _HARMLESS:  # a worker extension can do anything
            self._checks.doubt()
        return call(method, timeout, args, kwargs, *more, **named)

    def _set_weight_version(
        self, call: Call, weight_version: str, *args: object, **kwargs: object
    ) -> object:
        result = call(weight_version, *args, **kwargs)
        self._checks.doubt()
        self._weights.set_version(weight_version)
        return result

    def _add_lora(
        self, call: Call, lora_request: "LoRARequest", *args: object, **kwargs: object
    ) -> object:
        started_ns = time.time_ns()
        added = call(lora_request, *args, **kwargs)
        if lora_request.load_inplace:
            self._side.drop_adapter(lora_request.lora_int_id)
        self._scopes.adapters.loaded(lora_request, started_ns)
        return added

    def _remove_lora(self, call: Call, lora_id: int, *args: object, **kwargs: object) -> object:
        self._side.drop_adapter(lora_id)
        return call(lora_id, *args, **kwargs)
