"""The nodes that this process answers for: its own alone, or a fleet."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ascend_store.admin.line import Line
from ascend_store.node.desk.messages import Answer, Call, RefusalError
from ascend_store.settings import Settings
from ascend_store.v1 import admin_pb2 as pb


class Answers(NamedTuple):
    by_node: dict[str, Answer]
    """A node that refused has its `code` and `error` here."""
    unreached: list[pb.Unreached]


class Nodes(Protocol):
    name: str
    """Of this process's own node."""

    def names(self) -> list[str]:
        """Of all that are known, in order."""

    async def ask(self, call: Call, nodes: Sequence[str], timeout_s: float) -> Answers:
        """With no `nodes`, ask all. Raises `RefusalError` for a name that is not known."""

    async def spread(self, rules: Sequence[pb.Rule]) -> pb.Outcome:
        """Make these the rules of every node, for good. Raises `RefusalError` if this node cannot
        record them.
        """

    async def close(self) -> None: ...


class Alone:
    def __init__(self, name: str, line: Line) -> None:
        self.name, self._line = name, line

    def names(self) -> list[str]:
        return [self.name]

    async def ask(self, call: Call, nodes: Sequence[str], timeout_s: float) -> Answers:
        try:
            return Answers({self.name: await self._line.call(call)}, [])
        except RefusalError as error:
            return Answers({self.name: Answer(code=error.code, error=str(error))}, [])

    async def spread(self, rules: Sequence[pb.Rule]) -> pb.Outcome:
        self._line.rules.merge(rules)
        return pb.Outcome(rules=rules, nodes=[self.name])

    async def close(self) -> None:
        pass


async def join(name: str, settings: Settings, line: Line) -> Nodes:
    return Alone(name, line)
