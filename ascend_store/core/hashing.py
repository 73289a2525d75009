"""Engines' block hashes, for those who have a prompt's tokens and no engine."""

from collections.abc import Sequence
from typing import NamedTuple

from ascend_store.core.specs import CacheSpec


class Hashing(NamedTuple):
    scheme: str
    seed: bytes = b""
    """The parent of a prompt's first block."""


def block_hashes(
    hashing: Hashing, spec: CacheSpec, tokens: Sequence[int], cache_salt: str = ""
) -> list[bytes]:
    """The very list that the engine has for these tokens: one for each `spec.hash_block_size`."""
    raise NotImplementedError
