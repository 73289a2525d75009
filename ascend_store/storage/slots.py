"""A table of small records in a backend, with one value for each numbered slot.

A backend cannot list its keys or replace a value, so a record is changed by writing it to a free
slot and removing the old one. The roster of nodes is kept in this table. See
docs/internals/stored-format.md.
"""

import hashlib

from ascend_store.core import shard_format
from ascend_store.core.backend import RECORD_LAYOUT, Backend, Item, Result
from ascend_store.core.pages import KEY_BYTES
from ascend_store.core.shard_format import HEADER_BYTES, ShardId
from ascend_store.protocol.slot_call import SLOTS_PER_CALL, Records, SlotCall

NUM_SLOTS, SLOT_BYTES = 4096, 2048
MAX_RECORD_BYTES = SLOT_BYTES - HEADER_BYTES - 4
SCRATCH_BYTES = SLOTS_PER_CALL * SLOT_BYTES
_KEY = hashlib.sha256(b"roster").digest()[:KEY_BYTES]


def run(backend: Backend, scratch: int, call: SlotCall) -> Records | None:
    """Write, remove and then read the backend's slots as `call` specifies. Return the records that
    were read, by slot number, or None if the store failed.

    `scratch` is the address of `SCRATCH_BYTES` of memory that the backend has registered. A store
    may refuse a write, so a caller reads the slot back to learn whether it holds its record.
    """
    for slot, record in call.write.items():
        item = Item(_name(slot), scratch, SLOT_BYTES)
        if backend.exists([item.key]) == [Result.MISSING]:
            shard_format.seal_record(item.view(), _identity(slot), record)
            backend.put([item])
    backend.remove([_name(slot) for slot in call.remove])

    presence = backend.exists([_name(slot) for slot in call.read])
    taken = [slot for slot, result in zip(call.read, presence, strict=True) if result is Result.OK]
    items = [
        Item(_name(slot), scratch + i * SLOT_BYTES, SLOT_BYTES) for i, slot in enumerate(taken)
    ]
    results = backend.get_into(items)
    if Result.FAILED in presence or Result.FAILED in results:
        return None
    records, damaged = {}, []
    for slot, item, result in zip(taken, items, results, strict=True):
        if result is Result.MISSING:
            continue
        found = shard_format.open_record(item.view(), _identity(slot))
        if result is Result.OK and found is not None:
            records[slot] = found
        else:
            damaged.append(item.key)
    backend.remove(damaged)
    return records


def _name(slot: int) -> str:
    return shard_format.name(_KEY, slot, RECORD_LAYOUT)


def _identity(slot: int) -> ShardId:
    return ShardId(_KEY, slot, NUM_SLOTS, RECORD_LAYOUT)
