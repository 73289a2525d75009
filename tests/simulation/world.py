"""Runs one seed: it builds nodes and engines, applies traffic and faults, and checks for leaks."""

import itertools
from collections import Counter
from typing import NamedTuple

import msgspec

from ascend_store.protocol.hints import Hint
from tests.simulation.engines import Engine, Request
from tests.simulation.faults import DATA_FAULTS, ODDS, OUTSIDE_FAULTS, OutsideFaults
from tests.simulation.invalidations import STORIES, Pool
from tests.simulation.kernel import Process, Violation, kernel
from tests.simulation.logs import logging_to_trace
from tests.simulation.models import MAX_TOKENS, SEEDS_PER_MODEL, model_of
from tests.simulation.nodes import Node
from tests.simulation.runtimes import SimulatedClientRuntime
from tests.simulation.stores import Store

_STUCK_S = 20.0
"""A run is stuck if no request ends for this long, a hundred times the longest timeout."""
_SETTLE_S = 20.0
_READ_ONLY = Hint(stores=False)
_HINTS = (Hint(keeps=(("", 0.1),)), Hint(is_last_turn=True), _READ_ONLY)


class Result(NamedTuple):
    violation: Violation | None
    counts: Counter
    trace: list

    def lines(self):
        for now, *words in self.trace:
            yield f"{now:10.5f} " + " ".join(map(_show, words))


def run(seed, story=None):
    """Run one seed. A `story` from `invalidations.STORIES` replaces the random traffic."""
    kernel.boot(seed)
    model, violation = model_of(seed // SEEDS_PER_MODEL), None
    world = _Story(STORIES[story], model) if story else _World(model)
    with logging_to_trace():
        try:
            kernel.spawn(Process("world"), world.live)
            kernel.run_until(lambda: world.has_ended)
        except Violation as error:
            violation = error
        except Exception as error:
            violation = Violation("crash", repr(error))
            violation.__cause__ = error
        result = Result(violation, kernel.counts.copy(), kernel.trace.copy())
        kernel.halt()
    return result


class _Story:
    def __init__(self, story, model):
        self.nodes, self.has_ended = [], False
        self._story, self._pool = story, Pool(self.nodes, model)

    def live(self):
        self._story(self._pool)
        for node in self.nodes:
            node.check_integrity()
        self._pool.close()
        self.has_ended = True


class _World:
    def __init__(self, model):
        self.nodes, self._engines, self._model, self._earlier = [], [], model, []
        self._runtime = SimulatedClientRuntime(self.nodes)
        self.has_ended = False

    def live(self):
        rng, rigs = kernel.rng, self._model.rigs
        backend = Store("the backend") if rng.random() < 0.35 else None
        num_requests = min(200, int(2.4 * rng.paretovariate(2.4)))
        most = 2 + (num_requests > 4)
        for i in range(min(most, rng.choice([1, 1, 2, 3])) if backend else 1):
            has_disk = rng.random() < 0.3
            num_pages = rng.choice([2, 3, 4, 6] * bool(has_disk or backend) + [4, 8, 32])
            self.nodes.append(Node(f"node{i}", backend, num_pages * rigs[0].page_bytes, has_disk))
        share = rng.choice([0.05, 0.2, 0.2, 0.5])
        kernel.odds = {fault: odds for fault, odds in ODDS.items() if rng.random() < share}
        if rng.random() < 0.25:  # few seeds get as far as a fetch, so these need more chances
            kernel.odds |= {fault: ODDS[fault] for fault in (rng.choice(DATA_FAULTS), "late write")}
        kernel.sleep(0.001)
        for i, rig in enumerate(rng.sample(rigs, min(most, rng.choice([1, 2, 2, 3])))):
            own = [self.nodes[i % len(self.nodes)]] * len(rig.caches)
            if len(own) > 1 and rng.random() < 0.5:
                own[len(own) // 2 :] = [self.nodes[(i + 1) % len(self.nodes)]] * (len(own) // 2)
            self._engines.append(Engine(f"engine{i}", rig, own, self._runtime))
        outside_faults = OutsideFaults(self.nodes, self._engines)
        self._traffic(num_requests, outside_faults)
        self._wait_for_requests()
        kernel.note("every request has ended, and the faults end")
        kernel.odds = {fault: odds for fault, odds in kernel.odds.items() if fault in DATA_FAULTS}
        outside_faults.cure_all()
        self._read_back()
        self._wait_for_rest()
        for node in self.nodes:
            node.check_integrity()
        for each in (*self._engines, *self.nodes):
            each.process.kill()
        self.has_ended = True

    def _traffic(self, num_requests, outside_faults):
        rng = kernel.rng
        kinds, gap_s = (
            rng.sample(list(OUTSIDE_FAULTS), rng.randint(0, 3)),
            rng.choice([0.01, 0.03, 0.06]),
        )
        is_forgetful = self.nodes[0].stores and rng.random() < 0.7  # so that hits come from below
        for i in range(num_requests):
            if living := [engine for engine in self._engines if engine.process.is_alive]:
                rng.choice(living).submit(self._request(f"request{i}"))
            if i and rng.random() < 0.3:
                continue  # the next comes at the same moment
            pause_s = gap_s * 2 * rng.random() + 0.06 * (not i)
            if kinds and rng.random() < 0.5:  # among this request's copies, or at any time
                at_s = rng.choice([0.01, pause_s]) * rng.random()
                kernel.later(at_s, outside_faults.strike, rng.choice(kinds))
            kernel.sleep(pause_s)
            if is_forgetful and rng.random() < 0.7:
                outside_faults.strike("evict pages")
        kernel.sleep(0.01)

    def _request(self, name):
        """Return a request for a new prompt, or a repeat, next turn or fork of an earlier one."""
        rng, unit = kernel.rng, self._model.hash_block_size
        step = self._model.rigs[0].spec.alignment
        text, num_prompt, adapter = [], min(step + rng.randint(3, 300), MAX_TOKENS), ""
        if self._earlier and rng.random() < 0.93:
            earlier = rng.choice(self._earlier[-6:])
            sizes = earlier.num_prompt_tokens, earlier.num_final_tokens
            num_shared = rng.choice([*sizes, *sizes, rng.randint(3, sizes[1])])
            text, adapter = earlier.text[: num_shared // unit], earlier.adapter
            num_prompt = min(num_shared + rng.choice([0, 3, 3, 20, 150]), MAX_TOKENS)
        num_final = min(num_prompt + rng.choice([0, 0, 0, 20, 100]), MAX_TOKENS)
        text += [rng.randbytes(16) for _ in range(num_final // unit - len(text))]
        adapter = rng.choice(["", "lora"]) if rng.random() < 0.1 else adapter
        hint = rng.choice(_HINTS) if rng.random() < 0.08 else None
        self._earlier.append(request := Request(name, text, num_prompt, num_final, adapter, hint))
        kernel.note(name, "arrives with", num_prompt, "tokens of", num_final, adapter, hint or "")
        return request

    def _read_back(self):
        """Load pages that the faults have left in the pool, and check that the pool recovers."""
        rng, deadline = kernel.rng, kernel.now + _STUCK_S
        for earlier in rng.sample(self._earlier, min(2, len(self._earlier))):
            engine, pause_s = rng.choice(self._engines), 0.1
            size = rng.choice([earlier.num_prompt_tokens, earlier.num_final_tokens + 3])
            size = min(size, (len(earlier.text) + 1) * self._model.hash_block_size - 1)
            for attempt in itertools.count():
                before, name = engine.num_tokens_unserved(), f"{earlier.id}/again{next(kernel.ids)}"
                engine.submit(Request(name, earlier.text, size, size, earlier.adapter, _READ_ONLY))
                self._wait_for_requests()
                if engine.num_tokens_unserved() == before:
                    kernel.counts["recoveries"] += attempt > 0
                    break
                if kernel.now > deadline:
                    raise Violation("stuck", f"the pool stays out of the reach of {engine.name}")
                kernel.sleep(pause_s := 3 * pause_s)

    def _wait_for_requests(self):
        """Wait until every request has ended, except those of engines that were killed."""
        before, deadline = None, 0.0
        while names := [r.id for e in self._engines if e.process.is_alive for r in e.requests]:
            if names != before:
                before, deadline = names, kernel.now + _STUCK_S
            elif kernel.now > deadline:
                raise Violation("stuck", f"{names} do not end")
            kernel.sleep(0.02)

    def _wait_for_rest(self):
        deadline, pause_s = kernel.now + _SETTLE_S, 0.02
        while True:
            kernel.sleep(pause_s := min(1.5 * pause_s, 0.7))
            left = {}
            for each in (*self._engines, *self.nodes):
                left |= {f"{each.name}: {what}": n for what, n in each.leftovers().items() if n}
            if not left:
                return
            if kernel.now > deadline:
                raise Violation("leak", left)


def _show(word):
    if not isinstance(word, bytes):
        return str(word)
    return _brief(msgspec.msgpack.decode(word[4:]))


def _brief(value):
    """Format a message without its default fields, and with only the start of each key."""
    if isinstance(value, dict):
        return "{" + " ".join(f"{k}={_brief(v)}" for k, v in value.items() if v) + "}"
    if isinstance(value, list):
        return "[" + " ".join(map(_brief, value)) + "]"
    if isinstance(value, bytes):
        return value.hex() if len(value) < 16 else f"{value[:4].hex()}…{len(value)}"
    return str(value)[:24]
