"""Empties vLLM's prefix cache while requests are running.

vLLM's own `reset_prefix_cache` refuses while any block is in use, or preempts every request.
Removing the blocks' hashes is enough: a block without a hash can never be a hit, and the requests
that hold it are not disturbed. Those requests must then register no further hashes, because all the
KV that they go on to compute depends on the KV that was dropped.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING
from weakref import WeakSet

from ascend_store.engines.patching import Call, Patcher
from ascend_store.engines.vllm.versions import release

if TYPE_CHECKING:
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.request import Request


class PrefixCache:
    """Wraps vLLM's `BlockPool`, in order to empty or hide its prefix cache."""

    def __init__(self, block_pool: "BlockPool", patcher: Patcher) -> None:
        self._block_pool, self._patcher = block_pool, patcher
        self.outdated: WeakSet[Request] = WeakSet()
        """The requests whose KV may depend on invalidated KV. Their blocks must not enter vLLM's
        prefix cache.
        """
        for symbol in release().caching_methods:
            patcher.wrap(block_pool, symbol, self._cache_unless_outdated)

    def drop_all(self, requests: Iterable["Request"]) -> int:
        """Evict every cached block, mark `requests` as outdated, and return the number of blocks.

        Call this only between two passes of the scheduler. Within a pass, vLLM and other connectors
        tell the blocks of a hit from new blocks by their hashes.
        """
        self.outdated.update(requests)
        cached = {block.block_id for block in self._block_pool.blocks if block.block_hash}
        self._block_pool.evict_blocks(cached)
        return len(cached)

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Make every lookup miss while the context lasts, and keep the cache's contents."""
        lookup = self._block_pool.get_cached_block
        self._patcher.assign(
            self._block_pool, "BlockPool.get_cached_block", lambda *args, **kwargs: None
        )
        try:
            yield
        finally:
            self._patcher.assign(self._block_pool, "BlockPool.get_cached_block", lookup)

    def _cache_unless_outdated(
        self, call: Call, request: "Request", *args: object, **kwargs: object
    ) -> object:
        return None if request in self.outdated else call(request, *args, **kwargs)
