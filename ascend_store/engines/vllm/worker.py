"""The connector's worker side: it passes each step's jobs to the engine-neutral `Worker`."""

import logging
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from vllm.v1.worker.worker_base import WorkerBase

from ascend_store.core.errors import UnsupportedError
from ascend_store.core.jobs import Job, JobOutcome
from ascend_store.engines.patching import caller
from ascend_store.engines.vllm.identity.namespace_fields import layer_fields, model_fields
from ascend_store.engines.vllm.identity.worker_digests import FileDigests, WorkerDigests
from ascend_store.engines.vllm.kv_layout.groups import StoredGroups
from ascend_store.engines.vllm.kv_layout.layer_shards import (
    committed_blocks,
    content_bytes,
    count_replicas,
    layer_shard,
)
from ascend_store.engines.vllm.kv_layout.parallel import engine_name, pipeline_stage
from ascend_store.engines.vllm.metadata import ConnectorMetadata, Handshake
from ascend_store.engines.vllm.versions import release
from ascend_store.pool_client.transfer_mode import open_transfer_client
from ascend_store.settings import Settings
from ascend_store.worker.kv_cache import KVCache
from ascend_store.worker.worker import Worker

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

logger = logging.getLogger(__name__)

_IDLE_WAIT_S = 0.002
"""How long an idle step waits for a load.

Without a wait, the engine would spin through empty steps and take the GIL and a core from the copy.
The wait is short because a new request's first step queues behind it.
"""
_DRAIN_TIMEOUT_FACTOR = 10
"""`drain` waits for at most this multiple of the `transfer_timeout` setting."""

_workers: "weakref.WeakValueDictionary[object, ConnectorWorker]" = weakref.WeakValueDictionary()
"""The `ConnectorWorker`s in this process, by `_registry_key`. The `rpc_` functions are given only
vLLM's worker, and find its `ConnectorWorker` here.
"""


def _registry_key(config: "VllmConfig", position: int) -> object:
    """Return the key under which the `ConnectorWorker` for this config is stored in `_workers`.

    The key is the identity of the parallel config, together with the connector's `position` in a
    MultiConnector. Each child of a MultiConnector gets a copy of the worker's config, and the
    parallel config is the one object that those copies share with the original. The `instance_id`
    would not work, because under the `uni` executor the engine core assigns a new one to the
    worker's config after it has started.
    """
    return id(config.parallel_config), position


class ConnectorWorker:
    """Runs the jobs of each step on one rank's KV cache."""

    def __init__(
        self,
        config: "VllmConfig",
        settings: Settings,
        stored: StoredGroups,
        cache_config: "KVCacheConfig",
        tensors: Mapping[str, object],
        position: int,
    ) -> None:
        """Work out this rank's layout from its KV cache `tensors`, open a client of the pool, and
        start hashing the weight files.

        `position` is the connector's index among a MultiConnector's children, or 0. Raises
        `UnsupportedError` if the pool cannot store these tensors.
        """
        groups = [cache_config.kv_cache_groups[i] for i in stored.group_ids]
        _check_every_cache_is_known(cache_config, tensors)
        specs = {name: spec for group in groups for name, spec in group.kv_cache_specs.items()}
        # vLLM gives a connector the caches but not the model. An RPC could reach the model only
        # after warm-up, which is too late to lay out the caches or to overlap hashing with it.
        worker = caller(WorkerBase)
        shards = {}
        models = _models(worker) if worker is not None else []
        replicas = count_replicas(models)
        for name, spec in specs.items():
            cache = release().tensors(config, name, spec, tensors[name])
            if release().has_extensible_cache(config):
                cache = committed_blocks(cache, spec, cache_config.num_blocks)
            shards[name] = layer_shard(config, name, spec, cache, replicas.get(name, 1))
        self._cache = KVCache(
            [{name: shards[name] for name in group.layer_names} for group in groups],
            [cache_config.num_blocks] * len(groups),
            settings.copy_threads,
        )
        for group in self._cache.layout.layers:
            for name, layer in group.items():
                if layer.block_bytes < content_bytes(specs[name]):
                    raise UnsupportedError(
                        f"the cache of {name} has {layer.block_bytes} bytes per block, "
                        f"but its spec requires {content_bytes(specs[name])}"
                    )
        rank = config.parallel_config.rank % config.parallel_config.world_size
        layers = {name: layer_fields(config, name, spec) for name, spec in specs.items()}
        parallel = config.parallel_config
        num_local_ranks = parallel.local_world_size * max(1, parallel.data_parallel_size_local)
        self._pool = open_transfer_client(
            settings, self._cache.device, num_local_ranks, engine_name(config)
        )
        layout = replace(
            self._cache.layout, stage=pipeline_stage(config), node=self._pool.location_id
        )
        self._handshake = Handshake(rank, layout, layers, model_fields(config))
        self._worker = Worker(self._pool, rank)
        self._drain_timeout_s = _DRAIN_TIMEOUT_FACTOR * settings.transfer_timeout
        self._idle = False
        self._saves: list[Job] = []
        self._outcomes: list[JobOutcome] = []
        self._ended_loads: dict[str, bool] = {}
        self._config = config  # keeps the `id` in the registry key from being reused
        # Each host has its own copy of the weight files, and any one of the copies may differ.
        is_first_on_host = getattr(worker, "local_rank", rank) % parallel.local_world_size == 0
        hashes_weight_files = (rank == 0 or is_first_on_host) and not settings.weights_id
        # vLLM registers its caches again when it wakes, and the digests carry over.
        previous = _workers.get(_registry_key(config, position))
        model = models[0] if models else None
        self.digests: WorkerDigests = (
            previous.digests if previous else WorkerDigests(config, model, hashes_weight_files)
        )
        _workers[_registry_key(config, position)] = self

    def handshake(self) -> Handshake:
        """Register the pool's host memory, and return this rank's layout.

        The scheduler calls this once vLLM has captured its graphs.
        """
        self._pool.register_for(self._cache.device)
        return self._handshake

    def begin_step(self, step: ConnectorMetadata) -> None:
        """Start the step's loads, and queue its saves for `start_saves`.

        The loads start here because vLLM calls `start_load_kv` only after the forward pass, which
        would be too late.
        """
        self._idle, self._worker.loads_cancelled_through = step.idle, step.last_stale_load
        self._worker.submit((job for job in step.jobs if job.is_load), self._cache)
        self._saves += [job for job in step.jobs if not job.is_load]
        if not step.computes:  # not every runner calls `wait_for_save` in such a step
            self.start_saves()

    def start_saves(self) -> None:
        """Start the saves that `begin_step` queued."""
        saves, self._saves = self._saves, []
        self._worker.submit(saves, self._cache)

    def take_ended_loads(self) -> dict[str, bool]:
        """Return, for each request whose load has ended, whether that load failed."""
        if self._idle:
            self._idle = False
            self._worker.wait_for_a_load(_IDLE_WAIT_S)
        self._collect()
        ended, self._ended_loads = self._ended_loads, {}
        return ended

    def take_outcomes(self) -> list[JobOutcome]:
        """Return the outcomes of the jobs that were collected since the last call."""
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def drain(self, jobs: list[Job], last_job_id: int) -> list[JobOutcome]:
        """Run `jobs`, wait for all copies up to a timeout, and return the outcomes of the ended
        jobs.

        Any save that is then unfinished and has an id up to `last_job_id` is cancelled, so the
        caller may free the blocks of those saves.
        """
        self._worker.submit(jobs, self._cache)
        self._worker.wait_for_all(self._drain_timeout_s)
        self._worker.saves_cancelled_through = last_job_id
        self._collect()
        return self.take_outcomes()

    def wait_for_copies(self) -> None:
        """Wait for every copy, with no timeout, because the blocks are about to be freed."""
        self._worker.wait_for_all()

    def close(self) -> None:
        self.digests.cancel_live()
        self._worker.close()
        self._pool.close()

    def _collect(self) -> None:
        """Record the outcomes of the jobs that have ended."""
        for job, failure in self._worker.take_ended():
            self._outcomes.append(JobOutcome(job.id, failure))
            if job.is_load:
                self._ended_loads[job.request_id] = failure is not None
                if failure is not None:
                    logger.warning("the load for request %s failed: %s", job.request_id, failure)


def _check_every_cache_is_known(config: "KVCacheConfig", tensors: Mapping[str, object]) -> None:
    """Raise `UnsupportedError` if one of `tensors` belongs to no KV cache group, or if a group's
    layer has no tensor.

    The pool stores only the groups, so every hit would omit such a tensor, and the model's output
    would be wrong.
    """
    named = {name for group in config.kv_cache_groups for name in group.layer_names}
    if missing := sorted(named - set(tensors)):
        raise UnsupportedError(f"the engine gave the pool no tensor for {missing[0]}")
    shared = {_memory_identity(tensors[name]) for name in named}  # a layer may read another's KV
    for name, tensor in tensors.items():
        if _memory_identity(tensor) not in shared:
            raise UnsupportedError(
                f"the cache {name} is in no KV cache group, so it cannot be stored"
            )


def _models(worker: Any) -> list[torch.nn.Module]:
    """Return the worker's model, and its drafter's model if it has one."""
    models = (worker.get_model(), release().draft_model(worker))
    return [model for model in models if model is not None]


def _memory_identity(tensor: object) -> object:
    """Return a value that is equal for two caches if they are the same view of the same memory."""
    if isinstance(tensor, tuple | list):
        return tuple(map(_memory_identity, tensor))
    if not isinstance(tensor, torch.Tensor):
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride()


# The scheduler runs these on every worker, between steps, through vLLM's `collective_rpc`.


def rpc_handshake(worker: Any, position: int) -> Handshake | None:
    connector_worker = _workers.get(_registry_key(worker.vllm_config, position))
    return connector_worker.handshake() if connector_worker is not None else None


def rpc_drain(worker: Any, position: int, jobs: list[Job], last_job_id: int) -> list[JobOutcome]:
    return _workers[_registry_key(worker.vllm_config, position)].drain(jobs, last_job_id)


def rpc_wait_for_copies(worker: Any, position: int) -> None:
    _workers[_registry_key(worker.vllm_config, position)].wait_for_copies()


def rpc_file_digests(worker: Any, position: int) -> FileDigests | None:
    return _workers[_registry_key(worker.vllm_config, position)].digests.files(_models(worker))


def rpc_start_live_digest(worker: Any, position: int) -> list[str]:
    return _workers[_registry_key(worker.vllm_config, position)].digests.start_live(_models(worker))


def rpc_live_digest(worker: Any, position: int, timeout_s: float) -> str | None:
    return _workers[_registry_key(worker.vllm_config, position)].digests.live(timeout_s)


def rpc_cancel_live_digest(worker: Any, position: int) -> None:
    _workers[_registry_key(worker.vllm_config, position)].digests.cancel_live()
