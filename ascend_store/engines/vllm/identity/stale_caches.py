"""Tracks whether vLLM's prefix and encoder caches may hold results of earlier weights."""

import logging
from typing import TYPE_CHECKING

from ascend_store.engines.vllm.versions import release

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.request import Request

logger = logging.getLogger(__name__)

_MAX_ADAPTERS = 4096


class StaleCacheTracker:
    """Tracks stale entries in vLLM's caches, so that no KV that depends on them is saved.

    vLLM keeps serving its prefix and encoder caches after the weights or an adapter change.
    """

    def __init__(self) -> None:
        self._has_kv = self._has_embeddings = False
        self._kv_is_stale = self._embeddings_are_stale = False
        self._stale_adapters: set[tuple[str, str]] = set()
        self._weights_have_changed = False

    def admit(self, request: "Request") -> None:
        """Record that a request is about to fill the prefix cache, and maybe the encoder cache."""
        self._has_kv = True
        self._has_embeddings |= bool(request.mm_features)

    def taint(self, request: "Request", has_own_hit: bool, has_foreign_hit: bool) -> bool:
        """Return whether the request's KV may depend on earlier weights of the model or of its LoRA
        adapter, and so must not be saved.

        `has_own_hit` means a hit in vLLM's prefix cache, and `has_foreign_hit` a hit from another
        connector. If the stale data comes from another connector or from the encoder cache, this
        also marks the prefix cache as stale, because the request's blocks will enter it.
        """
        # Another connector's store does not learn of a weight change, and no reset here empties it.
        if (has_foreign_hit and self._weights_have_changed) or (
            request.mm_features and self._embeddings_are_stale
        ):
            self._kv_is_stale = True
            return True
        lora = request.lora_request if self._stale_adapters else None
        stale_adapter = lora is not None and release().hashed_name(lora) in self._stale_adapters
        return has_own_hit and (self._kv_is_stale or stale_adapter)

    def weights_changed(self) -> None:
        """Mark everything in vLLM's prefix cache and encoder cache as stale, until that cache is
        reset.
        """
        if self._has_kv and not self._kv_is_stale:
            logger.warning(
                "requests that hit the engine's prefix cache are not saved until it is reset"
            )
        if self._has_embeddings and not self._embeddings_are_stale:
            logger.warning("requests with media are not saved until the encoder cache is reset")
        self._kv_is_stale |= self._has_kv
        self._embeddings_are_stale |= self._has_embeddings
        self._weights_have_changed = True

    def adapter_changed(self, lora: "LoRARequest") -> None:
        """Mark the prefix cache's KV for this LoRA adapter as stale."""
        if len(self._stale_adapters) < _MAX_ADAPTERS:
            self._stale_adapters.add(release().hashed_name(lora))
        else:
            self._kv_is_stale = True

    def prefix_cache_was_reset(self) -> None:
        self._has_kv = self._kv_is_stale = False
        self._stale_adapters.clear()

    def on_encoder_cache_reset(self) -> None:
        self._has_embeddings = self._embeddings_are_stale = False
