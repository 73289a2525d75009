"""How a model's cache is divided among ranks, and so how its pages are cut into shards."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import msgspec

from ascend_store.core.math import cdiv

DIRECT = "direct"
"""The `RankLayout.node` of a rank that uses direct transfer."""


class LayerPart(NamedTuple):
    """One rank's part of a layer: the `part`-th of `num_parts` equal ranges of its heads."""

    form: str
    """A signature of the layer's byte format. Engines share blocks only if it is equal."""
    block_bytes: int
    part: int = 0
    num_parts: int = 1


@dataclass(frozen=True)
class RankLayout:
    """A description of one rank's KV cache, which the rank derives from its tensors."""

    layers: tuple[dict[str, LayerPart], ...]
    """For each group, the layers by name, in the order of their bytes."""
    stage: int = 0
    node: str = ""
    """An id that is the same for ranks that use the same node."""


class ShardSection(NamedTuple):
    """One group's blocks in a shard."""

    group: int
    """The index in the model's sorted, distinct `Group`s. Engines' own group numbers differ."""
    layers: tuple[tuple[bytes, int], ...]
    """Pairs of a `layer_id` and the number of bytes that the layer has in a block."""

    @property
    def block_bytes(self) -> int:
        return sum(size for _, size in self.layers)


class LayerRange(NamedTuple):
    """Layers that are split over the same ranks in the same way. Each part is one shard."""

    num_parts: int
    sections: tuple[ShardSection, ...]


class Layout(NamedTuple):
    """The shards of an engine's pages. It is stored: see docs/internals/stored-format.md."""

    prefix: tuple[LayerRange, ...]
    checkpoint: tuple[LayerRange, ...]

    def ranges(self, is_checkpoint: bool) -> tuple[LayerRange, ...]:
        return self.checkpoint if is_checkpoint else self.prefix

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)


@lru_cache(256)
def decode(layout: bytes) -> Layout:
    return msgspec.msgpack.decode(layout, type=Layout)


def layer_id(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()[:8]


def parts_to_read(layer: LayerPart, num_parts: int) -> range:
    """Return which of a writer's `num_parts` parts contain this rank's heads."""
    stop = cdiv((layer.part + 1) * num_parts, layer.num_parts)
    return range(layer.part * num_parts // layer.num_parts, stop)
