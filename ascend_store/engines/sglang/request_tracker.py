"""Finds the request behind each lookup and load, and reports its hits and misses to the node.

This needs patches, because SGLang passes a storage backend only page keys from the middle of a
chain, and not the request that they belong to.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ascend_store.core.hit_rule import Hit, tokens_by_tier
from ascend_store.core.lookup import LookupResult
from ascend_store.core.math import cdiv
from ascend_store.core.reasons import Reason
from ascend_store.core.specs import CacheSpec
from ascend_store.engines.patching import Call
from ascend_store.engines.sglang.identity import namespace_fields
from ascend_store.protocol.request_stats import RequestStats


class PrefixMatch(NamedTuple):
    """What a lookup found. Pages are counted from the head of the chain."""

    num_hit_pages: int
    num_full_pages: int
    """The number of leading pages that were found for all full-attention layers.

    The hit is shorter than this if the sliding-window or Mamba state at its end is missing.
    """
    tiers: bytes
    miss_reason: Reason
    """Why the page after the first `num_full_pages` is absent."""
    outage: Reason | None = None
    """The error, if the pool or one of its tiers could not be queried."""


@dataclass
class RequestTrace:
    """The state of one request, from its arrival until its first forward pass."""

    id: str
    num_tokens: int
    request: "weakref.ref[Any]"
    is_stored: bool
    """Whether the request's KV may be saved. If not, the node is not given the request's id, so
    that nobody can pin its pages or record its keys.
    """
    was_looked_up: bool = False
    """Whether the node has answered a lookup for this request, perhaps before a retraction."""
    match: PrefixMatch | None = None
    why_not_loaded: Reason = Reason.BYPASSED
    """The miss reason to report for pages that the lookup found, but that were not loaded.

    It is `BYPASSED` until a load begins, since SGLang skips a hit that is short, or for which it
    has no free memory.
    """


class RequestTracker:
    """Tracks one scheduler's requests. `SchedulerHooks` installs the `around_` methods."""

    def __init__(self, spec: CacheSpec, report: Callable[[RequestStats], None]) -> None:
        self._spec, self._report = spec, report
        self._traces: dict[str, RequestTrace] = {}
        self._local = threading.local()

    @property
    def current(self) -> RequestTrace | None:
        """The request for which the calling thread is looking up or loading pages, if any."""
        return vars(self._local).get("trace")

    def around_prefetch(
        self, tree_cache: Any, prefetch: Call, req: Any, *args: object, **kwargs: object
    ) -> Any:
        """Run SGLang's prefetch from storage, and create a `RequestTrace` if the request has none.

        The trace is dropped when the request is garbage-collected.
        """
        tree_cache.hicache_storage_pass_prefix_keys = True  # So that a save names its parent.
        traces, name = self._traces, req.rid
        if name not in traces or traces[name].request() is not req:
            num_tokens = len(req.origin_input_ids) + len(req.output_ids)
            request = weakref.ref(req, lambda _: traces.pop(name, None))
            traces[name] = RequestTrace(
                name,
                num_tokens,
                request,
                is_stored=not req.skip_radix_cache_insert,
                was_looked_up=len(req.output_ids) > 0,
            )
        return prefetch(req, *args, **kwargs)

    def around_lookup(self, query: Call, operation: Any, *args: object, **kwargs: object) -> Any:
        """Run SGLang's storage lookup, after setting `operation.prefix_keys` to the keys of all
        earlier pages of the prompt.

        SGLang's own list omits the keys in the last node of its radix tree.
        """
        trace = self._traces.get(operation.request_id)
        operation.prefix_keys = [operation.last_hash] if operation.last_hash else []
        if operation.last_hash and trace and (req := trace.request()):
            tokens = req.full_untruncated_fill_ids[:]
            media = getattr(req, "media_prefix_identity", None)
            hashes = namespace_fields.page_hashes(
                tokens, self._spec, req.extra_key, req.cache_salt, media
            )
            if operation.last_hash in hashes:
                operation.prefix_keys = hashes[: hashes.index(operation.last_hash) + 1]
        return self.around_operation(query, operation, *args, **kwargs)

    def around_operation(
        self, method: Call, operation: Any, *args: object, **kwargs: object
    ) -> Any:
        """Run SGLang's lookup or load, so that `current` returns that operation's request on this
        thread in the meantime.
        """
        self._local.trace = self._traces.get(operation.request_id)
        try:
            return method(operation, *args, **kwargs)
        finally:
            self._local.trace = None

    def around_batch(self, run_batch: Call, batch: Any, *args: object, **kwargs: object) -> Any:
        """Run SGLang's `run_batch`. For each request whose first forward pass this is, report its
        hits and misses to the node, and stop tracing it.
        """
        if self._traces and batch.forward_mode.is_extend():
            for req in batch.reqs:
                # SGLang counts a request's hits once, and not again after a retraction.
                if (trace := self._traces.pop(req.rid, None)) and not req.output_ids:
                    num_local = req.cached_tokens_device + req.cached_tokens_host
                    self._report(self._stats_of(trace, num_local, req.cached_tokens_storage))
        return run_batch(batch, *args, **kwargs)

    def _stats_of(self, trace: RequestTrace, num_local: int, num_loaded: int) -> RequestStats:
        page, start = self._spec.page_tokens, num_local + num_loaded
        longest = self._spec.align(trace.num_tokens - 1 - self._spec.lookahead)
        match = trace.match or PrefixMatch(0, 0, b"", Reason.BYPASSED)
        result = LookupResult(prefix=match.tiers.ljust(cdiv(start, page), b"\0"))
        hits = tokens_by_tier(self._spec, result, Hit(start, start), num_local)
        misses = []
        for reason, end in (
            (trace.why_not_loaded, match.num_hit_pages * page),
            (match.outage or Reason.NO_CHECKPOINT, match.num_full_pages * page),
            (match.outage or match.miss_reason, longest),
        ):
            if end > start:
                misses.append((reason, end - start))
                start = end
        by_tier = tuple(hits.items())
        return RequestStats(trace.id, trace.num_tokens, num_local, by_tier, tuple(misses))
