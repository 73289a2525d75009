"""Applies the patches of `hooks.PATCHES` to one SGLang scheduler, each of them once.

Where both the weight tracker and the generations need a method, one wrapper here calls them in a
fixed order.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from ascend_store.engines.patching import Call
from ascend_store.engines.sglang import hooks
from ascend_store.engines.sglang.answer_reporter import ReportAnswer, SglangAnswerReporter
from ascend_store.engines.sglang.generations import Generations, NewGeneration
from ascend_store.engines.sglang.hooks import patcher
from ascend_store.engines.sglang.identity.weight_tracker import WeightTracker
from ascend_store.engines.sglang.lockstep import is_built
from ascend_store.engines.sglang.request_tracker import RequestTracker


class SchedulerHooks:
    """The patches of one scheduler, and the objects that they call. Get it from `attach`.

    The storage backend and the transfer backend share it, and it stays when a backend is detached.
    Only the scheduler's thread may use it.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._pending: list[Callable[[], None]] = []
        """The callbacks that wait for the end of the scheduler's constructor."""
        self._message: Any = None
        """The message that the scheduler is handling, from which it may build a `Req`."""
        self._tracker: RequestTracker | None = None
        self._tracker_patches: list[tuple[object, str, Call]] = []
        self.weights = WeightTracker(scheduler, self._when_built)
        self.generations = Generations(scheduler)
        if not is_built(scheduler):
            patcher.wrap(scheduler, "Scheduler.init_startup_timing_summary", self._on_built)
        self._when_built(self._install)

    def track_requests(
        self, tracker: RequestTracker, controller: Any, report_answer: ReportAnswer | None
    ) -> None:
        """Report requests to `tracker`, and their answers to `report_answer`, until
        `stop_tracking`. This replaces any earlier tracker.
        """
        self._when_built(partial(self._start_tracking, tracker, controller, report_answer))

    def stop_tracking(self, tracker: RequestTracker | None) -> None:
        """Stop reporting requests to `tracker`, by removing the patches that `track_requests`
        applied. Do nothing if `tracker` is not the current tracker.
        """
        if tracker is self._tracker:
            for target, symbol, _ in self._tracker_patches:
                patcher.unwrap(target, symbol)
            self._tracker, self._tracker_patches = None, []

    def _when_built(self, callback: Callable[[], None]) -> None:
        """Call `callback` at the end of the scheduler's constructor, or at once if that is past."""
        if is_built(self._scheduler):
            callback()
        else:
            self._pending.append(callback)

    def _on_built(self, method: Call, *args: object, **kwargs: object) -> Any:
        while self._pending:
            self._pending.pop(0)()
        return method(*args, **kwargs)

    def _install(self) -> None:
        scheduler, tree, generations = self._scheduler, self._scheduler.tree_cache, self.generations
        receiver = _ObservedReceiver(scheduler.request_receiver, self._on_received)
        patcher.assign(scheduler, "Scheduler.request_receiver", receiver)
        patcher.wrap(scheduler, "Scheduler._request_dispatcher", self._dispatch)
        patcher.wrap(scheduler, "Scheduler.handle_generate_request", self._handle)
        patcher.wrap(scheduler, "Scheduler.handle_embedding_request", self._handle)
        patcher.wrap(scheduler, "Scheduler._maybe_namespace_elastic_radix_cache", self._tag)
        patcher.wrap(scheduler, "Scheduler._add_request_to_queue", generations.around_use_of_keys)
        patcher.wrap(scheduler, "Scheduler.on_idle", generations.around_idle)
        patcher.wrap(tree, "BasePrefixCache.checkpoint", generations.around_use_of_keys)
        patcher.wrap(tree, "BasePrefixCache.reset", self._reset)
        if scheduler.decode_offload_manager is not None:
            patcher.wrap(
                scheduler.decode_offload_manager,
                "DecodeKVCacheOffloadManager.offload_kv_cache",
                generations.around_offload,
            )
        self.weights.start_hashing()  # To recognise these weights later, as after a sleep.

    def _start_tracking(
        self, tracker: RequestTracker, controller: Any, report_answer: ReportAnswer | None
    ) -> None:
        scheduler, offloader = self._scheduler, self._scheduler.decode_offload_manager
        if offloader is not None and offloader.cache_controller is controller:
            return  # This controller only saves a decode server's output.
        if not hooks.REQUEST_TRACKING.fits:
            return
        self.stop_tracking(self._tracker)
        on_arrival = partial(tracker.around_prefetch, scheduler.tree_cache)
        self._tracker = tracker
        self._tracker_patches = [
            (scheduler, "Scheduler._prefetch_kvcache", on_arrival),
            (scheduler, "Scheduler.run_batch", tracker.around_batch),
            (controller, "HiCacheController._storage_hit_query", tracker.around_lookup),
            (controller, "HiCacheController._page_transfer", tracker.around_operation),
        ]
        if report_answer is not None and hooks.ANSWERS.fits:
            answers = SglangAnswerReporter(scheduler.tokenizer, report_answer)
            self._tracker_patches.append(
                (scheduler, "Scheduler.process_batch_result", answers.around_result)
            )
        for target, symbol, around in self._tracker_patches:
            patcher.wrap(target, symbol, around)

    def _on_received(self, received: list[Any]) -> None:
        self.generations.on_received(received)
        self.weights.on_step(received)

    def _dispatch(self, dispatch: Call, message: Any, *args: object, **kwargs: object) -> Any:
        if isinstance(message, NewGeneration):
            self.generations.begin(message)
            return None
        return self._handle(
            partial(self.weights.around_dispatch, dispatch), message, *args, **kwargs
        )

    def _handle(self, handle: Call, recv_req: Any, *args: object, **kwargs: object) -> Any:
        outer, self._message = self._message, recv_req  # The requests of a batch nest within it.
        try:
            return handle(recv_req, *args, **kwargs)
        finally:
            self._message = outer

    def _tag(self, add_sglangs_tag: Call, req: Any, *args: object, **kwargs: object) -> Any:
        result = add_sglangs_tag(req, *args, **kwargs)
        self.generations.tag(req, self._message)
        return result

    def _reset(self, reset: Call, *args: object, **kwargs: object) -> Any:
        result = reset(*args, **kwargs)
        self.generations.on_flush()
        self.weights.on_flush()
        return result


class _ObservedReceiver:
    """A proxy for SGLang's request receiver, which is frozen and so cannot be patched.

    `on_received` gets each step's new requests before any is dispatched. The ranks that divide a
    page get equal lists. Anything that the callback adds to the list is dispatched too, and is
    forwarded to the later pipeline stages.
    """

    def __init__(self, receiver: Any, on_received: Callable[[list[Any]], None]) -> None:
        self._receiver, self._on_received = receiver, on_received

    def __getattr__(self, name: str) -> Any:
        return getattr(self._receiver, name)

    def recv_requests(self, *args: object, **kwargs: object) -> list[Any]:
        received = list(self._receiver.recv_requests(*args, **kwargs))
        self._on_received(received)
        return received


_attached: dict[Any, SchedulerHooks] = {}


def attach(scheduler: Any) -> SchedulerHooks:
    """Return the scheduler's hooks. Only the first call for a scheduler patches it."""
    if scheduler not in _attached:
        _attached[scheduler] = SchedulerHooks(scheduler)
    return _attached[scheduler]
