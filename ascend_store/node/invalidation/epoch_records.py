"""Keeps each namespace's epoch in step with the record of it in every lower tier.

The record lies beside the pages that it rules out, so it reaches whoever can reach them. But a
backend may lose a record and keep the pages. The absence of a record therefore proves nothing, and
a backend's record also says from which time on its pages are valid:

- A node that finds a record of its epoch accepts the pages that the record accepts.
- A node that finds none accepts only pages that were saved since it started, and records that.
  It has confirmed every invalidation since then (see `roster.py`), and may have missed any before.

This is a state machine, which is handed the time and the tiers' answers.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf

from ascend_store.core.pages import Tier
from ascend_store.core.reasons import Reason
from ascend_store.node.tiers.direct_ranks import DirectRankRegistry
from ascend_store.node.tiers.tier_client import TierClient
from ascend_store.rules.model import MAX_EPOCH, MODEL_CUTOFF, RuleObserver, Rules
from ascend_store.storage.layout_directory import (
    Listings,
    epoch_entries,
    epochs_key,
    valid_since_ms,
)

logger = logging.getLogger(__name__)

_POLL_S = 1.0
_TRUST_S = 2.0
"""A reading that is older than this has missed a poll, and a lookup waits for a new one."""
_REFRESH_S = 30.0
"""How often the record of an idle namespace is read, so that the tier does not evict it."""
_RETRY_S = 0.05
_IN_USE_S = 600.0
_SCAN_S = 0.05
_MAX_IN_USE = 1024
_NUM_CHECKS = 2
_CLOCK_STEP_MS = 500
"""A wall clock that falls behind the monotonic one by more than this has been set back."""


@dataclass(slots=True)
class _Record:
    """What this node knows of one namespace's record in one tier."""

    layout_entries: Listings = field(default_factory=dict)
    """The record, as it was last read."""
    ticket: int = 0
    """The number of the exchange that read it, or 0 if none has. See `EpochRecords.new_ticket`."""
    read_at: float = -inf
    has_failed: bool = False
    asked_at: float = -inf
    offered: Listings = field(default_factory=dict)
    """The listings that the last exchange tried to store."""
    is_awaited: bool = False
    num_to_check: int = 0
    """How many readings are owed soon, since a slot that was written may have gone to another."""

    def has_epoch(self, epoch: int) -> bool:
        """Return whether the record has every copy of this epoch, and no earlier epoch."""
        if not epoch:
            return True
        num_copies = len(epoch_entries(epoch))
        return len(self.layout_entries) >= num_copies and min(self.layout_entries.values()) >= epoch


@dataclass(slots=True)
class _Namespace:
    records: dict[TierClient, _Record]
    recorded_since: tuple[int, int] = (-1, 0)
    """An epoch, and the earliest time in Unix ms from which the backend has called it valid."""
    has_unrecorded_pages: bool | None = None
    """Whether the backend has pages that were stored before epoch 0 had records. None until a
    lookup has found out."""
    may_have_missed_one: bool = False
    """Whether this node has dropped off the roster since it last read the backend's record."""


class EpochRecords(RuleObserver):
    def __init__(
        self,
        rules: Rules,
        tier_clients: Sequence[TierClient],
        ranks: DirectRankRegistry,
        clock: Callable[[], float],
    ) -> None:
        self._rules, self._tier_clients, self._ranks, self._clock = (
            rules,
            tier_clients,
            ranks,
            clock,
        )
        self._backend = next(
            (tier_client for tier_client in tier_clients if tier_client.tier is Tier.BACKEND), None
        )
        self._namespaces: dict[str, _Namespace] = {}
        self._used_at: dict[str, float] = {}
        self._busy_until = dict.fromkeys(tier_clients, -inf)
        self._scan_at = -inf
        self._last_ticket = 0
        self._started_at, self._start_ms = clock(), int(1000 * rules.clock())
        if tier_clients:
            rules.add_observer(self)
            for namespace in rules.invalidated_namespaces():
                self.on_epoch_changed(namespace)

    # What lookups and loads ask

    def use(self, namespace: str) -> None:
        """Note that a namespace is in use, so that its record in the backend is polled."""
        if not namespace or not self._tier_clients:
            return
        self._used_at.pop(namespace, None)
        self._used_at[namespace] = self._clock()
        self._of(namespace)
        if len(self._used_at) > _MAX_IN_USE:
            del self._used_at[oldest := next(iter(self._used_at))]
            if not self._rules.epoch(oldest):
                del self._namespaces[oldest]

    def stale(self, namespace: str, needs_new_reading: bool) -> list[TierClient]:
        """Return the tiers whose record a lookup should read before it answers.

        With `needs_new_reading`, the backend is among them however recently it was read.
        """
        trust_s = -inf if needs_new_reading else _TRUST_S
        records = self._namespaces[namespace].records if namespace in self._namespaces else {}
        return [
            tier_client
            for tier_client, record in records.items()
            if record.has_failed
            or not record.ticket
            or (tier_client is self._backend and self._clock() > record.read_at + trust_s)
        ]

    def may_have_missed_one(self, namespace: str) -> bool:
        """Return whether this node has been off the roster since it read the backend's record."""
        return namespace in self._namespaces and self._namespaces[namespace].may_have_missed_one

    def note_unrecorded_pages(self, namespace: str, has_any: bool) -> None:
        """Note whether the backend has pages that were stored before epoch 0 had records."""
        state = self._namespaces.get(namespace)
        if state is not None and not state.has_unrecorded_pages:
            if state.has_unrecorded_pages != has_any:
                self._scan_at = -inf
            state.has_unrecorded_pages = has_any

    def doubt(self, namespace: str, tier_client: TierClient) -> Reason | None:
        """Return why a tier may have pages that were invalidated without this node's knowing."""
        if tier_client.tier is Tier.DISK and not self._rules.is_current:
            return Reason.FLEET_DOWN
        if not namespace:
            return None
        if (state := self._namespaces.get(namespace)) is None:
            return tier_client.down_reason
        for other, record in state.records.items():
            if other is tier_client and (record.has_failed or not record.ticket):
                return tier_client.down_reason
            # While this node was away, another may have left word in the backend alone.
            if other.tier > tier_client.tier and other.moves_data and not record.ticket:
                return other.down_reason
        has_pages = not namespace.startswith(MODEL_CUTOFF)
        if tier_client is self._backend and has_pages and self._valid_since_ms(namespace) is None:
            return tier_client.down_reason
        return None

    def valid_since(self, namespace: str, tier: Tier) -> float:
        """Return the time, in Unix seconds, before which a tier's pages may be invalidated."""
        is_recorded = tier is Tier.BACKEND and namespace in self._namespaces
        since_ms = self._valid_since_ms(namespace) if is_recorded else None
        return max(since_ms / 1000 if since_ms else -inf, self._rules.cutoff_time(namespace))

    # What the roster and the admin API ask

    def new_ticket(self) -> int:
        """Return a number that is lower than that of every exchange which starts from now on."""
        return self._last_ticket

    def was_read(self, namespace: str, ticket: int) -> bool:
        """Return whether the backend's record has been read since the ticket was taken."""
        state = self._namespaces.get(namespace)
        return bool(state and self._backend and state.records[self._backend].ticket > ticket)

    def sync(self, namespace: str, ticket: int) -> bool:
        """Return whether this node and the backend have agreed on the epoch since the ticket was
        taken. If they have not, an exchange follows soon.
        """
        assert self._backend is not None
        if namespace not in self._namespaces:
            self.use(namespace)
        records = self._of(namespace).records
        record = records[self._backend]
        if record.ticket > ticket and record.has_epoch(self._rules.epoch(namespace)):
            # A disk gets one try, so that a node that dies now does not come back with its pages.
            return not any(
                tier_client.knows_its_keys
                and not each.has_failed
                and each.num_to_check == _NUM_CHECKS
                for tier_client, each in records.items()
                if tier_client is not self._backend
            )
        if not record.is_awaited:
            record.is_awaited, self._scan_at = True, -inf
        return False

    def read_again(self, may_have_missed_one: bool) -> None:
        """Trust no earlier reading of the backend, since this node was not on its roster."""
        assert self._backend is not None
        for namespace, state in self._namespaces.items():
            record = state.records[self._backend]
            record.read_at = -inf
            record.is_awaited |= namespace in self._used_at
            state.may_have_missed_one |= may_have_missed_one

    @property
    def has_writes_due(self) -> bool:
        """Whether this node has yet to start or finish writing a record to a tier that is up."""
        return any(
            self._listings(namespace, tier_client) != record.offered
            or self._busy_until[tier_client] > -inf
            for namespace, state in self._namespaces.items()
            for tier_client, record in state.records.items()
            if tier_client.knows_its_keys and self.can_exchange(tier_client)
        )

    # Exchanges

    def can_exchange(self, tier_client: TierClient) -> bool:
        return tier_client.accepts_calls and (tier_client.moves_data or self._ranks.can_be_asked)

    def exchange(self, namespace: str, tier_client: TierClient, then: Callable[[], None]) -> None:
        """Write the epoch to a tier, and learn the tier's. Call it only if it `can_exchange`.

        What it learns is in the rules by the time that `then` is called.
        """
        state = self._of(namespace)
        record = state.records[tier_client]
        record.asked_at, record.is_awaited = self._clock(), False
        record.offered = ours = (
            self._listings(namespace, tier_client) if tier_client.knows_its_keys else {}
        )
        superseded = [listing for listing in record.layout_entries if listing not in ours]
        self._last_ticket += 1
        on_listed = partial(
            self._hear, namespace, state, tier_client, self._last_ticket, bool(ours), then
        )
        courier = tier_client if tier_client.moves_data else self._ranks
        courier.exchange(epochs_key(namespace), ours, on_listed, superseded)

    def tick(self) -> None:
        """Start the most overdue exchange with each tier, so that a lookup's is behind just one."""
        if (now := self._clock()) < self._scan_at:
            return
        self._scan_at = now + _SCAN_S
        for tier_client in self._tier_clients:
            records = {name: state.records[tier_client] for name, state in self._namespaces.items()}
            tier_client.num_unrecorded = sum(
                not record.has_epoch(self._rules.epoch(name)) for name, record in records.items()
            )
            if not self.can_exchange(tier_client):
                for record in records.values():
                    record.has_failed, record.num_to_check = True, 1
            elif tier_client.knows_its_keys and now > self._busy_until[tier_client]:
                due = (
                    (self._due_at(name, tier_client, record), name)
                    for name, record in records.items()
                )
                due_at, namespace = min(due, default=(inf, ""))
                if due_at <= now:
                    self._busy_until[tier_client] = now + _REFRESH_S
                    self.exchange(namespace, tier_client, partial(self._go_on, tier_client))

    def _of(self, namespace: str) -> _Namespace:
        if namespace not in self._namespaces:
            self._namespaces[namespace] = _Namespace(
                {tier_client: _Record() for tier_client in self._tier_clients}
            )
        return self._namespaces[namespace]

    def _valid_since_ms(self, namespace: str) -> int | None:
        """Return from when the backend's pages of the present epoch are valid, if that is known."""
        state, epoch = self._namespaces[namespace], self._rules.epoch(namespace)
        recorded_epoch, since_ms = state.recorded_since
        if not epoch and state.has_unrecorded_pages:
            return 0
        if recorded_epoch == epoch:
            return min(since_ms, self._start_time_ms())
        if not epoch and state.has_unrecorded_pages is None:
            return None
        return self._start_time_ms()

    def _start_time_ms(self) -> int:
        """Return when this node started, by the wall clock that dates the pages saved since."""
        start_ms = int(1000 * (self._rules.clock() - (self._clock() - self._started_at)))
        if start_ms < self._start_ms - _CLOCK_STEP_MS:
            self._start_ms = start_ms
        return self._start_ms

    def _listings(self, namespace: str, tier_client: TierClient) -> Listings:
        """Return the listings that a tier's record should consist of, or none to only read it."""
        epoch = self._rules.epoch(namespace)
        if tier_client is not self._backend:  # Only this node writes to its disk.
            return epoch_entries(epoch) if epoch else {}
        state, since_ms = self._namespaces[namespace], self._valid_since_ms(namespace)
        if not state.records[tier_client].ticket or state.may_have_missed_one or since_ms is None:
            return {}
        return epoch_entries(epoch, since_ms)

    def _due_at(self, namespace: str, tier_client: TierClient, record: _Record) -> float:
        epoch = self._rules.epoch(namespace)
        if record.ticket and self._listings(namespace, tier_client) != record.offered:
            return -inf
        if record.is_awaited:
            return record.asked_at + (_POLL_S if record.has_failed else _RETRY_S)
        is_in_use = self._clock() < self._used_at.get(namespace, -inf) + _IN_USE_S
        is_unsettled = epoch and (record.num_to_check or not record.has_epoch(epoch))
        if (tier_client is self._backend and is_in_use) or is_unsettled:
            return record.asked_at + _POLL_S
        return record.asked_at + _REFRESH_S if epoch else inf

    def _go_on(self, tier_client: TierClient) -> None:
        self._busy_until[tier_client] = self._scan_at = -inf

    def on_epoch_changed(self, namespace: str) -> None:
        self._scan_at = -inf
        for tier_client, record in self._of(namespace).records.items():
            record.asked_at, record.num_to_check = -inf, _NUM_CHECKS
            tier_client.num_unrecorded = (
                tier_client.num_unrecorded or 1
            )  # The next tick counts them.

    def _hear(
        self,
        namespace: str,
        state: _Namespace,
        tier_client: TierClient,
        ticket: int,
        has_written: bool,
        then: Callable[[], None],
        theirs: Listings | None,
    ) -> None:
        record = state.records[tier_client]
        record.has_failed = theirs is None
        if theirs is not None and self._namespaces.get(namespace) is state:
            record.layout_entries = {each: n for each, n in theirs.items() if 0 <= n < MAX_EPOCH}
            record.ticket, record.read_at = ticket, self._clock()
            if has_written:
                record.num_to_check = max(0, record.num_to_check - 1)
            epoch = max(record.layout_entries.values(), default=-1)
            if epoch > self._rules.epoch(namespace):
                logger.info("a tier records that the namespace %s was invalidated", namespace)
                self._rules.learn_epoch(namespace, epoch)
            if tier_client is self._backend:
                self._hear_backend(namespace, state, epoch, record.layout_entries)
                self._ranks.set_valid_since(
                    namespace, self.valid_since(namespace, tier_client.tier)
                )
            self._scan_at = -inf
        then()

    def _hear_backend(
        self, namespace: str, state: _Namespace, epoch: int, layout_entries: Listings
    ) -> None:
        if epoch == self._rules.epoch(namespace):
            times = [valid_since_ms(listing) for listing, n in layout_entries.items() if n == epoch]
            if state.recorded_since[0] == epoch:
                times.append(state.recorded_since[1])
            state.recorded_since = (epoch, min(times))
        elif state.may_have_missed_one and not namespace.startswith(MODEL_CUTOFF):
            logger.warning(
                "the namespace %s starts cold: it may have been invalidated while this node was "
                "cut off from the backend, which has lost its record",
                namespace,
            )
            self._rules.invalidate(namespace)
        state.may_have_missed_one = False
