"""The nodes that this process answers for: its own alone, or a fleet."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ascend_store.admin.messages import HandlerCall, HandlerReply, RpcError
from ascend_store.admin.node_client import NodeClient
from ascend_store.compat import timeout
from ascend_store.rules.recorder import RECORD_TIMEOUT_S
from ascend_store.v1 import admin_pb2 as pb

SPREAD_TIMEOUT_S = 5.0
_FORGET_INTERVAL_S = 10.0


class NodeReplies(NamedTuple):
    by_node: dict[str, HandlerReply]
    """The replies by node. A node that refused the call has a reply with `code` and `error`."""
    unreached: list[pb.Unreached]


class Nodes(Protocol):
    """The nodes that the RPCs ask. `SingleNode` and the fleet implement this interface."""

    name: str
    """The name of this process's own node."""

    def names(self) -> list[str]:
        """Return the sorted names of all known nodes."""

    async def ask(self, call: HandlerCall, nodes: Sequence[str], timeout_s: float) -> NodeReplies:
        """Send a call to `nodes`, or to all if it is empty. An unknown name raises `RpcError`."""

    async def replicate(self, rules: Sequence[pb.Rule]) -> pb.Outcome:
        """Apply rules on every node, and return which nodes have them.

        Raises `RpcError` if this node cannot write them to its state folder.
        """

    async def close(self) -> None: ...


class SingleNode:
    """The `Nodes` of a node that is in no fleet: only this process's own node."""

    def __init__(self, name: str, node_client: NodeClient) -> None:
        self.name, self._node_client = name, node_client
        self._forgetter = asyncio.create_task(self._forget_expired_rules())

    def names(self) -> list[str]:
        return [self.name]

    async def ask(self, call: HandlerCall, nodes: Sequence[str], timeout_s: float) -> NodeReplies:
        check_names(nodes, self.names())
        try:
            async with timeout(timeout_s):
                return NodeReplies({self.name: await self._node_client.call(call)}, [])
        except RpcError as error:
            return NodeReplies({self.name: HandlerReply(code=error.code, error=str(error))}, [])
        except TimeoutError:
            return NodeReplies({}, [silent(self.name, timeout_s)])

    async def replicate(self, rules: Sequence[pb.Rule]) -> pb.Outcome:
        self._node_client.rules.merge(rules)
        # Once the node has answered any call, it follows the rules that were sent before that.
        answers = await self.ask(HandlerCall(method="GetStatus"), (), SPREAD_TIMEOUT_S)
        if answers.by_node:
            timeout_s = RECORD_TIMEOUT_S + SPREAD_TIMEOUT_S
            answers = await self.ask(HandlerCall(method="RecordRules"), (), timeout_s)
        for answer in answers.by_node.values():
            if answer.code:
                raise RpcError(answer.code, answer.error)
        return pb.Outcome(rules=rules, nodes=answers.by_node, unreached=answers.unreached)

    async def close(self) -> None:
        self._forgetter.cancel()

    async def _forget_expired_rules(self) -> None:
        while True:
            await asyncio.sleep(_FORGET_INTERVAL_S)
            self._node_client.rules.forget_expired()


def check_names(names: Sequence[str], known: Sequence[str]) -> None:
    """Raise `RpcError` if one of the node names is not known."""
    for name in set(names).difference(known):
        some = ", ".join(known[:10]) + (", ..." if len(known) > 10 else "")
        raise RpcError("NOT_FOUND", f"there is no node {name[:300]!r}, only {some}")


def silent(node: str, timeout_s: float) -> pb.Unreached:
    """Return the report of a node that did not answer in time."""
    return pb.Unreached(node=node, error=f"it did not answer within {timeout_s:.3g} s")
