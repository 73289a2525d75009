"""The admin process's connection to its node, and its replica of the node's rules."""

import asyncio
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
from ascend_store.admin.rule_sync import RuleSync
from ascend_store.ipc.channel import Channel
from ascend_store.ipc.pending_calls import PendingCalls
from ascend_store.protocol.wire import MAX_MESSAGE_BYTES, Message
from ascend_store.rules.store import RuleStore

_MAX_CALL_BYTES = MAX_MESSAGE_BYTES * 3 // 4  # The rest is for the prompts' namespace info.


class NodeClient:
    """The admin process's connection to its node, over which it sends calls and rules.

    `rules` is this process's replica of the node's rules. A rule that is merged into it reaches the
    node before any call that is sent afterwards.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.rules = RuleStore()
        self.ended = asyncio.Event()
        self.faults: dict[str, list[str]] = {}
        """For each process ("node" or "admin"), its reports of files that were deleted and cannot
        be restored.
        """
        self._loop = asyncio.get_running_loop()
        self._channel: Channel[ToAdmin] = Channel(sock, msgspec.msgpack.Decoder(ToAdmin))
        self._start: StartAdmin | None = None
        self._has_rules = asyncio.Event()
        self._pending: PendingCalls[asyncio.Future[HandlerReply]] = PendingCalls()
        self._status: dict[str, Any] = {}
        self._is_listening = False
        self._rule_sync = RuleSync(self.rules, self.send)
        self._loop.add_reader(sock, self._on_readable)

    async def started(self) -> StartAdmin | None:
        """Wait for the node's settings and rules. Return None if the node has already ended."""
        await self._has_rules.wait()
        return None if self.ended.is_set() else self._start

    async def call(self, call: HandlerCall) -> HandlerReply:
        """Send a call to the node and return the reply, or raise `RpcError` if the call failed.

        There is no timeout. To impose one, cancel the awaiting task, which also cancels the call on
        the node.
        """
        size = len(call.request) + sum(len(prompt.hashes) for prompt in call.prompts)
        if size > _MAX_CALL_BYTES:
            raise RpcError(
                "RESOURCE_EXHAUSTED",
                f"the limit is {_MAX_CALL_BYTES >> 20} MiB of hashes over all the namespaces "
                "that match the prompt; name one namespace",
            )
        future: asyncio.Future[HandlerReply] = self._loop.create_future()
        call_id = self._pending.add(future)
        self.send(msgspec.structs.replace(call, id=call_id))
        try:
            reply = await future
        except asyncio.CancelledError:
            self.send(CancelCall(id=call_id))
            raise
        finally:
            self._pending.pop(call_id)
        if reply.code:
            raise RpcError(reply.code, reply.error)
        return reply

    def update_status(self, is_listening: bool = False, **status: object) -> None:
        """Send these fields to the node, which includes them in its status.

        Until some call passes `is_listening=True`, the fields are only collected and not sent.
        """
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

    def _on_readable(self) -> None:
        self._channel.fill()
        for message in self._channel.take():
            match message:
                case StartAdmin():
                    self._start = message
                case NodeFaults():
                    self.faults["node"] = message.faults
                case HandlerReply():
                    future = self._pending.get(message.id)
                    if future and not future.done():
                        future.set_result(message)
                case RulesChanged():
                    self._rule_sync.on_rules_changed(message)
                    if message.is_current:
                        self._has_rules.set()
        if self._channel.ended:
            self._loop.remove_reader(self._channel.sock)
            self.ended.set()
            self._has_rules.set()
