"""Carries out the node's calls on a backend. This code runs in a tier's child process."""

import time
from collections.abc import Callable, Mapping
from itertools import islice

from ascend_store.backend.driver import Lanes
from ascend_store.core import shard_format
from ascend_store.core.backend import Backend, Result
from ascend_store.core.pages import split_keys
from ascend_store.node.tiers.child_messages import TierCall, TierOp, TierReply
from ascend_store.storage import layout_directory, page_io, slots
from ascend_store.storage.bounce_buffer import BounceBuffer, RegistrationError
from ascend_store.storage.local_backend import LocalBackend

# Calls of different kinds run at once, so each kind has its own part of the scratch memory.
_SLOTS_OFFSET = layout_directory.SCRATCH_BYTES
_PROBE_OFFSET = _SLOTS_OFFSET + slots.SCRATCH_BYTES
SCRATCH_BYTES = _PROBE_OFFSET + page_io.PROBE.size_bytes
_MAX_BOUNCED_GETS, _MAX_BOUNCED_PUTS = 16, 4
"""The bounce buffers have room for at most this many full calls, or 384 MiB in all."""


def bounce_buffers(backend: Backend, lanes: Lanes) -> dict[TierOp, BounceBuffer]:
    """Return the bounce buffers for gets and for puts, or none if the backend needs none. They are
    separate so that a late write after a failed get cannot spoil a value that is being stored.
    """
    if not backend.needs_registration:
        return {}
    get_bytes = min(lanes.num_gets, _MAX_BOUNCED_GETS) * page_io.GET_BYTES
    put_bytes = min(lanes.num_puts, _MAX_BOUNCED_PUTS) * page_io.PUT_BYTES
    return {
        TierOp.GET: BounceBuffer(backend, get_bytes),
        TierOp.PUT: BounceBuffer(backend, put_bytes),
    }


def run(
    backend: Backend,
    base_address: int,
    call: TierCall,
    scratch: int = 0,
    sleep: Callable[[float], None] = time.sleep,
    bounce: Mapping[TierOp, BounceBuffer] | None = None,
) -> TierReply:
    """Carry out one call, and return its reply. This blocks for as long as the backend does.

    `base_address` is where the node's memory is mapped. `scratch` is the address of `SCRATCH_BYTES`
    of memory for metadata, which is registered if the backend needs that. `bounce` has the result
    of `bounce_buffers`.
    """
    reply = TierReply(id=call.id, results=bytes([Result.OK]))
    keys, shape = call.keys, call.shape
    addresses = [base_address + offset for offset in call.offsets]
    match call.op:
        case TierOp.EXISTS | TierOp.PEEK:
            reply.results = page_io.exists(backend, keys, shape, peek=call.op is TierOp.PEEK)
        case TierOp.PUT | TierOp.GET if bounce:
            try:
                with bounce[call.op].slots(len(addresses), shape.size_bytes) as slots_at:
                    _move_pages(backend, call, reply, addresses, sleep, slots_at)
            except RegistrationError as error:
                result = Result.FULL if call.op is TierOp.PUT else Result.FAILED
                reply.results, reply.refusal = bytes([result]) * len(addresses), str(error)
        case TierOp.PUT | TierOp.GET:
            _move_pages(backend, call, reply, addresses, sleep)
        case TierOp.REMOVE:
            reply.results = page_io.remove(backend, keys, shape)
        case TierOp.LIST:
            ours = dict(call.layout_entries)
            if isinstance(backend, LocalBackend):
                found = backend.exchange(scratch, keys, ours, call.superseded)
            else:
                found = layout_directory.exchange(backend, scratch, keys, ours, call.superseded)
            if found is None:
                reply.results = bytes([Result.FAILED])
            else:
                reply.layout_entries = tuple(found.items())
        case TierOp.SLOTS:
            reply.records = slots.run(backend, scratch + _SLOTS_OFFSET, call.slot_call)
        case TierOp.PROBE:
            reply.refusal = _probe(backend, scratch + _PROBE_OFFSET, bounce or {})
    if isinstance(backend, LocalBackend):
        _run_local_part(backend, call, reply)
    return reply


def _move_pages(
    backend: Backend,
    call: TierCall,
    reply: TierReply,
    addresses: list[int],
    sleep: Callable[[float], None],
    bounce_addresses: list[int] | None = None,
) -> None:
    """Carry out a `PUT` or a `GET`, and fill in `reply`."""
    if call.op is TierOp.PUT:
        reply.results = page_io.put(
            backend, call.keys, call.shape, addresses, call.saved_at, sleep, bounce_addresses
        )
        reply.refusal = backend.refusal
        return
    reply.results, reply.saved_at = page_io.get(
        backend,
        call.keys,
        call.shape,
        addresses,
        call.saved_since,
        bounce_addresses=bounce_addresses,
    )
    if bounce_addresses is None:
        reply.tainted = any(page_io.is_tainted(backend, result) for result in set(reply.results))


def _probe(backend: Backend, address: int, bounce: Mapping[TierOp, BounceBuffer]) -> str:
    """Return why the backend cannot store and fetch pages, or an empty string if it can."""
    if isinstance(backend, LocalBackend):
        return backend.probe(address)
    try:
        for buffer in bounce.values():
            with buffer.slots(1, page_io.PROBE.size_bytes):
                pass
    except RegistrationError as error:
        return str(error)
    return page_io.round_trip(backend, address)[1]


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
