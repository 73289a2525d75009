"""A host's node: the real `NodeServer`, which can be killed and started again."""

import errno
import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ascend_store.backend import Lanes
from ascend_store.core.pages import Tier
from ascend_store.node.invalidation.roster import RosterLimits
from ascend_store.node.memory.integrity import IntegrityError
from ascend_store.node.memory.reaper import ReaperIntervals
from ascend_store.node.tiers.processes import NodeConfig
from ascend_store.service.node_assembly import AssemblyOptions, assemble_node
from ascend_store.settings import Settings
from ascend_store.utils.allocator import GRAIN
from tests.simulation.kernel import Process, Signal, Violation, kernel
from tests.simulation.operator import AdminSupervisor
from tests.simulation.runtimes import SimulatedNodeRuntime
from tests.simulation.sockets import socketpair
from tests.simulation.stores import Store

_TURNS_PER_CHECK = 8
LISTED_FOR_S = 20.0
"""How long a node stays on the roster without a renewal. The product's hour would take too long."""
_ROSTER_LIMITS = RosterLimits(
    renew_s=LISTED_FOR_S / 12,
    serves_for_s=LISTED_FOR_S * 5 / 6,
    listed_for_s=LISTED_FOR_S,
    num_slots=400,
)
_DRIVER = SimpleNamespace(
    label="simulated", notes=(), needs_device=False, can_lend=False, lanes=lambda _: Lanes()
)


class Memory:
    """The node's `MemoryRegion` and a worker's `SharedMapping`. It may become ready late."""

    error = None

    def __init__(self, size_bytes, on_progress):
        self._bytes = np.zeros(size_bytes, np.uint8)
        self.address, self.descriptor = self._bytes.ctypes.data, next(kernel.ids)
        self.size_bytes = self.ready_bytes = self.usable_bytes = size_bytes
        self.touched = Signal()
        if kernel.strikes("untouched memory"):
            self.ready_bytes = 0
            kernel.spawn(kernel.process, lambda: self._touch(on_progress))

    def want(self, size_bytes):
        pass

    def populate_piece(self, ready_bytes):
        return False

    def close(self):
        pass

    def _touch(self, on_progress):
        for stop in (GRAIN, self.size_bytes // 2, self.size_bytes):
            kernel.sleep(kernel.a_while() / 4)
            self._bytes[self.ready_bytes : stop] = 0
            self.ready_bytes = stop
            self.touched.notify_all()
            on_progress()


class _Listener:
    def __init__(self):
        self.number, self.backlog, self.is_closed = next(kernel.ids), [], False

    def fileno(self):
        return self.number

    def accept(self):
        return self.backlog.pop(0), None

    def close(self):
        self.is_closed = True
        for sock in self.backlog:
            sock.close()


class Node:
    def __init__(self, name, backend, capacity_bytes, has_disk, is_patient=False):
        """Start a node. If `is_patient`, its timeouts are so long that only an outage hits them."""
        rng, self.capacity_bytes = kernel.rng, capacity_bytes
        self.id = name
        self.clock_offset_s, self.is_cut_off, self.rule_file = 0, False, []
        self.name, self.stores, self.memories, self.process = name, {}, {}, None
        if has_disk:
            self.stores[Tier.DISK] = Store(f"{name}'s disk")
        if backend is not None:
            self.stores[Tier.BACKEND] = backend
        self.settings = Settings(
            dir=Path("/dev/null", name),
            node_name=name,
            backend="simulated" if backend else "",
            eviction=rng.choice(["learned", "lru"]),
            autostart=False,
            lookup_timeout=0.5 if is_patient else rng.choice([0.02, 0.1]),
            transfer_timeout=1.0 if is_patient else rng.choice([0.05, 0.2]),
            tier_timeout=0.5 if is_patient else rng.choice([0.03, 0.15]),
            refresh_interval=rng.choice([0.05, 30.0]),
            grace_period=0.1,
            max_keep=0.2,
        )
        kernel.note(name, self.capacity_bytes, self.settings.eviction, *map(str, self.stores))
        self.start()

    def wall_clock(self):
        return kernel.time() + self.clock_offset_s

    def start(self):
        if self.process is not None and self.process.is_alive:
            return
        self.process = Process(self.name)
        self.server, self._listener, self.is_ending = None, _Listener(), False
        self.process.on_exit.append(self._listener.close)
        kernel.spawn(self.process, self._run)

    def connect(self):
        if self.server is None or self._listener.is_closed:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "no node")
        ours, theirs = socketpair(kernel.process, self.process)
        self._listener.backlog.append(theirs)
        self.server.loop.ring(self._listener.number)
        return ours

    def new_memory(self, size_bytes, on_progress):
        """Create a node's memory. It is never freed, since workers may copy to a dead node's."""
        self.memory = Memory(size_bytes, on_progress)
        self.memories[self.memory.descriptor] = self.memory
        return self.memory

    def operate(self, change):
        """Apply `change` to the memory tier between two messages, as an admin handler would."""
        if (server := self.server) is not None:
            server.loop.post(lambda: change(server.node.memory))

    def end(self):
        """Begin a graceful shutdown, as SIGTERM does."""
        self.is_ending = True
        self.operate(lambda tier: None)

    def check_integrity(self):
        if self.server is not None:
            try:
                self.server.node.check_integrity()
            except IntegrityError as error:
                raise Violation("inconsistent state", f"{self.name}: {error}") from error

    def leftovers(self):
        """Return the counts of all that an idle node should not hold, by name."""
        if (server := self.server) is None or self.is_ending:
            return {"not running": 1}
        tier, node, store = server.node.memory, server.node, server.node.memory.store
        rows = np.flatnonzero(store.index.is_present)
        return {
            "leased rows": np.count_nonzero(store.index.refcount),
            "leased bytes": tier.leased_bytes,
            "leases": len(node.leases) + sum(len(c.session.leases.leases) for c in server._clients),
            "closed clients": sum(c.channel.sock.peer.is_closed for c in server._clients),
            "searches": len(node.tier_lookups),
            "fetches": len(node.leases._fetcher._in_flight),
            "admitted loads": len(node.leases._admission._admitted),
            "rows of no page": len(store.index) - len(rows),
            "budgeted bytes": store.budget.used_bytes,
            "retained bytes": tier.retained_bytes,
            "backlog": sum(back.backlog_bytes for back in node.write_backs),
            "owed pages": sum(b.is_pending(row) for b in node.write_backs for row in rows.tolist()),
            "spare children": sum(
                len(tier_client._children) > 1 for tier_client in node.tier_clients
            ),
        }

    def _run(self):
        config = NodeConfig(self.settings, dict.fromkeys(self.stores, _DRIVER), 1, self.id)
        options = AssemblyOptions(
            SimulatedNodeRuntime(self),
            start_admin=AdminSupervisor,
            load_rules=lambda settings: self.rule_file,
            roster_limits=_ROSTER_LIMITS,
            reaper_intervals=ReaperIntervals(round_s=0.1, sweep_s=0.2),
            num_prefix_tags=1024,
            num_eviction_reasons=256,
            num_logged_events=64,
        )
        server, self.admin = assemble_node(
            self._listener, self.capacity_bytes, False, config, options
        )
        self.server = server
        self.process.on_exit.append(lambda: self.count(server))
        for turn in itertools.count(1):
            if self.is_ending:
                break
            server.serve()
            if turn % _TURNS_PER_CHECK == 0:
                self.check_integrity()
        server.close(should_abort=lambda: False)
        self.process.kill()

    def count(self, server):
        for name, count in server.node.counts.items():
            kernel.counts[f"node.{name}"] += count
        self.rule_file[:] = [
            rule for rule in server.node.memory.rules if rule.HasField("invalidation")
        ]
        self.server = None
