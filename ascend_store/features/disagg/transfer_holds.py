"""Pages that one engine has promised to another. A state machine."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ascend_store.core.pages import KEY_BYTES, PageRun, Tier, split_keys
from ascend_store.core.reasons import Reason
from ascend_store.node.memory.index import NONE, Rows
from ascend_store.node.memory.memory_tier import MemoryTier
from ascend_store.node.tiers.tier_lookup import Send
from ascend_store.node.tiers.write_back import WriteBack
from ascend_store.protocol import wire
from ascend_store.protocol.clients import HOLDER_MARK

Name = TypeVar("Name")

MAX_PROMISES = 1 << 14
MAX_KEYS = 1 << 19
"""Of all promises together."""
_CHECK_INTERVAL_S = 0.25


@dataclass(eq=False, slots=True)
class _Promise:
    request: wire.CreateHold
    owner: object
    send: Send
    lapses_at: float
    keys: set[bytes]
    undelivered: set[bytes]

    @property
    def is_in_transit(self) -> bool:
        return self.request.runs[0].origin.is_in_transit

    @property
    def pin_id(self) -> str:
        return f"promise/{id(self)}"


class TransferHolds:
    """A promised page is never declined, stays in memory, and goes to the backend before others.

    An ordinary page is kept as by a request's keep. One that is *in transit* exists only while a
    promise names it, and such a promise ends with its owner's connection.
    """

    def __init__(
        self, memory: MemoryTier, write_backs: Sequence[WriteBack], clock: Callable[[], float]
    ) -> None:
        self._memory, self._clock = memory, clock
        self._by_name: dict[str, list[_Promise]] = {}
        """By the name without its holder, oldest first."""
        self._by_key: dict[bytes, list[_Promise]] = {}
        memory.follow_promises(self._by_key.__contains__)
        self._count = self._num_keys = 0
        self._being_written: list[PageRun] = []
        """To discard as soon as they no longer are."""
        self._next_check = 0.0
        self._backend = next((back for back in write_backs if back.link.tier is Tier.BACKEND), None)
        if self._backend is not None:
            self._backend.is_awaited, self._backend.on_settled = self._travels, self._settled

    def __len__(self) -> int:
        return self._count

    def covers(self, pages: PageRun) -> bool:
        return pages.keys[:KEY_BYTES] in self._by_key

    def make(self, owner: object, request: wire.CreateHold, send: Send) -> None:
        wire.check(request)
        keys = b"".join(run.keys for run in request.runs)
        if self._count >= MAX_PROMISES or self._num_keys + len(keys) // KEY_BYTES > MAX_KEYS:
            self._memory.counts["promises_refused"] += 1
            send(wire.HoldDelivered(name=request.name, trouble=Reason.POOL_FULL))
            return
        distinct = set(split_keys(keys))
        undelivered = set(distinct) if request.travels and self._backend else set()
        promise = _Promise(
            request, owner, send, self._clock() + request.seconds, distinct, undelivered
        )
        self._by_name.setdefault(_without_holder(request.name), []).append(promise)
        for key in distinct:
            self._by_key.setdefault(key, []).append(promise)
        self._count, self._num_keys = self._count + 1, self._num_keys + len(distinct)
        if not promise.is_in_transit:
            self._memory.set_pins(promise.pin_id, {request.runs[0].origin: keys}, gives_way=True)
        if request.travels and self._backend is None:
            self._tell(promise, Reason.NO_BACKEND)
        elif request.travels and self._backend is not None:
            for run in request.runs:
                rows = self._memory.present(run)
                self._backend.hasten(rows[rows != NONE])

    def renew(self, name: str, seconds: float) -> None:
        for promise in self._named(name):
            promise.lapses_at = max(promise.lapses_at, self._clock() + seconds)

    def release(self, name: str) -> None:
        for promise in self._named(name):
            self._end(promise)

    def disconnect(self, owner: object) -> None:
        for promise in self._all():
            if promise.owner is owner and promise.is_in_transit:
                self._end(promise)

    def arrived(self, rows: Rows) -> Rows:
        """Gives those of these new pages that stay. A promise may end before its pages come."""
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
            for promise in self._all():
                if promise.lapses_at <= now:
                    self._memory.counts["promises_lapsed"] += 1
                    self._end(promise)

    def _named(self, name: str) -> list[_Promise]:
        """Return the promises of that name. A name with no holder means its oldest holder's."""
        promises = self._by_name.get(_without_holder(name), [])
        if promises and HOLDER_MARK not in name:
            name = promises[0].request.name
        return [promise for promise in promises if promise.request.name == name]

    def _all(self) -> list[_Promise]:
        return [promise for named in self._by_name.values() for promise in named]

    def _travels(self, key: bytes) -> bool:
        return any(key in promise.undelivered for promise in self._by_key.get(key, ()))

    def _settled(self, pages: PageRun, is_there: bool) -> None:
        if not self._by_key and not pages.origin.is_in_transit:
            return
        for key in split_keys(pages.keys):
            if pages.origin.is_in_transit and key not in self._by_key and self._backend:
                self._backend.remove(pages._replace(keys=key))  # its put was under way
            for promise in [p for p in self._by_key.get(key, ()) if key in p.undelivered]:
                if not is_there:
                    self._tell(promise, Reason.SAVE_SHED)
                    continue
                promise.undelivered.remove(key)
                if not promise.undelivered:
                    self._tell(promise, None)
                    if not promise.is_in_transit:
                        self._end(promise)

    def _tell(self, promise: _Promise, trouble: Reason | None) -> None:
        """An engine that promises ordinary pages does not wait for them, and may not listen."""
        if promise.is_in_transit:
            promise.send(wire.HoldDelivered(name=promise.request.name, trouble=trouble))

    def _end(self, promise: _Promise) -> None:
        request = promise.request
        _unlist(self._by_name, [_without_holder(request.name)], promise)
        _unlist(self._by_key, promise.keys, promise)
        self._count, self._num_keys = self._count - 1, self._num_keys - len(promise.keys)
        if not promise.is_in_transit:
            self._memory.set_pins(promise.pin_id, {}, gives_way=True)
            return
        for run in request.runs:
            self._discard(run)
            if request.travels and self._backend is not None:
                self._backend.remove(run)

    def _discard(self, run: PageRun) -> None:
        keys = b"".join(key for key in split_keys(run.keys) if key not in self._by_key)
        if not self._memory.discard(self._memory.rows(run._replace(keys=keys))):
            self._being_written.append(run)


def _without_holder(name: str) -> str:
    return name.partition(HOLDER_MARK)[0]


def _unlist(table: dict[Name, list[_Promise]], names: Iterable[Name], promise: _Promise) -> None:
    for name in names:
        table[name].remove(promise)
        if not table[name]:
            del table[name]
