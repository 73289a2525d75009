"""Collects the namespace's fields: the parts of a vLLM engine that determine the bytes of its KV.

The names and values of these fields are hashed into every key. Changing one makes all stored pages
unreachable.

Most of vLLM's configuration is covered by allowlists: an option is in the namespace only if this
module names it. A new vLLM option that affects the KV cache must therefore be added by hand.
Until it is, engines that differ in that option share pages, and get wrong hits. The allowlists are:

- `ModelConfig`, of the model and of the drafter: the options in `_model_fields`.
- `MultiModalConfig`: `_MEDIA_OPTIONS`, the video pruning method, and the encoder's fp8 scales.
- `CacheConfig`, `ParallelConfig` and `SpeculativeConfig`: the options in `engine_fields`. The hash
  algorithm is covered by `hash_probe`.
- `LoadConfig`: the options with which `loaded_weights_digest` finds the weight files.
- `LoRAConfig`: the options that go into each adapter's digest (see `lora.py`).

The other configs, such as `AttentionConfig`, and vLLM's environment variables count only if they
change something that `layer_fields` or `engine_fields` reads, such as a layer's attention backend.

Three sources are included whole, apart from listed exceptions, so a new entry in them needs no
change here: the model's Hugging Face config, each layer's `KVCacheSpec`, and `additional_config`.
"""

import dataclasses
import json
import logging
import os
import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from ascend_store.core.block_hashing import BlockHashScheme, block_hashes
from ascend_store.core.errors import UnreadableWeightsError
from ascend_store.core.namespace import digest
from ascend_store.core.specs import CacheSpec
from ascend_store.engines.fingerprint import (
    WeightSource,
    changed_since,
    model_code_fields,
    processor_digest,
    secondary_sources,
    sources_digest,
)
from ascend_store.engines.hugging_face import config_fields, local_folder, plain
from ascend_store.engines.vllm.ascend import config_keys
from ascend_store.engines.vllm.kv_layout.parallel import context_parallel_layout
from ascend_store.engines.vllm.versions import Ability, has, installed_versions, release

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.kv_cache_interface import KVCacheSpec

logger = logging.getLogger(__name__)

# The fields of a `KVCacheSpec` that are left out of the namespace. Their values can depend on the
# TP size, and engines with different TP sizes must have the same namespace to share pages.
_TP_DEPENDENT_SPEC_FIELDS = {
    # These say how a layer's KV heads or states are divided among the ranks.
    "num_kv_heads",
    "num_head_slots",
    "num_heads",
    "shapes",
    "max_tp_shards",
    # These change along with that division. A nested spec has such fields itself.
    "page_size_padded",
    "block_stride_alignment",
    "state_content_bytes",
    "num_query_heads",
    "component_specs",
}
# The options of vLLM's `MultiModalConfig` that go into the namespace. This is an allowlist.
_MEDIA_OPTIONS = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "mm_encoder_attn_dtype",
    "video_pruning_rate",
)


def layer_fields(config: "VllmConfig", name: str, spec: "KVCacheSpec") -> dict[str, str]:
    """Return what determines the bytes of one layer's KV. This runs on a worker.

    The fields include the attention backend and the device, because tensors of the same shape have
    different byte orders under different kernels.
    """
    import torch
    from vllm.platforms import current_platform

    from ascend_store.engines.vllm.ascend import model_runner

    fields = {
        field.name: str(getattr(spec, field.name))
        for field in dataclasses.fields(spec)
        if field.name not in _TP_DEPENDENT_SPEC_FIELDS
    }
    device = f"{current_platform.device_name} {current_platform.fp8_dtype()}"
    if current_platform.is_cpu():
        features = (torch.backends.cpu.get_cpu_capability(), torch.cpu._is_amx_tile_supported())
        device += f" {platform.machine()} {features}"
    elif config.cache_config.cache_dtype != "auto" and current_platform.is_cuda_alike():
        # One backend packs a quantised cache differently for each generation of GPU.
        device += f" {current_platform.get_device_capability()}"
    layer = config.compilation_config.static_forward_context.get(name)
    backend = layer.get_attn_backend().__name__ if layer is not None else ""
    # vLLM's TurboQuant backend normally stores each token's quantisation scales beside that token's
    # quantised values. With the FlyDSL kernels (ROCm) it sets `_soa_store`, and a block then holds
    # the values of all its tokens first, and all their scales after that data. The spec, the
    # tensor's shape and the backend's name are the same either way, so this field tells the two
    # byte orders apart. Its text is only a label, but it is hashed, so it must not be reworded.
    if getattr(getattr(layer, "impl", None), "_soa_store", False):
        fields["scales"] = "after the data"
    if current_platform.device_type == "npu":
        fields |= model_runner.order_fields(layer)
    return fields | {"spec": type(spec).__name__, "backend": backend, "device": device}


def engine_fields(config: "VllmConfig", layers: dict[str, dict[str, str]]) -> dict[str, object]:
    """Return the namespace fields for the engine's release, its cache options and its layers.

    The caller adds `model_fields`, the weights and the hash scheme.
    """
    fields: dict[str, object] = {
        "engine": "vllm",
        "engine_version": installed_versions() + _other_plugin_version(),
        "layers": digest(layers),
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "kv_cache_layout": release().kv_cache_layout(config),
        "context_parallelism": context_parallel_layout(config),
        "additional_config": plain(config_keys.namespace_options(config.additional_config)),
    }
    for name in sorted({name for layer in layers.values() for name in layer}):
        fields[f"layers.{name}"] = sorted(
            {layer[name] for layer in layers.values() if name in layer}
        )
    if release().lookahead_tokens(config):
        fields["draft.method"] = config.speculative_config.method
    return fields


def model_fields(config: "VllmConfig") -> dict[str, object]:
    """Return the namespace fields from the configs of the model and its drafter.

    Call this on a worker, because building a model changes its config, and the scheduler's process
    sees that change only at TP 1.
    """
    return {
        prefix + name: value
        for prefix, model in _model_configs(config).items()
        for name, value in _model_fields(model).items()
    }


def hashes_are_random(config: "VllmConfig") -> bool:
    """Return whether vLLM seeds its block hashes at random, so that no other engine can match.

    vLLM does so for a non-cryptographic hash, unless PYTHONHASHSEED is set.
    """
    is_weak = "xxhash" in config.cache_config.prefix_caching_hash_algo
    return is_weak and "PYTHONHASHSEED" not in os.environ


def hash_probe(config: "VllmConfig") -> str:
    """Return the hash of a fixed block, which identifies the hash algorithm and its seed.

    Call this only after the handshake, since vLLM sets the seed then.
    """
    from vllm.utils.hashing import get_hash_fn_by_name
    from vllm.v1.core.kv_cache_utils import hash_block_tokens

    function = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
    return bytes(hash_block_tokens(function, None, (1, 2, 3))).hex()[:32]


def block_hash_scheme(core: "EngineCore", spec: CacheSpec) -> BlockHashScheme | None:
    """Return the scheme with which the admin API can compute this engine's block hashes.

    The scheme is tested against vLLM's own hashes of a probe request. If they differ, this logs a
    warning and returns None.
    """
    if not has(Ability.HASHES_FROM_TOKENS):
        return None
    from vllm import SamplingParams
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.request import Request

    scheme = f"{release().hash_scheme} {core.vllm_config.cache_config.prefix_caching_hash_algo}"
    tokens = [7 ** (i % 7) for i in range(3 * spec.hash_block_size + spec.lookahead + 1)]

    def engine_hashes(salt: str) -> list[bytes]:
        fields = {"cache_salt": salt or None, "block_hasher": core.request_block_hasher}
        request = Request("probe", tokens, SamplingParams(max_tokens=1), None, **fields)
        return list(release().block_hashes(request, spec.lookahead))

    try:
        candidate = BlockHashScheme(scheme, bytes(kv_cache_utils.NONE_HASH))
        if all(
            block_hashes(candidate, spec, tokens, salt) == engine_hashes(salt) for salt in ("", "s")
        ):
            return candidate
        why = "the pool's implementation of the hash gives different results"
    except Exception as error:  # a vLLM fork may differ here, and can still use the pool
        why = str(error)
    logger.warning("the admin API cannot compute this engine's block hashes from tokens: %s", why)
    return None


def started_ns(config: "VllmConfig") -> int | None:
    """Return a Unix time, in nanoseconds, from before the engine loaded any file.

    The time is read from the start of vLLM's `instance_id`. The result is None if that id does not
    begin with a timestamp.
    """
    started = re.match(r"\d{18,}", config.instance_id)
    return int(started[0]) if started else None


def loaded_weights_digest(
    config: "VllmConfig", loaded_after_ns: int | None, model: object = None
) -> str:
    """Return a digest of the weight files that the engine loaded. This blocks while it reads."""
    sources = [
        WeightSource(
            model_config.model_weights or model_config.model,
            model_config.revision,
            str(config.load_config.load_format),
            commit=getattr(model_config.hf_config, "_commit_hash", None),
        )
        for model_config in _model_configs(config).values()
    ]
    sources += secondary_sources(model, sources[0])
    return sources_digest(sources, config.load_config.download_dir, loaded_after_ns)


def code_fields(
    config: "VllmConfig", classes: Iterable[type], loaded_after_ns: int | None
) -> dict[str, object]:
    """Return the namespace fields that identify the model's custom code and, for a multimodal
    model, its media processor and its encoder's fp8 scales. This blocks while it hashes their
    files.

    `classes` are the classes of the loaded model. `loaded_after_ns` is a Unix time from before the
    engine read the files, and is used to detect files that have changed since.
    """
    folders = []
    for model in _model_configs(config).values():
        if model.trust_remote_code:
            with suppress(UnreadableWeightsError):  # such as a GGUF file, which brings no code
                folders.append(local_folder(model.model, model.revision))
    fields = model_code_fields(classes, {"vllm", _platform_package()}, folders, loaded_after_ns)
    if (media := config.model_config.multimodal_config) is not None:
        fields["media.processor"] = _processor_digest(config.model_config)
        if media.mm_encoder_fp8_scale_path:
            scales = Path(media.mm_encoder_fp8_scale_path)
            fields["media.encoder_fp8_scales"] = _scales_digest(scales, loaded_after_ns)
    return fields


def _platform_package() -> str:
    from vllm.platforms import current_platform

    return type(current_platform).__module__.partition(".")[0]


def _other_plugin_version() -> str:
    """Return the version of a platform plugin other than vllm-ascend, or "" if there is none."""
    package = _platform_package()
    if package in ("vllm", "vllm_ascend"):
        return ""
    # The plugin's entry point may be in another package than its platform's class.
    entries = metadata.entry_points(group="vllm.platform_plugins")
    owners = [entry.dist for entry in entries if entry.module.partition(".")[0] == package]
    if not owners:
        owners = [entry.dist for entry in entries]
        owners += map(metadata.distribution, metadata.packages_distributions().get(package, ()))
    releases = sorted({f"{owner.name} {owner.version}" for owner in owners if owner is not None})
    return f" with {', '.join(releases) or package}"


def _model_configs(config: "VllmConfig") -> dict[str, "ModelConfig"]:
    """Return the configs of the model and of any drafter, by the prefix of their fields."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    has_draft = draft is not None and draft is not config.model_config
    return {"": config.model_config} | ({"draft.": draft} if has_draft else {})


def _model_fields(model: "ModelConfig") -> dict[str, object]:
    fields = config_fields(model.hf_config.to_dict())
    fields |= {
        "dtype": str(model.dtype),
        "quantization": plain([model.quantization, model.quantization_config]),
        "disable_sliding_window": model.disable_sliding_window,
    }
    if overrides := getattr(model, "model_class_overrides", None):  # vLLM 0.23 has no such option
        fields["model_class_overrides"] = plain(overrides)
    if '"longrope"' in json.dumps(fields):  # vLLM picks its rotary factors by this limit
        fields["max_model_len"] = model.max_model_len
    if (media := model.multimodal_config) is not None:
        fields |= {f"media.{name}": plain(getattr(media, name)) for name in _MEDIA_OPTIONS}
        fields["media.video_pruning_method"] = plain(release().video_pruning_method(media))
        # Transformers' processors turn the media into the model's input, so its version matters.
        fields["transformers_version"] = metadata.version("transformers")
    return fields


def _scales_digest(path: Path, loaded_after_ns: int | None) -> str:
    """Return a digest of a JSON file of quantisation scales, as the engine has loaded it."""
    try:
        scales = json.loads(path.read_bytes())
        has_changed = loaded_after_ns and changed_since([path], loaded_after_ns)
    except (OSError, ValueError) as error:
        raise UnreadableWeightsError(f"cannot read the scales in {path}: {error}") from None
    if has_changed:
        raise UnreadableWeightsError(f"{path} changed while the engine started")
    return digest(scales)


def _processor_digest(model: "ModelConfig") -> str:
    try:
        folder = local_folder(model.model, model.revision)
    except UnreadableWeightsError:  # such as a GGUF file, which `weights_id` must identify
        return ""
    return processor_digest(folder)
