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
"""How often the node reads a namespace's epoch from the backend while engines use that namespace,
in order to notice an invalidation that was made on another node.
"""
_TRUST_S = 2.0
"""If the node last read a namespace's epoch from the backend longer ago than this, a lookup reads
that epoch again before it replies.
"""
_REFRESH_S = 30.0
"""How often the node reads the epoch record of an invalidated namespace that no engine is using.
The purpose is to keep the lower tier from evicting the record, since the tier counts each read as a
use.
"""
_RETRY_S = 0.05
_IN_USE_S = 600.0
"""A namespace counts as in use for this long after its last lookup."""
_SCAN_S = 0.05
_MAX_IN_USE = 1024
_NUM_WRITE_CHECKS = 2
"""The node writes a new epoch to a tier and reads it back this many times before it trusts that the
write has lasted. Another node's concurrent write could have overwritten the first.
"""
_CLOCK_STEP_MS = 500
"""If the wall clock falls behind the monotonic clock by more than this, the node concludes that the
wall clock was set back, and corrects its own start time to match.
"""


@dataclass(slots=True)
class _EpochRecord:
    """This node's copy of the record in which one lower tier stores one namespace's epoch, with the
    state of the calls that sync that record.
    """

    layout_entries: DirectoryEntries = field(default_factory=dict)
    """The epoch record's contents at the last read. The record reuses the format of a *layout
    directory*, the record that lists a namespace's layouts, but each of its values is an epoch.
    `epoch_entries` builds such contents.
    """
    ticket: int = 0
    """The sequence number of the call that last read this epoch record successfully, or 0 if it has
    never been read. `EpochRecords.new_ticket` explains how the number is used.
    """
    read_at: float = -inf
    has_failed: bool = False
    sent_at: float = -inf
    offered: DirectoryEntries = field(default_factory=dict)
    """The contents that the node's latest call tried to write to this epoch record. It is empty if
    that call only read the record.
    """
    is_awaited: bool = False
    """Whether something, such as an invalidation's confirmation, is waiting for this epoch record
    to be synced again. The node then syncs it without waiting for the regular poll.
    """
    num_to_check: int = 0
    """How many more times the node will soon write this epoch record and read it back. It repeats
    the write of a new epoch because another node's concurrent write may have overwritten it.
    """

    def has_epoch(self, epoch: int) -> bool:
        """Return whether the tier's record, as it was last read, fully stores `epoch`. A record
        holds several redundant copies of its epoch. All must be present, and none may be lower than
        `epoch`.
        """
        if not epoch:
            return True
        num_copies = len(epoch_entries(epoch))
        return len(self.layout_entries) >= num_copies and min(self.layout_entries.values()) >= epoch


@dataclass(slots=True)
class _NamespaceRecords:
    """This node's copies of one namespace's epoch records, one for each lower tier, and what they
    imply about which of the backend's pages are valid.
    """

    records: dict[TierClient, _EpochRecord]
    recorded_since: tuple[int, int] = (-1, 0)
    """The pair (epoch, time), from the backend's epoch record. The backend's pages of that epoch
    are valid if they were saved after that time, in Unix ms. The epoch is -1 until a record has
    been read.
    """
    has_unrecorded_pages: bool | None = None
    """Whether the backend has pages of this model from the first release of ascend_store, which
    wrote no epoch record until a namespace was invalidated. For such pages a missing record is
    normal. This is None until a lookup has checked.
    """
    may_have_missed_invalidation: bool = False
    """Whether this node's membership in the backend's roster has expired since it last read this
    namespace's epoch from the backend. If so, an invalidation may have completed without this node.
    """


class EpochRecords(RuleObserver):
    """Keeps each namespace's epoch in sync between this node and the lower tiers, so that an
    invalidation reaches every node. It rewrites an epoch record that a tier has lost, and decides
    which of a tier's pages may be served.
    """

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
        """Record that an engine has just used this namespace. For the next `_IN_USE_S`, the node
        polls the backend for changes of the namespace's epoch.
        """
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
        """Return the tiers from which a lookup should read this namespace's epoch before it
        replies. These are the tiers whose last read failed or never happened, and the backend if
        its last read is older than `_TRUST_S`.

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
        """Return whether this node's membership in the backend's roster has expired since it last
        read this namespace's epoch from the backend. If so, an invalidation may have completed
        without it.
        """
        return (
            namespace in self._namespaces
            and self._namespaces[namespace].may_have_missed_invalidation
        )

    def note_unrecorded_pages(self, namespace: str, has_any: bool) -> None:
        """Record whether the backend has pages of this namespace's model from the first release of
        ascend_store, which wrote no epoch record until a namespace was invalidated. Once this has
        been True, it stays True.
        """
        state = self._namespaces.get(namespace)
        if state is not None and not state.has_unrecorded_pages:
            if state.has_unrecorded_pages != has_any:
                self._scan_at = -inf
            state.has_unrecorded_pages = has_any

    def distrust_reason(self, namespace: str, tier_client: TierClient) -> Reason | None:
        """Return None if this namespace's pages in the tier may be served. Return the miss reason
        to report if they may not, because the node cannot yet rule out that they were invalidated.
        """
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
        """Return the Unix time since which a namespace's pages in this tier are known to be valid.
        A page that was saved earlier may have been invalidated, and must not be served. The result
        is -inf if there is no such limit.
        """
        is_recorded = tier is Tier.BACKEND and namespace in self._namespaces
        since_ms = self._valid_since_ms(namespace) if is_recorded else None
        return max(since_ms / 1000 if since_ms else -inf, self._rules.cutoff_time(namespace))

    # For the roster and the admin API

    def new_ticket(self) -> int:
        """Return a *ticket*, which marks the present moment in the sequence of this node's reads of
        epoch records. Pass it to `was_read` or `sync` to find out whether a read has both started
        and finished since.
        """
        return self._last_ticket

    def was_read(self, namespace: str, ticket: int) -> bool:
        """Return whether the node has read this namespace's epoch from the backend with a call that
        started after `new_ticket` returned `ticket`.
        """
        state = self._namespaces.get(namespace)
        return bool(state and self._backend and state.records[self._backend].ticket > ticket)

    def sync(self, namespace: str, ticket: int) -> bool:
        """Return whether this node and the backend are known to agree on a namespace's epoch, by a
        read that started after `new_ticket` returned `ticket`.

        If they are not, schedule a call that writes the epoch and reads it back. The caller polls
        this method until it returns True.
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
                tier_client.is_connected
                and not each.has_failed
                and each.num_to_check == _NUM_WRITE_CHECKS
                for tier_client, each in records.items()
                if tier_client is not self._backend
            )
        if not record.is_awaited:
            record.is_awaited, self._scan_at = True, -inf
        return False

    def read_again(self, may_have_missed_invalidation: bool) -> None:
        """Make the node read each namespace's epoch from the backend again before it next serves
        that namespace. Call this when the node has not been on the backend's roster, since
        invalidations did not wait for it then.
        """
        assert self._backend is not None
        for namespace, state in self._namespaces.items():
            record = state.records[self._backend]
            record.read_at = -inf
            record.is_awaited |= namespace in self._used_at
            state.may_have_missed_invalidation |= may_have_missed_invalidation

    @property
    def has_writes_due(self) -> bool:
        """Whether this node still has to write some namespace's epoch to a lower tier that is up,
        or has such a call in flight. A node that shuts down waits for this to become False.
        """
        return any(
            self._desired_entries(namespace, tier_client) != record.offered
            or self._busy_until[tier_client] > -inf
            for namespace, state in self._namespaces.items()
            for tier_client, record in state.records.items()
            if tier_client.is_connected and self.can_exchange(tier_client)
        )

    # Exchanges

    def can_exchange(self, tier_client: TierClient) -> bool:
        """Return whether the node can read and write the epoch records in this tier, either with
        its own client or through a rank that uses direct transfer.
        """
        return tier_client.accepts_calls and (tier_client.moves_data or self._ranks.can_be_asked)

    def exchange(
        self, namespace: str, tier_client: TierClient, on_done: Callable[[], None]
    ) -> None:
        """Write this node's epoch for a namespace to the tier's epoch record, read the record back,
        and call `on_done`. Call this only if `can_exchange` is true.

        If the tier has a higher epoch, this node has adopted it by the time `on_done` is called.
        """
        state = self._state_of(namespace)
        record = state.records[tier_client]
        record.sent_at, record.is_awaited = self._clock(), False
        record.offered = ours = (
            self._desired_entries(namespace, tier_client) if tier_client.is_connected else {}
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
        """For each lower tier, start to sync the epoch record of the namespace whose sync is most
        overdue.

        Each tier has at most one such call in flight, so a lookup's call queues behind at most one.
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
            elif tier_client.is_connected and now > self._busy_until[tier_client]:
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
        """Return the time, in Unix ms, after which a page of this namespace must have been saved
        for the node to serve it from the backend. Return None if that time is not known yet.
        """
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
        """Return the contents that this node should write to a namespace's epoch record in a tier.
        The result is empty if the node must only read the record, as it must before its first read
        from the backend.
        """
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
        """Return the time at which the node should next sync a namespace's epoch record with this
        tier. It is -inf if a write is due at once, and inf if no sync is needed.
        """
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
        """Handle a tier's reply to a sync of a namespace's epoch record. Store the record's
        contents, `theirs`, and adopt their epoch if it is higher than this node's.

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
        """Update which of a namespace's pages in the backend are valid, after a read of its epoch
        record there. `epoch` is the highest epoch in the record, and `layout_entries` is the
        record's contents.

        If `epoch` is this node's epoch, adopt the record's time from which the backend's pages are
        valid. Otherwise the backend may have lost the record. If this node may also have missed an
        invalidation, it then invalidates the namespace to be safe.
        """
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
