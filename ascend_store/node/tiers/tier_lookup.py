"""The part of a lookup that queries the lower tiers. This is a state machine."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.backend import Result
from ascend_store.core.pages import PageShape, Tier
from ascend_store.core.reasons import Reason
from ascend_store.node.invalidation.epoch_records import EpochRecords
from ascend_store.node.invalidation.fleet_membership import FleetMembership
from ascend_store.node.invalidation.membership import NodeIdentity
from ascend_store.node.invalidation.roster import Roster, RosterLimits
from ascend_store.node.memory.index import NONE, unpack
from ascend_store.node.memory.memory_tier import MemoryTier, short_page_positions
from ascend_store.node.memory.shapes import layout_index
from ascend_store.node.plugins import Send
from ascend_store.node.tiers.child_messages import TierOp
from ascend_store.node.tiers.direct_ranks import DirectRankRegistry
from ascend_store.node.tiers.layout_registry import LayoutDirectory, LayoutRegistry
from ascend_store.node.tiers.lookup_bursts import QueryBatcher, SearchWindow, SharedCalls
from ascend_store.node.tiers.tier_client import Action, TierClient
from ascend_store.protocol import wire

Positions = NDArray[np.intp]

_SLOW_TIER_S = 0.003
"""Before a lookup queries a tier whose latency is above this, the node sends the engine
`InProgress`. The engine's scheduler then stops blocking on the lookup, and collects the result
later.
"""
_FIRST_CHECKPOINTS = 64
"""A lookup searches a tier for checkpoints backwards from the end of the prompt. Its first call
asks for this many, and each further call asks for 8 times as many as the one before.
"""

_UNKNOWN, _ABSENT, _PRESENT = range(3)


class DryRun(NamedTuple):
    """The options of a search of the lower tiers that an operator's command makes, such as
    `locate`. Unlike an engine's lookup, such a search changes nothing in any tier.
    """

    farthest: Tier
    """The farthest tier that the search queries, in the order memory, disk, backend."""
    in_backend: NDArray[np.uint8]
    """For each key of the lookup, whether the backend has it: `_UNKNOWN`, `_ABSENT` or `_PRESENT`.
    The search asks the backend only about the unknown keys and stores the answers here, so that a
    command that runs on several nodes can pass them on instead of having each node ask again.
    """


class _PageLocations:
    """Records, for each key of one lookup, the tier that has the page and the page's layout.

    A *position* is an index into the prefix keys followed by the checkpoint keys. With three keys
    per page, seven prefix keys and two checkpoints (F is a full page, s is a short page):

        position   0 1 2 3 4 5 6   7 8
        key        s s F s s F s   checkpoints

    `tiers` has a `Tier` for each position, or 0 while the page has not been found.
    """

    def __init__(
        self, request: wire.LookupRequest, found: wire.LookupResult, memory: MemoryTier
    ) -> None:
        self.request, self.found, self._memory = request, found, memory
        self.keys = unpack(request.prefix + request.checkpoints, 2 * wire.MAX_KEYS)
        self.tiers = np.frombuffer(found.prefix + found.checkpoints, np.uint8).copy()
        self._layouts = [request.layout_entry.layout, *found.layouts]
        self._layout_indices = np.frombuffer(
            found.layout_indices or bytes(len(self.tiers)), np.uint8
        ).copy()
        if request.spans_nodes:
            self.tiers[:] = 0
        self._prefix, self._checkpoints = np.split(self.tiers, [len(found.prefix)])

    @property
    def num_missing_pages(self) -> int:
        """About how many pages the first query of a tier asks for."""
        keys_per_page = self.request.keys_per_page
        return int(np.count_nonzero(self._prefix[keys_per_page - 1 :: keys_per_page] == 0))

    def rounds(self) -> Iterator[Positions]:
        """Yield the batches of keys to ask one tier about, each as an array of indices into `keys`.
        The caller must `record` the reply to one batch before it takes the next, which depends on
        that reply.

        The first batch has the full pages that have not been found, and the short pages at which
        the hit could end so far. The second has the short pages at which it could end, given the
        full pages that the first batch found. The remaining batches have checkpoints.
        """
        keys_per_page, max_checkpoints = self.request.keys_per_page, len(self._checkpoints)
        if self.request.has_prefix:
            queried = self._absent_short_pages()
            whole = np.arange(keys_per_page - 1, len(self._prefix), keys_per_page)
            yield np.concatenate([whole[self._prefix[whole] == 0], queried])
            short = np.setdiff1d(self._absent_short_pages(), queried, assume_unique=True)
            if not self.request.spans_nodes:
                rows = self._memory.find(self.keys[short])
                self._prefix[short] = rows != NONE
                self._layout_indices[short] = self._memory.layouts(rows, self._layouts)
            yield short[self._prefix[short] == 0]
            max_checkpoints = min(max_checkpoints, _end_of_found(self._prefix))
        # A hit needs only the last checkpoint, which is nearly always at the end: search backwards.
        count = _FIRST_CHECKPOINTS
        stop = max_checkpoints
        while stop > (last := _end_of_found(self._checkpoints[:max_checkpoints])):
            start = max(last, stop - count)
            yield len(self._prefix) + np.arange(start, stop)
            stop, count = start, 8 * count

    def record(self, positions: Positions, tier: Tier, layout: bytes) -> None:
        """Record that `tier` has the pages whose indices in `keys` are `positions`, and that they
        are stored in `layout`.
        """
        if len(positions):
            self.tiers[positions] = tier
            self._layout_indices[positions] = layout_index(self._layouts, layout)

    def apply_cached(self, in_backend: NDArray[np.uint8], positions: Positions) -> Positions:
        """Reuse what an earlier search learned from the backend about the keys whose indices are
        `positions`. Record those that `in_backend` marks as present, and return the indices of
        those that the backend has not been asked about.
        """
        known = in_backend[positions]
        self.tiers[positions[known == _PRESENT]] = Tier.BACKEND
        return positions.compress(known == _UNKNOWN)

    def to_result(self) -> wire.LookupResult:
        """Return the lookup's result, which is the memory tier's result `found`, updated in place
        with the tier and the layout of each page that the search has found.
        """
        if len(self._layouts) > 1:
            self.found.layouts, self.found.layout_indices = (
                self._layouts[1:],
                self._layout_indices.tobytes(),
            )
        self.found.prefix = self._prefix.tobytes()
        self.found.checkpoints = self._checkpoints.tobytes()
        return self.found

    def _absent_short_pages(self) -> Positions:
        """Return the indices, in the lookup's keys, of the short pages that no tier has been found
        to have, and that would extend the hit beyond its last full page.
        """
        keys_per_page = self.request.keys_per_page
        has_page = self._prefix[keys_per_page - 1 :: keys_per_page] != 0
        positions = short_page_positions(has_page, keys_per_page, len(self._prefix))
        return positions.compress(self._prefix[positions] == 0)


def _end_of_found(tiers: NDArray[np.uint8]) -> int:
    """Return 1 + the index of the last page that some tier has, or 0 if no tier has any. `tiers`
    holds a `Tier` for each page that was found, and 0 for each other page.
    """
    return len(tiers.tobytes().rstrip(b"\0"))


@dataclass(eq=False, slots=True)
class TierSearch:
    """The caller's handle on one search of the lower tiers."""

    result: wire.LookupResult | None = None
    """The lookup's result, including the pages found in the lower tiers. It is None until the
    search has ended.
    """
    waiting_flow: "Iterator[TierSearch] | None" = None
    """The generator that is handling the lookup, and that is suspended until this search ends."""


@dataclass(eq=False)
class _RunningSearch:
    """The state of one lookup's search of the lower tiers, while that search is in progress."""

    search: _PageLocations
    handle: TierSearch
    send_progress: Send | None
    directory: LayoutDirectory
    deadline: float
    dry_run: DryRun | None
    steps: Iterator[TierClient] = field(default_factory=lambda: iter(()))
    """The rest of the search, as the generator that `TierLookups._steps` returned. Advancing it
    sends one call to a tier, and that call's reply advances it again.
    """
    timeout_reason: Reason | None = None
    """The miss reason to report if the lookup's deadline passes before the tier that is being
    queried has replied.
    """
    cutoffs: Sequence[str] = ()
    """The names of the records that hold a *cutoff* for this namespace's models: the time of an
    invalidation by model name. The search reads them from each tier, along with the namespace's
    epoch.
    """
    ticket: int | None = None
    """A sequence number from `EpochRecords.new_ticket` that marks when the search began, or None
    unless this node may have missed an invalidation. If it is set, the search reports no page
    unless the namespace's epoch has been read from the backend since the search began.
    """


class TierLookups:
    """Searches the disk and the backend for the pages that a lookup did not find in memory.

    It also owns what keeps invalidated pages from being served: the `EpochRecords`, which sync each
    namespace's epoch with the tiers, and the `Roster` of the nodes that share the backend.

    No search reports a page from a tier before that tier's epoch record has been read.
    """

    def __init__(
        self,
        memory: MemoryTier,
        tier_clients: Sequence[TierClient],
        ranks: DirectRankRegistry,
        clock: Callable[[], float],
        identity: NodeIdentity,
        roster_limits: RosterLimits,
    ) -> None:
        rules = memory.rules
        self.epochs = EpochRecords(rules, tier_clients, ranks, clock)
        self.roster: Roster | None = None
        self._backend = next(
            (tier_client for tier_client in tier_clients if tier_client.tier is Tier.BACKEND), None
        )
        if self._backend is not None:
            self.roster = Roster(
                identity, self._backend, ranks, self.epochs, rules, clock, roster_limits
            )
        self._fleet_membership = (
            FleetMembership(identity, rules, clock) if identity.is_in_fleet else None
        )
        self._has_disk = identity.has_disk
        self._layout_registry = LayoutRegistry(tier_clients, ranks, clock, wall_clock=rules.clock)
        self._ranks = ranks
        self._memory, self._tier_clients, self._clock = memory, tier_clients, clock
        self._running: dict[_RunningSearch, None] = {}
        """The searches in progress. This is a dict used as an ordered set, so that searches time
        out in a reproducible order, which a `set` of objects would not give.
        """
        self._window: SearchWindow[_RunningSearch] = SearchWindow()
        self._shared_calls = SharedCalls(clock)
        self._batchers = {tier_client: QueryBatcher(tier_client) for tier_client in tier_clients}
        self._progress_at = -inf
        """When an engine's search last ended with every answer that it needed from the tiers."""
        self._late_reason: Reason | None = None
        """The miss reason for a queued search that times out. It names the last tier called."""

    def __len__(self) -> int:
        return len(self._running) + len(self._window)

    def run(self, flow: Iterator[TierSearch]) -> None:
        """Advance `flow`, the generator that handles one lookup. If the generator yields a search
        of the lower tiers, it is advanced again when that search has ended.
        """
        if (search := next(flow, None)) is not None:
            search.waiting_flow = flow

    def start(
        self,
        request: wire.LookupRequest,
        found: wire.LookupResult,
        send_progress: Send | None = None,
        dry_run: DryRun | None = None,
    ) -> TierSearch:
        """Start to search the lower tiers for the pages of a lookup that are missing from `found`,
        which is the memory tier's result. Return a handle whose `result` is set when the search
        ends.

        The result is set at once if no tier needs to be queried, and otherwise by the request's
        deadline. In a burst, the search may first wait for its turn. That wait does not count
        toward the deadline for as long as the tiers keep completing other searches.

        `send_progress` identifies the client. It is called with an `InProgress` before the search
        waits for its turn, and before each call to a slow tier.
        """
        if dry_run:
            directory = self._layout_registry.get(request.directory)
        else:
            directory = self._layout_registry.use(request.directory, request.layout_entry)
        if self._fleet_membership and self._fleet_membership.has_expired:
            return TierSearch(_all_missing(found, Reason.FLEET_DOWN))
        if not self._tier_clients and not request.spans_nodes:
            found.incompatible_layouts = directory.incompatible_layouts(request.layout_entry)
            return TierSearch(found)
        search = _PageLocations(request, found, self._memory)
        running = _RunningSearch(
            search=search,
            handle=TierSearch(),
            send_progress=send_progress,
            directory=directory,
            deadline=self._clock() + request.wait_s,
            dry_run=dry_run,
        )
        running.steps = self._steps(running)
        is_crowded = len(self._window) > 0 or not self._window.has_room
        if is_crowded and send_progress and any(map(len, search.rounds())):
            send_progress(wire.InProgress(id=request.id))
            self._window.enqueue(send_progress, running)
        else:
            self._begin(running)
        return running.handle

    def leave(self, has_engines: bool) -> None:
        """At shutdown, remove this node from the backend's roster and from the fleet, so that later
        invalidations do not wait for the node to confirm them.

        The node stays a member if pages outlive it, on its disk or in running engines' own caches.
        """
        if has_engines or self._has_disk:
            return
        if self.roster is not None:
            self.roster.leave()
        if self._fleet_membership is not None:
            self._fleet_membership.leave()

    def tick(self) -> None:
        """Do the periodic work: sync the layout directories, the roster and the epoch records with
        the tiers where that is due, end each search whose deadline has passed, and start the queued
        searches for which there is room.
        """
        self._layout_registry.tick()
        if self.roster is not None:
            self.roster.tick()
        self.epochs.tick()
        now = self._clock()
        for running in [running for running in self._running if now > running.deadline]:
            running.search.found.error = running.timeout_reason
            self._finish(running)
        if self._window:
            self._advance_queue(now)

    def _advance_queue(self, now: float) -> None:
        """End the queued searches that are overdue, and start those that fit into the window."""
        for queued in self._window.remove_oldest(lambda each: now > self._queued_deadline(each)):
            queued.search.found.error = self._late_reason
            self._require_readings(queued)
            self._finish(queued)
        while (running := self._window.dequeue()) is not None:
            running.deadline = self._queued_deadline(running)
            self._begin(running)

    def _queued_deadline(self, queued: _RunningSearch) -> float:
        """Return a queued search's deadline, which moves on whenever the tiers complete a search.

        So a burst may take as long as it needs, but a stalled tier delays it no longer than it
        delays a single lookup.
        """
        return max(queued.deadline, self._progress_at + queued.search.request.wait_s)

    def _begin(self, running: _RunningSearch) -> None:
        self._running[running] = None
        if not running.dry_run:
            self._window.enter(running, running.search.num_missing_pages)
        self._require_readings(running)
        self._resume(running)

    def _require_readings(self, running: _RunningSearch) -> None:
        """Decide which records of invalidations the search must read before it reports a page."""
        namespace = running.search.request.owner.namespace
        is_unlisted = self.roster and not self.roster.may_trust_cached_epochs
        if namespace and (is_unlisted or self.epochs.may_have_missed_invalidation(namespace)):
            running.ticket = self.epochs.new_ticket()
        running.cutoffs = self._memory.rules.cutoffs(namespace)

    def _steps(self, running: _RunningSearch) -> Iterator[TierClient]:
        """Carry out one search: read the namespace's epoch from the tiers, and then ask the disk
        and the backend, in that order, for the pages that are still missing.

        The generator yields a tier's client after sending it a call, and is resumed by the reply.
        """
        request, found = running.search.request, running.search.found
        engine = request.direct_engine
        tiers = [each for each in self._tier_clients if each.moves_data or engine is not None]
        if running.dry_run:
            tiers = [each for each in self._tier_clients if each.tier <= running.dry_run.farthest]
        if request.spans_nodes:
            tiers = [each for each in tiers if each.tier is Tier.BACKEND]
            found.error = None if tiers else Reason.NO_BACKEND
        if tiers and engine is not None and not self._ranks.can_load(engine):
            found.error = Reason.BACKEND_DOWN
            return
        yield from self._read_epochs(running)
        if request.owner.epoch < self._memory.rules.epoch(request.owner.namespace):
            return  # A query would refresh the invalidated pages in the tiers' eviction order.
        for tier_client in tiers:
            yield from self._query_tier(running, tier_client)

    def _read_epochs(self, running: _RunningSearch) -> Iterator[TierClient]:
        """Read the epoch of the lookup's namespace from each tier, unless this node has read it
        recently enough, so that the search finds no invalidated page. Yield a tier's client after
        each call to it.
        """
        epochs, directory, request = self.epochs, running.directory, running.search.request
        namespace, resume = request.owner.namespace, partial(self._resume, running)
        ticket = running.ticket

        def can_query(tier_client: TierClient) -> bool:
            return epochs.can_exchange(tier_client) and not tier_client.skip_reason(request.wait_s)

        if not namespace:
            return
        epochs.use(namespace)
        backend = self._backend
        if backend and directory.has_unrecorded_pages is None and can_query(backend):
            self._expect_delay(running, backend)
            look = partial(self._layout_registry.look_for_unrecorded_pages, directory, backend)
            self._share_call(running, ("unrecorded pages", directory), look)
            yield backend
        if directory.has_unrecorded_pages is not None:
            epochs.note_unrecorded_pages(namespace, directory.has_unrecorded_pages)
        for cutoff in running.cutoffs:
            epochs.use(cutoff)
        for name in (*running.cutoffs, namespace):
            for tier_client in epochs.stale_tiers(name, needs_new_reading=ticket is not None):
                call = ("epoch", name, tier_client)
                if ticket is not None and can_query(tier_client):
                    # A call in flight may be older than this search, but the next one cannot be.
                    if self._shared_calls.join(call, request.wait_s, resume):
                        self._expect_delay(running, tier_client)
                        yield tier_client
                    if tier_client is backend and epochs.was_read(name, ticket):
                        continue
                if can_query(tier_client):
                    self._expect_delay(running, tier_client)
                    self._share_call(running, call, partial(epochs.exchange, name, tier_client))
                    yield tier_client

    def _share_call(
        self, running: _RunningSearch, name: Hashable, send: Callable[[Action], None]
    ) -> None:
        """Resume a search when the call for a tier's metadata with this name has ended. If another
        search has not sent that call already, `send` sends it.
        """
        resume = partial(self._resume, running)
        if not self._shared_calls.join(name, running.search.request.wait_s, resume):
            self._shared_calls.send(name, send, resume)

    def _expect_delay(self, running: _RunningSearch, tier_client: TierClient) -> None:
        """Send the engine an `InProgress` if the next call to this tier is likely to be slow."""
        if running.send_progress and (
            tier_client.latency_s > _SLOW_TIER_S or not tier_client.is_connected
        ):
            running.send_progress(wire.InProgress(id=running.search.request.id))

    def _query_tier(self, running: _RunningSearch, tier_client: TierClient) -> Iterator[TierClient]:
        """Query one tier for the pages that are still absent, in each compatible layout."""
        search, directory, request = running.search, running.directory, running.search.request
        registry, rounds = self._layout_registry, search.rounds()
        is_stale, refresh = registry.is_stale, registry.exchange
        if dry_run := running.dry_run:
            is_stale, refresh = registry.is_unread, registry.read
            if tier_client.tier is Tier.BACKEND and not tier_client.skip_reason(request.wait_s):
                rounds = (
                    search.apply_cached(dry_run.in_backend, positions) for positions in rounds
                )
        for number, positions in enumerate(filter(len, rounds)):
            if number == 0 and is_stale(directory, tier_client):
                if not self._prepare_call(running, tier_client):
                    return
                call = (refresh, directory, request.layout_entry, tier_client)
                self._share_call(running, call, partial(refresh, directory, tier_client))
                yield tier_client
            is_checkpoint = int(positions[0] >= len(search.found.prefix))
            for layout, num_shards, _ in directory.readable_by(request.layout_entry):
                absent = positions[search.tiers[positions] == 0]
                if not len(absent):
                    continue
                if not self._prepare_call(running, tier_client):
                    return
                shape = PageShape((1,) * num_shards[is_checkpoint], layout)
                on_done = partial(self._on_tier_reply, running, tier_client, absent, layout)
                keys = search.keys[absent].tobytes()
                if dry_run:
                    tier_client.call(TierOp.PEEK, keys, shape, (), on_done)
                else:
                    self._batchers[tier_client].ask(running, keys, shape, on_done)
                yield tier_client

    def _prepare_call(self, running: _RunningSearch, tier_client: TierClient) -> bool:
        """Return whether the search may send its next call to this tier. If it may not, for example
        because the tier is down or slow, store the miss reason as the `error` of the lookup's
        result.
        """
        request = running.search.request
        reason = tier_client.skip_reason(request.wait_s)
        for name in (request.owner.namespace, *running.cutoffs):
            reason = reason or self.epochs.distrust_reason(name, tier_client)
        # A flood of dry runs would make calls time out, and so open the circuit breaker.
        if running.dry_run and tier_client.oldest_s(TierOp.PEEK) > request.wait_s:
            reason = reason or tier_client.late_reason
        if reason:
            running.search.found.error = reason
            return False
        self._expect_delay(running, tier_client)
        return True

    def _resume(self, running: _RunningSearch) -> None:
        """Run the next step of a search, or finish the search if it has no steps left."""
        if running not in self._running:
            return
        if (tier_client := next(running.steps, None)) is None:
            has_called_a_tier = running.timeout_reason is not None
            if has_called_a_tier and not (running.dry_run or running.search.found.error):
                self._progress_at = self._clock()
            self._finish(running)
        else:
            running.timeout_reason = self._late_reason = tier_client.late_reason

    def _on_tier_reply(
        self,
        running: _RunningSearch,
        tier_client: TierClient,
        positions: Positions,
        layout: bytes,
        results: bytes,
        _: object = None,
    ) -> None:
        if running in self._running:
            is_present = np.frombuffer(results, np.uint8) == Result.OK
            running.search.record(positions[is_present], tier_client.tier, layout)
            if running.dry_run and tier_client.tier is Tier.BACKEND:
                running.dry_run.in_backend[positions] = np.where(is_present, _PRESENT, _ABSENT)
            if Result.PARTIAL in results and not running.dry_run:
                incomplete = positions[np.frombuffer(results, np.uint8) == Result.PARTIAL]
                keys = running.search.keys[incomplete]
                self._memory.observers.on_pages_missing(keys, Reason.SHARD_MISSING)
            if Result.FAILED in results:
                running.search.found.error = tier_client.down_reason
            self._resume(running)

    def _finish(self, running: _RunningSearch) -> None:
        """Set the search's result, and resume the lookup that waits for it."""
        self._running.pop(running, None)
        self._window.leave(running)
        for batcher in self._batchers.values():
            batcher.cancel(running)
        handle = running.handle
        handle.result = self._result(running)
        if handle.waiting_flow is not None:
            self.run(handle.waiting_flow)

    def _result(self, running: _RunningSearch) -> wire.LookupResult:
        found, namespace = running.search.to_result(), running.search.request.owner.namespace
        if self._fleet_membership and self._fleet_membership.has_expired:
            return _all_missing(found, Reason.FLEET_DOWN)
        if running.ticket is not None and not self.epochs.was_read(namespace, running.ticket):
            return _all_missing(found, found.error or Reason.BACKEND_DOWN)
        found.incompatible_layouts = running.directory.incompatible_layouts(
            running.search.request.layout_entry
        )
        if (running.search.tiers > Tier.MEMORY).any():
            found.speeds = {
                tier_client.tier: tier_client.speeds[TierOp.GET].bytes_per_s
                for tier_client in self._tier_clients
            }
            if (engine := running.search.request.direct_engine) is not None:
                found.speeds = {Tier.BACKEND: self._ranks.bytes_per_s(engine)}
        return found


def _all_missing(found: wire.LookupResult, error: Reason) -> wire.LookupResult:
    """Return a copy of the lookup result `found` in which every page is missing, with the miss
    reason `error`. A node replies with this when it may have missed an invalidation.
    """
    prefix, checkpoints = bytes(len(found.prefix)), bytes(len(found.checkpoints))
    return wire.LookupResult(
        id=found.id, prefix=prefix, checkpoints=checkpoints, num_seen=0, error=error
    )
