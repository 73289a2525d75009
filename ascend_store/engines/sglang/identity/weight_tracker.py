"""Names a scheduler's live weights. SGLang tells a storage backend of no update.

So this module sees each request that the scheduler dispatches. After one that is not known to be
harmless, the weights are hashed again in the background, and nothing is shared until that ends.
"""

import logging
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ascend_store.core.namespace import digest
from ascend_store.engines.patching import Call, wrap
from ascend_store.engines.sglang import hooks
from ascend_store.engines.sglang.identity import namespace_fields
from ascend_store.engines.sglang.identity.model_files import ModelFiles
from ascend_store.engines.sglang.lockstep import gather, is_built, on_receive, once_built
from ascend_store.engines.weight_name import WeightName

if TYPE_CHECKING:
    from ascend_store.worker.live_weights import LiveDigest

logger = logging.getLogger(__name__)

AS_LOADED = "as loaded"
"""Stands for the checkpoint's digest."""
HARMLESS_REQUESTS = frozenset(
    """
    TokenizedGenerateReqInput TokenizedEmbeddingReqInput BatchTokenizedGenerateReqInput
    BatchTokenizedEmbeddingReqInput AbortReq PauseGenerationReqInput ContinueGenerationReqInput
    OpenSessionReqInput CloseSessionReqInput ReleaseUocrDocReqInput SlowDownReqInput ShutdownReq

    FlushCacheReqInput ClearHiCacheReqInput AttachHiCacheStorageReqInput
    DetachHiCacheStorageReqInput UpdateCacheLinkerReqInput GetHiCacheL3LayoutReq CheckpointReqInput
    PdRoleSwitchReqInput ScaleElasticEPReqInput NewGeneration

    GetInternalStateReq SetInternalStateReq ProfileReq FreezeGCReq ConfigureLoggingReq
    ExpertDistributionReq AddExternalCorpusReqInput RemoveExternalCorpusReqInput
    ListExternalCorporaReqInput

    LoadLoRAAdapterReqInput LoadLoRAAdapterFromTensorsReqInput UnloadLoRAAdapterReqInput
    GetWeightsByNameReqInput InitWeightsUpdateGroupReqInput DestroyWeightsUpdateGroupReqInput
    InitWeightsSendGroupForRemoteInstanceReqInput SendWeightsToRemoteInstanceReqInput
    """.split()  # noqa: SIM905
)
"""The classes of the requests that are known to leave the weights alone."""
_VERSION = "UpdateWeightVersionReqInput"
_SESSION = {"BeginWeightUpdateReqInput", "EndWeightUpdateReqInput"}
_MAY_CHANGE = {
    "ReleaseMemoryOccupationReqInput",
    "ResumeMemoryOccupationReqInput",
    "CheckWeightsReqInput",
    "RpcReqInput",
}
"""These are treated like any unknown request, but are known to reach all ranks in one step."""
_POLL_STEPS = 16
"""While a digest is pending, a busy server's ranks compare their progress once in so many steps."""


class WeightState(NamedTuple):
    label: str | None
    """What is known with no digest, such as "version 2". None while the weights are changing."""
    name: str | None = None
    """What the namespace calls the weights. None until every digest is known."""
    fields: Mapping[str, object] = {}
    """The namespace's other fields that take reading files."""


class WeightListener(Protocol):
    def rename(self, state: WeightState) -> None:
        """Take note of the weights' state. All ranks that divide a page get it in the same step."""


class WeightTracker:
    """It runs on the scheduler's thread, where all tensor-parallel ranks take the same steps."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._name = scheduler, WeightName(AS_LOADED)
        self._loaded_after_ns = time.time_ns() - int(
            (time.perf_counter() - scheduler.scheduler_startup_begin) * 1e9
        )
        self.has_old_kv = False
        """The server's caches may hold KV of earlier weights, on which all that follows rests."""
        self.has_loaded = False
        """Whether KV has come from the pool since the last flush."""
        self._listeners: dict[WeightListener, str] = {}
        """Each with its setting `weights_id`."""
        self._files: dict[str, ModelFiles] = {}
        self._live: LiveDigest | None = None
        self._has_baseline = False
        """Whether the weights have been hashed since the last update."""
        self._is_in_doubt = False
        """Whether the name waits for the live digest."""
        self._version: str | None = None
        """A version that has been given, and waits for the live digest."""
        self._flushed_at = self._num_steps = 0
        if is_built(scheduler):
            logger.warning(
                "this server's pages are private, since its weights may have been updated before "
                "the pool was attached; servers share once they are given the same weight version"
            )
            self._disown()
        once_built(scheduler, self._watch)

    def add(self, listener: WeightListener, weights_id: str) -> None:
        def begin() -> None:
            if weights_id not in self._files:
                logger.info("hashing the model's files")
                self._files[weights_id] = ModelFiles(
                    self._models(), weights_id, self._loaded_after_ns
                )
            self._announce()

        self._listeners[listener] = weights_id
        listener.rename(WeightState(_as_loaded(weights_id)))
        once_built(self._scheduler, begin)

    def remove(self, listener: WeightListener) -> None:
        self._listeners.pop(listener, None)

    def _watch(self) -> None:
        wrap(self._scheduler, "_request_dispatcher", self._dispatch)
        on_receive(self._scheduler, self._step)
        wrap(self._scheduler.tree_cache, "reset", self._flush)
        self._start_hashing()  # to know these weights again, as after a sleep

    def _flush(self, reset: Call, *args: object, **kwargs: object) -> Any:
        result = reset(*args, **kwargs)
        self.has_old_kv = self.has_loaded = False
        self._flushed_at = self._scheduler.forward_ct
        return result

    def _step(self, received: list[Any]) -> None:
        """Adopt the digests that are ready, at steps on which the ranks agree without a word."""
        self._num_steps += 1
        pending = [files for files in self._files.values() if files.digests is None]
        if pending or self._live is not None:
            is_due = self._num_steps % _POLL_STEPS == 0
            is_convenient = bool(received) or self._scheduler.last_batch is None
            has_news = (is_due or is_convenient) and any(files.poll() for files in pending)
            if is_due or (is_convenient and not _has_attention_dp()):
                has_news |= self._poll_live()
            if has_news:
                self._announce()

    def _dispatch(self, dispatch: Call, request: Any, *args: object, **kwargs: object) -> Any:
        kind = type(request).__name__
        if kind in HARMLESS_REQUESTS:
            return dispatch(request, *args, **kwargs)
        is_update = "Weight" in kind and kind != _VERSION and kind not in _MAY_CHANGE
        # An unknown request may go to one data-parallel group alone, which must then start no
        # collective that the others would have to join.
        is_everywhere = "Weight" in kind or kind in _MAY_CHANGE or not _has_attention_dp()
        if is_everywhere:
            self._poll_live()
        if self._live is not None:
            self._live.cancel()
        for listener in self._listeners:
            listener.rename(WeightState(None))
        if is_update or not is_everywhere or (kind != _VERSION and not self._has_baseline):
            if self._listeners and not self._name.is_private:
                logger.warning(
                    "%s may change the weights, so this server's pages are private from here on; "
                    "servers share again once they are given the same weight version",
                    kind,
                )
            if is_update and self._is_at_rest:
                self._version = None
            self._disown()

        reply = dispatch(request, *args, **kwargs)

        if kind == _VERSION:
            self._version = request.new_version
        elif is_update and kind not in _SESSION:
            version = getattr(request, "weight_version", None) or self._version
            self._version = version if getattr(reply, "success", False) else None
        if is_everywhere:
            self._start_hashing()
        self._is_in_doubt = self._live is not None and (
            self._has_baseline or self._version is not None
        )
        self._announce()
        return reply

    def _disown(self) -> None:
        self._name.replace()
        self._has_baseline = False
        self._doubt_kv()

    def _doubt_kv(self) -> None:
        self.has_old_kv |= self.has_loaded or self._scheduler.forward_ct != self._flushed_at

    def _start_hashing(self) -> None:
        from ascend_store.worker.live_weights import LiveDigest

        self._live = None
        if self._is_at_rest and _can_hash_live_weights():
            logger.info("hashing the live weights")
            self._live = LiveDigest(self._models())

    def _poll_live(self) -> bool:
        """Settle the name and return True once every rank has hashed its part of the weights."""
        from sglang.srt.runtime_context import get_parallel

        if self._live is None:
            return False
        future, group = self._live.future, get_parallel().tp_group
        if not all(gather(future.done(), group)):
            return False
        error = future.exception()
        parts = gather(None if error else future.result(), group)
        if None not in parts:
            if self._version is not None:
                self._name.set_version(self._version)
            if self._name.check(digest(parts)) and self._has_baseline:
                logger.warning("the weights have changed with no update")
                self._doubt_kv()
            self._has_baseline = True
        elif self._is_in_doubt:
            why = repr(error) if error else "another rank has the error"
            logger.warning("the weights cannot be hashed, so their pages are private: %s", why)
            self._disown()
        self._live, self._version, self._is_in_doubt = None, None, False
        return True

    def _announce(self) -> None:
        if not self._is_at_rest:
            return
        name = gather(self._name.name)[0]  # each rank draws another private name
        if self.has_old_kv:
            logger.warning("nothing is saved until /flush_cache: the cache may have older KV")
        for listener, weights_id in self._listeners.items():
            listener.rename(self._state(name, weights_id))
        if self._live is None and all(files.digests for files in self._files.values()):
            logger.info("hashing has ended")

    def _state(self, name: str, weights_id: str) -> WeightState:
        digests = self._files[weights_id].digests if weights_id in self._files else None
        label = name
        if self._is_in_doubt and self._version is not None:
            label = f"version {self._version}"
        elif name.startswith("version "):
            label = name.rpartition(" ")[0]
        elif name == AS_LOADED:
            label = _as_loaded(weights_id)
            name = digests.checkpoint if digests else name
        if digests is None or self._is_in_doubt:
            return WeightState(label)
        return WeightState(name if name.startswith("private ") else label, name, digests.fields)

    def _models(self) -> list[Any]:
        if not hooks.LIVE_DIGESTS.fits:
            return [self._scheduler.tp_worker.model_runner.model]
        return [runner.model for _, runner in self._scheduler.weight_updater._select_runners()]

    @property
    def _is_at_rest(self) -> bool:
        updater = self._scheduler.weight_updater
        return updater._session is None and "weights" not in updater.offload_tags


_watched: dict[Any, WeightTracker] = {}


def watch(scheduler: Any) -> WeightTracker:
    """Return the scheduler's one watch, however often the pool is attached."""
    if scheduler not in _watched:
        _watched[scheduler] = WeightTracker(scheduler)
    return _watched[scheduler]


def _as_loaded(weights_id: str) -> str:
    return f"named {weights_id}" if weights_id else AS_LOADED


def _has_attention_dp() -> bool:
    from sglang.srt.runtime_context import get_parallel

    return bool(get_parallel().attn_dp_size > 1)


def _can_hash_live_weights() -> bool:
    """Only ranks that are in step can join their digests, and a stage's KV rests on all before."""
    from sglang.srt.runtime_context import get_parallel

    if not hooks.LIVE_DIGESTS.fits:
        return False
    parallel = get_parallel()
    is_apart = parallel.pp_size > 1 or parallel.enable_dp_attention_local_control_broadcast
    return not is_apart and namespace_fields.arguments()["elastic_ep_backend"] is None
