"""The nodes that this process answers for: its own alone, or a fleet."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from ascend_store.admin.line import Line
from ascend_store.compat import timeout
from ascend_store.node.desk import rule_file
from ascend_store.node.desk.messages import Answer, Call, RefusalError
from ascend_store.settings import Settings
from ascend_store.v1 import admin_pb2 as pb

logger = logging.getLogger(__name__)

SPREAD_TIMEOUT_S = 5.0
_RECORD_TIMEOUT_S = 20.0
"""An fsync waits for the disk tier's own writes."""
_RECORD_INTERVAL_S = 0.25
_RETRY_S = 10.0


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
    """It also keeps the node's rule file up to date."""

    def __init__(self, name: str, settings: Settings, line: Line) -> None:
        self.name, self._settings, self._line = name, settings, line
        self._is_unrecorded, self._recording = asyncio.Event(), asyncio.Lock()
        if any(line.rules):
            self._is_unrecorded.set()
        line.rules.listeners.append(lambda _: self._is_unrecorded.set())
        self._recorder = asyncio.create_task(self._keep_recording())

    def names(self) -> list[str]:
        return [self.name]

    async def ask(self, call: Call, nodes: Sequence[str], timeout_s: float) -> Answers:
        check_names(nodes, self.names())
        try:
            async with timeout(timeout_s):
                return Answers({self.name: await self._line.call(call)}, [])
        except RefusalError as error:
            return Answers({self.name: Answer(code=error.code, error=str(error))}, [])
        except TimeoutError:
            return Answers({}, [silent(self.name, timeout_s)])

    async def spread(self, rules: Sequence[pb.Rule]) -> pb.Outcome:
        self._line.rules.merge(rules)
        try:
            async with timeout(_RECORD_TIMEOUT_S):
                await asyncio.shield(self._record())
        except OSError as error:
            raise RefusalError(
                "UNAVAILABLE",
                f"the change holds for now, but node {self.name} cannot record it: "
                f"{error.strerror or 'its disk does not answer'}",
            ) from None
        # Once the node has answered any call, it follows the rules that were sent before that.
        answers = await self.ask(Call(method="GetStatus"), (), SPREAD_TIMEOUT_S)
        return pb.Outcome(rules=rules, nodes=answers.by_node, unreached=answers.unreached)

    async def close(self) -> None:
        self._recorder.cancel()
        with suppress(OSError):
            await self._record()

    async def _keep_recording(self) -> None:
        """The node makes some rules itself, and the fleet brings others."""
        while await self._is_unrecorded.wait():
            try:
                await asyncio.shield(self._record())  # or `close` would write beside its thread
                await asyncio.sleep(_RECORD_INTERVAL_S)
            except OSError as error:
                logger.warning("cannot record the rules: %s", error)
                await asyncio.sleep(_RETRY_S)

    async def _record(self) -> None:
        async with self._recording:
            if self._is_unrecorded.is_set():
                self._is_unrecorded.clear()
                self._line.rules.forget_lapsed()
                try:
                    await asyncio.to_thread(rule_file.save, self._settings, list(self._line.rules))
                except OSError:
                    self._is_unrecorded.set()
                    raise


def check_names(names: Sequence[str], known: Sequence[str]) -> None:
    for name in set(names).difference(known):
        some = ", ".join(known[:10]) + ", ..." * (len(known) > 10)
        raise RefusalError("NOT_FOUND", f"there is no node {name[:300]!r}, only {some}")


def silent(node: str, timeout_s: float) -> pb.Unreached:
    return pb.Unreached(node=node, error=f"it did not answer within {timeout_s:.3g} s")


async def join(name: str, settings: Settings, line: Line) -> Nodes:
    alone = Alone(name, settings, line)
    if not settings.fleet:
        return alone
    from ascend_store.admin.fleet import Fleet  # it needs the package redis

    return Fleet(alone, settings, line)
