"""The nodes that an admin process can reach: only its own node, or a whole fleet."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ascend_store.admin.messages import HandlerCall, HandlerReply, RpcError
from ascend_store.admin.node_client import NodeClient
from ascend_store.compat import timeout
from ascend_store.rules.recorder import RECORD_TIMEOUT_S
from ascend_store.v1 import admin_pb2 as pb

REPLICATE_TIMEOUT_S = 5.0
_FORGET_INTERVAL_S = 10.0


class NodeReplies(NamedTuple):
    by_node: dict[str, HandlerReply]
    """The replies by node. A node that refused the call has a reply with `code` and `error`."""
    unreached: list[pb.Unreached]


class Nodes(Protocol):
    """How an RPC reaches the nodes. `SingleNode` and the fleet implement this interface."""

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
    """Implements `Nodes` for a node that is not in a fleet."""

    def __init__(self, name: str, node_client: NodeClient) -> None:
        self.name, self._node_client = name, node_client
        self._cleanup_task = asyncio.create_task(self._forget_expired_rules())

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
            return NodeReplies({}, [timed_out(self.name, timeout_s)])

    async def replicate(self, rules: Sequence[pb.Rule]) -> pb.Outcome:
        self._node_client.rules.merge(rules)
        # A reply to any call proves that the node has applied the rules sent before that call.
        replies = await self.ask(HandlerCall(method="GetStatus"), (), REPLICATE_TIMEOUT_S)
        if replies.by_node:
            timeout_s = RECORD_TIMEOUT_S + REPLICATE_TIMEOUT_S
            replies = await self.ask(HandlerCall(method="RecordRules"), (), timeout_s)
        for reply in replies.by_node.values():
            if reply.code:
                raise RpcError(reply.code, reply.error)
        return pb.Outcome(rules=rules, nodes=replies.by_node, unreached=replies.unreached)

    async def close(self) -> None:
        self._cleanup_task.cancel()

    async def _forget_expired_rules(self) -> None:
        while True:
            await asyncio.sleep(_FORGET_INTERVAL_S)
            self._node_client.rules.forget_expired()


def check_names(names: Sequence[str], known: Sequence[str]) -> None:
    """Raise `RpcError` if one of the node names is not known."""
    for name in set(names).difference(known):
        shown = ", ".join(known[:10]) + (", ..." if len(known) > 10 else "")
        raise RpcError("NOT_FOUND", f"there is no node {name[:300]!r}, only {shown}")


def timed_out(node: str, timeout_s: float) -> pb.Unreached:
    """Return the report of a node that did not answer in time."""
    return pb.Unreached(node=node, error=f"it did not answer within {timeout_s:.3g} s")
