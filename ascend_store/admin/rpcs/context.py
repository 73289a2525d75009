"""The interface of an RPC's coroutine, and the context through which it asks the nodes."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from math import inf
from typing import Any, NamedTuple, TypeVar, cast

from google.protobuf.message import Message

from ascend_store.admin.messages import HandlerCall, RpcError
from ascend_store.admin.nodes import NodeReplies, Nodes
from ascend_store.core.namespace import HashedPrompt
from ascend_store.rules.store import RuleStore
from ascend_store.settings import Settings
from ascend_store.v1 import admin_pb2 as pb

M = TypeVar("M", bound=Message)

WAIT_S = 5.0
"""The default time to wait for a node's reply."""
_SHARE_OF_DEADLINE = 0.8  # The rest is for reporting which nodes did not answer.


class Caller(NamedTuple):
    author: str = ""
    deadline_s: float = inf
    """The seconds that were left when the call arrived. After them its coroutine is cancelled."""


Rpc = Callable[[Any, Caller], Awaitable[Message] | AsyncIterator[Message]]
"""Takes the API's request and produces its response or stream. It fails with `RpcError`."""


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
        """Send a request to `nodes`, or else to the request's `node`, or else to all nodes.

        This clears the request's prompt, except for `request_id`, so that no token leaves this
        process. A node that refuses is listed as `unreached`. If all refuse, the call fails.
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
        """Call `ask`, and merge the replies into one response, in the order of the nodes' names."""
        answers, unreached = await self.ask(request, caller, prompts, nodes, wait_s)
        whole = response.FromString(b"".join(answer.response for answer in answers.values()))
        if unreached:
            if "unreached" not in whole.DESCRIPTOR.fields_by_name:
                raise RpcError("UNAVAILABLE", f"node {unreached[0].node}: {unreached[0].error}")
            cast(Any, whole).unreached.extend(unreached)
        return whole


RpcModule = Callable[[RpcContext], dict[str, Rpc]]
"""Returns some of the API's RPCs by method name. `service/admin_main.py` lists all such modules."""
