"""The name and the header of a shard in the lower tiers. See docs/internals/stored-format.md."""

import ctypes
import hashlib
import re
import struct
from functools import lru_cache
from typing import NamedTuple

import xxhash

VERSION = 1
HEADER_BYTES = 64
_FIELDS = struct.Struct("<4sHHH6s16s16sQ")
_NAME = re.compile(rf"as{VERSION}-([0-9a-f]{{32}})-([0-9a-f]{{16}})-").match
_SAVED_AT = slice(10, 16)
_PIECE_BYTES = 512 << 10
"""A payload is copied in pieces of this size, each of which is checksummed while it is in cache."""


class ShardId(NamedTuple):
    key: bytes
    """The key of the shard's page."""
    shard: int
    num_shards: int
    layout: bytes


def name(key: bytes, shard: int, layout: bytes) -> str:
    """Return the name under which a shard is stored in a lower tier. The name includes the format's
    version, so that releases with different formats can share a store.
    """
    return f"as{VERSION}-{key.hex()}-{_layout_id(layout)[:8].hex()}-{shard}"


def key_in(name: str, exclude: tuple[bytes, ...] = ()) -> bytes | None:
    """Return the page key that a stored shard's name contains. Return None if ascend_store did not
    make the name, or if the shard is in one of the encoded layouts in `exclude`.
    """
    match = _NAME(name)
    if match is None or any(match[2] == _layout_id(each)[:8].hex() for each in exclude):
        return None
    return bytes.fromhex(match[1])


@lru_cache(256)
def _layout_id(layout: bytes) -> bytes:
    return hashlib.sha256(layout).digest()[:16]


def seal(
    shard: memoryview, identity: ShardId, saved_at: float = 0, source: memoryview | None = None
) -> None:
    """Write the header, with the payload's checksum, into the shard's first `HEADER_BYTES`.

    With `source`, the payload is copied from that shard of the same size, in the same pass.
    """
    when = int(saved_at * 1000).to_bytes(6, "little")
    shard[:HEADER_BYTES] = _header(shard, identity, when, source)


def saved_at(shard: memoryview) -> float:
    """Return the Unix time, in seconds, at which an engine saved this shard, or 0 if the header
    records none. The caller must already have checked that the shard is intact.
    """
    return int.from_bytes(shard[_SAVED_AT], "little") / 1000


def is_intact(shard: memoryview, identity: ShardId, source: memoryview | None = None) -> bool:
    """Return whether the shard's header matches its identity and its payload.

    With `source`, the shard is copied from there in the same pass. The copy is what is verified, so
    `source` may change meanwhile.
    """
    if source is not None:
        shard[:HEADER_BYTES] = source[:HEADER_BYTES]
    return shard[:HEADER_BYTES] == _header(shard, identity, bytes(shard[_SAVED_AT]), source)


def seal_record(value: memoryview, identity: ShardId, record: bytes) -> None:
    """Fill the buffer `value` with a record in the format of a shard: the header, the record's
    length in 4 bytes, the record itself, and zeros up to the end.
    """
    payload = len(record).to_bytes(4, "little") + record
    value[HEADER_BYTES:] = payload.ljust(len(value) - HEADER_BYTES, b"\0")
    seal(value, identity)


def open_record(value: memoryview, identity: ShardId) -> bytes | None:
    """Return the record that `seal_record` wrote, or None if the value is not intact."""
    value = memoryview(bytes(value))  # A backend's library may write to the original later.
    if not is_intact(value, identity):
        return None
    payload = value[HEADER_BYTES:]
    return bytes(payload[4 : 4 + int.from_bytes(payload[:4], "little")])


def _header(shard: memoryview, identity: ShardId, when: bytes, source: memoryview | None) -> bytes:
    key, number, num_shards, layout = identity
    payload = shard[HEADER_BYTES:]
    layout_id = _layout_id(layout)
    fields = _FIELDS.pack(b"ASKV", VERSION, number, num_shards, when, key, layout_id, len(payload))
    seed = xxhash.xxh3_64_intdigest(fields)
    if source is None:
        checksum = xxhash.xxh3_64_intdigest(payload, seed=seed)
    else:
        checksum = _copy_with_checksum(payload, source[HEADER_BYTES:], seed)
    return fields + checksum.to_bytes(8, "little")


def _copy_with_checksum(target: memoryview, source: memoryview, seed: int) -> int:
    """Copy `source` to `target`, and return the checksum of `target`."""
    assert len(source) == len(target)
    checksum = xxhash.xxh3_64(seed=seed)
    for at in range(0, len(target), _PIECE_BYTES):
        piece = target[at : at + _PIECE_BYTES]
        # Unlike an assignment to a slice, `memmove` releases the GIL.
        ctypes.memmove(_address(piece), _address(source[at:]), len(piece))
        checksum.update(piece)
    return checksum.intdigest()


def _address(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))
