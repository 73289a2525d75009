"""What in an SGLang server decides the bytes of its KV cache. Its own keys name only tokens.

All of this is for a scheduler's process, once SGLang has published its configuration there.
"""

import json
import logging
import os
import re
from array import array
from pathlib import Path
from typing import Any

from ascend_store.core.hashing import SGLANG, Hashing, block_hashes
from ascend_store.core.namespace import digest
from ascend_store.core.specs import CacheSpec
from ascend_store.engines.hugging_face import config_fields, local_folder, plain
from ascend_store.engines.sglang import needs, versions
from ascend_store.scheduler.fingerprint import (
    UnreadableWeightsError,
    changed_since,
    fingerprint,
    weight_files,
)

logger = logging.getLogger(__name__)

# The loaders that take the weights from the model's own folder.
_FOLDER_FORMATS = {"auto", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt"}
_FOLDER_FORMATS |= {"npcache", "runai_streamer", "sharded_state", "bitsandbytes", "layered"}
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
    """All but the weights, the page size and the parallel layout, as JSON values."""
    import torch
    from sglang.kernels.ops.quantization.fp8_kernel import is_fp8_fnuz
    from sglang.srt.runtime_context import attention_backends, process_model_config

    given, model = arguments(), process_model_config()
    fields = config_fields(model.hf_config.to_dict())
    fields |= {name: value for name, value in given.items() if _ARGUMENTS.fullmatch(name)}
    fields |= _variables()
    fields |= {
        "engine": "sglang",
        "engine.version": versions.installed(),
        "dtype": str(model.dtype),
        "quantization": model.quantization,
        "layers.backend": attention_backends(),
        "layers.device": [given["device"], bool(torch.version.hip), is_fp8_fnuz()],
    }
    if '"longrope"' in json.dumps(fields, default=str):  # the limit may pick its rotary factors
        fields["context_length"] = model.context_len
    if model.is_multimodal:
        fields |= {"media.options": given["mm_process_config"], "media.processor": _processor()}
    if given["speculative_algorithm"] not in (None, "NGRAM"):
        fields["draft.method"] = {k: v for k, v in given.items() if _DRAFT_ARGUMENTS.fullmatch(k)}
    return dict(plain(fields))


def checkpoint_id(loaded_after_ns: int | None = None) -> str:
    """A fingerprint of the files that the server started with: the drafter's and KV scales too.

    Raises `UnreadableWeightsError`, also if they have changed since that Unix time.
    """
    given = arguments()
    sources = [(given["model_path"], given["revision"], given["load_format"])]
    if draft := given["speculative_draft_model_path"]:
        load_format = given["speculative_draft_load_format"] or given["load_format"]
        sources.append((draft, given["speculative_draft_model_revision"], load_format))
    prints = []
    for name, revision, load_format in dict.fromkeys(sources):
        if load_format not in _FOLDER_FORMATS:
            raise UnreadableWeightsError(f"load format {load_format!r} reads no checkpoint folder")
        folder = local_folder(name, revision, given["download_dir"])
        files = weight_files(folder, prefer_pickles=load_format in ("pt", "npcache"))
        prints.append(fingerprint(files))
        _check_age(name, files, loaded_after_ns)
        if prints[1:]:
            prints.append(_content(folder / "config.json"))
    for name in ("modelopt_checkpoint_restore_path", "kt_weight_path"):
        if given[name]:
            raise UnreadableWeightsError(f"some of them come from {name}")
    if scales := given["quantization_param_path"]:
        prints.append(_content(Path(scales)))
    return " ".join(prints)


def adapter_fields(loaded_after_ns: int | None = None) -> dict[str, object]:
    """SGLang's keys know an adapter of `--lora-paths` by its name and path alone.

    One that is loaded later has a random id, and needs nothing. Raises as `checkpoint_id` does.
    """
    from sglang.srt.runtime_context import get_lora

    given = arguments()
    paths = {ref.lora_name: ref.lora_path for ref in get_lora().lora_paths or ()}
    if given["uno_lora_path"]:
        paths[""] = given["uno_lora_path"]
    contents = {}
    for name, path in paths.items():
        folder = local_folder(path)
        files = weight_files(folder)
        contents[name] = digest(_content(folder / "adapter_config.json"), fingerprint(files))
        _check_age(path, files, loaded_after_ns)
    return {"adapters": contents} if contents else {}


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


def hashing(spec: CacheSpec) -> Hashing | None:
    """How others can turn tokens into this server's keys, if a probe shows that they can."""
    if not needs.PAGE_HASHES.fits:
        return None
    tokens = [7 ** (i % 7) for i in range(3 * spec.page_tokens + 1)]
    for salt in ("", "s"):
        ours = [each.hex() for each in block_hashes(SGLANG, spec, tokens, salt)]
        if ours != page_hashes(array("q", tokens), spec, None, salt or None):
            logger.warning("the admin API cannot compute this server's page hashes from tokens")
            return None
    return SGLANG


def _variables() -> dict[str, object]:
    return {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}


def _check_age(name: str, files: list[Path], loaded_after_ns: int | None) -> None:
    """A snapshot of the hub's never changes, and may have been downloaded since."""
    if loaded_after_ns and Path(name).is_dir() and changed_since(files, loaded_after_ns):
        raise UnreadableWeightsError(f"the files in {name} have changed since the server started")


def _content(path: Path) -> str:
    try:
        return digest(config_fields(json.loads(path.read_bytes())))
    except (OSError, ValueError) as error:
        raise UnreadableWeightsError(f"cannot read {path}: {error}") from None


def _processor() -> str:
    """An image's hash may cover its pixels, and not how the model's processor scales them."""
    given = arguments()
    try:
        folder = local_folder(given["model_path"], given["revision"], given["download_dir"])
        return digest([_content(path) for path in sorted(folder.glob("*processor_config.json"))])
    except UnreadableWeightsError:
        return ""
