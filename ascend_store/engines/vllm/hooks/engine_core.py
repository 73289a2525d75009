"""Observes what vLLM does not report to a connector: weight changes, resets, sleep and pauses.

Only the `EngineCore` instance that runs this connector is wrapped. In each wrapper, `call` is
vLLM's original method.
"""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from ascend_store.core.errors import UnsupportedError
from ascend_store.engines.patching import Call, Patcher, caller
from ascend_store.engines.vllm.scheduler import ConnectorScheduler
from ascend_store.engines.vllm.versions import Ability, has

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.engine.core import EngineCore

_WEIGHT_UPDATE_RPCS = {"reload_weights", "reset_weights", "update_weights", "finish_weight_update"}
_WEIGHT_UPDATE_RPCS |= {"start_weight_update", "start_draft_weight_update"}
_READ_ONLY_RPCS = {"has_incomplete_weight_update", "synchronize_device"}


def on_handshake(patcher: Patcher, callback: Callable[["EngineCore"], None]) -> None:
    """Call `callback` with the `EngineCore` that is building this connector, at its handshake.

    The workers have registered their KV caches by then.
    """
    from vllm.v1.engine.core import EngineCore

    # vLLM gives a connector neither its engine core nor its executor, and has no registry of them.
    if (core := caller(EngineCore)) is None:
        raise UnsupportedError("the pool's connector works only in a scheduler of an EngineCore")

    def handshake(call: Call, *args: object, **kwargs: object) -> object:
        callback(core)
        return call(*args, **kwargs)

    patcher.wrap(core.model_executor, "Executor.get_kv_connector_handshake_metadata", handshake)


class EngineCoreHooks:
    """Wraps the methods through which an engine is reset, paused or given new weights.

    `in_process` is true for an `LLM` whose engine core runs in the caller's own process.
    """

    def __init__(
        self, core: "EngineCore", connector: ConnectorScheduler, patcher: Patcher, in_process: bool
    ) -> None:
        self._core, self._connector, self._patcher = core, connector, patcher
        self._store, self._namespaces = connector.store, connector.namespaces
        self._weights = connector.namespaces.weights
        self._weight_checks, self._in_process = connector.weight_checks, in_process
        self.pausing = False
        """Whether vLLM is resetting its caches as a part of a pause. The connector's `reset_cache`
        then keeps the namespace, instead of moving to a private one.
        """

        patcher.wrap(core, "EngineCore.collective_rpc", self._collective_rpc)
        patcher.wrap(core, "EngineCore.reset_prefix_cache", self._reset_prefix_cache)
        patcher.wrap(core, "EngineCore.reset_encoder_cache", self._reset_encoder_cache)
        patcher.wrap(core, "EngineCore._reset_caches", self._reset_for_pause)
        patcher.wrap(core, "EngineCore.sleep", self._sleep)
        patcher.wrap(core, "EngineCore.resume_scheduler", self._resume)
        if has(Ability.ADAPTERS):
            patcher.wrap(core, "EngineCore.add_lora", self._add_lora)
            patcher.wrap(core, "EngineCore.remove_lora", self._remove_lora)
        if has(Ability.WEIGHT_VERSIONS):
            patcher.wrap(core, "EngineCore.set_weight_version", self._set_weight_version)
        if in_process:
            self._watch_local_model()
            patcher.wrap(core, "EngineCore.abort_requests", self._abort_requests)
        if in_process or connector.may_sleep:
            patcher.wrap(core, "EngineCore.post_step", self._post_step)

    def _watch_local_model(self) -> None:
        """Wrap the model's `load_weights`, so that a call stops the use of the pool until the
        weights are hashed again. A trainer in the engine's own process may call that method
        directly.
        """

        def load_weights(call: Call, *args: object, **kwargs: object) -> object:
            self._weight_checks.mark_unverified()
            return call(*args, **kwargs)

        if (worker := getattr(self._core.model_executor, "driver_worker", None)) is not None:
            model = worker.get_model()
            if hasattr(model, "load_weights"):
                self._patcher.wrap(model, "Module.load_weights", load_weights)

    def _post_step(self, call: Call, *args: object, **kwargs: object) -> object:
        result = call(*args, **kwargs)
        if self._connector.may_sleep and (seconds := self._connector.idle_seconds()):
            self._sleep_until_request(seconds)
        if self._in_process:
            self._drain_if_idle()
        return result

    def _abort_requests(self, call: Call, *args: object, **kwargs: object) -> object:
        result = call(*args, **kwargs)
        self._drain_if_idle()
        return result

    def _sleep_until_request(self, seconds: float) -> None:
        """Sleep for `seconds`, or until a request arrives.

        While all requests wait for a prefill engine, vLLM would otherwise step every millisecond.
        """
        if self._in_process:
            time.sleep(seconds)
            return
        queue = self._core.input_queue
        with queue.not_empty:  # A new request ends the wait, and stays in the queue.
            if not queue.queue:
                queue.not_empty.wait(seconds)

    def _drain_if_idle(self) -> None:
        """If no request is unfinished, complete the remaining saves now. An engine that runs in its
        caller's process is not stepped after its last token, so no later step would complete them.
        """
        if not self._core.scheduler.has_unfinished_requests():
            self._connector.drain_saves()

    def _reset_prefix_cache(
        self, call: Call, reset_running_requests: bool = False, *args: object, **kwargs: object
    ) -> bool:
        self._connector.drain_saves()  # vLLM refuses to reset while any block is held
        if reset_running_requests:
            self._connector.preempt_loads()
        if was_reset := bool(call(reset_running_requests, *args, **kwargs)):
            self._namespaces.stale_caches.prefix_cache_was_reset()
            self._namespaces.adapters.prefix_cache_was_reset()
            # Some routers treat vLLM's AllBlocksCleared event as clearing every medium.
            self._store.withdraw_pages()
        return was_reset

    def _reset_encoder_cache(self, call: Call, *args: object, **kwargs: object) -> object:
        result = call(*args, **kwargs)
        self._namespaces.stale_caches.on_encoder_cache_reset()
        return result

    def _reset_for_pause(self, call: Call, *args: object, **kwargs: object) -> object:
        """Run vLLM's cache reset for a pause, with `self.pausing` set in the meantime.

        The connector's `reset_cache` has no other way to distinguish a pause from an explicit
        reset.
        """
        self.pausing = True
        try:
            return call(*args, **kwargs)
        finally:
            self.pausing = False

    def _sleep(self, call: Call, level: int = 1, *args: object, **kwargs: object) -> object:
        self._weight_checks.before_change(is_falling_asleep=True)
        self._weight_checks.is_in_deep_sleep = level == 2
        return call(level, *args, **kwargs)

    def _resume(self, call: Call, *args: object, **kwargs: object) -> object:
        self._weight_checks.mark_unverified()
        return call(*args, **kwargs)

    def _collective_rpc(
        self,
        call: Call,
        method: object,
        timeout: float | None = None,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
        *other_args: object,
        **other_kwargs: object,
    ) -> object:
        """Run vLLM's `collective_rpc`, after preparing for what the RPC may do to the weights.

        A weight update moves the engine to a private namespace. Any RPC that is not known to be
        read-only pauses sharing until the weights have been hashed again.
        """
        name = method if isinstance(method, str) else ""
        # A level 2 sleep discards the weights, and a plain `reload_weights` restores them.
        restores_after_sleep = (
            self._weight_checks.is_in_deep_sleep
            and name == "reload_weights"
            and not args
            and not kwargs
        )
        if name in _WEIGHT_UPDATE_RPCS and not restores_after_sleep:
            self._weight_checks.cancel()
            self._namespaces.use_private_namespace(f"the weights are being updated ({name})")
        if name not in _READ_ONLY_RPCS:  # a worker extension can do anything
            self._weight_checks.mark_unverified()
        return call(method, timeout, args, kwargs, *other_args, **other_kwargs)

    def _set_weight_version(
        self, call: Call, weight_version: str, *args: object, **kwargs: object
    ) -> object:
        result = call(weight_version, *args, **kwargs)
        self._weight_checks.mark_unverified()
        self._weights.set_version(weight_version)
        return result

    def _add_lora(
        self, call: Call, lora_request: "LoRARequest", *args: object, **kwargs: object
    ) -> object:
        started_ns = time.time_ns()
        added = call(lora_request, *args, **kwargs)
        if lora_request.load_inplace:
            self._connector.drop_adapter(lora_request.lora_int_id)
        self._namespaces.adapters.loaded(lora_request, started_ns)
        return added

    def _remove_lora(self, call: Call, lora_id: int, *args: object, **kwargs: object) -> object:
        self._connector.drop_adapter(lora_id)
        return call(lora_id, *args, **kwargs)
