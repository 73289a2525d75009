"""What engines ask of the node, whether or not it has it: for estimates and traces.

A state machine. All that can wait is left to a batch.
"""

from collections import deque
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ascend_store.core.pages import KEY_BYTES, MEMORY_FACTORS, Pages
from ascend_store.core.profile import Profile
from ascend_store.core.shards import whole_shape
from ascend_store.node.eviction import Prospects
from ascend_store.node.index import column
from ascend_store.node.shadows import Shadows, Sizes, Use
from ascend_store.node.tier import MemoryTier
from ascend_store.pool import wire

_BATCH, _BATCH_BYTES = 256, 8 << 20
_MAX_OPEN = 1 << 13
"""Requests that wait to be admitted, and those that may still be generating."""
_RING = 4 * _MAX_OPEN
_MAX_LOG_BYTES, _STEP_BYTES = 32 << 20, 256
_MAX_LAYOUTS, _LISTENER_S = 256, 60.0


class Step(NamedTuple):
    """A request's arrival, its admission, or pages that it has generated."""

    request: int
    keys: bytes = b""
    """Of whole pages, or with `per_page` keys to each."""
    per_page: int = 1
    local_tokens: int = 0
    arrival: tuple[float, int, Sizes] | None = None
    """The time, and the prompt's tokens."""


class Log:
    """The latest steps. It is empty unless somebody has listened within the last minute."""

    def __init__(self) -> None:
        self.steps: deque[Step] = deque()
        self.sequence = 0
        """Of the last step, logged or not."""
        self._size_bytes, self._until = 0, 0.0

    def listen(self, now: float) -> None:
        self._until = now + _LISTENER_S

    def is_heard(self, now: float) -> bool:
        """If not, the step is counted as lost."""
        if now < self._until:
            return True
        self.sequence, self._size_bytes = self.sequence + 1, 0
        self.steps.clear()
        return False

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self.sequence += 1
        self._size_bytes += len(step.keys) + _STEP_BYTES
        while self._size_bytes > _MAX_LOG_BYTES:
            self._size_bytes -= len(self.steps.popleft().keys) + _STEP_BYTES


class Demand:
    def __init__(self, memory: MemoryTier) -> None:
        self.log = Log()
        self._memory, self._clock = memory, memory.rules.clock
        self._shadows = Shadows(memory.capacity_bytes)
        self._sizes: dict[tuple[str, bytes], Sizes] = {}
        self._num_requests = 0
        self._waiting: dict[tuple[str, str, int], int] = {}
        """Each request's number, until it is admitted."""
        self._ends: dict[bytes, tuple[int, int, Sizes, Prospects | None]] = {}
        """By the last whole page of a request: its number and its length in pages."""
        self._uses: list[Use] = []
        self._batch_bytes = 0
        self._admitted: list[tuple[int, int, int]] = []
        self._hits = column(_RING * (len(MEMORY_FACTORS) + 1), np.float64).reshape(_RING, -1)
        """A ring, by request. An engine tells only later how much of that it had itself."""
        self._tokens_hit, self._tokens_asked = np.zeros(len(MEMORY_FACTORS) + 1), 0

    def looked_up(self, engine: wire.Describe | None, lookup: wire.Lookup) -> None:
        """The policy has just been told of it. A request that queues asks again and again."""
        if engine is None or (profile := engine.profile) is None or not lookup.request:
            return
        name = (engine.engine, lookup.request, lookup.num_tokens)
        if name in self._waiting or lookup.origin.epoch != self._memory.rules.epoch(profile.id):
            return
        sizes = self._sizes.get((profile.id, profile.listing.layout)) or self._measure(profile)
        self._waiting[name] = number = self._num_requests
        self._num_requests += 1
        keys, per_page = lookup.prefix, lookup.per_page
        stop = len(keys) // (KEY_BYTES * per_page)
        prospects = self._memory.eviction.prospects()
        if prospects and not 0 < stop == sum(prospects.lengths):
            prospects = None
        self._use(number, Use(keys, per_page, 0, stop, sizes, prospects))
        if self.log.is_heard(now := self._clock()):
            self.log.add(Step(number, keys, per_page, arrival=(now, lookup.num_tokens, sizes)))

    def saving(self, pages: Pages) -> None:
        """Whole pages beyond a prompt's end were generated, and its next turn may hit them."""
        if (end := self._ends.get(pages.parent)) is None or pages.origin.is_checkpoint:
            return
        number, start, sizes, prospects = end
        if (
            self._memory.was_asked_for(pages.keys[:KEY_BYTES])  # it is of the next turn's prompt
            or sum(pages.shape.sizes) != sizes.page_bytes
            or start + pages.num_pages > wire.MAX_KEYS
        ):
            return
        del self._ends[pages.parent]
        if prospects:
            prospects = Prospects((pages.num_pages,), prospects.worths[-1:], prospects.trust)
        self._use(number, Use(pages.keys, 1, start, start + pages.num_pages, sizes, prospects))
        if self.log.is_heard(self._clock()):
            self.log.add(Step(number, pages.keys))

    def reported(self, engine: wire.Describe | None, report: wire.Report) -> None:
        for request, num_tokens, num_local, _, _ in report.visits:
            number = self._waiting.pop((engine.engine if engine else "", request, num_tokens), None)
            if number is not None and 0 <= num_local <= num_tokens < 1 << 31:
                self._admitted.append((number, num_tokens, num_local))
                if num_local and self.log.is_heard(self._clock()):
                    self.log.add(Step(number, local_tokens=num_local))

    def status(self) -> dict[str, Any]:
        """The API's `Estimates`, in a node's status."""
        self._settle()
        if not (asked := self._tokens_asked):
            return {}
        capacity = self._memory.capacity_bytes
        sizes = [
            {
                "memory_factor": factor,
                "capacity_bytes": int(factor * capacity),
                "tokens_hit": int(hit),
                "hit_rate": hit / asked,
            }
            for factor, hit in zip((*MEMORY_FACTORS, 0.0), self._tokens_hit.tolist(), strict=True)
        ]
        return {"estimates": {"tokens_asked": asked, "sizes": sizes}}

    def _measure(self, profile: Profile) -> Sizes:
        spec, layout = profile.spec, profile.listing.layout
        page = sum(whole_shape(spec, layout, spec.page_tokens, False).sizes)
        # Past every window, and in the middle of a chunk.
        span = min(max(group.span for group in spec.groups), 1 << 31)
        end = spec.align(5 * span // 2) + spec.alignment
        checkpoint = sum(whole_shape(spec, layout, end, True).sizes)
        if len(self._sizes) >= _MAX_LAYOUTS:
            self._sizes.clear()
        sizes = Sizes(spec.page_tokens, min(page, 1 << 48), min(checkpoint, 1 << 48))
        return self._sizes.setdefault((profile.id, layout), sizes)

    def _use(self, number: int, use: Use) -> None:
        keys, per_page, start, stop, sizes, prospects = use
        if stop:
            end = (stop - start) * per_page * KEY_BYTES
            self._ends[keys[end - KEY_BYTES : end]] = number, stop, sizes, prospects
        self._uses.append(use)
        self._batch_bytes += len(keys)
        if len(self._uses) >= _BATCH or self._batch_bytes >= _BATCH_BYTES:
            self._settle()

    def _settle(self) -> None:
        if uses := self._uses:
            hits = self._shadows.play(uses)[[not use.start for use in uses]]
            numbers = np.arange(self._num_requests - len(hits), self._num_requests)
            self._hits[numbers % _RING] = hits
            self._uses, self._batch_bytes = [], 0
        if self._admitted:
            admitted = np.array(self._admitted)
            numbers, tokens, local = admitted[admitted[:, 0] >= self._num_requests - _RING].T
            hits = self._hits[numbers % _RING] - local[:, None]
            self._tokens_hit += hits.clip(0, (tokens - local)[:, None]).sum(0)
            self._tokens_asked += int((tokens - local).sum())
            self._admitted = []
        _trim(self._waiting)
        _trim(self._ends)


def _trim(table: dict[Any, Any]) -> None:
    for oldest in list(islice(table, max(0, len(table) - _MAX_OPEN))):
        del table[oldest]
