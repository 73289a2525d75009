"""Run the node's real server in this process, one turn at a time, so that failures have tracebacks.

The work of its child processes is done inline, over a backend that is a dict.
"""

import ctypes
import os
import socket
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import msgspec
import numpy as np

from ascend_store.admin.handlers.runner import HandlerRunner
from ascend_store.admin.messages import HandlerCall as AdminCall
from ascend_store.backend.driver import Lanes
from ascend_store.core.pages import Tier
from ascend_store.ipc.channel import Channel
from ascend_store.ipc.shared_memory import SharedMapping
from ascend_store.node.memory.region import MemoryRegion
from ascend_store.node.runtime import NodeRuntime
from ascend_store.node.tiers import child_calls, processes
from ascend_store.node.tiers.child_messages import TierCall, TierState
from ascend_store.protocol import wire
from ascend_store.service import node_assembly
from ascend_store.settings import Settings
from tests.support.fakes.backend import InMemory
from tests.support.nodes import eventually

CAPACITY_BYTES = 256 << 10
_decoder = msgspec.msgpack.Decoder(wire.Reply)


class _Child:
    pid, has_exited = 0, False

    def __init__(self, on_message):
        self.on_message, self.orders = on_message, [None]

    def send(self, order):
        if isinstance(order, TierCall):
            self.orders.append(order)

    def end(self, number=None):
        self.has_exited = True


class Node(ExitStack):
    def __init__(self, has_backend=True, eviction="learned"):
        super().__init__()
        self.backend, self._children, self._answers = InMemory(), [], []
        self._scratch = ctypes.create_string_buffer(child_calls.SCRATCH_BYTES)
        driver = SimpleNamespace(label="a dict", notes=(), needs_device=False, can_lend=False)
        driver.lanes = lambda _: Lanes()
        settings = Settings(eviction=eviction, max_keep=600, tier_timeout=600, node_name="node")
        plan = processes.NodeConfig(
            settings, {Tier.BACKEND: driver} if has_backend else {}, 1, "id"
        )
        idle, _ = map(self.enter_context, socket.socketpair())
        self._listener = SimpleNamespace(fileno=idle.fileno)
        runtime = NodeRuntime()
        runtime.spawn_tier_process = self._spawn
        options = node_assembly.AssemblyOptions(runtime, start_admin=self._start_admin)
        with mock.patch.object(MemoryRegion, "_touch"):
            self.server, self._admin = node_assembly.assemble_node(
                self._listener, CAPACITY_BYTES, False, plan, options
            )
        memory = self.server._region
        self.mapping = SharedMapping(memory.descriptor)
        self.callback(self._close)
        memory.ready_bytes = CAPACITY_BYTES
        self.settle()

    def connect(self):
        ours, theirs = socket.socketpair()
        self._listener.accept = lambda: (theirs, None)
        self.server._accept()
        self.callback(ours.close)
        self.callback(theirs.close)
        client = Client(self, ours)
        client.send(wire.Hello())
        return client

    def settle(self):
        while True:
            self.server.wake()  # Otherwise the server would block waiting for input.
            self.server.serve()
            work = [(child, order) for child in self._children for order in child.orders]
            if not work and not self._admin.runner.has_more:
                return
            for child, order in work:
                child.orders.remove(order)
                child.on_message(child, self._carry_out(order) if order else TierState(figures={}))

    def admin(self, method, request):
        """Run an admin handler, and return its reply."""
        call = AdminCall(id=1, method=method, request=request.SerializeToString())
        self._admin.runner.submit(call)
        return eventually(lambda: self.settle() or (self._answers and self._answers.pop()))

    def _carry_out(self, call):
        assert all(0 <= at <= CAPACITY_BYTES - call.shape.size_bytes for at in call.offsets)
        call = msgspec.msgpack.decode(msgspec.msgpack.encode(call), type=TierCall)
        return child_calls.run(
            self.backend, self.mapping.address, call, ctypes.addressof(self._scratch)
        )

    def _spawn(self, loop, start, descriptor, on_message):
        self._children.append(_Child(on_message))
        return self._children[-1]

    def _start_admin(self, settings, loop, rules, handlers, is_required):
        runner = HandlerRunner(handlers, self._answers.append)
        return SimpleNamespace(runner=runner, tick=runner.advance, status={})

    def _close(self):
        self.mapping.close()
        os.close(self.server._wake.descriptor)
        self.server.loop._selector.close()
        os.close(self.server._region.descriptor)


class Client:
    def __init__(self, node, sock):
        self.node, self.channel, self.replies = node, Channel(sock, _decoder), []

    def send(self, message):
        """Send a message or a message's body. Return the replies received since the last call."""
        body = message if isinstance(message, bytes) else msgspec.msgpack.encode(message)
        return self.send_raw(len(body).to_bytes(4, "little") + body)

    def send_raw(self, data):
        self.channel._unsent += data
        while self.channel.flush():
            self.node.settle()
        while self.channel.fill():
            self.node.settle()
        replies = list(self.channel.take())
        self.replies += replies
        return replies

    def close(self):
        self.channel.close()
        self.node.settle()

    def save(self, pages, content):
        """Save the pages, and return False if the node refused."""
        shards = list(range(len(pages.shape.sizes)))
        return self._copy(
            pages, lambda rest: wire.WriteLeaseRequest(pages=rest, shards=shards), content, True
        )

    def load(self, pages, content):
        """Load the pages, and return False if the node refused. A wrong byte fails the test."""
        return self._copy(
            pages, lambda rest: wire.ReadLeaseRequest(runs=[rest], wait_s=60.0), content, False
        )

    def _copy(self, pages, request, content, is_write):
        shape = pages.shape
        while pages.keys:
            grants = [
                each for each in self.send(request(pages)) if isinstance(each, wire.LeaseGrant)
            ]
            (grant,) = grants
            if grant.error:
                return False
            offsets = np.frombuffer(grant.offsets, np.int64).tolist()
            for i, offset in enumerate(offsets):
                for shard, at in enumerate(shape.payload_offsets(range(len(shape.sizes)))):
                    data = content(pages.sliced(i, i + 1).keys, shard, shape.sizes[shard] - 64)
                    address = self.node.mapping.address + offset + at
                    if not is_write:
                        assert ctypes.string_at(address, len(data)) == data
                    elif offset != wire.SKIP:
                        ctypes.memmove(address, data, len(data))
            self.send(wire.EndLease(commit=True))
            pages = pages.sliced(len(offsets), pages.num_pages)
        return True
