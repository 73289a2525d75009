"""Follows an engine's requests, and turns their block hashes into hits, loads and saves."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from math import inf
from typing import NamedTuple

from ascend_store.core.hit_rule import Hit, LookupResult, tokens_by_tier
from ascend_store.core.jobs import Job, JobOutcome
from ascend_store.core.keys import BlockTable, HashChain
from ascend_store.core.pages import Tier
from ascend_store.core.reasons import Mode, Reason
from ascend_store.core.shard_map import ShardMap
from ascend_store.core.specs import CacheSpec
from ascend_store.features.disagg.scheduler import DecodeWait
from ascend_store.features.hints.request_hints import HintedRequest, HintParser
from ascend_store.features.kv_events.tracker import EventSource, KVEventTracker
from ascend_store.protocol.clients import LookupClient
from ascend_store.protocol.hints import Hint
from ascend_store.protocol.request_stats import RequestStats
from ascend_store.scheduler.control_state import ControlState
from ascend_store.scheduler.job_tracker import BlockManager, JobTracker, OnSaved
from ascend_store.scheduler.miss_reasons import all_missed
from ascend_store.scheduler.pending_lookup import PendingLookup
from ascend_store.scheduler.prefill_rate import PrefillRateEstimator
from ascend_store.scheduler.request import RequestInfo, RequestState
from ascend_store.scheduler.save_plan import SavePolicy
from ascend_store.scheduler.saver import RequestSaver
from ascend_store.scheduler.stats_reporter import StatsReporter

_NEWS_INTERVAL_S = 0.1
_PROBE_INTERVAL_S = 1.0


class Match(NamedTuple):
    num_tokens: int
    """Beyond the engine's own hit."""
    fork: int
    """Where a checkpoint would serve later prompts, or 0. The engine should stop a chunk there."""


class StoreScheduler:
    """A state machine with no thread. The engine calls it in this order for each request:

    `arrive`, `match` until it has room, `admit`, `advance` for each step, then `finish`. After
    `preempt`, or a failed load, the request starts again at `match`. In each step it hands the
    workers `take_jobs`, and their outcomes go to `settle`.
    """

    def __init__(
        self,
        spec: CacheSpec,
        shards: ShardMap,
        pool: LookupClient,
        blocks: BlockManager,
        clock: Callable[[], float] = time.monotonic,
        standing: ControlState | None = None,
    ) -> None:
        self.spec, self.shards = spec, shards
        self.hold_hits = False
        """For an engine that cannot survive a failed load: hold a hit before reporting it."""
        self.catalog: KVEventTracker | None = None
        """For an engine that tells routers what the pool has."""
        self.on_invalidation: Callable[[], None] = lambda: None
        self.standing = standing or ControlState()
        self.standing.on_change = self._obey
        self.reports = StatsReporter(pool, clock())
        self.hints = HintParser(self.reports.counts)
        self.ledger = JobTracker(blocks, len(shards.ranks), self.reports)
        self._pool, self._clock = pool, clock
        self._requests: dict[str, RequestState] = {}
        self.awaiting_keys: set[str] = set()
        """Running requests that may still be saved, through `start_saving`, once they have keys."""
        self._pace = PrefillRateEstimator()
        self._next_news = clock() + _NEWS_INTERVAL_S
        self._next_probe = -inf

    def arrive(self, prompt: RequestInfo) -> None:
        """Start the lookup, so that its answer is there when the engine first asks."""
        self._inquire(prompt)

    def match(self, prompt: RequestInfo, num_local: int) -> Match | None:
        """None if the answer has not come. The engine may ask often, and drop what it is told."""
        request, inquiry = self._inquire(prompt)
        hit = inquiry.hit(num_local, self._clock())
        if hit is None:
            return None
        has_pages = self.spec.has_prefix or self.spec.needs_checkpoint(hit.position)
        request.mode = self.standing.mode
        may_load = prompt.may_load and request.mode is Mode.ON and not request.load_failed
        if request.wait is not None:
            if not may_load:
                request.wait.close()
            elif request.wait.goes_on(inquiry, hit, num_local):
                return None
        if not (may_load and has_pages):
            hit = hit._replace(position=num_local)
        if self.hold_hits and hit.position > num_local:
            held = inquiry.hold(hit, num_local, self._clock())
            if held is None:
                return None
            hit = hit if held else Hit(num_local, 0)
        request.num_local, request.hit, request.fork = num_local, hit, 0
        if not request.was_admitted:  # after that it would only meet its own trail
            shared = max(inquiry.seen or 0, hit.reach if self.spec.has_prefix else 0)
            request.fork = min(shared, self.spec.longest_hit(prompt.num_prompt_tokens))
        return Match(hit.position - num_local, request.fork if request.fork > hit.position else 0)

    def admit(
        self,
        request_id: str,
        num_external: int,
        targets: BlockTable,
        sources: BlockTable,
        saving: SavePolicy,
        fork: int = 0,
    ) -> None:
        """The engine has given the request blocks, and takes so many tokens of the last match.

        `targets` are the blocks to load into. `sources` is read from now on, and gives a state's
        block only while it holds the state at that block's end. `fork` is one that the engine saw.
        """
        request = self._requests.get(request_id)
        if request is None or (inquiry := request.inquiry) is None:
            return  # the engine says so again when the load has ended
        if (hint := request.prompt.hint) is not None and not request.was_admitted:
            self._start_hint(request, hint, inquiry.chain, saving)
        request.inquiry, request.was_admitted = None, True
        start = request.num_local + num_external
        request.prefill_start, request.prefill_started_at = start, None
        misses = request.misses(inquiry, start)
        visit = RequestStats(request_id, request.prompt.num_tokens, request.num_local, (), misses)
        if request.mode is Mode.ON:
            self._probe(inquiry, request.num_local)
        if self.catalog is not None and inquiry.presence and not inquiry.trouble:
            self.catalog.found(
                request.prompt.source, inquiry.chain, inquiry.presence, inquiry.found_at
            )
        if num_external:
            self._load(request, inquiry, request.hit._replace(position=start), targets, visit)
        else:
            inquiry.close()
            if request.wait is not None:
                request.wait.close()
            if request_id and not request.load_failed:  # that was told when it failed
                self.reports.visit(visit)
        request.wait = None
        if plan := request.plan_saves(inquiry, sources, saving, start, fork):
            cataloguing = partial(self._cataloguing, request.prompt.source, inquiry.chain)
            request.saver = RequestSaver(request_id, plan, self.ledger, request.offer, cataloguing)
            if self.standing.mode is Mode.OFF:
                request.abandon(Reason.SWITCHED_OFF)

    def bypass(
        self,
        request_id: str,
        num_tokens: int,
        num_local: int,
        hint: Hint | None = None,
        reason: Reason = Reason.BYPASSED,
    ) -> None:
        """The engine has admitted a request that must do without the pool."""
        if reason is Reason.HASHING:
            self.awaiting_keys.add(request_id)
        if hint is not None:
            self.hints.lacks_node(hint)
        misses = all_missed(reason, self.spec.longest_hit(num_tokens) - num_local)
        self.reports.visit(RequestStats(request_id, num_tokens, num_local, (), misses))

    def pause_saving(self) -> None:
        """The keys of running requests are in doubt. `start_saving` resumes each request."""
        for request_id, request in self._requests.items():
            if request.offer is not None:  # the engine that waits for these pages must be told
                request.abandon(Reason.HASHING)
            elif request.saver is not None:
                request.lose_blocks()
                self.awaiting_keys.add(request_id)

    def start_saving(self, prompt: RequestInfo, sources: BlockTable, saving: SavePolicy) -> None:
        """Save a request of `awaiting_keys` from its start. Call it until the request has left."""
        # With a length that grows, each call would ask the node anew.
        prompt = prompt._replace(num_tokens=prompt.num_prompt_tokens, handover=None)
        request, inquiry = self._inquire(prompt)
        if inquiry.hit(0, self._clock()) is None or prompt.id not in self.awaiting_keys:
            return  # the answer has not come, or has told of an invalidation
        self.awaiting_keys.remove(prompt.id)
        inquiry.close()
        request.inquiry, request.was_admitted = None, True
        plan = request.plan_saves(inquiry, sources, saving, start=0, fork=0)
        if plan is not None and self.standing.mode is not Mode.OFF:
            cataloguing = partial(self._cataloguing, prompt.source, inquiry.chain)
            request.saver = RequestSaver(prompt.id, plan, self.ledger, None, cataloguing)

    def advance(self, request_id: str, num_tokens: int) -> None:
        """Once this step has run, so many tokens will have their final KV."""
        request = self._requests.get(request_id)
        if request is None:
            return
        if request.prefill_start is not None:
            if request.prefill_started_at is None:
                request.prefill_started_at = self._clock()
            elif num_tokens > request.prompt.num_tokens:  # its first token has come back
                request.time_prefill(self._pace, self._clock())
        if (saver := request.saver) is not None:
            request.computing = True
            if saver.plan.advance(num_tokens):
                saver.save_due()

    def preempt(self, request_id: str) -> None:
        """The request's blocks are no longer its own."""
        self.awaiting_keys.discard(request_id)
        if (request := self._requests.get(request_id)) is not None:
            request.lose_blocks()

    def finish(self, request_id: str, num_tokens: int) -> None:
        """So many tokens have their final KV, and the engine is about to free the blocks."""
        self.awaiting_keys.discard(request_id)
        if (request := self._requests.pop(request_id, None)) is not None:
            self._finish(request, num_tokens)
        # Whoever gets the response may ask the node about it next.
        self._report(self.reports.has_visit(request_id))

    def load_failed(self, request_id: str) -> bool:
        return request_id in self._requests and self._requests[request_id].load_failed

    def hit_tiers(self, request_id: str) -> dict[Tier, int]:
        """Whence the tokens of the load that `admit` has started come."""
        request = self._requests.get(request_id)
        return (request and request.tiers) or {}

    def stop_saving(self, request_id: str | None = None, reason: Reason = Reason.STALE) -> None:
        """The KV of this request, or of all that are under way, may not answer to its keys."""
        if request_id is None:
            self.awaiting_keys.clear()
        else:
            self.awaiting_keys.discard(request_id)
        for name in self._requests if request_id is None else [request_id]:
            if name in self._requests:
                self._requests[name].abandon(reason)

    def withdraw_pages(self) -> None:
        """Routers are to forget all that they were told, and learn anew what is found."""
        if self.catalog is not None:
            self.catalog.remove(None, self._clock())

    def release_blocks(self) -> None:
        """Hold nothing of the engine's. See `JobTracker.release_all` for when that is safe."""
        self.ledger.release_all()
        for request in self._requests.values():
            if request.saver is not None:
                request.saver.release()

    def take_jobs(self) -> list[Job]:
        if self._clock() > self._next_news:
            self.hear_news()
        self._report()
        return self.ledger.take_jobs()

    def keep_in_touch(self) -> None:
        """Now and then, for an engine that is not stepping."""
        self.hear_news()
        self._report(at_once=True)

    def hear_news(self) -> None:
        self._next_news = self._clock() + _NEWS_INTERVAL_S
        orders, removed, _ = self._pool.news()
        if orders is not None:
            self.standing.hear(*orders)
        if self.catalog is not None and removed != b"":
            self.catalog.remove(removed, self._clock())

    def settle(self, outcomes: Iterable[JobOutcome]) -> None:
        self.ledger.settle(outcomes)
        self._report()

    def totals(self) -> Counter[str]:
        """Every count since the start."""
        return self.reports.totals()

    def _obey(self, was_invalidated: bool) -> None:
        for request in self._requests.values():
            if request.saver and self.standing.is_behind(request.saver.plan.chain.scope):
                request.abandon(Reason.INVALIDATED)
            elif self.standing.mode is Mode.OFF:
                request.abandon(Reason.SWITCHED_OFF)
        if was_invalidated:
            self.awaiting_keys.clear()
            self.withdraw_pages()
            self.on_invalidation()

    def _finish(self, request: RequestState, num_tokens: int) -> None:
        if request.inquiry is not None:
            request.inquiry.close()
        if num_tokens >= request.prompt.num_tokens:
            request.time_prefill(self._pace, self._clock())
        if request.saver is not None:
            # Until its first step, a request's count of tokens includes a load that may not end.
            if request.computing:
                request.saver.end_turn(num_tokens)
            request.saver.release()
        hinted, num_tokens = request.hinted, num_tokens * request.computing
        if hinted is not None and not hinted.tell(self._pool, num_tokens, has_ended=True):
            self.hints.lacks_node(hinted.hint)

    def _start_hint(
        self, request: RequestState, hint: Hint, chain: HashChain, saving: SavePolicy
    ) -> None:
        if not hint.num_for_node:
            return
        if self.shards.spans_nodes or self.standing.mode is Mode.OFF:
            self.hints.lacks_node(hint)
            return
        points = request.fork, self.spec.longest_hit(request.prompt.num_prompt_tokens)
        request.hinted = HintedRequest(hint, chain, points, saving.output)
        if hint.keeps or hint.releases:
            request.hinted.tell(self._pool, 0, has_ended=False)

    def _inquire(self, prompt: RequestInfo) -> tuple[RequestState, PendingLookup]:
        if (request := self._requests.get(prompt.id)) is None:
            request = self._requests[prompt.id] = RequestState(prompt)
        before, request.prompt = request.prompt, prompt
        same = before.scope is prompt.scope and before.num_tokens == prompt.num_tokens
        if request.inquiry is None or not same:
            if request.inquiry is not None:
                request.inquiry.close()
            request.lose_blocks()
            if self.catalog is not None:
                self.hear_news()  # what was removed before this question cannot undo its answer
            chain = HashChain(
                self.spec, self.shards, self.standing.current(prompt.scope), prompt.hashes
            )
            request.inquiry = PendingLookup(
                self._pool,
                self._pace,
                self.standing,
                chain,
                # The node keeps the keys of a lookup only if it names a request.
                prompt.id if prompt.hint is None or prompt.hint.stores else "",
                prompt.num_tokens,
                self._clock(),
            )
            if isinstance(prompt.handover, DecodeWait) and not request.was_admitted:
                request.wait, request.inquiry.takes_any_tier = prompt.handover, True
                request.wait.start(request.inquiry)
        return request, request.inquiry

    def _load(
        self,
        request: RequestState,
        inquiry: PendingLookup,
        hit: Hit,
        targets: BlockTable,
        visit: RequestStats,
    ) -> None:
        num_tokens, chain = hit.position - request.num_local, inquiry.chain
        # Should the engine cut a hit to where no page ends, the empty load fails on every rank.
        aligned = hit.position == self.spec.align(hit.position)
        found = inquiry.presence or LookupResult()
        runs = chain.load_runs(hit, request.num_local, targets, found) if aligned else ()
        tiers = {Tier.MEMORY: num_tokens}
        if any(run.tiers for run in runs):
            tiers = tokens_by_tier(self.spec, found, hit, request.num_local)
        request.tiers = tiers
        on_loaded, wait = self._cataloguing(request.prompt.source, chain), request.wait

        def on_end(failure: Reason | None) -> None:
            inquiry.close()
            if wait is not None:
                wait.close()
            if failure is None:
                self.reports.visit(visit._replace(hits=tuple(tiers.items())))
                if on_loaded is not None:
                    on_loaded(runs)
            else:
                request.load_failed = True  # or the engine would ask, and fail, for ever
                self.reports.visit(visit._replace(misses=((failure, num_tokens), *visit.misses)))

        may_give_up = not self.hold_hits and any(run.tiers for run in runs)
        worth_s = self._pace.patience_s(num_tokens) if may_give_up else inf
        if wait is not None:
            worth_s = max(worth_s, wait.timeout_s)
        self.ledger.load(request.prompt.id, runs, worth_s, on_end)

    def _probe(self, inquiry: PendingLookup, num_local: int) -> None:
        """A tier that no request loads from would never be seen to have recovered."""
        if inquiry.declined is not None and self._clock() > self._next_probe:
            self._next_probe = self._clock() + _PROBE_INTERVAL_S
            if page := inquiry.far_page(inquiry.declined, num_local):
                self._pool.prefetch(page)

    def _cataloguing(self, source: EventSource | None, chain: HashChain) -> OnSaved | None:
        """What to do once a job that starts now has put its pages into the node."""
        if self.catalog is None:
            return None
        return partial(self.catalog.copied, source, chain, self._clock())

    def _report(self, at_once: bool = False) -> None:
        self.reports.send(self._clock(), at_once or not (self._requests or len(self.ledger)))
