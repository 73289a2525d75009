"""Lets the connector run at start-up and while the engine is idle, where vLLM has no hook."""

import threading
import time
from typing import TYPE_CHECKING

from ascend_store.engines.patching import Call, Patcher
from ascend_store.engines.vllm.scheduler import ConnectorScheduler

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

_IDLE_TICK_S = 0.25


class IdleHooks:
    """Announces the namespace at start-up, and keeps an idle server in contact with its node."""

    def __init__(
        self, core: "EngineCore", connector: ConnectorScheduler, patcher: Patcher, in_process: bool
    ) -> None:
        self._core, self._connector = core, connector
        self._is_idle = threading.Event()
        # vLLM seeds its hashes after the handshake. These are the first calls that follow.
        if in_process:
            patcher.wrap(core, "EngineCore.get_supported_tasks", self._announce_namespace)
        else:
            patcher.wrap(core, "EngineCoreProc.run_busy_loop", self._run_busy_loop)
            patcher.wrap(core, "EngineCoreProc._notify_idle_state_callbacks", self._on_idle)

    def _announce_namespace(self, call: Call, *args: object, **kwargs: object) -> object:
        self._connector.namespaces.namespace()
        return call(*args, **kwargs)

    def _run_busy_loop(self, call: Call, *args: object, **kwargs: object) -> object:
        stopped = threading.Event()
        threading.Thread(
            target=self._wake_periodically, args=(stopped,), name="pool-tick", daemon=True
        ).start()
        try:
            return self._announce_namespace(call, *args, **kwargs)
        finally:
            stopped.set()

    def _wake_periodically(self, stopped: threading.Event) -> None:
        """Wake the engine, which blocks on its input queue while idle.

        This thread does nothing else. The engine's own thread then runs `_on_idle`.
        """
        from vllm.v1.engine import EngineCoreRequestType

        while not stopped.wait(_IDLE_TICK_S):
            if self._is_idle.is_set():
                self._is_idle.clear()
                self._core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))

    def _on_idle(self, call: Call, *args: object, **kwargs: object) -> None:
        call(*args, **kwargs)
        self._connector.on_idle()
        self._publish_kv_events()
        self._is_idle.set()

    def _publish_kv_events(self) -> None:
        """Publish the pending KV events, which vLLM itself does only after a step."""
        from vllm.distributed.kv_events import KVEventBatch

        scheduler = self._core.scheduler
        if self._connector.features.publishes_events and (
            events := [*scheduler.kv_cache_manager.take_events(), *self._connector.take_events()]
        ):
            scheduler.kv_event_publisher.publish(KVEventBatch(ts=time.time(), events=events))
