"""What a scheduler's live weights are called. SGLang tells a storage backend of no update."""

import logging
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from ascend_store.core.namespace import digest
from ascend_store.engines.patching import Call, wrap
from ascend_store.engines.sglang import needs
from ascend_store.engines.weight_name import WeightName

logger = logging.getLogger(__name__)

T = TypeVar("T")

AS_LOADED = "as loaded"
"""Stands for the checkpoint's fingerprint."""
_SESSION = {"BeginWeightUpdateReqInput", "EndWeightUpdateReqInput"}
_MAY_CHANGE = {
    "ReleaseMemoryOccupationReqInput",
    "ResumeMemoryOccupationReqInput",
    "CheckWeightsReqInput",
}
_VERSION = "UpdateWeightVersionReqInput"
_HARMLESS = {
    "GetWeightsByNameReqInput",
    "InitWeightsUpdateGroupReqInput",
    "DestroyWeightsUpdateGroupReqInput",
    "InitWeightsSendGroupForRemoteInstanceReqInput",
    "SendWeightsToRemoteInstanceReqInput",
}
_NOT_UPDATES = {*_SESSION, *_MAY_CHANGE, _VERSION, *_HARMLESS}
"""Every other request with `Weight` in its name counts as an update, since releases add more."""


class Listener(Protocol):
    def rename(self, weights: str | None) -> None:
        """None while they are changing."""

    def flushed(self) -> None:
        """The server's own caches are empty."""


class Weights:
    """It runs on the scheduler's thread, where all tensor-parallel ranks take the same steps."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._name = scheduler, WeightName(AS_LOADED)
        self.loaded_after_ns = time.time_ns() - int(
            (time.perf_counter() - scheduler.scheduler_startup_begin) * 1e9
        )
        self.has_old_kv = False
        """The server's caches may hold KV of earlier weights, on which all that follows rests."""
        self.has_loaded = False
        """Since the last flush."""
        self._listeners: list[Listener] = []
        self._version: str | None = None
        self._flushed_at = 0
        if is_built(scheduler):
            logger.warning(
                "this server's pages are private, since its weights may have been updated before "
                "the pool was attached; servers share once they are given the same weight version"
            )
            self._disown()
        once_built(scheduler, self._watch)

    def add(self, listener: Listener) -> None:
        self._listeners.append(listener)
        self._settle()

    def remove(self, listener: Listener) -> None:
        if listener in self._listeners:
            self._listeners.remove(listener)

    def _watch(self) -> None:
        wrap(self._scheduler, "_request_dispatcher", self._dispatch)
        wrap(self._scheduler.tree_cache, "reset", self._flush)
        if self._can_sample:
            self._check()  # to know them again, after a sleep or under a new version

    def _flush(self, reset: Call, *args: object, **kwargs: object) -> Any:
        result = reset(*args, **kwargs)
        self.has_old_kv = self.has_loaded = False
        self._flushed_at = self._scheduler.forward_ct
        for listener in self._listeners:
            listener.flushed()
        return result

    def _dispatch(self, dispatch: Call, request: Any, *args: object, **kwargs: object) -> Any:
        kind = type(request).__name__
        is_update = "Weight" in kind and kind not in _NOT_UPDATES
        if not (is_update or kind in _SESSION or kind in _MAY_CHANGE or kind == _VERSION):
            return dispatch(request, *args, **kwargs)
        self._announce(None)
        if is_update or kind in _SESSION or (kind in _MAY_CHANGE and not self._can_sample):
            if self._listeners and not self._name.is_private:
                logger.warning(
                    "the weights are changing, so this server's pages are private from here on; "
                    "servers share again once they are given the same weight version"
                )
            self._version = None if self._is_at_rest else self._version
            self._disown()
        elif kind in _MAY_CHANGE and self._is_at_rest and self._name.needs_check:
            self._check()
        reply = dispatch(request, *args, **kwargs)
        if kind == _VERSION:
            self._version = request.new_version
        elif is_update:
            version = getattr(request, "weight_version", None) or self._version
            self._version = version if getattr(reply, "success", False) else None
        self._settle(may_differ=kind in _MAY_CHANGE)
        return reply

    def _disown(self) -> None:
        self._name.replace()
        self._doubt_kv()

    def _doubt_kv(self) -> None:
        self.has_old_kv |= self.has_loaded or self._scheduler.forward_ct != self._flushed_at

    def _settle(self, may_differ: bool = False) -> None:
        if not self._listeners or not self._is_at_rest:
            return
        if self._can_sample and (may_differ or self._version is not None):
            if self._version is not None:
                self._name.set_version(self._version)
            self._check()
        self._version = None
        if self.has_old_kv:
            logger.warning("nothing is saved until /flush_cache: the cache may have older KV")
        self._announce(gather(self._name.name)[0])

    def _check(self) -> None:
        from sglang.srt.runtime_context import get_parallel

        from ascend_store.worker.weights import sample_weights

        runners = self._scheduler.weight_updater._select_runners()
        own = [sample_weights(runner.model) for _, runner in runners]
        if self._name.check(digest(gather(own, get_parallel().tp_group))):
            self._doubt_kv()

    def _announce(self, name: str | None) -> None:
        for listener in self._listeners:
            listener.rename(name)

    @property
    def _is_at_rest(self) -> bool:
        if not is_built(self._scheduler):
            return True
        updater = self._scheduler.weight_updater
        return updater._session is None and "weights" not in updater.offload_tags

    @property
    def _can_sample(self) -> bool:
        """Only ranks that are in step can compare. A stage's KV rests on the stages before it."""
        from sglang.srt.runtime_context import get_parallel

        if not needs.WEIGHT_SAMPLES.fits:
            return False
        parallel = get_parallel()
        is_apart = parallel.pp_size > 1 or parallel.enable_dp_attention_local_control_broadcast
        return bool(self._listeners) and not is_apart


_watched: dict[Any, Weights] = {}


def watch(scheduler: Any) -> Weights:
    """One for the scheduler's life, however often the pool is attached."""
    if scheduler not in _watched:
        _watched[scheduler] = Weights(scheduler)
    return _watched[scheduler]


def is_built(scheduler: Any) -> bool:
    """A storage backend that the command line names is made before much of the scheduler."""
    return not scheduler.is_initializing


def once_built(scheduler: Any, then: Callable[[], None]) -> None:
    """Call `then` now, or as the last step of the scheduler's constructor if that still runs."""

    def build(method: Call, *args: object, **kwargs: object) -> Any:
        then()
        return method(*args, **kwargs)

    if is_built(scheduler):
        then()
    else:
        wrap(scheduler, "init_startup_timing_summary", build)


def gather(value: T, group: Any = None) -> list[T]:
    """From each rank of a group of SGLang's: by default, those that divide a page."""
    from sglang.srt.runtime_context import get_parallel

    return list((group or get_parallel().attn_tp_group).all_gather_object(value))
