"""The node's state machine, and the flows of its three requests: lookup, save and load.

Each flow is a generator that yields where the request has to wait. `TierLookups` resumes a lookup,
and `LeaseScheduler` resumes a save or a load.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from ascend_store.core.reasons import PoolError
from ascend_store.node.engine_sessions import EngineSession, EngineSessions
from ascend_store.node.invalidation.membership import NodeIdentity
from ascend_store.node.invalidation.roster import DEFAULT_ROSTER_LIMITS, RosterLimits
from ascend_store.node.lease_scheduler import (
    LeaseFlow,
    LeaseScheduler,
    LeaseState,
    PendingLease,
    Wakeup,
)
from ascend_store.node.memory.memory_tier import ClientLeases, MemoryMatch, MemoryTier
from ascend_store.node.namespace_registry import NamespaceRegistry
from ascend_store.node.plugins import Send
from ascend_store.node.tiers.direct_ranks import DirectRankRegistry
from ascend_store.node.tiers.tier_client import TierClient
from ascend_store.node.tiers.tier_lookup import TierLookups, TierSearch
from ascend_store.node.tiers.write_back import WriteBack
from ascend_store.protocol import wire
from ascend_store.utils.histogram import Histogram

_UNNAMED = NodeIdentity(id="", name="")


class Node:
    """The node's state machine, which serves its memory and its lower tiers as one pool.

    The main loop must call `advance` after each batch of messages. It must call it again without
    sleeping while `has_more` is true, and every few milliseconds while `is_busy` is true.
    """

    def __init__(
        self,
        memory: MemoryTier,
        tier_clients: Sequence[TierClient],
        refresh_s: float,
        clock: Callable[[], float],
        identity: NodeIdentity = _UNNAMED,
        touched_bytes: Callable[[], int] | None = None,
        roster_limits: RosterLimits = DEFAULT_ROSTER_LIMITS,
    ) -> None:
        """Create a node over this memory and these lower tiers.

        `touched_bytes` returns how many leading bytes of the shared memory have been faulted in so
        far. A save is granted only within them. Without it, all of the memory counts as faulted in.
        """
        self.memory, self.tier_clients, self.plugins = memory, tier_clients, memory.plugins
        self.latencies = {"lookup": Histogram(), "load": Histogram(), "save": Histogram()}
        """Histograms, in seconds, of the time to answer a lookup, and of the time from granting the
        lease of a load or a save to the end of that lease.
        """
        self._observers, self._clock = memory.observers, clock
        self._touched_bytes = touched_bytes or (lambda: memory.capacity_bytes)
        self.write_backs = [
            WriteBack(memory, tier_client, refresh_s, clock)
            for tier_client in tier_clients
            if tier_client.moves_data
        ]
        self.ranks = DirectRankRegistry(memory.rules, clock)
        self.tier_lookups = TierLookups(
            memory, tier_clients, self.ranks, clock, identity, roster_limits
        )
        self.leases = LeaseScheduler(
            memory, self.write_backs, self.tier_lookups.epochs.valid_since, clock
        )
        self.sessions = EngineSessions(memory.rules, memory.observers)
        self.namespaces = NamespaceRegistry(memory.rules, self.sessions.descriptions)

    def handle(self, session: EngineSession, message: wire.Request) -> None:
        """Act on one message of a client. Raise `ProtocolError` if the message is malformed."""
        client, send = session.leases, session.send
        match message:
            case wire.LookupRequest():
                self.lookup(session, message)
            case wire.ReadLeaseRequest():
                self.load(client, message, send)
            case wire.WriteLeaseRequest():
                self.save(client, message, send)
            case wire.EndLease():
                self.leases.end(client, message.id, message.commit)
            case wire.EngineInfo():
                self.namespaces.register(message)
                self.tier_lookups.epochs.use(message.namespace)  # Its own cache may be invalidated.
                self.sessions.describe(session, message)
            case wire.StatsReport():
                self.sessions.report(session, message)
                for request_id, answer in message.answers:
                    self.memory.eviction.on_answer(request_id, answer)
            case wire.DirectRankStatus():
                self.ranks.on_status(client, session.pid, send, message)
            case wire.ProxyReply():
                self.ranks.on_proxy_reply(client, message)
            case _:
                self.plugins.handle(client, message, send)

    # Lookup

    def lookup(self, session: EngineSession, request: wire.LookupRequest) -> None:
        """Start a lookup. The engine is sent one result, at once or by the request's deadline."""
        self.tier_lookups.run(self._lookup(session, request))

    def _lookup(self, session: EngineSession, request: wire.LookupRequest) -> Iterator[TierSearch]:
        """Reply to the engine with which of a prompt's pages the pool has, and then mark them used.

        The generator yields once if it must wait for a search of the lower tiers.
        """
        self.sessions.learn_epoch(request.owner)
        wire.check_layout_entry(request)
        started_at = self._clock()

        # 1. Match the keys in memory.
        match = self.memory.match(request)

        # 2. Search the lower tiers for the rest. Without lower tiers, the search ends at once.
        search = self.tier_lookups.start(request, match.result, session.send)
        has_waited = search.result is None
        if has_waited:
            # Step 4 cannot wait for the tiers, since the matched pages could be evicted meanwhile.
            self._touch(session, request, match)
            yield search
        assert search.result is not None
        if search.result.speeds:  # Some of the pages are only in a lower tier.
            self.leases.add_fetch_outlook(request, search.result)

        # 3. Reply, under the epoch and the mode that are in force now.
        result = self.sessions.apply_rules(session, request, search.result)
        session.send(result)
        if request.is_repeat:
            return
        self.latencies["lookup"].add(self._clock() - started_at)

        # 4. Mark the matched pages as used, and let the eviction policy learn from a new request.
        if not has_waited:
            self._touch(session, request, match)

        # 5. Notify the features.
        self._observers.on_lookup_answered(session.info, request, result)

    def _touch(
        self, session: EngineSession, request: wire.LookupRequest, match: MemoryMatch
    ) -> None:
        if request.is_repeat:
            return
        used = self.memory.touch(request, match)
        for write_back in self.write_backs:
            write_back.on_used(used)
        if not request.is_refresh:
            self._observers.on_lookup(session.info, request)

    # Save

    def save(self, client: ClientLeases, request: wire.WriteLeaseRequest, send: Send) -> None:
        """Start a save. `send` is called with one `LeaseGrant`, at the next `advance` or later."""
        lease = PendingLease(client, request, send, is_save=True)
        self.leases.submit(lease, self._save(lease, request))

    def _save(self, lease: PendingLease, request: wire.WriteLeaseRequest) -> LeaseFlow:
        """Grant a worker memory for new pages, and publish the pages once it has written them."""
        # 1. Let the lookups and loads that have already arrived go first.
        yield LeaseState.GIVING_WAY

        try:
            # 2. Allocate the pages, evicting others if necessary.
            while (offsets := self.leases.allocate(lease, request)) is None:
                yield LeaseState.WAITING

            # 3. Wait until the host has backed that part of the shared memory.
            while _end_of(offsets, request) > self._touched_bytes():
                yield LeaseState.AWAITING_FIRST_TOUCH
        except PoolError as error:
            self.memory.record_refusal(request.pages, error.reason)
            self.leases.refuse(lease, error.reason)
            return

        # 4. Grant the lease. The worker copies from its device into the shared memory.
        lease.send(wire.LeaseGrant(id=request.id, offsets=offsets))
        granted_at = self._clock()
        self.leases.recheck_lower_tiers(request.pages)
        if request.id not in lease.client.leases:
            return  # Every page was there already, or is being written by another worker.
        wakeup = yield LeaseState.GRANTED
        self.latencies["save"].add(self._clock() - granted_at)

        # 5. Publish the pages that now have all their shards, and queue them for the lower tiers.
        stored = self.memory.end(lease.client, request.id, commit=wakeup is Wakeup.COMMIT)
        stored = self.plugins.holds.filter_arrivals(stored)
        if len(stored):
            for write_back in self.write_backs:
                write_back.on_saved(stored)

    # Load

    def load(self, client: ClientLeases, request: wire.ReadLeaseRequest, send: Send) -> None:
        """Start a load. `send` is called with one `LeaseGrant`, by the request's deadline."""
        lease = PendingLease(
            client, request, send, list(request.runs), is_reservation=request.every_page
        )
        self.leases.submit(lease, self._load(lease, request))

    def _load(self, lease: PendingLease, request: wire.ReadLeaseRequest) -> LeaseFlow:
        """Grant a client a read lease on pages, fetching them from the lower tiers if necessary."""
        # 1. Wait until the leading pages are in memory, and lease them. In each of its rounds, the
        #    scheduler first lets the waiting loads lease what is present (`RETRY`). Only then may
        #    they fetch (`FETCH`), so that a fetch evicts no page that another load is about to use.
        try:
            is_leased = False
            while not is_leased:
                wakeup = yield LeaseState.WAITING
                if wakeup is Wakeup.RETRY:
                    is_leased = self.leases.lease_present_pages(lease, request)
                elif wakeup is Wakeup.FETCH:
                    self.leases.fetch_missing_pages(lease, request)
        except PoolError as error:
            self.leases.refuse(lease, error.reason)
            return

        # 2. Grant the lease. The worker copies to its device while the following pages are fetched.
        offsets = self.memory.leased_offsets(lease.client, request.id)
        lease.send(wire.LeaseGrant(id=request.id, offsets=offsets.tobytes()))
        granted_at = self._clock()
        self.leases.read_ahead(lease)
        yield LeaseState.GRANTED
        self.latencies["load"].add(self._clock() - granted_at)

        # 3. End the lease, so that the pages can be evicted again.
        self.memory.end(lease.client, request.id)

    # Everything else

    def disconnect(self, client: ClientLeases) -> None:
        """End all leases and pending requests of a client, without replying to it."""
        self.leases.disconnect(client)
        self.plugins.holds.on_disconnect(client)
        self.ranks.disconnect(client)

    def advance(self) -> None:
        """Do one slice of the background work: waiting saves and loads, timeouts, freeing stale
        pages, and write-back.
        """
        self.leases.start_due_saves()
        for tier_client in self.tier_clients:
            tier_client.tick()
        self.tier_lookups.tick()
        self.leases.advance()
        self.plugins.holds.tick()
        self.memory.reaper.advance(self._clock())
        for write_back in self.write_backs:
            write_back.pump()

    @property
    def has_more(self) -> bool:
        """Whether `advance` has work left that is ready to run."""
        return self.leases.has_more or self.memory.reaper.has_more

    @property
    def is_busy(self) -> bool:
        """Whether any request or call is waiting for a lower tier's reply or for a deadline."""
        if self.tier_lookups.roster is not None and self.tier_lookups.roster.is_busy:
            return True
        if self.leases.is_busy or self.tier_lookups:
            return True
        return any(tier_client.is_busy for tier_client in self.tier_clients)

    @property
    def counts(self) -> Counter[str]:
        """The counters of the memory and of the lower tiers, added up."""
        lower = [back.counts for back in self.write_backs] + [
            tier_client.counts for tier_client in self.tier_clients
        ]
        return sum(lower, self.memory.counts + self.leases.counts)

    def check_integrity(self) -> None:
        """Raise `IntegrityError` if the node's records of its pages and leases disagree.

        Call it between two messages. It visits every page, so it is meant for tests and debugging.
        """
        self.memory.check_integrity()

    def queues(self) -> dict[str, int | float]:
        """Return the lengths of the node's queues, by field name of the admin API's `Queues`."""
        return {"lookups": len(self.tier_lookups), **self.leases.queues()}


def _end_of(offsets: bytes, request: wire.WriteLeaseRequest) -> int:
    """Return the offset at which the last of the allocated pages ends, or 0 if there is none."""
    last = max(memoryview(offsets).cast("q"))
    return 0 if last == wire.SKIP else last + request.pages.shape.size_bytes
