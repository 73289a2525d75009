"""Restores a prompt's `DynamicCache` from the pool, and saves one to it."""

import json
import logging
import re
import time
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ascend_store.api import Store
from ascend_store.compat import Self
from ascend_store.core.errors import StoreError, UnsupportedError
from ascend_store.core.specs import Group, Kind
from ascend_store.engines.transformers.live_model import ModelState
from ascend_store.settings import load_settings

logger = logging.getLogger(__name__)

_RESTORE_WAIT_S = 2.0
"""For so long after hashing began, a restore waits for the digest instead of missing."""
_SAVE_WAIT_S = 60.0
_BLOCK_SIZE = 16
_ATTENTION = {DynamicLayer, DynamicSlidingWindowLayer}
"""Given a plain `DynamicCache`, a window layer keeps every token, and its mask does the rest."""
_MEDIA_TOKEN = re.compile(
    r'"(?:image|img|video|audio|sound)(?:_context|_latent|_prompt)?_token_(?:id|index)": (\d+)'
)
_DROPOUT = re.compile(r'"\w*(?:drop|jitter)\w*": ([\d.e-]+)')


class PromptCache:
    """For one sequence of text tokens at a time, on a model whose layers are all attention."""

    def __init__(self, model: PreTrainedModel, **settings: object) -> None:
        _check_supported(model)
        load_settings(settings)  # to refuse a bad one now
        self._model, self._settings = model, settings
        config = model.config.to_json_string(use_diff=False)
        self._media_tokens = torch.tensor([int(token) for token in _MEDIA_TOKEN.findall(config)])
        self._has_dropout = any(map(float, _DROPOUT.findall(config)))
        self._shifters: list[Any] = [m for m in model.modules() if hasattr(m, "rope_deltas")]
        """After an image, Qwen-VL and its like shift the positions behind any cache with tokens."""
        probe = DynamicCache()
        with torch.no_grad():
            one_token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
            model(one_token, cache=probe, use_cache=True)
        self._like = _tensors(probe)
        if not self._like or any(t is None or t.shape[::2] != (1, 1) for t in self._like):
            raise UnsupportedError(f"{type(model).__name__} does not keep keys and values by token")
        self._state = ModelState(model)
        self._begun_under: WeakKeyDictionary[DynamicCache, ModelState] = WeakKeyDictionary()
        self._loaded_in: WeakKeyDictionary[DynamicCache, int] = WeakKeyDictionary()
        self._store: Store | None = None
        self._identity: dict[str, object] | None = None  # that of the store
        self._is_closed = False

    def restore(self, tokens: torch.Tensor | list[int]) -> DynamicCache:
        """A cache of the longest stored prefix, perhaps empty, to pass as `cache`."""
        if not self._state.is_current():
            self._state.close()
            self._state = ModelState(self._model)
        ids, cache = self._text(tokens), DynamicCache()
        self._begun_under[cache] = self._state
        for module in self._shifters:
            module.rope_deltas = None
        if len(ids) <= _BLOCK_SIZE:
            return cache
        if (store := self._open(_RESTORE_WAIT_S)) is None:
            return cache
        tensors = [t.new_empty(1, t.shape[1], len(ids), t.shape[3]) for t in self._like]
        if num_hit := store.load(ids, [[_blocks(tensor) for tensor in tensors]]):
            self._loaded_in[cache] = store.epoch
            for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
                cache.update(keys[:, :, :num_hit], values[:, :, :num_hit], layer)
        return cache

    def save(self, tokens: torch.Tensor | list[int], cache: DynamicCache) -> bool:
        """Store what `cache` has of these tokens. False if the pool could not take it all."""
        ids, length = self._text(tokens), cache.get_seq_length()
        if self._model.training and self._has_dropout:
            raise UnsupportedError("in training mode, dropout makes the cache random: call eval()")
        if length > len(ids):
            raise UnsupportedError(f"the cache has {length} tokens, and only {len(ids)} are given")
        if length < _BLOCK_SIZE:
            return True
        tensors = _tensors(cache)
        shapes = [(1, t.shape[1], length, t.shape[3]) for t in self._like]
        if cache not in self._begun_under or [tuple(t.shape) for t in tensors] != shapes:
            raise UnsupportedError(
                "the cache is not one whole sequence of this model: start from restore(), "
                "with no batch and no beams"
            )
        if self._begun_under[cache] is not self._state or not self._state.is_current():
            return False  # nobody knows which weights computed it
        if any(m.rope_deltas is not None and m.rope_deltas.any() for m in self._shifters):
            return False  # the model has seen an image since the restore
        if (store := self._open(_SAVE_WAIT_S)) is None:
            return False
        blocks = [_blocks(tensor.contiguous()) for tensor in tensors]
        return store.save(ids[:length], [blocks], epoch=self._loaded_in.get(cache))

    def close(self) -> None:
        self._is_closed = True
        self._state.close()
        if self._store is not None:
            self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _text(self, tokens: torch.Tensor | list[int]) -> torch.Tensor:
        ids = _sequence(tokens).cpu()
        if torch.isin(ids, self._media_tokens).any():
            raise UnsupportedError(
                "these tokens stand for an image, a video or a sound, and do not say which"
            )
        return ids

    def _open(self, wait_s: float) -> Store | None:
        """Return the store for the model's state, unless hashing that takes longer than this."""
        if self._is_closed:
            raise StoreError("this store is closed")
        identity = self._state.identity(self._state.started_at + wait_s - time.monotonic())
        if identity is None:
            logger.warning("the pool is not used yet: the model's weights are still being hashed")
            return None
        if identity != self._identity:
            if not self._state.is_current():  # another thread wrote to it while it was hashed
                return None
            if self._store is not None:
                self._store.close()
            self._store, self._identity = None, None
            self._store = Store(identity, [Group(Kind.FULL, _BLOCK_SIZE)], **self._settings)
            self._identity = identity
        return self._store


def _check_supported(model: PreTrainedModel) -> None:
    name, config = type(model).__name__, model.config.get_text_config().to_dict()
    rope = json.dumps([config.get("rope_parameters"), config.get("rope_scaling")])
    if model.config.is_encoder_decoder:
        obstacle = "it has an encoder"
    elif other := {type(layer) for layer in DynamicCache(config=model.config).layers} - _ATTENTION:
        obstacle = f"it has layers of {other.pop().__name__}; use vLLM for those"
    elif '"dynamic"' in rope or '"longrope"' in rope:
        obstacle = "its rotary scaling makes a token's KV depend on the prompt's length"
    elif _looks_ahead(model, config):
        obstacle = "its attention makes a token's KV depend on the tokens after it"
    elif getattr(model, "peft_config", None):
        obstacle = "it has PEFT adapters; merge them first"
    else:
        return
    raise UnsupportedError(f"the pool cannot store the cache of {name}: {obstacle}")


def _looks_ahead(model: PreTrainedModel, config: dict[str, Any]) -> bool:
    """BERT's family is causal only with `is_decoder`, which GPT-NeoX has too, and ignores."""
    has_causal_layer = any(getattr(module, "is_causal", False) for module in model.modules())
    return bool(
        config.get("use_bidirectional_attention") in (True, "all")
        or config.get("is_causal") is False
        or config.get("prefix_lm")
        or (config.get("is_decoder") is False and not has_causal_layer)
    )


def _tensors(cache: DynamicCache) -> list[torch.Tensor]:
    layers: list[Any] = cache.layers
    return [tensor for layer in layers for tensor in (layer.keys, layer.values)]


def _blocks(tensor: torch.Tensor) -> torch.Tensor:
    """[1, heads, tokens, size] seen as [blocks, heads, tokens of a block, size]."""
    whole = tensor[0, :, : tensor.shape[2] // _BLOCK_SIZE * _BLOCK_SIZE]
    return torch.unflatten(whole, 1, (-1, _BLOCK_SIZE)).transpose(0, 1)


def _sequence(tokens: torch.Tensor | list[int]) -> torch.Tensor:
    ids = torch.as_tensor(tokens)
    if ids.ndim == 2 and len(ids) == 1:
        return ids[0]
    if ids.ndim != 1:
        raise UnsupportedError(f"expected one sequence of tokens, not shape {tuple(ids.shape)}")
    return ids
