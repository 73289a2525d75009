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
"""After a node sees or posts an announcement of an invalidation in the backend, it polls the
backend at the short interval for this long. One invalidation often makes two announcements in a
row.
"""
_READ_S_PER_ENTRY = 0.5
"""Between two reads of the whole roster, a node pauses for this long for each node on the roster.
The pause grows with the number of nodes so that their total load on the backend stays bounded.
"""
_ABANDONED_S = 120.0
"""If an announcement of an invalidation has been in the backend for this long, the node that posted
it is assumed to have died, and any node removes it.
"""
_NAMESPACES_PER_ENTRY = 24
_MAX_MODEL_CHARS = 256
"""A query to the other nodes for a model's namespaces includes only this many characters of the
model's name, so that it fits into one slot of the backend's table.
"""


class RosterEntry(msgspec.Struct, frozen=True, tag="entry"):
    """The record that a node stores in the backend to show that it shares that backend, and which
    invalidations it has confirmed. The records of all nodes form the *roster*.
    """

    id: str
    """Identifies one run of the node's process. A node that restarts gets a new `id`, and keeps its
    `node_id`.
    """
    node_id: str
    """An id that survives restarts. Hosts that were cloned from one disk image may share it."""
    name: str
    has_disk: bool
    renewed_at: float
    """When the node wrote this entry, in Unix seconds by its own clock."""
    confirmed: tuple[bytes, ...] = ()
    """The ids of the announcements in the backend that this node has carried out, by adopting the
    announced namespaces' epochs or by listing a model's namespaces.
    """
    has_left: bool = False
    """Whether the node has left the roster, so that invalidations need not wait for it. Leaving is
    written as a tombstone, because a missing entry may only mean that the backend has lost it.
    """
    namespaces: tuple[str, ...] = ()
    """If another node has asked which namespaces belong to a model, this is the node's reply: the
    ids of the namespaces that it knows. The query's id is then in `confirmed`.
    """


class _Announcement(msgspec.Struct, frozen=True, tag="announcement"):
    """A request that one node posts in the backend for all other nodes that share it. It asks them
    either to adopt the latest epochs of `namespaces`, or to list the namespaces of `model`.
    """

    id: bytes
    namespaces: tuple[str, ...] = ()
    model: str = ""
    """If this is set, the announcement is a query. Each node replies with the ids of this model's
    namespaces in sorted order, starting with the first id that is greater than `after`.
    """
    after: str = ""


@dataclass(eq=False)
class PendingAnnouncement:
    """A request that this node has posted in the backend for the other nodes, as part of an
    invalidation, together with the confirmations that have arrived so far.
    """

    announcement: _Announcement
    excused: Collection[str]
    """The names of the nodes that need not confirm this announcement in the backend, because they
    have already confirmed through the fleet's Redis.
    """
    confirmed: dict[str, str] = field(default_factory=dict)
    """The nodes that have confirmed the announcement. It maps the id of each one's roster entry to
    the node's name.
    """
    was_posted: bool = False
    """Whether this node has read its announcement back from the backend, which shows that the other
    nodes can see it.
    """
    is_counted: bool = False
    """Whether this node has read the whole roster since it made the announcement. Until then, it
    may not know of every node that has to confirm.
    """
    answers: set[tuple[str, ...]] = field(default_factory=set)
    """The distinct replies to a query for a model's namespaces. Each is the tuple of namespace ids
    that one node has listed.
    """

    @property
    def next_after(self) -> str | None:
        """The namespace id after which the next query for this model's namespaces must continue, or
        None if every node has listed all of its namespaces. One reply has room for only a few ids.
        """
        ends = [ids[-1] for ids in self.answers if len(ids) == _NAMESPACES_PER_ENTRY]
        return min(ends, default=None)


@dataclass
class _Peer:
    """What this node knows of another node on the roster."""

    entry: RosterEntry
    slots: list[int]
    """The slots of the backend's table in which the other node's entries were at the last read,
    oldest entry first. The list is empty if the backend has lost them.
    """
    changed_at: float
    """When this node last saw the entry change, by the monotonic clock."""
    expires_at: float
    """The time, by this node's monotonic clock, by which the other node will have stopped serving
    pages unless it renews its entry. After that, invalidations need not wait for it.
    """


class RosterLimits(NamedTuple):
    """How often a node renews its entry in a backend's roster, how long that entry lasts, and how
    many slots the roster has. All nodes that share a backend must use the same values.

    The defaults are explained in `membership.py`. Only the seeded simulation overrides them,
    because simulating an hour would take too long.
    """

    renew_s: float = RENEW_S
    serves_for_s: float = SERVES_FOR_S
    listed_for_s: float = LISTED_FOR_S
    num_slots: int = NUM_SLOTS


DEFAULT_ROSTER_LIMITS = RosterLimits()


class Roster:
    """This node's part in the list of nodes that share a backend, through which an invalidation
    reaches all of them.

    It keeps this node's entry in that list alive, confirms the invalidations that other nodes
    announce, and announces this node's own invalidations.
    """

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
        """The roster entry that this node last wrote. It is None before the first write, after the
        node has left, and after a read has shown that the backend lost the entry.
        """
        self._own_slots: list[int] = []
        self._predecessors: set[RosterEntry] = set()
        """The roster entries that this node wrote before it was restarted. It removes them once it
        has written a new entry.
        """
        self._peers: dict[str, _Peer] = {}
        self._taken_slots: set[int] = set()
        self._first_seen: dict[bytes, tuple[float, int]] = {}
        """Maps the id of each announcement that is in the backend to when this node first saw it,
        as (monotonic time, `EpochRecords.new_ticket()`). The node confirms an announced
        invalidation only after a read of the epoch that started later than that, because an earlier
        read could have returned the old epoch.
        """
        self._pending: list[PendingAnnouncement] = []
        self._own_announcements: set[bytes] = set()
        self._to_forget: set[str] = set()
        self._counter = itertools.count()
        self._id = self._new_id().hex()

    @property
    def may_trust_cached_epochs(self) -> bool:
        """Whether this node may rely on the epochs that it has cached, without reading them from
        the backend before each lookup. This is True while the node has a valid entry on the roster,
        because invalidations then wait for it.

        It is also True if the node has never reached the backend, because its memory then has only
        what its own engines have computed.
        """
        return not self._has_reached_backend or (
            self._entry is not None and not self._membership_has_expired
        )

    @property
    def has_changes_due(self) -> bool:
        """Whether this node has yet to write a tombstone to the backend's roster, either for itself
        after `leave` or for another node after `forget`.
        """
        return bool(self._to_forget) or (self._is_leaving and self._entry is not None)

    @property
    def is_busy(self) -> bool:
        """Whether the roster is being polled quickly, so that `tick` must be called often."""
        return self._clock() < self._quick_until

    def announce_epochs(
        self, namespaces: tuple[str, ...], excused: Collection[str] = ()
    ) -> PendingAnnouncement:
        """Ask every other node that shares the backend to adopt the latest epochs of these
        namespaces. `namespaces` must be one of the tuples that `batches` yields, so that it fits
        into an announcement. The nodes named in `excused` need not confirm.

        The result is updated as confirmations arrive, until the caller passes it to `withdraw`.
        """
        return self._announce(_Announcement(self._new_id(), namespaces), excused)

    def ask_for_namespaces(
        self, model: str, after: str, excused: Collection[str] = ()
    ) -> PendingAnnouncement:
        """Ask every other node that shares the backend for the ids of a model's namespaces. Each
        node lists up to `_NAMESPACES_PER_ENTRY` ids, starting with the first that is greater than
        `after`.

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
        """End an announcement that this node has posted for the other nodes. `pending` gets no
        further confirmations, and the announcement will be removed from the backend.
        """
        self._pending.remove(pending)
        self._poll_quickly()

    def has_expired(self, entry: RosterEntry) -> bool:
        """Return whether another node's roster entry has gone so long without renewal that the node
        has stopped serving pages, if it is running at all. An invalidation need not wait for such a
        node.
        """
        return entry.id not in self._peers or self._clock() > self._peers[entry.id].expires_at

    def forget(self, entries: Iterable[RosterEntry]) -> None:
        """Take other nodes off the roster, so that invalidations stop waiting for them. Their
        entries will be replaced by tombstones. A node that is in fact still running writes a new
        entry.
        """
        self._to_forget.update(entry.id for entry in entries)
        self._poll_quickly()

    def leave(self) -> None:
        """Take this node off the roster, because it is ending and none of its pages remain."""
        self._is_leaving = True
        self._poll_quickly()

    def tick(self) -> None:
        """Do the roster's periodic work. If this node's entry has just expired, make the node read
        all epochs again. If the next poll of the backend's roster is due, start it.
        """
        if self._membership_has_expired and not self._has_handled_expiry:
            self._epochs.read_again(may_have_missed_invalidation=True)
        self._has_handled_expiry = self._membership_has_expired
        if self._current_round is None and self._clock() >= self._due_at and self.can_reach_backend:
            self._current_round = self._round()
            self._send(next(self._current_round))

    @property
    def can_reach_backend(self) -> bool:
        """Whether the node can read and write the roster in the backend, either with its own client
        or through a rank that uses direct transfer.
        """
        return (
            self._tier_client.is_connected
            if self._tier_client.moves_data
            else self._ranks.can_run_slot_calls
        )

    # One round of calls

    def _round(self) -> Calls[None]:
        """Poll the roster once. Read the announcements in the backend, post and remove this node's
        own, read the other nodes' entries if that is due, and write this node's entry if it has
        changed.

        The generator yields each call to the backend, and is sent the records that the call read.
        """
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
        """Post this node's new announcements in the backend, and remove those that it has withdrawn
        or that a dead node has left behind.

        `posted` has the announcements that were just read, by slot, and `taken` has the occupied
        slots.
        """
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
        """Carry out the announcements that other nodes have posted, by syncing the epochs that they
        name.

        Return what this node's roster entry should hold in reply: the ids of the announcements that
        it has carried out, and the namespace ids that answer a query for a model's namespaces.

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
        """Read the other nodes' roster entries from the backend, and copy the confirmations in them
        to this node's `pending_announcements`.

        The slots are read `SLOTS_PER_CALL` at a time. Entries cluster in the first slots, so the
        read normally stops once a call beyond the last known entry finds nothing. The first read
        after a new announcement covers all slots, because it must miss no node.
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
        """Update this node's list of the other nodes, and of the slots that hold its own entries,
        from a read of the roster. `entries` maps each occupied slot to the entry in it.
        """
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
        """Write a tombstone to the roster for each node that was passed to `forget`, and remove the
        entries of other nodes that have expired.
        """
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
        """Write a roster entry to a random free slot in the backend, and read it back. Return the
        slot. Return None if no slot is free, or if the entry was not read back, as when another
        node chose the same slot.
        """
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
        """Whether this node was on the roster, but has not renewed its entry for so long that an
        invalidation may complete without it. The entry of a node with a disk never expires.
        """
        has_expired = -inf < self._renewed_at < self._clock() - self._limits.serves_for_s
        return has_expired and not self._identity.has_disk

    def _announce(
        self, announcement: _Announcement, excused: Collection[str]
    ) -> PendingAnnouncement:
        self._pending.append(pending := PendingAnnouncement(announcement, excused))
        self._poll_quickly()
        return pending

    def _poll_quickly(self) -> None:
        """Poll the backend's roster at the next tick, and then at the short interval
        `_QUICK_POLL_S` for the next `_QUICK_FOR_S`.
        """
        self._due_at, self._quick_until = -inf, self._clock() + _QUICK_FOR_S

    def _new_id(self) -> bytes:
        """Return an 8-byte id that is unique across nodes and restarts."""
        text = f"{self._identity.id} {self._wall_clock()} {self._clock()} {next(self._counter)}"
        return hashlib.sha256(text.encode()).digest()[:8]

    def _send(self, call: SlotCall) -> None:
        metadata_client = self._tier_client if self._tier_client.moves_data else self._ranks
        metadata_client.run_slot_call(call, partial(self._on_records, self._current_round))

    def _on_records(self, current_round: Calls[None] | None, records: Records | None) -> None:
        """Continue a poll of the roster after the backend has replied to one of its calls.
        `records` has the values that the call read, by slot. If it is None, the call failed, and
        the poll is abandoned until the next one is due.
        """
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
    """Decode the values that were read from the roster's slots, and return those of the type
    `kind`, by slot. Other values are skipped, since a later release may have written them.
    """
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
