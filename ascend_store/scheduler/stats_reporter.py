"""What the operator is to learn from this engine, until a node has taken it."""

from collections import Counter, deque

from ascend_store.core.pages import KEY_BYTES
from ascend_store.core.reasons import Reason
from ascend_store.protocol.clients import MAX_REQUEST_CHARS, LookupClient
from ascend_store.protocol.request_stats import DroppedSave, RequestStats

_INTERVAL_S = 1.0
"""Each report wakes the node, so a busy engine gathers for a while."""
MAX_VISITS = 256
MAX_LOSSES = 256
_MAX_LOSS_BYTES = 1024 * KEY_BYTES
"""A hit stops at the first page that is absent, so the leading keys say most."""


class StatsReporter:
    """While no node takes them, the oldest visits and losses go. Their counts stay."""

    def __init__(self, pool: LookupClient, now: float) -> None:
        self._pool = pool
        self.counts: Counter[str] = Counter()
        self._sent: Counter[str] = Counter()
        self._visits: deque[RequestStats] = deque(maxlen=MAX_VISITS)
        self._losses: deque[DroppedSave] = deque(maxlen=MAX_LOSSES)
        self._due = now + _INTERVAL_S

    def visit(self, visit: RequestStats) -> None:
        for tier, num_tokens in visit.hits:
            self.counts["tokens_hit"] += num_tokens
            self.counts[f"tokens_hit.{tier}"] += num_tokens
        for reason, num_tokens in visit.misses:
            self.counts[f"tokens_missed.{reason}"] += num_tokens
        if len(visit.request) > MAX_REQUEST_CHARS:
            visit = visit._replace(request=visit.request[:MAX_REQUEST_CHARS])
        if visit.request:
            self._visits.append(visit)
            if 2 * len(self._visits) >= MAX_VISITS:
                self._due = 0.0

    def drop(self, reason: Reason, keys: bytes = b"") -> None:
        """One save, of these pages, will not reach the pool."""
        self.counts[f"saves_dropped.{reason}"] += 1
        if keys:
            self._losses.append(DroppedSave(reason, keys[:_MAX_LOSS_BYTES]))

    def has_visit(self, request_id: str) -> bool:
        name = request_id[:MAX_REQUEST_CHARS]
        return any(visit.request == name for visit in self._visits)

    def send(self, now: float, at_once: bool) -> None:
        if (self.counts or self._visits) and (at_once or now > self._due):
            self._due = now + _INTERVAL_S
            if self._pool.report(self.counts, self._visits, self._losses):
                self._sent.update(self.counts)
                self.counts.clear()
                self._visits.clear()
                self._losses.clear()

    def totals(self) -> Counter[str]:
        """Every count since the start."""
        return self._sent + self.counts
