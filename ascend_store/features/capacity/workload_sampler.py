"""What engines ask of the node, whether or not it has it: for estimates and traces.

A state machine. Between two messages the processor's caches go cold, and the same work costs
several times as much as in a loop. So a message is only noted, and the work is done in batches.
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
from ascend_store.protocol.request_stats import RequestStats

_BATCH, _BATCH_BYTES = 256, 8 << 20
_YOUNG = 2048
"""Batches are smaller for so many requests: the tables are untouched, and the policy changes."""
_MAX_OPEN = 1 << 13
"""Requests that wait to be admitted, and those that may still be generating."""
_RING = 4 * _MAX_OPEN
_MAX_LAYOUTS = 256


class WorkloadSampler(NodeObserver):
    def __init__(self, memory: MemoryTier) -> None:
        self.steps = TraceBuffer()
        self._capacity_bytes, self._clock = memory.capacity_bytes, memory.rules.clock
        self._seen_prefixes, self._prospects = (
            memory.seen_prefixes,
            memory.eviction.predicted_scores,
        )
        self._estimator = HitRateEstimator(memory.capacity_bytes)
        self._sizes: dict[tuple[str, bytes], PageSizes] = {}
        self._notes: list[tuple[Any, ...]] = []
        """Each has a method, and its arguments."""
        self._room = _BATCH_BYTES // 8
        self._num_requests = 0
        self._waiting: dict[tuple[str, str, int], int] = {}
        """Each request's number, until it is admitted."""
        self._ends: dict[bytes, tuple[int, int, PageSizes, PredictedScores | None]] = {}
        """By the last whole page of a request: its number and its length in pages."""
        self._uses: list[PageAccess] = []
        self._admitted: list[tuple[int, int, int]] = []
        self._hits = column(_RING * (len(MEMORY_FACTORS) + 1), np.float64).reshape(_RING, -1)
        """By request. An engine tells only later how much of that it had itself."""
        self._tokens_hit, self._tokens_asked = np.zeros(len(MEMORY_FACTORS) + 1), 0

    def on_lookup(self, engine: wire.EngineInfo | None, lookup: wire.LookupRequest) -> None:
        if engine:
            self._notes.append(
                (WorkloadSampler._arrive, engine, lookup, self._clock(), self._prospects())
            )
            self._room -= _BATCH_BYTES // _BATCH + len(lookup.prefix) + len(lookup.checkpoints)
            if self._room <= 0:
                self._settle()

    def on_save(self, pages: PageRun) -> None:
        """Pages that no prompt has had were generated, and the next turn may hit them."""
        if not self._seen_prefixes.has_first(pages.keys):
            self._notes.append((WorkloadSampler._generate, pages))
            self._room -= _BATCH_BYTES // _BATCH // 4
            if self._room <= 0:
                self._settle()

    def on_report(self, engine: wire.EngineInfo | None, report: wire.StatsReport) -> None:
        if engine and (visits := report.requests):
            self._notes.append((WorkloadSampler._admit, engine, visits))
            self._room -= 1024 * len(visits)
            if self._room <= 0:
                self._settle()

    def catch_up(self) -> None:
        """Bring `steps` up to date."""
        notes, self._notes = self._notes, []
        self.steps.tick(self._clock(), len(notes))
        for note in notes:
            note[0](self, *note[1:])

    def status(self) -> dict[str, Any]:
        """The API's `Estimates`, in a node's status."""
        self._settle()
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

    def _arrive(
        self,
        engine: wire.EngineInfo,
        lookup: wire.LookupRequest,
        now: float,
        prospects: PredictedScores | None,
    ) -> None:
        """A request that queues asks again and again, and counts once."""
        name, profile = (engine.engine, lookup.request_id, lookup.num_tokens), engine.namespace_info
        if profile is None or not lookup.request_id or name in self._waiting:
            return
        sizes = self._sizes.get((profile.id, profile.layout_entry.layout)) or self._measure(profile)
        self._waiting[name] = number = self._num_requests
        self._num_requests += 1
        keys, keys_per_page = lookup.prefix, lookup.keys_per_page
        stop = len(keys) // (KEY_BYTES * keys_per_page)
        if prospects and not 0 < stop == sum(prospects.lengths):
            prospects = None
        self._use(number, PageAccess(keys, keys_per_page, 0, stop, sizes, prospects))
        if self.steps.is_heard:
            self.steps.add(
                TraceEvent(number, keys, keys_per_page, arrival=(now, lookup.num_tokens, sizes))
            )

    def _generate(self, pages: PageRun) -> None:
        if (end := self._ends.get(pages.parent)) is None or pages.owner.is_checkpoint:
            return
        number, start, sizes, prospects = end
        if sum(pages.shape.sizes) != sizes.page_bytes or start + pages.num_pages > wire.MAX_KEYS:
            return
        del self._ends[pages.parent]
        if prospects:
            prospects = PredictedScores(
                (pages.num_pages,), prospects.log_scores[-1:], prospects.trust
            )
        self._use(
            number, PageAccess(pages.keys, 1, start, start + pages.num_pages, sizes, prospects)
        )
        if self.steps.is_heard:
            self.steps.add(TraceEvent(number, pages.keys))

    def _admit(self, engine: wire.EngineInfo, visits: list[RequestStats]) -> None:
        for request, num_tokens, num_local, _, _ in visits:
            number = self._waiting.pop((engine.engine, request, num_tokens), None)
            if number is not None and 0 <= num_local <= num_tokens < 1 << 31:
                self._admitted.append((number, num_tokens, num_local))
                if num_local and self.steps.is_heard:
                    self.steps.add(TraceEvent(number, local_tokens=num_local))

    def _measure(self, profile: NamespaceInfo) -> PageSizes:
        spec, layout = profile.spec, profile.layout_entry.layout
        page = sum(whole_shape(spec, layout, spec.page_tokens, False).sizes)
        # Past every window, and in the middle of a chunk.
        span = min(max(group.span for group in spec.groups), 1 << 31)
        end = spec.align(5 * span // 2) + spec.alignment
        checkpoint = sum(whole_shape(spec, layout, end, True).sizes)
        if len(self._sizes) >= _MAX_LAYOUTS:
            self._sizes.clear()
        sizes = PageSizes(spec.page_tokens, min(page, 1 << 48), min(checkpoint, 1 << 48))
        return self._sizes.setdefault((profile.id, layout), sizes)

    def _use(self, number: int, use: PageAccess) -> None:
        keys, keys_per_page, start, stop, sizes, prospects = use
        if start and use.is_sampled:  # an answer comes in many saves, and has one checkpoint
            sizes = sizes._replace(checkpoint_bytes=min(sizes.checkpoint_bytes, 1))
        if stop:
            end = (stop - start) * keys_per_page * KEY_BYTES
            self._ends[keys[end - KEY_BYTES : end]] = number, stop, sizes, prospects
        self._uses.append(use)

    def _settle(self) -> None:
        self.catch_up()
        uses, self._uses = self._uses, []
        self._room = int(_BATCH_BYTES * min(max(self._num_requests / _YOUNG, 1 / 8), 1))
        if uses:
            hits = self._estimator.play(uses)[[not use.start for use in uses]]
            self._hits[np.arange(self._num_requests - len(hits), self._num_requests) % _RING] = hits
        if self._admitted:
            admitted, self._admitted = np.array(self._admitted), []
            numbers, tokens, local = admitted[admitted[:, 0] >= self._num_requests - _RING].T
            hits = self._hits[numbers % _RING] - local[:, None]
            self._tokens_hit += hits.clip(0, (tokens - local)[:, None]).sum(0)
            self._tokens_asked += int((tokens - local).sum())
        _trim(self._waiting)
        _trim(self._ends)


def _trim(table: dict[Any, Any]) -> None:
    for oldest in list(islice(table, max(0, len(table) - _MAX_OPEN))):
        del table[oldest]
