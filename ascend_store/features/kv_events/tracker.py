"""Tracks the pool's pages that an engine has announced in KV events, and the events now due."""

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
    source: EventSource
    group: int
    blocks: range


class BlocksRemoved(NamedTuple):
    group: int
    hashes: list[bytes]


class _Page(NamedTuple):
    seen_at: float
    blocks: list[tuple[int, Sequence[bytes]]]
    """The page's blocks, as pairs of a group and the hashes of its blocks."""


class KVEventTracker(SchedulerPlugin):
    """Turns the pool's pages into events about blocks, which are what routers count in.

    Pages overlap, so each block has a refcount, and is announced and withdrawn once. A lookup's
    result or a job's outcome can reach the scheduler after the notice that its page was removed.
    So each of them carries its start time, and is ignored for a page that was removed since.
    """

    tracks_pages = True

    def __init__(
        self,
        spec: CacheSpec,
        farthest: Tier,
        clock: Callable[[], float],
        max_pages: int = MAX_PAGES,
    ) -> None:
        """Only pages in the tier `farthest`, or a nearer one, are announced."""
        self._spec, self._farthest, self._clock, self._max_pages = spec, farthest, clock, max_pages
        self._pages: OrderedDict[bytes, _Page] = OrderedDict()
        self._refcounts: list[Counter[bytes]] = [Counter() for _ in spec.groups]
        self._removed_at: OrderedDict[bytes, float] = OrderedDict()
        self._forgotten_at = -inf
        self._changes: list[BlocksStored | BlocksRemoved] = []

    def take_changes(self) -> list[BlocksStored | BlocksRemoved]:
        """Return the events that have become due since the last call, in order."""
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
        """Announce the pages that were found, and withdraw those that left without a notice."""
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
                    is_sought = is_checkpoint or i * step % self._spec.page_tokens == 0
                    if is_sought and not result.error:
                        self._withdraw(key)
            self._add(source, present, is_checkpoint, started_at)

    def on_pages_copied(
        self,
        source: EventSource | None,
        chain: HashChain,
        started_at: float,
        runs: Sequence[PageCopy],
    ) -> None:
        """Announce the pages that every rank has saved or loaded."""
        page, step = self._spec.page_tokens, self._spec.alignment
        for run in runs:
            # A streaming session can replace the tokens that it had when the job began.
            if chain.keys(run.owner.salt, run.end - step, run.end, step) == run.keys[-KEY_BYTES:]:
                ends = range(run.end - (run.num_pages - 1) * page, run.end + 1, page)
                pages = zip(split_keys(run.keys), ends, strict=True)
                self._add(source, pages, run.owner.is_checkpoint, started_at)

    def on_pages_removed(self, keys: bytes | None, now: float) -> None:
        """Withdraw these pages, or all pages if `keys` is None."""
        if keys is None:
            self._changes += [
                BlocksRemoved(g, [*held]) for g, held in enumerate(self._refcounts) if held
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
        if source is None or started_at < self._forgotten_at:
            return
        spec, now = self._spec, self._clock()
        groups = [
            (g, group)
            for g, group in enumerate(spec.groups)
            if (group.kind is not Kind.FULL) == is_checkpoint
        ]
        fresh: dict[int, list[int]] = {g: [] for g, _ in groups}
        for key, end in pages:
            if started_at < self._removed_at.get(key, -inf):
                continue
            if key in self._pages:
                self._pages.move_to_end(key)
                continue
            page = self._pages[key] = _Page(now, [])
            start = 0 if is_checkpoint else (end - 1) // spec.page_tokens * spec.page_tokens
            for g, group in groups:
                needed, size = group.blocks_to_resume(end), group.block_size
                blocks = range(max(needed.start, start // size), needed.stop)
                hashes = hashes_of(source, blocks, size // spec.hash_block_size)
                page.blocks.append((g, hashes))
                refcounts = self._refcounts[g]
                fresh[g] += [i for i, h in zip(blocks, hashes, strict=True) if h not in refcounts]
                refcounts.update(hashes)
        for g, indices in fresh.items():
            self._changes += [BlocksStored(source, g, blocks) for blocks in _spans(indices)]
        while len(self._pages) > self._max_pages:
            self._withdraw(next(iter(self._pages)))

    def _withdraw(self, key: bytes) -> None:
        for g, hashes in self._pages.pop(key).blocks:
            refcounts = self._refcounts[g]
            refcounts.subtract(hashes)
            gone = [each for each in hashes if not refcounts[each]]
            for each in gone:
                del refcounts[each]
            last = self._changes[-1] if self._changes else None
            if isinstance(last, BlocksRemoved) and last.group == g:
                last.hashes.extend(gone)
            elif gone:
                self._changes.append(BlocksRemoved(g, gone))


def hashes_of(source: EventSource, blocks: range, per_block: int) -> Sequence[bytes]:
    """Return the hash of each block, which is the last of the `per_block` hashes that it spans."""
    first, stop = (blocks.start + 1) * per_block - 1, blocks.stop * per_block
    return source.block_hashes[first:stop:per_block]


def _spans(indices: list[int]) -> Iterator[range]:
    start = 0
    for at, index in enumerate(indices, 1):
        if at == len(indices) or indices[at] != index + 1:
            yield range(indices[start], index + 1)
            start = at
