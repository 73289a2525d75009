"""A shard as disks and backends hold it: a header, then its payload. See docs/format.md."""

import hashlib
import struct
from functools import lru_cache
from typing import NamedTuple

import xxhash

VERSION = 1
HEADER_BYTES = 64
_FIELDS = struct.Struct("<4sHHH6x16s16sQ")


class ShardId(NamedTuple):
    key: bytes
    """The page's."""
    shard: int
    num_shards: int
    layout: bytes


def name(key: bytes, shard: int, layout: bytes) -> str:
    """The version is in it, so that releases which share a store never meet each other's values."""
    return f"as{VERSION}-{key.hex()}-{_layout_id(layout)[:8].hex()}-{shard}"


@lru_cache(256)
def _layout_id(layout: bytes) -> bytes:
    return hashlib.sha256(layout).digest()[:16]


def seal(shard: memoryview, identity: ShardId) -> None:
    """Write the header into the room that the shard has for it."""
    shard[:HEADER_BYTES] = _header(shard, identity)


def is_intact(shard: memoryview, identity: ShardId) -> bool:
    return shard[:HEADER_BYTES] == _header(shard, identity)


def _header(shard: memoryview, identity: ShardId) -> bytes:
    key, number, num_shards, layout = identity
    payload = shard[HEADER_BYTES:]
    written_as = _layout_id(layout)
    fields = _FIELDS.pack(b"ASKV", VERSION, number, num_shards, key, written_as, len(payload))
    checksum = xxhash.xxh3_64_intdigest(payload, seed=xxhash.xxh3_64_intdigest(fields))
    return fields + checksum.to_bytes(8, "little")
