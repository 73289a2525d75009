"""The ranks that move their pages themselves, as their node knows them. A state machine."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from math import inf
from typing import Any

import msgspec

from ascend_store.backend.directory import NUM_SLOTS, Listings
from ascend_store.pool import wire

_STALLED_S = 1.0


@dataclass(eq=False)
class _Rank:
    pid: int
    send: Callable[[wire.Reply], None]
    said: wire.Rank
    errands: dict[int, tuple[float, Callable[[Listings], None]]] = field(default_factory=dict)


class DirectRanks:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._ranks: dict[Hashable, _Rank] = {}
        self._ids = itertools.count(1)

    def __len__(self) -> int:
        return len(self._ranks)

    def hear(
        self, client: Hashable, pid: int, send: Callable[[wire.Reply], None], said: wire.Rank
    ) -> None:
        self._ranks.setdefault(client, _Rank(pid, send, said)).said = said

    def disconnect(self, client: Hashable) -> None:
        if (rank := self._ranks.pop(client, None)) is not None:
            for _, on_listed in rank.errands.values():
                on_listed({})

    def can_load(self, engine: str) -> bool:
        """A hit is of no use to an engine if one of its ranks cannot fetch it."""
        return all(said.state == "up" for said in self._of(engine))

    def bytes_per_s(self, engine: str) -> float:
        """Its ranks fetch side by side, and a load ends with the slowest."""
        return min((said.get_bytes_per_s or inf for said in self._of(engine)), default=inf)

    @property
    def can_exchange(self) -> bool:
        return self._deputy() is not None

    def exchange(self, key: bytes, ours: Listings, on_listed: Callable[[Listings], None]) -> None:
        """As `Link.exchange`, by the hand of a rank. Only while `can_exchange`."""
        rank, errand = self._deputy(), next(self._ids)
        assert rank is not None
        rank.errands[errand] = (self._clock(), on_listed)
        rank.send(wire.Exchange(id=errand, directory=key, listings=(*ours.items(),)))

    def listed(self, client: Hashable, answer: wire.Listed) -> None:
        rank = self._ranks.get(client)
        if rank is None or answer.id not in rank.errands or len(answer.listings) > 2 * NUM_SLOTS:
            raise wire.ProtocolError("layouts that were not asked for")
        for listing, _ in answer.listings:
            if not all(0 <= count <= wire.MAX_SHARDS for count in listing.num_shards):
                raise wire.ProtocolError("a malformed layout")
        rank.errands.pop(answer.id)[1](dict(answer.listings))

    def status(self) -> list[dict[str, Any]]:
        return [
            {"pid": rank.pid}
            | {name: v for name, v in msgspec.structs.asdict(rank.said).items() if name != "id"}
            for rank in self._ranks.values()
        ]

    def _of(self, engine: str) -> list[wire.Rank]:
        return [rank.said for rank in self._ranks.values() if rank.said.engine == engine]

    def _deputy(self) -> _Rank | None:
        """One that has stalled is passed over until it answers."""
        since = self._clock() - _STALLED_S
        fit = [
            rank
            for rank in self._ranks.values()
            if rank.said.state == "up" and all(at > since for at, _ in rank.errands.values())
        ]
        return min(fit, key=lambda rank: len(rank.errands), default=None)
