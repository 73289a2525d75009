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
"""A rank counts as stalled once it has left a request from the node unanswered for this long. The
node sends it further requests only if no other rank can take them.
"""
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
    """Tracks the ranks that are connected to the node and use direct transfer.

    It stores each rank's latest status, and sends every rank the maximum age of pages. It also
    chooses a rank to read or write the backend's metadata on the node's behalf (a *proxy request*).
    """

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
        """Store the status that a rank has reported. On its first report, send the rank each
        namespace's maximum age, so that it can refuse to load expired pages.
        """
        if client not in self._ranks:
            send(self._max_age_update())
        rank = self._ranks.setdefault(client, _Rank(pid, send, status, PendingCalls(self._ids)))
        rank.status = status

    def disconnect(self, client: Hashable) -> None:
        """Forget a rank whose connection has closed. Each request that the node sent it and that is
        still unanswered gets an error as its reply.
        """
        if (rank := self._ranks.pop(client, None)) is not None:
            for on_reply in rank.pending.pop_all():
                on_reply(wire.ProxyReply(error="the rank disconnected before it replied"))

    def can_load(self, engine: str) -> bool:
        """Return whether all of an engine's ranks reach the backend, as a load requires."""
        return all(status.state == "up" for status in self._statuses_of(engine))

    def bytes_per_s(self, engine: str) -> float:
        """Return the speed at which an engine's slowest rank gets pages from the backend, or
        infinity if no rank has reported a speed. The slowest rank decides how long a load takes.
        """
        return min(
            (status.get_bytes_per_s or inf for status in self._statuses_of(engine)), default=inf
        )

    @property
    def can_exchange(self) -> bool:
        """Whether some rank is ready to read or write the backend's metadata for the node at once:
        it reaches the backend, and has not stalled on an earlier request.
        """
        return self._choose_rank() is not None

    @property
    def can_be_asked(self) -> bool:
        """Whether some rank can be sent a request to read or write the backend's metadata for the
        node. Unlike `can_exchange`, this includes a rank that has stalled on an earlier request.
        """
        return self._choose_rank(allow_stalled=True) is not None

    @property
    def can_run_slot_calls(self) -> bool:
        """Whether some rank is ready to read or write, for the node, the backend's table of the
        nodes that use it (the roster).
        """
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
        """Have a rank merge the entries `ours` into the backend's layout directory under `key`, and
        read that directory back. Call this only if `can_be_asked` is true.

        `on_entries` receives the directory's entries, or None if the call fails.
        """
        request = wire.ProxyLayoutExchange(
            directory=key, layout_entries=(*ours.items(),), superseded=(*superseded,)
        )
        self.send_proxy_request(
            request, lambda reply: on_entries(None if reply.error else dict(reply.layout_entries))
        )

    def run_slot_call(self, call: SlotCall, on_records: OnRecords) -> None:
        """Have a rank read or write the backend's table of the nodes that use it (the roster). Call
        this only if `can_run_slot_calls` is true.

        `on_records` receives the records that were read, or None if the call fails.
        """
        request = wire.ProxySlotCall(call=call)
        self.send_proxy_request(
            request, lambda reply: on_records(None if reply.error else reply.records)
        )

    def send_proxy_request(self, request: wire.ProxyRequest, on_reply: OnProxyReply) -> None:
        """Ask the least busy rank to access the backend on the node's behalf. Call this only if
        `can_be_asked` is true.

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
        """Return the message that gives the ranks each namespace's maximum age, and the time before
        which its pages are invalid. A rank needs these because it loads pages without the node.
        """
        return wire.MaxAgeUpdate(max_age_s=self._rules.max_ages_s(), valid_since=self._valid_since)

    def _send_max_ages(self) -> None:
        if self._ranks:
            update = self._max_age_update()
            for rank in list(self._ranks.values()):
                rank.send(update)

    def _statuses_of(self, engine: str) -> list[wire.DirectRankStatus]:
        return [rank.status for rank in self._ranks.values() if rank.status.engine == engine]

    def _choose_rank(self, allow_stalled: bool = False, for_slots: bool = False) -> _Rank | None:
        """Return the rank with the fewest unanswered requests among those that can access the
        backend on the node's behalf, or None if none can.

        `allow_stalled` includes ranks that are slow to reply. `for_slots` requires a rank that
        supports calls on the roster's table.
        """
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
