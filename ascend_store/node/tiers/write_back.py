"""Copies the memory tier's pages to one lower tier in the background. This is a state machine."""

import logging
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from math import inf

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.backend import Result
from ascend_store.core.pages import KEY_BYTES, PageRun, Tier, split_keys
from ascend_store.core.reasons import Reason
from ascend_store.node.memory.index import NONE, Rows, column, select_keys
from ascend_store.node.memory.memory_tier import MemoryTier
from ascend_store.node.tiers.child_messages import TierCall, TierOp, TierReply
from ascend_store.node.tiers.tier_client import Action, TierClient
from ascend_store.settings import format_size
from ascend_store.storage.refusal_log import RefusalLog

logger = logging.getLogger(__name__)

DISK_SHARE = 0.9
"""When a node writes the pages in its memory to its disk, as at shutdown, it selects the best pages
up to this fraction of the disk tier's size.
"""
_CHECK_PAGES = 512
"""The most pages in one `EXISTS` or `REMOVE` call."""
_MAX_LAG_S = 1.0
"""A lower tier counts as keeping up with saves if it can write all its queued pages within this
time. A save then waits for room, rather than evict a page that has not been written yet.
"""
_MAX_REMOVALS = 1 << 14
"""The most requests to remove pages that may wait for a tier, as they do while it is down. Beyond
that the oldest are dropped, and their pages stay until the tier evicts them.
"""
_MAX_FAILURES = 3
"""The node gives up writing a page to a tier after this many failed attempts, because that page may
itself be what crashes the tier's client.
"""


class WriteAdmission(ABC):
    """Chooses the pages that a `WriteBack` writes, for a tier that should not get all of them."""

    @abstractmethod
    def admit(self, rows: Rows) -> Rows:
        """Return the rows of the pages to write now, in the order in which to write them.

        `rows` is not empty, and has pages that the tier lacks and that were just saved or used.
        `WriteBack.is_withheld` is true for them. The result may include other withheld pages.
        """

    @abstractmethod
    def on_written(self, size_bytes: int) -> None:
        """Observe that this many bytes have been written to the tier."""


class WriteBack:
    """Queues pages for one lower tier, and sends the calls that store them there.

    A newly saved page is put at once. A page that is in use is checked with `EXISTS` at most once
    in `refresh_s`, and is put again if the tier has lost it. That check also refreshes the page in
    the tier's eviction order, so that the tier does not evict a page that only hits in memory.

    A page's memory is protected from reuse only while the call that writes it is in flight. A page
    that is still queued may therefore be evicted, and its write-back is then shed.

    If there is an `admission`, only the pages that it admits are put. The others are *withheld*,
    and are offered to it again at each hit.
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
        """The total bytes of the pages that wait to be written to the tier, or to be checked for
        presence there. This includes the pages of calls in flight.
        """
        self.admission: WriteAdmission | None = None
        self.is_withheld: NDArray[np.bool_] = column(memory.max_pages + 1, np.bool_)
        """For each page's row, whether the tier lacks the page because it was not admitted."""
        self._admission_guard = memory.plugins.guards["write_budget"]
        self._refusals = RefusalLog(f"the {tier_client.tier} ({tier_client.label})", logger)
        self._memory, self._refresh_s, self._clock = memory, refresh_s, clock
        self._check_at: NDArray[np.float64] = column(memory.max_pages + 1, np.float64)
        """For each page's row, the time after which a hit makes the node check that the tier still
        has the page. It is infinite while a check or a put is pending.
        """
        self._failures: NDArray[np.uint8] = column(memory.max_pages + 1, np.uint8)
        self._to_check: deque[PageRun] = deque()
        self._to_put: deque[PageRun] = deque()
        self._to_put_first: deque[PageRun] = deque()
        """The pages of P/D transfers that a decode engine on another node is waiting for. They are
        written before all other pages, and are not dropped when the backlog grows too large.
        """
        self._to_remove: deque[PageRun] = deque(maxlen=_MAX_REMOVALS)
        self._is_backend = tier_client.tier is Tier.BACKEND
        self._is_checking = self._is_removing = False
        tier_client.subscribe_evictions(self._on_evicted)

    @property
    def error(self) -> str:
        """The reason why the tier refuses to store pages. It is empty if the tier has never refused
        a page, or has stored one since its last refusal.
        """
        return self._refusals.error

    @property
    def is_keeping_up(self) -> bool:
        """Whether the tier has pages left to write, and is expected to finish them within
        `_MAX_LAG_S`. A save that needs room should then wait, rather than evict a page that has not
        been written yet.
        """
        tier_client = self.tier_client
        return (
            tier_client.accepts_calls
            and 0 < self.backlog_bytes <= tier_client.speeds[TierOp.PUT].bytes_per_s * _MAX_LAG_S
            and max(tier_client.oldest_s(TierOp.PUT), tier_client.oldest_s(TierOp.EXISTS))
            < _MAX_LAG_S
        )

    def is_pending(self, row: int) -> bool:
        """Return whether the page in `row` is waiting to be written to the tier or to be checked
        for presence there, or is part of such a call in flight.
        """
        return bool(self._check_at.item(row) == inf)

    def on_saved(self, rows: Rows) -> None:
        """Queue newly saved pages to be written to the tier. The node does not first ask whether
        the tier has them, because a backend may report a key as present although it has lost the
        value.
        """
        self.is_withheld[rows] = False  # The rows may have held other pages before.
        if self.admission is None or self._memory.is_in_transit(rows):
            self._enqueue_puts(rows)
        else:
            self._offer(rows)

    def prioritize(self, rows: Rows) -> None:
        """Move the pages in `rows` to the front of the write-back, because an engine on another
        node is waiting for them. The tier is asked whether it has them, and those that it lacks are
        written.
        """
        for pages in reversed(list(self._memory.pages(rows))):
            self._to_check.appendleft(pages)
            self.backlog_bytes += _size_bytes(pages)
        self._check_at[rows] = inf

    def remove(self, pages: PageRun) -> None:
        """Queue the removal of pages from the tier."""
        self._to_remove.append(pages)

    def on_fetched(self, rows: Rows, is_stored: bool) -> None:
        """Handle pages that have just been fetched into memory from some lower tier.

        If `is_stored`, this tier has the pages, and the node need not check that again for
        `refresh_s`. Otherwise a check is queued at once, which writes the pages that this tier
        lacks.
        """
        self._check_at[rows] = self._clock() + self._refresh_s if is_stored else 0
        self.is_withheld[rows] = False
        if not is_stored:
            self.on_used(rows)

    def on_used(self, rows: Rows) -> None:
        """Handle a hit on the pages in `rows`. For each page that has not been checked within
        `refresh_s`, queue a check that the tier still has it. A page that the tier lacks is then
        written again. A withheld page needs no check, and gets another chance to be written.
        """
        if self.admission is not None and (is_withheld := self.is_withheld[rows]).any():
            self._offer(rows[is_withheld])
            rows = rows[~is_withheld]
        if len(rows := rows[self._check_at[rows] <= self._clock()]):
            self._enqueue(self._to_check, self._memory.pages(rows))
            self._check_at[rows] = inf

    def restart_with(self, rows: Rows) -> None:
        """Replace all queued checks and writes with the pages in `rows`, in that order. The tier is
        asked whether it has each page, and those that it lacks are written.
        """
        for queue in (self._to_check, self._to_put, self._to_put_first):
            self.backlog_bytes -= sum(map(_size_bytes, queue))
            queue.clear()
        self._enqueue(self._to_check, self._memory.pages(rows))

    def refresh_in_order(self, rows: Rows) -> None:
        """Make the tier's eviction order match `rows`, which lists the most valuable page first. An
        `EXISTS` counts as a use of a page, so this queues one for each page, from the last to the
        first.
        """
        batches = [rows[at : at + _CHECK_PAGES] for at in range(0, len(rows), _CHECK_PAGES)]
        for batch in reversed(batches):
            self._enqueue(self._to_check, reversed(list(self._memory.pages(batch))))

    def pump(self) -> None:
        """Send as many queued checks, removals and puts as the tier can take."""
        tier_client = self.tier_client
        # Most pages of a backlog this large have been evicted already, so shed the oldest.
        while self.backlog_bytes > 2 * self._memory.capacity_bytes and (
            queue := self._to_put or self._to_check
        ):
            self._complete(queue.popleft(), "shed")
        if not tier_client.is_connected:
            return
        if self._to_check and not self._is_checking:
            pages, self._is_checking = _take(self._to_check, _CHECK_PAGES), True
            tier_client.call(
                TierOp.EXISTS, pages.keys, pages.shape, (), partial(self._on_checked, pages)
            )
        if self._to_remove and not self._is_removing:
            pages, self._is_removing = _take(self._to_remove, _CHECK_PAGES), True
            tier_client.call(TierOp.REMOVE, pages.keys, pages.shape, (), self._on_removed)
        while (queue := self._to_put_first or self._to_put) and (
            count := tier_client.num_pages_to_send(TierOp.PUT, queue[0].shape)
        ):
            pages = _take(queue, count)
            # While a page waits, it may be evicted and saved again in another layout.
            rows = self._memory.present_in_shape(pages)
            self._complete(_select(pages, rows == NONE), "shed")
            if rows.any():
                self._send_put(_select(pages, rows != NONE), rows[rows != NONE])

    def _offer(self, rows: Rows) -> None:
        """Queue a put of those of these pages that the `admission` admits, and withhold the rest.
        If the admission has raised an exception, every page is put.
        """
        assert self.admission is not None
        is_new = ~self.is_withheld[rows]
        self.is_withheld[rows], self._check_at[rows] = True, 0
        admitted = self._admission_guard.call(self.admission.admit, rows)
        admitted = rows if admitted is None else admitted
        self.is_withheld[admitted] = False
        self._enqueue_puts(admitted)
        tier = self.tier_client.tier
        for pages in self._memory.pages(rows[is_new & self.is_withheld[rows]]):
            self.counts[f"pages_withheld.{tier}"] += pages.num_pages
            self._memory.observers.on_write_back_ended(tier, pages, Reason.WRITE_BUDGET)

    def _enqueue_puts(self, rows: Rows) -> None:
        self._enqueue(self._to_put, self._memory.pages(rows))
        self._check_at[rows], self._failures[rows] = inf, 0

    def _send_put(self, pages: PageRun, rows: Rows) -> None:
        """Send a `PUT`, and hold a refcount on its pages until their memory is safe to reuse."""
        memory, tier, shape = self._memory, self.tier_client.tier, pages.shape
        release, parents, saved_at = memory.ref(rows), memory.parents(rows), memory.stored_at(rows)

        def on_reply(reply: TierReply, when_safe: Callable[[Action], None]) -> None:
            self._on_put_done(pages, reply.results)
            when_safe(release)
            # If several nodes store shards of one page, only the node with shard 0 reports it.
            should_report = shape.is_whole or (tier is Tier.BACKEND and shape.sizes[0])
            if should_report and not pages.owner.is_in_transit:
                ok = np.frombuffer(reply.results, np.uint8) == Result.OK
                keys, parent_keys = select_keys(pages.keys, ok), select_keys(parents, ok)
                memory.observers.on_pages_stored(
                    tier, keys, pages.owner, parent_keys, shape.size_bytes, saved_at[ok]
                )

        call = TierCall(op=TierOp.PUT, keys=pages.keys, shape=shape, saved_at=saved_at.tolist())
        call.offsets = memory.offsets(rows).tolist()
        self.tier_client.send(call, on_reply)

    def _on_removed(self, *_: object) -> None:
        self._is_removing = False

    def _on_evicted(self, keys: bytes) -> None:
        self._memory.observers.on_pages_removed(self.tier_client.tier, keys, Reason.EVICTED)

    def _enqueue(self, queue: deque[PageRun], runs: Iterable[PageRun]) -> None:
        """Append pages to `queue`, which is the queue of `EXISTS` checks or the queue of puts, and
        count them in `backlog_bytes`.

        A page to be put goes to the priority queue instead if an engine on another node is waiting
        for it. Any other page that is stored only for a P/D transfer (`is_in_transit`) is not
        queued at all.
        """
        for pages in runs:
            if queue is self._to_put:
                pages = self._enqueue_awaited(pages)
            if pages.keys and not pages.owner.is_in_transit:
                queue.append(pages)
                self.backlog_bytes += _size_bytes(pages)

    def _enqueue_awaited(self, pages: PageRun) -> PageRun:
        """Add to the priority queue of puts those of `pages` that a decode engine on another node
        is waiting for. Return the remaining pages.
        """
        holds = self._memory.plugins.holds
        if not self._is_backend or not len(holds):
            return pages
        chosen = np.array([holds.is_awaited(key) for key in split_keys(pages.keys)], np.bool_)
        if not chosen.any():
            return pages
        self._to_put_first.append(awaited := _select(pages, chosen))
        self.backlog_bytes += _size_bytes(awaited)
        return _select(pages, ~chosen)

    def _on_checked(self, pages: PageRun, results: bytes, _: object) -> None:
        """Handle the reply to an `EXISTS`. End the write-back of the pages that the tier has, and
        queue the others to be written. If the call failed, queue the check again.
        """
        self._is_checking = False
        if Result.FAILED in results:
            self._to_check.appendleft(pages)
            return
        is_stored = np.frombuffer(results, np.uint8) == Result.OK
        self._complete(_select(pages, is_stored))
        if is_stored.all():
            return
        absent = _select(pages, ~is_stored)
        if self.admission is None:
            self.backlog_bytes -= _size_bytes(absent)
            self._enqueue(self._to_put, [absent])
            return
        rows = self._memory.present_in_shape(absent)
        self._complete(_select(absent, rows == NONE), "shed")
        if len(rows := rows[rows != NONE]):
            self.backlog_bytes -= len(rows) * pages.shape.size_bytes
            self._offer(rows)

    def _on_put_done(self, pages: PageRun, results: bytes) -> None:
        """Handle the reply to a `PUT`. Queue a page again if its write failed and it has attempts
        left, and end the write-back of every other page.
        """
        codes, rows = np.frombuffer(results, np.uint8), self._memory.present_in_shape(pages)
        is_stored, is_refused = codes == Result.OK, codes == Result.FULL
        has_failed = ~is_stored & ~is_refused
        self._failures[rows[has_failed]] += 1
        will_retry = has_failed & (self._failures[rows] < _MAX_FAILURES)
        if will_retry.any():
            holds = self._memory.plugins.holds
            was_awaited = self._is_backend and holds.is_awaited(pages.keys[:KEY_BYTES])
            (self._to_put_first if was_awaited else self._to_put).appendleft(
                _select(pages, will_retry)
            )
        self._complete(_select(pages, is_stored))
        self._complete(_select(pages, is_refused), "refused")
        self._complete(_select(pages, has_failed & ~will_retry), "failed")
        if is_stored.any():
            self._refusals.record("")
        elif is_refused.any():
            size = format_size(pages.shape.size_bytes)
            self._refusals.record(
                self.tier_client.refusal or f"it has no room for a page of {size}"
            )
        elif not will_retry.all():
            self._refusals.record("writes to it fail")
        count = results.count(Result.OK)
        self.counts[f"pages_written.{self.tier_client.tier}"] += count
        self.counts[f"bytes_written.{self.tier_client.tier}"] += count * sum(pages.shape.sizes)
        if self.admission is not None and count:
            self._admission_guard.call(self.admission.on_written, count * pages.shape.size_bytes)

    def _complete(self, pages: PageRun, loss: str = "") -> None:
        """End the write-back of these pages: subtract them from `backlog_bytes`, and notify the
        observers.

        `loss` is empty if the tier now has the pages. Otherwise it says why they were not written
        ("shed", "refused" or "failed"), and selects the counter to which they are added.
        """
        if pages.keys:
            self.backlog_bytes -= _size_bytes(pages)
            rows = self._memory.present_in_shape(pages)
            self._check_at[rows] = 0 if loss else self._clock() + self._refresh_s
            self._failures[rows] = 0
            if self._is_backend:
                self._memory.plugins.holds.on_backend_write_ended(pages, is_stored=not loss)
            if pages.owner.is_in_transit:
                return
            if loss:
                self.counts[f"pages_{loss}.{self.tier_client.tier}"] += pages.num_pages
            self._memory.observers.on_write_back_ended(
                self.tier_client.tier, pages, Reason.SAVE_SHED if loss else None
            )


def _size_bytes(pages: PageRun) -> int:
    return pages.num_pages * pages.shape.size_bytes


def _select(pages: PageRun, chosen: NDArray[np.bool_]) -> PageRun:
    """Return the pages for which `chosen` is true."""
    return PageRun(select_keys(pages.keys, chosen), b"", pages.shape, owner=pages.owner)


def _take(queue: deque[PageRun], count: int) -> PageRun:
    """Pop up to `count` pages from the front of a queue, and return them. Stop early at a page
    whose shape or owner differs from the first page's, because a `PageRun` has only one of each.
    """
    shape, owner, keys = queue[0].shape, queue[0].owner, b""
    while queue and (room := count - len(keys) // KEY_BYTES):
        if (queue[0].shape, queue[0].owner) != (shape, owner):
            break
        pages = queue.popleft()
        keys += pages.sliced(0, room).keys
        if pages.num_pages > room:
            queue.appendleft(pages.sliced(room, pages.num_pages))
    return PageRun(keys, b"", shape, owner=owner)
