"""Under which keys an engine's requests go, as its weights and adapters change."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from ascend_store.core.chain import Scope
from ascend_store.core.namespace import Namespace
from ascend_store.engines.hugging_face import plain
from ascend_store.engines.vllm import identity
from ascend_store.engines.vllm.adapters import Adapters
from ascend_store.engines.vllm.own_caches import OwnCaches
from ascend_store.engines.vllm.versions import Ability, has, release
from ascend_store.engines.weight_name import WeightName
from ascend_store.scheduler.fingerprint import UnreadableWeightsError
from ascend_store.scheduler.store_scheduler import StoreScheduler
from ascend_store.settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request

logger = logging.getLogger(__name__)

_MAX_SCOPES = 4096
_LORA_FIELDS = (
    "lora_dtype",
    "target_modules",
    "enable_tower_connector_lora",
    "enable_embedding_modules",
)


class Scopes:
    def __init__(
        self,
        config: "VllmConfig",
        settings: Settings,
        store: StoreScheduler,
        fields: dict[str, object],
        announce: Callable[[Namespace], None],
    ) -> None:
        self._config, self._settings, self._store = config, settings, store
        self._fields, self._announce = fields, announce
        self._namespace: Namespace | None = None
        self._scopes: dict[str, Scope] = {}
        self.weights = WeightName(_checkpoint_id(config, settings))
        lora = config.lora_config
        lora_fields = None
        if lora is not None and has(Ability.ADAPTERS):
            lora_fields = plain([release().get(lora, name) for name in _LORA_FIELDS])
        self.own_caches = OwnCaches()
        self.adapters = Adapters(lora_fields, self.own_caches.adapter_changed)
        self.last_stale_load = 0
        """Loads up to this job id were planned for earlier weights, and are to fail."""
        self._hashes_are_random = identity.hashes_are_random(config)
        if self._hashes_are_random:
            logger.warning(
                "this engine's pages are private, since vLLM seeds xxhash at random. "
                "To share them, set PYTHONHASHSEED to the same value, such as 0, for every engine"
            )
        media = config.model_config.multimodal_config
        # With both of its caches off vLLM names media by a counter, and not by their content.
        self._media_unhashed = (
            media is not None
            and not media.mm_processor_cache_gb
            and not config.cache_config.enable_prefix_caching
        )
        if self._media_unhashed:
            logger.warning(
                "requests with media bypass the pool: vLLM hashes media only with prefix caching "
                "or --mm-processor-cache-gb"
            )

    def of(self, request: "Request") -> Scope | None:
        """None if this request must do without the pool."""
        adapter, lora = "", request.lora_request
        if lora is not None:
            if not has(Ability.ADAPTERS):
                return None
            content = self.adapters.content(lora)
            if content is None or lora.load_inplace:
                return None
            adapter = content
        if self._media_unhashed and request.mm_features:
            return None
        namespace = self.namespace()
        if adapter not in self._scopes:
            if len(self._scopes) == _MAX_SCOPES:
                del self._scopes[next(iter(self._scopes))]
            self._scopes[adapter] = Scope(namespace, self._store.shards.id, adapter)
        return self._scopes[adapter]

    def namespace(self) -> Namespace:
        if self._namespace is None or self._namespace.fields["weights"] != self.weights.name:
            self._namespace = Namespace.of(
                self._store.spec,
                self._settings.cache_prefix,
                tenant=self._settings.tenant,
                weights=self.weights.name,
                hash_probe=identity.hash_probe(self._config),
                **self._fields,
            )
            self._scopes.clear()
            self._store.withdraw_pages()
            self._announce(self._namespace)
            is_private = self.weights.is_private or self._hashes_are_random
            sharing = "is private to this engine" if is_private else "is shared"
            logger.info("namespace %s %s", self._namespace.id, sharing)
        return self._namespace

    def leave_namespace(self, why: str) -> None:
        if not self.weights.is_private:
            cure = "engines share again once they are given the same weight version"
            if not has(Ability.WEIGHT_VERSIONS):
                cure = "this vLLM has no weight versions, so that lasts until a restart"
            logger.warning("%s, so this engine's pages are private from here on; %s", why, cure)
        self.weights.replace()
        self._disown_kv()

    def check_weights(self, sample: str) -> None:
        before = self.weights.name
        if self.weights.check(sample):
            self._disown_kv()
        if self.weights.name != before and self.weights.is_private:
            logger.warning("the weights have changed, so this engine's pages are private")

    def _disown_kv(self) -> None:
        self._store.stop_saving()
        self._store.withdraw_pages()
        self.own_caches.weights_changed()
        if not self._store.hold_hits:  # or it would fail the request
            self.last_stale_load = self._store.ledger.last_job_id


def _checkpoint_id(config: "VllmConfig", settings: Settings) -> str | None:
    if settings.weights_id:
        return f"named {settings.weights_id}"
    try:
        return identity.checkpoint_id(config)
    except UnreadableWeightsError as error:
        logger.warning(
            "this engine's pages are private, since its weights have no fingerprint: %s. "
            "To share them, name the weights with the weights_id setting",
            error,
        )
        return None
