"""The request behind each call. SGLang gives a storage backend only keys from mid-chain."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ascend_store.core.pages import Tier
from ascend_store.core.reasons import Reason
from ascend_store.core.specs import CacheSpec
from ascend_store.engines.patching import Call, wrap
from ascend_store.engines.sglang import hooks
from ascend_store.engines.sglang.identity import namespace_fields
from ascend_store.engines.sglang.lockstep import once_built
from ascend_store.protocol.request_stats import RequestStats


class PrefixMatch(NamedTuple):
    """What a lookup found, in pages from the chain's head."""

    hit: int
    reach: int
    """Of the pools that need every page."""
    tiers: bytes
    why_no_more: Reason
    outage: Reason | None = None
    """Why the pool, or a tier of it, could not be asked."""


@dataclass
class RequestTrace:
    """One request, from its arrival until its first step."""

    id: str
    num_tokens: int
    request: "weakref.ref[Any]"
    is_stored: bool
    """If not, the node is not told whose keys these are, so that nobody can pin or record them."""
    finding: PrefixMatch | None = None
    why_not_loaded: Reason = Reason.BYPASSED
    """Until a load begins: SGLang leaves out a hit that is short, or that it has no room for."""


class RequestTracker:
    def __init__(self, spec: CacheSpec, report: Callable[[RequestStats], None]) -> None:
        self._spec, self._report = spec, report
        self._trips: dict[str, RequestTrace] = {}
        self._local = threading.local()
        self._wrapped: list[tuple[object, str]] = []

    @property
    def current(self) -> RequestTrace | None:
        """The one that this thread is working for."""
        return vars(self._local).get("trip")

    def follow(self, scheduler: Any, controller: Any) -> None:
        def begin() -> None:
            self._tree = scheduler.tree_cache
            offloader = scheduler.decode_offload_manager
            if offloader is not None and offloader.cache_controller is controller:
                return  # This controller only saves a decode server's output.
            if not hooks.REQUEST_TRACKING.fits:
                return
            self._wrap(scheduler, "_prefetch_kvcache", self._arrive)
            self._wrap(scheduler, "run_batch", self._step)
            self._wrap(controller, "_storage_hit_query", self._look)
            self._wrap(controller, "_page_transfer", self._serve)

        once_built(scheduler, begin)

    def close(self) -> None:
        while self._wrapped:
            owner, name = self._wrapped.pop()
            setattr(owner, name, getattr(owner, name).__wrapped__)

    def _wrap(self, owner: object, name: str, around: Call) -> None:
        wrap(owner, name, around)
        self._wrapped.append((owner, name))

    def _arrive(self, prefetch: Call, req: Any, *args: object, **kwargs: object) -> Any:
        self._tree.hicache_storage_pass_prefix_keys = True  # so that a save names its parent
        trips, name = self._trips, req.rid
        if name not in trips or trips[name].request() is not req:
            num_tokens = len(req.origin_input_ids) + len(req.output_ids)
            request = weakref.ref(req, lambda _: trips.pop(name, None))
            trips[name] = RequestTrace(name, num_tokens, request, not req.skip_radix_cache_insert)
        return prefetch(req, *args, **kwargs)

    def _look(self, query: Call, operation: Any, *args: object, **kwargs: object) -> Any:
        """SGLang's own list of the keys before a lookup's leaves out the last node's."""
        trip = self._trips.get(operation.request_id)
        operation.prefix_keys = [operation.last_hash] if operation.last_hash else []
        if operation.last_hash and trip and (req := trip.request()):
            tokens = req.full_untruncated_fill_ids[:]
            media = getattr(req, "media_prefix_identity", None)
            hashes = namespace_fields.page_hashes(
                tokens, self._spec, req.extra_key, req.cache_salt, media
            )
            if operation.last_hash in hashes:
                operation.prefix_keys = hashes[: hashes.index(operation.last_hash) + 1]
        return self._serve(query, operation, *args, **kwargs)

    def _serve(self, method: Call, operation: Any, *args: object, **kwargs: object) -> Any:
        self._local.trip = self._trips.get(operation.request_id)
        try:
            return method(operation, *args, **kwargs)
        finally:
            self._local.trip = None

    def _step(self, run_batch: Call, batch: Any, *args: object, **kwargs: object) -> Any:
        if self._trips and batch.forward_mode.is_extend():
            for req in batch.reqs:
                # SGLang counts a request's hits once, and not again after a retraction.
                if (trip := self._trips.pop(req.rid, None)) and not req.output_ids:
                    num_local = req.cached_tokens_device + req.cached_tokens_host
                    self._report(self._visit(trip, num_local, req.cached_tokens_storage))
        return run_batch(batch, *args, **kwargs)

    def _visit(self, trip: RequestTrace, num_local: int, num_loaded: int) -> RequestStats:
        page, start = self._spec.page_tokens, num_local + num_loaded
        longest = self._spec.align(trip.num_tokens - 1 - self._spec.lookahead)
        found = trip.finding or PrefixMatch(0, 0, b"", Reason.BYPASSED)
        tiers = found.tiers[num_local // page : start // page].ljust(num_loaded // page, b"\0")
        hits = Counter(Tier(tier or Tier.MEMORY) for tier in tiers)
        misses = []
        for reason, end in (
            (trip.why_not_loaded, found.hit * page),
            (found.outage or Reason.NO_CHECKPOINT, found.reach * page),
            (found.outage or found.why_no_more, longest),
        ):
            if end > start:
                misses.append((reason, end - start))
                start = end
        by_tier = tuple((tier, count * page) for tier, count in hits.items())
        return RequestStats(trip.id, trip.num_tokens, num_local, by_tier, tuple(misses))
