"""The node's view of the ranks that use direct transfer.

Such a rank moves its pages to and from the backend itself. The node's own client may then be unable
to move any data, so a rank reads and writes the backend's metadata on the node's behalf. The
node's messages that start such calls are *proxy requests*.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import msgspec

from ascend_store.core.pages import LayoutEntry
from ascend_store.ipc.pending_calls import PendingCalls
from ascend_store.protocol import wire
from ascend_store.protocol.slot_call import OnRecords, SlotCall
from ascend_store.rules.model import RuleObserver, Rules
from ascend_store.storage.layout_directory import NUM_SLOTS, DirectoryEntries, OnEntries

_STALLED_S = 1.0
"""A rank whose oldest request has been pending for this long is used only as a last resort."""
_MAX_PENDING_REQUESTS = 64
_MAX_NAMESPACES = 1024
_INTERNAL_FIELDS = ("id", "takes_slot_calls")

OnProxyReply = Callable[[wire.ProxyReply], None]


@dataclass(eq=False)
class _Rank:
    pid: int
    send: Callable[[wire.Reply], None]
    status: wire.DirectRankStatus
    pending: PendingCalls[OnProxyReply]


class DirectRankRegistry(RuleObserver):
    """Tracks each rank's status, sends it the maximum ages, and routes proxy requests."""

    def __init__(self, rules: Rules, clock: Callable[[], float]) -> None:
        self._rules = rules
        self._clock = clock
        self._ranks: dict[Hashable, _Rank] = {}
        self._ids = itertools.count(1)
        self._valid_since: dict[str, float] = {}
        rules.add_observer(self)

    def __len__(self) -> int:
        return len(self._ranks)

    def on_status(
        self,
        client: Hashable,
        pid: int,
        send: Callable[[wire.Reply], None],
        status: wire.DirectRankStatus,
    ) -> None:
        """Record a rank's status. A rank that is new is sent the maximum ages."""
        if client not in self._ranks:
            send(self._max_age_update())
        rank = self._ranks.setdefault(client, _Rank(pid, send, status, PendingCalls(self._ids)))
        rank.status = status

    def disconnect(self, client: Hashable) -> None:
        """Forget a rank, and fail the proxy requests that it has not answered."""
        if (rank := self._ranks.pop(client, None)) is not None:
            for on_reply in rank.pending.pop_all():
                on_reply(wire.ProxyReply(error="the rank disconnected before it replied"))

    def can_load(self, engine: str) -> bool:
        """Return whether all of an engine's ranks reach the backend, as a load requires."""
        return all(status.state == "up" for status in self._statuses_of(engine))

    def bytes_per_s(self, engine: str) -> float:
        """Return the speed of an engine's slowest rank, which decides how long a load takes."""
        return min(
            (status.get_bytes_per_s or inf for status in self._statuses_of(engine)), default=inf
        )

    @property
    def can_exchange(self) -> bool:
        """Whether a rank can take a proxy request without delay."""
        return self._choose_rank() is not None

    @property
    def can_be_asked(self) -> bool:
        """Whether a rank can take a proxy request, if need be behind one that has stalled."""
        return self._choose_rank(allow_stalled=True) is not None

    @property
    def can_run_slot_calls(self) -> bool:
        """Whether a rank can take a call on the roster's table without delay."""
        return self._choose_rank(for_slots=True) is not None

    def set_valid_since(self, namespace: str, unix_time: float) -> None:
        """Stop the ranks from loading a namespace's pages that were saved before this time."""
        before = self._valid_since.pop(namespace, -inf)
        if unix_time > -inf:
            self._valid_since[namespace] = unix_time
        if len(self._valid_since) > _MAX_NAMESPACES:  # A later lookup restores a dropped entry.
            del self._valid_since[next(iter(self._valid_since))]
        if unix_time != before:
            self._send_max_ages()

    def exchange(
        self,
        key: bytes,
        ours: DirectoryEntries,
        on_entries: OnEntries,
        superseded: Sequence[LayoutEntry] = (),
    ) -> None:
        """Have a rank do what `TierClient.exchange` does. This needs `can_be_asked`."""
        request = wire.ProxyLayoutExchange(
            directory=key, layout_entries=(*ours.items(),), superseded=(*superseded,)
        )
        self.send_proxy_request(
            request, lambda reply: on_entries(None if reply.error else dict(reply.layout_entries))
        )

    def run_slot_call(self, call: SlotCall, on_records: OnRecords) -> None:
        """Have a rank do what `TierClient.run_slot_call` does. This needs `can_run_slot_calls`."""
        request = wire.ProxySlotCall(call=call)
        self.send_proxy_request(
            request, lambda reply: on_records(None if reply.error else reply.records)
        )

    def send_proxy_request(self, request: wire.ProxyRequest, on_reply: OnProxyReply) -> None:
        """Send a proxy request to the least busy rank. This needs `can_be_asked`.

        `on_reply` is called once, when the rank replies or disconnects. There is no deadline.
        """
        for_slots = isinstance(request, wire.ProxySlotCall)
        rank = self._choose_rank(for_slots=for_slots) or self._choose_rank(allow_stalled=True)
        assert rank is not None
        request.id = rank.pending.add(on_reply, self._clock())
        rank.send(request)

    def on_proxy_reply(self, client: Hashable, reply: wire.ProxyReply) -> None:
        """Pass a rank's reply to the request's callback. Raise `ProtocolError` if it is invalid."""
        rank = self._ranks.get(client)
        on_reply = None if rank is None else rank.pending.get(reply.id)
        if rank is None or on_reply is None or len(reply.layout_entries) > 2 * NUM_SLOTS:
            raise wire.ProtocolError("an unrequested or oversized proxy reply")
        for entry, _ in reply.layout_entries:
            if not all(0 <= count <= wire.MAX_SHARDS for count in entry.num_shards):
                raise wire.ProtocolError("a malformed layout")
        rank.pending.pop(reply.id)
        on_reply(reply)

    def on_max_age_changed(self, namespace: str) -> None:
        self._send_max_ages()

    def status(self) -> list[dict[str, Any]]:
        """Return each rank's entry in the node's status."""
        return [
            {"pid": rank.pid}
            | {
                name: value
                for name, value in msgspec.structs.asdict(rank.status).items()
                if name not in _INTERNAL_FIELDS
            }
            for rank in self._ranks.values()
        ]

    def _max_age_update(self) -> wire.MaxAgeUpdate:
        """Return the maximum ages as a message. A rank checks each fetched page's age."""
        return wire.MaxAgeUpdate(max_age_s=self._rules.max_ages_s(), valid_since=self._valid_since)

    def _send_max_ages(self) -> None:
        if self._ranks:
            update = self._max_age_update()
            for rank in list(self._ranks.values()):
                rank.send(update)

    def _statuses_of(self, engine: str) -> list[wire.DirectRankStatus]:
        return [rank.status for rank in self._ranks.values() if rank.status.engine == engine]

    def _choose_rank(self, allow_stalled: bool = False, for_slots: bool = False) -> _Rank | None:
        """Return the least busy rank that can take a proxy request, or None."""
        since = -inf if allow_stalled else self._clock() - _STALLED_S
        candidates = [
            rank
            for rank in self._ranks.values()
            if rank.status.state == "up"
            and (rank.status.supports_slot_calls or not for_slots)
            and len(rank.pending) < _MAX_PENDING_REQUESTS
            and rank.pending.oldest_sent_at() > since
        ]
        return min(candidates, key=lambda rank: len(rank.pending), default=None)
