"""The pages that an engine has told routers of, and the changes that it has yet to tell."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import inf
from typing import NamedTuple, Protocol

from ascend_store.core.hit_rule import LookupResult
from ascend_store.core.jobs import PageCopy
from ascend_store.core.keys import HashChain
from ascend_store.core.pages import KEY_BYTES, Tier, split_keys
from ascend_store.core.specs import CacheSpec, Kind

MAX_PAGES = 1 << 16
_MAX_DEPARTURES = 1 << 16


class EventSource(Protocol):
    """The engine's request."""

    @property
    def block_hashes(self) -> Sequence[bytes]: ...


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
    """By group, their hashes."""


class KVEventTracker:
    """Routers count in blocks, and pages overlap, so a block is there while any page has it.

    Each block is stored once and removed once. An answer or a job's end can reach the scheduler
    after the notice that undoes it, so each claim says when it was begun, and loses to any removal
    that was heard since.
    """

    def __init__(
        self,
        spec: CacheSpec,
        farthest: Tier,
        clock: Callable[[], float],
        max_pages: int = MAX_PAGES,
    ) -> None:
        """Pages beyond `farthest` are not the catalog's concern."""
        self._spec, self._farthest, self._clock, self._max_pages = spec, farthest, clock, max_pages
        self._pages: OrderedDict[bytes, _Page] = OrderedDict()
        self._holders: list[Counter[bytes]] = [Counter() for _ in spec.groups]
        self._departures: OrderedDict[bytes, float] = OrderedDict()
        self._forgotten_at = -inf
        self._changes: list[BlocksStored | BlocksRemoved] = []

    def take_changes(self) -> list[BlocksStored | BlocksRemoved]:
        changes, self._changes = self._changes, []
        return changes

    def found(
        self, source: EventSource | None, chain: HashChain, presence: LookupResult, since: float
    ) -> None:
        """A lookup's answer, which also shows pages that went without a notice."""
        step = self._spec.alignment
        for is_checkpoint, tiers in ((False, presence.prefix), (True, presence.checkpoints)):
            if not (is_checkpoint or self._spec.has_prefix):
                continue
            salt = chain.scope.checkpoint if is_checkpoint else chain.scope.prefix
            keys = split_keys(chain.keys(salt, 0, len(tiers) * step, step))
            present = []
            for i, (key, tier) in enumerate(zip(keys, tiers, strict=False), 1):
                if 0 < tier <= self._farthest:
                    present.append((key, i * step))
                elif (page := self._pages.get(key)) and page.seen_at < since:
                    # A short page is not looked for in the lower tiers if a whole one covers it.
                    is_sought = is_checkpoint or i * step % self._spec.page_tokens == 0
                    if is_sought and not presence.trouble:
                        self._withdraw(key)
            self._add(source, present, is_checkpoint, since)

    def copied(
        self, source: EventSource | None, chain: HashChain, since: float, runs: Sequence[PageCopy]
    ) -> None:
        """Every rank has saved or loaded these."""
        page, step = self._spec.page_tokens, self._spec.alignment
        for run in runs:
            # A streaming session can replace the tokens that it had when the job began.
            if chain.keys(run.origin.salt, run.end - step, run.end, step) == run.keys[-KEY_BYTES:]:
                ends = range(run.end - (run.num_pages - 1) * page, run.end + 1, page)
                pages = zip(split_keys(run.keys), ends, strict=True)
                self._add(source, pages, run.origin.is_checkpoint, since)

    def remove(self, keys: bytes | None, now: float) -> None:
        """None is all of them."""
        if keys is None:
            self._changes += [
                BlocksRemoved(g, [*held]) for g, held in enumerate(self._holders) if held
            ]
            self._pages, self._departures = OrderedDict(), OrderedDict()
            self._holders = [Counter() for _ in self._holders]
            self._forgotten_at = now
            return
        for key in split_keys(keys):
            self._departures[key] = now
            self._departures.move_to_end(key)
            if key in self._pages:
                self._withdraw(key)
        while len(self._departures) > _MAX_DEPARTURES:
            self._forgotten_at = self._departures.popitem(last=False)[1]

    def _add(
        self,
        source: EventSource | None,
        pages: Iterable[tuple[bytes, int]],
        is_checkpoint: bool,
        since: float,
    ) -> None:
        if source is None or since < self._forgotten_at:
            return
        spec, now = self._spec, self._clock()
        groups = [
            (g, group)
            for g, group in enumerate(spec.groups)
            if (group.kind is not Kind.FULL) == is_checkpoint
        ]
        fresh: dict[int, list[int]] = {g: [] for g, _ in groups}
        for key, end in pages:
            if since < self._departures.get(key, -inf):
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
                holders = self._holders[g]
                fresh[g] += [i for i, h in zip(blocks, hashes, strict=True) if h not in holders]
                holders.update(hashes)
        for g, indices in fresh.items():
            self._changes += [BlocksStored(source, g, blocks) for blocks in _spans(indices)]
        while len(self._pages) > self._max_pages:
            self._withdraw(next(iter(self._pages)))

    def _withdraw(self, key: bytes) -> None:
        for g, hashes in self._pages.pop(key).blocks:
            holders = self._holders[g]
            holders.subtract(hashes)
            gone = [each for each in hashes if not holders[each]]
            for each in gone:
                del holders[each]
            last = self._changes[-1] if self._changes else None
            if isinstance(last, BlocksRemoved) and last.group == g:
                last.hashes.extend(gone)
            elif gone:
                self._changes.append(BlocksRemoved(g, gone))


def hashes_of(source: EventSource, blocks: range, per_block: int) -> Sequence[bytes]:
    """A block goes by the last of the hashes that it spans."""
    first, stop = (blocks.start + 1) * per_block - 1, blocks.stop * per_block
    return source.block_hashes[first:stop:per_block]


def _spans(indices: list[int]) -> Iterator[range]:
    start = 0
    for at, index in enumerate(indices, 1):
        if at == len(indices) or indices[at] != index + 1:
            yield range(indices[start], index + 1)
            start = at
