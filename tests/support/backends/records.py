"""Values that are named as the pool names its records and its pages."""

import random
import secrets

from ascend_store.core import shard_format
from ascend_store.core.backend import RECORD_LAYOUT


def new_record():
    name = shard_format.name(secrets.token_bytes(16), 0, RECORD_LAYOUT)
    return [(name, random.randbytes(16 << 10))]


def new_page(size_bytes, saved_at=0):
    identity = shard_format.ShardId(secrets.token_bytes(16), 0, 1, b"layout of a test")
    value = memoryview(bytearray(size_bytes))
    shard_format.seal(value, identity, saved_at)
    return shard_format.name(identity.key, identity.shard, identity.layout), bytes(value)
