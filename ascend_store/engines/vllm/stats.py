"""Reports the connector's counters through vLLM's stats log line and its /metrics endpoint."""

from collections import Counter
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from ascend_store.core.pages import Tier

# When vLLM re-initialises its metrics, it unregisters only those that start with "vllm:".
_PREFIX = "vllm:ascend_store_"
_COUNTERS = {
    "tokens_hit": ("Tokens loaded from the pool.", ["tier"]),
    "tokens_missed": ("Tokens that the pool did not supply.", ["reason"]),
    "saves_dropped": ("Saves that did not reach the pool.", ["reason"]),
}


class ConnectorStats(KVConnectorStats):
    """The increase of each counter since the last report.

    The keys of `data` have the form `counter.label`, such as `tokens_missed.not_stored`.
    """

    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "ConnectorStats") -> "ConnectorStats":
        return ConnectorStats(dict(Counter(self.data) + Counter(other.data)))

    def reduce(self) -> dict[str, int]:
        return dict(sorted(self.data.items()))

    def is_empty(self) -> bool:
        return not self.data


class PromMetrics(KVConnectorPromMetrics):
    """Adds each report of `ConnectorStats` to Prometheus counters in vLLM's API server."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._counters = {
            name: self._counter_cls(
                name=_PREFIX + name, documentation=text, labelnames=self._labelnames + labels
            )
            for name, (text, labels) in _COUNTERS.items()
        }
        for engine in self.per_engine_labelvalues.values():
            for tier in Tier:
                self._counters["tokens_hit"].labels(*engine, str(tier))  # shows as 0 until a hit

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for name, count in transfer_stats_data.items():
            counter, _, label = name.partition(".")
            if label and counter in _COUNTERS:  # skip plain `tokens_hit`, the sum of all tiers
                self._counters[counter].labels(*engine, label).inc(count)
