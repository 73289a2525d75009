"""The part of a lookup that asks the tiers below the memory. A state machine."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.backend import Result
from ascend_store.core.pages import PageShape, Tier
from ascend_store.core.reasons import Reason
from ascend_store.node.invalidation.epoch_records import EpochRecords
from ascend_store.node.invalidation.fleet_lease import FleetLease
from ascend_store.node.invalidation.membership import NodeIdentity
from ascend_store.node.invalidation.roster import Roster
from ascend_store.node.memory.index import NONE, unpack
from ascend_store.node.memory.memory_tier import MemoryTier, short_page_positions
from ascend_store.node.memory.shapes import place_in
from ascend_store.node.plugins import Send
from ascend_store.node.tiers.child_messages import TierOp
from ascend_store.node.tiers.direct_ranks import DirectRankRegistry
from ascend_store.node.tiers.layout_registry import LayoutDirectory, LayoutRegistry
from ascend_store.node.tiers.tier_client import TierClient
from ascend_store.protocol import wire

Positions = NDArray[np.intp]

_BRIEF_S = 0.003
"""If a tier takes longer than this, the engine is told to go on with its step."""
_FIRST_CHECKPOINTS = 64

_UNKNOWN, _ABSENT, _PRESENT = range(3)


class DryRun(NamedTuple):
    """Makes a search an operator's, which leaves no trace in any tier."""

    farthest: Tier
    in_backend: NDArray[np.uint8]
    """By position, what the backend has answered so far, here or on another node. 0 at first."""


class _Search:
    """Positions count the prefix keys, and then the checkpoints' keys."""

    def __init__(
        self, request: wire.LookupRequest, found: wire.LookupResult, memory: MemoryTier
    ) -> None:
        self.request, self.found, self._memory = request, found, memory
        self.keys = unpack(request.prefix + request.checkpoints, 2 * wire.MAX_KEYS)
        self.tiers = np.frombuffer(found.prefix + found.checkpoints, np.uint8).copy()
        self._layouts = [request.layout_entry.layout, *found.layouts]
        self._written_as = np.frombuffer(
            found.layout_indices or bytes(len(self.tiers)), np.uint8
        ).copy()
        if request.spans_nodes:
            self.tiers[:] = 0
        self._prefix, self._checkpoints = np.split(self.tiers, [len(found.prefix)])

    def rounds(self) -> Iterator[Positions]:
        """What to ask one tier. Each round follows from the answers to the one before."""
        keys_per_page, reach = self.request.keys_per_page, len(self._checkpoints)
        if self.request.has_prefix:
            asked = self._absent_short_pages()
            whole = np.arange(keys_per_page - 1, len(self._prefix), keys_per_page)
            yield np.concatenate([whole[self._prefix[whole] == 0], asked])
            short = np.setdiff1d(self._absent_short_pages(), asked, assume_unique=True)
            if not self.request.spans_nodes:
                rows = self._memory.find(self.keys[short])
                self._prefix[short] = rows != NONE
                self._written_as[short] = self._memory.layouts(rows, self._layouts)
            yield short[self._prefix[short] == 0]
            reach = min(reach, _end(self._prefix))
        # Only the last checkpoint is of use, and it is nearly always at the very end.
        count = _FIRST_CHECKPOINTS
        stop = reach
        while stop > (last := _end(self._checkpoints[:reach])):
            start = max(last, stop - count)
            yield len(self._prefix) + np.arange(start, stop)
            stop, count = start, 8 * count

    def note(self, positions: Positions, tier: Tier, layout: bytes) -> None:
        if len(positions):
            self.tiers[positions] = tier
            self._written_as[positions] = place_in(self._layouts, layout)

    def recall(self, in_backend: NDArray[np.uint8], positions: Positions) -> Positions:
        """Note the answers that are known already, and give the positions that have none."""
        known = in_backend[positions]
        self.tiers[positions[known == _PRESENT]] = Tier.BACKEND
        return positions.compress(known == _UNKNOWN)

    def answer(self) -> wire.LookupResult:
        if len(self._layouts) > 1:
            self.found.layouts, self.found.layout_indices = (
                self._layouts[1:],
                self._written_as.tobytes(),
            )
        self.found.prefix = self._prefix.tobytes()
        self.found.checkpoints = self._checkpoints.tobytes()
        return self.found

    def _absent_short_pages(self) -> Positions:
        keys_per_page = self.request.keys_per_page
        has_page = self._prefix[keys_per_page - 1 :: keys_per_page] != 0
        positions = short_page_positions(has_page, keys_per_page, len(self._prefix))
        return positions.compress(self._prefix[positions] == 0)


def _end(tiers: NDArray[np.uint8]) -> int:
    return len(tiers.tobytes().rstrip(b"\0"))


@dataclass(eq=False, slots=True)
class TierSearch:
    """The caller's handle on one search of the lower tiers."""

    result: wire.LookupResult | None = None
    """None until the search has ended."""
    waiting_flow: "Iterator[TierSearch] | None" = None
    """The lookup that goes on when the search ends."""


@dataclass(eq=False)
class _Running:
    search: _Search
    handle: TierSearch
    send_progress: Send | None
    directory: LayoutDirectory
    deadline: float
    dry_run: DryRun | None
    steps: Iterator[TierClient] = field(default_factory=lambda: iter(()))
    """Each has made one call to that tier, whose end leads to the next."""
    waits_for: Reason | None = None
    cutoffs: Sequence[str] = ()
    """The records of the namespace's models, which are read along with its own."""
    ticket: int | None = None
    """If set, nothing may be served unless the backend's epoch record is read after this ticket."""


class TierLookups:
    def __init__(
        self,
        memory: MemoryTier,
        tier_clients: Sequence[TierClient],
        ranks: DirectRankRegistry,
        clock: Callable[[], float],
        identity: NodeIdentity,
    ) -> None:
        rules = memory.rules
        self.epochs = EpochRecords(rules, tier_clients, ranks, clock)
        self.roster: Roster | None = None
        self._backend = next(
            (tier_client for tier_client in tier_clients if tier_client.tier is Tier.BACKEND), None
        )
        if self._backend is not None:
            self.roster = Roster(identity, self._backend, ranks, self.epochs, rules, clock)
        self._fleet_lease = FleetLease(identity, rules, clock) if identity.is_in_fleet else None
        self._has_disk = identity.has_disk
        self._directories = LayoutRegistry(tier_clients, ranks, clock)
        self._ranks = ranks
        self._memory, self._tier_clients, self._clock = memory, tier_clients, clock
        self._running: set[_Running] = set()

    def __len__(self) -> int:
        return len(self._running)

    def run(self, flow: Iterator[TierSearch]) -> None:
        """Run a lookup's flow. If it yields a search, resume it when that search has ended."""
        if (search := next(flow, None)) is not None:
            search.waiting_flow = flow

    def start(
        self,
        request: wire.LookupRequest,
        found: wire.LookupResult,
        send_progress: Send | None = None,
        dry_run: DryRun | None = None,
    ) -> TierSearch:
        """Ask the lower tiers for the pages that the memory's result, `found`, lacks.

        The search has its result at once if no tier is asked, and otherwise by the request's
        deadline. `send_progress` gets an `InProgress` before each call to a slow tier.
        """
        if dry_run:
            directory = self._directories.known(request.directory)
        else:
            directory = self._directories.use(request.directory, request.layout_entry)
        if self._fleet_lease and self._fleet_lease.has_lapsed:
            return TierSearch(_nothing(found, Reason.FLEET_DOWN))
        if not self._tier_clients and not request.spans_nodes:
            found.incompatible_layouts = directory.incompatible_layouts(request.layout_entry)
            return TierSearch(found)
        search = _Search(request, found, self._memory)
        deadline = self._clock() + request.wait_s
        running = _Running(search, TierSearch(), send_progress, directory, deadline, dry_run)
        namespace, is_unlisted = request.owner.namespace, self.roster and not self.roster.vouches
        if namespace and (is_unlisted or self.epochs.may_have_missed_one(namespace)):
            running.ticket = self.epochs.new_ticket()
        running.cutoffs = self._memory.rules.cutoffs(namespace)
        running.steps = self._steps(running)
        self._running.add(running)
        self._go_on(running)
        return running.handle

    def leave(self, has_engines: bool) -> None:
        """Spare other nodes' invalidations the wait for this node, which is ending.

        It stays a member if pages outlast it, on its disk or in the caches of running engines.
        """
        if has_engines or self._has_disk:
            return
        if self.roster is not None:
            self.roster.leave()
        if self._fleet_lease is not None:
            self._fleet_lease.leave()

    def tick(self) -> None:
        self._directories.tick()
        if self.roster is not None:
            self.roster.tick()
        self.epochs.tick()
        now = self._clock()
        for running in [running for running in self._running if now > running.deadline]:
            running.search.found.error = running.waits_for
            self._finish(running)

    def _steps(self, running: _Running) -> Iterator[TierClient]:
        """Ask the tiers, the nearest first. Each step makes one call, and yields the tier asked."""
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
            return  # Asking would keep the invalidated pages from ageing out.
        for tier_client in tiers:
            yield from self._ask_tier(running, tier_client)

    def _read_epochs(self, running: _Running) -> Iterator[TierClient]:
        """Read the tiers' epoch records, where this node's knowledge of them is not fresh."""
        epochs, directory, request = self.epochs, running.directory, running.search.request
        namespace, go_on = request.owner.namespace, partial(self._go_on, running)

        def can_ask(tier_client: TierClient) -> bool:
            return epochs.can_exchange(tier_client) and not tier_client.skip_reason(request.wait_s)

        if not namespace:
            return
        epochs.use(namespace)
        backend = self._backend
        if backend and directory.has_unrecorded_pages is None and can_ask(backend):
            self._expect_delay(running, backend)
            self._directories.look_for_unrecorded_pages(directory, backend, go_on)
            yield backend
        if directory.has_unrecorded_pages is not None:
            epochs.note_unrecorded_pages(namespace, directory.has_unrecorded_pages)
        for cutoff in running.cutoffs:
            epochs.use(cutoff)
        for name in (*running.cutoffs, namespace):
            for tier_client in epochs.stale(name, needs_new_reading=running.ticket is not None):
                if can_ask(tier_client):
                    self._expect_delay(running, tier_client)
                    epochs.exchange(name, tier_client, go_on)
                    yield tier_client

    def _expect_delay(self, running: _Running, tier_client: TierClient) -> None:
        if running.send_progress and (
            tier_client.latency_s > _BRIEF_S or not tier_client.is_connected
        ):
            running.send_progress(wire.InProgress(id=running.search.request.id))

    def _ask_tier(self, running: _Running, tier_client: TierClient) -> Iterator[TierClient]:
        """Ask one tier for the pages that are still absent, in each layout that may hold them."""
        search, directory, request = running.search, running.directory, running.search.request
        directories, rounds = self._directories, search.rounds()
        op, is_stale, refresh = TierOp.EXISTS, directories.is_stale, directories.exchange
        if dry_run := running.dry_run:
            op, is_stale, refresh = TierOp.PEEK, directories.is_unread, directories.read
            if tier_client.tier is Tier.BACKEND and not tier_client.skip_reason(request.wait_s):
                rounds = (search.recall(dry_run.in_backend, positions) for positions in rounds)
        for number, positions in enumerate(filter(len, rounds)):
            if number == 0 and is_stale(directory, tier_client):
                if not self._prepare_call(running, tier_client):
                    return
                refresh(directory, tier_client, partial(self._go_on, running))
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
                tier_client.call(op, search.keys[absent].tobytes(), shape, (), on_done)
                yield tier_client

    def _prepare_call(self, running: _Running, tier_client: TierClient) -> bool:
        """Return whether the tier may be called now. If not, put the reason in the result."""
        request = running.search.request
        reason = tier_client.skip_reason(request.wait_s)
        for name in (request.owner.namespace, *running.cutoffs):
            reason = reason or self.epochs.doubt(name, tier_client)
        if running.dry_run and tier_client.oldest_s(TierOp.PEEK) > request.wait_s:
            reason = (
                reason or tier_client.late_reason
            )  # A flood of dry runs would open the breaker.
        if reason:
            running.search.found.error = reason
            return False
        self._expect_delay(running, tier_client)
        return True

    def _go_on(self, running: _Running) -> None:
        if running not in self._running:
            return
        if (tier_client := next(running.steps, None)) is None:
            self._finish(running)
        else:
            running.waits_for = tier_client.late_reason

    def _on_tier_reply(
        self,
        running: _Running,
        tier_client: TierClient,
        positions: Positions,
        layout: bytes,
        results: bytes,
        _: object,
    ) -> None:
        if running in self._running:
            is_there = np.frombuffer(results, np.uint8) == Result.OK
            running.search.note(positions[is_there], tier_client.tier, layout)
            if running.dry_run and tier_client.tier is Tier.BACKEND:
                running.dry_run.in_backend[positions] = np.where(is_there, _PRESENT, _ABSENT)
            if Result.PARTIAL in results and not running.dry_run:
                in_part = positions[np.frombuffer(results, np.uint8) == Result.PARTIAL]
                keys = running.search.keys[in_part]
                self._memory.observers.on_pages_missing(keys, Reason.SHARD_MISSING)
            if Result.FAILED in results:
                running.search.found.error = tier_client.down_reason
            self._go_on(running)

    def _finish(self, running: _Running) -> None:
        self._running.remove(running)
        handle = running.handle
        handle.result = self._result(running)
        if handle.waiting_flow is not None:
            self.run(handle.waiting_flow)

    def _result(self, running: _Running) -> wire.LookupResult:
        found, namespace = running.search.answer(), running.search.request.owner.namespace
        if running.ticket is not None and not self.epochs.was_read(namespace, running.ticket):
            return _nothing(found, found.error or Reason.BACKEND_DOWN)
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


def _nothing(found: wire.LookupResult, error: Reason) -> wire.LookupResult:
    """Return the answer of a node that may have missed an invalidation, and so serves no page."""
    prefix, checkpoints = bytes(len(found.prefix)), bytes(len(found.checkpoints))
    return wire.LookupResult(
        id=found.id, prefix=prefix, checkpoints=checkpoints, num_seen=0, error=error
    )
