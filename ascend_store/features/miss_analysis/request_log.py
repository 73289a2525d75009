"""Recent requests, and why each hit no further."""

import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ascend_store.core.reasons import Reason
from ascend_store.features.miss_analysis.causes import MissCause
from ascend_store.features.miss_analysis.classifier import MissClassification, MissClassifier
from ascend_store.features.miss_analysis.eviction_reasons import REASONS, EvictionReasonTable
from ascend_store.features.miss_analysis.miss_stats import MissCounts, MissStats, Tallies
from ascend_store.node.engine_sessions import MISS_REASON_BY_COUNT, MISSED_PREFIX, reported_counts
from ascend_store.node.memory.index import unpack
from ascend_store.node.plugins import NodeObserver
from ascend_store.protocol import wire
from ascend_store.protocol.request_stats import RequestStats
from ascend_store.rules.model import Rules

MAX_REQUESTS = 10_000
MAX_BYTES = 64 << 20
"""Of keys. At blocks of 16, a token takes one."""
_MAX_ID = 1024
_MAX_PARTS = 16
"""Of a visit's hits, and of its misses."""
_MAX_TOKENS = 1 << 31
_SHARD_MISSING = REASONS.index(Reason.SHARD_MISSING)
_ID_FORMS = (
    "{}",
    r"(\d+_)?{}-[0-9a-f]{{8}}",
    r"(\d+_)?([a-z]+-){{0,2}}{}([-_]\d+)?(-[0-9a-f]{{8}})?",
)
"""From the closest. Around a client's id vLLM puts a sample's number, the kind of call, a prompt's
number and eight random digits.
"""
_NOBODY = wire.EngineInfo(model="", role="", namespace="", fields={})

_Key = tuple[str, str, int]
"""An engine, a request, and its length, which a preemption changes."""


@dataclass(slots=True, eq=False)
class RequestRecord:
    """One request's way to being admitted. A preempted request has several."""

    request_id: str = ""
    engine: str = ""
    num_tokens: int = 0
    model: str = ""
    namespace: str = ""
    arrived_ns: int = 0
    """No two have the same."""
    keys: bytes = b""
    salt: bytes = b""
    adapter: str = ""
    classification: MissClassification = field(default_factory=MissClassification)
    stats: RequestStats | None = None

    @property
    def key(self) -> _Key:
        return self.engine, self.request_id, self.num_tokens

    def misses(self) -> Iterator[tuple[Reason, MissCause, int]]:
        """In the prompt's order: what the engine said, what the node knows, and the tokens."""
        if (visit := self.stats) is not None:
            start = visit.num_local + sum(num_tokens for _, num_tokens in visit.hits)
            for reason, num_tokens in visit.misses:
                for cause, share in self.classification.split(reason, start, start + num_tokens):
                    yield reason, cause, share
                start += num_tokens


class RequestLog(NodeObserver):
    """Joins each request's lookup with its engine's later report on that request."""

    def __init__(
        self, classifier: MissClassifier, reasons: EvictionReasonTable, rules: Rules
    ) -> None:
        self.classifier, self.stats = classifier, MissStats(rules.clock)
        self.records: deque[RequestRecord] = deque()
        """The oldest first."""
        self._reasons, self._rules = reasons, rules
        self._latest: dict[_Key, RequestRecord] = {}
        self._size_bytes = self._last_ns = 0

    def on_lookup_answered(
        self, engine: wire.EngineInfo | None, lookup: wire.LookupRequest, found: wire.LookupResult
    ) -> None:
        """Classify the misses now, since the request's own save will soon cover their traces."""
        if not lookup.request_id:
            return
        engine, origin = engine or _NOBODY, lookup.owner
        record = self._latest.get((engine.engine, lookup.request_id, lookup.num_tokens))
        if record is None or record.stats is not None:
            record = RequestRecord(
                lookup.request_id, engine.engine, lookup.num_tokens, engine.model
            )
            self._add(record)
        self._size_bytes += len(lookup.prefix) - len(record.keys)
        record.namespace, record.adapter = origin.namespace[:_MAX_ID], lookup.adapter
        record.keys, record.salt = lookup.prefix, origin.salt[:_MAX_ID]
        if origin.epoch == found.epoch and (
            profile := self._rules.namespaces.get(origin.namespace)
        ):
            before, now = record.classification, self.classifier.classify(profile, lookup, found)
            # A request that is preempted before it is reported finds what it has saved itself.
            record.classification = now if now.pages else now._replace(pages=before.pages)
        self._trim()

    def explain_report(
        self, engine: wire.EngineInfo | None, report: wire.StatsReport
    ) -> Counter[str]:
        """Record the report's requests. Return its counts, each miss under its best reason."""
        counts = reported_counts(report)
        tallies: Tallies = {}
        for visit in filter(_is_sound, report.requests):
            record = self._visited(engine or _NOBODY, visit)
            cases: dict[Reason, MissCause] = {}
            for said, cause, num_tokens in record.misses():
                moved = min(num_tokens, counts[MISSED_PREFIX + said])
                counts[MISSED_PREFIX + said] -= moved
                counts[MISSED_PREFIX + cause.reason] += moved
                cases.setdefault(cause.reason, cause)
            for reason, cause in cases.items():
                tally = tallies.setdefault(reason, MissCounts())
                tally.num_requests += 1
                tally.latest = (record.request_id, cause)
        # The tokens come from the counts, which an engine keeps when it has to drop visits.
        for name, count in (counts := +counts).items():
            if name in MISS_REASON_BY_COUNT or name == "tokens_hit":
                tallies.setdefault(MISS_REASON_BY_COUNT.get(name), MissCounts()).num_tokens += count
        if tallies:
            self.stats.add(tallies)
        for loss in report.dropped_saves:
            keys = unpack(loss.keys)
            # A rank's failure is a loss to the engine, and the node has seen what it left.
            keys = keys[self._reasons.of(keys)[0] != _SHARD_MISSING]
            self._reasons.note(keys, loss.reason, self._rules.clock())
        self._trim()
        return counts

    def status(self) -> dict[str, Any]:
        """Return this feature's part of the node's status."""
        return {"recent": self.recent()}

    def recent(self) -> dict[str, int | float]:
        """Return the last minute's hit rate, as the fields of the admin API's `Recent`."""
        tallies = self.stats.since(60)
        asked = min(sum(tally.num_tokens for tally in tallies.values()), 1 << 62)
        hit = min(tallies.get(None, MissCounts()).num_tokens, asked)
        rate = {"hit_rate": hit / asked} if asked else {}
        return {"tokens_asked": asked, "tokens_hit": hit, **rate}

    def find(self, request_id: str) -> list[RequestRecord]:
        """By the engine's own id, or the one that its client knows. The oldest first."""
        alike = (
            [each for each in self.records if request_id in each.request_id] if request_id else []
        )
        for form in _ID_FORMS if alike else ():
            pattern = re.compile(form.format(re.escape(request_id)))
            if found := [each for each in alike if pattern.fullmatch(each.request_id)]:
                return found
        return []

    def _visited(self, engine: wire.EngineInfo, visit: RequestStats) -> RequestRecord:
        request = visit.request_id[:_MAX_ID]
        record = self._latest.get((engine.engine, request, visit.num_tokens))
        if record is None:  # its lookup went to another node, or to none
            record = RequestRecord(request, engine.engine, visit.num_tokens, engine.model)
            record.namespace = engine.namespace
            self._add(record)
        elif record.stats is not None:
            self._add(record := replace(record))
        record.stats = visit._replace(request_id=request)
        return record

    def _add(self, record: RequestRecord) -> None:
        record.arrived_ns = self._last_ns = max(int(self._rules.clock() * 1e9), self._last_ns + 1)
        self.records.append(record)
        self._latest[record.key] = record
        self._size_bytes += len(record.keys)

    def _trim(self) -> None:
        while len(self.records) > MAX_REQUESTS or self._size_bytes > MAX_BYTES:
            oldest = self.records.popleft()
            self._size_bytes -= len(oldest.keys)
            if self._latest.get(oldest.key) is oldest:
                del self._latest[oldest.key]


def _is_sound(visit: RequestStats) -> bool:
    sizes = [visit.num_tokens, visit.num_local, *(n for _, n in (*visit.hits, *visit.misses))]
    return len(sizes) <= 2 + 2 * _MAX_PARTS and 0 <= min(sizes) <= max(sizes) < _MAX_TOKENS
