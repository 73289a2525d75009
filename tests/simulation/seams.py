"""Where the product meets the operating system, and what stands there in the simulation."""

import builtins
import itertools
import logging
import mmap
import os
import select
import sys
import time
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import pytest

from ascend_store.features.hints import request_hints
from ascend_store.features.kv_events import event_log
from ascend_store.features.miss_analysis import eviction_reasons
from ascend_store.ipc import channel
from ascend_store.node import server
from ascend_store.node.invalidation import roster
from ascend_store.node.memory import index, reaper, seen_prefixes
from ascend_store.node.tiers import processes
from ascend_store.pool_client import connection, transfer_client
from ascend_store.rules.store import RuleStore
from ascend_store.service import node_assembly
from ascend_store.utils import logs
from ascend_store.worker import worker
from tests.simulation import operator, sockets, stores
from tests.simulation.blocks import DeviceError
from tests.simulation.kernel import Executor, Signal, Thread, Violation, kernel, wait_for_futures

LISTED_FOR_S = 20.0
"""How long a node stays on the roster without a renewal. The product's hour would take too long."""


def _but(module, **replaced):
    return SimpleNamespace(**vars(module) | replaced)


def _nothing(*_):
    pass


def _node():
    return kernel.process.node


@cache
def _fixed():
    clock = _but(time, monotonic=kernel.monotonic, time=kernel.time, sleep=kernel.sleep)
    system = _but(
        os,
        close=_nothing,
        urandom=lambda size: kernel.rng.randbytes(size),
        eventfd=lambda *_: next(kernel.ids),
        eventfd_read=_nothing,
        eventfd_write=lambda descriptor, _: _node().server.loop.ring(descriptor),
    )
    futures = _but(worker.futures, ThreadPoolExecutor=Executor, wait=wait_for_futures)
    threading = SimpleNamespace(Thread=Thread, Condition=Signal, Lock=Signal)
    # A small table costs less on the heap than in a mapping of its own.
    tables = _but(
        mmap, mmap=lambda *args: mmap.mmap(*args) if args[1] >> 16 else bytearray(args[1])
    )
    product = [module for name, module in sys.modules.items() if name.startswith("ascend_store.")]
    return [
        *((module, "time", clock) for module in product if vars(module).get("time") is time),
        *((module, "os", system) for module in (server, channel, transfer_client, request_hints)),
        (worker, "futures", futures),
        (transfer_client, "threading", threading),
        (connection, "select", _but(select, poll=sockets.Poll)),
        (server, "EventLoop", sockets.Loop),
        (server, "MemoryRegion", lambda *args: _node().new_memory(*args)),
        (node_assembly, "AdminProcessSupervisor", operator.Keeper),
        (node_assembly, "RuleStore", lambda: RuleStore(_node().wall_clock)),
        (server, "peer_pid", lambda sock: sock.number),
        (node_assembly.rule_file, "load", lambda settings: _node().rule_file),
        (processes, "_child", lambda *args: stores.Child(_node(), *args)),
        (index, "mmap", tables),
        (channel, "bytearray", lambda size=0: bytearray(min(size, 1 << 12))),  # to read into
        (eviction_reasons.EvictionReasonTable.__init__, "__defaults__", (256,)),
        (seen_prefixes.SeenPrefixFilter.__init__, "__defaults__", (1024,)),
        (event_log.PageEventLog.__init__, "__defaults__", (64,)),
        (reaper, "_ROUND_INTERVAL_S", 0.1),
        (reaper, "_SWEEP_INTERVAL_S", 0.2),
        (roster, "RENEW_S", LISTED_FOR_S / 12),
        (roster, "SERVES_FOR_S", LISTED_FOR_S * 5 / 6),
        (roster, "LISTED_FOR_S", LISTED_FOR_S),
        (roster, "NUM_SLOTS", 400),
        (logs.rate_limit, "filter", lambda record: True),
    ]


class _Log(logging.Handler):
    def emit(self, record):
        if record.exc_info and not isinstance(error := record.exc_info[1], DeviceError):
            raise Violation("crash", record.getMessage()) from error
        if record.msg.startswith("refusing process"):
            raise Violation("crash", record.getMessage())
        kernel.note("log:", record.getMessage())


@contextmanager
def simulated(nodes):
    """`nodes` is a list that the caller goes on to fill."""

    def connect(directory):
        return next(node for node in nodes if node.settings.dir == directory).connect()

    def mapping(descriptor):
        return next(node.memories[descriptor] for node in nodes if descriptor in node.memories)

    logger = logging.getLogger("ascend_store")
    seams = [
        *_fixed(),
        (connection, "socket_dir", SimpleNamespace(connect=connect)),
        (connection, "_ids", itertools.count(1)),
        (connection, "_open", set()),
        (transfer_client, "SharedMapping", mapping),
        (logger, "handlers", [_Log()]),
        (logger, "propagate", False),
    ]
    with pytest.MonkeyPatch.context() as patch:
        for owner, name, value in seams:
            patch.setattr(owner, name, value, raising=not hasattr(builtins, name))
        yield
