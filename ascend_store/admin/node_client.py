"""The admin process's line to its node, and its copy of the node's rules."""

import asyncio
import itertools
import socket
from typing import Any

import msgspec

from ascend_store.admin.messages import (
    AdminStatus,
    CancelCall,
    HandlerCall,
    HandlerReply,
    NodeFaults,
    RpcError,
    RulesChanged,
    StartAdmin,
    ToAdmin,
)
from ascend_store.ipc.channel import Channel
from ascend_store.protocol.wire import MAX_MESSAGE_BYTES, Message
from ascend_store.rules.store import RuleStore
from ascend_store.v1 import admin_pb2 as pb

_MAX_CALL_BYTES = MAX_MESSAGE_BYTES * 3 // 4  # the rest is for the prompts' profiles


class NodeClient:
    """A rule that is merged into `rules` reaches the node before any later call does."""

    def __init__(self, sock: socket.socket) -> None:
        self.rules = RuleStore()
        self.ended = asyncio.Event()
        self.faults: dict[str, list[str]] = {}
        """What is deleted and cannot be restored, by who has found it. Any fails the probes."""
        self._loop = asyncio.get_running_loop()
        self._channel: Channel[ToAdmin] = Channel(sock, msgspec.msgpack.Decoder(ToAdmin))
        self._start: StartAdmin | None = None
        self._has_rules = asyncio.Event()
        self._answers: dict[int, asyncio.Future[HandlerReply]] = {}
        self._ids = itertools.count(1)
        self._status: dict[str, Any] = {}
        self._is_hearing = self._is_listening = False
        self.rules.listeners.append(self._tell)
        self._loop.add_reader(sock, self._hear)

    async def started(self) -> StartAdmin | None:
        """None if the node has ended already."""
        await self._has_rules.wait()
        return None if self.ended.is_set() else self._start

    async def call(self, call: HandlerCall) -> HandlerReply:
        """Raises the node's `RpcError`. It has no deadline of its own: cancel it."""
        size = len(call.request) + sum(len(prompt.hashes) for prompt in call.prompts)
        if size > _MAX_CALL_BYTES:
            raise RpcError(
                "RESOURCE_EXHAUSTED",
                f"the limit is {_MAX_CALL_BYTES >> 20} MiB of hashes over all the namespaces "
                "that a prompt may mean; name one",
            )
        call_id = next(self._ids)
        self._answers[call_id] = self._loop.create_future()
        self.send(msgspec.structs.replace(call, id=call_id))
        try:
            reply = await self._answers[call_id]
        except asyncio.CancelledError:
            self.send(CancelCall(id=call_id))
            raise
        finally:
            del self._answers[call_id]
        if reply.code:
            raise RpcError(reply.code, reply.error)
        return reply

    def say(self, is_listening: bool = False, **status: object) -> None:
        """Add to the node's status. It shows nothing until the API `is_listening`."""
        self._status |= status
        self._is_listening |= is_listening
        if self._is_listening:
            self.send(AdminStatus(status=self._status))

    def send(self, message: Message) -> None:
        self._channel.send(message)
        if self._channel.backlog:
            self._loop.add_writer(self._channel.sock, self._flush)

    def _flush(self) -> None:
        self._channel.flush()
        if not self._channel.backlog:
            self._loop.remove_writer(self._channel.sock)

    def _tell(self, rule: pb.Rule) -> None:
        if not self._is_hearing:
            self.send(RulesChanged(rules=[rule.SerializeToString()]))

    def _hear(self) -> None:
        self._channel.fill()
        for message in self._channel.take():
            match message:
                case StartAdmin():
                    self._start = message
                case NodeFaults():
                    self.faults["node"] = message.faults
                case HandlerReply():
                    if (answer := self._answers.get(message.id)) and not answer.done():
                        answer.set_result(message)
                case RulesChanged():
                    self._is_hearing = True
                    try:
                        self.rules.merge(map(pb.Rule.FromString, message.rules))
                    finally:
                        self._is_hearing = False
                    if message.is_current:
                        self._has_rules.set()
        if self._channel.ended:
            self._loop.remove_reader(self._channel.sock)
            self.ended.set()
            self._has_rules.set()
