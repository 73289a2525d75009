"""The node's side of a P/D transfer: it holds pages until the decode engine has them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ascend_store.core.pages import PageRun, Tier, split_keys
from ascend_store.core.reasons import Reason
from ascend_store.node.memory.index import NONE, Rows
from ascend_store.node.memory.memory_tier import MemoryTier
from ascend_store.node.memory.retention_set import Retention, RetentionSet
from ascend_store.node.plugins import HoldPolicy, Plugins, Send
from ascend_store.node.tiers.write_back import WriteBack
from ascend_store.protocol import wire
from ascend_store.protocol.clients import HOLDER_MARK

KeyT = TypeVar("KeyT")


@dataclass(eq=False, slots=True, kw_only=True)
class _Hold(Retention):
    request: wire.CreateHold
    client: object
    send: Send
    undelivered: set[bytes]
    """The keys of the pages that have yet to be written to the backend."""


class TransferHolds(HoldPolicy):
    """Manages the node's holds for P/D transfers. It ensures that held pages are accepted when they
    are saved, stay in memory, and are written to the backend before other pages.

    vLLM holds ordinary pages, which become evictable again when their last hold ends. SGLang holds
    pages *in transit*, which exist only for the transfer and are deleted when their last hold ends.
    A hold on pages in transit also ends when its client disconnects.
    """

    def __init__(
        self, memory: MemoryTier, write_backs: Sequence[WriteBack], clock: Callable[[], float]
    ) -> None:
        self._memory, self._clock = memory, clock
        self._holds: RetentionSet[_Hold] = memory.retention.holds
        self._ids = itertools.count()
        self._by_name: dict[str, list[_Hold]] = {}
        """The holds, oldest first, by the part of their name before `HOLDER_MARK`. That part
        identifies the pages, and the rest identifies the API call that holds them.
        """
        self._by_key: dict[bytes, list[_Hold]] = {}
        self.held_keys = self._by_key
        self._to_discard: list[PageRun] = []
        """Pages that were stored only for a P/D transfer, and whose hold has ended while they were
        still being written. `tick` tries again to delete them.
        """
        self._backend = next(
            (each for each in write_backs if each.tier_client.tier is Tier.BACKEND), None
        )

    def attach(self, plugins: Plugins) -> None:
        """Register this object with the node as its `HoldPolicy`, and as the handler of the
        messages `CreateHold`, `RenewHold` and `ReleaseHold`.
        """
        plugins.set_hold_policy(self)
        plugins.add_message_handler(wire.CreateHold, self.create)
        plugins.add_message_handler(
            wire.RenewHold, lambda _client, hold, _send: self.renew(hold.name, hold.ttl_s)
        )
        plugins.add_message_handler(
            wire.ReleaseHold, lambda _client, hold, _send: self.release(hold.name)
        )

    def __len__(self) -> int:
        return len(self._holds)

    def create(self, client: object, request: wire.CreateHold, send: Send) -> None:
        """Create a hold, which exempts the requested pages from eviction until it is released or
        its TTL runs out. The pages need not have been saved yet. If the node has no room for
        another hold, reply with the error `POOL_FULL`.
        """
        wire.check(request)
        hold = _Hold(
            id=str(next(self._ids)),
            keys=b"".join(run.keys for run in request.runs),
            expires_at=self._clock() + request.ttl_s,
            is_in_transit=request.runs[0].owner.is_in_transit,
            request=request,
            client=client,
            send=send,
            undelivered=set(),
        )
        if not self._holds.has_room(more_entries=1, more_keys=hold.num_keys):
            self._memory.counts["promises_refused"] += 1
            send(wire.HoldDelivered(name=request.name, error=Reason.POOL_FULL))
            return
        keys = set(split_keys(hold.keys))
        if request.to_backend and self._backend is not None:
            hold.undelivered = keys
        self._by_name.setdefault(_without_holder(request.name), []).append(hold)
        for key in keys:
            self._by_key.setdefault(key, []).append(hold)
        self._holds.put(hold)
        if request.to_backend and self._backend is None:
            self._send_outcome(hold, Reason.NO_BACKEND)
        elif request.to_backend and self._backend is not None:
            for run in request.runs:
                rows = self._memory.present(run)
                self._backend.prioritize(rows[rows != NONE])

    def renew(self, name: str, ttl_s: float) -> None:
        """Make the holds with this name last for at least `ttl_s` from now."""
        for hold in self._find(name):
            self._holds.renew(hold, self._clock() + ttl_s)

    def release(self, name: str) -> None:
        """End the holds with this name, if there are any."""
        for hold in self._find(name):
            self._end(hold)

    def on_disconnect(self, client: object) -> None:
        for hold in self._holds:
            if hold.client is client and hold.is_in_transit:
                self._end(hold)

    def filter_arrivals(self, rows: Rows) -> Rows:
        """Of these newly stored pages, delete those that were meant only for a P/D transfer whose
        hold has already ended. Return the rows of the others.
        """
        if not len(rows) or not self._memory.is_in_transit(rows):
            return rows
        keys = split_keys(b"".join(pages.keys for pages in self._memory.pages(rows)))
        self._memory.discard(rows[[key not in self._by_key for key in keys]])
        return rows[[key in self._by_key for key in keys]]

    def tick(self) -> None:
        runs, self._to_discard = self._to_discard, []
        for run in runs:
            self._discard(run)
        if self._holds:
            for hold in self._holds.expired(self._clock()):
                self._memory.counts["promises_lapsed"] += 1
                self._end(hold)

    def is_awaited(self, key: bytes) -> bool:
        return any(key in hold.undelivered for hold in self._by_key.get(key, ()))

    def on_backend_write_ended(self, pages: PageRun, is_stored: bool) -> None:
        if not self._by_key and not pages.owner.is_in_transit:
            return
        for key in split_keys(pages.keys):
            if pages.owner.is_in_transit and key not in self._by_key and self._backend:
                # The page's last hold ended while the write was in flight.
                self._backend.remove(pages._replace(keys=key))
            for hold in [each for each in self._by_key.get(key, ()) if key in each.undelivered]:
                if not is_stored:
                    self._send_outcome(hold, Reason.SAVE_SHED)
                    continue
                hold.undelivered.remove(key)
                if not hold.undelivered:
                    self._send_outcome(hold, None)
                    if not hold.is_in_transit:
                        self._end(hold)

    def _find(self, name: str) -> list[_Hold]:
        """Return the holds with this name. A full name has two parts, separated by `HOLDER_MARK`:
        the first identifies the pages, and the second the API call that holds them. If `name` has
        only the first part, return the holds of the call that has the oldest hold on those pages.
        """
        holds = self._by_name.get(_without_holder(name), [])
        if holds and HOLDER_MARK not in name:
            name = holds[0].request.name
        return [hold for hold in holds if hold.request.name == name]

    def _send_outcome(self, hold: _Hold, error: Reason | None) -> None:
        """Send the hold's client a `HoldDelivered`, which reports that the pages have reached the
        backend, or the `error` that prevented it.

        It is sent only if the pages exist just for the transfer, as SGLang's do. An engine that
        holds ordinary pages does not wait for the outcome, and may not be reading from its
        connection.
        """
        if hold.is_in_transit:
            hold.send(wire.HoldDelivered(name=hold.request.name, error=error))

    def _end(self, hold: _Hold) -> None:
        request = hold.request
        _remove_from(self._by_name, [_without_holder(request.name)], hold)
        _remove_from(self._by_key, set(split_keys(hold.keys)), hold)
        self._holds.release(hold)
        if hold.is_in_transit:
            for run in request.runs:
                self._discard(run)
                if request.to_backend and self._backend is not None:
                    self._backend.remove(run)

    def _discard(self, run: PageRun) -> None:
        keys = b"".join(key for key in split_keys(run.keys) if key not in self._by_key)
        if not self._memory.discard(self._memory.rows(run._replace(keys=keys))):
            self._to_discard.append(run)


def _without_holder(name: str) -> str:
    return name.partition(HOLDER_MARK)[0]


def _remove_from(index: dict[KeyT, list[_Hold]], keys: Iterable[KeyT], hold: _Hold) -> None:
    for key in keys:
        index[key].remove(hold)
        if not index[key]:
            del index[key]
