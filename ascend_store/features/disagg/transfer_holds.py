"""Holds: pages that a prefill engine retains for a decode engine. A state machine."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ascend_store.core.pages import KEY_BYTES, PageRun, Tier, split_keys
from ascend_store.core.reasons import Reason
from ascend_store.node.memory.index import NONE, Rows
from ascend_store.node.memory.memory_tier import MemoryTier
from ascend_store.node.plugins import HoldPolicy, Plugins, Send
from ascend_store.node.tiers.write_back import WriteBack
from ascend_store.protocol import wire
from ascend_store.protocol.clients import HOLDER_MARK

Name = TypeVar("Name")

MAX_HOLDS = 1 << 14
MAX_KEYS = 1 << 19
"""Of all holds together."""
_CHECK_INTERVAL_S = 0.25


@dataclass(eq=False, slots=True)
class _Hold:
    request: wire.CreateHold
    owner: object
    send: Send
    lapses_at: float
    keys: set[bytes]
    undelivered: set[bytes]

    @property
    def is_in_transit(self) -> bool:
        return self.request.runs[0].owner.is_in_transit

    @property
    def pin_id(self) -> str:
        return f"promise/{id(self)}"


class TransferHolds(HoldPolicy):
    """A held page is never declined, stays in memory, and goes to the backend before others.

    An ordinary page is kept as by a request's keep. One that is *in transit* exists only while a
    hold names it, and such a hold ends with its owner's connection.
    """

    def __init__(
        self, memory: MemoryTier, write_backs: Sequence[WriteBack], clock: Callable[[], float]
    ) -> None:
        self._memory, self._clock = memory, clock
        self._by_name: dict[str, list[_Hold]] = {}
        """By the name without its holder, oldest first."""
        self._by_key: dict[bytes, list[_Hold]] = {}
        self.held_keys = self._by_key
        self._count = self._num_keys = 0
        self._being_written: list[PageRun] = []
        """To discard as soon as they no longer are."""
        self._next_check = 0.0
        self._backend = next(
            (back for back in write_backs if back.tier_client.tier is Tier.BACKEND), None
        )

    def attach(self, plugins: Plugins) -> None:
        """Become the node's hold policy, and the handler of the three messages about holds."""
        plugins.set_hold_policy(self)
        plugins.add_message_handler(wire.CreateHold, self.create)
        plugins.add_message_handler(
            wire.RenewHold, lambda _client, hold, _send: self.renew(hold.name, hold.ttl_s)
        )
        plugins.add_message_handler(
            wire.ReleaseHold, lambda _client, hold, _send: self.release(hold.name)
        )

    def __len__(self) -> int:
        return self._count

    def create(self, owner: object, request: wire.CreateHold, send: Send) -> None:
        """Hold pages, even before they are saved, until the TTL ends or a release."""
        wire.check(request)
        keys = b"".join(run.keys for run in request.runs)
        if self._count >= MAX_HOLDS or self._num_keys + len(keys) // KEY_BYTES > MAX_KEYS:
            self._memory.counts["promises_refused"] += 1
            send(wire.HoldDelivered(name=request.name, error=Reason.POOL_FULL))
            return
        distinct = set(split_keys(keys))
        undelivered = set(distinct) if request.to_backend and self._backend else set()
        hold = _Hold(request, owner, send, self._clock() + request.ttl_s, distinct, undelivered)
        self._by_name.setdefault(_without_holder(request.name), []).append(hold)
        for key in distinct:
            self._by_key.setdefault(key, []).append(hold)
        self._count, self._num_keys = self._count + 1, self._num_keys + len(distinct)
        if not hold.is_in_transit:
            self._memory.set_pins(hold.pin_id, {request.runs[0].owner: keys}, gives_way=True)
        if request.to_backend and self._backend is None:
            self._send_outcome(hold, Reason.NO_BACKEND)
        elif request.to_backend and self._backend is not None:
            for run in request.runs:
                rows = self._memory.present(run)
                self._backend.prioritize(rows[rows != NONE])

    def renew(self, name: str, seconds: float) -> None:
        for hold in self._named(name):
            hold.lapses_at = max(hold.lapses_at, self._clock() + seconds)

    def release(self, name: str) -> None:
        for hold in self._named(name):
            self._end(hold)

    def on_disconnect(self, client: object) -> None:
        for hold in self._all():
            if hold.owner is client and hold.is_in_transit:
                self._end(hold)

    def filter_arrivals(self, rows: Rows) -> Rows:
        """Return those of these new pages that stay. A hold may end before its pages come."""
        if not len(rows) or not self._memory.is_in_transit(rows):
            return rows
        keys = split_keys(b"".join(pages.keys for pages in self._memory.pages(rows)))
        self._memory.discard(rows[[key not in self._by_key for key in keys]])
        return rows[[key in self._by_key for key in keys]]

    def tick(self) -> None:
        runs, self._being_written = self._being_written, []
        for run in runs:
            self._discard(run)
        if self._count and (now := self._clock()) >= self._next_check:
            self._next_check = now + _CHECK_INTERVAL_S
            for hold in self._all():
                if hold.lapses_at <= now:
                    self._memory.counts["promises_lapsed"] += 1
                    self._end(hold)

    def _named(self, name: str) -> list[_Hold]:
        """Return the holds of that name. A name with no holder means its oldest holder's."""
        holds = self._by_name.get(_without_holder(name), [])
        if holds and HOLDER_MARK not in name:
            name = holds[0].request.name
        return [hold for hold in holds if hold.request.name == name]

    def _all(self) -> list[_Hold]:
        return [hold for named in self._by_name.values() for hold in named]

    def is_awaited(self, key: bytes) -> bool:
        return any(key in hold.undelivered for hold in self._by_key.get(key, ()))

    def on_backend_write_ended(self, pages: PageRun, is_stored: bool) -> None:
        if not self._by_key and not pages.owner.is_in_transit:
            return
        for key in split_keys(pages.keys):
            if pages.owner.is_in_transit and key not in self._by_key and self._backend:
                self._backend.remove(pages._replace(keys=key))  # its put was under way
            for hold in [p for p in self._by_key.get(key, ()) if key in p.undelivered]:
                if not is_stored:
                    self._send_outcome(hold, Reason.SAVE_SHED)
                    continue
                hold.undelivered.remove(key)
                if not hold.undelivered:
                    self._send_outcome(hold, None)
                    if not hold.is_in_transit:
                        self._end(hold)

    def _send_outcome(self, hold: _Hold, error: Reason | None) -> None:
        """An engine that holds ordinary pages does not wait for them, and may not listen."""
        if hold.is_in_transit:
            hold.send(wire.HoldDelivered(name=hold.request.name, error=error))

    def _end(self, hold: _Hold) -> None:
        request = hold.request
        _unlist(self._by_name, [_without_holder(request.name)], hold)
        _unlist(self._by_key, hold.keys, hold)
        self._count, self._num_keys = self._count - 1, self._num_keys - len(hold.keys)
        if not hold.is_in_transit:
            self._memory.set_pins(hold.pin_id, {}, gives_way=True)
            return
        for run in request.runs:
            self._discard(run)
            if request.to_backend and self._backend is not None:
                self._backend.remove(run)

    def _discard(self, run: PageRun) -> None:
        keys = b"".join(key for key in split_keys(run.keys) if key not in self._by_key)
        if not self._memory.discard(self._memory.rows(run._replace(keys=keys))):
            self._being_written.append(run)


def _without_holder(name: str) -> str:
    return name.partition(HOLDER_MARK)[0]


def _unlist(table: dict[Name, list[_Hold]], names: Iterable[Name], hold: _Hold) -> None:
    for name in names:
        table[name].remove(hold)
        if not table[name]:
            del table[name]
