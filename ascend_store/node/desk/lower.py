"""The calls about the tiers below the memory."""

import time
from functools import partial

from ascend_store.core.backend import Result
from ascend_store.core.pages import Tier
from ascend_store.node.desk.context import Context
from ascend_store.node.desk.messages import RefusalError
from ascend_store.node.desk.work import Handler, Pause, Work
from ascend_store.node.lower.link import Link
from ascend_store.node.lower.messages import Call, Done, Op
from ascend_store.pool import wire
from ascend_store.v1 import admin_pb2 as pb


def handlers(node: Context) -> dict[str, Handler]:
    return {"ProbeTiers": partial(_probe_tiers, node)}


def list_disk(node: Context, after: bytes, count: int) -> Work[tuple[bytes, bytes]]:
    """The keys of up to so many pages, and the `after` for the next, which is empty at the end."""
    link = next((link for link in node.tiers.links if link.tier is Tier.DISK), None)
    if link is None:
        raise RefusalError("FAILED_PRECONDITION", f"the node {node.name} has no disk")
    done = yield from _call(link, Call(op=Op.SCAN, after=after.decode("latin-1"), count=count))
    if done.refusal:
        raise RefusalError("UNAVAILABLE", f"the disk ({link.label}) fails: {done.refusal}")
    cursor = done.pages[-1][0].encode() if len(done.pages) == count else b""
    return b"".join(key for _, key, _ in done.pages), cursor


def _probe_tiers(node: Context, *_: object) -> Work[pb.ProbeTiersResponse]:
    response = pb.ProbeTiersResponse()
    for link in node.tiers.links:
        start = time.monotonic()
        error = yield from (_probe(link) if link.moves_data else _probe_by_rank(node))
        seconds, tier = time.monotonic() - start, pb.Tier.Name(link.tier)
        response.probes.add(
            node=node.name, tier=tier, name=link.label, error=error, seconds=seconds
        )
    return response


def _probe(link: Link) -> Work[str]:
    if link.figures.get("scanning"):
        return "it is still finding its files, and takes no values until then"
    return (yield from _call(link, Call(op=Op.PROBE))).refusal


def _probe_by_rank(node: Context) -> Work[str]:
    ranks = node.tiers.ranks
    if not ranks.can_be_asked:
        if errors := [rank["error"] for rank in ranks.status() if rank["error"]]:
            return f"it is down for the engines' ranks: {errors[0]}"
        return "not tried: it is bound to the device, and no engine's rank is attached to try it"
    answers: list[wire.Listed] = []
    ranks.ask(wire.Probe(), answers.append)
    deadline = time.monotonic() + node.settings.transfer_timeout
    while not answers and time.monotonic() < deadline:
        yield Pause.WAIT
    return answers[0].error if answers else "the rank that was asked does not answer"


def _call(link: Link, call: Call) -> Work[Done]:
    """One at a time, since a call that waits behind others would run into the link's deadline."""
    answers: list[Done] = []
    while link.is_open and link.oldest_s(call.op):
        yield Pause.WAIT
    if link.is_open:
        link.send(call, lambda done, _: answers.append(done))
        while not answers:
            yield Pause.WAIT
    if answers and Result.FAILED not in answers[0].results:
        return answers[0]
    return Done(results=b"", refusal=f"it is down: {link.error or 'its client was replaced'}")
