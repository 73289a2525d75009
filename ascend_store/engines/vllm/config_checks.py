"""Refuses engine configurations that would fail late or give wrong output with this connector."""

import copy
from typing import TYPE_CHECKING, Any

from ascend_store.core.errors import UnsupportedError
from ascend_store.engines.vllm.ascend.config_keys import read_flag
from ascend_store.engines.vllm.placement import names_only_the_pool
from ascend_store.engines.vllm.versions import release

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def check_config(config: "VllmConfig") -> None:
    """Raise `UnsupportedError`, with the feature's name and a remedy, if `config` is unsupported.

    vLLM may still be building `config` when this is called.
    """
    from vllm.platforms import current_platform

    check_launcher(config)
    check_cache_is_on_device(config)
    if current_platform.device_type == "npu":
        _check_quantised_caches_on_ascend(config)
        _check_pipeline_on_ascend(config)
        _check_experts_on_ascend(config)


def check_layers(config: "VllmConfig") -> None:
    """Raise `UnsupportedError` for problems that show only in the layers of a loaded model.

    This runs on a worker.
    """
    if not _is_consumer_that_prefills(config):
        return
    for layer in config.compilation_config.static_forward_context.values():
        kernel = getattr(layer, "impl", None)
        is_mla = any(base.__name__ == "AscendMLAImpl" for base in type(kernel).__mro__)
        if is_mla and getattr(getattr(kernel, "q_proj", None), "weight", True) is None:
            raise UnsupportedError(
                "MLAPO is refused on this kv_consumer: vllm-ascend has dropped the weights that a "
                "prefill needs, and a hit leaves the end of its prompt to prefill. Set "
                "--max-num-batched-tokens above 1024, or on vllm-ascend 0.35 set "
                "mlapo_keep_prefill_weights in --additional-config"
            )


def _is_consumer_that_prefills(config: "VllmConfig") -> bool:
    """Return whether this is a decode engine that must prefill whatever the pool lacks.

    That is so unless it also has a point-to-point connector, which delivers whole prompts.
    """
    transfer = config.kv_transfer_config
    return bool(transfer.kv_role == "kv_consumer" and names_only_the_pool(transfer))


def check_launcher(config: "VllmConfig") -> None:
    """Refuse `external_launcher` on several ranks, where each rank runs its own scheduler."""
    parallel = config.parallel_config
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise UnsupportedError(
            "the pool does not support external_launcher on several ranks: "
            "their schedulers would have to see the same hits at the same step"
        )


def check_cache_is_on_device(config: "VllmConfig") -> None:
    """Raise `UnsupportedError` for features that keep KV outside the rank's device cache, because
    that cache is all that the pool copies.

    vllm-ascend's own checks cannot be relied on for this, since they allow such features when this
    connector runs under one of vllm-ascend's connector names.
    """
    extra = _additional_config(config)
    features = {
        "HiSparse": release().uses_hisparse(config),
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
    """Refuse the quantised KV caches that vllm-ascend mishandles when there is a connector.

    vllm-ascend assumes that an engine with a connector either only prefills or only decodes. An
    engine that uses the pool does both: a hit can leave one token to compute, or many.
    """
    from vllm_ascend import utils

    transfer = config.kv_transfer_config
    if getattr(config.quant_config, "enable_c8_quant", False):
        raise UnsupportedError(
            "a checkpoint with a C8 KV cache is refused: with any connector, vllm-ascend skips its "
            "attention in a producer's decode steps and in a consumer's prefill steps. Use a "
            'checkpoint whose quant_model_description.json has no "kv_cache_type": "C8"'
        )
    prefills_as_consumer = transfer.kv_role == "kv_both" or _is_consumer_that_prefills(config)
    if getattr(config.quant_config, "enable_fa_quant", False) and prefills_as_consumer:
        from vllm_ascend.quantization.utils import enable_fa_quant

        without_connector = copy.copy(config)
        without_connector.kv_transfer_config = None
        if enable_fa_quant(config) != enable_fa_quant(without_connector):
            raise UnsupportedError(
                "a checkpoint with a quantised MLA cache (fa_quant_type) is refused for "
                f"{transfer.kv_role} on this chip: vllm-ascend would allocate that cache in 8 "
                "bits, and prefill it in 16. Use kv_producer, which also loads, saves and decodes"
            )
    if config.cache_config.cache_dtype == "mxfp8":
        predicates = ("uses_mooncake_connector", "uses_ascend_store_memcache")
        if not any(
            getattr(utils, predicate)(transfer)
            for predicate in predicates
            if hasattr(utils, predicate)
        ):
            raise UnsupportedError(
                "--kv-cache-dtype mxfp8 is refused: vllm-ascend runs it only beside a Mooncake "
                'connector, or under the name AscendStoreConnector with "backend": "memcache". '
                "Use one of those, or another --kv-cache-dtype"
            )


def _check_pipeline_on_ascend(config: "VllmConfig") -> None:
    """Refuse pipeline parallelism with a drafter and async scheduling on vllm-ascend 0.23.

    On a producer, that release does not send the sampled tokens to the earlier pipeline stages, so
    the output would be wrong. `Vllm023Compat.patch_worker` works around this, but not for steps
    that sample several tokens, as those with a drafter do.
    """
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


def _check_experts_on_ascend(config: "VllmConfig") -> None:
    """Refuse vllm-ascend's recompute scheduler on a data-parallel MoE decode engine that may have
    to prefill what the pool lacks.

    With that scheduler, the replicas do not exchange their batch sizes. A replica that prefills
    would therefore choose different collectives from its peers, and all of them would hang.
    """
    extra = _additional_config(config)
    options = extra | (extra.get("scheduler_config") or {})

    def is_on(name: str) -> bool:
        return read_flag(name, options.get(name))

    if (
        config.model_config.is_moe
        and config.parallel_config.data_parallel_size > 1
        and _is_consumer_that_prefills(config)
        and is_on("recompute_scheduler_enable")
        and not is_on("decoder_append_prefill_enable")
    ):
        raise UnsupportedError(
            "recompute_scheduler_enable is refused on a data-parallel kv_consumer with experts: a "
            "replica that prefills what the pool lacks would choose different collectives from "
            "its peers, and all would hang. Remove the option, or on vllm-ascend 0.35 also set "
            "decoder_append_prefill_enable"
        )


def _additional_config(config: "VllmConfig") -> dict[str, Any]:
    """Return `--additional-config`, or an empty dict if a program passed another kind of object."""
    return config.additional_config if isinstance(config.additional_config, dict) else {}
