"""Pages as a node sees them: keys, the sizes of their shards, and the tier that has them."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from ascend_store.core.shard_format import HEADER_BYTES

KEY_BYTES = 16
DEFAULT_TENANT = "default"
IN_TRANSIT = "in-transit"
"""The namespace of pages that are written for one reader, and that no lookup will ask for."""
MEMORY_FACTORS = (0.5, 1.0, 2.0, 4.0)
"""The multiples of its memory at which a node estimates its hit rate."""
_CACHE_LINE = 64


def split_keys(keys: bytes) -> list[bytes]:
    return [keys[at : at + KEY_BYTES] for at in range(0, len(keys), KEY_BYTES)]


class Tier(IntEnum):
    """From the nearest to the farthest. As a byte, 0 is no tier."""

    MEMORY = 1
    DISK = 2
    BACKEND = 3

    def __str__(self) -> str:
        return self.name.lower()


class LayoutCompatKey(NamedTuple):
    """What two layouts must agree on, for each to read the other's pages."""

    block_sizes: str = ""
    context: str = ""
    forms: str = ""


class LayoutEntry(NamedTuple):
    """An engine's layout, and what a node must know of it without reading it."""

    layout: bytes = b""
    num_shards: tuple[int, int] = (1, 1)
    """Of a prefix page, and of a checkpoint."""
    terms: LayoutCompatKey = LayoutCompatKey()


class PageShape(NamedTuple):
    """One node's part of a page: the shards that its ranks copy, end to end."""

    sizes: tuple[int, ...]
    """Of each of the page's shards, with its header. 0 if only other nodes' ranks need it."""
    layout: bytes = b""
    """The writer's `Layout`, encoded."""
    spans_nodes: bool = False
    """Its engine's lookups pass the memory by, which may have the same page in another layout."""

    @property
    def size_bytes(self) -> int:
        return self.offset(len(self.sizes))

    @property
    def is_whole(self) -> bool:
        return all(self.sizes) and not self.spans_nodes

    def offset(self, shard: int) -> int:
        return sum(-(-size // _CACHE_LINE) for size in self.sizes[:shard]) * _CACHE_LINE

    def payload_offsets(self, shards: Iterable[int]) -> list[int]:
        return [self.offset(shard) + HEADER_BYTES for shard in shards]


class PageOwner(NamedTuple):
    """Whose a page is. It follows from the page's key, and cannot be read back from it."""

    namespace: str = ""
    tenant: str = DEFAULT_TENANT
    epoch: int = 0
    """The namespace's, which each invalidation raises."""
    salt: bytes = b""
    """A key XOR this is the start of its block's hash."""
    is_checkpoint: bool = False
    parent_salt: bytes = b""
    """Of a checkpoint: that of the prefix page before it."""

    @property
    def is_in_transit(self) -> bool:
        return self.namespace == IN_TRANSIT


class PageRun(NamedTuple):
    """Pages of one shape that follow each other in a chain."""

    keys: bytes
    parent: bytes
    """The key of the page before the first. Empty at the chain's head."""
    shape: PageShape
    tiers: bytes = b""
    """Where the lookup found each. Empty if that was the memory, or is not known."""
    origin: PageOwner = PageOwner()

    @property
    def num_pages(self) -> int:
        return len(self.keys) // KEY_BYTES

    def cut(self, start: int, stop: int) -> "PageRun":
        at = start * KEY_BYTES
        parent = self.keys[at - KEY_BYTES : at] if start else self.parent
        keys = self.keys[at : stop * KEY_BYTES]
        return PageRun(keys, parent, self.shape, self.tiers[start:stop], self.origin)
