"""Decides the keys of an engine's requests, as its weights and LoRA adapters change."""

import logging
import secrets
import time
from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from ascend_store.core.keys import KeyScope
from ascend_store.core.namespace import Namespace
from ascend_store.engines.hugging_face import plain
from ascend_store.engines.vllm.identity import namespace_fields as identity
from ascend_store.engines.vllm.identity.lora import LoraFingerprints
from ascend_store.engines.vllm.identity.media import MediaTrust
from ascend_store.engines.vllm.identity.stale_caches import StaleCacheTracker
from ascend_store.engines.vllm.versions import Ability, has, release
from ascend_store.engines.weight_name import WeightName
from ascend_store.scheduler.store_scheduler import StoreScheduler
from ascend_store.settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request

    from ascend_store.engines.vllm.identity.worker_digests import FileDigests

logger = logging.getLogger(__name__)

_MAX_SCOPES = 4096
_FROM_WEIGHT_FILES = "checkpoint"
"""The placeholder that `WeightName` holds for the weights that were loaded at start-up.

The digest of the weight files replaces it in the namespace, once the workers have computed that.
"""
_FILES_WAIT_S, _LIVE_WAIT_S = 2.0, 0.5
"""How long requests wait for a digest of the weight files, and for one of the live weights.

A digest that is ready within this time costs the requests no hits.
"""


class NamespaceManager:
    """Gives each request its key scope, and changes the namespace when the weights change."""

    def __init__(
        self,
        config: "VllmConfig",
        settings: Settings,
        store: StoreScheduler,
        fields: dict[str, object],
        announce: Callable[[Namespace], None],
    ) -> None:
        """Start with no namespace, until the weights are hashed.

        `fields` are the namespace's fields that never change. `announce` is called to send each new
        namespace to the node.
        """
        self._config, self._settings, self._store = config, settings, store
        self._fields, self._announce = fields, announce
        self._namespace: Namespace | None = None
        self._scopes: dict[str, KeyScope] = {}
        self.weights = WeightName(_FROM_WEIGHT_FILES)
        self._files_digest: str | None = None
        self._weights_are_unverified = False
        self._waits_until: float | None = None
        self._arrivals: WeakKeyDictionary[Request, float] = WeakKeyDictionary()
        self.media = MediaTrust()
        lora = config.lora_config
        lora_fields = None
        if lora is not None and has(Ability.ADAPTERS):
            lora_fields = plain(
                [
                    lora.lora_dtype,
                    lora.target_modules,
                    lora.enable_tower_connector_lora,
                    release().lora_embedding_modules(lora),
                ]
            )
        self.stale_caches = StaleCacheTracker()
        self.adapters = LoraFingerprints(lora_fields, self.stale_caches.adapter_changed)
        self.last_stale_load = 0
        """The highest job id at the last change of the weights. Loads with an id up to this one
        were planned for earlier weights, and must fail.
        """
        self._hashes_are_random = identity.hashes_are_random(config)
        if self._hashes_are_random:
            logger.warning(
                "this engine's pages are private, since vLLM seeds xxhash at random. "
                "To share them, set PYTHONHASHSEED to the same value, such as 0, for every engine"
            )
        media = config.model_config.multimodal_config
        # With its processor cache and prefix cache both off, vLLM identifies media by a counter and
        # not by their content.
        if (
            media is not None
            and not media.mm_processor_cache_gb
            and not config.cache_config.enable_prefix_caching
        ):
            logger.warning(
                "requests use the pool only up to their first media item: vLLM hashes media only "
                "with prefix caching or --mm-processor-cache-gb"
            )

    @property
    def has_file_digests(self) -> bool:
        """Whether the workers have finished hashing the weight files and the model's code."""
        return self._files_digest is not None

    def scope_for(self, request: "Request") -> KeyScope | None:
        """Return the request's key scope, or None if the request cannot use the pool.

        After None, `is_pending` shows whether a later call may succeed.
        """
        adapter, lora = "", request.lora_request
        if lora is not None:
            if not has(Ability.ADAPTERS) or lora.load_inplace:
                return None
            arrival = self._arrivals.setdefault(request, time.monotonic())
            if (content := self.adapters.content(lora, arrival)) is None:
                return None
            adapter = content
        if (namespace := self.namespace()) is None:
            return None
        if adapter not in self._scopes:
            if len(self._scopes) == _MAX_SCOPES:
                del self._scopes[next(iter(self._scopes))]
            self._scopes[adapter] = KeyScope(namespace, self._store.shards.id, adapter)
        return self._scopes[adapter]

    def is_pending(self, request: "Request") -> bool:
        """Return whether `scope_for` has just returned None only because the weights or the
        request's LoRA adapter are still being hashed.
        """
        return self._lacks_digest or self._adapter_pending_since(request) is not None

    def should_wait(self, request: "Request") -> bool:
        """Return whether a request should stay queued until the weights or its LoRA adapter are
        hashed, instead of running without the pool.
        """
        now = time.monotonic()
        if self._lacks_digest:
            if self._waits_until is None:
                self._waits_until = now + (_LIVE_WAIT_S if self.has_file_digests else _FILES_WAIT_S)
            return now < self._waits_until
        since = self._adapter_pending_since(request)
        return since is not None and now < since + _FILES_WAIT_S

    def namespace(self) -> Namespace | None:
        """Return the current namespace, or None while a digest of the weights is pending.

        If the weights' name has changed, this builds a new namespace and announces it to the node.
        """
        if self._lacks_digest:
            return None
        self._waits_until = None
        weights = (
            self._files_digest if self.weights.name == _FROM_WEIGHT_FILES else self.weights.name
        )
        if self._namespace is None or self._namespace.fields["weights"] != weights:
            self._namespace = Namespace.of(
                self._store.spec,
                self._settings.cache_prefix,
                tenant=self._settings.tenant,
                weights=weights,
                hash_probe=identity.hash_probe(self._config),
                **self._fields,
            )
            self._scopes.clear()
            self._store.withdraw_pages()
            self._announce(self._namespace)
            names = (weights, self._fields.get("model_code"))
            is_private = any(str(name).startswith("private ") for name in names)
            is_private |= self._hashes_are_random
            sharing = "is private to this engine" if is_private else "is shared"
            logger.info("namespace %s %s", self._namespace.id, sharing)
        return self._namespace

    def on_files_hashed(self, workers: list["FileDigests"]) -> None:
        """Record the workers' digests of the weight files and of the model's code.

        The engine's pages become private if hashing failed, or if its hosts have different files.
        """
        digests = {worker.weights for worker in workers} - {""}
        error = max(worker.weights_error for worker in workers)
        if self._settings.weights_id:
            self._files_digest = f"named {self._settings.weights_id}"
        elif len(digests) == 1 and not error:
            self._files_digest = digests.pop()
        else:
            self._files_digest = f"private {secrets.token_hex(16)}"
            logger.warning(
                "this engine's pages are private, since its weights have no fingerprint: %s. "
                "To share them, name the weights with the weights_id setting",
                error or "its hosts have different files",
            )
        # The stages of a pipeline run different classes.
        for name in {name for worker in workers for name in worker.code}:
            values = {str(worker.code[name]) for worker in workers if name in worker.code}
            self._fields[name] = " ".join(sorted(values))
        if error := max(worker.code_error for worker in workers):
            self._fields["model_code"] = f"private {secrets.token_hex(16)}"
            logger.warning("this engine's pages are private until a restart: %s", error)

    def use_private_namespace(self, why: str) -> None:
        """Move the engine to a private namespace, and treat its present KV as stale."""
        if not self.weights.is_private:
            remedy = "engines share again once they are given the same weight version"
            if not has(Ability.WEIGHT_VERSIONS):
                remedy = "this vLLM has no weight versions, so that lasts until a restart"
            logger.warning("%s, so this engine's pages are private from here on; %s", why, remedy)
        self.weights.replace()
        self.mark_kv_stale()

    def mark_weights_unverified(self) -> None:
        """Stop using the pool, because the weights may have changed, until `on_weights_hashed` is
        called.
        """
        self._weights_are_unverified = True
        self._store.pause_saving()

    def on_digest_dropped(self) -> None:
        """Stop using the pool until the live weights are hashed again, because their hashing was
        cancelled ahead of a call that may change them.

        Without that digest, it is unknown which weights computed the engine's existing KV, so that
        KV is marked as stale.
        """
        self.mark_weights_unverified()
        self.mark_kv_stale()
        if self.weights.name_by_next_digest():
            logger.warning(
                "a call that may change the weights came before they were hashed. Until it "
                "restarts, this engine shares pages only with engines in the same situation"
            )

    def on_weights_hashed(self, live_digest: str, has_marked_kv_stale: bool) -> None:
        """Resume using the pool, given a new digest of the live weights.

        The digest decides the weights' name in the namespace (see `WeightName`). If it differs from
        the previous digest, the engine's existing KV is marked as stale. The caller passes
        `has_marked_kv_stale` as True if it has already done that for this change.
        """
        before, self._weights_are_unverified = self.weights.name, False
        if self.weights.check(live_digest) and not has_marked_kv_stale:
            self.mark_kv_stale()
        if self.weights.name != before and self.weights.is_private:
            logger.warning("the weights have changed, so this engine's pages are private")

    def mark_kv_stale(self) -> None:
        """Treat all KV in the engine as computed by earlier weights.

        Nothing that depends on it is saved. The loads in flight fail, unless a failed load would
        also fail its request.
        """
        self._store.stop_saving()
        self._store.withdraw_pages()
        self.stale_caches.weights_changed()
        if not self._store.reserve_hits:  # otherwise a failed load would fail its request
            self.last_stale_load = self._store.jobs.last_job_id

    @property
    def _lacks_digest(self) -> bool:
        return self._weights_are_unverified or not self.has_file_digests

    def _adapter_pending_since(self, request: "Request") -> float | None:
        if (arrival := self._arrivals.get(request)) is None:
            return None
        return self.adapters.pending_since(request.lora_request, arrival)
