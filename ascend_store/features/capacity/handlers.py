"""The call that `record` makes."""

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
_STEP_BLOCKS = 32
"""A step costs as much as so many blocks."""


def handlers(context: HandlerContext, sampler: WorkloadSampler) -> dict[str, Handler]:
    return {"TraceRequests": partial(_trace_requests, context, sampler)}


def _trace_requests(
    context: HandlerContext,
    sampler: WorkloadSampler,
    request: pb.TraceRequestsRequest,
    _: HandlerCall,
) -> Task[pb.TraceRequestsResponse]:
    estimates = context.node.plugins.guards["estimates"]
    estimates.call(sampler.catch_up)
    log = sampler.steps
    log.listen(context.rules.clock())
    stream_id, after = context.events.stream_id, request.after_sequence
    response = pb.TraceRequestsResponse(stream_id=stream_id, sequence=log.sequence)
    if not request.stream_id:
        return response
    if request.stream_id != stream_id or after > log.sequence:
        raise RpcError("FAILED_PRECONDITION", f"node {context.name} has restarted")
    deadline = time.monotonic() + _WAIT_S
    while after == log.sequence and time.monotonic() < deadline:
        yield Yield.WAIT
        estimates.call(sampler.catch_up)
    before_log = log.sequence - len(log.latest)
    response.sequence = max(after, before_log)
    response.lost_steps = response.sequence - after
    first, num_blocks, sliced = response.sequence - before_log, 0, 0
    for step in list(islice(log.latest, first, first + _MAX_STEPS)):
        words = np.frombuffer(step.keys, np.uint64)[
            2 * step.keys_per_page - 2 :: 2 * step.keys_per_page
        ]
        told = response.steps.add(
            request=step.request_id, blocks=words.tolist(), local_tokens=step.local_tokens
        )
        if step.arrival:
            at, told.num_tokens, sizes = step.arrival
            told.arrive_time.FromMicroseconds(int(at * 1e6))
            told.block_tokens, told.block_bytes, told.checkpoint_bytes = sizes
        response.sequence += 1
        num_blocks += len(words) + _STEP_BLOCKS
        if num_blocks >= _MAX_BLOCKS:
            break
        if num_blocks - sliced >= _SLICE_BLOCKS:
            sliced = num_blocks
            yield Yield.MORE
    response.has_more = response.sequence < log.sequence
    return response
