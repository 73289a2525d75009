"""The ranks that move their pages themselves, as their node knows them. A state machine."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any

import msgspec

from ascend_store.core.pages import LayoutEntry
from ascend_store.protocol import wire
from ascend_store.protocol.slot_call import OnRecords, SlotCall
from ascend_store.rules.store import RuleStore
from ascend_store.storage.layout_directory import NUM_SLOTS, Listings, OnListed
from ascend_store.v1 import admin_pb2 as pb

_STALLED_S = 1.0
_MAX_ERRANDS = 64
_MAX_NAMESPACES = 1024
_INTERNAL_FIELDS = ("id", "takes_slot_calls")


@dataclass(eq=False)
class _Rank:
    pid: int
    send: Callable[[wire.Reply], None]
    said: wire.DirectRankStatus
    errands: dict[int, tuple[float, Callable[[wire.ProxyReply], None]]] = field(
        default_factory=dict
    )


class DirectRankRegistry:
    def __init__(self, rules: RuleStore, clock: Callable[[], float]) -> None:
        self._rules, self._clock = rules, clock
        self._ranks: dict[Hashable, _Rank] = {}
        self._ids = itertools.count(1)
        self._valid_since: dict[str, float] = {}
        rules.listeners.append(self._hear_rule)

    def __len__(self) -> int:
        return len(self._ranks)

    def hear(
        self,
        client: Hashable,
        pid: int,
        send: Callable[[wire.Reply], None],
        said: wire.DirectRankStatus,
    ) -> None:
        if client not in self._ranks:
            send(self._ages())
        self._ranks.setdefault(client, _Rank(pid, send, said)).said = said

    def disconnect(self, client: Hashable) -> None:
        if (rank := self._ranks.pop(client, None)) is not None:
            for _, on_answer in rank.errands.values():
                on_answer(wire.ProxyReply(error="the rank that was asked has gone"))

    def can_load(self, engine: str) -> bool:
        """A hit is of no use to an engine if one of its ranks cannot fetch it."""
        return all(said.state == "up" for said in self._of(engine))

    def bytes_per_s(self, engine: str) -> float:
        """Its ranks fetch side by side, and a load ends with the slowest."""
        return min((said.get_bytes_per_s or inf for said in self._of(engine)), default=inf)

    @property
    def can_exchange(self) -> bool:
        return self._deputy() is not None

    @property
    def can_be_asked(self) -> bool:
        """If need be, behind an errand that has stalled."""
        return self._deputy(patient=True) is not None

    @property
    def can_run_slot_calls(self) -> bool:
        return self._deputy(for_slots=True) is not None

    def set_valid_since(self, namespace: str, unix_time: float) -> None:
        """Tell the ranks to load none of a namespace's pages that were saved before this time."""
        before = self._valid_since.pop(namespace, -inf)
        if unix_time > -inf:
            self._valid_since[namespace] = unix_time
        if len(self._valid_since) > _MAX_NAMESPACES:  # Its next lookup sets it again.
            del self._valid_since[next(iter(self._valid_since))]
        if unix_time != before:
            self._send_ages()

    def exchange(
        self,
        key: bytes,
        ours: Listings,
        on_listed: OnListed,
        superseded: Sequence[LayoutEntry] = (),
    ) -> None:
        """As `Link.exchange`, by the hand of a rank. Only while `can_be_asked`."""
        errand = wire.ProxyLayoutExchange(
            directory=key, listings=(*ours.items(),), superseded=(*superseded,)
        )
        self.ask(errand, lambda answer: on_listed(None if answer.error else dict(answer.listings)))

    def run_slot_call(self, call: SlotCall, on_records: OnRecords) -> None:
        """Have a rank do what `Link.run_slot_call` does. Only while `can_run_slot_calls`."""
        errand = wire.ProxySlotCall(call=call)
        self.ask(errand, lambda answer: on_records(None if answer.error else answer.records))

    def ask(self, errand: wire.ProxyRequest, on_answer: Callable[[wire.ProxyReply], None]) -> None:
        rank = self._deputy(for_slots=isinstance(errand, wire.ProxySlotCall)) or self._deputy(
            patient=True
        )
        assert rank is not None
        errand.id = next(self._ids)
        rank.errands[errand.id] = (self._clock(), on_answer)
        rank.send(errand)

    def listed(self, client: Hashable, answer: wire.ProxyReply) -> None:
        rank = self._ranks.get(client)
        if rank is None or answer.id not in rank.errands or len(answer.listings) > 2 * NUM_SLOTS:
            raise wire.ProtocolError("layouts that were not asked for")
        for listing, _ in answer.listings:
            if not all(0 <= count <= wire.MAX_SHARDS for count in listing.num_shards):
                raise wire.ProtocolError("a malformed layout")
        rank.errands.pop(answer.id)[1](answer)

    def status(self) -> list[dict[str, Any]]:
        return [
            {"pid": rank.pid}
            | {
                name: value
                for name, value in msgspec.structs.asdict(rank.said).items()
                if name not in _INTERNAL_FIELDS
            }
            for rank in self._ranks.values()
        ]

    def _ages(self) -> wire.TtlUpdate:
        """A rank checks the age of what it fetches."""
        names = [rule.max_age.namespace for rule in self._rules.in_force("max_age/")]
        max_age_s = {name: self._rules.max_age_s(name) for name in names}
        return wire.TtlUpdate(max_age_s=max_age_s, valid_since=self._valid_since)

    def _hear_rule(self, rule: pb.Rule) -> None:
        if rule.name.startswith("max_age/"):
            self._send_ages()

    def _send_ages(self) -> None:
        if self._ranks:
            ages = self._ages()
            for rank in list(self._ranks.values()):
                rank.send(ages)

    def _of(self, engine: str) -> list[wire.DirectRankStatus]:
        return [rank.said for rank in self._ranks.values() if rank.said.engine == engine]

    def _deputy(self, patient: bool = False, for_slots: bool = False) -> _Rank | None:
        """One that has stalled is passed over until it answers."""
        since = -inf if patient else self._clock() - _STALLED_S
        fit = [
            rank
            for rank in self._ranks.values()
            if rank.said.state == "up"
            and (rank.said.takes_slot_calls or not for_slots)
            and len(rank.errands) < _MAX_ERRANDS
            and all(at > since for at, _ in rank.errands.values())
        ]
        return min(fit, key=lambda rank: len(rank.errands), default=None)
