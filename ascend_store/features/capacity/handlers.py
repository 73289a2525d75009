"""The node's handler for TraceRequests, which `ascend-store record` polls."""

import time
from functools import partial
from itertools import islice

import numpy as np

from ascend_store.admin.handlers.context import HandlerContext
from ascend_store.admin.handlers.task import Handler, Task, Yield
from ascend_store.admin.messages import HandlerCall, RpcError
from ascend_store.features.capacity.workload_sampler import WorkloadSampler
from ascend_store.v1 import admin_pb2 as pb

_WAIT_S = 0.5
_MAX_STEPS, _MAX_BLOCKS, _SLICE_BLOCKS = 4096, 1 << 17, 1 << 13
"""The limits on one TraceRequests reply: the most events, the most block ids, and how many block
ids the handler converts before it lets the node's event loop serve engines again.
"""
_STEP_OVERHEAD_BLOCKS = 32
"""Each event counts as this many extra block ids toward the limits on a reply, to cover the fixed
cost of converting an event.
"""


def handlers(context: HandlerContext, sampler: WorkloadSampler) -> dict[str, Handler]:
    """Return the node's handlers for the capacity feature's admin RPCs, by the RPC's name."""
    return {"TraceRequests": partial(_trace_requests, context, sampler)}


def _trace_requests(
    context: HandlerContext,
    sampler: WorkloadSampler,
    request: pb.TraceRequestsRequest,
    _: HandlerCall,
) -> Task[pb.TraceRequestsResponse]:
    """Return the buffered request events whose sequence number is above `request.after_sequence`.
    If there is none yet, wait up to `_WAIT_S` for one.

    A call without a `stream_id` starts a recording, and returns only the current sequence number.
    """
    guard = context.node.plugins.guards["estimates"]
    guard.call(sampler.catch_up)
    trace = sampler.trace
    trace.renew_subscription(context.rules.clock())
    stream_id, after = context.events.stream_id, request.after_sequence
    response = pb.TraceRequestsResponse(stream_id=stream_id, sequence=trace.sequence)
    if not request.stream_id:
        return response
    if request.stream_id != stream_id or after > trace.sequence:
        raise RpcError("FAILED_PRECONDITION", f"node {context.name} has restarted")
    deadline = time.monotonic() + _WAIT_S
    while after == trace.sequence and time.monotonic() < deadline:
        yield Yield.WAIT
        guard.call(sampler.catch_up)
    num_dropped = trace.sequence - len(trace.events)
    response.sequence = max(after, num_dropped)
    response.lost_steps = response.sequence - after
    first, num_blocks, blocks_at_last_yield = response.sequence - num_dropped, 0, 0
    for event in list(islice(trace.events, first, first + _MAX_STEPS)):
        # A key is two 64-bit words. A page's id is the first word of its last key.
        words_per_page = 2 * event.keys_per_page
        block_ids = np.frombuffer(event.keys, np.uint64)[words_per_page - 2 :: words_per_page]
        message = response.steps.add(
            request=event.request_id, blocks=block_ids.tolist(), local_tokens=event.local_tokens
        )
        if event.arrival:
            arrived_at, message.num_tokens, sizes = event.arrival
            message.arrive_time.FromMicroseconds(int(arrived_at * 1e6))
            message.block_tokens, message.block_bytes, message.checkpoint_bytes = sizes
        if event.end:
            ended_at, (message.output_tokens, message.finish_reason) = event.end
            message.finish_time.FromMicroseconds(int(ended_at * 1e6))
        response.sequence += 1
        num_blocks += len(block_ids) + _STEP_OVERHEAD_BLOCKS
        if num_blocks >= _MAX_BLOCKS:
            break
        if num_blocks - blocks_at_last_yield >= _SLICE_BLOCKS:
            blocks_at_last_yield = num_blocks
            yield Yield.MORE
    response.has_more = response.sequence < trace.sequence
    return response
