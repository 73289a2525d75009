"""The server in which the storage backend finds itself."""

import logging
import os
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from ascend_store.core.errors import SettingsError, UnsupportedError
from ascend_store.core.layouts import DIRECT
from ascend_store.engines.sglang import identity, weights
from ascend_store.engines.sglang.host_pools import Ranks
from ascend_store.pool.index_client import default_name
from ascend_store.scheduler.fingerprint import UnreadableWeightsError
from ascend_store.settings import Settings

logger = logging.getLogger(__name__)


class Host(NamedTuple):
    name: str
    role: str
    model: str
    fields: Mapping[str, object]
    checkpoint: str
    """The name of the weights as they were loaded."""
    lookahead: int = 0
    num_heads: int = 0
    ranks_per_machine: int = 1

    def ranks(self, config: Any, place: str) -> Ranks:
        """`config` is SGLang's `HiCacheStorageConfig`."""
        machines = [rank // self.ranks_per_machine for rank in range(config.tp_size)]
        own = machines[config.tp_rank]
        places = tuple(place if at == own or place == DIRECT else str(at) for at in machines)
        stage = ""
        if config.pp_size > 1:
            partition = os.environ.get("SGLANG_PP_LAYER_PARTITION", "evenly")
            stage = f"stage {config.pp_rank} of {config.pp_size}, divided {partition}"
        # An MLA pool differs between ranks if it also holds the heads of a drafter. Releases
        # without `is_rank_replicated` have no such pool.
        is_replicated = getattr(config, "is_rank_replicated", config.is_mla_model)
        return Ranks(config.tp_rank, places, stage, is_replicated, self.num_heads)


def refuse_unsupported(config: Any) -> None:
    if config.attn_cp_size > 1 or config.dcp_size > 1:
        raise UnsupportedError("the pool cannot store SGLang's pages under context parallelism")


def alone(config: Any, settings: Settings) -> Host:
    """For a program that drives SGLang's host pools with no server."""
    if not settings.weights_id:
        raise SettingsError("outside an SGLang server, name the model with the setting weights_id")
    name, checkpoint = settings.engine_name or default_name(), f"named {settings.weights_id}"
    model, fields = config.model_name or "", {"engine": "sglang host pools"}
    return Host(name, "sglang", model, fields, checkpoint, ranks_per_machine=config.tp_size)


def of_scheduler(scheduler: Any, live: weights.Weights, config: Any, settings: Settings) -> Host:
    """All ranks that divide a page call this together."""
    from sglang.srt.runtime_context import get_parallel

    given, parallel = identity.arguments(), get_parallel()
    fields, why_private = identity.model_fields(), ""
    try:
        fields |= identity.adapter_fields(live.loaded_after_ns)
        checkpoint = f"named {settings.weights_id}"
        if not settings.weights_id:
            checkpoint = identity.checkpoint_id(live.loaded_after_ns)
    except (UnreadableWeightsError, OSError) as error:
        checkpoint, why_private = "", str(error)
    name = settings.engine_name or default_name(str(given["port"]))
    if given["dp_size"] > 1 or parallel.attn_dp_size > 1:
        name += f"-dp{config.dp_rank or parallel.dp_rank or 0}"
    every = weights.gather((checkpoint, why_private, secrets.token_hex(16), name))
    _, _, token, name = every[0]
    if len({each[0] for each in every}) > 1 or not checkpoint:
        logger.warning(
            "this server's pages are private, since its weights have no fingerprint: %s. "
            "To share them, name the weights with the weights_id setting",
            max(each[1] for each in every) or "its ranks see different files",
        )
        checkpoint = f"private {token}"
        if given["lora_paths"] or given["uno_lora_path"]:  # a weight version does not name these
            fields["adapters"] = checkpoint
    mode = given["disaggregation_mode"]
    return Host(
        name,
        "sglang" if mode == "null" else f"sglang {mode}",
        given["served_model_name"],
        fields,
        checkpoint,
        int(scheduler.spec_algorithm.is_eagle()),
        identity.num_plain_heads(),
        max(1, parallel.tp_size * parallel.pp_size // given["nnodes"]),
    )
