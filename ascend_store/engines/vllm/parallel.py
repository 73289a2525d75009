"""Where a rank stands in vLLM's grid, which counts by stage, then by PCP rank, then by TP rank."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def engine_name(config: "VllmConfig") -> str:
    """The same for a scheduler and its ranks. Data-parallel replicas share an `instance_id`."""
    return f"{config.instance_id} {config.parallel_config.data_parallel_index}"


def stage_size(config: "VllmConfig") -> int:
    parallel = config.parallel_config
    return int(parallel.tensor_parallel_size * parallel.prefill_context_parallel_size)


def stage_of(config: "VllmConfig") -> int:
    parallel = config.parallel_config
    return int(parallel.rank % parallel.world_size // stage_size(config))


def context_of(config: "VllmConfig") -> str:
    """How a block's tokens are divided among ranks. Empty if they are not."""
    parallel = config.parallel_config
    dcp, pcp = parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size
    if dcp == pcp == 1:
        return ""
    return f"dcp {dcp}, pcp {pcp}, interleave {parallel.cp_kv_cache_interleave_size}"
