"""What a node must know of a namespace, to find a prompt's pages with no engine's help."""

from typing import NamedTuple

from ascend_store.core.block_hashing import BlockHashScheme
from ascend_store.core.pages import LayoutEntry
from ascend_store.core.specs import CacheSpec

FURTHER_RANK = "rank"
"""The role of a client that must obey an engine's orders, and is no engine of its own."""


class NamespaceInfo(NamedTuple):
    id: str
    tenant: str
    directory: bytes
    spec: CacheSpec
    listing: LayoutEntry
    """Of the engine that gave it."""
    hashing: BlockHashScheme | None = None
    """None if only the engine can turn tokens into its hashes."""
    models: tuple[str, ...] = ()
    """The names under which it is served."""
    fields: tuple[tuple[str, str], ...] = ()
    """As `Namespace.summary` gives them."""


class HashedPrompt(NamedTuple):
    """A prompt in one namespace, with nothing left of its tokens."""

    profile: NamespaceInfo
    hashes: bytes
    """The first `KEY_BYTES` of the hash at each multiple of the spec's alignment."""
    num_tokens: int
    adapter: str = ""
    is_near_miss: bool = False
    """Nobody asked about this namespace. It is given in case it has the pages."""
    in_backend: tuple[str, bytes] = ("", b"")
    """Which backend another node has just asked about it, and the answers. See `search.Peek`."""
