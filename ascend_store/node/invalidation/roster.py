"""The roster: the nodes that share a backend, and the invalidations that each has confirmed.

Nodes that share a backend may have no other way to reach each other. Yet `invalidate` may succeed
only once every one of them has the new epoch, since a node keeps serving from its memory and disk
while it cannot reach the backend. So each node keeps an entry in a table of slots in the backend,
and polls a few more slots for announcements:

    the invalidating node                       every other node
    writes the epoch to its record
    posts an announcement of the namespace  ->  syncs its epoch with the record
    reads every entry, until each has       <-  adds the announcement's id to its entry
    confirmed or the wait times out

An announcement may instead be a query for a model's namespaces, since each node knows only the
namespaces of its own engines. A node then adds their ids to its entry when it confirms.

An entry expires. A node that has not renewed its entry for `SERVES_FOR_S` answers no lookup
without reading the record first, and after `LISTED_FOR_S` no invalidation waits for it. The entry
of a node with a disk never expires, since its pages outlive the process.

This is a state machine. One round of calls to the backend is a generator, `_round`, which yields
each call and is sent the records that the call read.
"""

import hashlib
import itertools
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import NamedTuple, TypeVar

import msgspec

from ascend_store.node.invalidation.epoch_records import EpochRecords
from ascend_store.node.invalidation.membership import (
    LISTED_FOR_S,
    RENEW_S,
    SERVES_FOR_S,
    NodeIdentity,
)
from ascend_store.node.tiers.direct_ranks import DirectRankRegistry
from ascend_store.node.tiers.tier_client import TierClient
from ascend_store.protocol.slot_call import SLOTS_PER_CALL, Records, SlotCall
from ascend_store.rules.model import Rules
from ascend_store.storage.slots import MAX_RECORD_BYTES, NUM_SLOTS

T = TypeVar("T")
Calls = Generator[SlotCall, Records, T]

_ANNOUNCEMENT_SLOTS = range(16)
_FIRST_ENTRY_SLOT = len(_ANNOUNCEMENT_SLOTS)
_POLL_S, _QUICK_POLL_S = 0.25, 0.02
_QUICK_FOR_S = 0.5
"""How long polls stay quick after an announcement, since an invalidation makes two in a row."""
_READ_S_PER_ENTRY = 0.5
"""The pause between reads of all entries grows with their number, to bound the backend's load."""
_ABANDONED_S = 120.0
"""An announcement that is this old was posted by a node that has died."""
_NAMESPACES_PER_ENTRY = 24
_MAX_MODEL_CHARS = 256
"""An announcement has room for this much of a model's name."""


class RosterEntry(msgspec.Struct, frozen=True, tag="entry"):
    """One node's entry in the roster."""

    id: str
    """An id that is new at each start of the node."""
    node_id: str
    """An id that survives restarts. Hosts that were cloned from one disk image may share it."""
    name: str
    has_disk: bool
    renewed_at: float
    """When the node wrote this entry, in Unix seconds by its own clock."""
    confirmed: tuple[bytes, ...] = ()
    """The ids of the posted announcements whose epochs the node has synced."""
    has_left: bool = False
    """Whether this is a tombstone. A missing entry proves nothing, since a backend may lose one."""
    namespaces: tuple[str, ...] = ()
    """The node's reply to the confirmed query for a model's namespaces, if there is one."""


class _Announcement(msgspec.Struct, frozen=True, tag="announcement"):
    """A request to every node on the roster: sync these namespaces, or list those of a model."""

    id: bytes
    namespaces: tuple[str, ...] = ()
    model: str = ""
    """If set, each node lists this model's namespaces, starting with the first id above `after`."""
    after: str = ""


@dataclass(eq=False)
class PendingAnnouncement:
    """An announcement that this node has made, and the confirmations that it has received."""

    announcement: _Announcement
    excused: Collection[str]
    """The names of the nodes that have already confirmed through the fleet."""
    confirmed: dict[str, str] = field(default_factory=dict)
    """The name of each node that has confirmed, by its id."""
    was_posted: bool = False
    """Whether the announcement has been seen in the backend."""
    is_counted: bool = False
    """Whether every slot of the roster has been read since the announcement was made."""
    answers: set[tuple[str, ...]] = field(default_factory=set)
    """The namespaces that each node has listed, if this is a query for a model's namespaces."""

    @property
    def next_after(self) -> str | None:
        """The `after` of the next query, or None if every node has listed all its namespaces."""
        ends = [ids[-1] for ids in self.answers if len(ids) == _NAMESPACES_PER_ENTRY]
        return min(ends, default=None)


@dataclass
class _Peer:
    """What this node knows of another node on the roster."""

    entry: RosterEntry
    slots: list[int]
    """The slots that held the peer's entries at the last read. Empty if the backend lost them."""
    changed_at: float
    """When this node last saw the entry change, by the monotonic clock."""
    expires_at: float
    """The monotonic time by which the peer has stopped serving, unless it renews its entry."""


class RosterLimits(NamedTuple):
    """The times of `membership.py` and the roster's size. All nodes on a backend must agree.

    Only the seeded simulation changes them, since it would take too long over an hour.
    """

    renew_s: float = RENEW_S
    serves_for_s: float = SERVES_FOR_S
    listed_for_s: float = LISTED_FOR_S
    num_slots: int = NUM_SLOTS


DEFAULT_ROSTER_LIMITS = RosterLimits()


class Roster:
    """Renews this node's entry, confirms other nodes' announcements, and posts its own."""

    def __init__(
        self,
        identity: NodeIdentity,
        tier_client: TierClient,
        ranks: DirectRankRegistry,
        epochs: EpochRecords,
        rules: Rules,
        clock: Callable[[], float],
        limits: RosterLimits,
    ) -> None:
        self._limits = limits
        self._identity = identity
        self._tier_client = tier_client
        self._ranks = ranks
        self._epochs = epochs
        self._rules, self._clock, self._wall_clock = rules, clock, rules.clock
        self._current_round: Calls[None] | None = None
        self._due_at = self._read_at = self._quick_until = self._renewed_at = -inf
        self._has_reached_backend = self._has_read_entries = self._is_leaving = False
        self._has_handled_expiry = False
        self._entry: RosterEntry | None = None
        """This node's entry, for as long as the backend is believed to have it."""
        self._own_slots: list[int] = []
        self._predecessors: set[RosterEntry] = set()
        """The entries that earlier runs of this node left, which its own entry replaces."""
        self._peers: dict[str, _Peer] = {}
        self._taken_slots: set[int] = set()
        self._first_seen: dict[bytes, tuple[float, int]] = {}
        """For each posted announcement's id, the time and the ticket when it was first seen."""
        self._pending: list[PendingAnnouncement] = []
        self._own_announcements: set[bytes] = set()
        self._to_forget: set[str] = set()
        self._counter = itertools.count()
        self._id = self._new_id().hex()

    @property
    def may_trust_cached_epochs(self) -> bool:
        """Whether this node may serve pages without reading their epoch record first.

        A node that has never reached the backend is no part of the shared pool yet, and its memory
        has only what its own engines have computed.
        """
        return not self._has_reached_backend or (
            self._entry is not None and not self._membership_has_expired
        )

    @property
    def has_changes_due(self) -> bool:
        """Whether a departure, of this node or of one that is forgotten, is still unwritten."""
        return bool(self._to_forget) or (self._is_leaving and self._entry is not None)

    @property
    def is_busy(self) -> bool:
        """Whether the roster is being polled quickly, so that `tick` must be called often."""
        return self._clock() < self._quick_until

    def announce_epochs(
        self, namespaces: tuple[str, ...], excused: Collection[str] = ()
    ) -> PendingAnnouncement:
        """Request that every node sync the epochs of these namespaces, which are one of `batches`.

        The result is updated as confirmations arrive, until the caller passes it to `withdraw`.
        """
        return self._announce(_Announcement(self._new_id(), namespaces), excused)

    def ask_for_namespaces(
        self, model: str, after: str, excused: Collection[str] = ()
    ) -> PendingAnnouncement:
        """Request that every node list its next few namespaces of a model, with ids above `after`.

        The result is updated as replies arrive, until the caller passes it to `withdraw`.
        """
        query = _Announcement(self._new_id(), model=model[:_MAX_MODEL_CHARS], after=after)
        return self._announce(query, excused)

    def unconfirmed(self, pending: PendingAnnouncement) -> list[RosterEntry]:
        """Return the entries of the other nodes that have yet to confirm an announcement."""
        return [
            peer.entry
            for entry_id, peer in self._peers.items()
            if not peer.entry.has_left
            and entry_id not in pending.confirmed
            and peer.entry.name not in pending.excused
        ]

    def withdraw(self, pending: PendingAnnouncement) -> None:
        """Stop collecting confirmations, and schedule the announcement's removal."""
        self._pending.remove(pending)
        self._poll_quickly()

    def has_expired(self, entry: RosterEntry) -> bool:
        """Return whether an entry is so old that its node, if it still runs, serves nothing."""
        return entry.id not in self._peers or self._clock() > self._peers[entry.id].expires_at

    def forget(self, entries: Iterable[RosterEntry]) -> None:
        """Schedule tombstones for other nodes. A node that is still running lists itself again."""
        self._to_forget.update(entry.id for entry in entries)
        self._poll_quickly()

    def leave(self) -> None:
        """Take this node off the roster, because it is ending and none of its pages remain."""
        self._is_leaving = True
        self._poll_quickly()

    def tick(self) -> None:
        """Check this node's membership, and start a round of calls if one is due."""
        if self._membership_has_expired and not self._has_handled_expiry:
            self._epochs.read_again(may_have_missed_invalidation=True)
        self._has_handled_expiry = self._membership_has_expired
        if self._current_round is None and self._clock() >= self._due_at and self.can_reach_backend:
            self._current_round = self._round()
            self._send(next(self._current_round))

    @property
    def can_reach_backend(self) -> bool:
        """Whether the roster's table can be reached, directly or through a rank."""
        return (
            self._tier_client.is_connected
            if self._tier_client.moves_data
            else self._ranks.can_run_slot_calls
        )

    # One round of calls

    def _round(self) -> Calls[None]:
        """Read the announcements, and then make whichever other reads and writes are due."""
        pending_announcements = list(self._pending)
        records = yield SlotCall(read=[*_ANNOUNCEMENT_SLOTS, *self._own_slots[-1:]])
        self._has_reached_backend = True
        if self._entry is not None and records.get(self._own_slots[-1]) != _encode(self._entry):
            self._entry, self._read_at = None, -inf
            self._own_slots.pop()  # The slot may be another node's by now.
        posted = _decode(records, _Announcement)
        yield from self._update_announcements(posted, records.keys(), pending_announcements)
        pause_s = _READ_S_PER_ENTRY * (len(self._peers) + 1)
        if pending_announcements or self._clock() > self._read_at + pause_s:
            yield from self._read_entries(pending_announcements)
        yield from self._write_own_entry(*self._process_announcements(posted.values()))
        yield from self._drop_peers()

    def _update_announcements(
        self,
        posted: dict[int, _Announcement],
        taken: Collection[int],
        pending_announcements: list[PendingAnnouncement],
    ) -> Calls[None]:
        """Remove the announcements that no node waits for, and post this node's new ones."""
        now, ticket = self._clock(), self._epochs.new_ticket()
        if any(each.id not in self._first_seen for each in posted.values()):
            self._poll_quickly()
        self._first_seen = {
            each.id: self._first_seen.get(each.id, (now, ticket)) for each in posted.values()
        }
        for pending in pending_announcements:
            pending.was_posted |= pending.announcement.id in self._first_seen
        wanted = {pending.announcement.id for pending in pending_announcements}
        self._own_announcements = wanted | (self._own_announcements & self._first_seen.keys())
        unwanted = [
            slot
            for slot, each in posted.items()
            if each.id in self._own_announcements - wanted
            or now > self._first_seen[each.id][0] + _ABANDONED_S
        ]
        free = [slot for slot in _ANNOUNCEMENT_SLOTS if slot not in taken]
        unposted = [
            pending.announcement
            for pending in pending_announcements
            if pending.announcement.id not in self._first_seen and self.unconfirmed(pending)
        ]
        new = {slot: _encode(each) for slot, each in zip(free, unposted, strict=False)}
        if new or unwanted:
            yield SlotCall(write=new, remove=unwanted)

    def _process_announcements(
        self, posted: Iterable[_Announcement]
    ) -> tuple[set[bytes], list[str]]:
        """Sync the announced epochs. Return the ids to confirm, and the namespaces to list.

        An entry has room for the reply to one query. The newest query is answered first, so that a
        query from a node that has died blocks no other.
        """
        confirmed, queries = set(), []
        for announcement in posted:
            if announcement.id in self._own_announcements:
                continue
            _, ticket = self._first_seen[announcement.id]
            synced = [self._epochs.sync(name, ticket) for name in announcement.namespaces]
            if announcement.model:
                queries.append(announcement)
            elif all(synced):
                confirmed.add(announcement.id)
        if not queries:
            return confirmed, []
        query = max(queries, key=lambda each: (self._first_seen[each.id], each.id))
        namespaces = sorted(
            info.id
            for info in self._rules.namespaces.values()
            if info.id > query.after
            and any(model[:_MAX_MODEL_CHARS] == query.model for model in info.models)
        )
        return confirmed | {query.id}, namespaces[:_NAMESPACES_PER_ENTRY]

    def _read_entries(self, pending_announcements: list[PendingAnnouncement]) -> Calls[None]:
        """Read the other nodes' entries, and add their confirmations to our announcements.

        Entries cluster in the first slots, so a read may stop at the first empty batch after the
        slots known to be taken. A new announcement must miss no node, so it reads all slots.
        """
        must_read_all = not all(pending.is_counted for pending in pending_announcements)
        last_known = self._limits.num_slots if must_read_all else max(self._taken_slots, default=0)
        records: Records = {}
        for start in range(_FIRST_ENTRY_SLOT, self._limits.num_slots, SLOTS_PER_CALL):
            more = yield SlotCall(
                read=list(range(start, min(start + SLOTS_PER_CALL, self._limits.num_slots)))
            )
            records |= more
            if not more and start > last_known:
                break
        self._read_at, self._taken_slots = self._clock(), set(records)
        entries = _decode(records, RosterEntry)
        self._update_peers(entries)
        for pending in pending_announcements:
            pending.is_counted = True
            for entry in entries.values():
                if pending.announcement.id in entry.confirmed:
                    pending.confirmed[entry.id] = entry.name
                    pending.answers.add(entry.namespaces)

    def _update_peers(self, entries: dict[int, RosterEntry]) -> None:
        """Update the peers and this node's own slots from a reading of the entries, by slot."""
        is_first_reading, self._has_read_entries = not self._has_read_entries, True
        if is_first_reading:
            self._predecessors = {e for e in entries.values() if e.node_id == self._identity.id}
        slots_by_owner: dict[str, list[int]] = {}
        for slot, entry in sorted(entries.items(), key=lambda item: item[1].renewed_at):
            owner_id = self._id if entry in self._predecessors else entry.id
            slots_by_owner.setdefault(owner_id, []).append(slot)

        current = self._own_slots[-1:] if self._entry is not None else []
        earlier = [slot for slot in slots_by_owner.pop(self._id, []) if slot not in current]
        self._own_slots = earlier + current

        other_node_ids = {entries[slots[-1]].node_id for slots in slots_by_owner.values()}
        for entry_id, peer in list(self._peers.items()):
            peer.slots = slots_by_owner.get(entry_id, [])
            if not peer.slots and peer.entry.node_id in other_node_ids:
                del self._peers[entry_id]  # Its node has restarted, and has replaced the entry.
        for entry_id, slots in slots_by_owner.items():
            entry = entries[slots[-1]]
            if entry_id not in self._peers or self._peers[entry_id].entry != entry:
                # Clocks may be skewed, so a peer's timestamp is used only at the first read.
                age_s = max(0, self._wall_clock() - entry.renewed_at) if is_first_reading else 0
                self._record_peer(entry, slots, age_s)

    def _record_peer(self, entry: RosterEntry, slots: list[int], age_s: float = 0) -> None:
        life_s = inf if entry.has_disk and not entry.has_left else self._limits.listed_for_s - age_s
        self._peers[entry.id] = _Peer(entry, slots, self._clock(), self._clock() + life_s)

    def _write_own_entry(self, confirmed: set[bytes], namespaces: list[str]) -> Calls[None]:
        """Write this node's entry if it is missing, needs renewal, or has changed."""
        before, now = self._entry, self._clock()
        if before is None:
            is_due = not self._is_leaving
        else:
            has_new_confirmations = not confirmed <= set(before.confirmed)
            is_due = (
                has_new_confirmations
                or self._is_leaving
                or now > self._renewed_at + self._limits.renew_s
            )
        if not is_due:
            return
        identity = self._identity
        entry = RosterEntry(
            id=self._id,
            node_id=identity.id,
            name=identity.name,
            has_disk=identity.has_disk,
            renewed_at=self._wall_clock(),
            confirmed=tuple(sorted(confirmed)),
            has_left=self._is_leaving,
            namespaces=tuple(namespaces),
        )
        if (slot := (yield from self._write(entry))) is None:
            return
        if before is None or self._membership_has_expired:
            self._epochs.read_again(may_have_missed_invalidation=self._membership_has_expired)
        replaced, self._own_slots, self._renewed_at = self._own_slots, [slot], now
        self._entry = entry
        if replaced:
            self._taken_slots.difference_update(replaced)
            yield SlotCall(remove=replaced[-SLOTS_PER_CALL:])
        if entry.has_left:
            self._entry = None

    def _drop_peers(self) -> Calls[None]:
        """Write tombstones for the nodes that are to be forgotten, and remove expired entries."""
        for entry_id in sorted(self._to_forget):
            if (peer := self._peers.get(entry_id)) is not None:
                now = max(self._wall_clock(), peer.entry.renewed_at)
                tombstone = msgspec.structs.replace(peer.entry, renewed_at=now, has_left=True)
                if (slot := (yield from self._write(tombstone))) is None:
                    return
                yield SlotCall(remove=peer.slots[-SLOTS_PER_CALL:])
                self._record_peer(tombstone, [slot])
            self._to_forget.remove(entry_id)
        for entry_id, peer in list(self._peers.items()):
            # A running node whose clock is far behind has an entry that looks old, but changes.
            watched_until = (
                -inf if peer.entry.has_left else peer.changed_at + 2 * self._limits.renew_s
            )
            if self._clock() > max(peer.expires_at, watched_until):
                del self._peers[entry_id]
                if peer.slots:
                    yield SlotCall(remove=peer.slots[-SLOTS_PER_CALL:])

    def _write(self, entry: RosterEntry) -> Calls[int | None]:
        """Write an entry to a random free slot. Return the slot, or None if the write was lost."""
        num_slots = max(SLOTS_PER_CALL // 2, 4 * len(self._taken_slots))
        zone = range(_FIRST_ENTRY_SLOT, min(_FIRST_ENTRY_SLOT + num_slots, self._limits.num_slots))
        if not (free := [slot for slot in zone if slot not in self._taken_slots]):
            return None
        slot = free[int.from_bytes(self._new_id(), "little") % len(free)]
        found = yield SlotCall(write={slot: _encode(entry)}, read=[slot])
        self._taken_slots.update(found)
        return slot if found.get(slot) == _encode(entry) else None

    # Running a round

    @property
    def _membership_has_expired(self) -> bool:
        """Whether this node has been listed, but invalidations may no longer wait for it."""
        has_expired = -inf < self._renewed_at < self._clock() - self._limits.serves_for_s
        return has_expired and not self._identity.has_disk

    def _announce(
        self, announcement: _Announcement, excused: Collection[str]
    ) -> PendingAnnouncement:
        self._pending.append(pending := PendingAnnouncement(announcement, excused))
        self._poll_quickly()
        return pending

    def _poll_quickly(self) -> None:
        """Start the next round at once, and keep the polls quick for `_QUICK_FOR_S`."""
        self._due_at, self._quick_until = -inf, self._clock() + _QUICK_FOR_S

    def _new_id(self) -> bytes:
        """Return an 8-byte id that is unique across nodes and restarts."""
        text = f"{self._identity.id} {self._wall_clock()} {self._clock()} {next(self._counter)}"
        return hashlib.sha256(text.encode()).digest()[:8]

    def _send(self, call: SlotCall) -> None:
        metadata_client = self._tier_client if self._tier_client.moves_data else self._ranks
        metadata_client.run_slot_call(call, partial(self._on_records, self._current_round))

    def _on_records(self, current_round: Calls[None] | None, records: Records | None) -> None:
        """Resume a round with the records that its call read. None means that the call failed."""
        assert current_round is not None
        if records is not None:
            with suppress(StopIteration):
                call = current_round.send(records)
                if self.can_reach_backend:
                    return self._send(call)
        current_round.close()
        is_quick = records is not None and (self.is_busy or bool(self._pending))
        self._current_round, self._due_at = (
            None,
            self._clock() + (_QUICK_POLL_S if is_quick else _POLL_S),
        )
        return None


def _encode(record: RosterEntry | _Announcement) -> bytes:
    return msgspec.msgpack.encode(record)


def _decode(records: Records, kind: type[T]) -> dict[int, T]:
    """Return the records of one kind. Skip others, which a later release may have written."""
    decoded = {}
    for slot, record in records.items():
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            decoded[slot] = msgspec.msgpack.decode(record, type=kind)
    return decoded


def batches(namespaces: Iterable[str]) -> Iterator[tuple[str, ...]]:
    """Yield the namespaces in batches that each fit into one announcement."""
    batch: tuple[str, ...] = ()
    for namespace in namespaces:
        if batch and len(_encode(_Announcement(bytes(8), (*batch, namespace)))) > MAX_RECORD_BYTES:
            yield batch
            batch = ()
        batch = (*batch, namespace)
    if batch:
        yield batch
