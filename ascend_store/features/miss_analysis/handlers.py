"""The calls about recent requests, and about why prompts miss."""

import time
from functools import partial
from itertools import groupby, islice

import numpy as np
from numpy.typing import NDArray

from ascend_store.admin.handlers import prompts
from ascend_store.admin.handlers.context import HandlerContext
from ascend_store.admin.handlers.task import Handler, Task, Yield
from ascend_store.admin.messages import HandlerCall, RpcError
from ascend_store.core.hit_rule import tokens_by_tier
from ascend_store.core.namespace import HashedPrompt
from ascend_store.core.pages import KEY_BYTES, Tier
from ascend_store.core.reasons import Mode, Reason
from ascend_store.features.miss_analysis.causes import MissCause
from ascend_store.features.miss_analysis.messages import miss_message
from ascend_store.features.miss_analysis.miss_stats import MissCounts
from ascend_store.features.miss_analysis.request_log import RequestLog, RequestRecord
from ascend_store.node.memory.index import unpack
from ascend_store.protocol import wire
from ascend_store.protocol.request_stats import RequestStats
from ascend_store.v1 import admin_pb2 as pb

_REPORT_WAIT_S = 2.0
"""A busy engine reports once a second, so its client may have the answer before the node knows."""
_MAX_EXPLANATIONS = 64
_PER_SLICE = 50
_MAX_COUNT = 1 << 56
_UNDATED = "undated"
_IN_MEMORY = b"\0\1".ljust(256, b"\0")


def handlers(context: HandlerContext, log: RequestLog) -> dict[str, Handler]:
    """Return the calls that read this node's request log."""
    return {
        "Explain": partial(_explain, context, log),
        "SummarizeMisses": partial(_summarize, log),
        "ListRequests": partial(_list_requests, context, log),
        "FindRequest": partial(_find_request, context, log),
    }


def peer_handlers(context: HandlerContext) -> dict[str, Handler]:
    """Return the calls that help to explain another node's misses. They need no request log."""
    return {"FindHolders": partial(_find_holders, context)}


def _explain(
    context: HandlerContext, log: RequestLog, request: pb.ExplainRequest, call: HandlerCall
) -> Task[pb.ExplainResponse]:
    records = log.find(request.prompt.request_id)[-_MAX_EXPLANATIONS:]
    deadline = time.monotonic() + _REPORT_WAIT_S
    while records and not any(record.stats for record in records):
        if time.monotonic() > deadline:
            raise RpcError(
                "FAILED_PRECONDITION",
                f"request {records[-1].request_id[:200]!r} was looked up, and its engine has not "
                "reported on it: it is queued or loading, or was aborted",
            )
        yield Yield.WAIT
    for hashed in call.prompts:
        found = yield from prompts.look(context, hashed)
        records.append(_foreseen(context, log, hashed, found))
        yield Yield.MORE
    return pb.ExplainResponse(explanations=[_told(context, each) for each in records if each.stats])


def _summarize(
    log: RequestLog, request: pb.SummarizeMissesRequest, _: HandlerCall
) -> pb.SummarizeMissesResponse:
    tallies = log.stats.since(request.since.ToNanoseconds() / 1e9)
    hits = tallies.pop(None, MissCounts())
    response = pb.SummarizeMissesResponse(hit_tokens=min(hits.num_tokens, _MAX_COUNT))
    for reason, tally in tallies.items():
        if reason and tally.num_tokens:
            request_id, cause = tally.latest or ("", MissCause(reason))
            miss = miss_message(cause, min(tally.num_tokens, _MAX_COUNT))
            miss.num_requests, miss.example_request_id = tally.num_requests, request_id
            response.misses.append(miss)
    return response


def _list_requests(
    context: HandlerContext, log: RequestLog, request: pb.ListRequestsRequest, _: HandlerCall
) -> Task[pb.ListRequestsResponse]:
    """Its `page_token` is the latest arrival to list, in nanoseconds."""
    latest = int(request.page_token or 1 << 63)
    records = (r for r in reversed(log.records) if r.arrived_ns <= latest and r.stats)
    response = pb.ListRequestsResponse()
    for i, record in enumerate(list(islice(records, request.page_size))):
        if not i % _PER_SLICE:
            yield Yield.MORE
        response.requests.append(_told(context, record))
    return response


def _find_request(
    context: HandlerContext, log: RequestLog, prompt: pb.Prompt, _: HandlerCall
) -> list[HashedPrompt]:
    """The latest that fits, in each namespace."""
    found = {}
    for record in log.find(prompt.request_id):
        if record.keys and len(record.salt) == KEY_BYTES:
            found[record.namespace] = record
    return [
        HashedPrompt(profile, (unpack(r.keys) ^ unpack(r.salt)).tobytes(), r.num_tokens, r.adapter)
        for namespace, r in list(found.items())[-4:]
        if (profile := context.rules.namespaces.get(namespace))
    ]


def _find_holders(
    context: HandlerContext, case: pb.Explanation, call: HandlerCall
) -> Task[pb.LocateResponse]:
    """How long a hit each prompt is here, or surely was when the request arrived.

    A location has `trouble` if the hit may have been longer.
    """
    response = pb.LocateResponse()
    for hashed in call.prompts:
        found = yield from prompts.look(context, hashed)
        trouble: str = found.error or ""
        if case.HasField("arrive_time"):
            # Only the memory tells when a page came.
            if max(found.prefix + found.checkpoints, default=0) > Tier.MEMORY:
                trouble = _UNDATED
            chain = prompts.key_chain(context, hashed)
            prefix, checkpoints = chain.prefix_keys, prompts.checkpoint_keys(chain)
            arrived_at = case.arrive_time.ToNanoseconds() / 1e9
            found.prefix = _stored_by(context, prefix, found.prefix, arrived_at)
            found.checkpoints = _stored_by(context, checkpoints, found.checkpoints, arrived_at)
        position = prompts.hit_of(hashed, found).position
        response.locations.add(
            node=context.name,
            namespace=hashed.namespace_info.id,
            hit_tokens=position,
            trouble=trouble,
        )
        yield Yield.MORE
    return response


def _stored_by(context: HandlerContext, keys: bytes, tiers: bytes, moment: float) -> bytes:
    memory = context.memory
    was_there: NDArray[np.bool_] = np.frombuffer(tiers.translate(_IN_MEMORY), np.bool_).copy()
    at = np.flatnonzero(was_there)
    rows = memory.find(unpack(keys)[at])
    was_there[at] = (rows != 0) & (memory.stored_at(rows) <= moment)
    return was_there.tobytes()


def _foreseen(
    context: HandlerContext, log: RequestLog, hashed: HashedPrompt, found: wire.LookupResult
) -> RequestRecord:
    """As it would go on an engine that has none of the prompt, and finds no tier too slow."""
    profile, spec, hit = (
        hashed.namespace_info,
        hashed.namespace_info.spec,
        prompts.hit_of(hashed, found),
    )
    longest = spec.longest_hit(hashed.num_tokens)
    has_pages = max(hit.position, min(hit.reach, longest) * spec.has_prefix)
    hits = tokens_by_tier(spec, found, hit)
    misses: tuple[tuple[Reason, int], ...] = (
        (found.error or Reason.NO_CHECKPOINT, has_pages - hit.position),
        (found.error or Reason.NOT_STORED, longest - has_pages),
    )
    engines = [engine.engine for engine in context.engines() if engine.namespace == profile.id]
    if all(context.rules.mode(name, *profile.models) is not Mode.ON for name in engines or [""]):
        hits, misses = {}, ((Reason.SWITCHED_OFF, longest),)
    return RequestRecord(
        num_tokens=hashed.num_tokens,
        model=next(iter(profile.models), ""),
        namespace=profile.id,
        classification=log.classifier.classify(profile, prompts.lookup_of(context, hashed), found),
        stats=RequestStats("", hashed.num_tokens, 0, tuple(hits.items()), misses),
    )


def _told(context: HandlerContext, record: RequestRecord) -> pb.Explanation:
    visit = record.stats
    assert visit is not None
    told = pb.Explanation(
        node=context.name,
        namespace=record.namespace,
        model=record.model,
        request_id=record.request_id,
        engine=record.engine,
        num_tokens=visit.num_tokens,
        local_tokens=visit.num_local,
    )
    if record.arrived_ns:
        told.arrive_time.FromNanoseconds(record.arrived_ns)
    for tier, num_tokens in visit.hits:
        told.hit_tokens += num_tokens
        told.hit_tokens_by_tier[str(tier)] += num_tokens
    for cause, parts in groupby(record.misses(), lambda miss: miss[1]):
        told.misses.append(miss_message(cause, sum(num_tokens for _, _, num_tokens in parts)))
    return told
