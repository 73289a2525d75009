"""The namespace's fields: the parts of an SGLang server's configuration that determine its KV.

SGLang's own keys cover only the tokens. These functions work only in a scheduler's process, after
SGLang has published its configuration there.
"""

import json
import logging
import os
import re
from array import array
from contextlib import suppress
from importlib import metadata
from typing import Any

from ascend_store.core.block_hashing import SGLANG, BlockHashScheme, block_hashes
from ascend_store.core.specs import CacheSpec
from ascend_store.engines.hugging_face import config_fields, plain
from ascend_store.engines.sglang import versions
from ascend_store.engines.sglang.identity.neutral_options import (
    HARMLESS_OPTIONS,
    HARMLESS_VARIABLES,
)

logger = logging.getLogger(__name__)

_KERNEL_PACKAGES = {"torch", "torch-npu", "triton", "triton-ascend", "sgl-kernel", "sglang-kernel"}
_KERNEL_PACKAGES |= {"sgl-kernel-npu", "flashinfer-python", "amd-aiter", "sgl-deep-gemm"}
_KV_OPTIONS = re.compile(
    r"(prefill_)?kv_cache_\w*dtype|model_impl|is_embedding|modelopt_quant|quantize_and_serve"
    r"|rl_quant_profile|qsa_indexer_dtype|enable_(\w+_)?fp4_indexer|mamba_ssm_dtype"
    r"|enable_int8_mamba_checkpoint|linear_attn_(prefill_|decode_)?backend|enable_linear_replayssm"
    r"|ds(a|v4)_(prefill|decode|attn)_backend|enable_page_major_kv_layout|enable_unified_memory"
    r"|disable_hybrid_swa_memory|enable_\w+_swa_bounded_replay|enable_mis|dllm_algorithm"
    r"|enable_precise_embedding_interpolation|kt_method|indexer_kv_cache_dtype"
    r"|enable_flashindexer|training_free_loop|inkling2_loop_\w+|enable_token_space_processor"
)
_DRAFT_OPTIONS = re.compile(
    r"speculative_algorithm|enable_multi_layer_eagle|speculative_dflash_draft_kv_ring"
    r"|speculative_draft_"
    r"(attention_backend|kv_cache_dtype|window_size|sink_size|model_quantization)"
)
_KV_VARIABLES = re.compile(
    r"SGLANG_\w*(KV(_?CACHE)?_LAYOUT|HND_KVCACHE|_NZ|UNIFIED_KV_FP8|FP8_INDEX_CACHE|PHASE_LAYOUT"
    r"|IGNORED_LAYERS|ONLINE_QUANT_CONFIG|KV_FORMAT|ONLINE_MXFP4|ONLINE_DENSE_LINEAR|DENSE_FP8)"
)
"""Matches the names of the `SGLANG_` environment variables that are known to affect the KV, because
they change the order of a page's bytes or the quantisation.
"""


def arguments() -> dict[str, Any]:
    """Return the server's arguments, with every default resolved."""
    from sglang.srt.runtime_context import get_server_args

    return dict(get_server_args().resolved_dict())


def model_fields() -> dict[str, object]:
    """Return the namespace fields for the model's config and the options known to affect the KV.

    The digests of files, the page size and the parallel layout are added elsewhere.
    """
    import torch
    from sglang.kernels.ops.quantization.fp8_kernel import is_fp8_fnuz
    from sglang.srt.runtime_context import attention_backends, process_model_config

    options, model = arguments(), process_model_config()
    fields = config_fields(model.hf_config.to_dict())
    fields |= {name: value for name, value in options.items() if _KV_OPTIONS.fullmatch(name)}
    fields |= _kv_variables()
    fields |= {
        "engine": "sglang",
        "engine_version": versions.installed(),
        "dtype": str(model.dtype),
        "quantization": model.quantization,
        "layers.backend": attention_backends(),
        "layers.device": [options["device"], bool(torch.version.hip), is_fp8_fnuz()],
    }
    if '"longrope"' in json.dumps(fields, default=str):  # LongRoPE's factors depend on the limit
        fields["context_length"] = model.context_len
    if model.is_multimodal:
        fields["media.options"] = options["mm_process_config"]
    if options["speculative_algorithm"] not in (None, "NGRAM"):
        fields["draft.method"] = {k: v for k, v in options.items() if _DRAFT_OPTIONS.fullmatch(k)}
    return dict(plain(fields))


def precautionary_fields() -> dict[str, object]:
    """Return the namespace fields that might affect the KV: the versions of the kernel packages,
    and every option and `SGLANG_` variable that is not known to be harmless.

    Servers that differ in these do not share stored pages. A P/D transfer ignores them, since
    prefill and decode servers are tuned differently on purpose.
    """
    from sglang.srt.environ import envs

    options = {
        name: value
        for name, value in arguments().items()
        # A name with a leading underscore only records whether another option was given or derived.
        if not (name in HARMLESS_OPTIONS or name.startswith("_") or _KV_OPTIONS.fullmatch(name))
        and not _DRAFT_OPTIONS.fullmatch(name)
    }
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("SGLANG_") and hasattr(envs, name)
        if not HARMLESS_VARIABLES.fullmatch(name)
    }
    return dict(plain(options | variables | _kernel_versions()))


def ranks_per_machine() -> int:
    """Return how many of the server's ranks run on each machine."""
    from sglang.srt.runtime_context import get_parallel

    parallel = get_parallel()
    return int(max(1, parallel.tp_size * parallel.pp_size // arguments()["nnodes"]))


def num_plain_heads() -> int:
    """Return the model's total number of KV heads, or 0 if its pages cannot be split by head.

    Splitting by head lets a server with another TP size load the pages. It requires a token's heads
    to be adjacent in memory, so the result is 0 for every device and option that may order them
    differently.
    """
    import torch
    from sglang.srt.runtime_context import process_model_config

    options = arguments()
    is_plain = (
        options["device"] in ("cpu", "cuda") and not torch.version.hip and not _kv_variables()
    )
    if not is_plain or options["enable_page_major_kv_layout"] or options["enable_unified_memory"]:
        return 0
    return int(process_model_config().get_total_num_kv_heads())


def page_hashes(
    tokens: "array[int]",
    spec: CacheSpec,
    extra_key: str | None,
    cache_salt: str | None,
    media: object = None,
) -> list[str]:
    """Return SGLang's own keys for the whole pages of a prompt.

    `media` is the request's `media_prefix_identity`, in the releases that have one.
    """
    from sglang.srt.mem_cache.radix_cache import RadixKey
    from sglang.srt.mem_cache.utils import get_storage_hash_str

    media_kwargs = {} if media is None else {"media_identity": media}
    key = RadixKey(tokens, extra_key, bool(spec.lookahead), cache_salt=cache_salt, **media_kwargs)
    key = key.page_aligned(spec.page_tokens)
    return list(get_storage_hash_str(key, None, spec.page_tokens)) if len(key) else []


def hashing(spec: CacheSpec) -> BlockHashScheme | None:
    """Return the scheme with which the admin API can compute this server's keys from tokens.

    Return None if a probe shows that the installed SGLang hashes differently.
    """
    tokens = [7 ** (i % 7) for i in range(3 * spec.page_tokens + 1)]
    for salt in ("", "s"):
        computed = [each.hex() for each in block_hashes(SGLANG, spec, tokens, salt)]
        if computed != page_hashes(array("q", tokens), spec, None, salt or None):
            logger.warning("the admin API cannot compute this server's page hashes from tokens")
            return None
    return SGLANG


def _kv_variables() -> dict[str, object]:
    return {name: value for name, value in os.environ.items() if _KV_VARIABLES.fullmatch(name)}


def _kernel_versions() -> dict[str, object]:
    """Return the versions of the installed kernel packages and device plugins."""
    plugins = metadata.entry_points(group="sglang.srt.platforms")
    releases = {plugin.dist.name: plugin.dist.version for plugin in plugins if plugin.dist}
    for package in sorted(_KERNEL_PACKAGES):
        with suppress(metadata.PackageNotFoundError):
            releases[package] = metadata.version(package)
    return {f"{package}_version": release for package, release in releases.items()}
