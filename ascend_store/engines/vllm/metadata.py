"""The messages between the connector's scheduler side and its workers. vLLM carries them."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from ascend_store.core.jobs import Job, JobOutcome
from ascend_store.core.layouts import RankLayout


@dataclass
class Handshake:
    """A worker's description of its KV cache, which the scheduler side collects at start-up."""

    rank: int
    layout: RankLayout
    layers: dict[str, dict[str, str]]
    """For each layer's name, the namespace fields that determine its bytes, apart from the parallel
    layout (see `layer_fields`).
    """
    model: dict[str, object]
    """The namespace fields from the model's config, as this worker sees it."""


@dataclass
class ConnectorMetadata(KVConnectorMetadata):
    """The loads and saves that the scheduler side sends to the workers with one step."""

    jobs: list[Job]
    idle: bool = False
    """Whether the engine has nothing to compute until a load ends."""
    last_stale_load: int = 0
    """Loads with a job id up to this one were planned for earlier weights, and must fail."""
    computes: bool = True
    """Whether this step runs a forward pass."""


@dataclass
class WorkerOutcomes(KVConnectorWorkerMetadata):
    """The outcomes of the jobs that ended on the workers. vLLM merges those of all ranks."""

    outcomes: list[JobOutcome]

    def aggregate(self, other: "WorkerOutcomes") -> "WorkerOutcomes":
        return WorkerOutcomes(self.outcomes + other.outcomes)
