"""Where a rank stands in vLLM's grid, which counts by stage, then by PCP rank, then by TP rank."""

import os
import re
from typing import TYPE_CHECKING

from ascend_store.pool_client.lookup_client import default_name

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def engine_name(config: "VllmConfig") -> str:
    """The same for a scheduler and its ranks. Data-parallel replicas share an `instance_id`."""
    return f"{config.instance_id} {config.parallel_config.data_parallel_index}"


def public_name(config: "VllmConfig", given: str) -> str:
    """What the operator calls the engine. Its first device, unlike its pid, outlasts a restart."""
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    device = (visible or "").partition(",")[0].strip()[:12]
    name, parallel = given or default_name(device and f"dev{device}"), config.parallel_config
    # A dense model's replicas each believe themselves alone, and only their ids tell.
    has_peers = re.search(r"_dp\d+$", config.kv_transfer_config.engine_id or "")
    if has_peers or parallel.data_parallel_size > 1 or parallel.data_parallel_index:
        return f"{name}-dp{parallel.data_parallel_index}"
    return name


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
