"""Lets requests with a common prefix share one load from the pool.

vLLM adds a load's blocks to its prefix cache only when the load has ended. Until then, each request
with the same prefix would load its own copy into its own blocks. So such a request waits in the
queue, without blocks, and afterwards hits vLLM's prefix cache like any other request.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from ascend_store.core.pages import Tier
from ascend_store.core.specs import CacheSpec

if TYPE_CHECKING:
    from vllm.v1.request import Request

_MAX_WAITS = 2
"""The most loads that one request waits for. A load may fail, or vLLM may evict its blocks at once,
and without a limit the requests of a burst would then load strictly one after another.
"""


class _Load(NamedTuple):
    request: "Request"
    end: int
    """The token position at which the load ends."""
    must_share: int
    """How many leading tokens a request must have in common with this load to wait for it."""


class SharedLoads:
    """Tracks the loads in flight, and decides which requests wait for them."""

    def __init__(self, spec: CacheSpec, is_outdated: Callable[["Request"], bool]) -> None:
        """`is_outdated` returns whether a request's blocks are kept out of the prefix cache."""
        self._spec, self._is_outdated = spec, is_outdated
        self._loads: dict[bytes, dict[str, _Load]] = {}
        """The loads, by their prompt's first block hash and then by request id."""
        self._first_hashes: dict[str, bytes] = {}
        self._awaited: dict[str, set[str]] = {}
        """For each request that has waited, the ids of the requests whose loads it waited for."""

    def add(self, request: "Request", start: int, tiers: Mapping[Tier, int]) -> None:
        """Record that the request has begun to load tokens from position `start` on.

        `tiers` has the number of those tokens that come from each tier.
        """
        self.remove(request.request_id)
        end = start + sum(tiers.values())
        if self._spec.has_checkpoints:
            must_share = end  # the load brings a window or a Mamba state for no other position
        else:
            # A copy of its own would compete with this load for the bus. So waiting is no slower
            # for a request that needs half of the load, unless the rest comes from a slower tier.
            # A prompt's last pages are evicted first, so the slowest tier has the load's end.
            first_slow_block_end = end - tiers[max(tiers)] + self._spec.alignment
            must_share = max(self._middle(start, end), first_slow_block_end)
        first_hash = self._first_hashes[request.request_id] = request.block_hashes[0]
        self._loads.setdefault(first_hash, {})[request.request_id] = _Load(request, end, must_share)

    def remove(self, request_id: str) -> None:
        """Forget a request's load and its waits. Call this when the request runs or finishes."""
        self._awaited.pop(request_id, None)
        if (first_hash := self._first_hashes.pop(request_id, None)) is not None:
            del self._loads[first_hash][request_id]
            if not self._loads[first_hash]:
                del self._loads[first_hash]

    def should_wait(self, request: "Request", start: int, end: int) -> bool:
        """Return whether a request that could load the tokens from `start` to `end` should instead
        wait for another request's load.

        A second load costs engine steps, so the other load must bring at least half of the tokens.
        """
        loads = self._loads.get(request.block_hashes[0])
        if not loads:
            return False
        awaited, middle = self._awaited.get(request.request_id, set()), self._middle(start, end)
        for other_id, load in loads.items():
            position = max(middle, load.must_share)
            if (
                position <= min(end, load.end)
                and self._hash_at(request, position) == self._hash_at(load.request, position)
                and self._will_be_cached(load.request)
                and (other_id in awaited or len(awaited) < _MAX_WAITS)
            ):
                self._awaited[request.request_id] = awaited | {other_id}
                if self._spec.has_checkpoints:
                    # vLLM caches a window or a Mamba state only here and at the prompt's end.
                    load.request.shared_prefix_boundary = load.end
                return True
        return False

    def _will_be_cached(self, request: "Request") -> bool:
        """Return whether vLLM has yet to add the request's loaded blocks to its prefix cache.

        vLLM does so when it takes the request out of the status below, which may be several steps
        after the copy has ended. A load that has failed or was undone has no computed tokens.
        """
        is_loading = request.status.name == "WAITING_FOR_REMOTE_KVS"
        return bool(is_loading and request.num_computed_tokens and not self._is_outdated(request))

    def _middle(self, start: int, end: int) -> int:
        """Return the first block boundary that is at least halfway from `start` to `end`."""
        return end - self._spec.align((end - start) // 2)

    def _hash_at(self, request: "Request", position: int) -> bytes:
        """Return the block hash that identifies the request's first `position` tokens."""
        block_hash: bytes = request.block_hashes[position // self._spec.hash_block_size - 1]
        return block_hash
