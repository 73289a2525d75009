"""Stops new requests from reusing KV that SGLang's own caches held at an invalidation.

SGLang can flush its caches only when it is idle, which a busy server may never be. But requests
with different values of `extra_key` never share KV. So each invalidation starts a *generation*,
whose tag is appended to the `extra_key` of every later request. Running requests continue
undisturbed, and the older KV is evicted like any unused KV. When the server is next idle, its
caches are flushed, and requests no longer need a tag.

Another tag isolates the requests whose keys depend on unverified input from a client.
"""

import logging
import secrets
from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from ascend_store.core.specs import CacheSpec
from ascend_store.engines.patching import Call
from ascend_store.engines.sglang import restrictions
from ascend_store.engines.sglang.client import MISSED_INVALIDATION
from ascend_store.engines.sglang.identity import namespace_fields
from ascend_store.engines.sglang.lockstep import gather, is_built
from ascend_store.engines.sglang.page_keys import PageKeys

logger = logging.getLogger(__name__)

_TAG = "|ascend_store="
_EXCLUDED = f"{_TAG}withheld"


class EpochSource(Protocol):
    """A client of the pool that learns of invalidations. `Generations` polls it for the latest
    epochs, and treats a higher epoch as an invalidation.
    """

    def epochs(self) -> Mapping[str, int]:
        """Return the latest epoch of each invalidated namespace."""

    def adopt(self, epochs: Mapping[str, int]) -> None:
        """Record the latest epochs that any rank knows of."""


class NewGeneration(NamedTuple):
    """The notice of an invalidation.

    It is dispatched among SGLang's requests, so that every pipeline stage gets it at the same
    point.
    """

    epochs: Mapping[str, int]
    token: str
    """The random part of the tag that later requests get in their `extra_key`. It is random so that
    no client can predict the tag and use it in advance.
    """


class Generation(NamedTuple):
    """The requests that arrive between two invalidations."""

    tag: str
    epochs: Mapping[str, int]
    """For each namespace id, the latest epoch that began before any KV of this generation's
    requests was computed.
    """
    keys: PageKeys


class Generations:
    """Appends a tag to the `extra_key` of one scheduler's requests after an invalidation, so that
    they cannot reuse KV that SGLang cached before it.

    Threads other than the scheduler's may only read `current`.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.current = Generation("", {}, PageKeys(is_tagged=False))
        self.sources: list[EpochSource] = []
        self.spec: CacheSpec | None = None
        """How SGLang divides a request into pages. None unless the pool is its storage backend."""
        self._may_hold_kv = is_built(scheduler)
        self._current_sessions: set[str] = set()
        """The ids of SGLang's streaming sessions that have had a turn since the last invalidation,
        and so hold no KV from before it.
        """

    def epoch_of(self, req: Any) -> int:
        """Return the pool's latest epoch that is known to have begun before any of the request's KV
        was computed. It is 0 for a request that arrived before the last invalidation.
        """
        current = self.current
        is_current = (req.extra_key or "").endswith(current.tag)
        epochs = [epoch for name, epoch in current.epochs.items() if name != MISSED_INVALIDATION]
        return max(epochs, default=0) if is_current else 0

    def on_received(self, received: list[Any]) -> None:
        """Insert a `NewGeneration` before the requests that came after an invalidation.

        The node sends its notification before `invalidate` returns. So the notification is already
        in the socket when a later request is received.
        """
        from sglang.srt.runtime_context import get_parallel

        if not received or not self.sources or get_parallel().pp_rank > 0:
            return
        known = self.current.epochs
        epochs = _latest(known, *gather(_latest(*(source.epochs() for source in self.sources))))
        if epochs != known:
            received.insert(0, NewGeneration(epochs, gather(secrets.token_hex(8))[0]))

    def around_idle(self, on_idle: Call, *args: object, **kwargs: object) -> Any:
        """Run SGLang's `on_idle`. First flush SGLang's caches, if they may hold KV from before an
        invalidation and a flush is safe.
        """
        if self.current.tag and self._can_flush():
            self._scheduler.flush_cache(empty_cache=False)
        return on_idle(*args, **kwargs)

    def _can_flush(self) -> bool:
        """Return whether SGLang's caches can safely be flushed in this scheduler step.

        The scheduler must be fully idle, with no memory offloaded and no save of generated KV in
        progress. The result is always False under pipeline parallelism, because the stages are not
        idle in the same step. It is also False while an SGLang session is open, because a session
        may keep KV for its user.
        """
        from sglang.srt.runtime_context import get_parallel

        scheduler = self._scheduler
        return bool(
            get_parallel().pp_size == 1
            and not scheduler.weight_updater.offload_tags
            and not scheduler.session_controller.sessions
            and not self._is_offloading()
            and scheduler.is_fully_idle()
        )

    def _is_offloading(self) -> bool:
        """Return whether this decode server is still saving the KV of generated tokens. SGLang's
        cache flush does not wait for those saves.
        """
        offloader = self._scheduler.decode_offload_manager
        return offloader is not None and bool(offloader.ongoing_backup)

    def begin(self, request: NewGeneration) -> None:
        """Start a new generation of requests, after an invalidation.

        If SGLang's caches may hold KV, later requests get a new tag in their `extra_key`, so that
        they cannot hit that KV.
        """
        for source in self.sources:
            source.adopt(request.epochs)
        if self._may_hold_kv:
            logger.info("after an invalidation, new requests do not use the KV that is cached")
            tag = _TAG + request.token
            self.current = Generation(tag, request.epochs, PageKeys(is_tagged=True))
            self._current_sessions.clear()
        else:
            self.current = self.current._replace(epochs=request.epochs)

    def on_flush(self) -> None:
        """Stop tagging new requests. SGLang has emptied its caches, so no invalidated KV is left in
        them.
        """
        if not self._is_offloading():
            self.current = Generation("", self.current.epochs, PageKeys(is_tagged=False))
            self._may_hold_kv = bool(self._scheduler.waiting_queue)  # A paused server has a queue.

    def tag(self, req: Any, message: Any) -> None:
        """Append the current tag to a new request's `extra_key`, before anything reads that.

        `message` is the one from which SGLang built the request.
        """
        self._may_hold_kv, tags = True, self.current.tag
        if self.spec is not None:
            if restrictions.forbids_saving(req):
                req.skip_radix_cache_insert = True  # SGLang saves only what its cache holds
            if restrictions.has_unverified_input(req, message):
                tags = _EXCLUDED + tags
        if tags:
            req.extra_key = (req.extra_key or "") + tags
        if req.session is not None and req.session.streaming:
            self._release_older_kv(req.session.session_id)

    def _release_older_kv(self, session_id: str) -> None:
        """Free the KV that a streaming session has from an earlier generation.

        Such a session keeps its KV from turn to turn, whatever the `extra_key` of a turn is.
        """
        if self.current.tag and session_id not in self._current_sessions:
            self._scheduler.tree_cache.release_session(session_id)
            self._current_sessions &= self._scheduler.session_controller.sessions.keys()
            self._current_sessions.add(session_id)

    def around_use_of_keys(self, method: Call, req: Any, *args: object, **kwargs: object) -> Any:
        """Run an SGLang method that may look up or save a request's pages, after recording which of
        the pool's keys those pages have (see `_record_keys`).
        """
        self._record_keys(req)
        return method(req, *args, **kwargs)

    def around_offload(self, offload: Call, req: Any, *args: object, **kwargs: object) -> bool:
        """Run SGLang's `offload`, which saves the KV of the tokens that a decode server generated.

        Return False without saving if the request is marked `skip_radix_cache_insert`, because its
        KV must not be reused. SGLang by itself would save such KV too, for example after a fake P/D
        transfer, which never fills the request's blocks.
        """
        if self.spec is not None and req.skip_radix_cache_insert:
            return False
        self._record_keys(req)
        return bool(offload(req, *args, **kwargs))

    def _record_keys(self, req: Any) -> None:
        """Record how SGLang's page keys for a tagged request map to the pool's keys.

        A tag in `extra_key` changes SGLang's keys, and the pool uses the keys without the tag. The
        pages of a request with unverified input are recorded as excluded from the pool.
        """
        current, spec, extra_key = self.current, self.spec, req.extra_key
        if spec is None or not extra_key or _TAG not in extra_key:
            return
        if not extra_key.endswith(current.tag):
            return
        tokens = array("q", req.origin_input_ids) + array("q", req.output_ids)
        media = getattr(req, "media_prefix_identity", None)
        sglang_keys = namespace_fields.page_hashes(tokens, spec, extra_key, req.cache_salt, media)
        if _EXCLUDED in extra_key:
            current.keys.exclude(sglang_keys)
        elif current.tag:
            untagged = extra_key.removesuffix(current.tag) or None
            pool_keys = namespace_fields.page_hashes(tokens, spec, untagged, req.cache_salt, media)
            current.keys.alias(sglang_keys, pool_keys)


def _latest(*all_epochs: Mapping[str, int]) -> dict[str, int]:
    latest: dict[str, int] = {}
    for epochs in all_epochs:
        for namespace, epoch in epochs.items():
            latest[namespace] = max(epoch, latest.get(namespace, 0))
    return latest
