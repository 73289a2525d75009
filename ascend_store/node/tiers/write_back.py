"""Keeps the memory's pages in one lower tier, in the background. A state machine."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from math import inf

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.backend import Result
from ascend_store.core.pages import KEY_BYTES, PageRun, Tier, split_keys
from ascend_store.core.reasons import Reason
from ascend_store.node.memory.index import NONE, Rows, column, only
from ascend_store.node.memory.memory_tier import MemoryTier
from ascend_store.node.tiers.child_messages import TierCall, TierOp, TierReply
from ascend_store.node.tiers.tier_client import Action, TierClient
from ascend_store.settings import format_size
from ascend_store.storage.refusal_log import RefusalLog

logger = logging.getLogger(__name__)

DISK_SHARE = 0.9
"""The share of its disk that a node fills when it writes out its whole memory."""
_CHECK_PAGES = 512
_KEEPING_UP_S = 1.0
_MAX_REMOVALS = 1 << 14
"""That wait for a tier that is down. It evicts what is left over."""
_MAX_FAILURES = 3
"""Of one page's puts. The page may itself be what breaks the client."""


class WriteBack:
    """A new page is put. One that is in use, and has not been seen there for a while, is asked for
    and put if it is missing. The asking is what keeps a hot page from ageing out.

    Only the pages in flight are leased. Those that wait may be evicted, and are then shed.
    """

    def __init__(
        self,
        memory: MemoryTier,
        tier_client: TierClient,
        refresh_s: float,
        clock: Callable[[], float],
    ) -> None:
        self.tier_client = tier_client
        self.counts: Counter[str] = Counter()
        self.backlog_bytes = 0
        self._refusals = RefusalLog(f"the {tier_client.tier} ({tier_client.label})", logger)
        self._memory, self._refresh_s, self._clock = memory, refresh_s, clock
        self._due: NDArray[np.float64] = column(memory.max_pages + 1, np.float64)
        """By row, when a use should next lead to a check. Infinite while one is under way."""
        self._failures: NDArray[np.uint8] = column(memory.max_pages + 1, np.uint8)
        self._to_check: deque[PageRun] = deque()
        self._to_put: deque[PageRun] = deque()
        self._awaited: deque[PageRun] = deque()
        """Pages that an engine waits for. They are put first, and never shed."""
        self._to_remove: deque[PageRun] = deque(maxlen=_MAX_REMOVALS)
        self._is_backend = tier_client.tier is Tier.BACKEND
        self._is_checking = self._is_removing = False
        tier_client.subscribe_evictions(self._evicted)

    @property
    def error(self) -> str:
        """Why the tier refuses pages, or an empty string once it has stored one again."""
        return self._refusals.error

    @property
    def is_keeping_up(self) -> bool:
        """Whether a write should rather wait a moment than replace a page that is owed."""
        tier_client = self.tier_client
        return (
            tier_client.accepts_calls
            and 0 < self.backlog_bytes <= tier_client.speeds[TierOp.PUT].bytes_per_s * _KEEPING_UP_S
            and max(tier_client.oldest_s(TierOp.PUT), tier_client.oldest_s(TierOp.EXISTS))
            < _KEEPING_UP_S
        )

    def is_owed(self, row: int) -> bool:
        return bool(self._due.item(row) == inf)

    def on_saved(self, rows: Rows) -> None:
        """Without asking: a store may list a key whose value it has lost."""
        self._enqueue(self._to_put, self._memory.pages(rows))
        self._due[rows], self._failures[rows] = inf, 0

    def prioritize(self, rows: Rows) -> None:
        """An engine has begun to wait for these pages, which are in memory already."""
        for pages in reversed(list(self._memory.pages(rows))):
            self._to_check.appendleft(pages)
            self.backlog_bytes += _size(pages)
        self._due[rows] = inf

    def remove(self, pages: PageRun) -> None:
        self._to_remove.append(pages)

    def on_fetched(self, rows: Rows, is_there: bool) -> None:
        self._due[rows] = self._clock() + self._refresh_s if is_there else 0
        if not is_there:
            self.on_used(rows)

    def on_used(self, rows: Rows) -> None:
        if len(rows := rows[self._due[rows] <= self._clock()]):
            self._enqueue(self._to_check, self._memory.pages(rows))
            self._due[rows] = inf

    def start_over(self, rows: Rows) -> None:
        """Forget what waits, and see to these pages, in this order."""
        for queue in (self._to_check, self._to_put, self._awaited):
            self.backlog_bytes -= sum(map(_size, queue))
            queue.clear()
        self._enqueue(self._to_check, self._memory.pages(rows))

    def rank(self, rows: Rows) -> None:
        """Use these pages there once more, so that the first is the last to be evicted."""
        batches = [rows[at : at + _CHECK_PAGES] for at in range(0, len(rows), _CHECK_PAGES)]
        for batch in reversed(batches):
            self._enqueue(self._to_check, reversed(list(self._memory.pages(batch))))

    def pump(self) -> None:
        tier_client = self.tier_client
        # So much cannot all be in memory still.
        while self.backlog_bytes > 2 * self._memory.capacity_bytes and (
            queue := self._to_put or self._to_check
        ):
            self._settle(queue.popleft(), "shed")
        if not tier_client.knows_its_keys:
            return
        if self._to_check and not self._is_checking:
            pages, self._is_checking = _take(self._to_check, _CHECK_PAGES), True
            tier_client.call(
                TierOp.EXISTS, pages.keys, pages.shape, (), partial(self._checked, pages)
            )
        if self._to_remove and not self._is_removing:
            pages, self._is_removing = _take(self._to_remove, _CHECK_PAGES), True
            tier_client.call(TierOp.REMOVE, pages.keys, pages.shape, (), self._removed)
        while (queue := self._awaited or self._to_put) and (
            count := tier_client.num_pages_to_send(TierOp.PUT, queue[0].shape)
        ):
            pages = _take(queue, count)
            # While a page waits, it may be evicted and saved again in another layout.
            rows = self._memory.present_in_shape(pages)
            self._settle(_select(pages, rows == NONE), "shed")
            if rows.any():
                self._send(_select(pages, rows != NONE), rows[rows != NONE])

    def _send(self, pages: PageRun, rows: Rows) -> None:
        memory, tier, shape = self._memory, self.tier_client.tier, pages.shape
        release, parents, saved_at = memory.ref(rows), memory.parents(rows), memory.stored_at(rows)

        def hear(done: TierReply, when_safe: Callable[[Action], None]) -> None:
            self._put(pages, done.results)
            when_safe(release)
            # Of the nodes that have a part of a page, the first speaks for the backend.
            speaks = shape.is_whole or (tier is Tier.BACKEND and shape.sizes[0])
            if speaks and not pages.owner.is_in_transit:
                ok = np.frombuffer(done.results, np.uint8) == Result.OK
                keys, above = only(pages.keys, ok), only(parents, ok)
                memory.observers.on_pages_stored(
                    tier, keys, pages.owner, above, shape.size_bytes, saved_at[ok]
                )

        call = TierCall(op=TierOp.PUT, keys=pages.keys, shape=shape, saved_at=saved_at.tolist())
        call.offsets = memory.offsets(rows).tolist()
        self.tier_client.send(call, hear)

    def _removed(self, *_: object) -> None:
        self._is_removing = False

    def _evicted(self, keys: bytes) -> None:
        self._memory.observers.on_pages_removed(self.tier_client.tier, keys, Reason.EVICTED)

    def _enqueue(self, queue: deque[PageRun], runs: Iterable[PageRun]) -> None:
        for pages in runs:
            if queue is self._to_put:
                pages = self._enqueue_awaited(pages)
            if pages.keys and not pages.owner.is_in_transit:
                queue.append(pages)
                self.backlog_bytes += _size(pages)

    def _enqueue_awaited(self, pages: PageRun) -> PageRun:
        """Queue first the pages that another node's engine waits for, and return the others."""
        holds = self._memory.plugins.holds
        if not self._is_backend or not len(holds):
            return pages
        chosen = np.array([holds.is_awaited(key) for key in split_keys(pages.keys)], np.bool_)
        if not chosen.any():
            return pages
        self._awaited.append(awaited := _select(pages, chosen))
        self.backlog_bytes += _size(awaited)
        return _select(pages, ~chosen)

    def _checked(self, pages: PageRun, results: bytes, _: object) -> None:
        self._is_checking = False
        if Result.FAILED in results:
            self._to_check.appendleft(pages)
            return
        is_there = np.frombuffer(results, np.uint8) == Result.OK
        self._settle(_select(pages, is_there))
        if not is_there.all():
            self.backlog_bytes -= _size(absent := _select(pages, ~is_there))
            self._enqueue(self._to_put, [absent])

    def _put(self, pages: PageRun, results: bytes) -> None:
        codes, rows = np.frombuffer(results, np.uint8), self._memory.present_in_shape(pages)
        is_there, is_refused = codes == Result.OK, codes == Result.FULL
        has_failed = ~is_there & ~is_refused
        self._failures[rows[has_failed]] += 1
        again = has_failed & (self._failures[rows] < _MAX_FAILURES)
        if again.any():
            holds = self._memory.plugins.holds
            was_awaited = self._is_backend and holds.is_awaited(pages.keys[:KEY_BYTES])
            (self._awaited if was_awaited else self._to_put).appendleft(_select(pages, again))
        self._settle(_select(pages, is_there))
        self._settle(_select(pages, is_refused), "refused")
        self._settle(_select(pages, has_failed & ~again), "failed")
        if is_there.any():
            self._refusals.record("")
        elif is_refused.any():
            size = format_size(pages.shape.size_bytes)
            self._refusals.record(
                self.tier_client.refusal or f"it has no room for a page of {size}"
            )
        elif not again.all():
            self._refusals.record("its puts fail")
        count = results.count(Result.OK)
        self.counts[f"pages_written.{self.tier_client.tier}"] += count
        self.counts[f"bytes_written.{self.tier_client.tier}"] += count * sum(pages.shape.sizes)

    def _settle(self, pages: PageRun, loss: str = "") -> None:
        """`loss` is what they are counted as, if the tier does not have them."""
        if pages.keys:
            self.backlog_bytes -= _size(pages)
            rows = self._memory.present_in_shape(pages)
            self._due[rows] = 0 if loss else self._clock() + self._refresh_s
            self._failures[rows] = 0
            if self._is_backend:
                self._memory.plugins.holds.on_backend_write_ended(pages, is_stored=not loss)
            if pages.owner.is_in_transit:
                return
            if loss:
                self.counts[f"pages_{loss}.{self.tier_client.tier}"] += pages.num_pages
            self._memory.observers.on_write_back_ended(
                self.tier_client.tier, pages, is_stored=not loss
            )


def _size(pages: PageRun) -> int:
    return pages.num_pages * pages.shape.size_bytes


def _select(pages: PageRun, chosen: NDArray[np.bool_]) -> PageRun:
    return PageRun(only(pages.keys, chosen), b"", pages.shape, owner=pages.owner)


def _take(queue: deque[PageRun], count: int) -> PageRun:
    """Up to so many pages of one shape and origin, from the front."""
    shape, origin, keys = queue[0].shape, queue[0].owner, b""
    while queue and (room := count - len(keys) // KEY_BYTES):
        if (queue[0].shape, queue[0].owner) != (shape, origin):
            break
        pages = queue.popleft()
        keys += pages.sliced(0, room).keys
        if pages.num_pages > room:
            queue.appendleft(pages.sliced(room, pages.num_pages))
    return PageRun(keys, b"", shape, owner=origin)
