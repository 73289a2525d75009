"""A node's call, as its child carries it out."""

from itertools import islice

from ascend_store.backend import directory, shards, slots
from ascend_store.core import shard_format
from ascend_store.core.backend import Backend, Result
from ascend_store.core.pages import split_keys
from ascend_store.disk import Disk
from ascend_store.node.lower.messages import Call, Done, Op

# Each kind of call runs on a lane of its own, and so has its own part of the scratch memory.
_SLOTS_AT = directory.SCRATCH_BYTES
_PROBE_AT = _SLOTS_AT + slots.SCRATCH_BYTES
SCRATCH_BYTES = _PROBE_AT + shards.PROBE.size_bytes


def run(backend: Backend, base_address: int, call: Call, scratch: int = 0) -> Done:
    done, pages = Done(id=call.id, results=bytes([Result.OK])), (backend, call.keys, call.shape)
    addresses = [base_address + at for at in call.offsets]
    match call.op:
        case Op.EXISTS | Op.PEEK:
            done.results = shards.exists(*pages, peek=call.op is Op.PEEK)
        case Op.PUT:
            done.results = shards.put(*pages, addresses, call.saved_at)
            done.refusal = backend.refusal
        case Op.GET:
            done.results, done.saved_at = shards.get(*pages, addresses, call.saved_since)
            done.tainted = any(shards.is_tainted(backend, result) for result in set(done.results))
        case Op.REMOVE:
            done.results = shards.remove(*pages)
        case Op.LIST:
            ours = dict(call.listings)
            found = directory.exchange(backend, scratch, call.keys, ours, call.superseded)
            if found is None:
                done.results = bytes([Result.FAILED])
            else:
                done.listings = (*found.items(),)
        case Op.SLOTS:
            done.records = slots.run(backend, scratch + _SLOTS_AT, call.slot_call)
        case Op.PROBE:
            _, done.refusal = shards.round_trip(backend, scratch + _PROBE_AT)
        case Op.SCAN:
            assert isinstance(backend, Disk)
            named = (
                (name, shards.page_key(name), size) for name, size in backend.pages(call.after)
            )
            try:
                done.pages = list(islice(((n, key, s) for n, key, s in named if key), call.count))
            except OSError as error:
                done.refusal = f"cannot list its files: {error.strerror}"
    if call.outlook and isinstance(backend, Disk):
        names = {
            i: shard_format.name(key, 0, call.shape.layout)
            for i, key in enumerate(split_keys(call.keys))
            if done.results[i] != Result.MISSING
        }
        backend.grade(names, call.outlook)
    return done


def evicted(backend: Backend) -> bytes:
    """The keys of the pages that a disk has evicted since the last time. One caller at a time."""
    if not isinstance(backend, Disk):
        return b""
    names = [backend.evicted.popleft() for _ in range(len(backend.evicted))]
    return b"".join(filter(None, map(shards.page_key, names)))
