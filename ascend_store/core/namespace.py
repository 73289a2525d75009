"""Namespaces, which decide which engines may share pages."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from ascend_store.core.block_hashing import BlockHashScheme
from ascend_store.core.pages import DEFAULT_TENANT, LayoutEntry
from ascend_store.core.specs import CacheSpec

PAGE_FORMAT = 1
"""The version of a page's content. Raise it if the same key would otherwise name other bytes."""
FURTHER_RANK = "rank"
"""The `EngineInfo.role` of a connection from one of an engine's additional ranks. The node gives
such a connection the same mode (on, save-only or off) as its engine.
"""
_MAX_FIELDS = 512
_SET_BY_LAYOUT = {"groups", "hash_block_size", "page_tokens", "layers", "layers.block_size"}
_SET_BY_LAYOUT |= {"context_parallelism"}


def digest(*values: object) -> str:
    """Return a digest of JSON values. Other values raise, since their text may vary by process."""
    text = json.dumps(values, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class NamespaceInfo(NamedTuple):
    """What a node must know of a namespace to find a prompt's pages without an engine."""

    id: str
    tenant: str
    directory: bytes
    spec: CacheSpec
    layout_entry: LayoutEntry
    """The layout of the engine that sent this description to the node."""
    hashing: BlockHashScheme | None = None
    """How to hash tokens as the engine does, or None if only the engine can."""
    models: tuple[str, ...] = ()
    """The names under which the model is served."""
    fields: tuple[tuple[str, str], ...] = ()
    """The fields that were hashed into the namespace's id, as (name, short text) pairs."""


class HashedPrompt(NamedTuple):
    """A prompt in one namespace, reduced to its block hashes."""

    namespace_info: NamespaceInfo
    hashes: bytes
    """The prompt's block hashes, packed: one for every `spec.alignment` tokens, each cut to
    `KEY_BYTES`.
    """
    num_tokens: int
    adapter: str = ""
    is_near_miss: bool = False
    """Whether this namespace is searched only to explain a miss, in case an engine with slightly
    different settings stored the prompt. The caller did not name such a namespace.
    """
    in_backend: tuple[str, bytes] = ("", b"")
    """A backend's id, and which of this prompt's pages another node has just found in that backend.
    A node with the same backend then need not query it again.
    """


@dataclass(frozen=True)
class Namespace:
    """Everything, beside the tokens, that decides the bytes of a KV cache."""

    fields: Mapping[str, object]
    """The named values that are hashed into the namespace's id. They stay readable, so that an
    operator can see how two namespaces differ.
    """

    @classmethod
    def of(cls, spec: CacheSpec, cache_prefix: str, **model: object) -> "Namespace":
        if model.get("tenant") == DEFAULT_TENANT:
            del model["tenant"]
        kinds = {digest(asdict(group)): asdict(group) for group in spec.groups}
        return cls(
            {
                "page_format": PAGE_FORMAT,
                "cache_prefix": cache_prefix,
                # How the engine numbers and splits its groups follows from its parallel layout.
                "groups": [kinds[name] for name in sorted(kinds)],
                "hash_block_size": spec.hash_block_size,
                "hash_lookahead": spec.lookahead,
                "page_tokens": spec.page_tokens,
                **model,
            }
        )

    @cached_property
    def id(self) -> str:
        return digest(self.fields)

    @property
    def tenant(self) -> str:
        return str(self.fields.get("tenant", DEFAULT_TENANT))

    @cached_property
    def directory(self) -> bytes:
        """The key of the model's layout directory: the record, in the lower tiers, that lists the
        layouts in which engines have saved this model's pages.

        Engines that differ only in block size or context parallelism have the same key.
        """
        fields = {name: value for name, value in self.fields.items() if name not in _SET_BY_LAYOUT}
        return bytes.fromhex(digest("directory", fields))

    def summary(self) -> Iterator[tuple[str, str]]:
        """Yield each field as short text. A long value is replaced by its digest."""
        for name, value in islice(self.fields.items(), _MAX_FIELDS):
            text = json.dumps(value, sort_keys=True)
            yield name[:200], text if len(text) <= 500 else f"digest {digest(value)}"

    def info(
        self,
        spec: CacheSpec,
        layout_entry: LayoutEntry,
        hashing: BlockHashScheme | None,
        models: Iterable[str],
    ) -> NamespaceInfo:
        """Return the description of this namespace that an engine sends to its node."""
        names, fields = tuple(name[-1024:] for name in models if name), tuple(self.summary())
        return NamespaceInfo(
            self.id, self.tenant, self.directory, spec, layout_entry, hashing, names, fields
        )
