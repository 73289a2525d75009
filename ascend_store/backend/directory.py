"""The layouts in which a model's pages are stored. No store can list its keys, so each layout is
written down in one of a few values with known names. A namespace's epochs are written down in the
same way, in a directory of their own. See docs/format.md.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

import msgspec

from ascend_store.core import shard_format
from ascend_store.core.backend import Backend, Item, Result
from ascend_store.core.pages import KEY_BYTES, Listing
from ascend_store.core.shard_format import HEADER_BYTES, ShardId

NUM_SLOTS, SLOT_BYTES = 16, 16 << 10
SCRATCH_BYTES = NUM_SLOTS * SLOT_BYTES
_RENEW_S = 600
_COPIES = 3
LAYOUT = b"directory"

Listings = dict[Listing, int]
"""With the last time, in Unix seconds, at which an engine of each is known to have been in use."""
OnListed = Callable[[Listings | None], None]


def epochs_key(namespace: str) -> bytes:
    return hashlib.sha256(f"epochs/{namespace}".encode()).digest()[:KEY_BYTES]


def epoch_listings(epoch: int) -> Listings:
    """Several copies, which a store of several servers spreads over them.

    No copy replaces one of an earlier epoch, so a reader that a writer overtakes still sees that.
    """
    return {Listing(b"%d/%d" % (epoch, copy)): epoch for copy in range(_COPIES)} if epoch else {}


def exchange(
    backend: Backend, scratch: int, directory: bytes, ours: Mapping[Listing, int]
) -> Listings | None:
    """Add to the store those of ours that it lacks, and give all that it has. None if a slot could
    not be read, and may have anything.

    Two nodes may take one slot at once. The loser takes another in its next exchange.
    """
    ids = [ShardId(directory, slot, NUM_SLOTS, LAYOUT) for slot in range(NUM_SLOTS)]
    items = [
        Item(shard_format.name(directory, slot, LAYOUT), scratch + slot * SLOT_BYTES, SLOT_BYTES)
        for slot in range(NUM_SLOTS)
    ]
    there = backend.exists([item.key for item in items])
    taken = [slot for slot, result in enumerate(there) if result is Result.OK]
    results = dict(zip(taken, backend.get_into([items[slot] for slot in taken]), strict=True))
    if Result.FAILED in there or Result.FAILED in results.values():
        return None
    slots = dict(_read(backend, items, ids, results))
    found: Listings = dict(sorted(slots.values(), key=lambda entry: entry[1]))
    free = [slot for slot, result in enumerate(there) if result is Result.MISSING]
    for listing, seen_at in ours.items():
        text = msgspec.msgpack.encode((listing, seen_at))
        is_new = listing not in found or seen_at > found[listing] + _RENEW_S
        if is_new and free and len(text) <= SLOT_BYTES - HEADER_BYTES - 4:
            item, identity = items[free[0]], ids[free.pop(0)]
            record = len(text).to_bytes(4, "little") + text
            item.view()[HEADER_BYTES:] = record.ljust(SLOT_BYTES - HEADER_BYTES, b"\0")
            shard_format.seal(item.view(), identity)
            if backend.put([item]) == [Result.OK]:
                found[listing] = seen_at
    stale = [slot for slot, (listing, seen_at) in slots.items() if seen_at < found[listing]]
    if slots and not free and not stale:  # keep one free, at the cost of the longest unused
        stale = [min(slots, key=lambda slot: slots[slot][1])]
    backend.remove([items[slot].key for slot in stale])
    return found


def _read(
    backend: Backend, items: list[Item], ids: list[ShardId], results: dict[int, Result]
) -> Iterator[tuple[int, tuple[Listing, int]]]:
    for slot, result in results.items():
        value = memoryview(bytes(items[slot].view()))  # the library may write there later
        if result is Result.OK and shard_format.is_intact(value, ids[slot]):
            record = value[HEADER_BYTES:]
            with suppress(msgspec.DecodeError):
                text = record[4 : 4 + int.from_bytes(record[:4], "little")]
                yield slot, msgspec.msgpack.decode(text, type=tuple[Listing, int])
        elif result in (Result.OK, Result.WRONG_SIZE):
            backend.remove([items[slot].key])
