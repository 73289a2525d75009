"""Sends admin calls between nodes over Redis pub/sub, so that no node needs another's address."""

import asyncio
import logging
import secrets
import time
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from math import inf
from typing import Any

import msgspec
from redis import RedisError

from ascend_store.admin.messages import HandlerCall, HandlerReply, RpcError, RulesChanged
from ascend_store.admin.node_client import NodeClient
from ascend_store.admin.nodes import (
    REPLICATE_TIMEOUT_S,
    NodeReplies,
    SingleNode,
    check_names,
    timed_out,
)
from ascend_store.compat import timeout
from ascend_store.core.backend import one_line
from ascend_store.features.fleet.membership import membership
from ascend_store.features.fleet.registry import TIMEOUT_S, FleetRegistry, adopt, connect
from ascend_store.node.invalidation.membership import RENEW_S
from ascend_store.rules.store import member_rule_name
from ascend_store.settings import Settings
from ascend_store.v1 import admin_pb2 as pb
from ascend_store_redis.url import parse_url

logger = logging.getLogger(__name__)

_HEARTBEAT_S = 1.0
_SILENT_S = 6.0
"""An admin call to the fleet does not wait for a node whose last heartbeat is older than this. It
reports that node as unreached.
"""
_LIST_EVERY_BEATS = 10
_APPLY_RULES = "FollowRules"
_REDIS_ERRORS = (RedisError, OSError)


class _Request(msgspec.Struct, tag="_Ask"):
    """An admin call that one node publishes through Redis for other nodes of its fleet to run. The
    msgspec tag is part of the wire format, and must not change.
    """

    id: bytes
    sender: str
    call: HandlerCall
    deadline: float
    """The time, by Redis's clock, at which the sender stops waiting for replies. A node that
    receives the call later, for example because it was suspended, does not run it.
    """


class _Reply(msgspec.Struct, tag="_Reply"):
    """One node's reply to the `_Request` with the same id."""

    id: bytes
    sender: str
    answer: HandlerReply


class _Notice(msgspec.Struct, tag="_Notice"):
    """A message through Redis that a node has joined or left the fleet, upon which the others read
    the list of nodes again. With `is_echo`, it is instead a message that a node sends to itself, to
    test that its subscription works.
    """

    is_echo: bool = False


_decoder: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(_Request | _Reply | _Notice)


class Fleet:
    """Lets this node's admin API reach every node of its fleet, by implementing the `Nodes`
    interface over Redis pub/sub. It also runs the calls that the other nodes send to this one.
    """

    def __init__(self, own: SingleNode, settings: Settings, node_client: NodeClient) -> None:
        self.name, self._own, self._node_client = own.name, own, node_client
        self._url = parse_url(settings.fleet)
        self._client = connect(self._url)
        self._registry = FleetRegistry(self._client, self._url.db, self.name, node_client.rules)
        self._replies: dict[bytes, asyncio.Queue[_Reply]] = {}
        self._answer_tasks: set[asyncio.Task[None]] = set()
        self._echo = asyncio.Event()
        self._status: dict[str, object] = {}
        self._outage = "it is not connected yet"
        """Why the fleet's Redis cannot be reached, or an empty string while it can be."""
        self._is_current = False
        self._has_disk, self._renewed_at = bool(settings.disk), -inf
        self._report_state("connecting")
        self._runner = asyncio.create_task(self._run())

    def names(self) -> list[str]:
        return sorted({self.name, *self._registry.seen_at})

    async def ask(self, call: HandlerCall, nodes: Sequence[str], timeout_s: float) -> NodeReplies:
        if nodes and self.name not in nodes:
            return await self._ask_others(call, nodes, timeout_s)
        if len(nodes) == 1:
            return await self._own.ask(call, (), timeout_s)
        others, own = await asyncio.gather(
            self._ask_others(call, nodes, timeout_s), self._own.ask(call, (), timeout_s)
        )
        by_node = dict(sorted((own.by_node | others.by_node).items()))
        return NodeReplies(by_node, own.unreached + others.unreached)

    async def replicate(self, rules: Sequence[pb.Rule]) -> pb.Outcome:
        outcome = await self._own.replicate(rules)
        with suppress(*_REDIS_ERRORS):  # The next heartbeat tries again.
            if not self._outage:
                await self._registry.exchange_rules()
        call = HandlerCall(method=_APPLY_RULES, request=pb.Outcome(rules=rules).SerializeToString())
        answers = await self._ask_others(call, (), REPLICATE_TIMEOUT_S)
        outcome.unreached.extend(answers.unreached)
        for node, answer in answers.by_node.items():
            if answer.code:
                outcome.unreached.add(node=node, error=answer.error)
            else:
                outcome.nodes.append(node)
        outcome.nodes.sort()
        return outcome

    async def close(self) -> None:
        self._runner.cancel()
        await self._own.close()
        with suppress(*_REDIS_ERRORS):
            async with timeout(_HEARTBEAT_S):
                await self._registry.exchange_rules()  # The node may have ended its membership.
                await self._registry.leave()
                await self._publish("", _Notice())

    # Calls to other nodes

    async def _ask_others(
        self, call: HandlerCall, nodes: Sequence[str], timeout_s: float
    ) -> NodeReplies:
        by_node, outage = dict[str, HandlerReply](), self._outage
        deadline = self._registry.now() + timeout_s
        if not outage:
            try:
                async with timeout(timeout_s):
                    await self._registry.list_nodes()
                check_names(nodes, self.names())
                with suppress(TimeoutError):
                    async with timeout(deadline - self._registry.now()):
                        await self._collect_replies(call, nodes, deadline, by_node)
            except _REDIS_ERRORS as error:
                outage = _describe_error(error)
        absent = [name for name in nodes or self.names() if name not in (self.name, *by_node)]
        if outage:
            message = f"the fleet's Redis cannot be reached: {outage}"
            return NodeReplies(
                by_node, [pb.Unreached(node=n, error=message) for n in absent or [""]]
            )
        return NodeReplies(by_node, [self._unreached(name, timeout_s) for name in absent])

    async def _collect_replies(
        self,
        call: HandlerCall,
        nodes: Sequence[str],
        deadline: float,
        by_node: dict[str, HandlerReply],
    ) -> None:
        """Send an admin call through Redis to the nodes named in `nodes`, or to all other nodes if
        it is empty. Add each reply to `by_node` under its sender's name, and return when every live
        node has replied.
        """
        awaited = {name for name in nodes or self.names() if not self._silence_s(name)}
        if not (awaited := awaited - {self.name}):
            return
        request = _Request(secrets.token_bytes(16), self.name, call, deadline)
        self._replies[request.id] = asyncio.Queue()
        try:
            # PUBLISH returns the number of subscribers, so a node that has died is not awaited.
            if nodes:
                num_listening = sum([await self._publish(name, request) for name in awaited])
            else:
                num_listening = await self._publish("", request) - 1
            while len(by_node) < num_listening and not awaited <= by_node.keys():
                reply = await self._replies[request.id].get()
                by_node[reply.sender] = reply.answer
        finally:
            del self._replies[request.id]

    def _silence_s(self, name: str) -> float:
        """Return the seconds since the named node's last heartbeat if that is more than
        `_SILENT_S`, so that the node counts as unreachable. Otherwise return 0.
        """
        silence_s = self._registry.now() - self._registry.seen_at.get(name, 0)
        return silence_s if silence_s > _SILENT_S else 0

    def _unreached(self, name: str, timeout_s: float) -> pb.Unreached:
        if silence_s := self._silence_s(name):
            return pb.Unreached(node=name, error=f"it was last seen {silence_s:.0f} s ago")
        return timed_out(name, timeout_s)

    async def _publish(self, node: str, message: msgspec.Struct) -> int:
        packed = msgspec.msgpack.encode(message)
        return int(await self._client.publish(self._registry.channel(node), packed))

    # The subscription: heartbeats, and calls from other nodes

    async def _run(self) -> None:
        """Run this node's connection to the fleet's Redis until cancelled: listen for other nodes'
        messages, send heartbeats, and reconnect after any error.
        """
        while True:
            try:
                async with self._client.pubsub() as subscription:
                    await subscription.subscribe(*map(self._registry.channel, ("", self.name)))
                    await subscription.get_message(timeout=TIMEOUT_S)
                    await _until_one_fails(self._listen(subscription), self._send_heartbeats())
            except Exception as error:
                self._outage = _describe_error(error)
            self._report_state("down", self._outage)
            with suppress(*_REDIS_ERRORS):
                await self._client.connection_pool.disconnect()
            await asyncio.sleep(_HEARTBEAT_S / 2)

    async def _send_heartbeats(self) -> None:
        """Send a heartbeat every second. Raise if Redis or this node's subscription has failed."""
        registry, num_beats = self._registry, 0
        while True:
            if await registry.heartbeat():
                await self._publish("", _Notice())
            if not num_beats % _LIST_EVERY_BEATS:
                await registry.list_nodes()
            self._echo.clear()
            num_namesakes = await self._publish(self.name, _Notice(is_echo=True)) - 1
            async with timeout(TIMEOUT_S):
                await self._echo.wait()
            self._outage, num_beats = "", num_beats + 1
            await self._renew_membership()
            if not self._is_current and registry.is_settled:
                await registry.exchange_rules()
                self._is_current = True
                self._node_client.send(RulesChanged(rules=[], is_current=True))
            name_error = (
                "another node has this name: give each its own node_name" if num_namesakes else ""
            )
            self._report_state("up" if self._is_current else "connecting", name_error)
            await asyncio.sleep(_HEARTBEAT_S)

    async def _renew_membership(self) -> None:
        """Create or renew this node's membership of the fleet, which is the rule that makes an
        invalidation wait for this node. Do nothing if no renewal is due, or if the node has removed
        that rule itself.
        """
        rules, name = self._node_client.rules, member_rule_name(self.name)
        has_left = self._renewed_at > -inf and rules.removed_by(name) == self.name
        is_due = not self._has_disk and time.monotonic() > self._renewed_at + RENEW_S
        if not has_left and (is_due or self._renewed_at == -inf or not rules.get(name)):
            rules.merge([rules.dated(membership(self.name, self._has_disk, rules.clock()))])
            self._renewed_at = time.monotonic()
            await self._registry.exchange_rules()

    async def _listen(self, subscription: Any) -> None:
        while True:
            message = await subscription.get_message(
                ignore_subscribe_messages=True, timeout=_HEARTBEAT_S
            )
            try:
                decoded = message and _decoder.decode(message["data"])
            except ValueError:  # The message may be of a later release.
                continue
            match decoded:
                case _Notice(is_echo=True):
                    self._echo.set()
                case _Notice():
                    await self._registry.list_nodes()
                case _Reply() if decoded.id in self._replies:
                    self._replies[decoded.id].put_nowait(decoded)
                case _Request() if decoded.sender != self.name:
                    self._answer_tasks.add(
                        task := asyncio.create_task(self._handle_request(decoded))
                    )
                    task.add_done_callback(self._answer_tasks.discard)

    async def _handle_request(self, request: _Request) -> None:
        if (timeout_s := request.deadline - self._registry.now()) <= 0:
            return
        if request.call.method == _APPLY_RULES:
            answer = await self._apply_rules(pb.Outcome.FromString(request.call.request))
        else:
            answer = (await self._own.ask(request.call, (), timeout_s)).by_node.get(self.name)
        if answer is not None:
            with suppress(*_REDIS_ERRORS):
                await self._publish(request.sender, _Reply(request.id, self.name, answer))

    async def _apply_rules(self, change: pb.Outcome) -> HandlerReply | None:
        """Merge the rules that another node has sent into this node's rules, and have the local
        node process apply them. Return an empty reply on success, a reply with the error on
        failure, or None if that process does not respond.
        """
        adopt(self._node_client.rules, list(change.rules))
        try:
            return HandlerReply() if (await self._own.replicate(())).nodes else None
        except RpcError as error:
            return HandlerReply(code=error.code, error=str(error))

    def _report_state(self, state: str, error: str = "") -> None:
        """Show the state of the connection to the fleet's Redis in the node's status. Log only when
        an error begins or the connection comes up, and not at each attempt to reconnect.
        """
        label, before = self._url.label, self._status
        if error and not before.get("error"):
            logger.warning("the fleet (%s) is %s: %s", label, state, error)
        elif state == "up" != before.get("state"):
            logger.info("node %r is in the fleet (%s)", self.name, label)
        self._status = {"name": label, "state": state, "error": error, "nodes": len(self.names())}
        if self._status != before:
            self._node_client.update_status(fleet=self._status)


async def _until_one_fails(*loops: Coroutine[Any, Any, None]) -> None:
    """Run endless coroutines until one raises. Then cancel the others, and reraise."""
    tasks = [asyncio.create_task(each) for each in loops]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _describe_error(error: Exception) -> str:
    return "it does not answer" if isinstance(error, TimeoutError) else one_line(error)
