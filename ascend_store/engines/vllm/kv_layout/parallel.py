"""Locates a rank in vLLM's parallel layout, and names the engine that it belongs to.

vLLM numbers its ranks by pipeline stage, then by prefill context parallel (PCP) rank, and then by
TP rank:

    rank % world_size = (stage * pcp_size + pcp_rank) * tp_size + tp_rank
"""

import os
import re
from typing import TYPE_CHECKING

from ascend_store.pool_client.lookup_client import default_name

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def engine_name(config: "VllmConfig") -> str:
    """Return the internal name by which the node matches a scheduler with its ranks.

    It includes the DP index, because data-parallel replicas share one `instance_id`.
    """
    return f"{config.instance_id} {config.parallel_config.data_parallel_index}"


def public_name(config: "VllmConfig", given: str) -> str:
    """Return the engine's name as the operator sees it. `given` is the `engine_name` setting.

    The default name includes the engine's first device, which unlike its pid survives a restart.
    """
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    device = (visible or "").partition(",")[0].strip()[:12]
    name, parallel = given or default_name(device and f"dev{device}"), config.parallel_config
    # Each replica of a dense model reports a DP size of 1. Only its engine id shows that it has
    # peers.
    has_peers = re.search(r"_dp\d+$", config.kv_transfer_config.engine_id or "")
    if has_peers or parallel.data_parallel_size > 1 or parallel.data_parallel_index:
        return f"{name}-dp{parallel.data_parallel_index}"
    return name


def stage_size(config: "VllmConfig") -> int:
    """Return the number of ranks in one pipeline stage."""
    parallel = config.parallel_config
    return int(parallel.tensor_parallel_size * parallel.prefill_context_parallel_size)


def pipeline_stage(config: "VllmConfig") -> int:
    """Return the index of this rank's pipeline stage."""
    parallel = config.parallel_config
    return int(parallel.rank % parallel.world_size // stage_size(config))


def context_parallel_layout(config: "VllmConfig") -> str:
    """Describe how context parallelism divides a block's tokens among ranks, or return ""."""
    parallel = config.parallel_config
    dcp, pcp = parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size
    if dcp == pcp == 1:
        return ""
    return f"dcp {dcp}, pcp {pcp}, interleave {parallel.cp_kv_cache_interleave_size}"
