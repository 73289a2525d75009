"""Plays requests to a node as an engine would: a lookup, a load, and saves of what was missing."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.pages import PageOwner, PageRun, PageShape
from ascend_store.core.reasons import PoolError
from ascend_store.node.eviction import MakeEviction
from ascend_store.node.memory.index import Keys
from ascend_store.node.memory.memory_tier import ClientLeases, MemoryTier
from ascend_store.protocol import wire
from ascend_store.rules.model import Rules
from ascend_store.utils.allocator import GRAIN

_CHECKPOINT_SALT = np.array([0x6A09E667F3BCC908, 0xBB67AE8584CAA73B], np.uint64)


class ReplayRequest(NamedTuple):
    timestamp: float
    """In milliseconds."""
    input_length: int
    hash_ids: Sequence[int] | NDArray[np.int64]
    """One for each block, of 64 bits. The last block may be partial, and is then never stored."""
    is_last: bool = False
    """It carries the hint that its conversation is over."""
    local_blocks: int = 0
    """What the engine's own cache is known to have supplied."""
    output_ids: Sequence[int] | NDArray[np.int64] = ()
    """Full blocks that it generates, after the prompt's."""
    id_space: int = 0
    """Requests in different spaces share no block, whatever their ids."""


class ReplayEngine(NamedTuple):
    """How the trace's blocks become pages. By default a page is a block of `GRAIN` bytes."""

    block_tokens: int = 512
    pages_per_block: int = 1
    page_bytes: int = GRAIN
    """0 for a model that has no full attention."""
    checkpoint_bytes: int = 0
    """If not 0, a hit must end at a checkpoint. They are saved at prompts' ends and at forks."""
    cache_blocks: int = 0
    """The engine's own cache, an LRU. The node is not asked for the prefix that it holds..."""
    asks_for_all: bool = False
    """...unless this is set."""


@dataclass
class ReplayCounts:
    num_requests: int = 0
    num_blocks: int = 0
    """Partial ones too."""
    hit_blocks: float = 0
    """From the node, beyond what the engine had itself."""

    @property
    def hit_ratio(self) -> float:
        return self.hit_blocks / max(self.num_blocks, 1)


class ReplayTarget(Protocol):
    def lookup(self, request: wire.LookupRequest, now_s: float) -> wire.LookupResult: ...

    def read(self, pages: PageRun) -> int:
        """Lease and let go. Gives how many leading pages were lent."""

    def write(self, pages: PageRun) -> int:
        """Write and commit. Gives how many leading pages were taken, or were there."""

    def finish(self, keys: Keys) -> None: ...


class SimulatedNode:
    """The node's own books, with no memory behind them."""

    def __init__(self, capacity_bytes: int, eviction: MakeEviction) -> None:
        self.now_s = 0.0
        self.tier = MemoryTier(capacity_bytes, eviction, Rules(lambda: self.now_s))
        self._leases = ClientLeases()

    def lookup(self, request: wire.LookupRequest, now_s: float) -> wire.LookupResult:
        self.now_s = now_s
        return self.tier.lookup(request)

    def read(self, pages: PageRun) -> int:
        try:
            rows = self.tier.read(self._leases, 0, pages)
        except PoolError:  # an engine of another layout wrote some, so read them as they are stored
            as_stored = next(self.tier.pages(self.tier.present(pages)))
            rows = self.tier.read(self._leases, 0, as_stored)
        self.tier.end(self._leases, 0)
        return len(rows)

    def write(self, pages: PageRun) -> int:
        offsets = self.tier.write(self._leases, wire.WriteLeaseRequest(pages=pages, shards=[0]))
        self.tier.end(self._leases, 0, commit=True)
        return len(offsets)

    def finish(self, keys: Keys) -> None:
        self.tier.eviction.on_conversation_ended(keys)


def page_keys(request: ReplayRequest, engine: ReplayEngine) -> Keys:
    """Of its full blocks. Like an engine's hashes, each depends on all that is before it."""
    ids = np.array(request.hash_ids[: request.input_length // engine.block_tokens], np.int64)
    low = _mixed(ids.view(np.uint64).repeat(engine.pages_per_block)).cumsum(dtype=np.uint64)
    low += np.uint64(request.id_space)
    return np.stack([_mixed(low), _mixed(~low)], 1)


def with_output(request: ReplayRequest, engine: ReplayEngine) -> ReplayRequest:
    if not len(request.output_ids):
        return request
    ids = [*request.hash_ids[: request.input_length // engine.block_tokens], *request.output_ids]
    return ReplayRequest(
        request.timestamp, len(ids) * engine.block_tokens, ids, id_space=request.id_space
    )


def checkpoint_keys(pages: Keys) -> Keys:
    """Of the checkpoints at these pages' ends."""
    return pages ^ _CHECKPOINT_SALT


def _mixed(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words


class Replay:
    def __init__(self, node: ReplayTarget, engine: ReplayEngine) -> None:
        self.tally = ReplayCounts()
        self._node, self._engine = node, engine
        self._cached: OrderedDict[int, None] = OrderedDict()

    def play(self, request: ReplayRequest) -> None:
        engine, keys = self._engine, page_keys(request, self._engine)
        local = max(self._engine_hit(keys), request.local_blocks * engine.pages_per_block)
        first = 0 if engine.asks_for_all else local
        checkpoints = checkpoint_keys(keys) if engine.checkpoint_bytes else keys[:0]
        self.tally.num_requests += 1
        self.tally.num_blocks += len(request.hash_ids)
        if first == len(keys):
            self._generate(request, len(keys))
            return
        lookup = wire.LookupRequest(
            prefix=keys[first:].tobytes(),
            keys_per_page=1,
            checkpoints=checkpoints[first:].tobytes(),
            has_prefix=engine.page_bytes > 0,
        )
        found = self._node.lookup(lookup, request.timestamp / 1000)
        # What the node was not asked for, the engine does not save either.
        present = b"\1" * first + found.prefix if engine.page_bytes else b"\1" * len(keys)
        stored = bytes(first) + found.checkpoints
        hit = (present + b"\0").find(0, local)
        if engine.checkpoint_bytes:
            hit = max(local, stored.rfind(1, 0, hit) + 1)
        self.tally.hit_blocks += (hit - local) / engine.pages_per_block
        if hit > local:
            self._load(keys[local:hit], engine.page_bytes)
            self._load(checkpoints[hit - 1 : hit], engine.checkpoint_bytes)

        saved = (present + b"\0").find(0)
        fork = first + found.num_seen if engine.checkpoint_bytes else 0
        for stop in sorted({fork if fork > hit else len(keys), len(keys)}):
            self._save(keys[saved:stop], keys[:saved], engine.page_bytes)
            saved = max(saved, stop)
            if engine.checkpoint_bytes and not stored[stop - 1]:
                before = keys[: stop if engine.page_bytes else 0]
                self._save(checkpoints[stop - 1 : stop], before, engine.checkpoint_bytes, True)
        self._generate(request, len(keys))
        if request.is_last:
            self._node.finish(keys)

    def _generate(self, request: ReplayRequest, start: int) -> None:
        if len(request.output_ids):
            engine = self._engine
            keys = page_keys(with_output(request, engine), engine)
            self._save(keys[start:], keys[:start], engine.page_bytes)
            before = keys[: len(keys) if engine.page_bytes else 0]
            self._save(checkpoint_keys(keys[-1:]), before, engine.checkpoint_bytes, True)

    def _load(self, keys: Keys, size_bytes: int) -> None:
        pages = PageRun(keys.tobytes(), b"", PageShape((size_bytes,)))
        while size_bytes and pages.keys and (lent := self._node.read(pages)):
            pages = pages.sliced(lent, pages.num_pages)

    def _save(self, keys: Keys, before: Keys, size_bytes: int, is_checkpoint: bool = False) -> None:
        pages = PageRun(
            keys.tobytes(),
            before[-1:].tobytes(),
            PageShape((size_bytes,)),
            b"",
            PageOwner(is_checkpoint=is_checkpoint),
        )
        while (
            size_bytes
            and pages.keys
            and (taken := self._node.write(pages.sliced(0, wire.MAX_WRITE_KEYS)))
        ):
            pages = pages.sliced(taken, pages.num_pages)

    def _engine_hit(self, keys: Keys) -> int:
        """In pages. The engine then has the whole chain."""
        cached, step = self._cached, self._engine.pages_per_block
        if not self._engine.cache_blocks:
            return 0
        blocks = keys[::step, 0].tolist()
        hit = next((i for i, block in enumerate(blocks) if block not in cached), len(blocks))
        for block in reversed(blocks):
            cached[block] = None
            cached.move_to_end(block)
        while len(cached) > self._engine.cache_blocks:
            cached.popitem(last=False)
        return hit * step


def replay(
    requests: Iterable[ReplayRequest],
    capacity_bytes: int,
    eviction: MakeEviction,
    engine: ReplayEngine = ReplayEngine(),  # noqa: B008, a tuple
) -> ReplayCounts:
    """From a cold start."""
    player = Replay(SimulatedNode(capacity_bytes, eviction), engine)
    for request in requests:
        player.play(request)
    return player.tally
