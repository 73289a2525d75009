"""The ranks of an SGLang P/D transfer, with real sessions over numpy buffers and no SGLang."""

import itertools

import numpy as np

from ascend_store.engines.sglang.disagg.bootstrap_server import RoomServer
from ascend_store.engines.sglang.disagg.buffer_groups import BufferGroup
from ascend_store.engines.sglang.disagg.pool_transport import PoolTransport
from ascend_store.engines.sglang.disagg.session import ReceiveSession, SendSession, TransferContext
from ascend_store.worker.devices.cpu import CpuDevice
from tests.support.nodes import eventually

LONG_S = 120
HEADS, TOKENS, BLOCKS = 4, 3, 40
SOURCE, TARGET = np.arange(3, 33), np.arange(39, 9, -1)
_rooms = itertools.count(1)


def ready():
    """Return at once, since no work is ever queued on a CPU."""


def whole_cache(head_bytes=8):
    """Return two random KV buffers, the second with smaller heads."""
    shapes = [(BLOCKS, TOKENS, HEADS, size) for size in (head_bytes, head_bytes // 2)]
    return [np.random.default_rng(0).integers(1, 256, shape, np.uint8) for shape in shapes]


class Rank:
    def __init__(self, site, buffers, rank=0, size=1, node=None, device=None, timeout_s=LONG_S):
        self.site, self.buffers, self.first_tokens = site, buffers, np.zeros((4, 8), np.uint8)
        device = device or CpuDevice(1)

        def group(name, arrays, *cut):
            described = [(each.ctypes.data, each.nbytes, each[0].nbytes) for each in arrays]
            return BufferGroup(name, described, device, (rank, size), *cut)

        groups = [group("kv", buffers, HEADS, TOKENS), group("first", [self.first_tokens], 1)]
        transport = PoolTransport((node or site.node).settings(), 1)
        site.stack.callback(transport.close)
        self.context = TransferContext(
            rank, size, groups, transport, timeout_s, {"kv": groups[0].layout_summary}
        )
        site.stack.callback(self.context.threads.shutdown)

    def begin(self, kind, room, wait_s=LONG_S, user=None):
        made = kind(self.context, wait_s, user or self.site)
        self.site.stack.callback(made.close)
        made.join(("127.0.0.1", self.site.port), room)
        return made

    def receive(self, room, **given):
        receiving = self.begin(ReceiveSession, room, **given)
        receiving.expect([TARGET, 2], 0, ready)
        return receiving


class Site:
    def __init__(self, stack, node):
        self.stack, self.node = stack, node
        self.room_server = RoomServer("127.0.0.1", 0, LONG_S, LONG_S)
        self.port = self.room_server.port
        stack.callback(self.room_server.close)

    def meet(self, cache=None, **reader):
        cache, room = cache or whole_cache(), next(_rooms)
        self.writer = Rank(self, cache)
        self.reader = Rank(self, [np.zeros_like(each) for each in cache], **reader)
        sending, receiving = self.writer.begin(SendSession, room), self.reader.receive(room)
        eventually(lambda: sending.paired and receiving.paired, LONG_S)
        return sending, receiving

    def assert_nothing_left(self):
        eventually(
            lambda: not self.node.status()["used_bytes"] and not self.room_server.rooms, LONG_S
        )
