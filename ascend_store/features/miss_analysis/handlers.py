"""The calls about recent requests, and about why prompts miss."""

import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import groupby, islice

import numpy as np
from numpy.typing import NDArray

from ascend_store.admin.handlers import prompts
from ascend_store.admin.handlers.context import HandlerContext
from ascend_store.admin.handlers.task import Handler, Task, Yield
from ascend_store.admin.messages import HandlerCall, RpcError
from ascend_store.core.namespace_info import HashedPrompt
from ascend_store.core.pages import KEY_BYTES, Tier
from ascend_store.core.reasons import Mode, Reason
from ascend_store.features.miss_analysis.causes import MissCause
from ascend_store.features.miss_analysis.miss_stats import MissCounts
from ascend_store.features.miss_analysis.request_log import RequestRecord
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


def handlers(node: HandlerContext) -> dict[str, Handler]:
    return {
        "Explain": partial(_explain, node),
        "SummarizeMisses": partial(_summarize, node),
        "ListRequests": partial(_list_requests, node),
        "FindRequest": partial(_find_request, node),
        "FindHolders": partial(_find_holders, node),
    }


def _explain(
    node: HandlerContext, request: pb.ExplainRequest, call: HandlerCall
) -> Task[pb.ExplainResponse]:
    records = node.journal.find(request.prompt.request_id)[-_MAX_EXPLANATIONS:]
    deadline = time.monotonic() + _REPORT_WAIT_S
    while records and not any(record.visit for record in records):
        if time.monotonic() > deadline:
            raise RpcError(
                "FAILED_PRECONDITION",
                f"request {records[-1].request[:200]!r} was looked up, and its engine has not "
                "reported on it: it is queued or loading, or was aborted",
            )
        yield Yield.WAIT
    for hashed in call.prompts:
        found = yield from prompts.look(node, hashed)
        records.append(_foreseen(node, hashed, found))
        yield Yield.MORE
    return pb.ExplainResponse(explanations=[_told(node, each) for each in records if each.visit])


def _summarize(
    node: HandlerContext, request: pb.SummarizeMissesRequest, _: HandlerCall
) -> pb.SummarizeMissesResponse:
    tallies = node.journal.history.since(request.since.ToNanoseconds() / 1e9)
    hits = tallies.pop(None, MissCounts())
    response = pb.SummarizeMissesResponse(hit_tokens=min(hits.num_tokens, _MAX_COUNT))
    for reason, tally in tallies.items():
        if reason and tally.num_tokens:
            request_id, cause = tally.latest or ("", MissCause(reason))
            miss = cause.told(min(tally.num_tokens, _MAX_COUNT))
            miss.num_requests, miss.example_request_id = tally.num_requests, request_id
            response.misses.append(miss)
    return response


def _list_requests(
    node: HandlerContext, request: pb.ListRequestsRequest, _: HandlerCall
) -> Task[pb.ListRequestsResponse]:
    """Its `page_token` is the latest arrival to list, in nanoseconds."""
    latest = int(request.page_token or 1 << 63)
    records = (r for r in reversed(node.journal.records) if r.arrived_ns <= latest and r.visit)
    response = pb.ListRequestsResponse()
    for i, record in enumerate(list(islice(records, request.page_size))):
        if not i % _PER_SLICE:
            yield Yield.MORE
        response.requests.append(_told(node, record))
    return response


def _find_request(node: HandlerContext, prompt: pb.Prompt, _: HandlerCall) -> list[HashedPrompt]:
    """The latest that fits, in each namespace."""
    found = {}
    for record in node.journal.find(prompt.request_id):
        if record.keys and len(record.salt) == KEY_BYTES:
            found[record.namespace] = record
    return [
        HashedPrompt(profile, (unpack(r.keys) ^ unpack(r.salt)).tobytes(), r.num_tokens, r.adapter)
        for namespace, r in list(found.items())[-4:]
        if (profile := node.rules.profiles.get(namespace))
    ]


def _find_holders(
    node: HandlerContext, case: pb.Explanation, call: HandlerCall
) -> Task[pb.LocateResponse]:
    """How long a hit each prompt is here, or surely was when the request arrived.

    A location has `trouble` if the hit may have been longer.
    """
    response = pb.LocateResponse()
    for hashed in call.prompts:
        found = yield from prompts.look(node, hashed)
        trouble: str = found.trouble or ""
        if case.HasField("arrive_time"):
            # Only the memory tells when a page came.
            if max(found.prefix + found.checkpoints, default=0) > Tier.MEMORY:
                trouble = _UNDATED
            _, prefix, checkpoints = prompts.keyed(node, hashed)
            arrived_at = case.arrive_time.ToNanoseconds() / 1e9
            found.prefix = _stored_by(node, prefix, found.prefix, arrived_at)
            found.checkpoints = _stored_by(node, checkpoints, found.checkpoints, arrived_at)
        position = prompts.hit_of(hashed, found).position
        response.locations.add(
            node=node.name, namespace=hashed.profile.id, hit_tokens=position, trouble=trouble
        )
        yield Yield.MORE
    return response


def _stored_by(node: HandlerContext, keys: bytes, tiers: bytes, moment: float) -> bytes:
    memory = node.tiers.memory
    was_there: NDArray[np.bool_] = np.frombuffer(tiers.translate(_IN_MEMORY), np.bool_).copy()
    at = np.flatnonzero(was_there)
    rows = memory.find(unpack(keys)[at])
    was_there[at] = (rows != 0) & (memory.stored_at(rows) <= moment)
    return was_there.tobytes()


def _foreseen(node: HandlerContext, hashed: HashedPrompt, found: wire.Found) -> RequestRecord:
    """As it would go on an engine that has none of the prompt, and finds no tier too slow."""
    profile, spec, hit = hashed.profile, hashed.profile.spec, prompts.hit_of(hashed, found)
    longest = spec.longest_hit(hashed.num_tokens)
    has_pages = max(hit.position, min(hit.reach, longest) * spec.has_prefix)
    hits = Counter[Tier]()
    for tier, num_tokens in _by_tier(hashed, found):
        hits[tier] += num_tokens
    misses: tuple[tuple[Reason, int], ...] = (
        (found.trouble or Reason.NO_CHECKPOINT, has_pages - hit.position),
        (found.trouble or Reason.NOT_STORED, longest - has_pages),
    )
    engines = [said.engine for said in node.engines() if said.namespace == profile.id]
    if all(node.rules.mode(name, *profile.models) is not Mode.ON for name in engines or [""]):
        hits, misses = Counter(), ((Reason.SWITCHED_OFF, longest),)
    return RequestRecord(
        num_tokens=hashed.num_tokens,
        model=next(iter(profile.models), ""),
        namespace=profile.id,
        verdict=node.journal.judge.verdict(profile, prompts.lookup_of(node, hashed), found),
        visit=RequestStats("", hashed.num_tokens, 0, tuple(hits.items()), misses),
    )


def _by_tier(hashed: HashedPrompt, found: wire.Found) -> Iterator[tuple[Tier, int]]:
    spec, hit, start = hashed.profile.spec, prompts.hit_of(hashed, found), 0
    if hit.position and not spec.has_prefix:
        yield Tier(found.checkpoints[hit.position // spec.alignment - 1]), hit.position
    for tier, pages in groupby(prompts.by_page(spec, found.prefix, hit)):
        end = min(start + len(bytes(pages)) * spec.page_tokens, hit.position)
        yield Tier(tier), end - start
        start = end


def _told(node: HandlerContext, record: RequestRecord) -> pb.Explanation:
    visit = record.visit
    assert visit is not None
    told = pb.Explanation(
        node=node.name,
        namespace=record.namespace,
        model=record.model,
        request_id=record.request,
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
        told.misses.append(cause.told(sum(num_tokens for _, _, num_tokens in parts)))
    return told
