"""The faults. Each seed enables only a few kinds, so that a run gets far with each of them."""

from functools import partial

import numpy as np

from ascend_store.rules.store import invalidation
from ascend_store.v1 import admin_pb2 as pb
from tests.simulation.kernel import kernel

ODDS = {
    "abort": 0.03,
    "preemption": 0.1,
    "cache reset": 0.1,
    "late outcome": 0.4,
    "slow copy": 0.15,
    "failed copy": 0.1,
    "late message": 0.03,
    "split message": 0.2,
    "untouched memory": 0.8,
    "slow store": 0.05,
    "store error": 0.02,
    "refused put": 0.1,
    "lost value": 0.1,
    "corrupt value": 0.2,
    "late write": 0.2,
    "lost answer": 0.03,
    "slow exit": 0.8,
}
"""The faults that occur within a call, and their chance per call in a seed that enables them."""
DATA_FAULTS = ("corrupt value", "lost value")
"""These faults cause no outage, so they continue while the pool is read back."""


class OutsideFaults:
    """Faults that come from outside a call. Each method returns its target's name, or None."""

    def __init__(self, nodes, engines):
        self._nodes, self._engines = nodes, engines
        self._cures = []

    def strike(self, name):
        if struck := OUTSIDE_FAULTS[name](self):
            kernel.count(f"fault.{name}", struck)

    def cure_all(self):
        for cure in self._cures:
            cure()

    def _cure(self, cure, may_last=True):
        """Schedule the end of a fault. If `may_last`, it may last until every request has ended.

        `cure` may be called twice.
        """
        self._cures.append(cure)
        if not may_last or kernel.rng.random() < 0.75:
            kernel.later(kernel.a_while() / 2, cure)

    def _living(self, things):
        living = [each for each in things if each.process.is_alive]
        return kernel.rng.choice(living) if living else None

    def _kill(self, things):
        if thing := self._living(things):
            thing.process.kill()
            self._cure(thing.start, may_last=things is self._nodes)
            return thing.name
        return None

    def _stall(self, thing, may_last=True):
        thing.stop()
        self._cure(thing.resume, may_last)

    def _stop(self, things):
        if thing := self._living(things):
            self._stall(thing.process, may_last=things is self._nodes)
        return thing and thing.name

    def kill_node(self):
        return self._kill(self._nodes)

    def kill_engine(self):
        return self._kill(self._engines)

    def stop_node(self):
        return self._stop(self._nodes)

    def stop_engine(self):
        return self._stop(self._engines)

    def restart_node(self):
        if (node := self._living(self._nodes)) is None or node.is_ending:
            return None
        node.process.on_exit.append(lambda: kernel.later(kernel.a_while() / 10, node.start))
        node.end()
        return node.name

    def stall_store(self):
        if stores := list(kernel.rng.choice(self._nodes).stores.values()):
            self._stall(store := kernel.rng.choice(stores))
            return store.name
        return None

    def _socket(self, even_in_use):
        engine = self._living(self._engines)
        pairs = engine.connections() if engine else []
        socks = [each.channel.sock for each, is_used in pairs if even_in_use or not is_used]
        return kernel.rng.choice(socks) if socks else None

    def stall_socket(self):
        if sock := self._socket(even_in_use=True):
            self._stall(kernel.rng.choice([sock, sock.peer]).incoming)
        return sock and sock.number

    def break_socket(self):
        """Break a socket that no copy depends on.

        Between living processes only the worker closes such a socket, and only after its copies.
        """
        if sock := self._socket(even_in_use=False):
            sock.cut()
        return sock and sock.number

    def _operate(self, change):
        if node := self._living(self._nodes):
            node.operate(change)
        return node and node.name

    def _rule(self, rule):
        return self._operate(lambda tier: tier.rules.merge([tier.rules.dated(rule)]))

    def evict_pages(self):
        def evict(tier):
            rows = np.flatnonzero(tier.store.index.is_present).tolist()
            chosen = np.array([row for row in rows if kernel.rng.random() < 0.9], np.int32)
            tier.counts["pages_evicted"] -= tier.evict(chosen).pages  # leaves those for room

        return self._operate(evict)

    def invalidate(self):
        engine = kernel.rng.choice(self._engines)
        namespace = engine.rig.scope(engine.tenant, "")[0].namespace.id
        rule = partial(invalidation, namespace)
        return self._operate(lambda t: t.rules.merge([rule(t.rules.epoch(namespace) + 1)]))

    def lower_quota(self):
        quota = pb.Quota(tenant="default", max_bytes=self._nodes[0].capacity_bytes // 2)
        return self._rule(pb.Rule(name="quota/default", quota=quota))

    def limit_age(self):
        rule = pb.Rule(name="max_age/")
        rule.max_age.age.FromMilliseconds(kernel.rng.choice([20, 100]))
        return self._rule(rule)

    def switch_mode(self):
        switch = pb.Switch(mode=kernel.rng.choice([pb.MODE_ON, pb.MODE_SAVE_ONLY, pb.MODE_OFF]))
        return self._rule(pb.Rule(name="switch/", switch=switch))


OUTSIDE_FAULTS = {
    fault.__name__.replace("_", " "): fault
    for fault in (
        OutsideFaults.kill_node,
        OutsideFaults.stop_node,
        OutsideFaults.restart_node,
        OutsideFaults.kill_engine,
        OutsideFaults.stop_engine,
        OutsideFaults.stall_store,
        OutsideFaults.stall_socket,
        OutsideFaults.break_socket,
        OutsideFaults.evict_pages,
        OutsideFaults.invalidate,
        OutsideFaults.lower_quota,
        OutsideFaults.limit_age,
        OutsideFaults.switch_mode,
    )
}
