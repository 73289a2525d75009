"""Observes the requests that engines send, for the hit-rate estimator and for trace recording.

Each message from an engine is only queued at first, and the queue is processed in batches. That is
several times cheaper than processing each message as it arrives, because the CPU's caches go cold
between two messages. The sampler does no I/O.
"""

from itertools import islice
from typing import Any

import numpy as np

from ascend_store.core.namespace import NamespaceInfo
from ascend_store.core.pages import KEY_BYTES, MEMORY_FACTORS, PageRun
from ascend_store.core.shard_map import whole_shape
from ascend_store.features.capacity.hit_rate_estimator import (
    HitRateEstimator,
    PageAccess,
    PageSizes,
)
from ascend_store.features.capacity.trace_buffer import TraceBuffer, TraceEvent
from ascend_store.node.eviction import PredictedScores
from ascend_store.node.memory.index import column
from ascend_store.node.memory.memory_tier import MemoryTier
from ascend_store.node.plugins import NodeObserver
from ascend_store.protocol import wire
from ascend_store.protocol.answers import Answer
from ascend_store.protocol.request_stats import RequestStats

_BATCH_LOOKUPS, _BATCH_BYTES = 256, 8 << 20
"""The sampler processes its queue of engines' messages once the queue has about this many lookups,
or this many bytes of keys.
"""
_LOOKUP_COST = _BATCH_BYTES // _BATCH_LOOKUPS
"""The fixed cost, in bytes, that the sampler adds to the size of each queued lookup's keys. The
queue is processed when the total reaches `_BATCH_BYTES`, so this limits it to `_BATCH_LOOKUPS`
lookups even if their prompts are short.
"""
_SAVE_COST, _REPORTED_REQUEST_COST = _LOOKUP_COST // 4, 1024
_WARMUP_REQUESTS = 2048
"""Until the node has seen this many requests, the sampler processes its queue of engines' messages
in smaller batches, because the hit-rate estimator's tables are still cold and the eviction policy's
scores change fast.
"""
_MAX_OPEN = 1 << 13
"""The size limit of three tables: the requests that were looked up but that their engine has not
yet admitted, those that may still save generated pages, and those whose answer is awaited.
"""
_HITS_RING_SIZE = 4 * _MAX_OPEN
_MAX_LAYOUTS = 256


class WorkloadSampler(NodeObserver):
    """Observes the engines' lookups, saves and statistics reports on a node. It passes them in
    batches to a `HitRateEstimator`, and to the `TraceBuffer` that `ascend-store record` reads.
    """

    def __init__(self, memory: MemoryTier) -> None:
        self.trace = TraceBuffer()
        self._capacity_bytes, self._clock = memory.capacity_bytes, memory.rules.clock
        self._seen_prefixes = memory.seen_prefixes
        self._predicted_scores = memory.eviction.predicted_scores
        self._estimator = HitRateEstimator(memory.capacity_bytes)
        self._sizes: dict[tuple[str, bytes], PageSizes] = {}
        self._queue: list[tuple[Any, ...]] = []
        """The lookups, saves and reports that have not been processed yet. Each entry is a tuple of
        the `_process_*` method to call and that method's arguments.
        """
        self._batch_bytes_left = _BATCH_BYTES // 8
        self._num_requests = 0
        self._waiting: dict[tuple[str, str, int], int] = {}
        """The requests that were looked up, but that their engine has not yet reported as admitted.
        It maps (engine, request id, prompt length) to the serial number that the sampler gave the
        request.
        """
        self._chain_ends: dict[bytes, tuple[int, int, PageSizes, PredictedScores | None]] = {}
        """Finds the request that a save of generated pages continues. It maps the key of a
        request's last full page to (the request's serial number, its pages so far, their sizes,
        their eviction scores).
        """
        self._unanswered: dict[tuple[str, str], int] = {}
        """The recorded requests whose answer has not been reported. It maps (engine, request id) to
        the request's serial number.
        """
        self._accesses: list[PageAccess] = []
        self._admitted: list[tuple[int, int, int]] = []
        """The requests that engines have admitted (scheduled) since the hit-rate totals were last
        updated. Each is (its serial number, the tokens in its prompt, the tokens that hit in the
        engine's own prefix cache).
        """
        self._hits = column(_HITS_RING_SIZE * (len(MEMORY_FACTORS) + 1), np.float64).reshape(
            _HITS_RING_SIZE, -1
        )
        """The tokens that each recent request would hit (row) at each simulated memory size
        (column). A request's row is its serial number modulo `_HITS_RING_SIZE`.

        The hits wait here until the engine reports how much of the prompt its own cache had.
        """
        self._tokens_hit, self._tokens_asked = np.zeros(len(MEMORY_FACTORS) + 1), 0

    def on_lookup(self, engine: wire.EngineInfo | None, lookup: wire.LookupRequest) -> None:
        """Queue a lookup, with the scores that the eviction policy has just given its pages."""
        if engine:
            now, scores = self._clock(), self._predicted_scores()
            self._queue.append((WorkloadSampler._process_lookup, engine, lookup, now, scores))
            self._batch_bytes_left -= _LOOKUP_COST + len(lookup.prefix) + len(lookup.checkpoints)
            if self._batch_bytes_left <= 0:
                self._process_batch()

    def on_save(self, pages: PageRun) -> None:
        """Queue a save for the hit-rate estimator if no lookup has asked for its first page. Such
        pages hold generated tokens, which the conversation's next turn may hit. Other saves are
        ignored, because their pages are already known from the lookup.
        """
        if not self._seen_prefixes.has_first(pages.keys):
            self._queue.append((WorkloadSampler._process_save, pages))
            self._batch_bytes_left -= _SAVE_COST
            if self._batch_bytes_left <= 0:
                self._process_batch()

    def on_report(self, engine: wire.EngineInfo | None, report: wire.StatsReport) -> None:
        """Queue an engine's report of the requests that it has admitted, and of their answers."""
        if engine and report.answers:
            answers, now = report.answers, self._clock()
            self._queue.append((WorkloadSampler._process_answers, engine, answers, now))
            self._batch_bytes_left -= _REPORTED_REQUEST_COST * len(answers)
        if engine and (requests := report.requests):
            self._queue.append((WorkloadSampler._process_report, engine, requests))
            self._batch_bytes_left -= _REPORTED_REQUEST_COST * len(requests)
        if self._batch_bytes_left <= 0:
            self._process_batch()

    def catch_up(self) -> None:
        """Process the queued lookups, saves and reports, so that the buffer `trace` has their
        events for `ascend-store record`. Unlike `_process_batch`, this does not update the hit-rate
        estimates.
        """
        queued, self._queue = self._queue, []
        self.trace.begin_batch(self._clock(), len(queued))
        for entry in queued:
            entry[0](self, *entry[1:])

    def status(self) -> dict[str, Any]:
        """Bring the hit-rate estimates up to date with all queued messages, and return them as the
        `estimates` part of the node's status. The result is empty until there are tokens to count.
        """
        self._process_batch()
        if not (asked := self._tokens_asked):
            return {}
        sizes = [
            {
                "memory_factor": factor,
                "capacity_bytes": int(factor * self._capacity_bytes),
                "tokens_hit": int(hit),
                "hit_rate": hit / asked,
            }
            for factor, hit in zip((*MEMORY_FACTORS, 0.0), self._tokens_hit.tolist(), strict=True)
        ]
        return {"estimates": {"tokens_asked": asked, "sizes": sizes}}

    def _process_lookup(
        self,
        engine: wire.EngineInfo,
        lookup: wire.LookupRequest,
        now: float,
        scores: PredictedScores | None,
    ) -> None:
        """Record a request's prompt for the estimator and the trace. A request that waits in the
        engine's queue may be looked up many times, but only its first lookup is recorded.
        """
        request_key, info = (
            (engine.engine, lookup.request_id, lookup.num_tokens),
            engine.namespace_info,
        )
        if info is None or not lookup.request_id or request_key in self._waiting:
            return
        sizes = self._sizes.get((info.id, info.layout_entry.layout)) or self._measure_pages(info)
        self._waiting[request_key] = number = self._num_requests
        self._num_requests += 1
        keys, keys_per_page = lookup.prefix, lookup.keys_per_page
        stop = len(keys) // (KEY_BYTES * keys_per_page)
        if scores and not 0 < stop == sum(scores.lengths):
            scores = None
        self._add_access(number, PageAccess(keys, keys_per_page, 0, stop, sizes, scores))
        if self.trace.is_recording:
            self._unanswered[engine.engine, lookup.request_id] = number
            self.trace.add(
                TraceEvent(number, keys, keys_per_page, arrival=(now, lookup.num_tokens, sizes))
            )

    def _process_save(self, pages: PageRun) -> None:
        """Record a save of generated tokens for the estimator and the trace. The save is ignored
        unless it consists of full pages that directly follow the last page of a tracked request.
        """
        if (end := self._chain_ends.get(pages.parent)) is None or pages.owner.is_checkpoint:
            return
        number, start, sizes, scores = end
        if sum(pages.shape.sizes) != sizes.page_bytes or start + pages.num_pages > wire.MAX_KEYS:
            return
        del self._chain_ends[pages.parent]
        if scores:
            scores = PredictedScores((pages.num_pages,), scores.log_scores[-1:], scores.trust)
        self._add_access(
            number, PageAccess(pages.keys, 1, start, start + pages.num_pages, sizes, scores)
        )
        if self.trace.is_recording:
            self.trace.add(TraceEvent(number, pages.keys))

    def _process_report(self, engine: wire.EngineInfo, requests: list[RequestStats]) -> None:
        """Record that an engine has admitted these requests, and how many tokens of each hit in the
        engine's own prefix cache. Only admitted requests count toward the estimated hit rates.
        """
        for request_id, num_tokens, num_local, _, _ in requests:
            number = self._waiting.pop((engine.engine, request_id, num_tokens), None)
            if number is not None and 0 <= num_local <= num_tokens < 1 << 31:
                self._admitted.append((number, num_tokens, num_local))
                if num_local and self.trace.is_recording:
                    self.trace.add(TraceEvent(number, local_tokens=num_local))

    def _process_answers(
        self, engine: wire.EngineInfo, answers: list[tuple[str, Answer]], now: float
    ) -> None:
        """Add the answers that an engine reported at the time `now` to the trace."""
        for request_id, answer in answers:
            number = self._unanswered.pop((engine.engine, request_id), None)
            if number is not None and self.trace.is_recording:
                self.trace.add(TraceEvent(number, end=(now, answer)))

    def _measure_pages(self, info: NamespaceInfo) -> PageSizes:
        """Compute and cache the size of a namespace's pages and checkpoints."""
        spec, layout = info.spec, info.layout_entry.layout
        page = sum(whole_shape(spec, layout, spec.page_tokens, False).sizes)
        # Measure a typical checkpoint: beyond every sliding window, and in the middle of a chunk.
        span = min(max(group.span for group in spec.groups), 1 << 31)
        end = spec.align(5 * span // 2) + spec.alignment
        checkpoint = sum(whole_shape(spec, layout, end, True).sizes)
        if len(self._sizes) >= _MAX_LAYOUTS:
            self._sizes.clear()
        sizes = PageSizes(spec.page_tokens, min(page, 1 << 48), min(checkpoint, 1 << 48))
        return self._sizes.setdefault((info.id, layout), sizes)

    def _add_access(self, number: int, access: PageAccess) -> None:
        """Add a request's prompt or generated pages to the estimator's next batch. `number` is the
        request's serial number.

        This also remembers the key of the last page, so that a later save which names that page as
        its parent can be attributed to the same request.
        """
        keys, keys_per_page, start, stop, sizes, scores = access
        if start and access.is_sampled:
            # Output arrives in many saves but has one checkpoint, so count its size only once.
            sizes = sizes._replace(checkpoint_bytes=min(sizes.checkpoint_bytes, 1))
        if stop:
            end = (stop - start) * keys_per_page * KEY_BYTES
            self._chain_ends[keys[end - KEY_BYTES : end]] = number, stop, sizes, scores
        self._accesses.append(access)

    def _process_batch(self) -> None:
        """Process all queued messages, and estimate each new request's hit at every simulated
        memory size. Add the hits of the requests that have been admitted to the totals that
        `status` reports.
        """
        self.catch_up()
        accesses, self._accesses = self._accesses, []
        self._batch_bytes_left = int(
            _BATCH_BYTES * min(max(self._num_requests / _WARMUP_REQUESTS, 1 / 8), 1)
        )
        if accesses:
            hits = self._estimator.play(accesses)[[not access.start for access in accesses]]
            self._hits[
                np.arange(self._num_requests - len(hits), self._num_requests) % _HITS_RING_SIZE
            ] = hits
        if self._admitted:
            admitted, self._admitted = np.array(self._admitted), []
            numbers, tokens, local = admitted[
                admitted[:, 0] >= self._num_requests - _HITS_RING_SIZE
            ].T
            hits = self._hits[numbers % _HITS_RING_SIZE] - local[:, None]
            self._tokens_hit += hits.clip(0, (tokens - local)[:, None]).sum(0)
            self._tokens_asked += int((tokens - local).sum())
        _trim(self._waiting)
        _trim(self._chain_ends)
        _trim(self._unanswered)


def _trim(table: dict[Any, Any]) -> None:
    """Drop a table's oldest entries until it has at most `_MAX_OPEN`."""
    for oldest in list(islice(table, max(0, len(table) - _MAX_OPEN))):
        del table[oldest]
