"""Computes the size of a model's KV cache from its config.json alone.

Only the model types that are listed here are accepted. Another type may have the same config keys
and still use a different kind of cache.
"""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from ascend_store.core.errors import SettingsError
from ascend_store.features.capacity.trace_file import TraceBlocks

_MAX_CONFIG_BYTES, _MAX_LAYERS = 16 << 20, 4096
_STANDARD_ATTENTION = {
    *("llama", "mistral", "ministral", "ministral3", "mixtral", "phi3", "granite", "granitemoe"),
    *("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"),
    *("qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text", "glm4", "glm4_moe", "gemma"),
    *("minimax_m2", "seed_oss", "ernie4_5", "ernie4_5_moe", "smollm3", "olmo2", "cohere", "gpt2"),
}
_LATENT_ATTENTION = {"deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite"}
_LAYER_PATTERNS = {
    "gemma2": ("sliding_attention", "", 2),
    "gpt_oss": ("sliding_attention", "", 2),
    "olmo3": ("sliding_attention", "", 4),
    "gemma3_text": ("sliding_attention", "sliding_window_pattern", 6),
    "cohere2": ("sliding_attention", "sliding_window_pattern", 4),
    "llama4_text": ("chunked_attention", "no_rope_layer_interval", 4),
    "qwen3_next": ("linear_attention", "full_attention_interval", 4),
    "qwen3_5_text": ("linear_attention", "full_attention_interval", 4),
    "qwen3_5_moe_text": ("linear_attention", "full_attention_interval", 4),
}
"""How to derive the layers of a hybrid model whose config has no `layer_types`.

Every n-th layer is full attention. Each entry has the type of the other layers, the config key that
gives n, and the default for n.
"""
_MAMBA = "granitemoehybrid"
_DERIVED_HEAD_DIM = {"llama", "mistral", "mixtral", "phi3", "granite", "granitemoe", _MAMBA}
_DERIVED_HEAD_DIM |= {"smollm3", "olmo2", "olmo3", "cohere", "cohere2", "ernie4_5_moe", "gpt2"}
_GPT2_KEYS = {"num_hidden_layers": "n_layer", "hidden_size": "n_embd"}
_GPT2_KEYS |= {"num_attention_heads": "n_head", "num_key_value_heads": "n_head"}
_GEMMA3_DEFAULTS = {"num_key_value_heads": 4, "head_dim": 256}
"""The values to assume for keys that a Gemma 3 config lacks. Its published configs omit these keys
when they have the default values.
"""
_ACTIVATION_BYTES = 2
"""The default size in bytes of one element of the KV cache. It is 2 because engines compute in 16
bits by default, even if the weights are stored as float32.
"""


class ModelSize(NamedTuple):
    """The KV cache that a model needs for each token, and for each checkpoint."""

    token_bytes: int
    """The size of one token's keys and values, over all full-attention layers."""
    checkpoint_bytes: int

    def blocks(self, num_tokens: int) -> TraceBlocks:
        """Return this model's bytes per block and per checkpoint, for a trace in which each block
        has `num_tokens` tokens.
        """
        return TraceBlocks(num_tokens, num_tokens * self.token_bytes, self.checkpoint_bytes)


def load(name: str, kv_bytes: int = _ACTIVATION_BYTES) -> ModelSize:
    """Return the cache size of a model, given a folder, a config file or a Hugging Face name.

    `kv_bytes` is the size of one element of a key or a value. Raises `SettingsError` if the config
    cannot be read or understood.
    """
    path = _config_file(name)
    try:
        with path.open("rb") as file:
            if len(data := file.read(_MAX_CONFIG_BYTES + 1)) > _MAX_CONFIG_BYTES:
                raise ValueError("it is larger than the limit of 16 MiB")
        return _ModelConfig(json.loads(data)).cache_size(kv_bytes)
    except OSError as error:
        raise SettingsError(f"--model: cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise SettingsError(f"--model: {path} is not JSON: {error}") from None
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"--model: cannot size {path}: {error}") from None


def _config_file(name: str) -> Path:
    """Return the path of a model's config.json, downloading it if `name` is not a local path."""
    if os.path.exists(path := os.path.expanduser(name)):  # noqa: PTH110, PTH111 (pathlib raises)
        return Path(path, "config.json") if Path(path).is_dir() else Path(path)
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise SettingsError(f"--model: there is no folder {name}")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise SettingsError(
            f"--model: {name} is not a folder, and downloading it from Hugging Face needs: "
            "pip install huggingface-hub"
        ) from None
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # The hub library also lets its HTTP library's errors through.
        why = " ".join(str(error).split())[:400]
        raise SettingsError(
            f"--model: {name} is not a folder, and downloading it from Hugging Face failed: {why}"
        ) from None


class _ModelConfig:
    """Reads a Hugging Face config. Every method raises `ValueError` for a missing or bad value."""

    def __init__(self, config: Any) -> None:
        if isinstance(config, dict) and isinstance(config.get("text_config"), dict):
            config = config["text_config"]
        if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
            raise ValueError("it has no model_type")
        self._type = config["model_type"]
        if self._type not in {*_STANDARD_ATTENTION, *_LATENT_ATTENTION, *_LAYER_PATTERNS, _MAMBA}:
            raise ValueError(
                f"the cache of a {self._type} is not known here. A trace from `ascend-store "
                "record` has its model's sizes, and needs no --model"
            )
        if self._type == "gpt2":
            config = {ours: config.get(theirs) for ours, theirs in _GPT2_KEYS.items()}
        self._values = (_GEMMA3_DEFAULTS if self._type == "gemma3_text" else {}) | config

    def cache_size(self, kv_bytes: int) -> ModelSize:
        """Return the model's KV cache size per token and per checkpoint, summed over all layers.
        `kv_bytes` is the size of one element of a key or a value.
        """
        token_bytes = checkpoint_bytes = 0
        for kind, count in Counter(self._layer_types()).items():
            if kind in ("full_attention", "attention"):
                token_bytes += count * self._elements_per_token() * kv_bytes
            elif kind in ("sliding_attention", "chunked_attention"):
                checkpoint_bytes += (
                    count * self._checkpoint_tokens(kind) * self._elements_per_token() * kv_bytes
                )
            elif kind in ("linear_attention", "mamba"):
                checkpoint_bytes += count * self._state_bytes()
            else:
                raise ValueError(f"it has layers of the unknown type {kind}")
        return ModelSize(token_bytes, checkpoint_bytes)

    def _positive_int(self, key: str, default: int | None = None) -> int:
        if (value := self._values.get(key)) is None and (value := default) is None:
            raise ValueError(f"it has no {key}")
        if type(value) is not int or not 0 < value < 1 << 31:
            raise ValueError(f"{key} is {value!r}, and not a positive whole number")
        return value

    def _layer_types(self) -> list[str]:
        """Return each layer's type, such as "full_attention" or "sliding_attention". The names are
        those of the key `layer_types` in a Hugging Face config.
        """
        values, count = self._values, self._positive_int("num_hidden_layers")
        if count > _MAX_LAYERS:
            raise ValueError(f"it has more than {_MAX_LAYERS} layers")
        if (kinds := values.get("layer_types")) is not None:
            if not isinstance(kinds, list) or len(kinds) != count:
                raise ValueError(f"layer_types is not a list of {count} entries")
            return list(map(str, kinds))
        if self._type == "llama4_text" and (has_rope := values.get("no_rope_layers")):
            if not isinstance(has_rope, list) or len(has_rope) != count:
                raise ValueError(f"no_rope_layers is not a list of {count} entries")
            return ["chunked_attention" if each else "full_attention" for each in has_rope]
        if self._type in _LAYER_PATTERNS:
            kind, key, default = _LAYER_PATTERNS[self._type]
            period = self._positive_int(key, default)
            return [kind if (i + 1) % period else "full_attention" for i in range(count)]
        if self._type not in _STANDARD_ATTENTION | _LATENT_ATTENTION or values.get(
            "use_sliding_window"
        ):
            raise ValueError("it has no layer_types")
        has_window = values.get("sliding_window") and self._type.startswith(("mi", "phi3"))
        if has_window and self._checkpoint_tokens("sliding_attention") < self._positive_int(
            "max_position_embeddings"
        ):
            return ["sliding_attention"] * count
        return ["full_attention"] * count

    def _checkpoint_tokens(self, kind: str) -> int:
        """Return how many tokens of KV cache a checkpoint holds for one layer of the type `kind`.

        For sliding-window attention that is the window. For chunked attention it is half a chunk,
        since on average a prompt ends in the middle of one.
        """
        if kind == "chunked_attention":
            return self._positive_int("attention_chunk_size") // 2
        return self._positive_int("sliding_window")

    def _elements_per_token(self) -> int:
        """Return the number of key and value elements that one attention layer keeps per token."""
        number = self._positive_int
        if self._type in _LATENT_ATTENTION:
            return number("kv_lora_rank") + number("qk_rope_head_dim")
        head_dim = None
        if self._type in _DERIVED_HEAD_DIM or self._type.startswith("qwen2"):
            head_dim = number("hidden_size") // number("num_attention_heads")
        heads = number("num_attention_heads") if self._type == "llama" else None
        return 2 * number("num_key_value_heads", heads) * number("head_dim", head_dim)

    def _state_bytes(self) -> int:
        """Return the bytes of one Mamba or linear-attention layer's state, which consists of the
        last inputs of its convolution and its recurrent state.
        """
        number = self._positive_int
        if self._type == _MAMBA:
            values = number("mamba_n_heads") * number("mamba_d_head")
            width = number("mamba_d_state")
            keys, kernel = number("mamba_n_groups") * width, number("mamba_d_conv")
        else:
            values = number("linear_num_value_heads") * number("linear_value_head_dim")
            width, kernel = number("linear_key_head_dim"), number("linear_conv_kernel_dim")
            keys = number("linear_num_key_heads") * width
        state_bytes = 4 if self._values.get("mamba_ssm_dtype") == "float32" else _ACTIVATION_BYTES
        return (kernel - 1) * (2 * keys + values) * _ACTIVATION_BYTES + values * width * state_bytes
