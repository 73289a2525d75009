"""Applies an invalidation to the engine's own caches before any later request can hit them.

`ascend-store invalidate` exits only after the node has written the new epoch to this engine's
socket. So whenever a request is waiting, the engine reads that socket before its scheduler's pass,
and empties its prefix cache if the epoch has risen. If the engine has only just connected, or
its socket was full, the epoch may not have arrived. Waiting requests are then held back until the
node has replied to a request, because the epoch precedes that reply on the socket.
"""

import logging
from typing import TYPE_CHECKING, Any

from ascend_store.core.reasons import PoolError
from ascend_store.engines.patching import Call, Patcher
from ascend_store.engines.vllm.identity.stale_caches import StaleCacheTracker
from ascend_store.engines.vllm.invalidation.multi_connector import SiblingConnectors
from ascend_store.engines.vllm.invalidation.prefix_cache import PrefixCache
from ascend_store.pool_client.lookup_client import NodeLookupClient
from ascend_store.scheduler.pending_lookup import BRIEF_WAIT_S
from ascend_store.scheduler.store_scheduler import StoreScheduler

if TYPE_CHECKING:
    from vllm.v1.request import Request

logger = logging.getLogger(__name__)


class CacheInvalidator:
    """Empties vLLM's prefix cache, and mutes sibling connectors, when the pool's epoch rises."""

    def __init__(
        self,
        scheduler: Any,
        store: StoreScheduler,
        pool: NodeLookupClient,
        stale_caches: StaleCacheTracker,
        siblings: list[Any],
        patcher: Patcher,
    ) -> None:
        self._scheduler, self._store, self._pool = scheduler, store, pool
        self._stale_caches = stale_caches
        self._prefix_cache = PrefixCache(scheduler.kv_cache_manager.block_pool, patcher)
        self._siblings = SiblingConnectors(siblings, patcher)
        self.has_used_pool = False
        """Whether any request has run under the pool's keys."""
        self._reason_to_drop = ""
        self._awaits_epoch = False

    @property
    def holds_back_requests(self) -> bool:
        """Whether waiting requests must not start in this pass of vLLM's scheduler, because its
        prefix cache may hold invalidated KV.

        That is so while the node's epoch is awaited, and until the cache is emptied after an
        invalidation.
        """
        return self._awaits_epoch or bool(self._reason_to_drop)

    def on_match(self, request: "Request") -> None:
        """Mark or unmark a request as outdated, which means that its KV may depend on KV from
        before an invalidation. Call this when vLLM looks for the request's cache hits.

        The request holds no blocks at that point, so it is outdated only if such KV may reach it
        through a transfer from a prefill engine.
        """
        if self._siblings.may_bring_outdated_kv(request):
            self._prefix_cache.outdated.add(request)
        else:
            self._prefix_cache.outdated.discard(request)

    def is_outdated(self, request: "Request") -> bool:
        """Return whether the request's KV may depend on KV from before an invalidation."""
        return bool(self._reason_to_drop) or request in self._prefix_cache.outdated

    def apply(self) -> None:
        """Empty vLLM's prefix cache if an invalidation requires that. Call this only between two
        passes of vLLM's scheduler.
        """
        if not self._reason_to_drop:
            return
        if num_blocks := self._prefix_cache.drop_all(self._scheduler.requests.values()):
            logger.warning(
                "dropped %d blocks from the prefix cache, because %s",
                num_blocks,
                self._reason_to_drop,
            )
        self._stale_caches.prefix_cache_was_reset()
        self._reason_to_drop = ""

    def on_invalidation(self) -> None:
        """Record that the namespace was invalidated, so that the next `apply` empties vLLM's prefix
        cache, and start ignoring the hits of other connectors that may hold invalidated KV.

        The cache is not emptied here, because every lookup's reply carries the epoch, so this can
        be called in the middle of a pass of vLLM's scheduler.
        """
        self._reason_to_drop = "the pool's pages were invalidated"
        self._siblings.mute_after_invalidation(self.has_used_pool)

    def run_schedule(self, call: Call, *args: object, **kwargs: object) -> object:
        """Apply any invalidation that is due, and then run the scheduler's pass, `call`."""
        if len(self._scheduler.requests) > len(self._scheduler.running):
            self._poll_node()
        self.apply()
        if not self._awaits_epoch:
            return call(*args, **kwargs)
        # vLLM does not let a connector hold back a request that scores a part of its prompt.
        with self._prefix_cache.hidden():
            return call(*args, **kwargs)

    def _poll_node(self) -> None:
        try:
            self._awaits_epoch = not self._pool.has_caught_up(BRIEF_WAIT_S)
        except PoolError:
            self._awaits_epoch = False
            self._reason_to_drop = "the check for invalidations timed out waiting for the node"
        self._store.poll_node()
