"""Random hybrid models, and their caches in random parallel layouts.

Each word of a block is its block's tag XOR a number for its layer, head and place, so any word
that is stale or misplaced shows.
"""

import random
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from ascend_store.core.block_hashing import STORE
from ascend_store.core.keys import KeyScope
from ascend_store.core.namespace import Namespace
from ascend_store.core.shard_map import ShardMap, whole_shape
from ascend_store.core.specs import CacheSpec, Group, Kind
from ascend_store.utils.allocator import rounded
from ascend_store.worker.kv_cache import KVCache
from ascend_store.worker.tensor_layout import LayerShard, ShardedAxis

MAX_TOKENS = 512
SEEDS_PER_MODEL = 25
"""Consecutive seeds share a model, since building its tensors costs more than a whole run."""
_ROWS = 2


class Layer(NamedTuple):
    group: Group
    heads: tuple
    """The number of heads in each segment along the sharded dimension."""
    width: int
    head_major: bool
    declares_heads: bool
    """Whether the engine declares its head axis. If not, only the same TP size can read it."""


class Model:
    def __init__(self, number):
        rng = random.Random(f"model {number}")
        size = rng.choice([16, 32, 32, 48, 64, 64, 128])
        groups = []
        for kind in rng.choices(list(Kind), [5, 2, 1, 2], k=rng.choice([1, 2, 2, 3])):
            block_size = size * rng.choice([1, 1, 1, 1 + (size < 128)])
            spans = {Kind.WINDOW: rng.randint(1, 200), Kind.CHUNKED: size * rng.choice([2, 4, 6])}
            groups.append(Group(kind, block_size, spans.get(kind, 0)))
        self.layers = [
            Layer(
                group,
                rng.choice([(1,), (2,), (4,), (4,), (4, 2)]),
                rng.choice([1, 2, 3, 16]),
                rng.random() < 0.5,
                rng.random() < 0.95,
            )
            for group in groups + rng.choices(groups, k=rng.randint(0, 2))
        ]
        rng.shuffle(self.layers)
        self.hash_block_size, self.lookahead = size // rng.choice([1, 2]), rng.choice([0, 0, 1, 2])
        noise = np.random.default_rng(number)
        self.numbers = [
            [noise.integers(1 << 62, size=(total, _ROWS, layer.width)) for total in layer.heads]
            for layer in self.layers
        ]
        self.rigs = [Rig(self, rng) for _ in range(3)]


@lru_cache(1)
def model_of(number):
    return Model(number)


class Rig:
    """The caches of one engine's ranks. As in vLLM, all groups take blocks from one pool."""

    def __init__(self, model, rng):
        layers, self.model = model.layers, model
        self.tp = rng.choice([1, 1, 1, 1, 2, 2, 2, 4])
        self.pp = rng.choice([1, 1, 1, 1, 2]) if len(layers) > 1 and self.tp < 4 else 1
        self.groups, most = [], rng.choice([1, 9, 9])
        for group in dict.fromkeys(layer.group for layer in rng.sample(layers, len(layers))):
            alike = [i for i, layer in enumerate(layers) if layer.group == group]
            self.groups += [alike[at : at + most] for at in range(0, len(alike), most)]
        groups = tuple(layers[numbers[0]].group for numbers in self.groups)
        self.spec = CacheSpec(groups, model.hash_block_size, model.lookahead)
        self.blocks_per_request = sum(MAX_TOKENS // group.block_size + 2 for group in groups)
        num_blocks, num_ranks = 3 * self.blocks_per_request, self.tp * self.pp
        sizes = [_ROWS * sum(layer.heads) * layer.width + 1 for layer in layers]
        num_words = max(sum(sizes[i] for i in numbers) for numbers in self.groups)
        self.words = np.zeros((num_blocks, num_ranks, num_words), np.int64)
        self.numbers = np.zeros((len(groups), num_ranks, num_words), np.int64)
        """For each group, the number that goes into each word of a block, or 0 for an unused word.
        """
        self.caches = [self._cache(rank, gap=rng.randint(0, 1)) for rank in range(num_ranks)]
        self.shards, self.scope = lru_cache(self._shards), lru_cache(self._scope)
        layout = self.shards((0,) * num_ranks).layout_entry.layout
        shape = whole_shape(self.spec, layout, self.spec.page_tokens, not self.spec.has_prefix)
        self.page_bytes = rounded(shape.size_bytes)

    def fill(self, group, blocks, tags):
        self.words[blocks] = np.array(tags)[:, None, None] ^ self.numbers[group]

    def wrong_blocks(self, group, blocks, tags):
        numbers = self.numbers[group]
        is_wrong = (self.words[blocks] ^ numbers != np.array(tags)[:, None, None]) & (numbers != 0)
        return np.array(blocks)[is_wrong.any((1, 2))].tolist() if is_wrong.any() else []

    def _shards(self, nodes):
        """Return the shard map. `nodes` has the number of each rank's node."""
        layouts = [
            replace(cache.layout, stage=rank // self.tp, node=str(nodes[rank]))
            for rank, cache in enumerate(self.caches)
        ]
        return ShardMap(self.spec, layouts)

    def _scope(self, tenant, adapter):
        """Return the key scope of a tenant and an adapter, and the `NamespaceInfo`."""
        shards = self.shards((0,) * len(self.caches))
        namespace = Namespace.of(self.spec, "model", tenant=tenant)
        namespace_info = namespace.info(self.spec, shards.layout_entry, STORE, ["model"])
        return KeyScope(namespace, shards.id, adapter), namespace_info

    def _cache(self, rank, gap):
        (stage, tp_rank), groups = divmod(rank, self.tp), []
        for g, numbers in enumerate(self.groups):
            shares, at = {}, 0
            for i in numbers:
                if i * self.pp // len(self.model.layers) == stage:
                    shares[f"layers.{i}"], size = self._share(i, g, rank, tp_rank, at)
                    at += size + gap
            groups.append(shares)
        return KVCache(groups, [len(self.words)] * len(groups), 1)

    def _share(self, number, group, rank, tp_rank, at):
        layer, tp = self.model.layers[number], self.tp
        segments = tuple((max(1, total // tp), total) for total in layer.heads)
        own = np.concatenate(
            [
                heads[tp_rank * total // tp :][:count]
                for heads, (count, total) in zip(self.model.numbers[number], segments, strict=True)
            ]
        )
        in_order = own if layer.head_major else own.transpose(1, 0, 2)
        self.numbers[group, rank, at : at + own.size] = in_order.ravel()
        width = layer.width
        strides = (_ROWS * width, width) if layer.head_major else (width, len(own) * width)
        tensor = torch.from_numpy(self.words)[:, rank, at:].as_strided(
            (len(self.words), *own.shape), (self.words[0].size, *strides, 1)
        )
        num_parts = min(tp, max(layer.heads))
        axes = [ShardedAxis(1, segments)] if layer.declares_heads else None
        return LayerShard(tensor, tp_rank * num_parts // tp, num_parts, axes), own.size
