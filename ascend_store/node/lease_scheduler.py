"""Owns every save and load from its request until its lease ends, and decides whose turn it is.

`Node._save` and `Node._load` show the steps in order. This module has the steps themselves.

    save:  GIVING_WAY -> (WAITING) -> (AWAITING_FIRST_TOUCH) -> GRANTED
    load:                 WAITING ----------------------------> GRANTED
"""

from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from math import inf
from operator import attrgetter

from ascend_store.core.pages import KEY_BYTES, PageRun, Tier
from ascend_store.core.reasons import PoolError, Reason
from ascend_store.node.admission.fetch_room import bytes_to_reserve, fetch_room
from ascend_store.node.admission.load_admission import LoadAdmission
from ascend_store.node.memory.index import Rows
from ascend_store.node.memory.memory_tier import ClientLeases, MemoryTier
from ascend_store.node.memory.page_classes import has_old_epoch
from ascend_store.node.plugins import Send
from ascend_store.node.tiers.fetch import Fetcher
from ascend_store.node.tiers.tier_client import TierClient
from ascend_store.node.tiers.write_back import WriteBack
from ascend_store.protocol import wire

_GIVE_WAY_S = 0.005
"""The longest that the node delays a save so that lookups and loads can go first. It is short
because a P/D transfer may be waiting for the save.
"""
_PROGRESS_INTERVAL_S = 0.05
"""While a reservation or a P/D transfer waits for its pages, the node sends its client an
`InProgress` this often, so that the client does not take the node for stalled.
"""
_MAX_VICTIMS = 4096
"""A save that has evicted this many pages without making room for one of its own is refused."""


class LeaseState(IntEnum):
    GIVING_WAY = auto()
    """A save lets the lookups and loads that have already arrived go first."""
    WAITING = auto()
    """A save waits for room, or a load waits for its pages."""
    AWAITING_FIRST_TOUCH = auto()
    """A save has been allocated shared memory that the kernel has not yet backed with physical
    pages. The save is granted once the node has touched that memory for the first time.
    """
    GRANTED = auto()
    """The node has sent the client its pages' offsets in the shared memory, and the client may be
    copying.
    """


class Wakeup(Enum):
    """The reason why `LeaseScheduler` resumes the generator that handles a save or a load. To
    cancel such a generator, it raises `PoolError` inside it instead.
    """

    RETRY = auto()
    FETCH = auto()
    """A waiting load may fetch its next pages from the lower tiers."""
    COMMIT = auto()
    """The client has ended its lease, and has written all that it was granted."""
    RELEASE = auto()
    """The client has ended its lease without committing anything."""


LeaseFlow = Generator[LeaseState, Wakeup, None]


@dataclass(eq=False, slots=True)
class PendingLease:
    """One save or load, from its request until its lease ends."""

    client: ClientLeases
    request: wire.ReadLeaseRequest | wire.WriteLeaseRequest
    send: Send
    unleased: list[PageRun] = field(default_factory=list)
    """The pages of a load that are not leased yet."""
    is_save: bool = False
    is_reservation: bool = False
    """Whether this is a reservation: a read lease that an engine's scheduler takes on a hit, so
    that the hit cannot be evicted before its load. It is granted only once all its pages are in
    memory.
    """
    flow: LeaseFlow = field(init=False)
    state: LeaseState = field(init=False)
    state_since: float = 0.0
    deadline: float = 0.0
    """When a save stops waiting for room, or a load for its next page."""
    in_line_since: float = 0.0
    """When a load began to wait for its next page. Loads take turns in this order."""
    finish_by: float = inf
    """When the client gives up on the whole load, of which this lease may be only a part."""
    progress_sent_at: float = 0.0
    num_victims: int = 0


class LeaseScheduler:
    """Schedules the node's saves and loads. Each is handled by a generator, called its *flow*,
    which yields whenever it must wait for room, for pages or for its client.

    This class resumes each flow when its turn comes. It also has the methods that the flows call to
    allocate, fetch and lease pages.
    """

    def __init__(
        self,
        memory: MemoryTier,
        write_backs: Sequence[WriteBack],
        valid_since: Callable[[str, Tier], float],
        clock: Callable[[], float],
    ) -> None:
        self.is_draining = False
        """While this is set, every save is refused."""
        self._memory, self._write_backs, self._clock = memory, write_backs, clock
        tier_clients = [write_back.tier_client for write_back in write_backs]
        self._has_backend = any(tier_client.tier is Tier.BACKEND for tier_client in tier_clients)
        self._fetcher = Fetcher(memory, tier_clients, self._on_fetched, valid_since, clock)
        self._admission = LoadAdmission(memory, tier_clients, clock)
        self._leases: dict[tuple[ClientLeases, int], PendingLease] = {}
        self._by_state: dict[LeaseState, dict[PendingLease, None]] = {s: {} for s in LeaseState}
        """The pending saves and loads, grouped by state. Each group is a dict used as an ordered
        set, in the order in which the leases entered that state.
        """
        self._giving_way = self._by_state[LeaseState.GIVING_WAY]
        self._waiting = self._by_state[LeaseState.WAITING]
        self._to_read_ahead: list[PendingLease] = []
        self._is_making_room = False

    def __len__(self) -> int:
        return len(self._leases)

    @property
    def has_more(self) -> bool:
        """Whether some save can make progress at once, so that the node's main loop must not
        sleep.
        """
        return self._is_making_room or bool(self._giving_way)

    @property
    def is_busy(self) -> bool:
        """Whether a save or a load is waiting, so that its deadline must be checked."""
        return bool(self._waiting)

    @property
    def counts(self) -> Counter[str]:
        return self._fetcher.counts

    def queues(self) -> dict[str, int | float]:
        """Return the fields of the admin API's `Queues` that concern saves and loads."""
        num_waiting_saves = sum(lease.is_save for lease in self._waiting)
        allocated = [
            *self._by_state[LeaseState.GRANTED],
            *self._by_state[LeaseState.AWAITING_FIRST_TOUCH],
        ]
        now = self._clock()
        return {
            "loads": len(self._waiting) - num_waiting_saves,
            "saves": num_waiting_saves + len(self._giving_way),
            "leases": len(allocated),
            "oldest_lease_s": now - min((lease.state_since for lease in allocated), default=now),
        }

    def add_fetch_outlook(self, request: wire.LookupRequest, result: wire.LookupResult) -> None:
        """Add to a lookup's result what a load from the lower tiers would meet: the loads that the
        tiers are serving already, and the room that the memory has for fetched pages.
        """
        if request.direct_engine is not None:
            return  # The engine's ranks fetch the pages themselves.
        result.queued_bytes = self._admission.queued_bytes(request, result)
        store = self._memory.store
        if request.spans_nodes and any(each.num_retained for each in store.classes.partial):
            return  # Such a lookup skips the memory, which may have the pages pinned.
        room = fetch_room(store, request.owner.tenant)
        result.max_fetch_bytes, result.no_room_reason = room.max_page_bytes, room.reason

    # Events

    def submit(self, lease: PendingLease, flow: LeaseFlow) -> None:
        """Start to handle a client's request to save or load. `flow` is the generator that handles
        the request, and it is run until it first has to wait.
        """
        request = lease.request
        if lease.is_save:  # A client has at most one save that gives way.
            for earlier in self._saves_giving_way(lease.client):
                self._start_save(earlier)
        wire.check(request)
        if (lease.client, request.id) in self._leases:
            raise wire.ProtocolError(f"a second lease with id {request.id}")
        lease.flow, lease.state, lease.state_since = flow, next(flow), self._clock()
        lease.deadline, lease.in_line_since = lease.state_since + request.wait_s, lease.state_since
        if isinstance(request, wire.ReadLeaseRequest) and request.finish_in_s is not None:
            lease.finish_by = lease.state_since + request.finish_in_s
        self._leases[lease.client, request.id] = lease
        self._by_state[lease.state][lease] = None
        if lease.state is LeaseState.WAITING:
            self._serve([lease])

    def end(self, client: ClientLeases, lease_id: int, commit: bool = False) -> None:
        """End a client's lease. With `commit`, the data that a save has written becomes valid. If
        the node has not granted the lease yet because it is waiting for room or pages, it answers
        the client's request as cancelled.
        """
        if (lease := self._leases.get((client, lease_id))) is None:
            return
        if lease.state is LeaseState.GIVING_WAY:
            self._start_save(lease)
            self.end(client, lease_id, commit)
        elif lease.state is LeaseState.GRANTED:
            self._resume(lease, Wakeup.COMMIT if commit else Wakeup.RELEASE)
        else:
            self._forget(lease)
            with suppress(StopIteration):
                lease.flow.throw(PoolError(Reason.CANCELLED))

    def start_due_saves(self) -> None:
        """Start the saves that were delayed to let lookups and loads go first: always the oldest
        one, and also any other that has been delayed for `_GIVE_WAY_S`.
        """
        now = self._clock()
        for place, lease in enumerate(list(self._giving_way)):
            if place and now < lease.state_since + _GIVE_WAY_S:
                return
            self._start_save(lease)

    def advance(self) -> None:
        """Give every waiting save and load another try."""
        self._is_making_room = False
        self._admission.tick()
        self._serve(list(self._waiting))
        self._fetcher.tick()

    def on_memory_touched(self, client: ClientLeases) -> None:
        """Grant this client's saves that were waiting for the kernel to back their shared memory
        with physical pages, if it has done so by now.
        """
        for lease in list(self._by_state[LeaseState.AWAITING_FIRST_TOUCH]):
            if lease.client is client:
                self._resume(lease, Wakeup.RETRY)

    def drop_unstarted_saves(self, client: ClientLeases) -> None:
        """Drop, without a reply, the client's saves that the node has not started because it was
        letting lookups and loads go first.
        """
        for lease in self._saves_giving_way(client):
            self._forget(lease)
            lease.flow.close()

    def disconnect(self, client: ClientLeases) -> None:
        """Forget a client's requests without answering them, and end its leases."""
        for lease in [lease for lease in self._leases.values() if lease.client is client]:
            self._forget(lease)
            lease.flow.close()
        self._admission.disconnect(client)
        self._memory.disconnect(client)

    def _on_fetched(self, keys: list[bytes], rows: Rows, source: TierClient) -> None:
        """Handle the reply of the lower tier `source` to a fetch of `keys`. Lease the pages that
        have arrived, `rows`, to the waiting loads at once, before anything can evict them, and
        offer them to the other lower tiers.
        """
        self._admission.on_fetch_ended(keys)
        rows = self._memory.plugins.holds.filter_arrivals(rows)
        for write_back in self._write_backs:
            write_back.on_fetched(rows, is_stored=write_back.tier_client is source)
        self._retry_loads(list(self._waiting))

    # Whose turn it is

    def _start_save(self, lease: PendingLease) -> None:
        request = lease.request
        assert isinstance(request, wire.WriteLeaseRequest)
        lease.deadline = self._clock() + request.wait_s
        self._resume(lease, Wakeup.RETRY)
        if not request.pages.owner.is_in_transit:
            self._memory.observers.on_save(request.pages)

    def _serve(self, leases: list[PendingLease]) -> None:
        """Let these waiting saves and loads make progress, in order of urgency. First lease to
        loads the pages that are in memory. Then allocate memory for saves, and fetch the pages that
        loads wait for. Last, prefetch the pages that loads will need next.
        """
        self._retry_loads(leases)
        for lease in sorted(leases, key=attrgetter("in_line_since")):
            if lease in self._waiting:
                self._resume(lease, Wakeup.RETRY if lease.is_save else Wakeup.FETCH)
        granted, self._to_read_ahead = self._to_read_ahead, []
        ahead = [lease.unleased for lease in granted]
        for lease in leases:
            is_waiting_load = lease in self._waiting and not lease.is_save
            if is_waiting_load and self._may_fetch(lease) and self._admit(lease):
                ahead.append(lease.unleased)
        for runs in ahead:
            self._fetcher.read_ahead(runs)
        if granted and self._fetcher.is_measuring:  # They got one page at most, so try them again.
            still_granted = self._by_state[LeaseState.GRANTED]
            self._to_read_ahead += [lease for lease in granted if lease in still_granted]

    def _retry_loads(self, leases: list[PendingLease]) -> None:
        for lease in leases:
            if not lease.is_save and not self._is_behind(lease):
                self._resume(lease, Wakeup.RETRY)

    def _resume(self, lease: PendingLease, wakeup: Wakeup) -> None:
        """Resume the generator that handles a save or a load, and run it until it waits again or
        ends. Record the lease's new state, or forget the lease if the generator has ended.
        """
        try:
            state = lease.flow.send(wakeup)
        except StopIteration:
            self._forget(lease)
            return
        if state is not lease.state:
            del self._by_state[lease.state][lease]
            lease.state, lease.state_since = state, self._clock()
            self._by_state[state][lease] = None

    def _forget(self, lease: PendingLease) -> None:
        del self._leases[lease.client, lease.request.id]
        del self._by_state[lease.state][lease]
        if isinstance(request := lease.request, wire.ReadLeaseRequest):
            was_granted = lease.state is LeaseState.GRANTED
            self._admission.on_lease_ended(lease.client, request, was_granted)

    def _admit(self, lease: PendingLease, is_waiting: bool = True) -> bool:
        """Return whether the lower tiers can deliver a load's pages in time. If they cannot, a load
        that `is_waiting` for its next page queues for them, if it may.
        """
        request = lease.request
        assert isinstance(request, wire.ReadLeaseRequest)
        may_queue = is_waiting and _may_queue(lease, request)
        return self._admission.admit(lease.client, request, lease.finish_by, may_queue)

    def _saves_giving_way(self, client: ClientLeases) -> list[PendingLease]:
        return [lease for lease in self._giving_way if lease.client is client]

    def _may_fetch(self, lease: PendingLease) -> bool:
        """Return whether a waiting load may start to fetch its absent pages from the lower tiers.

        An ordinary load always may. A scheduler's reservation may not while it would be unable to
        lease the fetched pages, because they would only evict the pages of other loads.
        """
        if not lease.is_reservation:
            return True
        lacks_budget = self._memory.lacks_budget(lease.client, lease.unleased[0])
        return not (lacks_budget or self._is_behind(lease))

    def _is_behind(self, lease: PendingLease) -> bool:
        """Return whether this lease is a reservation that must wait, because an earlier request of
        the same client is still waiting for pages.

        The node serves a client's reservations one at a time, because otherwise each could take
        part of the room that another needs, and none would complete.
        """
        if not lease.is_reservation:
            return False
        for other in self._waiting:
            if other.client is lease.client and other.unleased:
                return other is not lease
        return False

    # The steps of a save

    def allocate(self, lease: PendingLease, request: wire.WriteLeaseRequest) -> bytes | None:
        """Lease memory for the leading pages of a save, and return their packed offsets.

        Return None if the save should wait and try again. Raise `PoolError` if it is refused.
        """
        memory, pages = self._memory, request.pages
        if has_old_epoch(pages.owner, memory.rules):
            raise PoolError(Reason.INVALIDATED)
        if self.is_draining:
            raise PoolError(Reason.DRAINING)
        if not pages.shape.is_whole and not self._has_backend:
            raise PoolError(Reason.NO_BACKEND)

        # While it can wait, a save spares the pages that a lower tier is about to take.
        can_wait = self._clock() < lease.deadline
        spared = [back.is_pending for back in self._write_backs if can_wait and back.is_keeping_up]
        has_lower_tiers = bool(self._write_backs)
        is_urgent = has_lower_tiers or pages.keys[:KEY_BYTES] in memory.plugins.holds.held_keys
        evicted_before = memory.counts["pages_evicted"]
        declined_before = memory.eviction.num_declined
        offsets = memory.write(lease.client, request, is_urgent, spared)
        if len(offsets):
            return offsets.tobytes()

        num_victims = memory.counts["pages_evicted"] - evicted_before
        lease.num_victims += num_victims
        if num_victims and can_wait and lease.num_victims < _MAX_VICTIMS:
            self._is_making_room = True  # A large page among small ones takes several turns.
            return None
        if spared:
            return None
        reason = memory.why_no_room(pages)
        was_declined = not has_lower_tiers and memory.eviction.num_declined > declined_before
        raise PoolError(Reason.DECLINED if was_declined and reason is Reason.POOL_FULL else reason)

    def recheck_lower_tiers(self, pages: PageRun) -> None:
        """For those of a save's pages that are already in memory, queue a check that the lower
        tiers have them too. A tier that lacks a page is sent it again.

        The check is worthwhile because an engine saves a page only if its lookup did not find it,
        which suggests that a lower tier has lost the page.
        """
        if self._write_backs:
            rows = self._memory.present(pages)
            self._mark_used_in_lower_tiers(rows[rows != 0])

    # The steps of a load

    def lease_present_pages(self, lease: PendingLease, request: wire.ReadLeaseRequest) -> bool:
        """Lease to a load its next pages, for as long as they are in memory. Return whether the
        node should now grant the lease to the client. That is so once all pages are leased or,
        unless the request sets `every_page`, as soon as any are.

        Raise `PoolError` if the load is refused.
        """
        memory, client, runs = self._memory, lease.client, lease.unleased
        if any(has_old_epoch(run.owner, memory.rules) for run in request.runs):
            raise PoolError(Reason.INVALIDATED)
        if request.every_page and not memory.can_reserve(request.runs):
            raise PoolError(Reason.NOT_HELD)
        while runs and not self._fetcher.is_in_flight(runs[0]):
            rows = memory.read(client, request.id, runs[0], is_reservation=request.every_page)
            if not len(rows):
                break
            # If this node has only some shards of a page, no lookup has marked the page as used:
            # its lookups are sent to another node, or skip the memory tier.
            if not runs[0].shape.is_whole and not runs[0].owner.is_in_transit:
                memory.use(rows)
                self._mark_used_in_lower_tiers(rows)
            runs[0] = runs[0].sliced(len(rows), runs[0].num_pages)
            if not runs[0].keys:
                del runs[0]
            for other in self._waiting:  # The loads queued behind this one have progressed too.
                if other is lease or (other.client is client and self._is_behind(other)):
                    other.in_line_since = self._clock()
                    other.deadline = other.in_line_since + other.request.wait_s
        return not runs or (request.id in client.leases and not request.every_page)

    def fetch_missing_pages(self, lease: PendingLease, request: wire.ReadLeaseRequest) -> None:
        """Have the lower tiers fetch a load's next pages.

        Raise `PoolError` if the pages cannot be fetched, if a tier is too busy to deliver them in
        time, or if the load's deadline has passed.
        """
        now, first = self._clock(), lease.unleased[0]
        try:
            timeout_reason = self._request_fetch(lease, request)
        except PoolError as error:
            if error.reason is Reason.EVICTED:
                raise PoolError(self._miss_reason(first)) from None
            raise
        if now >= lease.deadline:
            raise PoolError(timeout_reason)
        # A connection treats a silence that outlasts its timeout as a stalled node.
        needs_heartbeat = request.every_page or request.queue_s
        if needs_heartbeat and now > lease.progress_sent_at + _PROGRESS_INTERVAL_S:
            lease.progress_sent_at = now
            lease.send(wire.InProgress(id=request.id))

    def read_ahead(self, lease: PendingLease) -> None:
        """Queue a prefetch of the pages that follow a granted lease, because its load will need
        them next. It starts after the fetches that loads are already waiting for.
        """
        if lease.unleased and self._admit(lease, is_waiting=False):
            self._to_read_ahead.append(lease)

    def refuse(self, lease: PendingLease, reason: Reason) -> None:
        """Release what a save or a load has leased so far, and send its client the reason."""
        self._memory.end(lease.client, lease.request.id)
        lease.send(wire.LeaseGrant(id=lease.request.id, error=reason))

    def _request_fetch(self, lease: PendingLease, request: wire.ReadLeaseRequest) -> Reason:
        """Start to fetch a load's next pages from the lower tiers, if that is needed and allowed.
        Return the miss reason to report if the load's deadline passes before it gets the pages.
        """
        pages = lease.unleased[0]
        if self._is_behind(lease):
            self._stay_in_queue(lease, request)
        elif lease.is_reservation:
            self._refuse_if_never_fits(lease, request)
        is_in_memory = not self._fetcher.is_in_flight(pages) and self._memory.present(
            pages.sliced(0, 1)
        )
        if is_in_memory or not self._may_fetch(lease):
            return Reason.POOL_FULL
        if self._is_being_written(pages):
            return Reason.HANDOVER_LATE
        if not self._admit(lease):
            if not _may_queue(lease, request):
                raise PoolError(Reason.TIER_BUSY)
            self._stay_in_queue(lease, request)
            return Reason.TIER_BUSY
        if not self._fetcher.is_in_flight(pages) and self._admission.would_waste_a_turn(
            lease.client, request, time_left_s=lease.deadline - self._clock()
        ):
            raise PoolError(Reason.TIER_BUSY)
        if (reason := self._fetcher.fetch(pages)) is not Reason.POOL_FULL:
            return reason
        self._refuse_if_never_fits(lease, request)
        return self._memory.why_no_room(pages)

    def _stay_in_queue(self, lease: PendingLease, request: wire.ReadLeaseRequest) -> None:
        """Put off a load's deadline by the time that it has queued, up to its `queue_s`. Once it is
        admitted, the load takes its turn after those that were admitted before.
        """
        lease.in_line_since = self._clock()
        queued_until = min(lease.in_line_since, lease.state_since + request.queue_s)
        lease.deadline = max(lease.deadline, queued_until + request.wait_s)

    def _refuse_if_never_fits(self, lease: PendingLease, request: wire.ReadLeaseRequest) -> None:
        """Raise `PoolError` if a load lacks memory that the end of other leases will not free.

        An ordinary load needs room for its next page, and a reservation for all of its pages.
        """
        memory, store, pages = self._memory, self._memory.store, lease.unleased[0]
        # A P/D transfer waits for the memory of other transfers, since they end soon.
        waits_for_holds = _is_transfer(request) and bool(
            memory.retention.holds or store.in_transit_bytes
        )
        needed_bytes = 0
        if lease.is_reservation:
            needed_bytes = bytes_to_reserve(memory, request.runs)
            retained_bytes = memory.retention.pin_bytes if waits_for_holds else store.retained_bytes
            if lease.client.is_counted and retained_bytes + needed_bytes > store.budget.max_bytes:
                raise PoolError(Reason.NOT_HELD)
        if not waits_for_holds and not memory.rows(pages.sliced(0, 1)):
            room = fetch_room(store, pages.owner.tenant)
            if pages.shape.size_bytes > room.max_page_bytes or needed_bytes > room.total_bytes:
                raise PoolError(room.reason)

    def _is_being_written(self, pages: PageRun) -> bool:
        """Return whether the first of `pages` belongs to a P/D transfer whose prefill engine is
        still writing it: its memory is allocated, but the save is not yet committed.

        A load can ask for such a page because the prefill engine's message to the decode engine can
        overtake its commit, which reaches the node through another socket.
        """
        if not pages.owner.is_in_transit or self._fetcher.is_in_flight(pages):
            return False
        return bool(self._memory.rows(pages.sliced(0, 1)))

    def _miss_reason(self, pages: PageRun) -> Reason:
        reason = self._memory.observers.explain_missing_page(pages.keys[:KEY_BYTES])
        if reason is Reason.EXPIRED or reason is Reason.OVER_QUOTA:
            return reason
        return Reason.EVICTED

    def _mark_used_in_lower_tiers(self, rows: Rows) -> None:
        for write_back in self._write_backs:
            write_back.on_used(rows)


def _is_transfer(request: wire.ReadLeaseRequest) -> bool:
    """Return whether this load is the decode side of a P/D transfer."""
    return request.queue_s > 0 or request.runs[0].owner.is_in_transit


def _may_queue(lease: PendingLease, request: wire.ReadLeaseRequest) -> bool:
    """Return whether a load should wait for a busy tier instead of being refused. That is so for a
    P/D transfer, whose decode engine should not compute a prompt, and for the node's own prefetch.
    """
    return _is_transfer(request) or not lease.client.is_counted
