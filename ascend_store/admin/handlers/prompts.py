"""The calls that find a prompt's pages, and bring them into memory."""

import re
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import groupby
from math import inf
from typing import NamedTuple, cast

import numpy as np

from ascend_store.admin.handlers.context import HandlerContext
from ascend_store.admin.handlers.task import Handler, Task, Yield
from ascend_store.admin.messages import HandlerCall
from ascend_store.core.allocator import rounded
from ascend_store.core.hit_rule import Hit, LookupResult, find_hit
from ascend_store.core.keys import KeyScope
from ascend_store.core.namespace import digest
from ascend_store.core.namespace_info import HashedPrompt, NamespaceInfo
from ascend_store.core.pages import KEY_BYTES, PageOwner, PageRun, Tier
from ascend_store.core.reasons import Mode, Reason
from ascend_store.core.shard_map import whole_shape
from ascend_store.core.specs import CacheSpec
from ascend_store.node.memory.index import unpack
from ascend_store.node.memory.memory_tier import ClientLeases
from ascend_store.node.namespace_registry import is_layout_of
from ascend_store.node.tiers.tier_lookup import DryRun
from ascend_store.protocol import wire
from ascend_store.v1 import admin_pb2 as pb

_IS_THERE = b"\0".ljust(256, b"\1")


class PromptKeys(NamedTuple):
    """A prompt's keys in the present epoch, one of each kind for each aligned position."""

    scope: KeyScope
    prefix: bytes
    checkpoints: bytes
    """Empty if the model has none."""


def handlers(node: HandlerContext) -> dict[str, Handler]:
    return {
        "Locate": partial(_locate, node),
        "AskBackend": partial(_ask_backend, node),
        "Prefetch": partial(_prefetch, node),
    }


def keyed(node: HandlerContext, hashed: HashedPrompt) -> PromptKeys:
    profile = hashed.profile
    scope = _scope(profile, hashed.adapter, node.rules.epoch(profile.id))
    checkpoints = _keys(hashed, scope.checkpoint) if profile.spec.has_checkpoints else b""
    return PromptKeys(scope, _keys(hashed, scope.prefix), checkpoints)


def look(
    node: HandlerContext, hashed: HashedPrompt, farthest: Tier = Tier.BACKEND
) -> Task[wire.Found]:
    """What an engine's lookup would find. It changes nothing."""
    while True:
        request = lookup_of(node, hashed)
        backend, answers = hashed.in_backend
        if not answers or backend != _backend_id(node.settings.backend, request.origin.epoch):
            answers = bytes(_num_positions(request))
        peek = DryRun(farthest, np.frombuffer(bytearray(answers), np.uint8))
        found = yield from _search(node, request, peek)
        found.epoch = request.origin.epoch
        if found.epoch == node.rules.epoch(hashed.profile.id):  # or it has just been invalidated
            return found


def hit_of(hashed: HashedPrompt, found: wire.Found) -> Hit:
    """For an engine that has none of the prompt itself."""
    spec = hashed.profile.spec
    presence = LookupResult(
        prefix=found.prefix.translate(_IS_THERE), checkpoints=found.checkpoints.translate(_IS_THERE)
    )
    hit = find_hit(spec, presence, hashed.num_tokens, 0)
    has_pages = spec.has_prefix or spec.needs_checkpoint(hit.position)
    return hit if has_pages else hit._replace(position=0)


def fetch(
    node: HandlerContext, hashed: HashedPrompt, found: wire.Found, max_bytes: float = inf
) -> Task[Reason | None]:
    """Bring a hit's pages into memory, as an engine's load would. Gives why some did not come.

    It adds no more than `max_bytes`, and holds no more than an engine of its tenant may.
    """
    memory = node.tiers.memory
    room = min(memory.capacity_bytes // 2, memory.shelf.tenants.max_bytes(hashed.profile.tenant))
    runs, trouble = [], None
    for run in _runs(node, hashed, found):
        size = rounded(run.shape.size_bytes)
        added = np.cumsum(np.frombuffer(run.tiers, np.uint8) > Tier.MEMORY) * size
        if count := min(int(added.searchsorted(max_bytes, "right")), room // size):
            runs.append(run.cut(0, count))
            room, max_bytes = room - count * size, max_bytes - int(added[count - 1])
        if count < run.num_pages:
            trouble = Reason.POOL_FULL
            break
    if not any(max(run.tiers) > Tier.MEMORY for run in runs):
        return trouble
    # Holding all of them keeps the prompt's tail from replacing its head.
    request = wire.ReadLeaseRequest(
        runs=runs, every_page=True, wait_s=node.settings.transfer_timeout
    )
    tenure, replies = ClientLeases(is_counted=False), list[wire.Reply]()
    try:
        node.tiers.lease(tenure, request, replies.append)
        while not (grants := [reply for reply in replies if isinstance(reply, wire.LeaseGrant)]):
            replies.clear()
            yield Yield.WAIT
    finally:
        node.tiers.disconnect(tenure)
    return grants[0].trouble or trouble


def _locate(
    node: HandlerContext, request: pb.LocateRequest, call: HandlerCall
) -> Task[pb.LocateResponse]:
    response = pb.LocateResponse()
    for i, hashed in enumerate(call.prompts):
        if i:
            yield Yield.MORE
        found = yield from look(node, hashed, Tier(request.farthest or Tier.BACKEND))
        _describe(node, hashed, found, response.locations.add())
    return response


def _ask_backend(
    node: HandlerContext, _: pb.LocateRequest, call: HandlerCall
) -> Task[list[HashedPrompt]]:
    """The backend's answers are the same on every node that has it, so one asks for all."""
    prompts = []
    for hashed in call.prompts:
        request = lookup_of(node, hashed)
        request.spans_nodes = True  # which asks the backend alone
        peek = DryRun(Tier.BACKEND, np.zeros(_num_positions(request), np.uint8))
        found = yield from _search(node, request, peek)
        backend = _backend_id(node.settings.backend, request.origin.epoch)
        answers = b"" if found.trouble else peek.in_backend.tobytes()
        prompts.append(hashed._replace(in_backend=(backend, answers)))
    return prompts


def _prefetch(
    node: HandlerContext, _: pb.PrefetchRequest, call: HandlerCall
) -> Task[pb.PrefetchResponse]:
    response = pb.PrefetchResponse()
    for hashed in call.prompts:
        found = yield from look(node, hashed)
        yield Yield.MORE
        trouble = yield from fetch(node, hashed, found)
        yield Yield.MORE
        found = yield from look(node, hashed)
        found.trouble = trouble or found.trouble
        _describe(node, hashed, found, response.locations.add())
    return response


def lookup_of(node: HandlerContext, hashed: HashedPrompt) -> wire.Lookup:
    profile, spec = hashed.profile, hashed.profile.spec
    scope, prefix, checkpoints = keyed(node, hashed)
    return wire.Lookup(
        prefix=prefix,
        per_page=spec.page_tokens // spec.alignment,
        checkpoints=checkpoints[
            : spec.longest_hit(hashed.num_tokens) // spec.alignment * KEY_BYTES
        ],
        has_prefix=spec.has_prefix,
        listing=profile.listing,
        directory=profile.directory,
        origin=scope.prefix_origin,
        wait_s=node.settings.lookup_timeout,
    )


def _search(node: HandlerContext, request: wire.Lookup, peek: DryRun) -> Task[wire.Found]:
    replies: list[wire.Reply] = []
    node.tiers.searches.start(request, replies.append, node.tiers.memory.peek(request), peek)
    while not replies or not isinstance(found := replies[-1], wire.Found):
        yield Yield.WAIT
    return found


def _describe(
    node: HandlerContext, hashed: HashedPrompt, found: wire.Found, location: pb.Location
) -> None:
    profile, spec, hit = hashed.profile, hashed.profile.spec, hit_of(hashed, found)
    engines = [said for said in node.engines() if said.namespace == profile.id]
    location.node, location.namespace = node.name, profile.id
    location.engines.extend(sorted({said.engine for said in engines}))
    location.trouble = found.trouble or ""
    start = 0
    for tier, pages in groupby(by_page(spec, found.prefix, hit)):
        end = min(start + len(bytes(pages)) * spec.page_tokens, hit.position)
        location.stretches.add(start_token=start, end_token=end, tier=cast(pb.Tier, tier))
        start = end
    if spec.needs_checkpoint(hit.position):
        last = hit.position // spec.alignment - 1
        location.checkpoint_tier = cast(pb.Tier, found.checkpoints[last])
    modes = [node.rules.mode(*said.names) for said in engines]
    if Mode.ON in (modes or [node.rules.mode(*profile.models)]):
        location.hit_tokens = hit.position
    else:
        location.trouble = Reason.SWITCHED_OFF


def pages_end(spec: CacheSpec, hit: Hit) -> int:
    """The last prefix page of a hit may go on beyond it."""
    page_end = -(-hit.position // spec.page_tokens) * spec.page_tokens
    return min(hit.reach, page_end) if spec.has_prefix else 0


def by_page(spec: CacheSpec, by_position: bytes, hit: Hit) -> bytes:
    """The entries of a hit's prefix pages: the whole ones, and then the short one."""
    per_page, stop = spec.page_tokens // spec.alignment, pages_end(spec, hit) // spec.alignment
    short = by_position[stop - 1 : stop] if stop % per_page else b""
    return by_position[per_page - 1 : stop : per_page] + short


def _runs(node: HandlerContext, hashed: HashedPrompt, found: wire.Found) -> Iterator[PageRun]:
    """A hit's pages in the order of its tokens, each in the layout in which it was found."""
    profile, spec, hit = hashed.profile, hashed.profile.spec, hit_of(hashed, found)
    scope, prefix, checkpoints = keyed(node, hashed)
    if scope.epoch != found.epoch:
        return
    step, page, stop = spec.alignment, spec.page_tokens, pages_end(spec, hit)
    layouts = [profile.listing.layout, *found.layouts]
    written_as = found.written_as or bytes(len(found.prefix) + len(found.checkpoints))

    def keys(packed: bytes, first: int, last: int) -> bytes:
        return unpack(packed)[first // step - 1 : last // step : page // step].tobytes()

    def run(first: int, last: int, place: int, origin: PageOwner) -> Iterator[PageRun]:
        """The pages that end at `first`, and at each page's length from there up to `last`."""
        is_checkpoint, layout = origin.is_checkpoint, layouts[place]
        packed, tiers = (
            (checkpoints, found.checkpoints) if is_checkpoint else (prefix, found.prefix)
        )
        after = (first - (not is_checkpoint)) // page * page
        parent = keys(prefix, after, after) if after and spec.has_prefix else b""
        if is_layout_of(profile, layout):  # a tier's directory is anybody's to write
            shape = whole_shape(spec, layout, first, is_checkpoint)
            tiers = tiers[first // step - 1 : last // step : page // step]
            yield PageRun(keys(packed, first, last), parent, shape, tiers, origin)

    start = 0
    for place, pages in groupby(by_page(spec, written_as, hit)[: stop // page]):
        end = start + len(bytes(pages)) * page
        yield from run(start + page, end, place, scope.prefix_origin)
        start = end
    if start < stop:
        yield from run(stop, stop, written_as[stop // step - 1], scope.prefix_origin)
    if spec.needs_checkpoint(end := hit.position):
        place = written_as[len(found.prefix) + end // step - 1]
        yield from run(end, end, place, scope.checkpoint_origin)


def _keys(hashed: HashedPrompt, salt: bytes) -> bytes:
    salts = salt * (len(hashed.hashes) // len(salt))  # numpy broadcasts a row of two slowly
    return (unpack(hashed.hashes) ^ unpack(salts)).tobytes()


def _num_positions(request: wire.Lookup) -> int:
    return (len(request.prefix) + len(request.checkpoints)) // KEY_BYTES


@lru_cache(256)
def _scope(profile: NamespaceInfo, adapter: str, epoch: int) -> KeyScope:
    return KeyScope(profile, digest(profile.listing.terms), adapter, epoch)


@lru_cache(16)
def _backend_id(url: str, epoch: int) -> str:
    """Without its password."""
    return digest(re.sub("//.*@", "//", url), epoch)
