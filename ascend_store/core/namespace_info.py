"""What a node must know of a namespace, to find a prompt's pages with no engine's help."""

from typing import NamedTuple

from ascend_store.core.block_hashing import BlockHashScheme
from ascend_store.core.pages import LayoutEntry
from ascend_store.core.specs import CacheSpec

FURTHER_RANK = "rank"
"""The role of a client that is a further rank of an engine: it obeys that engine's mode."""


class NamespaceInfo(NamedTuple):
    """What a node must know of a namespace to find a prompt's pages without an engine."""

    id: str
    tenant: str
    directory: bytes
    spec: CacheSpec
    listing: LayoutEntry
    """The layout of the engine that sent this."""
    hashing: BlockHashScheme | None = None
    """How to hash tokens as the engine does, or None if only the engine can."""
    models: tuple[str, ...] = ()
    """The names under which the model is served."""
    fields: tuple[tuple[str, str], ...] = ()
    """The namespace's fields, as `Namespace.summary` gives them."""


class HashedPrompt(NamedTuple):
    """A prompt in one namespace, reduced to its block hashes."""

    profile: NamespaceInfo
    hashes: bytes
    """The first `KEY_BYTES` of the hash at each multiple of the spec's alignment."""
    num_tokens: int
    adapter: str = ""
    is_near_miss: bool = False
    """Whether this namespace was not asked about, and is only included in case it has the pages."""
    in_backend: tuple[str, bytes] = ("", b"")
    """The id of a backend that another node has just asked about this prompt, and its answers."""
