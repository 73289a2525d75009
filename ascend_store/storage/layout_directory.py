"""Stores *directories*: small sets of entries that a lower tier holds under keys that every node
can compute.

A backend cannot list its keys, so each layout in which a model's pages are stored is recorded in
one of a directory's slots. A namespace's epoch is recorded in the same way, in a directory of its
own. See docs/internals/stored-format.md.
"""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress

import msgspec

from ascend_store.core import shard_format
from ascend_store.core.backend import RECORD_LAYOUT, Backend, Item, Result
from ascend_store.core.pages import KEY_BYTES, LayoutEntry
from ascend_store.core.shard_format import HEADER_BYTES, ShardId

NUM_SLOTS, SLOT_BYTES = 16, 16 << 10
SCRATCH_BYTES = NUM_SLOTS * SLOT_BYTES
_RENEW_S = 600
"""How many seconds a directory entry's stored last-use time may lag behind the time that `exchange`
is given, before the entry is rewritten.
"""
_COPIES = 3
LAYOUT = RECORD_LAYOUT

DirectoryEntries = dict[LayoutEntry, int]
"""The content of a directory. It maps each layout to the last time at which an engine is known to
have used it, in Unix seconds. In a directory that records an epoch, the value is the epoch.
"""
OnEntries = Callable[[DirectoryEntries | None], None]


def layouts_key(directory: bytes) -> bytes:
    """Return the key under which a backend stores the list of a model's layouts. `directory` is the
    model's `Namespace.directory`.
    """
    return hashlib.sha256(b"layouts/" + directory).digest()[:KEY_BYTES]


def epochs_key(namespace: str) -> bytes:
    """Return the key of a namespace's epoch record."""
    return hashlib.sha256(f"epochs/{namespace}".encode()).digest()[:KEY_BYTES]


def epoch_entries(epoch: int, valid_since_ms: int = 0) -> DirectoryEntries:
    """Return the directory entries that record a namespace's epoch, and the Unix time in
    milliseconds from which the namespace's pages are valid.

    An epoch above 0, which means an invalidation, gets several redundant entries, so that a sharded
    backend stores it on several of its servers.
    """
    since = b"/%d" % valid_since_ms if valid_since_ms else b""
    copies = range(_COPIES if epoch else 1)
    return {LayoutEntry(b"%d/%d%s" % (epoch, copy, since)): epoch for copy in copies}


def valid_since_ms(entry: LayoutEntry) -> int:
    """Return the time from which a namespace's pages are valid, in Unix milliseconds, from an entry
    that `epoch_entries` made. Return 0 if the entry has no such time.
    """
    since = b"".join(entry.layout.split(b"/")[2:3])
    return int(since) if since.isdigit() and len(since) < 16 else 0


def exchange(
    backend: Backend,
    scratch: int,
    directory: bytes,
    ours: Mapping[LayoutEntry, int],
    superseded: Collection[LayoutEntry] = (),
) -> DirectoryEntries | None:
    """Merge the entries `ours` into the directory that the backend stores under the key
    `directory`, and return all of the directory's entries.

    `scratch` is the address of `SCRATCH_BYTES` of memory that the backend has registered.

    The `superseded` entries are removed once at least one of ours is stored. The result is None if
    a slot could not be read, since that slot could hold any entry.

    Two nodes may take the same slot at once. The loser takes another in its next exchange.
    """
    ids = [ShardId(directory, slot, NUM_SLOTS, LAYOUT) for slot in range(NUM_SLOTS)]
    items = [
        Item(shard_format.name(directory, slot, LAYOUT), scratch + slot * SLOT_BYTES, SLOT_BYTES)
        for slot in range(NUM_SLOTS)
    ]
    presence = backend.exists([item.key for item in items])
    taken = [slot for slot, result in enumerate(presence) if result is Result.OK]
    results = dict(zip(taken, backend.get_into([items[slot] for slot in taken]), strict=True))
    if Result.FAILED in presence or Result.FAILED in results.values():
        return None
    slots = dict(_read(backend, items, ids, results))
    found: DirectoryEntries = dict(sorted(slots.values(), key=lambda entry: entry[1]))
    free = [slot for slot, result in enumerate(presence) if result is Result.MISSING]
    for entry, seen_at in ours.items():
        record = msgspec.msgpack.encode((entry, seen_at))
        is_new = entry not in found or seen_at > found[entry] + _RENEW_S
        if is_new and free and len(record) <= SLOT_BYTES - HEADER_BYTES - 4:
            slot = free.pop(0)
            shard_format.seal_record(items[slot].view(), ids[slot], record)
            if backend.put([items[slot]]) == [Result.OK]:
                found[entry] = seen_at

    unwanted = superseded if ours.keys() & found.keys() else ()
    stale = _stale_slots(slots, found, unwanted)
    if slots and not free and not stale:  # Free the least recently used slot.
        stale = [min(slots, key=lambda slot: (slots[slot][0] in ours, slots[slot][1]))]
    removals = backend.remove([items[slot].key for slot in stale])
    if set(removals) <= {Result.OK}:
        found = {entry: number for entry, number in found.items() if entry not in unwanted}
    return found


def _stale_slots(
    slots: dict[int, tuple[LayoutEntry, int]],
    latest: DirectoryEntries,
    unwanted: Collection[LayoutEntry],
) -> list[int]:
    """Return the numbers of the directory's slots that can be removed: those whose entry is in
    `unwanted`, has a newer last-use time in `latest`, or is also in an earlier slot.
    """
    stale, kept = [], set()
    for slot, (entry, seen_at) in slots.items():
        if entry in unwanted or entry in kept or seen_at < latest[entry]:
            stale.append(slot)
        else:
            kept.add(entry)
    return stale


def _read(
    backend: Backend, items: list[Item], ids: list[ShardId], results: dict[int, Result]
) -> Iterator[tuple[int, tuple[LayoutEntry, int]]]:
    """Yield (slot number, (entry, last-use time)) for each of a directory's slots that was fetched
    intact, and remove the damaged slots from the backend.
    """
    for slot, result in results.items():
        record = shard_format.open_record(items[slot].view(), ids[slot])
        if result is Result.OK and record is not None:
            with suppress(msgspec.DecodeError):
                yield slot, msgspec.msgpack.decode(record, type=tuple[LayoutEntry, int])
        elif result in (Result.OK, Result.WRONG_SIZE):
            backend.remove([items[slot].key])
