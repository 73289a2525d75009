"""How a model's cache is divided among ranks, and so how its pages are cut into shards."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import msgspec

from ascend_store.core.math import cdiv

DIRECT = "direct"
"""The value of `RankLayout.node` for a rank that exchanges pages with the backend itself (direct
transfer), rather than through a node's memory.
"""


class LayerPart(NamedTuple):
    """One rank's part of a layer's KV cache. The layer's heads are split into `num_parts` equal
    ranges, and the rank has the range with index `part`.
    """

    form: str
    """A signature of the layer's byte format. Engines share blocks only if it is equal."""
    block_bytes: int
    part: int = 0
    num_parts: int = 1


@dataclass(frozen=True)
class RankLayout:
    """A description of one rank's KV cache, which the rank derives from its tensors."""

    layers: tuple[dict[str, LayerPart], ...]
    """For each group, a map from a layer's name to this rank's part of the layer. The layers are in
    the order in which their bytes are stored in a shard.
    """
    stage: int = 0
    node: str = ""
    """An id that is the same for ranks that use the same node."""


class ShardSection(NamedTuple):
    """The part of a shard that holds the blocks of one group of layers."""

    group: int
    """The group's index in the sorted list of the model's distinct `Group`s. The engine's own group
    number is not used, because it varies with the parallel layout.
    """
    layers: tuple[tuple[bytes, int], ...]
    """Pairs of a `layer_id` and the number of bytes that the layer has in a block."""

    @property
    def block_bytes(self) -> int:
        return sum(size for _, size in self.layers)


class LayerRange(NamedTuple):
    """A set of layers that are split over the same ranks in the same way. A page has `num_parts`
    shards for these layers, and `sections` describes the content of each.
    """

    num_parts: int
    sections: tuple[ShardSection, ...]


class Layout(NamedTuple):
    """Describes how an engine divides its prefix pages and its checkpoints into shards. Its
    encoding is part of the stored format: see docs/internals/stored-format.md.
    """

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
    """Return the indices of the stored parts that contain this rank's heads of `layer`, given that
    the engine that saved the page split the layer into `num_parts` parts.
    """
    stop = cdiv((layer.part + 1) * num_parts, layer.num_parts)
    return range(layer.part * num_parts // layer.num_parts, stop)
