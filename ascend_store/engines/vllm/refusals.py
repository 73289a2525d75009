"""Configurations in which an engine with this connector would fail late, or give wrong output."""

import copy
from typing import TYPE_CHECKING

from ascend_store.core.errors import UnsupportedError
from ascend_store.engines.vllm.ascend_keys import read_flag
from ascend_store.engines.vllm.versions import release

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def check_config(config: "VllmConfig") -> None:
    """Raise an error that names the feature and the cure. vLLM may still be building `config`."""
    from vllm.platforms import current_platform

    check_launcher(config)
    check_cache_is_on_device(config)
    if current_platform.device_type == "npu":
        _check_quantised_caches_on_ascend(config)
        _check_pipeline_on_ascend(config)


def check_launcher(config: "VllmConfig") -> None:
    parallel = config.parallel_config
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise UnsupportedError(
            "the pool does not support external_launcher on several ranks: "
            "their schedulers would have to see the same hits at the same step"
        )


def check_cache_is_on_device(config: "VllmConfig") -> None:
    """vllm-ascend allows these beside a connector of the old name, taking it for its own."""
    extra = config.additional_config if isinstance(config.additional_config, dict) else {}
    features = {
        "HiSparse": release().get(config.attention_config, "hisparse_config") is not None,
        "enable_kvpp": read_flag("enable_kvpp", extra.get("enable_kvpp")),
    }
    for name in ("sparse_kv_offload_config", "hamming_sparse"):
        section = extra.get(name)
        features[name] = isinstance(section, dict) and read_flag("enabled", section.get("enabled"))
    for name, is_on in features.items():
        if is_on:
            raise UnsupportedError(
                f"{name} is refused: it keeps KV, or what it derives from KV, outside the rank's "
                "own device cache, which is all that the pool copies"
            )


def _check_quantised_caches_on_ascend(config: "VllmConfig") -> None:
    """With any connector, vllm-ascend takes an engine for one that only prefills or only decodes.

    An engine that uses the pool does both: a hit can leave one token to compute, or many.
    """
    from vllm_ascend import utils

    transfer = config.kv_transfer_config
    if getattr(config.quant_config, "enable_c8_quant", False):
        raise UnsupportedError(
            "a checkpoint with a C8 KV cache is refused: with any connector, vllm-ascend skips its "
            "attention in a producer's decode steps and in a consumer's prefill steps. Use a "
            'checkpoint whose quant_model_description.json has no "kv_cache_type": "C8"'
        )
    if getattr(config.quant_config, "enable_fa_quant", False) and transfer.kv_role == "kv_both":
        from vllm_ascend.quantization.utils import enable_fa_quant

        without_connector = copy.copy(config)
        without_connector.kv_transfer_config = None
        if enable_fa_quant(config) != enable_fa_quant(without_connector):
            raise UnsupportedError(
                "a checkpoint with a quantised MLA cache (fa_quant_type) is refused for kv_both on "
                "this chip: vllm-ascend would allocate that cache in 8 bits, and fill it in 16. "
                "Use kv_producer, which also loads, saves and decodes"
            )
    if config.cache_config.cache_dtype == "mxfp8":
        rules = ("uses_mooncake_connector", "uses_ascend_store_memcache")
        if not any(getattr(utils, rule)(transfer) for rule in rules if hasattr(utils, rule)):
            raise UnsupportedError(
                "--kv-cache-dtype mxfp8 is refused: vllm-ascend runs it only beside a Mooncake "
                'connector, or under the name AscendStoreConnector with "backend": "memcache". '
                "Use one of those, or another --kv-cache-dtype"
            )


def _check_pipeline_on_ascend(config: "VllmConfig") -> None:
    """`Release023.adopt_worker` cures this fault, except where a step samples several tokens."""
    if (
        release().name == "0.23"
        and config.parallel_config.pipeline_parallel_size > 1
        and config.speculative_config is not None
        and config.scheduler_config.async_scheduling
    ):
        raise UnsupportedError(
            "pipeline parallelism with a drafter and async scheduling is refused: vllm-ascend 0.23 "
            "does not send the sampled tokens to the earlier stages, so every token after the "
            "first would be wrong. Add --no-async-scheduling"
        )
