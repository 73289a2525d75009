"""Computes the engines' block hashes, for callers that have a prompt's tokens and no engine."""

import hashlib
import pickle
import struct
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import xxhash

from ascend_store.core.errors import UnsupportedError
from ascend_store.core.specs import CacheSpec


class BlockHashScheme(NamedTuple):
    """Identifies how an engine hashes tokens into block hashes."""

    scheme: str
    """The scheme's name: `store`, `sglang`, or one such as `vllm-0.35 sha256_cbor`."""
    seed: bytes = b""
    """The parent hash of a prompt's first block, which vLLM calls `NONE_HASH`."""


STORE, SGLANG = BlockHashScheme("store"), BlockHashScheme("sglang")


def block_hashes(
    hashing: BlockHashScheme, spec: CacheSpec, tokens: Sequence[int], cache_salt: str = ""
) -> list[bytes]:
    """Return the block hashes that an engine with the scheme `hashing` computes for these tokens,
    one for every `spec.hash_block_size` tokens.

    Raises `UnsupportedError` if this release does not know the scheme, or if `cache_salt` is given
    for a scheme that takes none.
    """
    ids, step = list(map(int, tokens)), spec.hash_block_size
    if hashing == STORE:
        if cache_salt:
            raise UnsupportedError("the Python Store takes no cache_salt")
        return StoreHasher(step).hashes(struct.pack(f"<{len(ids)}q", *ids))
    if hashing == SGLANG:
        return _sglang_hashes(ids, step, bool(spec.lookahead), cache_salt)
    release, _, algorithm = hashing.scheme.partition(" ")
    if release not in ("vllm-0.23", "vllm-0.35") or algorithm not in _ALGORITHMS:
        raise UnsupportedError(f"the hash scheme {hashing.scheme!r} is unknown to this version")
    is_old = release == "vllm-0.23"
    lookahead = 0 if is_old else spec.lookahead
    serialize, digest = _ALGORITHMS[algorithm]
    salt = (cache_salt if is_old else ("cache_salt", cache_salt),) if cache_salt else None
    hashes = [hashing.seed]
    for end in range(step, len(ids) - lookahead + 1, step):
        extra = (salt, *ids[end : end + lookahead]) if lookahead else salt
        hashes.append(digest(serialize((hashes[-1], tuple(ids[end - step : end]), extra))))
        salt = None
    # A hash of vLLM 0.23 has no lookahead, so there a block is named by the next block's hash.
    return hashes[2 if is_old and spec.lookahead else 1 :]


class StoreHasher:
    """Computes the block hashes that the Python API's `Store` uses.

    It remembers its last prompt. A save usually follows a load of the same prompt, and a next turn
    extends the one before, so only the new blocks need hashing then.
    """

    def __init__(self, block_size: int) -> None:
        self._block_bytes = 8 * block_size
        self._last: tuple[bytes, list[bytes], hashlib._Hash] = b"", [], hashlib.sha256()
        """The last prompt's full blocks, their hashes, and the state of SHA-256 after them."""

    def hashes(self, packed: bytes) -> list[bytes]:
        """Return a hash for each full block. `packed` has the token ids as little-endian int64."""
        packed = packed[: len(packed) - len(packed) % self._block_bytes]
        known, hashes, running = self._last
        if not packed.startswith(known):
            known, hashes, running = b"", [], hashlib.sha256()
        hashes, running = hashes.copy(), running.copy()
        for (block,) in struct.iter_unpack(f"{self._block_bytes}s", packed[len(known) :]):
            running.update(block)
            hashes.append(running.digest())
        self._last = packed, hashes, running
        return hashes


def _sglang_hashes(ids: list[int], step: int, in_pairs: bool, cache_salt: str) -> list[bytes]:
    """Return the block hashes that SGLang computes, one for every `step` tokens.

    With `in_pairs`, each token is hashed together with the next, as SGLang does when it has a draft
    model for speculative decoding.
    """
    if ids and not 0 <= min(ids) <= max(ids) < 1 << 32:
        raise UnsupportedError("only SGLang itself can hash the placeholders of media")
    if in_pairs:
        ids, step = [token for pair in pairwise(ids) for token in pair], 2 * step
    last, hashes, size = b"", [], 4 * step
    if salt := cache_salt.encode():
        last = _sha256(b"sglang-cache-namespace-v1\0\1" + len(salt).to_bytes(8, "little") + salt)
    packed = struct.pack(f"<{len(ids)}I", *ids)
    for end in range(size, len(packed) + 1, size):
        hashes.append(last := _sha256(last + packed[end - size : end]))
    return hashes


def _pickled(value: object) -> bytes:
    return pickle.dumps(value, protocol=5)


def _as_cbor(value: object) -> bytes:
    import cbor2  # few engines use it, and every process imports this module

    return cbor2.dumps(value, canonical=True)


def _sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


_ALGORITHMS: dict[str, tuple[Callable[[object], bytes], Callable[[bytes], bytes]]] = {
    "sha256": (_pickled, _sha256),
    "sha256_cbor": (_as_cbor, _sha256),
    "xxhash": (_pickled, xxhash.xxh3_128_digest),
    "xxhash_cbor": (_as_cbor, xxhash.xxh3_128_digest),
}
