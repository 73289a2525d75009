"""Brings pages from the lower tiers into memory, each once however many want it."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ascend_store.core.backend import Result
from ascend_store.core.pages import KEY_BYTES, PageRun, Tier, split_keys
from ascend_store.core.reasons import PoolError, Reason
from ascend_store.node.memory.index import NONE, Rows, unpack
from ascend_store.node.memory.memory_tier import MemoryTier
from ascend_store.node.tiers.child_messages import TierCall, TierOp, TierReply
from ascend_store.node.tiers.tier_client import Action, TierClient
from ascend_store.storage.page_io import LOSSES

_LOOK_AHEAD_PAGES = 1024
_REMEMBER_S = 1.0
"""A page may fail before its reader gets to it. The reader should still learn why."""


class Fetcher:
    def __init__(
        self,
        memory: MemoryTier,
        tier_clients: Sequence[TierClient],
        on_landed: Callable[[Rows, TierClient], None],
        valid_since: Callable[[str, Tier], float],
        clock: Callable[[], float],
    ) -> None:
        """`valid_since` gives the time before which a namespace's pages in a tier may have been
        invalidated.
        """
        self._valid_since = valid_since
        self.counts: Counter[str] = Counter()
        self._memory, self._tier_clients, self._on_landed, self._clock = (
            memory,
            tier_clients,
            on_landed,
            clock,
        )
        self._under_way: dict[bytes, TierClient] = {}
        self._failed: dict[bytes, tuple[Reason, float]] = {}

    def is_under_way(self, pages: PageRun) -> bool:
        return pages.keys[:KEY_BYTES] in self._under_way

    def fetch(self, pages: PageRun) -> Reason:
        """A reader waits for the first of these. Gives the reason to blame, should it not come.

        Raises `PoolError` if it will not.
        """
        key = pages.keys[:KEY_BYTES]
        if key in self._failed:
            raise PoolError(self._failed[key][0])
        if key in self._under_way:
            return self._under_way[key].late_reason
        tier_client = self._source(pages)
        if count := tier_client.num_pages_to_send(TierOp.GET, pages.shape):
            return (
                tier_client.late_reason
                if self._get(tier_client, pages, count, urgent=True)
                else Reason.POOL_FULL
            )
        return tier_client.late_reason

    def read_ahead(self, runs: Sequence[PageRun]) -> None:
        """As far as the tiers have lanes free, and the memory has pages of less worth."""
        for run in runs:
            run = run.sliced(0, _LOOK_AHEAD_PAGES)
            while True:
                if not any(
                    tier_client.num_pages_to_send(TierOp.GET, run.shape)
                    for tier_client in self._tier_clients
                ):
                    return
                if not len(absent := np.flatnonzero(self._memory.rows(run) == NONE)):
                    break
                run = run.sliced(int(absent[0]), run.num_pages)
                if run.keys[:KEY_BYTES] in self._failed:
                    return
                try:
                    tier_client = self._source(run)
                except PoolError:
                    return
                count = tier_client.num_pages_to_send(TierOp.GET, run.shape)
                if not count or not self._get(tier_client, run, count, urgent=False):
                    return

    def tick(self) -> None:
        now = self._clock()
        self._failed = {key: entry for key, entry in self._failed.items() if entry[1] > now}

    def _source(self, pages: PageRun) -> TierClient:
        """The tier in which the lookup found the first page, or failing that a farther one."""
        # The lookup for a part of a page has asked the backend alone.
        found_in = pages.tiers[0] if pages.tiers and pages.shape.is_whole else Tier.MEMORY
        tier_clients = [
            tier_client for tier_client in self._tier_clients if tier_client.tier >= found_in
        ]
        for tier_client in tier_clients:
            if tier_client.accepts_calls:
                return tier_client
        raise PoolError(tier_clients[0].down_reason if tier_clients else Reason.EVICTED)

    def _get(self, tier_client: TierClient, pages: PageRun, count: int, urgent: bool) -> bool:
        if tiers := pages.tiers[:count]:
            count = len(tiers) - len(tiers.lstrip(tiers[:1]))
        rows = self._memory.allocate_for_fetch(pages.sliced(0, count), urgent)
        if len(rows):
            self._send(tier_client, pages, rows, Reason.EVICTED)
        return bool(len(rows))

    def _send(self, tier_client: TierClient, run: PageRun, rows: Rows, reason: Reason) -> None:
        """Get the first pages of the run into these rows."""
        keys, rules = run.keys[: len(rows) * KEY_BYTES], self._memory.rules
        self._under_way |= dict.fromkeys(split_keys(keys), tier_client)
        call = TierCall(op=TierOp.GET, keys=keys, shape=run.shape)
        call.offsets = self._memory.offsets(rows).tolist()
        call.saved_since = rules.clock() - rules.ttl_s(run.owner.namespace)
        losses, valid_since = LOSSES, self._valid_since(run.owner.namespace, tier_client.tier)
        if valid_since > call.saved_since:
            call.saved_since, losses = valid_since, LOSSES | {Result.EXPIRED: Reason.INVALIDATED}
        tier_client.send(call, partial(self._on_get_done, tier_client, run, rows, reason, losses))

    def _on_get_done(
        self,
        tier_client: TierClient,
        run: PageRun,
        rows: Rows,
        earlier: Reason,
        losses: dict[Result, Reason],
        done: TierReply,
        when_safe: Callable[[Action], None],
    ) -> None:
        results, pages = done.results, run.sliced(0, len(rows))
        keys, codes = split_keys(pages.keys), np.frombuffer(results, np.uint8)
        for key in keys:
            self._under_way.pop(key, None)
        reasons = {Result.MISSING: earlier} | losses
        farther = [
            other
            for other in self._tier_clients
            if other.tier > tier_client.tier and other.accepts_calls
        ]
        landed = rows[codes == Result.OK]
        self.counts[f"pages_fetched.{tier_client.tier}"] += len(landed)
        self.counts[f"bytes_fetched.{tier_client.tier}"] += len(landed) * sum(pages.shape.sizes)
        self.counts[f"pages_corrupt.{tier_client.tier}"] += results.count(Result.WRONG_SIZE)
        self.counts[f"pages_expired.{tier_client.tier}"] += results.count(Result.EXPIRED)
        again = []
        for i in np.flatnonzero(codes != Result.OK).tolist():
            when_safe(self._memory.abandon_fetch(int(rows[i])))
            again.append((i, reasons.get(Result(results[i]), tier_client.down_reason)))
            if loss := losses.get(Result(results[i])):
                self._lose(tier_client, pages.sliced(i, i + 1), loss)
        if results[-1] == Result.EXPIRED:
            self._expire(tier_client, run.sliced(len(rows), run.num_pages), losses[Result.EXPIRED])
        if len(landed):
            self._memory.commit_fetch(landed, np.array(done.saved_at)[codes == Result.OK])
        self._on_landed(landed, tier_client)
        for i, reason in again:
            rest = run.sliced(i, i + 1 if i + 1 < len(rows) else run.num_pages)
            if farther and len(
                row := self._memory.allocate_for_fetch(rest.sliced(0, 1), urgent=True)
            ):
                self._send(farther[0], rest, row, reason)
            else:
                self._failed[keys[i]] = (reason, self._clock() + _REMEMBER_S)

    def _expire(self, tier_client: TierClient, rest: PageRun, reason: Reason) -> None:
        """A lookup cannot tell a page's age, so each later load would find one more that is too
        old. An engine is about to compute these anyway.
        """
        if rest.keys and tier_client.accepts_calls:
            tier_client.call(TierOp.REMOVE, rest.keys, rest.shape, (), lambda *_: None)
            self._lose(tier_client, rest, reason)

    def _lose(self, tier_client: TierClient, pages: PageRun, reason: Reason) -> None:
        observers = self._memory.observers
        observers.on_pages_missing(unpack(pages.keys), reason)
        if tier_client.tier is Tier.BACKEND or pages.shape.is_whole:
            observers.on_pages_removed(tier_client.tier, pages.keys, reason, pages.owner)
