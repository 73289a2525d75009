"""The state machine of the rooms, in each of which two servers' ranks meet for one request."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ascend_store.engines.sglang.disagg.room_messages import (
    DIGEST,
    MAX_REASON_CHARS,
    Join,
    Leave,
    Met,
    Ping,
    Ready,
    Received,
    Request,
    Sent,
    server_name,
)
from ascend_store.protocol.wire import Message, ProtocolError

MAX_ROOMS = 1 << 16
"""The limit on open rooms. As many failed rooms are remembered."""
_MAX_DIFFERENCES = 6
_TAKEN = "another request is using this bootstrap_room, or this one asks for n > 1"
_NAME_THE_WEIGHTS = (
    ". If their weights are the same, post one version to /update_weight_version on both, "
    "or start both with one ASCEND_STORE_WEIGHTS_ID"
)

_Seat = tuple[bool, int]
"""Whether it is the decode server's, and the rank."""


class RankConnection(Protocol):
    """One rank's connection."""

    def send(self, message: Message) -> None: ...


@dataclass(eq=False)
class _Room:
    name: str
    seats: "dict[_Seat, _Member]" = field(default_factory=dict)


@dataclass(eq=False)
class _Member:
    connection: RankConnection
    join: Join
    room: _Room
    ready: Ready | None = None
    has_left: bool = False

    def send(self, message: Message) -> None:
        if not self.has_left:
            message.id = self.join.id
            self.connection.send(message)


class _Failure(NamedTuple):
    reason: str
    told: set[_Seat]
    forgotten_at: float


class Rooms:
    """All rooms of one prefill server.

    When one rank fails, so do all ranks in its room, and those that join within `memory_s`.
    """

    def __init__(self, memory_s: float, clock: Callable[[], float]) -> None:
        self._memory_s, self._clock = memory_s, clock
        self._open: dict[str, _Room] = {}
        self._failed: OrderedDict[str, _Failure] = OrderedDict()
        self._members: dict[RankConnection, dict[int, _Member]] = {}

    def __len__(self) -> int:
        return len(self._open)

    def has_members(self, connection: RankConnection) -> bool:
        return bool(self._members.get(connection))

    def on_message(self, connection: RankConnection, message: Request) -> None:
        """Handle a rank's message. After a `ProtocolError`, the caller must drop the connection."""
        member = self._members.get(connection, {}).get(message.id)
        if isinstance(message, Ping):
            connection.send(message)
        elif isinstance(message, Join):
            if member is not None or message.rank >= message.size:
                raise ProtocolError("a ticket that is in use, or a rank beyond the TP size")
            self._join(connection, message)
        elif member is not None:  # or else its room has just failed
            self._pass_on(member, message)

    def drop(self, connection: RankConnection, why: str) -> None:
        while members := self._members.get(connection):
            member = next(iter(members.values()))
            self._fail(member.room, f"{server_name(member.join.is_decode)} {why}")
        self._members.pop(connection, None)

    def _join(self, connection: RankConnection, join: Join) -> None:
        if refusal := self._refusal(join):
            connection.send(Leave(id=join.id, reason=refusal))
            return
        room, seat = self._open.get(join.room), (join.is_decode, join.rank)
        if room is None or seat in room.seats:  # some ranks may linger in a room that is used again
            room = self._open[join.room] = _Room(join.room)
        others = [member.join for member in room.seats.values()]
        room.seats[seat] = self._members.setdefault(connection, {})[join.id] = _Member(
            connection, join, room
        )
        # The first rank of each server stands for it, since only some terms are transitive.
        firsts = {other.is_decode: other for other in reversed(others)}.values()
        if mismatch := next(filter(None, (_mismatch(first, join) for first in firsts)), ""):
            self._fail(room, mismatch)
        else:
            self._introduce(room)

    def _refusal(self, join: Join) -> str:
        seat, failure = (join.is_decode, join.rank), self._failed.get(join.room)
        if failure and seat not in failure.told and self._clock() < failure.forgotten_at:
            failure.told.add(seat)
            return failure.reason
        self._failed.pop(join.room, None)
        if (room := self._open.get(join.room)) is None:
            return f"over {MAX_ROOMS} rooms are open" if len(self._open) >= MAX_ROOMS else ""
        is_taken = seat in room.seats and not room.seats[seat].has_left
        return _TAKEN if is_taken else ""

    def _pass_on(self, member: _Member, message: Ready | Sent | Received | Leave) -> None:
        room = member.room
        if isinstance(message, Ready):
            member.ready = message
            self._introduce(room)
        elif isinstance(message, Leave) and message.reason:
            self._fail(room, message.reason)
        elif isinstance(message, Leave):
            self._leave(member)
        else:
            for rank in message.readers if isinstance(message, Sent) else [message.writer]:
                if other := room.seats.get((not member.join.is_decode, rank)):
                    other.send(message)

    def _introduce(self, room: _Room) -> None:
        prefill, decode = sides = [
            [member for (side, _), member in sorted(room.seats.items()) if side == is_decode]
            for is_decode in (False, True)
        ]
        if not all(side and all(g.join.size == len(side) for g in side) for side in sides):
            return
        if (ready := decode[0].ready) is None or not all(member.ready for member in decode):
            return
        for side, others in ((decode, prefill), (prefill, decode)):
            met = Met(places=[other.join.place for other in others], ready=ready)
            met.has_old_kv = any(other.join.has_old_kv for other in others)
            met.is_hashing = any(member.join.is_hashing for member in room.seats.values())
            met.epoch = min(other.join.epoch for other in others)
            for member in side:
                member.send(met)

    def _leave(self, member: _Member) -> None:
        room, member.has_left = member.room, True
        del self._members[member.connection][member.join.id]
        if self._open.get(room.name) is room and all(g.has_left for g in room.seats.values()):
            del self._open[room.name]

    def _fail(self, room: _Room, reason: str) -> None:
        reason, now = reason[:MAX_REASON_CHARS], self._clock()
        if self._open.get(room.name) is room:
            self._failed[room.name] = _Failure(reason, set(room.seats), now + self._memory_s)
        while (oldest := next(iter(self._failed.values()), None)) and (
            len(self._failed) > MAX_ROOMS or oldest.forgotten_at <= now
        ):
            self._failed.popitem(last=False)
        for member in room.seats.values():
            if not member.has_left:
                member.send(Leave(reason=reason))
                self._leave(member)


def differing_terms(one: dict[str, str], other: dict[str, str]) -> list[str]:
    return [
        name
        for name in one | other
        if one.get(name) != other.get(name)
        and (not name.startswith(DIGEST) or (name in one and name in other))
    ]


def _mismatch(one: Join, other: Join) -> str:
    one, other = sorted((one, other), key=lambda join: join.is_decode)
    differences = {
        name: f"{name} ({one.terms.get(name, 'unset')} against {other.terms.get(name, 'unset')})"
        for name in differing_terms(one.terms, other.terms)
    }
    if differences:
        names = f"{server_name(one.is_decode)} and {server_name(other.is_decode)}"
        listed = ", ".join([*differences.values()][:_MAX_DIFFERENCES])
        return f"{names} differ in {listed}{_NAME_THE_WEIGHTS * ('weights' in differences)}"
    if one.prompt and other.prompt and one.prompt != other.prompt:
        return "two different prompts came with this bootstrap_room"
    return ""
