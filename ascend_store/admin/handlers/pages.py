"""The calls about the memory's pages: listing, events, evicting and draining."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ascend_store.admin.handlers.context import HandlerContext
from ascend_store.admin.handlers.prompts import keyed
from ascend_store.admin.handlers.task import Handler, Task, Yield
from ascend_store.admin.handlers.tiers import list_disk
from ascend_store.admin.messages import HandlerCall, RpcError
from ascend_store.core.pages import KEY_BYTES, PageOwner, Tier
from ascend_store.features.kv_events.event_log import NO_PARENT
from ascend_store.node.lease_scheduler import DISK_SHARE
from ascend_store.node.memory.index import NONE, Rows
from ascend_store.node.memory.page_classes import PageClass
from ascend_store.node.memory.page_store import SLICE_PAGES, PageStore
from ascend_store.node.memory.retention import rows_of
from ascend_store.v1 import admin_pb2 as pb

_NS = 10**9
_PAGE_SIZE, _MAX_EVENTS, _SLICE_MESSAGES = 100, 1024, 128
_WATCH_S = 1.0
_TIERS = {Tier.MEMORY: pb.TIER_MEMORY, Tier.DISK: pb.TIER_DISK, Tier.BACKEND: pb.TIER_BACKEND}


def handlers(node: HandlerContext) -> dict[str, Handler]:
    return {
        "ListPages": partial(_list_pages, node),
        "WatchEvents": partial(_watch_events, node),
        "Evict": partial(_evict, node),
        "Drain": partial(_drain, node),
    }


def _list_pages(
    node: HandlerContext, request: pb.ListPagesRequest, _: HandlerCall
) -> Task[pb.ListPagesResponse]:
    events, count = node.tiers.memory.events, request.page_size or _PAGE_SIZE
    response = pb.ListPagesResponse(stream_id=events.stream_id, sequence=events.sequence)
    tier = request.tier or pb.TIER_MEMORY
    listing = f"{events.stream_id}/{tier}/"
    if request.page_token and not request.page_token.startswith(listing):
        raise RpcError(
            "FAILED_PRECONDITION",
            "page_token is of another node or tier, or from before a restart: list from the start",
        )
    cursor = request.page_token.removeprefix(listing)
    if tier == pb.TIER_MEMORY:
        cursor = yield from _list_memory(node, request.namespace, cursor, count, response)
    elif tier != pb.TIER_DISK:
        raise RpcError("INVALID_ARGUMENT", "only the memory and the disk can list their pages")
    elif request.namespace:
        raise RpcError("INVALID_ARGUMENT", "the disk cannot list its pages by namespace")
    else:
        keys, after = yield from list_disk(node, cursor.encode("latin-1"), count)
        for at in range(0, len(keys), KEY_BYTES):
            response.pages.add(key=keys[at : at + KEY_BYTES], tier=pb.TIER_DISK)
        cursor = after.decode("latin-1")
    response.next_page_token = cursor and listing + cursor
    return response


def _list_memory(
    node: HandlerContext, namespace: str, cursor: str, count: int, response: pb.ListPagesResponse
) -> Task[str]:
    """By row, which a page keeps for as long as it is there. No lookup finds a part of a page."""
    shelf, index = node.tiers.memory.shelf, node.tiers.memory.shelf.index
    if cursor and not (cursor.isdecimal() and len(cursor) < 10 and int(cursor)):
        raise RpcError("INVALID_ARGUMENT", "page_token is not one that this list gave")
    test = _present(
        shelf, lambda lot: lot.shape.is_whole and namespace in ("", lot.origin.namespace)
    )
    start = int(cursor or 1)
    while start and (room := count - len(response.pages)):
        rows, start = shelf.scan(test, start, min(room, _SLICE_MESSAGES))
        for row, key, parent in zip(
            rows.tolist(), index.keys(rows), index.parents(rows), strict=True
        ):
            lot, page = shelf.lot(row), response.pages.add(tier=pb.TIER_MEMORY)
            page.size_bytes, page.pinned = lot.size_bytes, not index.ranked_by.item(row)
            _describe(page, key.tobytes(), parent.tobytes(), lot.origin, index.stored_at.item(row))
        yield Yield.MORE
    return str(start or "")


def _watch_events(
    node: HandlerContext, request: pb.WatchEventsRequest, _: HandlerCall
) -> Task[pb.WatchEventsResponse]:
    events, after = node.tiers.memory.events, request.after_sequence
    response = pb.WatchEventsResponse(stream_id=events.stream_id, sequence=events.sequence)
    if not request.HasField("after_sequence"):
        return response
    if request.stream_id not in ("", events.stream_id) or after > events.sequence:
        response.gap, after = True, 0
    deadline = time.monotonic() + _WATCH_S
    while after == events.sequence and not response.gap and time.monotonic() < deadline:
        yield Yield.WAIT
    batch = events.after(after, _MAX_EVENTS)
    response.gap |= bool(batch) and batch[0].sequence > after + 1
    response.sequence = batch[-1].sequence if batch else after
    for i, event in enumerate(batch):
        if not i % _SLICE_MESSAGES:
            yield Yield.MORE
        told = response.events.add(
            sequence=event.sequence, removed=bool(event.reason), reason=event.reason
        )
        told.time.FromNanoseconds(int(event.at * _NS))
        told.page.tier, told.page.size_bytes = _TIERS[event.tier], event.size_bytes
        _describe(told.page, event.key, event.parent, event.origin, event.stored_at)
    return response


def _describe(
    page: pb.Page, key: bytes, parent: bytes, origin: PageOwner | None, stored_at: float
) -> None:
    page.key = key
    if stored_at:
        page.store_time.FromNanoseconds(int(stored_at * _NS))
    if origin is not None:
        page.namespace, page.is_checkpoint = origin.namespace, origin.is_checkpoint
        page.block_hash = _unsalted(key, origin.salt)
        if parent != NO_PARENT:
            page.parent_block_hash = _unsalted(parent, origin.parent_salt or origin.salt)


def _unsalted(key: bytes, salt: bytes) -> bytes:
    return (int.from_bytes(key, "big") ^ int.from_bytes(salt, "big")).to_bytes(KEY_BYTES, "big")


def _evict(
    node: HandlerContext, request: pb.EvictRequest, call: HandlerCall
) -> Task[pb.EvictResponse]:
    response = pb.EvictResponse()
    total = response.evictions.add(node=node.name)
    for rows in _chosen(node, request, call):
        evicted = node.tiers.memory.evict(rows)
        total.pages += evicted.pages
        total.size_bytes += evicted.size_bytes
        total.kept_pages += evicted.kept_pages
        yield Yield.MORE
    return response


def _chosen(node: HandlerContext, request: pb.EvictRequest, call: HandlerCall) -> Iterator[Rows]:
    shelf = node.tiers.memory.shelf
    if not request.namespace and not request.tenant:
        for hashed in call.prompts:
            _, prefix, checkpoints = keyed(node, hashed)
            keys, step = prefix + checkpoints, SLICE_PAGES * KEY_BYTES
            yield from (rows_of(shelf, keys[at : at + step]) for at in range(0, len(keys), step))
        return

    def is_meant(lot: PageClass) -> bool:
        if request.tenant:
            return lot.origin.tenant == request.tenant
        return lot.origin.namespace == request.namespace

    start, test = 1, _present(shelf, is_meant)
    while start != NONE:
        rows, start = shelf.scan(test, start, SLICE_PAGES)
        yield rows


def _present(
    shelf: PageStore, is_meant: Callable[[PageClass], bool]
) -> Callable[[slice], NDArray[np.bool_]]:
    def test(rows: slice) -> NDArray[np.bool_]:
        numbers = shelf.index.lot[rows] * shelf.index.whole[rows]
        meant = np.bincount(numbers, minlength=1).astype(np.bool_)
        for number in np.flatnonzero(meant).tolist():
            meant[number] = number and is_meant(shelf.lots[number])
        return meant.take(numbers)

    return test


def _drain(
    node: HandlerContext, request: pb.DrainRequest, _: HandlerCall
) -> Task[pb.DrainResponse]:
    tiers, response = node.tiers, pb.DrainResponse(node=node.name)
    tiers.is_draining = not request.resume
    timeout_s = node.settings.grace_period
    if request.HasField("timeout"):
        timeout_s = request.timeout.ToNanoseconds() / _NS
    deadline, num_unwritten = time.monotonic() + timeout_s, _num_unwritten(node)
    for pause in _write_out(node) if tiers.is_draining else ():
        if not tiers.is_draining or time.monotonic() > deadline:
            break
        yield pause
    else:
        response.drained = tiers.is_draining and _num_unwritten(node) == num_unwritten
    response.backlog_bytes = sum(back.backlog_bytes for back in tiers.write_backs)
    response.leased_bytes = tiers.memory.leased_bytes
    return response


def _num_unwritten(node: HandlerContext) -> int:
    counts = node.tiers.counts
    return sum(counts[f"pages_{how}.{tier}"] for how in ("refused", "failed") for tier in Tier)


def _write_out(node: HandlerContext) -> Iterator[Yield]:
    """A tier may have lost what it was once given, so every page is asked for."""
    memory, backs = node.tiers.memory, node.tiers.write_backs
    for back in backs:
        while back.backlog_bytes:
            yield Yield.WAIT
        room = memory.capacity_bytes
        if back.link.tier is Tier.DISK:
            room = int(DISK_SHARE * (node.settings.disk_size or 0))
        for rows in memory.best_first(room):
            back.fetched(rows, is_there=False)
            yield Yield.MORE
    while memory.leased_bytes or any(back.backlog_bytes for back in backs):
        yield Yield.WAIT
