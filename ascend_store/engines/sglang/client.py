"""One rank's blocking calls to the pool, for an engine that schedules its own loads and saves."""

import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from ascend_store.core.jobs import PageCopy
from ascend_store.core.keys import HashChain, KeyScope
from ascend_store.core.lookup import LookupRequest, LookupResult
from ascend_store.core.namespace import Namespace, NamespaceInfo, digest
from ascend_store.core.pages import KEY_BYTES, Tier, split_keys
from ascend_store.core.reasons import Mode, PoolError, Reason
from ascend_store.core.specs import CacheSpec
from ascend_store.engines.sglang.host_pools import HostPool, Ranks
from ascend_store.pool_client.lookup_client import NodeLookupClient
from ascend_store.protocol.clients import TransferClient
from ascend_store.protocol.request_stats import RequestStats
from ascend_store.scheduler.control_state import ControlState
from ascend_store.scheduler.stats_reporter import MAX_VISITS, StatsReporter
from ascend_store.worker.page_copier import PageCopier

logger = logging.getLogger(__name__)

_UPKEEP_S = 0.25
_POLL_S = 0.001
"""The longest that a lookup waits with the lock held, which the scheduler's thread takes too."""
_CATCH_UP_S = 0.02
"""How long the scheduler's thread waits, once, for the epoch of a node that has restarted."""
MISSED_INVALIDATION = "unheard"
"""A pretended namespace, whose epoch rises when an invalidation may not have been heard yet."""
_MAX_WHEREABOUTS = 1 << 18


class HostPages(NamedTuple):
    """Pages of one host pool that follow each other."""

    pool: HostPool
    hashes: Sequence[str]
    block_ids: list[int]
    parent: str = ""


class BlockingPoolClient:
    """Lookups, loads and saves may run side by side. Each ends by the settings' timeouts.

    What SGLang's scheduler has to report goes through a thread, so it does not wait for the node.
    """

    def __init__(
        self, index: NodeLookupClient, memory: TransferClient, spec: CacheSpec, ranks: Ranks
    ) -> None:
        self._index, self._memory, self._spec, self._ranks = index, memory, spec, ranks
        self.standing = ControlState()
        self._epochs: dict[str, int] = {}
        self._was_caught_up = False
        self._lock = threading.Lock()
        """For the index, the reports, and changes to the standing and the whereabouts."""
        self._reports = StatsReporter(index, time.monotonic())
        self._notes: deque[Callable[[], None]] = deque(maxlen=16 * MAX_VISITS)
        self._whereabouts: OrderedDict[bytes, tuple[int, bytes]] = OrderedDict()
        """The tier and layout of pages that lookups found, unless in memory and in our own."""
        self._is_closed, self._wake = False, threading.Event()
        self._thread = threading.Thread(target=self._keep_up, name="ascend-store", daemon=True)
        self._thread.start()

    def describe(
        self,
        model: str,
        role: str,
        namespace: Namespace | None,
        profile: NamespaceInfo | None,
        name: str,
    ) -> None:
        with self._lock:
            self._was_caught_up = False
            self._index.describe(model, role, namespace, profile, name)

    def look(
        self,
        namespace: Namespace,
        pools: Sequence[HostPool],
        hashes: Sequence[str],
        request: str = "",
        num_tokens: int = 0,
        is_repeat: bool = False,
    ) -> list[LookupResult]:
        """A chain's pages in each pool. The request goes with the first. Raises `PoolError`."""
        is_repeat = is_repeat or self._ranks.own > 0
        for _ in range(2):  # The second try uses the epoch that the first one's reply brought.
            epoch = self.standing.epoch(namespace.id)
            questions = [
                self._question(
                    self._chain(namespace, epoch, pool, hashes),
                    pool,
                    request_id="" if number else request,
                    num_tokens=0 if number else num_tokens,
                    is_repeat=is_repeat,
                )
                for number, pool in enumerate(pools)
            ]
            answers = self._ask(questions)
            with self._lock:
                for answer in answers:
                    self._hear(namespace.id, answer.epoch, answer.mode)
            if self.standing.epoch(namespace.id) == epoch:
                break
        else:
            raise PoolError(Reason.INVALIDATED)
        if self.standing.mode is not Mode.ON:
            raise PoolError(Reason.SWITCHED_OFF)
        with self._lock:
            for question, answer in zip(questions, answers, strict=True):
                self._note_whereabouts(question, answer)
        return answers

    def epochs(self) -> dict[str, int]:
        """Read all that the node has written, and return each invalidated namespace's epoch."""
        with self._lock:
            if self._was_caught_up and not self._catch_up(_CATCH_UP_S):
                self._was_caught_up = False
                self._epochs[MISSED_INVALIDATION] = self._epochs.get(MISSED_INVALIDATION, 0) + 1
            self._hear_news()
            return dict(self._epochs)

    def adopt(self, epochs: Mapping[str, int]) -> None:
        """Use these epochs from now on. Another rank's node may have heard of them first."""
        with self._lock:
            for namespace, epoch in epochs.items():
                self._hear(namespace, epoch, self.standing.mode)

    def load(self, namespace: Namespace, epoch: int, pages: HostPages) -> tuple[int, Reason | None]:
        """How many leading pages it has filled, and why no more."""
        if self.standing.mode is not Mode.ON:
            return 0, Reason.SWITCHED_OFF
        run = self._run(namespace, epoch, pages)
        usual = (int(Tier.MEMORY), pages.pool.shards.listing.layout)
        places = [self._whereabouts.get(key, usual) for key in split_keys(run.keys)]
        start = 0
        for layout, alike in groupby(places, lambda place: place[1]):
            tiers = bytes(tier for tier, _ in alike)
            part = _cut(run, start, start + len(tiers))
            part = part._replace(cut=pages.pool.shards.cut((1,), layout), tiers=tiers)
            count, failure = self._copy(pages.pool, part, is_load=True)
            start += count
            if failure:
                return start, failure
        return start, None

    def save(
        self, namespace: Namespace, epoch: int, pages: HostPages, refusal: Reason | None
    ) -> int:
        """How many leading pages the pool has taken, or had. With a `refusal` it only reports."""
        run = self._run(namespace, epoch, pages)
        if not run.cut.shards[self._ranks.own]:
            return run.num_pages
        if self.standing.mode is Mode.OFF:
            refusal = Reason.SWITCHED_OFF
        count, failure = (0, refusal) if refusal else self._copy(pages.pool, run, is_load=False)
        if failure:
            self._tell(partial(self._reports.drop, failure, run.keys[count * KEY_BYTES :]))
        return count

    def report(self, visit: RequestStats) -> None:
        self._tell(partial(self._reports.visit, visit))

    def invalidate(self, namespace: Namespace, pool: HostPool) -> None:
        """As the operator would. A node learns of the new epoch from its next lookup."""
        with self._lock:
            self._hear_news()
            epoch = max(int(time.time()), self.standing.epoch(namespace.id) + 1)
            self._hear(namespace.id, epoch, self.standing.mode)
        self._ask([self._question(self._chain(namespace, epoch, pool, ()), pool)])

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join()
        self._memory.close()
        with self._lock:
            self._index.close()

    def _chain(
        self, namespace: Namespace, epoch: int, pool: HostPool, hashes: Sequence[str]
    ) -> HashChain:
        scope = KeyScope(namespace, pool.shards.id, epoch=epoch)
        return HashChain(self._spec, pool.shards, scope, list(map(bytes.fromhex, hashes)))

    def _question(
        self,
        chain: HashChain,
        pool: HostPool,
        *,
        request_id: str = "",
        num_tokens: int = 0,
        is_repeat: bool = False,
    ) -> LookupRequest:
        lookup = chain.lookup_request(
            pool.shards.listing,
            num_tokens,
            spans_nodes=pool.shards.spans_nodes,
            request_id=request_id,
            is_repeat=is_repeat,
        )
        if pool.name != "kv" or self._ranks.stage:
            # In a common directory, each pool and stage would look like another engine's layout.
            name = digest(lookup.directory.hex(), pool.name, self._ranks.stage)
            lookup.directory = bytes.fromhex(name)
        return lookup

    def _ask(self, questions: Sequence[LookupRequest]) -> list[LookupResult]:
        tickets: list[int] = []
        answers: list[LookupResult] = []
        try:
            with self._lock:
                for question in questions:
                    tickets.append(self._index.ask(question))  # each must be dropped
            while len(answers) < len(tickets):
                with self._lock:
                    answer = self._index.presence(tickets[len(answers)], _POLL_S)
                if answer is None:
                    time.sleep(_POLL_S / 2)  # until the lookup's own deadline at most
                else:
                    answers.append(answer)
        finally:
            with self._lock:
                for ticket in tickets:
                    self._index.drop(ticket)
        return answers

    def _note_whereabouts(self, question: LookupRequest, answer: LookupResult) -> None:
        known, layouts = self._whereabouts, (question.listing.layout, *answer.layouts)
        if not (known or answer.speeds or answer.layouts):
            return
        written_as = answer.written_as or bytes(len(answer.prefix))
        for key, tier, at in zip(
            split_keys(question.prefix), answer.prefix, written_as, strict=False
        ):
            if tier > Tier.MEMORY or at:
                known[key] = (tier, layouts[at])
                known.move_to_end(key)
            else:
                known.pop(key, None)
        while len(known) > _MAX_WHEREABOUTS:
            known.popitem(last=False)

    def _run(self, namespace: Namespace, epoch: int, pages: HostPages) -> PageCopy:
        before = [pages.parent] if pages.parent else []
        chain = self._chain(namespace, epoch, pages.pool, [*before, *pages.hashes])
        keys, at = chain.prefix_keys, len(before) * KEY_BYTES
        cut, origin = pages.pool.shards.cut((1,)), chain.scope.prefix_origin
        return PageCopy(keys[at:], keys[:at], (pages.block_ids,), cut, origin=origin)

    def _copy(self, pool: HostPool, run: PageCopy, is_load: bool) -> tuple[int, Reason | None]:
        rank = self._ranks.own
        copier = PageCopier(self._memory, run.pages(rank), run.cut.shards[rank], is_load=is_load)
        try:
            copier.copy(partial(pool.cache.copy_blocks, run, rank, is_load=is_load))
        except PoolError as error:
            return copier.num_copied, error.reason
        except Exception:  # A bug may cost a hit, and is counted, but must not stop the server.
            logger.exception("a %s failed", "load" if is_load else "save")
            return copier.num_copied, Reason.COPY_FAILED
        return copier.num_copied, None

    def _tell(self, note: Callable[[], None]) -> None:
        self._notes.append(note)
        self._wake.set()

    def _keep_up(self) -> None:
        """An idle server must hear the operator, and be known to a node that has restarted."""
        is_last = False
        while not is_last:
            self._wake.wait(_UPKEEP_S)
            self._wake.clear()
            is_last = self._is_closed
            with self._lock:
                self._was_caught_up |= self._catch_up(0)
                self._hear_news()
                while self._notes:
                    self._notes.popleft()()
                    if not len(self._notes) % (MAX_VISITS // 2):
                        self._reports.send(time.monotonic(), at_once=True)
                self._reports.send(time.monotonic(), at_once=True)

    def _catch_up(self, wait_s: float) -> bool:
        """Connect if need be, and return whether the node has told its epoch, or there is none."""
        try:
            return self._index.has_caught_up(wait_s)
        except PoolError:
            return False

    def _hear_news(self) -> None:
        if (orders := self._index.news().orders) is not None:
            self._hear(*orders)

    def _hear(self, namespace: str, epoch: int, mode: Mode) -> None:
        if epoch > self._epochs.get(namespace, 0):
            self._epochs[namespace] = epoch
        self.standing.update(namespace, epoch, mode)


def _cut(run: PageCopy, start: int, stop: int) -> PageCopy:
    keys, parent, *_ = run.pages(0).cut(start, stop)
    return run._replace(keys=keys, parent=parent, block_ids=(run.block_ids[0][start:stop],))
