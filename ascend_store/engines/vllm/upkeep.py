"""What the connector does outside vLLM's hooks: at start-up, between steps, and while idle."""

import logging
import threading
import time
from typing import TYPE_CHECKING

from ascend_store.engines.patching import Call, wrap
from ascend_store.engines.vllm.scheduler_side import SchedulerSide

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

logger = logging.getLogger(__name__)

_IDLE_TICK_S = 0.25
LULL_TIMEOUT_S = 30.0
"""How long an engine waits for a moment without running requests, to reset its prefix cache."""
_RETRY_S = 1.0


class Upkeep:
    def __init__(
        self, core: "EngineCore", side: SchedulerSide, in_process: bool, is_alone: bool
    ) -> None:
        """`is_alone` if no other connector holds blocks, which would fail a forced reset."""
        self._core, self._side, self._may_preempt = core, side, is_alone
        self._own_caches = side.scopes.own_caches
        self._waiting_since: float | None = None
        self._next_try = 0.0
        self._is_idle = threading.Event()
        wrap(core, "post_step", self._post_step)
        # vLLM seeds its hashes after the handshake. These are the first calls that follow.
        if in_process:
            wrap(core, "get_supported_tasks", self._introduce)
        else:
            wrap(core, "run_busy_loop", self._run)
            wrap(core, "_notify_idle_state_callbacks", self._idle)

    def _introduce(self, call: Call, *args: object, **kwargs: object) -> object:
        self._side.scopes.namespace()
        return call(*args, **kwargs)

    def _run(self, call: Call, *args: object, **kwargs: object) -> object:
        stopped = threading.Event()
        threading.Thread(target=self._tick, args=(stopped,), name="pool-tick", daemon=True).start()
        try:
            return self._introduce(call, *args, **kwargs)
        finally:
            stopped.set()

    def _tick(self, stopped: threading.Event) -> None:
        """An idle engine blocks on its queue. This only wakes it: its own thread does the work."""
        from vllm.v1.engine import EngineCoreRequestType

        while not stopped.wait(_IDLE_TICK_S):
            if self._is_idle.is_set():
                self._is_idle.clear()
                self._core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))

    def _idle(self, call: Call, *args: object, **kwargs: object) -> None:
        call(*args, **kwargs)
        self._side.keep_in_touch()
        self._reset_if_invalidated(may_preempt=False)
        self._publish()
        self._is_idle.set()

    def _publish(self) -> None:
        from vllm.distributed.kv_events import KVEventBatch

        scheduler = self._core.scheduler
        if self._side.events is not None and (
            events := [*scheduler.kv_cache_manager.take_events(), *self._side.take_events()]
        ):
            scheduler.kv_event_publisher.publish(KVEventBatch(ts=time.time(), events=events))

    def _post_step(self, call: Call, *args: object, **kwargs: object) -> None:
        call(*args, **kwargs)
        self._reset_if_invalidated(self._may_preempt)

    def _reset_if_invalidated(self, may_preempt: bool) -> None:
        """Until then, no request that hits the engine's own cache is saved."""
        if not self._own_caches.has_invalidated_kv:
            self._waiting_since = None
            return
        now = time.monotonic()
        self._waiting_since = self._waiting_since or now
        is_busy = bool(self._core.scheduler.running or self._side.store.ledger.num_loads)
        is_overdue = may_preempt and now >= self._waiting_since + LULL_TIMEOUT_S
        if now < self._next_try or (is_busy and not is_overdue):
            return
        try:
            was_reset = self._core.reset_prefix_cache(reset_running_requests=is_busy)
        except RuntimeError as error:  # such as a streaming session's blocks
            logger.warning("the prefix cache will be reset only when no request runs: %s", error)
            was_reset = self._may_preempt = False
        if was_reset:
            self._waiting_since = None
        else:
            self._next_try = now + _RETRY_S
