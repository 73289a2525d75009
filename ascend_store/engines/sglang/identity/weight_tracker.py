"""Tracks the name of a scheduler's weights, since SGLang reports no update to a storage backend.

The name goes into the namespace. The tracker sees each request that the scheduler dispatches. After
a request that is not known to be harmless, it hashes the live weights again in the background, and
no page is shared until that has finished.
"""

import logging
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ascend_store.core.namespace import digest
from ascend_store.engines.patching import Call
from ascend_store.engines.sglang import hooks
from ascend_store.engines.sglang.identity import namespace_fields
from ascend_store.engines.sglang.identity.model_files import ModelFiles
from ascend_store.engines.sglang.lockstep import gather, is_built
from ascend_store.engines.weight_name import WeightName

if TYPE_CHECKING:
    from ascend_store.worker.live_weights import LiveDigest

logger = logging.getLogger(__name__)

AS_LOADED = "as loaded"
"""A placeholder for the name of weights that have not changed since start-up. In the namespace, the
digest of the weight files replaces it.
"""
HARMLESS_REQUESTS = frozenset(
    """
    TokenizedGenerateReqInput TokenizedEmbeddingReqInput BatchTokenizedGenerateReqInput
    BatchTokenizedEmbeddingReqInput AbortReq PauseGenerationReqInput ContinueGenerationReqInput
    OpenSessionReqInput CloseSessionReqInput ReleaseUocrDocReqInput SlowDownReqInput ShutdownReq

    FlushCacheReqInput ClearHiCacheReqInput AttachHiCacheStorageReqInput
    DetachHiCacheStorageReqInput UpdateCacheLinkerReqInput GetHiCacheL3LayoutReq CheckpointReqInput
    PdRoleSwitchReqInput ScaleElasticEPReqInput

    GetInternalStateReq SetInternalStateReq ProfileReq FreezeGCReq ConfigureLoggingReq
    ExpertDistributionReq AddExternalCorpusReqInput RemoveExternalCorpusReqInput
    ListExternalCorporaReqInput

    LoadLoRAAdapterReqInput LoadLoRAAdapterFromTensorsReqInput UnloadLoRAAdapterReqInput
    GetWeightsByNameReqInput InitWeightsUpdateGroupReqInput DestroyWeightsUpdateGroupReqInput
    InitWeightsSendGroupForRemoteInstanceReqInput SendWeightsToRemoteInstanceReqInput
    """.split()  # noqa: SIM905
)
"""The request classes that are known not to change the weights."""
_VERSION_REQUEST = "UpdateWeightVersionReqInput"
_SESSION_REQUESTS = {"BeginWeightUpdateReqInput", "EndWeightUpdateReqInput"}
_MAY_CHANGE_WEIGHTS = {
    "ReleaseMemoryOccupationReqInput",
    "ResumeMemoryOccupationReqInput",
    "CheckWeightsReqInput",
    "RpcReqInput",
}
"""The names of SGLang's request classes that are not weight updates, but may change the weights.

Such a request makes the tracker hash the weights again, as a request of an unknown class does. The
difference is that these classes are known to reach all ranks in the same scheduler step.
"""
_POLL_STEPS = 16
"""While files or weights are being hashed in the background, the ranks of a busy server check
whether that has finished once in this many scheduler steps.
"""


class WeightState(NamedTuple):
    """What is known about the weights at one moment."""

    label: str | None
    """A short description of the weights that is available before they are hashed, such as "version
    2". It is None while the weights are being changed.
    """
    name: str | None = None
    """The weights' name in the namespace. It is None until every digest is known."""
    fields: Mapping[str, object] = {}
    """The namespace's other fields that come from reading files."""


class WeightListener(Protocol):
    """A backend that must know the weights' name, such as the storage or the transfer backend."""

    def on_weights_changed(self, state: WeightState) -> None:
        """Adopt the weights' new state. All ranks that divide a page get it in the same step."""


class WeightTracker:
    """Keeps the name of one scheduler's weights up to date, and notifies the backends.

    It runs on the scheduler's thread, where all tensor-parallel ranks take the same steps.
    """

    def __init__(self, scheduler: Any, when_built: Callable[[Callable[[], None]], None]) -> None:
        """Start tracking the weights of `scheduler`. `when_built` defers a callback until the
        scheduler's constructor has ended.

        If that constructor has already ended, the server's pages become private, because its
        weights may have been updated before the tracker existed.
        """
        self._scheduler, self._when_built = scheduler, when_built
        self._name = WeightName(AS_LOADED)
        self._loaded_after_ns = time.time_ns() - int(
            (time.perf_counter() - scheduler.scheduler_startup_begin) * 1e9
        )
        self.has_old_kv = False
        """Whether SGLang's caches may hold KV that earlier weights computed. New KV could then
        depend on that KV, so nothing is saved.
        """
        self.has_loaded = False
        """Whether any KV has been loaded from the pool since SGLang last flushed its caches."""
        self._listeners: dict[WeightListener, str] = {}
        """Each listener's value of the setting `weights_id`."""
        self._files: dict[str, ModelFiles] = {}
        self._live_digest: LiveDigest | None = None
        self._has_baseline = False
        """Whether the live weights have been hashed since their last update, so that a later digest
        can show whether they have changed.
        """
        self._awaits_live_digest = False
        """Whether the pool must not be used until the live weights have been hashed, because their
        name in the namespace depends on that digest.
        """
        self._version: str | None = None
        """A weight version that a client has posted. It takes effect once the digest is ready."""
        self._flushed_at = self._num_steps = 0
        if is_built(scheduler):
            logger.warning(
                "this server's pages are private, since its weights may have been updated before "
                "the pool was attached; servers share once they are given the same weight version"
            )
            self._make_private()

    def add(self, listener: WeightListener, weights_id: str) -> None:
        """Register a listener, and start hashing the model's files unless that has begun."""

        def begin() -> None:
            if weights_id not in self._files:
                logger.info("hashing the model's files")
                self._files[weights_id] = ModelFiles(
                    self._models(), weights_id, self._loaded_after_ns
                )
            self._notify_listeners()

        self._listeners[listener] = weights_id
        listener.on_weights_changed(WeightState(_initial_label(weights_id)))
        self._when_built(begin)

    def remove(self, listener: WeightListener) -> None:
        self._listeners.pop(listener, None)

    def on_flush(self) -> None:
        """Record that SGLang has emptied its caches."""
        self.has_old_kv = self.has_loaded = False
        self._flushed_at = self._scheduler.forward_ct

    def on_step(self, received: list[Any]) -> None:
        """Check whether the background hashing of files and live weights has finished, and if so,
        notify the listeners.

        The check is a collective, so it runs only in steps that all ranks select in the same way
        without communicating. `received` has the step's new requests.
        """
        self._num_steps += 1
        pending = [files for files in self._files.values() if files.digests is None]
        if pending or self._live_digest is not None:
            is_due = self._num_steps % _POLL_STEPS == 0
            is_convenient = bool(received) or self._scheduler.last_batch is None
            has_changed = (is_due or is_convenient) and any(files.poll() for files in pending)
            if is_due or (is_convenient and not _has_attention_dp()):
                has_changed |= self._poll_live_digest()
            if has_changed:
                self._notify_listeners()

    def around_dispatch(self, dispatch: Call, request: Any, *args: object, **kwargs: object) -> Any:
        """Run SGLang's `dispatch` for one request to the scheduler.

        Unless the request is known not to change the weights, first tell the listeners that the
        weights have no name, which stops them from using the pool.
        """
        kind = type(request).__name__
        if kind in HARMLESS_REQUESTS:
            return dispatch(request, *args, **kwargs)
        is_update = (
            "Weight" in kind and kind != _VERSION_REQUEST and kind not in _MAY_CHANGE_WEIGHTS
        )
        # An unknown request may go to one data-parallel group only. That group must then start no
        # collective that the other groups would have to join.
        reaches_all_ranks = (
            "Weight" in kind or kind in _MAY_CHANGE_WEIGHTS or not _has_attention_dp()
        )
        if reaches_all_ranks:
            self._poll_live_digest()
        if self._live_digest is not None:
            self._live_digest.cancel()
        for listener in self._listeners:
            listener.on_weights_changed(WeightState(None))
        if (
            is_update
            or not reaches_all_ranks
            or (kind != _VERSION_REQUEST and not self._has_baseline)
        ):
            if self._listeners and not self._name.is_private:
                logger.warning(
                    "%s may change the weights, so this server's pages are private from here on; "
                    "servers share again once they are given the same weight version",
                    kind,
                )
            if is_update and self._are_weights_stable:
                self._version = None
            self._make_private()

        reply = dispatch(request, *args, **kwargs)

        if kind == _VERSION_REQUEST:
            self._version = request.new_version
        elif is_update and kind not in _SESSION_REQUESTS:
            version = getattr(request, "weight_version", None) or self._version
            self._version = version if getattr(reply, "success", False) else None
        if reaches_all_ranks:
            self.start_hashing()
        self._awaits_live_digest = self._live_digest is not None and (
            self._has_baseline or self._version is not None
        )
        self._notify_listeners()
        return reply

    def _make_private(self) -> None:
        """Give the weights a random name, so that no other server shares their pages."""
        self._name.replace()
        self._has_baseline = False
        self._mark_cached_kv_old()

    def _mark_cached_kv_old(self) -> None:
        self.has_old_kv |= self.has_loaded or self._scheduler.forward_ct != self._flushed_at

    def start_hashing(self) -> None:
        """Start hashing the live weights, if they are stable and the ranks run in lockstep."""
        from ascend_store.worker.live_weights import LiveDigest

        self._live_digest = None
        if self._are_weights_stable and _can_hash_live_weights():
            logger.info("hashing the live weights")
            self._live_digest = LiveDigest(self._models())

    def _poll_live_digest(self) -> bool:
        """Return whether every rank has finished hashing its shard of the live weights. If so,
        update the name that the weights have in the namespace.
        """
        from sglang.srt.runtime_context import get_parallel

        if self._live_digest is None:
            return False
        future, group = self._live_digest.future, get_parallel().tp_group
        if not all(gather(future.done(), group)):
            return False
        error = future.exception()
        parts = gather(None if error else future.result(), group)
        if None not in parts:
            if self._version is not None:
                self._name.set_version(self._version)
            if self._name.check(digest(parts)) and self._has_baseline:
                logger.warning("the weights have changed with no update")
                self._mark_cached_kv_old()
            self._has_baseline = True
        elif self._awaits_live_digest:
            cause = repr(error) if error else "another rank has the error"
            logger.warning("the weights cannot be hashed, so their pages are private: %s", cause)
            self._make_private()
        self._live_digest, self._version, self._awaits_live_digest = None, None, False
        return True

    def _notify_listeners(self) -> None:
        if not self._are_weights_stable:
            return
        name = gather(self._name.name)[0]  # each rank's random private name differs
        if self.has_old_kv:
            logger.warning("nothing is saved until /flush_cache: the cache may have older KV")
        for listener, weights_id in self._listeners.items():
            listener.on_weights_changed(self._state(name, weights_id))
        if self._live_digest is None and all(files.digests for files in self._files.values()):
            logger.info("hashing has ended")

    def _state(self, name: str, weights_id: str) -> WeightState:
        digests = self._files[weights_id].digests if weights_id in self._files else None
        label = name
        if self._awaits_live_digest and self._version is not None:
            label = f"version {self._version}"
        elif name.startswith("version "):
            label = name.rpartition(" ")[0]
        elif name == AS_LOADED:
            label = _initial_label(weights_id)
            name = digests.weights_name if digests else name
        if digests is None or self._awaits_live_digest:
            return WeightState(label)
        return WeightState(name if name.startswith("private ") else label, name, digests.fields)

    def _models(self) -> list[Any]:
        if not hooks.LIVE_DIGESTS.fits:
            return [self._scheduler.tp_worker.model_runner.model]
        return [runner.model for _, runner in self._scheduler.weight_updater._select_runners()]

    @property
    def _are_weights_stable(self) -> bool:
        """Whether no update is in progress and the weights are not offloaded."""
        updater = self._scheduler.weight_updater
        return updater._session is None and "weights" not in updater.offload_tags


def _initial_label(weights_id: str) -> str:
    return f"named {weights_id}" if weights_id else AS_LOADED


def _has_attention_dp() -> bool:
    from sglang.srt.runtime_context import get_parallel

    return bool(get_parallel().attn_dp_size > 1)


def _can_hash_live_weights() -> bool:
    """Return whether this server can name its live weights by hashing them on every rank and
    combining the digests.

    That needs certain SGLang APIs, and ranks that run in lockstep. The result is False under
    pipeline parallelism, for example, because the stages do not run in lockstep, and a stage's KV
    also depends on the weights of all earlier stages.
    """
    from sglang.srt.runtime_context import get_parallel

    if not hooks.LIVE_DIGESTS.fits:
        return False
    parallel = get_parallel()
    are_out_of_step = parallel.pp_size > 1 or parallel.enable_dp_attention_local_control_broadcast
    return not are_out_of_step and namespace_fields.arguments()["elastic_ep_backend"] is None
