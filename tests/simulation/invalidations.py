"""Stories of nodes that share a backend and no fleet, under invalidations and faults.

The guarantee is that no request which arrives after `invalidate` has succeeded loads a page that
was saved before it began. Each story is a function of a `Pool`. `at_random` picks random steps.
"""

from ascend_store.core.backend import is_record
from ascend_store.core.pages import split_keys
from ascend_store.protocol.hints import Hint
from tests.simulation import operator
from tests.simulation.engines import Engine, Request
from tests.simulation.kernel import Violation, kernel
from tests.simulation.models import MAX_TOKENS
from tests.simulation.nodes import LISTED_FOR_S, Node
from tests.simulation.runtimes import SimulatedClientRuntime
from tests.simulation.stores import Store

_READ_ONLY = Hint(stores=False)
_DAY_S = 86400
_STUCK_S = 20.0


class Pool:
    """A backend, and hosts that each have a node and one engine of the same model."""

    def __init__(self, nodes, model):
        self.nodes, self.backend = nodes, Store("the backend")
        self._runtime = SimulatedClientRuntime(nodes)
        self._model, self._rig = model, model.rigs[0]
        self._namespace = self._rig.scope("default", "")[0].namespace.id
        self._engines, self._texts = {}, []
        self._saved_at, self._invalid_before, self._num_loads = {}, 0.0, 0

    def add_host(self, has_disk=False):
        name, size_bytes = f"node{len(self.nodes)}", 64 * self._rig.page_bytes
        self.nodes.append(node := Node(name, self.backend, size_bytes, has_disk, is_patient=True))
        kernel.sleep(0.05)
        return node

    def save(self, node):
        """Have a host's engine compute a new prompt, and wait until the tiers have it."""
        unit = self._model.hash_block_size
        self._texts.append([kernel.rng.randbytes(16) for _ in range(MAX_TOKENS // unit)])
        self._ask(node, self._texts[-1], None)
        kernel.sleep(0.3)

    def hits(self, node):
        """Ask a host for every prompt so far, and return how many of them it loads."""
        before = self._num_loads
        for text in self._texts:
            self._ask(node, text, _READ_ONLY)
        return self._num_loads - before

    def invalidate(self, node):
        """Return whether the command succeeds."""
        began_at = kernel.now
        if has_succeeded := operator.invalidate(node, self._namespace):
            self._invalid_before = began_at
        kernel.count(f"invalidations that {'succeed' if has_succeeded else 'fail'}")
        return has_succeeded

    def stop(self, node, signal="SIGTERM", loses_rules=False):
        """End a host's engine, which would remember the epoch, and then its node."""
        if (engine := self._engines.pop(node, None)) is not None:
            engine.process.kill()
            kernel.sleep(0.01)
        if signal == "SIGTERM" and node.process.is_alive:
            node.process.resume()
            node.end()
            while node.process.is_alive:
                kernel.sleep(0.05)
        node.process.kill()
        if loses_rules:
            node.rule_file.clear()

    def start(self, node):
        node.start()
        kernel.sleep(0.05)

    def lose_records(self, share=1.0):
        """The backend loses epoch records, directories and the roster, and keeps the pages."""
        for key in [key for key in self.backend.values if is_record(key)]:
            if kernel.rng.random() < share:
                del self.backend.values[key]

    def close(self):
        for each in (*self._engines.values(), *self.nodes):
            each.process.kill()

    def _ask(self, node, text, hint):
        if node not in self._engines:
            nodes = [node] * len(self._rig.caches)
            self._engines[node] = Engine(
                f"{node.name}/engine", self._rig, nodes, self._runtime, watcher=self
            )
        engine, size = self._engines[node], min(self._rig.spec.alignment + 200, MAX_TOKENS)
        engine.submit(Request(f"request{next(kernel.ids)}", text, size, size, "", hint))
        deadline = kernel.now + _STUCK_S
        while engine.requests:
            if kernel.now > deadline:
                raise Violation("stuck", f"a request to {engine.name} does not end")
            kernel.sleep(0.01)

    # The callbacks that the engines make on their watcher

    def saves(self, job):
        for run in job.runs:
            self._saved_at |= dict.fromkeys(split_keys(run.keys), kernel.now)

    def has_loaded(self, job):
        self._num_loads += 1
        for key in (key for run in job.runs for key in split_keys(run.keys)):
            if self._saved_at[key] < self._invalid_before:
                raise Violation("invalidated page", f"{job.request_id} has loaded {key.hex()}")


def expect(holds, what):
    if not holds:
        raise Violation("expectation", what)


def _two_hosts_with_a_shared_prompt(pool, has_disk=False):
    a, b = pool.add_host(), pool.add_host(has_disk)
    pool.save(a)
    expect(pool.hits(b), "the other host loads the prompt")
    return a, b


def one_node_is_many_epochs_ahead(pool):
    a, b = pool.add_host(), pool.add_host()
    a.clock_offset_s = _DAY_S
    for _ in range(60):
        expect(pool.invalidate(a), "it succeeds")
    pool.save(a)
    expect(pool.hits(a), "the new pages are served")
    pool.lose_records(kernel.rng.choice([0, 1]))
    expect(pool.invalidate(b), "it succeeds")
    expect(not pool.hits(a) and not pool.hits(b), "nothing is served")


def a_node_that_was_never_there_invalidates(pool):
    a = pool.add_host()
    a.clock_offset_s = _DAY_S
    pool.invalidate(a)
    pool.save(a)
    expect(pool.invalidate(pool.add_host()), "it succeeds")
    pool.hits(a)


def the_backend_refuses_writes(pool):
    a, b = _two_hosts_with_a_shared_prompt(pool)
    pool.backend.refuses_writes = True
    expect(not pool.invalidate(a), "it fails")
    expect(not pool.hits(a), "it holds on its own node all the same")
    pool.backend.refuses_writes = False
    kernel.sleep(3)
    expect(not pool.hits(b), "it spreads later")


def a_node_is_cut_off(pool):
    a, b = _two_hosts_with_a_shared_prompt(pool)
    kernel.sleep(1)
    b.is_cut_off = True
    pool.lose_records(kernel.rng.choice([0, 1]))
    expect(not pool.invalidate(a), "it fails")
    expect(pool.hits(b), "an outage costs no hit from memory")
    kernel.sleep(LISTED_FOR_S)
    expect(pool.invalidate(a), "it succeeds once that node's membership has ended")
    pool.hits(b)
    pool.stop(a, "SIGKILL")
    pool.lose_records(kernel.rng.choice([0, 1]))
    b.is_cut_off = False
    kernel.sleep(5)
    pool.hits(b)
    pool.save(b)
    expect(pool.hits(b), "it serves again")


def a_node_is_frozen(pool):
    a, b = _two_hosts_with_a_shared_prompt(pool)
    b.process.stop()
    a.clock_offset_s = _DAY_S
    expect(not pool.invalidate(a), "it fails")
    b.process.resume()
    kernel.sleep(1)
    expect(pool.invalidate(a), "it succeeds")
    pool.hits(b)


def two_hosts_are_clones_of_one_image(pool):
    a, b = _two_hosts_with_a_shared_prompt(pool)
    pool.stop(b)
    b.id = a.id
    pool.start(b)
    kernel.sleep(2)
    expect(pool.invalidate(a), "it succeeds")
    b.is_cut_off = True
    expect(not pool.invalidate(a), "it waits for the clone")


def a_node_is_killed_and_comes_back(pool):
    a, b = _two_hosts_with_a_shared_prompt(pool)
    expect(pool.invalidate(a), "it succeeds")
    pool.stop(b, "SIGKILL")
    pool.start(b)
    expect(pool.invalidate(a), "it does not wait for the node's earlier run")


def a_node_with_a_disk_is_down(pool):
    a, b = _two_hosts_with_a_shared_prompt(pool, has_disk=True)
    pool.stop(b)
    kernel.sleep(2 * LISTED_FOR_S)
    expect(not pool.invalidate(a), "it fails")
    pool.start(b)
    expect(pool.invalidate(a), "it succeeds")
    for node in (a, b):
        pool.stop(node, "SIGKILL", loses_rules=True)
    pool.backend.values.clear()
    pool.start(b)
    pool.hits(b)


def a_node_has_left_with_an_earlier_epoch(pool):
    a, b = pool.add_host(), pool.add_host()
    pool.invalidate(b)
    pool.save(b)
    pool.stop(b)
    expect(pool.invalidate(a), "it does not wait for a node that has left")
    pool.stop(a)
    pool.lose_records()
    pool.start(b)
    pool.hits(b)


def every_record_is_lost(pool):
    a, b = _two_hosts_with_a_shared_prompt(pool)
    expect(pool.invalidate(a), "it succeeds")
    for node in (a, b):
        pool.stop(node, loses_rules=True)
    pool.lose_records()
    c = pool.add_host()
    pool.hits(c)
    pool.save(c)
    expect(pool.hits(pool.add_host()), "new pages are shared")


def records_are_lost_with_no_invalidation(pool):
    a = pool.add_host()
    pool.save(a)
    pool.lose_records()
    kernel.sleep(2)
    pool.stop(a)
    expect(pool.hits(pool.add_host()), "a node that was running has restored them")


def at_random(pool):
    """Apply random faults in any order, except the two combinations in the invalidation guide."""
    rng = kernel.rng
    has_bad_clocks = rng.random() < 0.4
    for _ in range(rng.choice([2, 2, 3])):
        pool.add_host(has_disk=rng.random() < 0.3)
    kernel.sleep(2)

    def lose_records(node):
        if not has_bad_clocks and not any(_is_away(each) for each in pool.nodes):
            pool.lose_records(rng.choice([0.5, 1]))
            kernel.sleep(rng.choice([0, 0.1, 1]))
            for each in pool.nodes:
                pool.hits(each)
            kernel.sleep(3)

    def set_clock(node):
        if has_bad_clocks and not any(each.is_cut_off for each in pool.nodes):
            node.clock_offset_s = rng.choice([-_DAY_S, -3, 3, _DAY_S])

    def restart(node):
        if not any(each.is_cut_off for each in pool.nodes):
            pool.stop(node, rng.choice(["SIGTERM", "SIGKILL"]), loses_rules=rng.random() < 0.5)
            pool.start(node)
            kernel.sleep(rng.choice([0, 2]))

    def cut_off(node):
        node.is_cut_off = not node.is_cut_off
        kernel.sleep(rng.choice([0, 0.5, 5, LISTED_FOR_S]))

    def refuse_writes(node):
        pool.backend.refuses_writes = True
        pool.invalidate(node)
        pool.backend.refuses_writes = False

    steps = [pool.save, pool.save, pool.hits, pool.invalidate, pool.invalidate]
    steps += rng.sample([lose_records, set_clock, restart, cut_off, refuse_writes], 3)
    kernel.odds = {fault: 0.01 for fault in ("refused put", "store error") if rng.random() < 0.3}
    for _ in range(10):
        step, node = rng.choice(steps), rng.choice(pool.nodes)
        kernel.note("step:", step.__name__, node.name)
        if step(node) is True:
            for each in rng.sample(pool.nodes, len(pool.nodes)):
                pool.hits(each)
    for node in pool.nodes:
        pool.hits(node)


def _is_away(node):
    return node.is_cut_off or not node.server or not node.server.node.tier_clients[-1].is_connected


STORIES = {
    story.__name__.replace("_", " "): story
    for story in (
        one_node_is_many_epochs_ahead,
        a_node_that_was_never_there_invalidates,
        the_backend_refuses_writes,
        a_node_is_cut_off,
        a_node_is_frozen,
        two_hosts_are_clones_of_one_image,
        a_node_is_killed_and_comes_back,
        a_node_with_a_disk_is_down,
        a_node_has_left_with_an_earlier_epoch,
        every_record_is_lost,
        records_are_lost_with_no_invalidation,
        at_random,
    )
}
