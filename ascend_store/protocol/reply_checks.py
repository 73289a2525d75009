"""Validates a node's replies, since an engine uses their values as addresses and indices."""

from functools import lru_cache

import msgspec
import numpy as np

from ascend_store.core.layouts import decode
from ascend_store.core.pages import KEY_BYTES, Tier
from ascend_store.protocol import wire

_TIER_BYTES = bytes([0, *Tier])
_OFFSET_BYTES = 8


def check(reply: wire.Reply, request: wire.Request | None, welcome: wire.Welcome | None) -> None:
    """Raise `ProtocolError` if a message from the node is malformed or does not fit its request.

    `request` is the pending request with the reply's id, or None if there is none. `welcome` is the
    node's `Welcome`, or None if that has not arrived yet.
    """
    capacity_bytes = welcome.capacity_bytes if welcome else 0
    match request, reply:
        case _, wire.InProgress():
            is_valid = True
        case wire.LookupRequest() as lookup, wire.LookupResult() as result:
            is_valid = _matches_lookup(result, lookup)
        case (
            wire.ReadLeaseRequest() | wire.WriteLeaseRequest()
        ) as lease, wire.LeaseGrant() as grant:
            is_valid = grant.error is not None or _lies_within(grant, lease, capacity_bytes)
        case None, wire.Welcome():
            is_valid = welcome is None
        case None, wire.MemoryReady() as ready:
            is_valid = 0 <= ready.size_bytes <= capacity_bytes
        case None, wire.PagesRemoved() as removed:
            is_valid = not len(removed.keys) % KEY_BYTES
        case (None, _) | (wire.StatusRequest(), wire.StatusReply()):
            is_valid = True
        case _:
            raise wire.ProtocolError(f"{type(reply).__name__} for {type(request).__name__}")
    if not is_valid:
        raise wire.ProtocolError(f"a malformed {type(reply).__name__}")


def _matches_lookup(result: wire.LookupResult, lookup: wire.LookupRequest) -> bool:
    tiers = result.prefix + result.checkpoints
    return (
        len(result.prefix) * KEY_BYTES == len(lookup.prefix)
        and len(result.checkpoints) * KEY_BYTES == len(lookup.checkpoints)
        and not tiers.translate(None, _TIER_BYTES)
        and all(speed > 0 for speed in result.speeds.values())
        and (not result.layouts or _has_readable_layouts(result, lookup.layout_entry.layout))
    )


def _has_readable_layouts(result: wire.LookupResult, own: bytes) -> bool:
    """Return whether the result gives every page a valid layout index, and whether each layout in
    it has the same layers as `own`, the requesting engine's encoded layout.

    Otherwise a rank that found none of its layers in a page would report its load as done.
    """
    return (
        len(result.layout_indices) == len(result.prefix) + len(result.checkpoints)
        and np.frombuffer(result.layout_indices, np.uint8).max(initial=0) <= len(result.layouts)
        and all(_layers(layout) == _layers(own) for layout in result.layouts)
    )


@lru_cache(256)
def _layers(layout: bytes) -> list[tuple[int, int, bytes]] | None:
    """Return the sorted (page kind, group, layer id) triples of an encoded layout, or None if the
    layout is malformed.

    The page kind is 0 for prefix pages and 1 for checkpoints. All layouts of one model give the
    same list.
    """
    try:
        ranges_by_page_kind = decode(layout)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    layers = []
    for page_kind, ranges in enumerate(ranges_by_page_kind):
        if sum(layer_range.num_parts for layer_range in ranges) > wire.MAX_SHARDS:
            return None
        for num_parts, sections in ranges:
            if num_parts < 1 or not sections:
                return None
            for group, sizes in sections:
                if not sizes or not all(0 <= size < wire.MAX_PAGE_BYTES for _, size in sizes):
                    return None
                layers += [(page_kind, group, name) for name, _ in sizes]
    return sorted(layers)


def _lies_within(
    grant: wire.LeaseGrant,
    request: wire.ReadLeaseRequest | wire.WriteLeaseRequest,
    capacity_bytes: int,
) -> bool:
    """Return whether the grant has a valid number of offsets, and whether each page that will be
    copied lies inside the node's shared memory.
    """
    if isinstance(request, wire.WriteLeaseRequest):
        runs, lowest, needs_all = [request.pages], wire.SKIP, False
    else:
        runs, lowest, needs_all = request.runs, 0, request.every_page
    num_requested = sum(run.num_pages for run in runs)
    num_required = num_requested if needs_all else 1
    num_granted, stray_bytes = divmod(len(grant.offsets), _OFFSET_BYTES)
    if stray_bytes or not num_required <= num_granted <= num_requested:
        return False
    # Only a reservation has several runs, and its offsets are never used for a copy.
    offsets = np.frombuffer(grant.offsets, np.int64)[: runs[0].num_pages]
    highest = max(lowest, capacity_bytes - runs[0].shape.size_bytes)
    return lowest <= int(offsets.min()) and int(offsets.max()) <= highest
