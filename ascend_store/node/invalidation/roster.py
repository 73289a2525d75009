"""The roster: the nodes that share a backend, and the invalidations that each has confirmed.

Nodes that share a backend may have no other way to reach each other. Yet `invalidate` may succeed
only once every one of them has learnt the new epoch, since each goes on serving from its memory
and disk while the backend is out of its reach. So each node keeps an entry in a table of slots in
the backend, and polls a few more slots for announcements:

    the invalidating node                       every other node
    writes the epoch to its record
    posts an announcement of the namespace  ->  syncs its epoch with the record
    reads every entry, until each has       <-  adds the announcement's id to its entry
    confirmed or the time is up

An announcement may instead ask for a model's namespaces, since each node knows only those of its
own engines. A node then adds their ids to its entry as it confirms.

An entry is a lease. A node that has not renewed its entry for `SERVES_FOR_S` answers no lookup
without reading the record first, and after `LISTED_FOR_S` nobody waits for it. The entry of a node
with a disk never lapses, since its pages outlast the process.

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
from typing import TypeVar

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
"""The pause between readings of all entries grows with their number, and so bounds the load."""
_ABANDONED_S = 120.0
"""An announcement that is this old was posted by a node that has died."""
_NAMESPACES_PER_ENTRY = 24
_MAX_MODEL_CHARS = 256
"""An announcement has room for this much of a model's name."""


class RosterEntry(msgspec.Struct, frozen=True, tag="entry"):
    """One node's line in the roster."""

    id: str
    """New at each start of the node."""
    node_id: str
    """The same after a restart. Hosts that were cloned from one disk image may share it."""
    name: str
    has_disk: bool
    renewed_at: float
    """In Unix seconds, by that node's clock."""
    confirmed: tuple[bytes, ...] = ()
    """The ids of the posted announcements whose epochs the node has synced."""
    has_left: bool = False
    """If so, this is a tombstone. An entry that is merely missing may have been lost."""
    namespaces: tuple[str, ...] = ()
    """The answer to the one confirmed announcement that asks for a model's namespaces."""


class _Announcement(msgspec.Struct, frozen=True, tag="announcement"):
    id: bytes
    namespaces: tuple[str, ...] = ()
    model: str = ""
    """If set, each node is asked for the first ids above `after` of this model's namespaces."""
    after: str = ""


@dataclass(eq=False)
class RollCall:
    """An announcement of this node's, and who has confirmed it so far."""

    announcement: _Announcement
    excused: Collection[str]
    """The names of the nodes that have confirmed in another way."""
    confirmed: dict[str, str] = field(default_factory=dict)
    """The name of each node that has confirmed, by its id."""
    was_posted: bool = False
    """Whether the announcement has been seen in the backend."""
    is_counted: bool = False
    """Whether every slot of the roster has been read since the call began."""
    answers: set[tuple[str, ...]] = field(default_factory=set)
    """The namespaces in the confirmations, if the call asks for those of a model."""

    @property
    def next_after(self) -> str | None:
        """The id above which to ask again, or None if every node has named all its namespaces."""
        ends = [ids[-1] for ids in self.answers if len(ids) == _NAMESPACES_PER_ENTRY]
        return min(ends, default=None)


@dataclass
class _Peer:
    entry: RosterEntry
    slots: list[int]
    """Where its entries were at the last reading. None are left if the backend has lost them."""
    changed_at: float
    """When this node last saw the entry change, by the monotonic clock."""
    expires_at: float
    """When its node, if it still runs, has stopped serving, by the monotonic clock."""


class Roster:
    def __init__(
        self,
        identity: NodeIdentity,
        tier_client: TierClient,
        ranks: DirectRankRegistry,
        epochs: EpochRecords,
        rules: Rules,
        clock: Callable[[], float],
    ) -> None:
        self._identity, self._tier_client, self._ranks, self._epochs = (
            identity,
            tier_client,
            ranks,
            epochs,
        )
        self._rules, self._clock, self._wall_clock = rules, clock, rules.clock
        self._running: Calls[None] | None = None
        self._due_at = self._read_at = self._quick_until = self._renewed_at = -inf
        self._has_reached_backend = self._has_read_entries = self._is_leaving = False
        self._has_noted_lapse = False
        self._entry: RosterEntry | None = None
        """This node's entry, for as long as the backend is believed to have it."""
        self._own_slots: list[int] = []
        self._predecessors: set[RosterEntry] = set()
        """The entries that earlier runs of this node left, which its own entry replaces."""
        self._peers: dict[str, _Peer] = {}
        self._taken_slots: set[int] = set()
        self._first_seen: dict[bytes, tuple[float, int]] = {}
        """By the id of a posted announcement, the time and the epochs' ticket when it was seen."""
        self._roll_calls: list[RollCall] = []
        self._own_announcements: set[bytes] = set()
        self._to_forget: set[str] = set()
        self._counter = itertools.count()
        self._id = self._new_id().hex()

    @property
    def vouches(self) -> bool:
        """Whether this node may serve pages without reading their epoch record first.

        A node that has never reached the backend is no part of the shared pool yet, and its memory
        has only what its own engines have computed.
        """
        return not self._has_reached_backend or (self._entry is not None and not self._has_lapsed)

    @property
    def has_changes_due(self) -> bool:
        """Whether a departure, of this node or of one that is forgotten, is still unwritten."""
        return bool(self._to_forget) or (self._is_leaving and self._entry is not None)

    @property
    def is_busy(self) -> bool:
        return self._clock() < self._quick_until

    def call_roll(self, namespaces: tuple[str, ...], excused: Collection[str] = ()) -> RollCall:
        """Ask every node to sync the epochs of one of `batches`. Call `end_roll_call` after it."""
        return self._announce(_Announcement(self._new_id(), namespaces), excused)

    def ask_for_namespaces(self, model: str, after: str, excused: Collection[str] = ()) -> RollCall:
        """Ask every node for a page of a model's namespaces. Call `end_roll_call` after it."""
        question = _Announcement(self._new_id(), model=model[:_MAX_MODEL_CHARS], after=after)
        return self._announce(question, excused)

    def unconfirmed(self, roll_call: RollCall) -> list[RosterEntry]:
        """Return the entries of the other nodes that have yet to confirm a roll call."""
        return [
            peer.entry
            for entry_id, peer in self._peers.items()
            if not peer.entry.has_left
            and entry_id not in roll_call.confirmed
            and peer.entry.name not in roll_call.excused
        ]

    def end_roll_call(self, roll_call: RollCall) -> None:
        self._roll_calls.remove(roll_call)
        self._hurry()

    def has_expired(self, entry: RosterEntry) -> bool:
        """Return whether an entry is so old that its node, if it still runs, serves nothing."""
        return entry.id not in self._peers or self._clock() > self._peers[entry.id].expires_at

    def forget(self, entries: Iterable[RosterEntry]) -> None:
        """Take other nodes off the roster. One that is still running lists itself again."""
        self._to_forget.update(entry.id for entry in entries)
        self._hurry()

    def leave(self) -> None:
        """Take this node off the roster, because it is ending and none of its pages remain."""
        self._is_leaving = True
        self._hurry()

    def tick(self) -> None:
        if self._has_lapsed and not self._has_noted_lapse:
            self._epochs.read_again(may_have_missed_one=True)
        self._has_noted_lapse = self._has_lapsed
        if self._running is None and self._clock() >= self._due_at and self.can_reach_backend:
            self._running = self._round()
            self._send(next(self._running))

    @property
    def can_reach_backend(self) -> bool:
        return (
            self._tier_client.is_connected
            if self._tier_client.moves_data
            else self._ranks.can_run_slot_calls
        )

    # One round of calls

    def _round(self) -> Calls[None]:
        roll_calls = list(self._roll_calls)
        records = yield SlotCall(read=[*_ANNOUNCEMENT_SLOTS, *self._own_slots[-1:]])
        self._has_reached_backend = True
        if self._entry is not None and records.get(self._own_slots[-1]) != _encode(self._entry):
            self._entry, self._read_at = None, -inf
            self._own_slots.pop()  # The slot may be another node's by now.
        posted = _decode(records, _Announcement)
        yield from self._tend_announcements(posted, records.keys(), roll_calls)
        pause_s = _READ_S_PER_ENTRY * (len(self._peers) + 1)
        if roll_calls or self._clock() > self._read_at + pause_s:
            yield from self._read_entries(roll_calls)
        yield from self._write_own_entry(*self._answer(posted.values()))
        yield from self._drop_peers()

    def _tend_announcements(
        self, posted: dict[int, _Announcement], taken: Collection[int], roll_calls: list[RollCall]
    ) -> Calls[None]:
        """Remove the announcements that nobody waits for, and post this node's new ones."""
        now, ticket = self._clock(), self._epochs.new_ticket()
        if any(each.id not in self._first_seen for each in posted.values()):
            self._hurry()
        self._first_seen = {
            each.id: self._first_seen.get(each.id, (now, ticket)) for each in posted.values()
        }
        for roll_call in roll_calls:
            roll_call.was_posted |= roll_call.announcement.id in self._first_seen
        wanted = {roll_call.announcement.id for roll_call in roll_calls}
        self._own_announcements = wanted | (self._own_announcements & self._first_seen.keys())
        unwanted = [
            slot
            for slot, each in posted.items()
            if each.id in self._own_announcements - wanted
            or now > self._first_seen[each.id][0] + _ABANDONED_S
        ]
        free = [slot for slot in _ANNOUNCEMENT_SLOTS if slot not in taken]
        unposted = [
            roll_call.announcement
            for roll_call in roll_calls
            if roll_call.announcement.id not in self._first_seen and self.unconfirmed(roll_call)
        ]
        new = {slot: _encode(each) for slot, each in zip(free, unposted, strict=False)}
        if new or unwanted:
            yield SlotCall(write=new, remove=unwanted)

    def _answer(self, posted: Iterable[_Announcement]) -> tuple[set[bytes], list[str]]:
        """Have the announced epochs synced. Return the ids to confirm, and the namespaces to name.

        An entry has room for the answer to one question. The newest goes first, so that one whose
        node has died holds up no other.
        """
        confirmed, questions = set(), []
        for announcement in posted:
            if announcement.id in self._own_announcements:
                continue
            _, ticket = self._first_seen[announcement.id]
            synced = [self._epochs.sync(name, ticket) for name in announcement.namespaces]
            if announcement.model:
                questions.append(announcement)
            elif all(synced):
                confirmed.add(announcement.id)
        if not questions:
            return confirmed, []
        question = max(questions, key=lambda each: (self._first_seen[each.id], each.id))
        namespaces = sorted(
            profile.id
            for profile in self._rules.namespaces.values()
            if profile.id > question.after
            and any(model[:_MAX_MODEL_CHARS] == question.model for model in profile.models)
        )
        return confirmed | {question.id}, namespaces[:_NAMESPACES_PER_ENTRY]

    def _read_entries(self, roll_calls: list[RollCall]) -> Calls[None]:
        """Read the other nodes' entries, and credit their confirmations to the roll calls.

        Entries crowd into the first slots, so a reading may end at the first empty stretch after
        those that are known to be taken. Only a roll call needs to be sure, and reads them all.
        """
        must_read_all = not all(roll_call.is_counted for roll_call in roll_calls)
        last_known = NUM_SLOTS if must_read_all else max(self._taken_slots, default=0)
        records: Records = {}
        for start in range(_FIRST_ENTRY_SLOT, NUM_SLOTS, SLOTS_PER_CALL):
            more = yield SlotCall(read=list(range(start, min(start + SLOTS_PER_CALL, NUM_SLOTS))))
            records |= more
            if not more and start > last_known:
                break
        self._read_at, self._taken_slots = self._clock(), set(records)
        entries = _decode(records, RosterEntry)
        self._note_entries(entries)
        for roll_call in roll_calls:
            roll_call.is_counted = True
            for entry in entries.values():
                if roll_call.announcement.id in entry.confirmed:
                    roll_call.confirmed[entry.id] = entry.name
                    roll_call.answers.add(entry.namespaces)

    def _note_entries(self, entries: dict[int, RosterEntry]) -> None:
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
                # Hosts' clocks may differ, so they date only what was written before this start.
                age_s = max(0, self._wall_clock() - entry.renewed_at) if is_first_reading else 0
                self._note_peer(entry, slots, age_s)

    def _note_peer(self, entry: RosterEntry, slots: list[int], age_s: float = 0) -> None:
        life_s = inf if entry.has_disk and not entry.has_left else LISTED_FOR_S - age_s
        self._peers[entry.id] = _Peer(entry, slots, self._clock(), self._clock() + life_s)

    def _write_own_entry(self, confirmed: set[bytes], namespaces: list[str]) -> Calls[None]:
        """List this node, renew its entry, add its confirmations or take it off, as is due."""
        before, now = self._entry, self._clock()
        if before is None:
            is_due = not self._is_leaving
        else:
            has_news = not confirmed <= set(before.confirmed)
            is_due = has_news or self._is_leaving or now > self._renewed_at + RENEW_S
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
        if before is None or self._has_lapsed:
            self._epochs.read_again(may_have_missed_one=self._has_lapsed)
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
                self._note_peer(tombstone, [slot])
            self._to_forget.remove(entry_id)
        for entry_id, peer in list(self._peers.items()):
            # A running node whose clock is far behind has an entry that looks old, but changes.
            watched_until = -inf if peer.entry.has_left else peer.changed_at + 2 * RENEW_S
            if self._clock() > max(peer.expires_at, watched_until):
                del self._peers[entry_id]
                if peer.slots:
                    yield SlotCall(remove=peer.slots[-SLOTS_PER_CALL:])

    def _write(self, entry: RosterEntry) -> Calls[int | None]:
        """Write an entry to a free slot, and return the slot. Return None if it is not there."""
        num_slots = max(SLOTS_PER_CALL // 2, 4 * len(self._taken_slots))
        zone = range(_FIRST_ENTRY_SLOT, min(_FIRST_ENTRY_SLOT + num_slots, NUM_SLOTS))
        if not (free := [slot for slot in zone if slot not in self._taken_slots]):
            return None
        slot = free[int.from_bytes(self._new_id(), "little") % len(free)]
        found = yield SlotCall(write={slot: _encode(entry)}, read=[slot])
        self._taken_slots.update(found)
        return slot if found.get(slot) == _encode(entry) else None

    # Running a round

    @property
    def _has_lapsed(self) -> bool:
        """Whether this node has been listed, but other nodes may no longer wait for it."""
        has_expired = -inf < self._renewed_at < self._clock() - SERVES_FOR_S
        return has_expired and not self._identity.has_disk

    def _announce(self, announcement: _Announcement, excused: Collection[str]) -> RollCall:
        self._roll_calls.append(roll_call := RollCall(announcement, excused))
        self._hurry()
        return roll_call

    def _hurry(self) -> None:
        self._due_at, self._quick_until = -inf, self._clock() + _QUICK_FOR_S

    def _new_id(self) -> bytes:
        """Return 8 bytes that no other node, and no earlier run of this one, comes up with."""
        text = f"{self._identity.id} {self._wall_clock()} {self._clock()} {next(self._counter)}"
        return hashlib.sha256(text.encode()).digest()[:8]

    def _send(self, call: SlotCall) -> None:
        courier = self._tier_client if self._tier_client.moves_data else self._ranks
        courier.run_slot_call(call, partial(self._hear, self._running))

    def _hear(self, running: Calls[None] | None, records: Records | None) -> None:
        assert running is not None
        if records is not None:
            with suppress(StopIteration):
                call = running.send(records)
                if self.can_reach_backend:
                    return self._send(call)
        running.close()
        is_quick = records is not None and (self.is_busy or bool(self._roll_calls))
        self._running, self._due_at = None, self._clock() + (_QUICK_POLL_S if is_quick else _POLL_S)
        return None


def _encode(record: RosterEntry | _Announcement) -> bytes:
    return msgspec.msgpack.encode(record)


def _decode(records: Records, kind: type[T]) -> dict[int, T]:
    """Return the records of one kind. Others may be of a later release, and are left alone."""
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
