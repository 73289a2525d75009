"""What travels between the connector's two sides, on vLLM's own channels."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from ascend_store.core.jobs import Job, JobOutcome
from ascend_store.core.layouts import RankLayout


@dataclass
class Handshake:
    rank: int
    layout: RankLayout
    layers: dict[str, dict[str, str]]
    """By layer, what decides its bytes, without anything that follows from the parallel layout."""
    model: dict[str, object]


@dataclass
class ConnectorMetadata(KVConnectorMetadata):
    jobs: list[Job]
    idle: bool = False
    """The engine has nothing to compute until a load ends."""
    last_stale_load: int = 0
    computes: bool = True


@dataclass
class WorkerOutcomes(KVConnectorWorkerMetadata):
    outcomes: list[JobOutcome]

    def aggregate(self, other: "WorkerOutcomes") -> "WorkerOutcomes":
        return WorkerOutcomes(self.outcomes + other.outcomes)
