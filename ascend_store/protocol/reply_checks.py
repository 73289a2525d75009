"""Validates a node's replies, since an engine uses their values as addresses and indices."""

from functools import lru_cache

import msgspec
import numpy as np

from ascend_store.core.layouts import decode
from ascend_store.core.pages import KEY_BYTES, Tier
from ascend_store.protocol import wire

_TIER_BYTES = bytes([0, *Tier])


def check(reply: wire.Reply, request: wire.Request | None, welcome: wire.Welcome | None) -> None:
    """Raise `ProtocolError` for a bad reply. `request` is the pending one with its id, if any."""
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
    """Return whether each layout has this model's layers.

    Otherwise a rank that found none of its layers in a page would report its load as done.
    """
    return (
        len(result.layout_indices) == len(result.prefix) + len(result.checkpoints)
        and np.frombuffer(result.layout_indices, np.uint8).max(initial=0) <= len(result.layouts)
        and all(_layers(layout) == _layers(own) for layout in result.layouts)
    )


@lru_cache(256)
def _layers(layout: bytes) -> list[tuple[int, int, bytes]] | None:
    """Return the layers, which all layouts of one model share, or None if it is malformed."""
    try:
        halves = decode(layout)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    layers = []
    for half, ranges in enumerate(halves):
        if sum(layer_range.num_parts for layer_range in ranges) > wire.MAX_SHARDS:
            return None
        for num_parts, sections in ranges:
            if num_parts < 1 or not sections:
                return None
            for group, sizes in sections:
                if not sizes or not all(0 <= size < 1 << 48 for _, size in sizes):
                    return None
                layers += [(half, group, name) for name, _ in sizes]
    return sorted(layers)


def _lies_within(
    grant: wire.LeaseGrant,
    request: wire.ReadLeaseRequest | wire.WriteLeaseRequest,
    capacity_bytes: int,
) -> bool:
    if isinstance(request, wire.WriteLeaseRequest):
        runs, lowest, needs_all = [request.pages], wire.SKIP, False
    else:
        runs, lowest, needs_all = request.runs, 0, request.every_page
    (count, rest), asked = divmod(len(grant.offsets), 8), sum(run.num_pages for run in runs)
    if rest or not (asked if needs_all else 1) <= count <= asked:
        return False
    # Only a reservation has several runs, and its offsets are never used for a copy.
    offsets = np.frombuffer(grant.offsets, np.int64)[: runs[0].num_pages]
    highest = max(lowest, capacity_bytes - runs[0].shape.size_bytes)
    return lowest <= int(offsets.min()) and int(offsets.max()) <= highest
