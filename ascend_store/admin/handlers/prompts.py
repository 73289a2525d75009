"""The calls that find a prompt's pages, and bring them into memory."""

import re
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import groupby
from math import inf
from typing import cast

import numpy as np

from ascend_store.admin.handlers.context import HandlerContext
from ascend_store.admin.handlers.task import Handler, Task, Yield
from ascend_store.admin.messages import HandlerCall
from ascend_store.core.hit_rule import Hit, find_hit, pages_for, prefix_page_tiers, split_by_layout
from ascend_store.core.keys import KeyScope, PackedChain
from ascend_store.core.lookup import LookupResult
from ascend_store.core.namespace import HashedPrompt, NamespaceInfo, digest
from ascend_store.core.pages import KEY_BYTES, PageRun, Tier
from ascend_store.core.reasons import Mode, Reason
from ascend_store.node.memory.memory_tier import ClientLeases
from ascend_store.node.namespace_registry import is_layout_of
from ascend_store.node.tiers.tier_lookup import DryRun
from ascend_store.protocol import wire
from ascend_store.utils.allocator import rounded
from ascend_store.v1 import admin_pb2 as pb

_IS_THERE = b"\0".ljust(256, b"\1")


def handlers(context: HandlerContext) -> dict[str, Handler]:
    return {
        "Locate": partial(_locate, context),
        "AskBackend": partial(_ask_backend, context),
        "Prefetch": partial(_prefetch, context),
    }


def key_chain(context: HandlerContext, hashed: HashedPrompt) -> PackedChain:
    """Return the keys of a prompt's pages. They are valid until its namespace is invalidated."""
    profile = hashed.namespace_info
    scope = _scope(profile, hashed.adapter, context.rules.epoch(profile.id))
    return PackedChain(profile.spec, scope, hashed.hashes)


def checkpoint_keys(chain: PackedChain) -> bytes:
    """Return a checkpoint's key for each aligned position, or nothing if the model has none."""
    if not chain.spec.has_checkpoints:
        return b""
    return chain.keys(chain.scope.checkpoint, 0, chain.end, chain.spec.alignment)


def look(
    context: HandlerContext, hashed: HashedPrompt, farthest: Tier = Tier.BACKEND
) -> Task[wire.LookupResult]:
    """What an engine's lookup would find. It changes nothing."""
    while True:
        request = lookup_of(context, hashed)
        backend, answers = hashed.in_backend
        if not answers or backend != _backend_id(context.settings.backend, request.owner.epoch):
            answers = bytes(_num_positions(request))
        dry_run = DryRun(farthest, np.frombuffer(bytearray(answers), np.uint8))
        found = yield from _search(context, request, dry_run)
        found.epoch = request.owner.epoch
        if found.epoch == context.rules.epoch(
            hashed.namespace_info.id
        ):  # or it has just been invalidated
            return found


def hit_of(hashed: HashedPrompt, found: wire.LookupResult) -> Hit:
    """For an engine that has none of the prompt itself."""
    spec = hashed.namespace_info.spec
    presence = LookupResult(
        prefix=found.prefix.translate(_IS_THERE), checkpoints=found.checkpoints.translate(_IS_THERE)
    )
    hit = find_hit(spec, presence, hashed.num_tokens, 0)
    has_pages = spec.has_prefix or spec.needs_checkpoint(hit.position)
    return hit if has_pages else hit._replace(position=0)


def fetch(
    context: HandlerContext, hashed: HashedPrompt, found: wire.LookupResult, max_bytes: float = inf
) -> Task[Reason | None]:
    """Bring a hit's pages into memory, as an engine's load would. Gives why some did not come.

    It adds no more than `max_bytes`, and holds no more than an engine of its tenant may.
    """
    memory = context.memory
    room = min(memory.capacity_bytes // 2, memory.max_tenant_bytes(hashed.namespace_info.tenant))
    runs, trouble = [], None
    for run in _runs(context, hashed, found):
        size = rounded(run.shape.size_bytes)
        added = np.cumsum(np.frombuffer(run.tiers, np.uint8) > Tier.MEMORY) * size
        if count := min(int(added.searchsorted(max_bytes, "right")), room // size):
            runs.append(run.sliced(0, count))
            room, max_bytes = room - count * size, max_bytes - int(added[count - 1])
        if count < run.num_pages:
            trouble = Reason.POOL_FULL
            break
    if not any(max(run.tiers) > Tier.MEMORY for run in runs):
        return trouble
    # Holding all of them keeps the prompt's tail from replacing its head.
    request = wire.ReadLeaseRequest(
        runs=runs, every_page=True, wait_s=context.settings.transfer_timeout
    )
    leases, replies = ClientLeases(is_counted=False), list[wire.Reply]()
    try:
        context.node.load(leases, request, replies.append)
        while not (grants := [reply for reply in replies if isinstance(reply, wire.LeaseGrant)]):
            replies.clear()
            yield Yield.WAIT
    finally:
        context.node.disconnect(leases)
    return grants[0].error or trouble


def _locate(
    context: HandlerContext, request: pb.LocateRequest, call: HandlerCall
) -> Task[pb.LocateResponse]:
    response = pb.LocateResponse()
    for i, hashed in enumerate(call.prompts):
        if i:
            yield Yield.MORE
        found = yield from look(context, hashed, Tier(request.farthest or Tier.BACKEND))
        _describe(context, hashed, found, response.locations.add())
    return response


def _ask_backend(
    context: HandlerContext, _: pb.LocateRequest, call: HandlerCall
) -> Task[list[HashedPrompt]]:
    """The backend's answers are the same on every node that has it, so one asks for all."""
    prompts = []
    for hashed in call.prompts:
        request = lookup_of(context, hashed)
        request.spans_nodes = True  # which asks the backend alone
        dry_run = DryRun(Tier.BACKEND, np.zeros(_num_positions(request), np.uint8))
        found = yield from _search(context, request, dry_run)
        backend = _backend_id(context.settings.backend, request.owner.epoch)
        answers = b"" if found.error else dry_run.in_backend.tobytes()
        prompts.append(hashed._replace(in_backend=(backend, answers)))
    return prompts


def _prefetch(
    context: HandlerContext, _: pb.PrefetchRequest, call: HandlerCall
) -> Task[pb.PrefetchResponse]:
    response = pb.PrefetchResponse()
    for hashed in call.prompts:
        found = yield from look(context, hashed)
        yield Yield.MORE
        trouble = yield from fetch(context, hashed, found)
        yield Yield.MORE
        found = yield from look(context, hashed)
        found.error = trouble or found.error
        _describe(context, hashed, found, response.locations.add())
    return response


def lookup_of(context: HandlerContext, hashed: HashedPrompt) -> wire.LookupRequest:
    """Return the lookup that an engine would send for this prompt."""
    request = key_chain(context, hashed).lookup_request(
        hashed.namespace_info.layout_entry, hashed.num_tokens
    )
    request.wait_s = context.settings.lookup_timeout
    return request


def _search(
    context: HandlerContext, request: wire.LookupRequest, dry_run: DryRun
) -> Task[wire.LookupResult]:
    in_memory = context.memory.match(request).result
    search = context.node.tier_lookups.start(request, in_memory, dry_run=dry_run)
    while search.result is None:
        yield Yield.WAIT
    return search.result


def _describe(
    context: HandlerContext, hashed: HashedPrompt, found: wire.LookupResult, location: pb.Location
) -> None:
    profile, spec, hit = hashed.namespace_info, hashed.namespace_info.spec, hit_of(hashed, found)
    engines = [engine for engine in context.engines() if engine.namespace == profile.id]
    location.node, location.namespace = context.name, profile.id
    location.engines.extend(sorted({engine.engine for engine in engines}))
    location.trouble = found.error or ""
    start = 0
    for tier, pages in groupby(prefix_page_tiers(spec, found, hit)):
        end = min(start + len(bytes(pages)) * spec.page_tokens, hit.position)
        location.stretches.add(start_token=start, end_token=end, tier=cast(pb.Tier, tier))
        start = end
    if spec.needs_checkpoint(hit.position):
        last = hit.position // spec.alignment - 1
        location.checkpoint_tier = cast(pb.Tier, found.checkpoints[last])
    modes = [context.rules.mode(*engine.names) for engine in engines]
    if Mode.ON in (modes or [context.rules.mode(*profile.models)]):
        location.hit_tokens = hit.position
    else:
        location.trouble = Reason.SWITCHED_OFF


def _runs(
    context: HandlerContext, hashed: HashedPrompt, found: wire.LookupResult
) -> Iterator[PageRun]:
    """Yield a hit's pages in the order of its tokens, each in the layout in which it was found."""
    profile, spec, hit = hashed.namespace_info, hashed.namespace_info.spec, hit_of(hashed, found)
    chain = key_chain(context, hashed)
    if chain.scope.epoch != found.epoch:
        return
    spans = pages_for(spec, hit.position, hit.reach)
    for span, other_layout in split_by_layout(spec, spans, found):
        layout = profile.layout_entry.layout if other_layout is None else other_layout
        if is_layout_of(profile, layout):  # Anybody can write to a tier's layout directory.
            yield chain.page_run(span, layout, span.tiers(spec, found))


def _num_positions(request: wire.LookupRequest) -> int:
    return (len(request.prefix) + len(request.checkpoints)) // KEY_BYTES


@lru_cache(256)
def _scope(profile: NamespaceInfo, adapter: str, epoch: int) -> KeyScope:
    return KeyScope(profile, digest(profile.layout_entry.compat_key), adapter, epoch)


@lru_cache(16)
def _backend_id(url: str, epoch: int) -> str:
    """Without its password."""
    return digest(re.sub("//.*@", "//", url), epoch)
