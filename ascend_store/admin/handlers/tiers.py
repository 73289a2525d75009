"""The calls about the tiers below the memory."""

from functools import partial

from ascend_store.admin.handlers.context import HandlerContext
from ascend_store.admin.handlers.task import Handler, Task, Yield
from ascend_store.admin.messages import RpcError
from ascend_store.core.backend import Result
from ascend_store.core.pages import Tier
from ascend_store.node.tiers.child_messages import TierCall, TierOp, TierReply
from ascend_store.node.tiers.tier_client import TierClient
from ascend_store.protocol import wire
from ascend_store.v1 import admin_pb2 as pb


def handlers(context: HandlerContext) -> dict[str, Handler]:
    return {"ProbeTiers": partial(_probe_tiers, context)}


def list_disk(context: HandlerContext, after: bytes, count: int) -> Task[tuple[bytes, bytes]]:
    """The keys of up to so many pages, and the `after` for the next, which is empty at the end."""
    tier_client = next(
        (tier_client for tier_client in context.node.tier_clients if tier_client.tier is Tier.DISK),
        None,
    )
    if tier_client is None:
        raise RpcError("FAILED_PRECONDITION", f"the node {context.name} has no disk")
    done = yield from _call(
        tier_client, TierCall(op=TierOp.SCAN, after=after.decode("latin-1"), count=count)
    )
    if done.refusal:
        raise RpcError("UNAVAILABLE", f"the disk ({tier_client.label}) fails: {done.refusal}")
    cursor = done.pages[-1][0].encode() if len(done.pages) == count else b""
    return b"".join(key for _, key, _ in done.pages), cursor


def _probe_tiers(context: HandlerContext, *_: object) -> Task[pb.ProbeTiersResponse]:
    response = pb.ProbeTiersResponse()
    for tier_client in context.node.tier_clients:
        start = context.clock()
        error = yield from (
            _probe(tier_client) if tier_client.moves_data else _probe_by_rank(context)
        )
        seconds, tier = context.clock() - start, pb.Tier.Name(tier_client.tier)
        response.probes.add(
            node=context.name, tier=tier, name=tier_client.label, error=error, seconds=seconds
        )
    return response


def _probe(tier_client: TierClient) -> Task[str]:
    if tier_client.figures.get("scanning"):
        return "it is still finding its files, and takes no values until then"
    return (yield from _call(tier_client, TierCall(op=TierOp.PROBE))).refusal


def _probe_by_rank(context: HandlerContext) -> Task[str]:
    ranks = context.node.ranks
    if not ranks.can_be_asked:
        if errors := [rank["error"] for rank in ranks.status() if rank["error"]]:
            return f"it is down for the engines' ranks: {errors[0]}"
        return "not tried: it is bound to the device, and no engine's rank is attached to try it"
    answers: list[wire.ProxyReply] = []
    ranks.send_proxy_request(wire.ProxyProbe(), answers.append)
    deadline = context.clock() + context.settings.transfer_timeout
    while not answers and context.clock() < deadline:
        yield Yield.WAIT
    return answers[0].error if answers else "the rank that was asked does not answer"


def _call(tier_client: TierClient, call: TierCall) -> Task[TierReply]:
    """Make one call at a time, since one that waits behind others would run into its deadline."""
    answers: list[TierReply] = []
    while tier_client.accepts_calls and tier_client.oldest_s(call.op):
        yield Yield.WAIT
    if tier_client.accepts_calls:
        tier_client.send(call, lambda done, _: answers.append(done))
        while not answers:
            yield Yield.WAIT
    if answers and Result.FAILED not in answers[0].results:
        return answers[0]
    return TierReply(
        results=b"", refusal=f"it is down: {tier_client.error or 'its client was replaced'}"
    )
