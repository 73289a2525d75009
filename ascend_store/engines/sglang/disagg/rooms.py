"""The state machine of the rooms. In a room, the ranks of two servers meet for one request."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ascend_store.engines.sglang.disagg.room_messages import (
    DIGEST_PREFIX,
    MAX_REASON_CHARS,
    Join,
    Leave,
    Paired,
    Ping,
    Ready,
    Received,
    Request,
    Sent,
    server_name,
)
from ascend_store.protocol.wire import Message, ProtocolError

MAX_ROOMS = 1 << 16
"""The limit on open rooms, and also on the failed rooms that are remembered."""
_MAX_DIFFERENCES = 6
_ROOM_IN_USE = "another request is using this bootstrap_room, or this one asks for n > 1"
_WEIGHTS_REMEDY = (
    ". If their weights are the same, post one version to /update_weight_version on both, "
    "or start both with one ASCEND_STORE_WEIGHTS_ID"
)

_RankId = tuple[bool, int]
"""Identifies a rank within a room, as `(is_decode, rank)`."""


class RankConnection(Protocol):
    """The room server's connection to one rank."""

    def send(self, message: Message) -> None: ...


@dataclass(eq=False)
class _Room:
    name: str
    members: "dict[_RankId, _Member]" = field(default_factory=dict)


@dataclass(eq=False)
class _Member:
    """One rank in one room."""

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
    """A failed room, which is remembered so that ranks that join late get the same error."""

    reason: str
    notified: set[_RankId]
    expires_at: float


class Rooms:
    """All rooms of one prefill server.

    When one rank fails, all ranks in its room fail too, as do any that join that room within
    `failure_ttl_s`.
    """

    def __init__(self, failure_ttl_s: float, clock: Callable[[], float]) -> None:
        self._failure_ttl_s, self._clock = failure_ttl_s, clock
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
                raise ProtocolError("a session id that is in use, or a rank beyond the TP size")
            self._join(connection, message)
        elif member is not None:  # without a member, the room has just failed
            self._on_member_message(member, message)

    def drop(self, connection: RankConnection, cause: str) -> None:
        """Forget a connection, and fail every room in which it has a member."""
        while members := self._members.get(connection):
            member = next(iter(members.values()))
            self._fail(member.room, f"{server_name(member.join.is_decode)} {cause}")
        self._members.pop(connection, None)

    def _join(self, connection: RankConnection, join: Join) -> None:
        if refusal := self._refusal(join):
            connection.send(Leave(id=join.id, reason=refusal))
            return
        room, rank_id = self._open.get(join.room), (join.is_decode, join.rank)
        # A room name can be reused before all ranks of its last request have left.
        if room is None or rank_id in room.members:
            room = self._open[join.room] = _Room(join.room)
        others = [member.join for member in room.members.values()]
        room.members[rank_id] = self._members.setdefault(connection, {})[join.id] = _Member(
            connection, join, room
        )
        # Compare with the first rank of each server. One comparison would not do: an absent digest
        # matches anything, so matching is not transitive.
        first_joins = {other.is_decode: other for other in reversed(others)}.values()
        if mismatch := next(filter(None, (_mismatch(first, join) for first in first_joins)), ""):
            self._fail(room, mismatch)
        else:
            self._pair_if_ready(room)

    def _refusal(self, join: Join) -> str:
        """Return the reason why a rank cannot join its room, or an empty string if it can."""
        rank_id, failure = (join.is_decode, join.rank), self._failed.get(join.room)
        if failure and rank_id not in failure.notified and self._clock() < failure.expires_at:
            failure.notified.add(rank_id)
            return failure.reason
        self._failed.pop(join.room, None)
        if (room := self._open.get(join.room)) is None:
            return f"over {MAX_ROOMS} rooms are open" if len(self._open) >= MAX_ROOMS else ""
        is_taken = rank_id in room.members and not room.members[rank_id].has_left
        return _ROOM_IN_USE if is_taken else ""

    def _on_member_message(self, member: _Member, message: Ready | Sent | Received | Leave) -> None:
        room = member.room
        if isinstance(message, Ready):
            member.ready = message
            self._pair_if_ready(room)
        elif isinstance(message, Leave) and message.reason:
            self._fail(room, message.reason)
        elif isinstance(message, Leave):
            self._leave(member)
        else:
            for rank in message.readers if isinstance(message, Sent) else [message.writer]:
                if other := room.members.get((not member.join.is_decode, rank)):
                    other.send(message)

    def _pair_if_ready(self, room: _Room) -> None:
        """Send `Paired` to all ranks, if all have joined and all decode ranks are ready."""
        prefill, decode = sides = [
            [member for (side, _), member in sorted(room.members.items()) if side == is_decode]
            for is_decode in (False, True)
        ]
        if not all(
            side and all(member.join.size == len(side) for member in side) for side in sides
        ):
            return
        if (ready := decode[0].ready) is None or not all(member.ready for member in decode):
            return
        for side, others in ((decode, prefill), (prefill, decode)):
            paired = Paired(location_ids=[other.join.location_id for other in others], ready=ready)
            paired.has_old_kv = any(other.join.has_old_kv for other in others)
            paired.is_hashing = any(member.join.is_hashing for member in room.members.values())
            paired.epoch = min(other.join.epoch for other in others)
            for member in side:
                member.send(paired)

    def _leave(self, member: _Member) -> None:
        room, member.has_left = member.room, True
        del self._members[member.connection][member.join.id]
        if self._open.get(room.name) is room and all(
            member.has_left for member in room.members.values()
        ):
            del self._open[room.name]

    def _fail(self, room: _Room, reason: str) -> None:
        """Send the failure to all ranks in the room, close it, and remember the failure."""
        reason, now = reason[:MAX_REASON_CHARS], self._clock()
        if self._open.get(room.name) is room:
            self._failed[room.name] = _Failure(reason, set(room.members), now + self._failure_ttl_s)
        while (oldest := next(iter(self._failed.values()), None)) and (
            len(self._failed) > MAX_ROOMS or oldest.expires_at <= now
        ):
            self._failed.popitem(last=False)
        for member in room.members.values():
            if not member.has_left:
                member.send(Leave(reason=reason))
                self._leave(member)


def differing_fields(one: dict[str, str], other: dict[str, str]) -> list[str]:
    """Return the names of the compatibility fields in which two ranks differ."""
    return [
        name
        for name in one | other
        if one.get(name) != other.get(name)
        and (not name.startswith(DIGEST_PREFIX) or (name in one and name in other))
    ]


def _mismatch(one: Join, other: Join) -> str:
    """Return the error message if two ranks cannot share a room, or an empty string."""
    one, other = sorted((one, other), key=lambda join: join.is_decode)
    left, right = one.compat_fields, other.compat_fields
    differences = {
        name: f"{name} ({left.get(name, 'unset')} against {right.get(name, 'unset')})"
        for name in differing_fields(left, right)
    }
    if differences:
        names = f"{server_name(one.is_decode)} and {server_name(other.is_decode)}"
        listed = ", ".join([*differences.values()][:_MAX_DIFFERENCES])
        remedy = _WEIGHTS_REMEDY if "weights" in differences else ""
        return f"{names} differ in {listed}{remedy}"
    if one.prompt and other.prompt and one.prompt != other.prompt:
        return "two different prompts came with this bootstrap_room"
    return ""
