"""Tracks which of the pool's pages an engine has announced in its KV events."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import inf
from typing import NamedTuple

from ascend_store.core.jobs import PageCopy
from ascend_store.core.keys import HashChain
from ascend_store.core.lookup import LookupResult
from ascend_store.core.pages import KEY_BYTES, Tier, split_keys
from ascend_store.core.reasons import Mode
from ascend_store.core.specs import CacheSpec, Kind
from ascend_store.scheduler.pending_lookup import PendingLookup
from ascend_store.scheduler.plugins import SchedulerPlugin
from ascend_store.scheduler.request import EventSource, RequestState
from ascend_store.scheduler.save_plan import SavePolicy

MAX_PAGES = 1 << 16
_MAX_REMOVALS = 1 << 16


class BlocksStored(NamedTuple):
    """An event: the pool has these blocks of one request, in one KV cache group."""

    source: EventSource
    group: int
    blocks: range


class BlocksRemoved(NamedTuple):
    """An event: the pool no longer has the blocks with these hashes, in one KV cache group."""

    group: int
    hashes: list[bytes]


class _Page(NamedTuple):
    seen_at: float
    blocks: list[tuple[int, Sequence[bytes]]]
    """The engine's blocks that this page covers. For each KV cache group there is one pair of the
    group's index and the hashes of those blocks.
    """


class KVEventTracker(SchedulerPlugin):
    """Produces the engine's KV events for what the pool stores and removes. The pool works in
    pages, but routers track the engine's blocks, so each page is reported as the blocks that it
    covers.

    Several pages can cover the same block, so each block has a refcount. It is reported as stored
    with its first page, and as removed with its last.

    The result of a lookup, load or save can reach the scheduler after the node's notice that one of
    its pages was removed. So each result comes with the time at which the operation began, and is
    ignored for a page that was removed after that time.
    """

    tracks_pages = True

    def __init__(
        self,
        spec: CacheSpec,
        farthest: Tier,
        clock: Callable[[], float],
        max_pages: int = MAX_PAGES,
    ) -> None:
        """Create a tracker that announces a page to routers only if it is in the tier `farthest` or
        a nearer one, in the order memory, disk, backend.
        """
        self._spec, self._farthest, self._clock, self._max_pages = spec, farthest, clock, max_pages
        self._pages: OrderedDict[bytes, _Page] = OrderedDict()
        self._refcounts: list[Counter[bytes]] = [Counter() for _ in spec.groups]
        self._removed_at: OrderedDict[bytes, float] = OrderedDict()
        self._forgotten_at = -inf
        """The time before which the tracker no longer remembers which pages were removed. The
        result of a lookup, load or save that began earlier is ignored, because its pages may be
        gone.
        """
        self._changes: list[BlocksStored | BlocksRemoved] = []

    def take_changes(self) -> list[BlocksStored | BlocksRemoved]:
        """Return the events since the last call, in order, and forget them."""
        changes, self._changes = self._changes, []
        return changes

    def on_admit(
        self, request: RequestState, lookup: PendingLookup, policy: SavePolicy, mode: Mode
    ) -> None:
        if lookup.result is not None and not lookup.error:
            source = request.info.event_source
            self._on_lookup_result(source, lookup.chain, lookup.result, lookup.result_asked_at)

    def _on_lookup_result(
        self, source: EventSource | None, chain: HashChain, result: LookupResult, started_at: float
    ) -> None:
        """Bring the KV events in line with a lookup's result. Emit `BlocksStored` for the pages
        that it found, and `BlocksRemoved` for announced pages that it shows to be gone, although
        the node sent no notice.
        """
        step = self._spec.alignment
        for is_checkpoint, tiers in ((False, result.prefix), (True, result.checkpoints)):
            if not (is_checkpoint or self._spec.has_prefix):
                continue
            salt = chain.scope.checkpoint if is_checkpoint else chain.scope.prefix
            keys = split_keys(chain.keys(salt, 0, len(tiers) * step, step))
            present = []
            for i, (key, tier) in enumerate(zip(keys, tiers, strict=False), 1):
                if 0 < tier <= self._farthest:
                    present.append((key, i * step))
                elif (page := self._pages.get(key)) and page.seen_at < started_at:
                    # A short page is not looked for in the lower tiers if a whole one covers it.
                    was_searched = is_checkpoint or i * step % self._spec.page_tokens == 0
                    if was_searched and not result.error:
                        self._withdraw(key)
            self._add(source, present, is_checkpoint, started_at)

    def on_pages_copied(
        self,
        source: EventSource | None,
        chain: HashChain,
        started_at: float,
        runs: Sequence[PageCopy],
    ) -> None:
        """Emit `BlocksStored` events for the pages in `runs`, which every rank has finished saving
        or loading. `started_at` is when that copy began.
        """
        page, step = self._spec.page_tokens, self._spec.alignment
        for run in runs:
            # A streaming session can replace the tokens that it had when the job began.
            if chain.keys(run.owner.salt, run.end - step, run.end, step) == run.keys[-KEY_BYTES:]:
                ends = range(run.end - (run.num_pages - 1) * page, run.end + 1, page)
                pages = zip(split_keys(run.keys), ends, strict=True)
                self._add(source, pages, run.owner.is_checkpoint, started_at)

    def on_pages_removed(self, keys: bytes | None, now: float) -> None:
        """Emit `BlocksRemoved` events for the pages with these keys, which the node has removed. If
        `keys` is None, emit them for every page that has been announced.
        """
        if keys is None:
            self._changes += [
                BlocksRemoved(group_id, [*hashes])
                for group_id, hashes in enumerate(self._refcounts)
                if hashes
            ]
            self._pages, self._removed_at = OrderedDict(), OrderedDict()
            self._refcounts = [Counter() for _ in self._refcounts]
            self._forgotten_at = now
            return
        for key in split_keys(keys):
            self._removed_at[key] = now
            self._removed_at.move_to_end(key)
            if key in self._pages:
                self._withdraw(key)
        while len(self._removed_at) > _MAX_REMOVALS:
            self._forgotten_at = self._removed_at.popitem(last=False)[1]

    def _add(
        self,
        source: EventSource | None,
        pages: Iterable[tuple[bytes, int]],
        is_checkpoint: bool,
        started_at: float,
    ) -> None:
        """Emit `BlocksStored` events for those blocks of `pages` that have not been announced yet.
        Each page is given as (its key, the token position at which it ends). A page that was
        removed after `started_at` is skipped.
        """
        if source is None or started_at < self._forgotten_at:
            return
        spec, now = self._spec, self._clock()
        groups = [
            (group_id, group)
            for group_id, group in enumerate(spec.groups)
            if (group.kind is not Kind.FULL) == is_checkpoint
        ]
        new_blocks: dict[int, list[int]] = {group_id: [] for group_id, _ in groups}
        for key, end in pages:
            if started_at < self._removed_at.get(key, -inf):
                continue
            if key in self._pages:
                self._pages.move_to_end(key)
                continue
            page = self._pages[key] = _Page(now, [])
            start = 0 if is_checkpoint else (end - 1) // spec.page_tokens * spec.page_tokens
            for group_id, group in groups:
                needed, size = group.blocks_to_resume(end), group.block_size
                blocks = range(max(needed.start, start // size), needed.stop)
                hashes = hashes_of(source, blocks, size // spec.hash_block_size)
                page.blocks.append((group_id, hashes))
                refcounts = self._refcounts[group_id]
                new_blocks[group_id] += [
                    i for i, h in zip(blocks, hashes, strict=True) if h not in refcounts
                ]
                refcounts.update(hashes)
        for group_id, indices in new_blocks.items():
            self._changes += [
                BlocksStored(source, group_id, blocks) for blocks in _consecutive_ranges(indices)
            ]
        while len(self._pages) > self._max_pages:
            self._withdraw(next(iter(self._pages)))

    def _withdraw(self, key: bytes) -> None:
        """Forget a page, and emit a removal for each of its blocks that no other page has."""
        for group_id, hashes in self._pages.pop(key).blocks:
            refcounts = self._refcounts[group_id]
            refcounts.subtract(hashes)
            unreferenced = [each for each in hashes if not refcounts[each]]
            for each in unreferenced:
                del refcounts[each]
            last = self._changes[-1] if self._changes else None
            if isinstance(last, BlocksRemoved) and last.group == group_id:
                last.hashes.extend(unreferenced)
            elif unreferenced:
                self._changes.append(BlocksRemoved(group_id, unreferenced))


def hashes_of(source: EventSource, blocks: range, per_block: int) -> Sequence[bytes]:
    """Return the engine's hash of each of a request's blocks in the range `blocks`. The engine may
    hash at a finer grain, with `per_block` hashes for each block, and a block's hash is then the
    last of those.
    """
    first, stop = (blocks.start + 1) * per_block - 1, blocks.stop * per_block
    return source.block_hashes[first:stop:per_block]


def _consecutive_ranges(indices: list[int]) -> Iterator[range]:
    """Split the indices into ranges of consecutive values."""
    start = 0
    for at, index in enumerate(indices, 1):
        if at == len(indices) or indices[at] != index + 1:
            yield range(indices[start], index + 1)
            start = at
