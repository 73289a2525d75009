"""Pages as a node sees them: keys, the sizes of their shards, and the tier that has them."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from ascend_store.core.shard_format import HEADER_BYTES

KEY_BYTES = 16
DEFAULT_TENANT = "default"
IN_TRANSIT = "in-transit"
"""The namespace of pages that are written for the one decode engine of a P/D transfer. No lookup
ever searches for such pages.
"""
MEMORY_FACTORS = (0.5, 1.0, 2.0, 4.0)
"""The memory sizes for which a node estimates its hit rate, as multiples of its actual size."""
_CACHE_LINE = 64


def split_keys(keys: bytes) -> list[bytes]:
    return [keys[at : at + KEY_BYTES] for at in range(0, len(keys), KEY_BYTES)]


class Tier(IntEnum):
    """Where a page is stored, from the nearest to the farthest. In a byte, 0 means nowhere."""

    MEMORY = 1
    DISK = 2
    BACKEND = 3

    def __str__(self) -> str:
        return self.name.lower()


class LayoutCompatKey(NamedTuple):
    """The properties that two layouts must share for their engines to read each other's pages."""

    block_sizes: str = ""
    context: str = ""
    forms: str = ""


class LayoutEntry(NamedTuple):
    """An engine's encoded `Layout`, together with its shard counts and its compatibility key, so
    that a node can use the layout without decoding it.
    """

    layout: bytes = b""
    num_shards: tuple[int, int] = (1, 1)
    """The number of shards in a prefix page, and in a checkpoint."""
    compat_key: LayoutCompatKey = LayoutCompatKey()


class PageShape(NamedTuple):
    """Describes how one node stores a page: the size of each shard that the node's ranks copy.

    The shards lie one after another in the node's memory.
    """

    sizes: tuple[int, ...]
    """The size in bytes of each of the page's shards, including its header. The size is 0 for a
    shard that this node does not store, because only ranks on other nodes need it.
    """
    layout: bytes = b""
    """The encoded `Layout` of the engine that saved the page."""
    spans_nodes: bool = False
    """Whether the ranks of the engine that saved the page use several nodes.

    Such an engine's lookups skip the memory tier, so it may save a page that the node's memory
    already has in another layout. A page with this flag therefore never counts as whole (see
    `is_whole`), and the node's memory stores it under a separate key.
    """

    @property
    def size_bytes(self) -> int:
        return self.offset(len(self.sizes))

    @property
    def is_whole(self) -> bool:
        return all(self.sizes) and not self.spans_nodes

    def offset(self, shard: int) -> int:
        """Return where a shard starts in the page. Each shard starts on a cache line."""
        return (
            sum((size + _CACHE_LINE - 1) // _CACHE_LINE for size in self.sizes[:shard])
            * _CACHE_LINE
        )

    def payload_offsets(self, shards: Iterable[int]) -> list[int]:
        return [self.offset(shard) + HEADER_BYTES for shard in shards]


class PageOwner(NamedTuple):
    """The namespace, tenant and epoch of a page. They cannot be recovered from its key."""

    namespace: str = ""
    tenant: str = DEFAULT_TENANT
    epoch: int = 0
    """The namespace's epoch, which each invalidation raises."""
    salt: bytes = b""
    """The salt that was XORed with a block hash to make the page's key (see `KeyScope`). XORing the
    key with it gives back the first `KEY_BYTES` of the block hash.
    """
    is_checkpoint: bool = False
    parent_salt: bytes = b""
    """For a checkpoint, the salt that was XORed with a block hash to make the key of its parent,
    which is the prefix page before it. If this is empty, the parent's key has the same `salt` as
    the page's own.
    """

    @property
    def is_in_transit(self) -> bool:
        return self.namespace == IN_TRANSIT


class PageRun(NamedTuple):
    """Consecutive pages of one prompt that all have the same shard sizes."""

    keys: bytes
    parent: bytes
    """The key of the page before the first. It is empty at the head of the chain."""
    shape: PageShape
    tiers: bytes = b""
    """One byte for each page: the `Tier` in which the lookup found it. It is empty if all pages
    were in memory, or if their tiers are unknown.
    """
    owner: PageOwner = PageOwner()

    @property
    def num_pages(self) -> int:
        return len(self.keys) // KEY_BYTES

    def sliced(self, start: int, stop: int) -> "PageRun":
        """Return the pages from index `start` up to `stop`, as a run of their own."""
        at = start * KEY_BYTES
        parent = self.keys[at - KEY_BYTES : at] if start else self.parent
        keys = self.keys[at : stop * KEY_BYTES]
        return PageRun(keys, parent, self.shape, self.tiers[start:stop], self.owner)
