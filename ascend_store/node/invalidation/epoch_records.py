"""Syncs each namespace's epoch with the epoch record in every lower tier.

The record is stored beside the pages that it invalidates, so every node that can read the pages can
also read the record. But a backend may lose a record and keep the pages. A missing record therefore
proves nothing, and a backend's record also holds the time from which its pages are valid:

- A node that finds a record of its epoch accepts the pages that were saved since the record's time.
- A node that finds none accepts only the pages that were saved since the node started, and records
  that time. It has confirmed every invalidation since then (see `roster.py`), but it may have
  missed earlier ones.

An *exchange* is one call that writes this node's epoch to a tier's record and reads the record
back. Exchanges are numbered. A caller that needs a read which starts after some event takes a
*ticket* at that event, and waits for an exchange with a higher number.

This is a state machine, which is handed the time and the tiers' replies.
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
    DirectoryEntries,
    epoch_entries,
    epochs_key,
    valid_since_ms,
)

logger = logging.getLogger(__name__)

_POLL_S = 1.0
"""How often the backend's record of a namespace in use is read."""
_TRUST_S = 2.0
"""If the backend's record was last read longer ago than this, a lookup reads it again first."""
_REFRESH_S = 30.0
"""How often the record of an idle namespace is read, so that the tier does not evict it."""
_RETRY_S = 0.05
_IN_USE_S = 600.0
"""A namespace counts as in use for this long after its last lookup."""
_SCAN_S = 0.05
_MAX_IN_USE = 1024
_NUM_WRITE_CHECKS = 2
"""How many exchanges must write a new epoch before the write is trusted to have lasted."""
_CLOCK_STEP_MS = 500
"""A wall clock that falls behind the monotonic one by more than this has been set back."""


@dataclass(slots=True)
class _EpochRecord:
    """What this node knows of one namespace's record in one tier."""

    layout_entries: DirectoryEntries = field(default_factory=dict)
    """The record, as it was last read."""
    ticket: int = 0
    """The number of the exchange that read it, or 0 if none has. See `EpochRecords.new_ticket`."""
    read_at: float = -inf
    has_failed: bool = False
    sent_at: float = -inf
    offered: DirectoryEntries = field(default_factory=dict)
    """The entries that the last exchange tried to store."""
    is_awaited: bool = False
    """Whether a caller needs a new exchange, which is then sent without waiting for the poll."""
    num_to_check: int = 0
    """How many more exchanges are due soon, since another node may have taken the same slot."""

    def has_epoch(self, epoch: int) -> bool:
        """Return whether the record has every copy of this epoch, and no earlier epoch."""
        if not epoch:
            return True
        num_copies = len(epoch_entries(epoch))
        return len(self.layout_entries) >= num_copies and min(self.layout_entries.values()) >= epoch


@dataclass(slots=True)
class _NamespaceRecords:
    """One namespace's record in each tier, and what this node has concluded from them."""

    records: dict[TierClient, _EpochRecord]
    recorded_since: tuple[int, int] = (-1, 0)
    """An epoch, and the earliest valid-since time, in Unix ms, that the backend recorded for it."""
    has_unrecorded_pages: bool | None = None
    """Whether the backend has pages that were stored before epoch 0 had records. None until a
    lookup has found out."""
    may_have_missed_invalidation: bool = False
    """Whether this node has dropped off the roster since it last read the backend's record."""


class EpochRecords(RuleObserver):
    """Polls and repairs the epoch records, and decides which of a tier's pages can be trusted."""

    def __init__(
        self,
        rules: Rules,
        tier_clients: Sequence[TierClient],
        ranks: DirectRankRegistry,
        clock: Callable[[], float],
    ) -> None:
        self._rules = rules
        self._tier_clients = tier_clients
        self._ranks = ranks
        self._clock = clock
        self._backend = next(
            (tier_client for tier_client in tier_clients if tier_client.tier is Tier.BACKEND), None
        )
        self._namespaces: dict[str, _NamespaceRecords] = {}
        self._used_at: dict[str, float] = {}
        self._busy_until = dict.fromkeys(tier_clients, -inf)
        self._scan_at = -inf
        self._last_ticket = 0
        self._started_at, self._start_ms = clock(), int(1000 * rules.clock())
        if tier_clients:
            rules.add_observer(self)
            for namespace in rules.invalidated_namespaces():
                self.on_epoch_changed(namespace)

    # For lookups and loads

    def use(self, namespace: str) -> None:
        """Note that a namespace is in use, so that its record in the backend is polled."""
        if not namespace or not self._tier_clients:
            return
        self._used_at.pop(namespace, None)
        self._used_at[namespace] = self._clock()
        self._state_of(namespace)
        if len(self._used_at) > _MAX_IN_USE:
            del self._used_at[oldest := next(iter(self._used_at))]
            if not self._rules.epoch(oldest):
                del self._namespaces[oldest]

    def stale_tiers(self, namespace: str, needs_new_reading: bool) -> list[TierClient]:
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

    def may_have_missed_invalidation(self, namespace: str) -> bool:
        """Return whether this node has been off the roster since it read the backend's record."""
        return (
            namespace in self._namespaces
            and self._namespaces[namespace].may_have_missed_invalidation
        )

    def note_unrecorded_pages(self, namespace: str, has_any: bool) -> None:
        """Note whether the backend has pages that were stored before epoch 0 had records."""
        state = self._namespaces.get(namespace)
        if state is not None and not state.has_unrecorded_pages:
            if state.has_unrecorded_pages != has_any:
                self._scan_at = -inf
            state.has_unrecorded_pages = has_any

    def distrust_reason(self, namespace: str, tier_client: TierClient) -> Reason | None:
        """Return a miss reason if this node may have missed an invalidation of a tier's pages."""
        if tier_client.tier is Tier.DISK and not self._rules.is_current:
            return Reason.FLEET_DOWN
        if not namespace:
            return None
        if (state := self._namespaces.get(namespace)) is None:
            return tier_client.down_reason
        for other, record in state.records.items():
            if other is tier_client and (record.has_failed or not record.ticket):
                return tier_client.down_reason
            # An invalidation that this node missed may be recorded only in the backend.
            if other.tier > tier_client.tier and other.moves_data and not record.ticket:
                return other.down_reason
        has_pages = not namespace.startswith(MODEL_CUTOFF)
        if tier_client is self._backend and has_pages and self._valid_since_ms(namespace) is None:
            return tier_client.down_reason
        return None

    def valid_since(self, namespace: str, tier: Tier) -> float:
        """Return the Unix time before which a namespace's pages in a tier may be invalid."""
        is_recorded = tier is Tier.BACKEND and namespace in self._namespaces
        since_ms = self._valid_since_ms(namespace) if is_recorded else None
        return max(since_ms / 1000 if since_ms else -inf, self._rules.cutoff_time(namespace))

    # For the roster and the admin API

    def new_ticket(self) -> int:
        """Return a number that is lower than that of every exchange which starts from now on."""
        return self._last_ticket

    def was_read(self, namespace: str, ticket: int) -> bool:
        """Return whether the backend's record has been read since the ticket was taken."""
        state = self._namespaces.get(namespace)
        return bool(state and self._backend and state.records[self._backend].ticket > ticket)

    def sync(self, namespace: str, ticket: int) -> bool:
        """Return whether the backend's record has had this node's epoch since the ticket was taken.

        If it has not, schedule an exchange. The caller polls this method until it returns True.
        """
        assert self._backend is not None
        if namespace not in self._namespaces:
            self.use(namespace)
        records = self._state_of(namespace).records
        record = records[self._backend]
        if record.ticket > ticket and record.has_epoch(self._rules.epoch(namespace)):
            # Also wait for one attempt to write the disk's record. Otherwise a node that crashed
            # right after confirming could restart and serve the old pages from its disk.
            return not any(
                tier_client.knows_its_keys
                and not each.has_failed
                and each.num_to_check == _NUM_WRITE_CHECKS
                for tier_client, each in records.items()
                if tier_client is not self._backend
            )
        if not record.is_awaited:
            record.is_awaited, self._scan_at = True, -inf
        return False

    def read_again(self, may_have_missed_invalidation: bool) -> None:
        """Mark every record in the backend as stale, because this node was not on the roster."""
        assert self._backend is not None
        for namespace, state in self._namespaces.items():
            record = state.records[self._backend]
            record.read_at = -inf
            record.is_awaited |= namespace in self._used_at
            state.may_have_missed_invalidation |= may_have_missed_invalidation

    @property
    def has_writes_due(self) -> bool:
        """Whether this node has yet to start or finish writing a record to a tier that is up."""
        return any(
            self._desired_entries(namespace, tier_client) != record.offered
            or self._busy_until[tier_client] > -inf
            for namespace, state in self._namespaces.items()
            for tier_client, record in state.records.items()
            if tier_client.knows_its_keys and self.can_exchange(tier_client)
        )

    # Exchanges

    def can_exchange(self, tier_client: TierClient) -> bool:
        """Return whether a tier's records can be reached, directly or through a rank."""
        return tier_client.accepts_calls and (tier_client.moves_data or self._ranks.can_be_asked)

    def exchange(
        self, namespace: str, tier_client: TierClient, on_done: Callable[[], None]
    ) -> None:
        """Write this node's epoch to a tier's record, and read it back. This needs `can_exchange`.

        If the tier has a higher epoch, the rules have adopted it by the time `on_done` is called.
        """
        state = self._state_of(namespace)
        record = state.records[tier_client]
        record.sent_at, record.is_awaited = self._clock(), False
        record.offered = ours = (
            self._desired_entries(namespace, tier_client) if tier_client.knows_its_keys else {}
        )
        superseded = [entry for entry in record.layout_entries if entry not in ours]
        self._last_ticket += 1
        on_entries = partial(
            self._on_exchanged,
            namespace,
            state,
            tier_client,
            self._last_ticket,
            bool(ours),
            on_done,
        )
        metadata_client = tier_client if tier_client.moves_data else self._ranks
        metadata_client.exchange(epochs_key(namespace), ours, on_entries, superseded)

    def tick(self) -> None:
        """Start the most overdue exchange with each tier.

        Each tier gets one background exchange at a time, so a lookup queues behind at most one.
        """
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
                    self.exchange(namespace, tier_client, partial(self._on_poll_done, tier_client))

    def _state_of(self, namespace: str) -> _NamespaceRecords:
        if namespace not in self._namespaces:
            self._namespaces[namespace] = _NamespaceRecords(
                {tier_client: _EpochRecord() for tier_client in self._tier_clients}
            )
        return self._namespaces[namespace]

    def _valid_since_ms(self, namespace: str) -> int | None:
        """Return the Unix ms from which the backend's pages are valid, or None if it is unknown."""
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
        """Return this node's start in Unix ms, corrected if the wall clock has been set back."""
        start_ms = int(1000 * (self._rules.clock() - (self._clock() - self._started_at)))
        if start_ms < self._start_ms - _CLOCK_STEP_MS:
            self._start_ms = start_ms
        return self._start_ms

    def _desired_entries(self, namespace: str, tier_client: TierClient) -> DirectoryEntries:
        """Return the entries that a tier's record should have, or none if it must only be read."""
        epoch = self._rules.epoch(namespace)
        if tier_client is not self._backend:  # Only this node writes to its disk.
            return epoch_entries(epoch) if epoch else {}
        state, since_ms = self._namespaces[namespace], self._valid_since_ms(namespace)
        if (
            not state.records[tier_client].ticket
            or state.may_have_missed_invalidation
            or since_ms is None
        ):
            return {}
        return epoch_entries(epoch, since_ms)

    def _due_at(self, namespace: str, tier_client: TierClient, record: _EpochRecord) -> float:
        """Return when the next background exchange of a record is due."""
        epoch = self._rules.epoch(namespace)
        if record.ticket and self._desired_entries(namespace, tier_client) != record.offered:
            return -inf
        if record.is_awaited:
            return record.sent_at + (_POLL_S if record.has_failed else _RETRY_S)
        is_in_use = self._clock() < self._used_at.get(namespace, -inf) + _IN_USE_S
        needs_check = epoch and (record.num_to_check or not record.has_epoch(epoch))
        if (tier_client is self._backend and is_in_use) or needs_check:
            return record.sent_at + _POLL_S
        return record.sent_at + _REFRESH_S if epoch else inf

    def _on_poll_done(self, tier_client: TierClient) -> None:
        self._busy_until[tier_client] = self._scan_at = -inf

    def on_epoch_changed(self, namespace: str) -> None:
        """Schedule the write of a namespace's new epoch to every tier."""
        self._scan_at = -inf
        for tier_client, record in self._state_of(namespace).records.items():
            record.sent_at, record.num_to_check = -inf, _NUM_WRITE_CHECKS
            # The next tick computes the exact number.
            tier_client.num_unrecorded = tier_client.num_unrecorded or 1

    def _on_exchanged(
        self,
        namespace: str,
        state: _NamespaceRecords,
        tier_client: TierClient,
        ticket: int,
        has_written: bool,
        on_done: Callable[[], None],
        theirs: DirectoryEntries | None,
    ) -> None:
        """Store the record that a tier returned, and adopt its epoch if that is higher.

        `theirs` is None if the call failed.
        """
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
                self._on_backend_record(namespace, state, epoch, record.layout_entries)
                self._ranks.set_valid_since(
                    namespace, self.valid_since(namespace, tier_client.tier)
                )
            self._scan_at = -inf
        on_done()

    def _on_backend_record(
        self, namespace: str, state: _NamespaceRecords, epoch: int, layout_entries: DirectoryEntries
    ) -> None:
        """Adopt the backend's valid-since time, or invalidate if a needed record was lost."""
        if epoch == self._rules.epoch(namespace):
            times = [valid_since_ms(entry) for entry, n in layout_entries.items() if n == epoch]
            if state.recorded_since[0] == epoch:
                times.append(state.recorded_since[1])
            state.recorded_since = (epoch, min(times))
        elif state.may_have_missed_invalidation and not namespace.startswith(MODEL_CUTOFF):
            logger.warning(
                "the namespace %s starts cold: it may have been invalidated while this node was "
                "cut off from the backend, which has lost its record",
                namespace,
            )
            self._rules.invalidate(namespace)
        state.may_have_missed_invalidation = False
