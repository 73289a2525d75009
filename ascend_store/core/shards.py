"""Where each rank's part of a page lies. Only this file knows that a page has parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ascend_store.core.namespace import digest

_CACHE_LINE = 64


@dataclass(frozen=True)
class RankLayout:
    """One rank's cache, as the rank reads it from its tensors."""

    block_bytes: tuple[int, ...]
    """Per group, the bytes of one block over all of this rank's layers."""
    layers: tuple[dict[str, str], ...]
    """Per group, each layer's name and the form of its blocks, in the order of their bytes."""


class ShardMap:
    """A page is its ranks' shards end to end. A shard is its groups' blocks end to end."""

    def __init__(self, ranks: Sequence[RankLayout]) -> None:
        self.ranks = tuple(ranks)
        self._bounds: dict[tuple[int, ...], tuple[int, ...]] = {}

    @cached_property
    def id(self) -> str:
        """Part of every key, so that a page is only ever read by the layout that wrote it."""
        return digest([[list(group.items()) for group in rank.layers] for rank in self.ranks])

    def bounds(self, num_blocks: tuple[int, ...]) -> tuple[int, ...]:
        """Where each shard starts, then the size, of a page with so many blocks per group."""
        if num_blocks not in self._bounds:
            bounds = [0]
            for rank in self.ranks:
                size = sum(n * size for n, size in zip(num_blocks, rank.block_bytes, strict=True))
                bounds.append(bounds[-1] + -(-size // _CACHE_LINE) * _CACHE_LINE)
            self._bounds[num_blocks] = tuple(bounds)
        return self._bounds[num_blocks]
