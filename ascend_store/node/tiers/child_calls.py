"""A node's call, as its child carries it out."""

from itertools import islice

from ascend_store.core import shard_format
from ascend_store.core.backend import Backend, Result
from ascend_store.core.pages import split_keys
from ascend_store.node.tiers.child_messages import TierCall, TierOp, TierReply
from ascend_store.storage import layout_directory, page_io, slots
from ascend_store.storage.disk import DiskBackend

# Each kind of call runs on a lane of its own, and so has its own part of the scratch memory.
_SLOTS_AT = layout_directory.SCRATCH_BYTES
_PROBE_AT = _SLOTS_AT + slots.SCRATCH_BYTES
SCRATCH_BYTES = _PROBE_AT + page_io.PROBE.size_bytes


def run(backend: Backend, base_address: int, call: TierCall, scratch: int = 0) -> TierReply:
    done, pages = (
        TierReply(id=call.id, results=bytes([Result.OK])),
        (backend, call.keys, call.shape),
    )
    addresses = [base_address + at for at in call.offsets]
    match call.op:
        case TierOp.EXISTS | TierOp.PEEK:
            done.results = page_io.exists(*pages, peek=call.op is TierOp.PEEK)
        case TierOp.PUT:
            done.results = page_io.put(*pages, addresses, call.saved_at)
            done.refusal = backend.refusal
        case TierOp.GET:
            done.results, done.saved_at = page_io.get(*pages, addresses, call.saved_since)
            done.tainted = any(page_io.is_tainted(backend, result) for result in set(done.results))
        case TierOp.REMOVE:
            done.results = page_io.remove(*pages)
        case TierOp.LIST:
            ours = dict(call.listings)
            found = layout_directory.exchange(backend, scratch, call.keys, ours, call.superseded)
            if found is None:
                done.results = bytes([Result.FAILED])
            else:
                done.listings = (*found.items(),)
        case TierOp.SLOTS:
            done.records = slots.run(backend, scratch + _SLOTS_AT, call.slot_call)
        case TierOp.PROBE:
            _, done.refusal = page_io.round_trip(backend, scratch + _PROBE_AT)
        case TierOp.SCAN:
            assert isinstance(backend, DiskBackend)
            named = (
                (name, page_io.page_key(name), size) for name, size in backend.pages(call.after)
            )
            try:
                done.pages = list(islice(((n, key, s) for n, key, s in named if key), call.count))
            except OSError as error:
                done.refusal = f"cannot list its files: {error.strerror}"
    if call.outlook and isinstance(backend, DiskBackend):
        names = {
            i: shard_format.name(key, 0, call.shape.layout)
            for i, key in enumerate(split_keys(call.keys))
            if done.results[i] != Result.MISSING
        }
        backend.grade(names, call.outlook)
    return done


def evicted(backend: Backend) -> bytes:
    """The keys of the pages that a disk has evicted since the last time. One caller at a time."""
    if not isinstance(backend, DiskBackend):
        return b""
    names = [backend.evicted.popleft() for _ in range(len(backend.evicted))]
    return b"".join(filter(None, map(page_io.page_key, names)))
