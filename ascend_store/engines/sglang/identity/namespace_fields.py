"""What in an SGLang server decides the bytes of its KV cache. Its own keys name only tokens.

All of this is for a scheduler's process, once SGLang has published its configuration there.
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
_ARGUMENTS = re.compile(
    r"(prefill_)?kv_cache_\w*dtype|model_impl|is_embedding|modelopt_quant|quantize_and_serve"
    r"|rl_quant_profile|qsa_indexer_dtype|enable_(\w+_)?fp4_indexer|mamba_ssm_dtype"
    r"|enable_int8_mamba_checkpoint|linear_attn_(prefill_|decode_)?backend|enable_linear_replayssm"
    r"|ds(a|v4)_(prefill|decode|attn)_backend|enable_page_major_kv_layout|enable_unified_memory"
    r"|disable_hybrid_swa_memory|enable_\w+_swa_bounded_replay|enable_mis|dllm_algorithm"
    r"|enable_precise_embedding_interpolation|kt_method|indexer_kv_cache_dtype"
    r"|enable_flashindexer|training_free_loop|inkling2_loop_\w+|enable_token_space_processor"
)
_DRAFT_ARGUMENTS = re.compile(
    r"speculative_algorithm|enable_multi_layer_eagle|speculative_dflash_draft_kv_ring"
    r"|speculative_draft_"
    r"(attention_backend|kv_cache_dtype|window_size|sink_size|model_quantization)"
)
_VARIABLES = re.compile(
    r"SGLANG_\w*(KV(_?CACHE)?_LAYOUT|HND_KVCACHE|_NZ|UNIFIED_KV_FP8|FP8_INDEX_CACHE|PHASE_LAYOUT"
    r"|IGNORED_LAYERS|ONLINE_QUANT_CONFIG|KV_FORMAT|ONLINE_MXFP4|ONLINE_DENSE_LINEAR|DENSE_FP8)"
)
"""These change the order of a page's bytes, or which weights are quantised."""


def arguments() -> dict[str, Any]:
    """The server's, with every default resolved."""
    from sglang.srt.runtime_context import get_server_args

    return dict(get_server_args().resolved_dict())


def model_fields() -> dict[str, object]:
    """Return what is known to decide the KV, apart from files, page size and parallel layout."""
    import torch
    from sglang.kernels.ops.quantization.fp8_kernel import is_fp8_fnuz
    from sglang.srt.runtime_context import attention_backends, process_model_config

    given, model = arguments(), process_model_config()
    fields = config_fields(model.hf_config.to_dict())
    fields |= {name: value for name, value in given.items() if _ARGUMENTS.fullmatch(name)}
    fields |= _variables()
    fields |= {
        "engine": "sglang",
        "engine_version": versions.installed(),
        "dtype": str(model.dtype),
        "quantization": model.quantization,
        "layers.backend": attention_backends(),
        "layers.device": [given["device"], bool(torch.version.hip), is_fp8_fnuz()],
    }
    if '"longrope"' in json.dumps(fields, default=str):  # the limit may pick its rotary factors
        fields["context_length"] = model.context_len
    if model.is_multimodal:
        fields["media.options"] = given["mm_process_config"]
    if given["speculative_algorithm"] not in (None, "NGRAM"):
        fields["draft.method"] = {k: v for k, v in given.items() if _DRAFT_ARGUMENTS.fullmatch(k)}
    return dict(plain(fields))


def precautionary_fields() -> dict[str, object]:
    """Return the kernels' releases, and the options and variables not known to be harmless.

    These keep stored pages apart. They do not fail a hand-over, since prefill and decode servers
    are tuned differently on purpose.
    """
    from sglang.srt.environ import envs

    options = {
        name: value
        for name, value in arguments().items()
        # SGLang notes under a leading underscore whether another option was given or derived.
        if not (name in HARMLESS_OPTIONS or name.startswith("_") or _ARGUMENTS.fullmatch(name))
        and not _DRAFT_ARGUMENTS.fullmatch(name)
    }
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("SGLANG_") and hasattr(envs, name)
        if not HARMLESS_VARIABLES.fullmatch(name)
    }
    return dict(plain(options | variables | _kernel_versions()))


def ranks_per_machine() -> int:
    from sglang.srt.runtime_context import get_parallel

    parallel = get_parallel()
    return int(max(1, parallel.tp_size * parallel.pp_size // arguments()["nnodes"]))


def num_plain_heads() -> int:
    """The model's KV heads, if a token's are known to lie side by side in the cache, or 0."""
    import torch
    from sglang.srt.runtime_context import process_model_config

    given = arguments()
    is_plain = given["device"] in ("cpu", "cuda") and not torch.version.hip and not _variables()
    if not is_plain or given["enable_page_major_kv_layout"] or given["enable_unified_memory"]:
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

    more = {} if media is None else {"media_identity": media}
    key = RadixKey(tokens, extra_key, bool(spec.lookahead), cache_salt=cache_salt, **more)
    key = key.page_aligned(spec.page_tokens)
    return list(get_storage_hash_str(key, None, spec.page_tokens)) if len(key) else []


def hashing(spec: CacheSpec) -> BlockHashScheme | None:
    """How others can turn tokens into this server's keys, if a probe shows that they can."""
    tokens = [7 ** (i % 7) for i in range(3 * spec.page_tokens + 1)]
    for salt in ("", "s"):
        ours = [each.hex() for each in block_hashes(SGLANG, spec, tokens, salt)]
        if ours != page_hashes(array("q", tokens), spec, None, salt or None):
            logger.warning("the admin API cannot compute this server's page hashes from tokens")
            return None
    return SGLANG


def _variables() -> dict[str, object]:
    return {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}


def _kernel_versions() -> dict[str, object]:
    """Return the releases of the installed kernel packages and device plugins."""
    plugins = metadata.entry_points(group="sglang.srt.platforms")
    releases = {plugin.dist.name: plugin.dist.version for plugin in plugins if plugin.dist}
    for package in sorted(_KERNEL_PACKAGES):
        with suppress(metadata.PackageNotFoundError):
            releases[package] = metadata.version(package)
    return {f"{package}_version": release for package, release in releases.items()}
