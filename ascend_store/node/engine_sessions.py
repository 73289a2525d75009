"""The node's side of an engine's scheduler: its lookups under the operator's rules, and its counts.

A state machine.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ascend_store.core.namespace_info import FURTHER_RANK, NamespaceInfo
from ascend_store.core.reasons import Mode
from ascend_store.features.miss_analysis.request_log import RequestLog, reported_counts
from ascend_store.node.lease_scheduler import LeaseScheduler
from ascend_store.node.tiers.tier_lookup import Send
from ascend_store.protocol import wire
from ascend_store.rules.store import MAX_EPOCH, RuleStore
from ascend_store.utils.histogram import Histogram
from ascend_store.v1 import admin_pb2 as pb

_MAX_COUNT_NAMES = 256


@dataclass(eq=False)
class EngineSession:
    pid: int
    send: Send
    said: wire.EngineInfo | None = None
    counts: Counter[str] = field(default_factory=Counter)


class EngineSessions:
    def __init__(self, tiers: LeaseScheduler, rules: RuleStore, journal: RequestLog) -> None:
        self.counts: Counter[str] = Counter()
        self.lookups = Histogram()
        self.listeners: list[Callable[[wire.Lookup, wire.Found], None]] = []
        """Each is told of every lookup, once it has been answered."""
        self._tiers, self._rules, self._journal = tiers, rules, journal
        self._miss_analysis = tiers.memory.features.miss_analysis
        self._described: dict[EngineSession, wire.EngineInfo] = {}
        rules.listeners.append(self._pass_on)

    def __len__(self) -> int:
        return len(self._described)

    def descriptions(self) -> list[wire.EngineInfo]:
        return list(self._described.values())

    def followers(self) -> list[tuple[NamespaceInfo, Send]]:
        """Those that want to hear of removals."""
        return [
            (said.profile, engine.send)
            for engine, said in self._described.items()
            if said.follows_removals and said.profile
        ]

    def describe(self, engine: EngineSession, said: wire.EngineInfo) -> None:
        engine.said = self._described[engine] = said
        self._tiers.searches.epochs.use(said.namespace)  # Its own cache may be invalidated.
        orders = self._orders(engine, said)
        if orders.epoch or orders.mode is not Mode.ON:
            engine.send(orders)

    def disconnect(self, engine: EngineSession) -> None:
        self._described.pop(engine, None)

    def lookup(self, engine: EngineSession, lookup: wire.Lookup) -> None:
        if not 0 <= lookup.origin.epoch < MAX_EPOCH or len(lookup.origin.namespace) > 1024:
            raise wire.ProtocolError("a malformed origin")
        self._rules.learn_epoch(lookup.origin.namespace, lookup.origin.epoch)
        self._tiers.lookup(lookup, partial(self._answer, engine, lookup, time.monotonic()))

    def report(self, engine: EngineSession, report: wire.StatsReport) -> None:
        explained = self._miss_analysis.call_for_client(self._journal.hear, engine.said, report)
        for name, count in (explained or reported_counts(report)).items():
            for counts in (self.counts, engine.counts):
                if name in counts or len(counts) < _MAX_COUNT_NAMES:
                    counts[name] = min(counts[name] + count, 1 << 56)

    def status(self) -> list[dict[str, Any]]:
        return [
            {
                "name": said.engine,
                "pid": engine.pid,
                "model": said.model,
                "role": said.role,
                "tenant": said.tenant,
                "mode": str(self._mode(engine)),
                "namespace": said.namespace,
                "fields": said.fields,
                "counts": dict(engine.counts),
            }
            for engine, said in sorted(self._described.items(), key=lambda item: item[0].pid)
            if said.role != FURTHER_RANK
        ]

    def _answer(
        self, engine: EngineSession, lookup: wire.Lookup, asked_at: float, reply: wire.Reply
    ) -> None:
        if not isinstance(reply, wire.Found):
            return engine.send(reply)
        # Only now: the search may have learnt of an invalidation from the backend.
        epoch = self._rules.epoch(lookup.origin.namespace)
        if epoch != lookup.origin.epoch:
            prefix, checkpoints = bytes(len(reply.prefix)), bytes(len(reply.checkpoints))
            reply = wire.Found(id=reply.id, prefix=prefix, checkpoints=checkpoints, num_seen=0)
        reply.epoch, reply.mode = epoch, self._mode(engine)
        engine.send(reply)
        if lookup.is_repeat:
            return None
        self.lookups.add(time.monotonic() - asked_at)
        for listener in self.listeners:
            listener(lookup, reply)
        return self._miss_analysis.call(self._journal.looked_up, engine.said, lookup, reply)

    def _pass_on(self, rule: pb.Rule) -> None:
        """An engine that is idle, or only decodes, makes no lookup from which to learn of it."""
        kind, _, name = rule.name.partition("/")
        for engine, said in self._described.items():
            if kind == "switch" or (kind == "invalidation" and name == said.namespace):
                engine.send(self._orders(engine, said))

    def _orders(self, engine: EngineSession, said: wire.EngineInfo) -> wire.ControlUpdate:
        epoch = self._rules.epoch(said.namespace)
        return wire.ControlUpdate(namespace=said.namespace, epoch=epoch, mode=self._mode(engine))

    def _mode(self, engine: EngineSession) -> Mode:
        said = engine.said
        return self._rules.mode(*said.names) if said else self._rules.mode()
