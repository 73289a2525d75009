"""Workers that load from a real `Node`, over a fake tier whose link has a limited speed."""

from ascend_store.core.pages import KEY_BYTES, Tier
from ascend_store.node.memory.memory_tier import ClientLeases
from ascend_store.node.tiers.child_messages import TierOp
from ascend_store.protocol import wire
from tests.support.fakes.lower_tiers import Node
from tests.support.fakes.memory_tier import chain, run

STEP_S = 0.01
WAIT_S = 2.4
"""How long the node may wait for each page, under the default `transfer_timeout`."""


class Load:
    """One worker's load, which takes lease after lease until it has every page or is refused."""

    def __init__(self, node, runs, timeout_s, fields):
        self._node, self._runs, self._fields = node, list(runs), fields
        self.client, self._answers = ClientLeases(), None
        self._started_at, self._timeout_s = node.now, timeout_s
        self.outcome = self.took_s = None
        """`outcome` is "loaded", "abandoned" at the timeout, or the reason for a refusal."""

    def step(self):
        elapsed_s = self._node.now - self._started_at
        if self._answers:
            (grant,), self._answers = self._answers, None
            self._node.tiers.leases.end(self.client, grant.id)
            rest = self._runs.pop(0)
            rest = rest.sliced(len(grant.offsets) // 8, rest.num_pages)
            self._runs[:0] = [rest] if rest.keys else []
            self.outcome = grant.error or (None if self._runs else "loaded")
        if self.outcome is None and self._answers is None:
            if self._timeout_s is not None and elapsed_s > self._timeout_s:
                self.outcome = "abandoned"
            else:
                request = wire.ReadLeaseRequest(runs=self._runs[:1], wait_s=WAIT_S, **self._fields)
                if self._timeout_s is not None:
                    request.finish_in_s = self._timeout_s - elapsed_s
                self._answers = self._node.ask(request, self.client)
        self.took_s = elapsed_s


class SlowLink:
    """A node whose backend delivers one page every `page_s`. Concurrent gets share the link equally
    if `is_shared`, and are otherwise served one after another.
    """

    def __init__(self, page_s, is_shared=True, num_pages=256, tiers=(Tier.BACKEND,)):
        self.node, self.page_s, self._is_shared = Node(num_pages, tiers), page_s, is_shared
        self.node.backend.stalled.add(TierOp.GET)
        self.loads, self._sent_pages = [], {}

    def stored(self, name, num_pages=4):
        """Put a chain in the backend, and return its keys."""
        self.node.backend.add(keys := chain(name, num_pages))
        return keys

    def load(self, keys, timeout_s=None, then=(), **fields):
        """Start a load of `keys`, and of the run `then` after them."""
        runs = [run(keys, tiers=bytes([Tier.BACKEND]) * len(keys))]
        if then:
            runs.append(run(then, parent=keys[-1], tiers=bytes([Tier.BACKEND]) * len(then)))
        return self.load_runs(runs, timeout_s, **fields)

    def load_runs(self, runs, timeout_s=None, **fields):
        self.loads.append(load := Load(self.node, runs, timeout_s, fields))
        load.step()
        return load

    def measure(self):
        """Have the node measure the link's speed."""
        self.load(self.stored("measured"))
        self.finish()

    def run(self, seconds):
        for _ in range(round(seconds / STEP_S)):
            self.node.now += STEP_S
            self._deliver()
            self.node.settle()
            for load in self.loads:
                if load.outcome is None:
                    load.step()

    def finish(self):
        """Run until every load has ended, and check that the node is left with nothing."""
        while any(load.outcome is None for load in self.loads):
            self.run(STEP_S)
        while self.node.tiers.leases._fetcher._in_flight:
            self.run(STEP_S)
        self.node.assert_nothing_left()

    def _deliver(self):
        backend = self.node.backend
        child = backend.children[-1]
        gets = [call for call in child.calls if call.op is TierOp.GET and not child.is_killed]
        gets = gets if self._is_shared else gets[:1]
        for call in gets:
            sent = self._sent_pages.get(call.id, 0) + STEP_S / self.page_s / len(gets)
            self._sent_pages[call.id] = sent
            if sent >= len(call.keys) // KEY_BYTES - 1e-9:
                child.calls.remove(call)
                child.on_message(child, backend._answer(call))
