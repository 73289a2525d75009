"""What an RPC's coroutine is, and how it asks the nodes.

A module adds its RPCs with `def calls(context: Context) -> dict[str, Rpc]`.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from math import inf
from typing import Any, NamedTuple, TypeVar, cast

from google.protobuf.message import Message

from ascend_store.admin.messages import HandlerCall, RpcError
from ascend_store.admin.nodes import NodeReplies, Nodes
from ascend_store.core.namespace_info import HashedPrompt
from ascend_store.rules.store import RuleStore
from ascend_store.settings import Settings
from ascend_store.v1 import admin_pb2 as pb

M = TypeVar("M", bound=Message)

WAIT_S = 5.0
"""For a node's answer, unless a call says otherwise."""
_SHARE_OF_DEADLINE = 0.8  # the rest is for telling the caller who did not answer


class Caller(NamedTuple):
    author: str = ""
    deadline_s: float = inf
    """What was left of it when the call came. Then its coroutine is cancelled."""


Rpc = Callable[[Any, Caller], Awaitable[Message] | AsyncIterator[Message]]
"""Takes the API's request. Raises `RpcError`."""


class RpcContext(NamedTuple):
    settings: Settings
    rules: RuleStore
    nodes: Nodes

    async def ask(
        self,
        request: Message,
        caller: Caller,
        prompts: Sequence[HashedPrompt] = (),
        nodes: Sequence[str] = (),
        wait_s: float = WAIT_S,
    ) -> NodeReplies:
        """Ask `nodes`, or else the request's `node`, or else all. The request loses its prompt,
        but for the `request_id`. A node that refuses is `unreached`, unless all of them do.
        """
        fields = request.DESCRIPTOR.fields_by_name
        asked: Any = request
        if "prompt" in fields and asked.HasField("prompt"):
            asked.prompt.CopyFrom(pb.Prompt(request_id=asked.prompt.request_id))
        call = HandlerCall(
            method=request.DESCRIPTOR.name.removesuffix("Request"),
            request=request.SerializeToString(),
            prompts=prompts,
            author=caller.author,
        )
        if not nodes and "node" in fields and asked.node:
            nodes = [asked.node]
        timeout_s = min(wait_s, _SHARE_OF_DEADLINE * caller.deadline_s)
        answers, unreached = await self.nodes.ask(call, nodes, timeout_s)
        given = {}
        for node, answer in sorted(answers.items()):
            if not answer.code:
                given[node] = answer
            elif unreached or not all(other.code for other in answers.values()):
                unreached = [*unreached, pb.Unreached(node=node, error=answer.error)]
            else:
                raise RpcError(answer.code, answer.error)
        return NodeReplies(given, unreached)

    async def gather(
        self,
        request: Message,
        response: type[M],
        caller: Caller,
        prompts: Sequence[HashedPrompt] = (),
        nodes: Sequence[str] = (),
        wait_s: float = WAIT_S,
    ) -> M:
        """As `ask`. The nodes' lists are joined, in the order of their names."""
        answers, unreached = await self.ask(request, caller, prompts, nodes, wait_s)
        whole = response.FromString(b"".join(answer.response for answer in answers.values()))
        if unreached:
            if "unreached" not in whole.DESCRIPTOR.fields_by_name:
                raise RpcError("UNAVAILABLE", f"node {unreached[0].node}: {unreached[0].error}")
            cast(Any, whole).unreached.extend(unreached)
        return whole


RpcModule = Callable[[RpcContext], dict[str, Rpc]]
"""Returns some of the API's RPCs by method name. `service/admin_main.py` lists all such modules."""
