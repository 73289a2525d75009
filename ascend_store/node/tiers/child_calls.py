"""Carries out the node's calls on a backend. This code runs in a tier's child process."""

import time
from collections.abc import Callable
from itertools import islice

from ascend_store.core import shard_format
from ascend_store.core.backend import Backend, Result
from ascend_store.core.pages import split_keys
from ascend_store.node.tiers.child_messages import TierCall, TierOp, TierReply
from ascend_store.storage import layout_directory, page_io, slots
from ascend_store.storage.local_backend import LocalBackend

# Calls of different kinds run at once, so each kind has its own part of the scratch memory.
_SLOTS_OFFSET = layout_directory.SCRATCH_BYTES
_PROBE_OFFSET = _SLOTS_OFFSET + slots.SCRATCH_BYTES
SCRATCH_BYTES = _PROBE_OFFSET + page_io.PROBE.size_bytes


def run(
    backend: Backend,
    base_address: int,
    call: TierCall,
    scratch: int = 0,
    sleep: Callable[[float], None] = time.sleep,
) -> TierReply:
    """Carry out one call, and return its reply. This blocks for as long as the backend does.

    `base_address` is where the node's memory is mapped. `scratch` is the address of `SCRATCH_BYTES`
    of memory for metadata. Both regions are registered with the backend.
    """
    reply = TierReply(id=call.id, results=bytes([Result.OK]))
    keys, shape = call.keys, call.shape
    addresses = [base_address + offset for offset in call.offsets]
    match call.op:
        case TierOp.EXISTS | TierOp.PEEK:
            reply.results = page_io.exists(backend, keys, shape, peek=call.op is TierOp.PEEK)
        case TierOp.PUT:
            reply.results = page_io.put(backend, keys, shape, addresses, call.saved_at, sleep)
            reply.refusal = backend.refusal
        case TierOp.GET:
            results, reply.saved_at = page_io.get(backend, keys, shape, addresses, call.saved_since)
            reply.results = results
            reply.tainted = any(page_io.is_tainted(backend, result) for result in set(results))
        case TierOp.REMOVE:
            reply.results = page_io.remove(backend, keys, shape)
        case TierOp.LIST:
            ours = dict(call.layout_entries)
            found = layout_directory.exchange(backend, scratch, keys, ours, call.superseded)
            if found is None:
                reply.results = bytes([Result.FAILED])
            else:
                reply.layout_entries = tuple(found.items())
        case TierOp.SLOTS:
            reply.records = slots.run(backend, scratch + _SLOTS_OFFSET, call.slot_call)
        case TierOp.PROBE:
            _, reply.refusal = page_io.round_trip(backend, scratch + _PROBE_OFFSET)
    if isinstance(backend, LocalBackend):
        _run_local_part(backend, call, reply)
    return reply


def take_evicted_keys(backend: LocalBackend) -> bytes:
    """Return the keys of the pages that the backend has evicted since the last call."""
    return b"".join(filter(None, map(page_io.page_key, backend.take_evicted())))


def _run_local_part(backend: LocalBackend, call: TierCall, reply: TierReply) -> None:
    """Carry out the parts of a call that only the disk supports, and add their results to `reply`.
    These are listing the stored pages, and updating the pages' eviction scores.
    """
    if call.op is TierOp.SCAN:
        entries = ((name, page_io.page_key(name), size) for name, size in backend.scan(call.after))
        pages = ((name, key, size) for name, key, size in entries if key)
        try:
            reply.pages = list(islice(pages, call.count))
        except OSError as error:
            reply.refusal = f"cannot list its files: {error.strerror}"
    if call.scores:
        names = {
            i: shard_format.name(key, 0, call.shape.layout)
            for i, key in enumerate(split_keys(call.keys))
            if reply.results[i] != Result.MISSING
        }
        backend.set_scores(names, call.scores)
