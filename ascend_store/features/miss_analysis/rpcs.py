"""The RPCs that explain misses. They search other nodes for pages that one node never had."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate

from ascend_store.admin.messages import HandlerCall, RpcError
from ascend_store.admin.rpcs import paging
from ascend_store.admin.rpcs.context import WAIT_S, Caller, Rpc, RpcContext
from ascend_store.admin.rpcs.prompts import resolve
from ascend_store.core.namespace import HashedPrompt, NamespaceInfo
from ascend_store.core.reasons import Reason
from ascend_store.features.miss_analysis.causes import UNEXPLAINED, MissCause
from ascend_store.features.miss_analysis.messages import miss_message, near_miss_message
from ascend_store.features.miss_analysis.similar_namespaces import (
    NearMiss,
    hash_alike,
    is_in_use,
    near_misses,
    same_model_namespaces,
)
from ascend_store.rules.store import RuleStore
from ascend_store.v1 import admin_pb2 as pb

_DEFAULT_SINCE_S, _MAX_SINCE_S = 600, 24 * 3600
_MAX_CASES = 4
"""One id may match several requests. Other nodes are searched for at most this many of them."""
_MAX_HASH_BYTES = 8 << 20
"""The limit on the hashes in one call to the nodes."""
_MAX_PAGE_BYTES = 3 << 20
"""gRPC's clients take 4 MiB by default."""


def calls(context: RpcContext) -> dict[str, Rpc]:
    return {
        "Explain": partial(_explain, context),
        "SummarizeMisses": partial(_summarize, context),
        "ListRequests": partial(_list_requests, context),
        "ListNamespaces": partial(_list_namespaces, context.rules),
    }


async def _explain(
    context: RpcContext, request: pb.ExplainRequest, caller: Caller
) -> pb.ExplainResponse:
    prompt, deadline = request.prompt, time.monotonic() + caller.deadline_s
    if prompt.request_id and not (prompt.token_ids or prompt.block_hashes or prompt.cache_salt):
        return await _explain_request(context, request, caller, deadline)
    prompts = await resolve(
        prompt, context.rules, context.nodes, find_similar=partial(_similar_ids, context.rules)
    )
    meant = [hashed for hashed in prompts if not hashed.is_near_miss]
    response = await context.gather(request, pb.ExplainResponse, caller, meant)
    await _search_elsewhere(context, deadline, response, prompts)
    response.explanations.sort(key=lambda each: -each.hit_tokens)
    return response


def _similar_ids(rules: RuleStore, info: NamespaceInfo) -> list[str]:
    return [each.namespace for each in same_model_namespaces(info, rules.namespaces.values())]


async def _explain_request(
    context: RpcContext, request: pb.ExplainRequest, caller: Caller, deadline: float
) -> pb.ExplainResponse:
    async def follow(case: pb.Explanation) -> None:
        prompt = pb.Prompt(request_id=case.request_id)
        call = HandlerCall(method="FindRequest", request=prompt.SerializeToString())
        answers, _ = await context.nodes.ask(call, [case.node], _wait_s(deadline))
        prompts = [
            hashed._replace(num_tokens=min(hashed.num_tokens, case.num_tokens))
            for answer in answers.values()
            for hashed in answer.prompts
            if hashed.namespace_info.id == case.namespace
        ]
        await _search_elsewhere(context, deadline, response, prompts, case)

    request_id = request.prompt.request_id
    response = await context.gather(request, pb.ExplainResponse, caller)
    if not response.explanations:
        notes = "".join(f". Node {each.node}: {each.error}" for each in response.unreached[:4])
        raise RpcError("NOT_FOUND", f"no recent request is {request_id[:200]!r}{notes}")
    response.explanations.sort(key=lambda each: each.arrive_time.ToNanoseconds())
    await asyncio.gather(*map(follow, response.explanations[-_MAX_CASES:]))
    return response


async def _search_elsewhere(
    context: RpcContext,
    deadline: float,
    response: pb.ExplainResponse,
    prompts: Sequence[HashedPrompt],
    request: pb.Explanation | None = None,
) -> None:
    """Search all nodes and similar namespaces for unexplained misses, and revise the response."""
    rules, explanations = context.rules, [request] if request else response.explanations
    if not prompts or not any(
        _is_unexplained(miss) for each in explanations for miss in each.misses
    ):
        return
    similar = {
        hashed.namespace_info.id: same_model_namespaces(
            hashed.namespace_info, rules.namespaces.values()
        )
        for hashed in prompts
        if not hashed.is_near_miss
    }
    chains = _prompts_by_namespace(rules, prompts, similar)
    when = pb.Explanation(arrive_time=request.arrive_time if request else None)
    call = HandlerCall(
        method="FindHolders", request=when.SerializeToString(), prompts=[*chains.values()]
    )
    locations = await _ask_reachable_nodes(context, call, deadline, response)
    seen = set(chains) - {each.namespace for each in locations if each.trouble}
    if response.unreached:
        seen.clear()
    locations.sort(key=lambda each: -each.hit_tokens)
    # The best may be the very node that is explained.
    holders = {name: [each for each in locations if each.namespace == name][:2] for name in chains}
    for namespace, nears in similar.items():
        candidates = near_misses(chains[namespace].namespace_info, rules.namespaces.values())
        unseen = (
            n for n in candidates if n.namespace not in seen and is_in_use(rules, n.namespace)
        )
        suspect = next(unseen, None)
        for explanation in (each for each in explanations if each.namespace == namespace):
            revised = pb.Explanation(misses=_revised(explanation, holders, nears, seen, suspect))
            del explanation.misses[:]
            explanation.MergeFrom(revised)


def _prompts_by_namespace(
    rules: RuleStore, prompts: Sequence[HashedPrompt], similar: Mapping[str, Sequence[NearMiss]]
) -> dict[str, HashedPrompt]:
    """Return the prompts by namespace, with copies for similar namespaces that hash alike."""
    chains = {hashed.namespace_info.id: hashed for hashed in prompts}
    room = _MAX_HASH_BYTES - sum(len(hashed.hashes) for hashed in prompts)
    for namespace, nears in similar.items():
        own = chains[namespace]
        for other in (rules.namespaces[each.namespace] for each in nears):
            is_wanted = other.id not in chains and hash_alike(own.namespace_info, other)
            if is_wanted and (room := room - len(own.hashes)) >= 0:
                chains[other.id] = own._replace(namespace_info=other)
    return chains


async def _ask_reachable_nodes(
    context: RpcContext, call: HandlerCall, deadline: float, response: pb.ExplainResponse
) -> list[pb.Location]:
    """Ask the nodes that are not yet in the response's `unreached`, and add those that fail."""
    silent = {each.node for each in response.unreached}
    names = [name for name in context.nodes.names() if name not in silent]
    answers, unreached = await context.nodes.ask(call, names, _wait_s(deadline))
    refused = [pb.Unreached(node=name, error=a.error) for name, a in answers.items() if a.code]
    silent = {each.node for each in response.unreached}
    response.unreached.extend(each for each in unreached + refused if each.node not in silent)
    found = pb.LocateResponse.FromString(b"".join(each.response for each in answers.values()))
    return list(found.locations)


def _revised(
    explanation: pb.Explanation,
    holders: Mapping[str, Sequence[pb.Location]],
    nears: Sequence[NearMiss],
    seen: set[str],
    suspect: NearMiss | None,
) -> Iterator[pb.Miss]:
    """Yield an explanation's misses, with better causes for pages that were found elsewhere.

    `seen` has the namespaces that were searched completely, so that `holders` has all their hits.
    """
    order = {explanation.namespace: None} | {each.namespace: each for each in nears}
    own = (explanation.node, explanation.namespace)
    best = max(
        (each for name in order for each in holders.get(name, ()) if (each.node, name) != own),
        key=lambda holder: holder.hit_tokens,
        default=pb.Location(),
    )
    start = explanation.local_tokens + explanation.hit_tokens
    for miss in explanation.misses:
        num_found = 0
        if _is_unexplained(miss):
            num_found = max(0, min(best.hit_tokens - start, miss.num_tokens))
        start += miss.num_tokens
        if num_found:
            near = order[best.namespace]
            node = "" if best.node == explanation.node else best.node
            reason = Reason.OTHER_NAMESPACE if near else Reason.OTHER_NODE
            yield miss_message(MissCause(reason, near_miss=near, node=node), num_found)
        if not (rest := miss.num_tokens - num_found):
            continue
        if _is_unexplained(miss) and miss.near_miss.namespace in seen:
            cause = MissCause(Reason.NOT_STORED, near_miss=suspect, is_guess=bool(suspect))
            yield miss_message(cause, rest)
        else:
            miss.num_tokens = rest
            yield miss


def _is_unexplained(miss: pb.Miss) -> bool:
    return miss.reason == Reason.NOT_STORED or (miss.reason in UNEXPLAINED and miss.unproven)


def _wait_s(deadline: float) -> float:
    return max(0.0, min(WAIT_S, (deadline - time.monotonic()) / 2))


async def _summarize(
    context: RpcContext, request: pb.SummarizeMissesRequest, caller: Caller
) -> pb.SummarizeMissesResponse:
    if not request.HasField("since"):
        request.since.FromSeconds(_DEFAULT_SINCE_S)
    if not 0 < request.since.ToNanoseconds() <= _MAX_SINCE_S * 10**9:
        raise RpcError("INVALID_ARGUMENT", "since must be above 0; the limit is 24 hours")
    answers, unreached = await context.ask(request, caller)
    parts = [pb.SummarizeMissesResponse.FromString(each.response) for each in answers.values()]
    misses: dict[str, pb.Miss] = {}
    # The node that has missed the most gives the example.
    for miss in sorted((m for part in parts for m in part.misses), key=lambda m: -m.num_tokens):
        if (total := misses.setdefault(miss.reason, miss)) is not miss:
            total.num_tokens += miss.num_tokens
            total.num_requests += miss.num_requests
    return pb.SummarizeMissesResponse(
        misses=sorted(misses.values(), key=lambda miss: (-miss.num_tokens, miss.reason)),
        hit_tokens=sum(part.hit_tokens for part in parts),
        missed_tokens=sum(miss.num_tokens for miss in misses.values()),
        unreached=unreached,
    )


async def _list_requests(
    context: RpcContext, request: pb.ListRequestsRequest, caller: Caller
) -> pb.ListRequestsResponse:
    def key(each: pb.Explanation) -> str:
        """Return a sort key that puts the latest request first."""
        return f"{10**19 - each.arrive_time.ToNanoseconds():019d} {each.node}"

    after = paging.position(request)[:19]
    if after and not (after.isascii() and after.isdigit()):
        raise RpcError("INVALID_ARGUMENT", "page_token is not one that this list gave")
    # Two extra: the previous page's last entry may recur, and one more shows that the list goes on.
    asked = pb.ListRequestsRequest(node=request.node, page_size=paging.size(request) + 2)
    asked.page_token = after and str(10**19 - int(after))
    found = await context.gather(asked, pb.ListRequestsResponse, caller)
    requests, token = paging.page(request, found.requests, key)
    if (count := _num_that_fit(requests)) < len(requests):
        requests, token = requests[:count], paging.token(request, key(requests[count - 1]))
    return pb.ListRequestsResponse(
        requests=requests, unreached=found.unreached, next_page_token=token
    )


async def _list_namespaces(
    rules: RuleStore, request: pb.ListNamespacesRequest, _: Caller
) -> pb.ListNamespacesResponse:
    fitting = (
        p for p in rules.namespaces.values() if not request.model or request.model in p.models
    )
    profiles, token = paging.page(request, fitting, lambda profile: profile.id)
    namespaces = []
    for profile in profiles:
        namespaces.append(_namespace(rules, profile))
        await asyncio.sleep(0)  # each is compared with all others, and routers' calls wait
    if (count := _num_that_fit(namespaces)) < len(namespaces):
        namespaces, token = namespaces[:count], paging.token(request, namespaces[count - 1].id)
    return pb.ListNamespacesResponse(namespaces=namespaces, next_page_token=token)


def _namespace(rules: RuleStore, profile: NamespaceInfo) -> pb.Namespace:
    used, invalidated = (rules.get(f"{kind}/{profile.id}") for kind in ("profile", "invalidation"))
    return pb.Namespace(
        id=profile.id,
        models=profile.models,
        tenant=profile.tenant,
        fields=dict(profile.fields),
        use_time=used.update_time if used else None,
        invalidate_time=invalidated.update_time if invalidated else None,
        near_misses=map(near_miss_message, near_misses(profile, rules.namespaces.values())),
    )


def _num_that_fit(entries: Sequence[pb.Explanation | pb.Namespace]) -> int:
    sizes = accumulate(entry.ByteSize() for entry in entries)
    return max(1, sum(size <= _MAX_PAGE_BYTES for size in sizes))
