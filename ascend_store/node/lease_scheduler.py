"""The memory and the tiers below it as one pool, in which a request may have to wait.

A state machine: it is handed the requests, the links' answers and the time.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ascend_store.core.pages import PageRun, Tier
from ascend_store.core.reasons import PoolError, Reason
from ascend_store.features.disagg.transfer_holds import TransferHolds
from ascend_store.features.miss_analysis.eviction_reasons import REASONS
from ascend_store.node.invalidation.membership import NodeIdentity
from ascend_store.node.memory.index import Rows, unpack
from ascend_store.node.memory.memory_tier import ClientLeases, MemoryTier
from ascend_store.node.memory.page_classes import is_old
from ascend_store.node.tiers.direct_ranks import DirectRankRegistry
from ascend_store.node.tiers.fetch import Fetcher
from ascend_store.node.tiers.tier_client import TierClient
from ascend_store.node.tiers.tier_lookup import Send, TierLookups
from ascend_store.node.tiers.write_back import WriteBack
from ascend_store.protocol import wire
from ascend_store.utils.histogram import Histogram

DISK_SHARE = 0.9
"""Of a disk, what a node that empties its memory fills."""
_UNNAMED = NodeIdentity(id="", name="")
_SIGN_OF_LIFE_S = 0.05
_MAX_VICTIMS = 4096
"""For one page. Beyond this it is shed, and the next goes on."""


@dataclass(eq=False)
class _Waiting:
    tenure: ClientLeases
    request: wire.ReadLeaseRequest | wire.WriteLeaseRequest
    send: Send
    deadline: float
    runs: list[PageRun]
    """Of a read, what is not yet leased."""
    blame: Reason = Reason.POOL_FULL
    told_at: float = 0.0
    num_victims: int = 0


class LeaseScheduler:
    """Call `advance` after each batch of events, and at least every few ms while `is_busy`."""

    def __init__(
        self,
        memory: MemoryTier,
        links: Sequence[TierClient],
        refresh_s: float,
        clock: Callable[[], float],
        identity: NodeIdentity = _UNNAMED,
    ) -> None:
        self.memory, self.links, self._clock = memory, links, clock
        self.is_draining = False
        self.latencies = {"load": Histogram(), "save": Histogram()}
        """For how long clients have held their leases."""
        self._below = [link for link in links if link.moves_data]
        for link in links:
            link.outlook = memory.eviction.outlook
        self.write_backs = [WriteBack(memory, link, refresh_s, clock) for link in self._below]
        self.promises = TransferHolds(memory, self.write_backs, clock)
        self.ranks = DirectRankRegistry(memory.rules, clock)
        self.searches = TierLookups(memory, links, self.ranks, clock, identity)
        valid_since = self.searches.epochs.valid_since
        self._fetcher = Fetcher(memory, self._below, self._landed, valid_since, clock)
        self._waiting: dict[tuple[ClientLeases, int], _Waiting] = {}
        self._ahead: list[list[PageRun]] = []
        """What follows the pages that have just been granted."""
        self._is_making_room = False
        self._granted_at: dict[tuple[ClientLeases, int], float] = {}
        """Of the clients' leases, the oldest first."""

    @property
    def is_busy(self) -> bool:
        if self.searches.roster is not None and self.searches.roster.is_busy:
            return True
        return bool(self._waiting or self.searches) or any(link.is_busy for link in self.links)

    @property
    def counts(self) -> Counter[str]:
        below = [back.counts for back in self.write_backs] + [link.counts for link in self.links]
        return sum(below, self.memory.counts + self._fetcher.counts)

    @property
    def has_more(self) -> bool:
        """`advance` has work left that waits for nothing."""
        return self._is_making_room or self.memory.upkeep.has_more

    def queues(self) -> dict[str, int | float]:
        """The fields of the API's `Queues`."""
        saves = sum(
            isinstance(each.request, wire.WriteLeaseRequest) for each in self._waiting.values()
        )
        now = self._clock()
        return {
            "lookups": len(self.searches),
            "loads": len(self._waiting) - saves,
            "saves": saves,
            "leases": len(self._granted_at),
            "oldest_lease_s": now - next(iter(self._granted_at.values()), now),
        }

    def lookup(self, request: wire.Lookup, send: Send) -> None:
        wire.check_listing(request)
        search = partial(self.searches.start, request, send)
        if request.is_repeat:
            search(self.memory.peek(request))
        else:
            self._used(self.memory.lookup(request, search))

    def lease(
        self,
        tenure: ClientLeases,
        request: wire.ReadLeaseRequest | wire.WriteLeaseRequest,
        send: Send,
    ) -> None:
        """`send` gets one `Grant`, now or later."""
        wire.check(request)
        if request.id in tenure.leases or (tenure, request.id) in self._waiting:
            raise wire.ProtocolError(f"a second lease with id {request.id}")
        runs = list(request.runs) if isinstance(request, wire.ReadLeaseRequest) else []
        waiting = _Waiting(tenure, request, send, self._clock() + request.wait_s, runs)
        self._waiting[tenure, request.id] = waiting
        self._serve([waiting])

    def end(self, tenure: ClientLeases, lease_id: int, commit: bool = False) -> None:
        if (waiting := self._waiting.get((tenure, lease_id))) is not None:
            self._refuse(waiting, Reason.CANCELLED)
        if (granted_at := self._granted_at.pop((tenure, lease_id), None)) is not None:
            call = "load" if tenure.leases[lease_id].shards is None else "save"
            self.latencies[call].add(self._clock() - granted_at)
        stored = self.promises.arrived(self.memory.end(tenure, lease_id, commit))
        for write_back in self.write_backs if len(stored) else ():
            write_back.saved(stored)

    def disconnect(self, tenure: ClientLeases) -> None:
        for owner, lease_id in list(self._waiting):
            if owner is tenure:
                del self._waiting[owner, lease_id]
        for lease_id in tenure.leases:
            self._granted_at.pop((tenure, lease_id), None)
        self.memory.disconnect(tenure)
        self.promises.disconnect(tenure)
        self.ranks.disconnect(tenure)

    def advance(self) -> None:
        self._is_making_room = False
        for link in self.links:
            link.tick()
        self.searches.tick()
        self._serve(list(self._waiting.values()))
        self._fetcher.tick()
        self.promises.tick()
        self.memory.upkeep.advance(self._clock())
        for write_back in self.write_backs:
            write_back.pump()

    def _landed(self, rows: Rows, source: TierClient) -> None:
        """The readers get these before anything else can replace them."""
        rows = self.promises.arrived(rows)
        for write_back in self.write_backs:
            write_back.fetched(rows, is_there=write_back.link is source)
        self._lend_to_readers(list(self._waiting.values()))

    def _used(self, rows: Rows) -> None:
        for write_back in self.write_backs:
            write_back.used(rows)

    def _serve(self, requests: list[_Waiting]) -> None:
        """Pages that a reader waits for come before those that are fetched ahead."""
        self._lend_to_readers(requests)
        for waiting in filter(self._is_waiting, requests):
            if isinstance(waiting.request, wire.WriteLeaseRequest):
                self._write(waiting, waiting.request)
            else:
                self._fetch_for(waiting, waiting.request)
        ahead, self._ahead = self._ahead, []
        ahead += [w.runs for w in requests if self._is_waiting(w) and self._may_fetch(w)]
        for runs in ahead:
            self._fetcher.read_ahead(runs)

    def _lend_to_readers(self, requests: list[_Waiting]) -> None:
        for waiting in requests:
            if isinstance(waiting.request, wire.ReadLeaseRequest) and not self._is_behind(waiting):
                try:
                    self._lend(waiting, waiting.request)
                except PoolError as error:
                    self._refuse(waiting, error.reason)

    def _lend(self, waiting: _Waiting, request: wire.ReadLeaseRequest) -> None:
        tenure, runs = waiting.tenure, waiting.runs
        if any(is_old(run.origin, self.memory.rules) for run in request.runs):
            raise PoolError(Reason.INVALIDATED)
        if request.every_page and not self.memory.can_hold(request.runs):
            raise PoolError(Reason.NOT_HELD)
        while runs and not self._fetcher.is_under_way(runs[0]):
            rows = self.memory.read(tenure, request.id, runs[0], is_hold=request.every_page)
            if not len(rows):
                break
            # A part's lookups go to another node, or pass the memory by.
            if not runs[0].shape.is_whole and not runs[0].origin.is_in_transit:
                self.memory.use(rows)
                self._used(rows)
            runs[0] = runs[0].cut(len(rows), runs[0].num_pages)
            if not runs[0].keys:
                del runs[0]
            for other in self._waiting.values():  # those in line behind it are getting on too
                if other is waiting or (other.tenure is tenure and self._is_behind(other)):
                    other.deadline = self._clock() + other.request.wait_s
        if not runs or (request.id in tenure.leases and not request.every_page):
            offsets = self.memory.offsets(tenure.leases[request.id].rows)
            self._answer(waiting, wire.LeaseGrant(id=request.id, offsets=offsets.tobytes()))
            self._ahead.append(runs)

    def _fetch_for(self, waiting: _Waiting, request: wire.ReadLeaseRequest) -> None:
        now, first = self._clock(), waiting.runs[0]
        try:
            is_here = not self._fetcher.is_under_way(first) and self.memory.present(first.cut(0, 1))
            if is_here or not self._may_fetch(waiting):
                waiting.blame = Reason.POOL_FULL
            elif self._is_being_sent(first):
                waiting.blame = Reason.HANDOVER_LATE
            else:
                waiting.blame = self._fetcher.demand(first)
                if waiting.blame is Reason.POOL_FULL:
                    waiting.blame = self.memory.why_no_room(first)
            if now >= waiting.deadline:
                raise PoolError(waiting.blame)
        except PoolError as error:
            is_gone = error.reason is Reason.EVICTED
            self._refuse(waiting, self._why_gone(first) if is_gone else error.reason)
            return
        # A scheduler's connection takes a short silence for a stalled node.
        if now > waiting.told_at + _SIGN_OF_LIFE_S and request.every_page:
            waiting.told_at = now
            waiting.send(wire.InProgress(id=waiting.request.id))

    def _is_being_sent(self, pages: PageRun) -> bool:
        """A writer's word to its reader can overtake its commit, which comes on another socket."""
        if not pages.origin.is_in_transit or self._fetcher.is_under_way(pages):
            return False
        return bool(self.memory.rows(pages.cut(0, 1)))

    def _why_gone(self, pages: PageRun) -> Reason:
        fate = REASONS[self.memory.fates.of(unpack(pages.cut(0, 1).keys))[0][0]]
        return fate if fate in (Reason.EXPIRED, Reason.OVER_QUOTA) else Reason.EVICTED

    def _write(self, waiting: _Waiting, request: wire.WriteLeaseRequest) -> None:
        if is_old(request.pages.origin, self.memory.rules):
            self._refuse(waiting, Reason.INVALIDATED)
            return
        if self.is_draining:
            self._refuse(waiting, Reason.DRAINING)
            return
        if not request.pages.shape.is_whole and not self._has_backend:
            self._refuse(waiting, Reason.NO_BACKEND)
            return
        patient = self._clock() < waiting.deadline
        owed = [back.is_owed for back in self.write_backs if patient and back.is_keeping_up]
        before, declined = self.memory.counts["pages_evicted"], self.memory.eviction.num_declined
        urgent = bool(self._below) or self.promises.covers(request.pages)
        offsets = self.memory.write(waiting.tenure, request, urgent, owed)
        num_victims = self.memory.counts["pages_evicted"] - before
        waiting.num_victims += num_victims
        if len(offsets):
            self._answer(waiting, wire.LeaseGrant(id=request.id, offsets=offsets.tobytes()))
            if self._below:  # a page that is saved again was not found, so a tier may lack it
                rows = self.memory.present(request.pages)
                self._used(rows[rows != 0])
        elif num_victims and patient and waiting.num_victims < _MAX_VICTIMS:
            self._is_making_room = True  # a large page among small ones takes several turns
        elif not owed:
            reason = self.memory.why_no_room(request.pages)
            is_choice = not self._below and self.memory.eviction.num_declined > declined
            is_declined = is_choice and reason is Reason.POOL_FULL
            self._refuse(waiting, Reason.DECLINED if is_declined else reason)

    @property
    def _has_backend(self) -> bool:
        return any(link.tier is Tier.BACKEND for link in self._below)

    def _is_waiting(self, waiting: _Waiting) -> bool:
        return (waiting.tenure, waiting.request.id) in self._waiting

    def _may_fetch(self, waiting: _Waiting) -> bool:
        """Pages that a hold cannot take yet would only evict those of other waiting holds."""
        if not isinstance(waiting.request, wire.ReadLeaseRequest) or not waiting.request.every_page:
            return True
        lacks_budget = self.memory.lacks_budget(waiting.tenure, waiting.runs[0])
        return not (lacks_budget or self._is_behind(waiting))

    def _is_behind(self, waiting: _Waiting) -> bool:
        """One client's holds go in turn. Side by side, each could take another's room."""
        if not isinstance(waiting.request, wire.ReadLeaseRequest) or not waiting.request.every_page:
            return False
        for other in self._waiting.values():
            if other.tenure is waiting.tenure and other.runs:
                return other is not waiting
        return False

    def _refuse(self, waiting: _Waiting, reason: Reason) -> None:
        if isinstance(waiting.request, wire.WriteLeaseRequest):
            self.memory.refused(waiting.request.pages, reason)
        self.memory.end(waiting.tenure, waiting.request.id)
        self._answer(waiting, wire.LeaseGrant(id=waiting.request.id, trouble=reason))

    def _answer(self, waiting: _Waiting, grant: wire.LeaseGrant) -> None:
        del self._waiting[waiting.tenure, waiting.request.id]
        if grant.id in waiting.tenure.leases:
            self._granted_at[waiting.tenure, grant.id] = self._clock()
        waiting.send(grant)
