"""Where each rank's part of a page lies. Only this file knows that a page has parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import mul

from ascend_store.core.namespace import digest
from ascend_store.core.pages import Shape
from ascend_store.core.shard_format import HEADER_BYTES


@dataclass(frozen=True)
class RankLayout:
    """One rank's cache, as the rank reads it from its tensors."""

    block_bytes: tuple[int, ...]
    """Per group, the bytes of one block over all of this rank's layers."""
    layers: tuple[dict[str, str], ...]
    """Per group, each layer's name and the form of its blocks, in the order of their bytes."""
    node: str = ""
    """The same for ranks that use the same node."""


class ShardMap:
    """A page has a shard for each rank: room for a header, then its groups' blocks end to end."""

    def __init__(self, ranks: Sequence[RankLayout]) -> None:
        self.ranks = tuple(ranks)
        self.spans_nodes = len({rank.node for rank in ranks}) > 1
        self._shapes: dict[tuple[int, ...], tuple[Shape, ...]] = {}

    @cached_property
    def id(self) -> str:
        """Part of every key, so that a page is only ever read by the layout that wrote it."""
        return digest([[list(group.items()) for group in rank.layers] for rank in self.ranks])

    def shapes(self, num_blocks: tuple[int, ...]) -> tuple[Shape, ...]:
        """Per rank, its node's part of a page with so many blocks per group."""
        if num_blocks not in self._shapes:
            nodes = {rank.node: self._shape(rank.node, num_blocks) for rank in self.ranks}
            self._shapes[num_blocks] = tuple(nodes[rank.node] for rank in self.ranks)
        return self._shapes[num_blocks]

    def _shape(self, node: str, num_blocks: tuple[int, ...]) -> Shape:
        sizes = (
            HEADER_BYTES + sum(map(mul, num_blocks, rank.block_bytes)) if rank.node == node else 0
            for rank in self.ranks
        )
        return Shape(tuple(sizes), bytes.fromhex(self.id))
