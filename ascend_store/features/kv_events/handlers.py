"""The admin call `WatchEvents`, which streams the pages that are stored and removed."""

import time
from functools import partial

from ascend_store.admin.handlers.pages import describe_page
from ascend_store.admin.handlers.task import Handler, Task, Yield
from ascend_store.admin.messages import HandlerCall
from ascend_store.core.pages import Tier
from ascend_store.features.kv_events.event_log import PageEventLog
from ascend_store.v1 import admin_pb2 as pb

_NS = 10**9
_MAX_EVENTS = 1024
_MESSAGES_PER_SLICE = 128
_LONG_POLL_S = 1.0
_TIERS = {Tier.MEMORY: pb.TIER_MEMORY, Tier.DISK: pb.TIER_DISK, Tier.BACKEND: pb.TIER_BACKEND}


def handlers(events: PageEventLog) -> dict[str, Handler]:
    return {"WatchEvents": partial(_watch_events, events)}


def _watch_events(
    events: PageEventLog, request: pb.WatchEventsRequest, _: HandlerCall
) -> Task[pb.WatchEventsResponse]:
    """Handle the WatchEvents RPC: return the events of stored and removed pages whose numbers are
    above `request.after_sequence`, waiting briefly if there are none yet. If that field is not set,
    return only the latest event's number, from which the caller can start.
    """
    after = request.after_sequence
    response = pb.WatchEventsResponse(stream_id=events.stream_id, sequence=events.sequence)
    if not request.HasField("after_sequence"):
        return response
    if request.stream_id not in ("", events.stream_id) or after > events.sequence:
        response.gap, after = True, 0
    deadline = time.monotonic() + _LONG_POLL_S
    while after == events.sequence and not response.gap and time.monotonic() < deadline:
        yield Yield.WAIT
    batch = events.after(after, _MAX_EVENTS)
    response.gap |= bool(batch) and batch[0].sequence > after + 1
    response.sequence = batch[-1].sequence if batch else after
    for i, event in enumerate(batch):
        if not i % _MESSAGES_PER_SLICE:
            yield Yield.MORE
        message = response.events.add(
            sequence=event.sequence, removed=bool(event.reason), reason=event.reason
        )
        message.time.FromNanoseconds(int(event.happened_at * _NS))
        message.page.tier, message.page.size_bytes = _TIERS[event.tier], event.size_bytes
        describe_page(message.page, event.key, event.parent, event.owner, event.stored_at)
    return response
