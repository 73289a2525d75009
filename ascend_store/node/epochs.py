"""Each namespace's epoch, kept in step with the record of it in every lower tier.

The record lies beside the pages that it rules out, so it reaches whoever reaches them. A state
machine.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf

from ascend_store.backend.directory import Listings, epoch_listings, epochs_key
from ascend_store.core.pages import Tier
from ascend_store.core.reasons import Reason
from ascend_store.core.rules import MAX_EPOCH, Rules
from ascend_store.node.lower.link import Link
from ascend_store.node.ranks import DirectRanks
from ascend_store.v1 import admin_pb2 as pb

logger = logging.getLogger(__name__)

_POLL_S = 1.0
_TRUST_S = 2.0
"""A reading that is older has missed a poll, and a lookup waits for a new one."""
_REFRESH_S = 30.0
"""For a namespace that nobody uses. It keeps the record newer than any page that it rules out."""
_IN_USE_S = 600.0
_SCAN_S = 0.05
_MAX_IN_USE = 1024


@dataclass(slots=True)
class _Record:
    """Of one namespace in one tier."""

    epoch: int = 0
    """That of which the tier had every copy, when it was last read."""
    read_at: float = -inf
    has_failed: bool = False
    asked_at: float = -inf
    num_to_check: int = 0
    """Readings that are owed soon: a slot that was written may have gone to another node."""


class Epochs:
    def __init__(
        self, rules: Rules, links: Sequence[Link], ranks: DirectRanks, clock: Callable[[], float]
    ) -> None:
        self._rules, self._links, self._ranks, self._clock = rules, links, ranks, clock
        self._records: dict[str, dict[Link, _Record]] = {}
        self._used_at: dict[str, float] = {}
        self._busy_until = dict.fromkeys(links, -inf)
        self._scan_at = -inf
        if links:
            rules.listeners.append(self._hear_rule)
            for rule in rules:
                self._hear_rule(rule)

    def stale(self, namespace: str) -> list[Link]:
        """A lookup begins. Gives the tiers whose record it should `exchange` with first."""
        if not namespace or not self._links:
            return []
        self._used_at.pop(namespace, None)
        self._used_at[namespace] = self._clock()
        if len(self._used_at) > _MAX_IN_USE:
            del self._used_at[oldest := next(iter(self._used_at))]
            if not self._rules.epoch(oldest):
                del self._records[oldest]
        return [link for link, record in self._of(namespace).items() if self._is_old(link, record)]

    def can_exchange(self, link: Link) -> bool:
        return link.is_open and (link.moves_data or self._ranks.can_be_asked)

    def doubt(self, namespace: str, link: Link) -> Reason | None:
        """Why that tier may have pages which were invalidated without this node's knowing."""
        if link.tier is Tier.DISK and not self._rules.is_current:
            return Reason.FLEET_DOWN
        if not namespace:
            return None
        for other, record in self._records.get(namespace, {link: _Record()}).items():
            if other is link and (record.has_failed or record.read_at == -inf):
                return link.down
            # While this node was away, another may have left word in the backend alone.
            if other.tier > link.tier and other.moves_data and record.read_at == -inf:
                return other.down
        return None

    def exchange(self, namespace: str, link: Link, then: Callable[[], None]) -> None:
        """Only if it `can_exchange`. What it learns is in the rules by the time of `then`."""
        record = self._records.get(namespace, {}).get(link, _Record())
        record.asked_at = self._clock()
        ours = epoch_listings(self._rules.epoch(namespace)) if link.knows_its_keys else {}
        courier = link if link.moves_data else self._ranks
        on_listed = partial(self._hear, namespace, record, ours, then)
        courier.exchange(epochs_key(namespace), ours, on_listed)

    def tick(self) -> None:
        """One exchange at a time for each tier, so that a lookup's is never behind many."""
        if (now := self._clock()) < self._scan_at:
            return
        self._scan_at = now + _SCAN_S
        for link in self._links:
            records = {namespace: each[link] for namespace, each in self._records.items()}
            link.num_unrecorded = sum(r.epoch < self._rules.epoch(n) for n, r in records.items())
            if not self.can_exchange(link):
                for record in records.values():
                    record.has_failed, record.num_to_check = True, 1
            elif link.knows_its_keys and now > self._busy_until[link]:
                due = ((self._due_at(name, link, record), name) for name, record in records.items())
                due_at, namespace = min(due, default=(inf, ""))
                if due_at <= now:
                    self._busy_until[link] = now + _REFRESH_S
                    self.exchange(namespace, link, partial(self._go_on, link))

    def _of(self, namespace: str) -> dict[Link, _Record]:
        if namespace not in self._records:
            self._records[namespace] = {link: _Record() for link in self._links}
        return self._records[namespace]

    def _is_old(self, link: Link, record: _Record) -> bool:
        """Nobody else writes to the disk."""
        if record.has_failed or record.read_at == -inf:
            return True
        return link.tier is Tier.BACKEND and self._clock() > record.read_at + _TRUST_S

    def _due_at(self, namespace: str, link: Link, record: _Record) -> float:
        epoch, is_shared = self._rules.epoch(namespace), link.tier is Tier.BACKEND
        is_in_use = self._clock() < self._used_at.get(namespace, -inf) + _IN_USE_S
        if (is_shared and is_in_use) or (epoch and (record.epoch < epoch or record.num_to_check)):
            return record.asked_at + _POLL_S
        return record.asked_at + _REFRESH_S if epoch else inf

    def _go_on(self, link: Link) -> None:
        self._busy_until[link] = self._scan_at = -inf

    def _hear_rule(self, rule: pb.Rule) -> None:
        if rule.HasField("invalidation"):
            self._scan_at = -inf
            for link, record in self._of(rule.invalidation.namespace).items():
                record.asked_at, record.num_to_check = -inf, 2
                link.num_unrecorded = link.num_unrecorded or 1  # until the next tick counts

    def _hear(
        self,
        namespace: str,
        record: _Record,
        ours: Listings,
        then: Callable[[], None],
        theirs: Listings | None,
    ) -> None:
        record.has_failed = theirs is None
        if theirs is not None:
            epoch = max((each for each in theirs.values() if each < MAX_EPOCH), default=0)
            if epoch > self._rules.epoch(namespace):
                logger.info("a tier records that the namespace %s was invalidated", namespace)
                self._rules.learn_epoch(namespace, epoch)
            record.read_at = self._clock()
            record.epoch = epoch if epoch_listings(epoch).keys() <= theirs.keys() else 0
            if ours:
                record.num_to_check = max(0, record.num_to_check - 1)
        then()
