"""Spreads one tier's calls over several child processes.

More threads do not help a library that has one I/O thread or holds the GIL. More processes do.
"""

import signal
from collections.abc import Callable
from dataclasses import dataclass, field

from ascend_store.backend.driver import Lanes
from ascend_store.ipc.child_process import ChildHandle, OnMessage
from ascend_store.ipc.supervised_process import Spawn
from ascend_store.node.tiers.child_messages import FromTier, TierCall, TierOp, TierReply, TierState
from ascend_store.protocol.wire import Message


@dataclass(eq=False)
class _Member:
    process: ChildHandle
    is_connected: bool = False
    calls: dict[int, TierOp] = field(default_factory=dict)
    """The kind of each call that the process has not answered yet, by the call's id."""


class ChildGroup:
    """The child processes of one tier, which a `TierClient` treats as a single child. They start
    together, and the client kills all of them if one fails.

    A `GET` or a `PUT` goes to the connected process with the fewest such calls in flight. The first
    process gets all other calls, and the group counts as connected once that process is.
    """

    def __init__(
        self, spawn: Spawn, lanes: Lanes, clock: Callable[[], float], on_message: OnMessage
    ) -> None:
        self._clock = clock
        self._on_message = on_message
        self._num_processes = {
            TierOp.GET: lanes.num_get_processes,
            TierOp.PUT: lanes.num_put_processes,
        }
        self._members: list[_Member] = []
        try:
            for _ in range(max(self._num_processes.values())):
                self._members.append(_Member(spawn(self._on_member_message)))
        except OSError:
            self.end()
            raise
        self.pid = self._members[0].process.pid

    @property
    def has_exited(self) -> bool:
        return all(member.process.has_exited for member in self._members)

    def send(self, message: Message) -> None:
        if not isinstance(message, TierCall):
            for member in self._members:
                member.process.send(message)
            return
        first, *others = self._members[: self._num_processes.get(message.op, 1)]
        member = min(
            (first, *(other for other in others if other.is_connected)),
            key=lambda each: (list(each.calls.values()).count(message.op), len(each.calls)),
        )
        member.calls[message.id] = message.op
        member.process.send(message)

    def end(self, signal_number: int = signal.SIGKILL) -> None:
        for member in self._members:
            member.process.end(signal_number)

    def wait(self, timeout_s: float) -> None:
        deadline = self._clock() + timeout_s
        for member in self._members:
            member.process.wait(max(0.0, deadline - self._clock()))

    def _on_member_message(self, process: ChildHandle, message: FromTier) -> None:
        member = next(each for each in self._members if each.process is process)
        if isinstance(message, TierReply):
            del member.calls[message.id]
        elif isinstance(message, TierState):
            member.is_connected = True
            if member is not self._members[0]:
                return
        self._on_message(self, message)
