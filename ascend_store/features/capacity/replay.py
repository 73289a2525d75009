"""Replays requests to a node as an engine would: a lookup, a load, saves of what missed, and, when
the request ends, a report of its answer.
"""

import heapq
import itertools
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
from ascend_store.protocol.answers import Answer
from ascend_store.rules.model import Rules
from ascend_store.utils.allocator import GRAIN

_CHECKPOINT_SALT = np.array([0x6A09E667F3BCC908, 0xBB67AE8584CAA73B], np.uint64)
_request_numbers = itertools.count()
"""Numbers the requests of all replays, since several may share a node."""


class ReplayRequest(NamedTuple):
    """One request of a trace, with its prompt given as block ids."""

    timestamp: float
    """The arrival time in milliseconds."""
    input_length: int
    hash_ids: Sequence[int] | NDArray[np.int64]
    """A 64-bit id for each block. The last block may be partial, and is then never stored."""
    is_last: bool = False
    """Whether the request carries the hint that it is the last turn of its conversation."""
    local_blocks: int = 0
    """The number of leading blocks that the engine's own cache is known to have supplied."""
    output_ids: Sequence[int] | NDArray[np.int64] = ()
    """The ids of the full blocks that decoding completes. They follow the prompt's last full
    block.
    """
    id_space: int = 0
    """A number that is mixed into the request's keys. Requests with different values share no
    block, even if their block ids are equal, as ids from separate recordings may be.
    """
    answer: Answer | None = None
    """What the engine reports when the request ends, or None if it reports nothing."""
    duration_ms: float = 0
    """The time from the request's arrival to its end, before which the node lacks the answer."""


class ReplayEngine(NamedTuple):
    """The settings of a simulated engine. By default, each block of the trace is stored as one page
    of the smallest size that a node allocates, `GRAIN` bytes.
    """

    block_tokens: int = 512
    pages_per_block: int = 1
    page_bytes: int = GRAIN
    """The size of a full-attention page, or 0 for a model that has no full attention."""
    checkpoint_bytes: int = 0
    """The size of a checkpoint, or 0 for a model that needs none.

    If the model has checkpoints, a hit must end at one. The simulated engine saves a checkpoint at
    the end of each prompt, and where a prompt diverges from all earlier ones.
    """
    cache_blocks: int = 0
    """How many blocks the simulated engine's own LRU prefix cache holds. 0 means that it has
    none.
    """
    asks_for_all: bool = False
    """Whether the simulated engine looks up the whole prompt. If False, its lookup leaves out the
    prefix that it has in its own cache.
    """


@dataclass
class ReplayCounts:
    """Counts the requests and blocks of a trace that have been replayed, and the blocks that
    hit.
    """

    num_requests: int = 0
    num_blocks: int = 0
    """The total number of blocks in the replayed prompts, including each prompt's partial last
    block.
    """
    hit_blocks: float = 0
    """The number of prompt blocks that hit in the node, not counting those that the engine already
    had in its own prefix cache.
    """

    @property
    def hit_ratio(self) -> float:
        return self.hit_blocks / max(self.num_blocks, 1)


class ReplayTarget(Protocol):
    """A node that requests can be replayed to: a `SimulatedNode`, or a client of a real node."""

    def lookup(self, request: wire.LookupRequest, now_s: float) -> wire.LookupResult:
        """Look up a prompt at the trace's time `now_s`."""

    def read(self, pages: PageRun) -> int:
        """Simulate a load of these pages, by taking a read lease and ending it at once. Return how
        many leading pages the lease covered.
        """

    def write(self, pages: PageRun) -> int:
        """Simulate a save of these pages, by taking a write lease and committing it at once. Return
        how many leading pages are stored afterwards.
        """

    def report_answer(self, request_id: str, answer: Answer) -> None:
        """Report the answer of the request that was looked up under this id."""

    def finish(self, keys: Keys) -> None:
        """Notify the node's eviction policy that the conversation whose pages have these keys has
        ended, and so will not hit them again.
        """


class SimulatedNode:
    """A `ReplayTarget` that runs the node's real `MemoryTier`, with no memory behind its pages."""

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
        except PoolError:  # Another layout wrote some pages, so read them in their stored shape.
            as_stored = next(self.tier.pages(self.tier.present(pages)))
            rows = self.tier.read(self._leases, 0, as_stored)
        self.tier.end(self._leases, 0)
        return len(rows)

    def write(self, pages: PageRun) -> int:
        offsets = self.tier.write(self._leases, wire.WriteLeaseRequest(pages=pages, shards=[0]))
        self.tier.end(self._leases, 0, commit=True)
        return len(offsets)

    def report_answer(self, request_id: str, answer: Answer) -> None:
        self.tier.eviction.on_answer(request_id, answer)

    def finish(self, keys: Keys) -> None:
        self.tier.eviction.on_conversation_ended(keys)


def page_keys(request: ReplayRequest, engine: ReplayEngine) -> Keys:
    """Return the keys of a request's full blocks. Each key depends on all blocks before it."""
    ids = np.array(request.hash_ids[: request.input_length // engine.block_tokens], np.int64)
    prefix_sums = _splitmix64(ids.view(np.uint64).repeat(engine.pages_per_block)).cumsum(
        dtype=np.uint64
    )
    prefix_sums += np.uint64(request.id_space)
    return np.stack([_splitmix64(prefix_sums), _splitmix64(~prefix_sums)], 1)


def with_output(request: ReplayRequest, engine: ReplayEngine) -> ReplayRequest:
    """Return the request as it is after decoding: its prompt's full blocks, followed by its output
    blocks. A request without output blocks is returned unchanged.
    """
    if not len(request.output_ids):
        return request
    ids = [*request.hash_ids[: request.input_length // engine.block_tokens], *request.output_ids]
    return ReplayRequest(
        request.timestamp, len(ids) * engine.block_tokens, ids, id_space=request.id_space
    )


def checkpoint_keys(pages: Keys) -> Keys:
    """Return the keys of the checkpoints at the ends of these pages."""
    return pages ^ _CHECKPOINT_SALT


def _splitmix64(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash each 64-bit word with SplitMix64."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words


class Replay:
    """Plays a trace's requests to a node as one engine would send them, with lookups, loads and
    saves. `counts` has the totals of requests, blocks and hits so far.
    """

    def __init__(self, node: ReplayTarget, engine: ReplayEngine) -> None:
        self.counts = ReplayCounts()
        self._node, self._engine = node, engine
        self._engine_cache: OrderedDict[int, None] = OrderedDict()
        self._running: list[tuple[float, int, Answer]] = []
        """A heap of the requests that have yet to end, as (time of the end, number, answer)."""

    def end_requests(self, now_ms: float) -> None:
        """Report the answers of the requests that have ended by this time of the trace."""
        while self._running and self._running[0][0] <= now_ms:
            _, number, answer = heapq.heappop(self._running)
            self._node.report_answer(str(number), answer)

    def play(self, request: ReplayRequest) -> None:
        """Look up one request, load its hit, and save the rest of its prompt and its output."""
        self.end_requests(request.timestamp)
        engine, keys = self._engine, page_keys(request, self._engine)
        num_local = max(self._engine_hit(keys), request.local_blocks * engine.pages_per_block)
        first_asked = 0 if engine.asks_for_all else num_local
        checkpoints = checkpoint_keys(keys) if engine.checkpoint_bytes else keys[:0]
        self.counts.num_requests += 1
        self.counts.num_blocks += len(request.hash_ids)
        if first_asked == len(keys):
            self._save_output(request, len(keys))
            return
        lookup = wire.LookupRequest(
            prefix=keys[first_asked:].tobytes(),
            keys_per_page=1,
            checkpoints=checkpoints[first_asked:].tobytes(),
            has_prefix=engine.page_bytes > 0,
            num_tokens=request.input_length,
        )
        if request.answer is not None:
            number, ends_at = next(_request_numbers), request.timestamp + request.duration_ms
            heapq.heappush(self._running, (ends_at, number, request.answer))
            lookup.request_id = str(number)
        found = self._node.lookup(lookup, request.timestamp / 1000)
        # Treat the pages that were not looked up as present, since the engine does not save them.
        has_page = b"\1" * first_asked + found.prefix if engine.page_bytes else b"\1" * len(keys)
        has_checkpoint = bytes(first_asked) + found.checkpoints
        hit_end = (has_page + b"\0").find(0, num_local)
        if engine.checkpoint_bytes:
            hit_end = max(num_local, has_checkpoint.rfind(1, 0, hit_end) + 1)
        self.counts.hit_blocks += (hit_end - num_local) / engine.pages_per_block
        if hit_end > num_local:
            self._load(keys[num_local:hit_end], engine.page_bytes)
            self._load(checkpoints[hit_end - 1 : hit_end], engine.checkpoint_bytes)

        # Save the absent pages. A hybrid model also saves a checkpoint at the prompt's end, and
        # another at the fork, where this prompt leaves the prefixes that the node has seen.
        saved_end = (has_page + b"\0").find(0)
        fork = first_asked + found.num_seen if engine.checkpoint_bytes else 0
        for stop in sorted({fork if fork > hit_end else len(keys), len(keys)}):
            self._save(keys[saved_end:stop], keys[:saved_end], engine.page_bytes)
            saved_end = max(saved_end, stop)
            if engine.checkpoint_bytes and not has_checkpoint[stop - 1]:
                before = keys[: stop if engine.page_bytes else 0]
                self._save(
                    checkpoints[stop - 1 : stop],
                    before,
                    engine.checkpoint_bytes,
                    is_checkpoint=True,
                )
        self._save_output(request, len(keys))
        if request.is_last:
            self._node.finish(keys)

    def _save_output(self, request: ReplayRequest, start: int) -> None:
        """Save the pages of a request's generated tokens, which begin at page index `start`. For a
        hybrid model, also save a checkpoint at the end of the output.
        """
        if len(request.output_ids):
            engine = self._engine
            keys = page_keys(with_output(request, engine), engine)
            self._save(keys[start:], keys[:start], engine.page_bytes)
            before = keys[: len(keys) if engine.page_bytes else 0]
            self._save(
                checkpoint_keys(keys[-1:]), before, engine.checkpoint_bytes, is_checkpoint=True
            )

    def _load(self, keys: Keys, size_bytes: int) -> None:
        pages = PageRun(keys.tobytes(), b"", PageShape((size_bytes,)))
        while size_bytes and pages.keys and (num_read := self._node.read(pages)):
            pages = pages.sliced(num_read, pages.num_pages)

    def _save(
        self, keys: Keys, preceding: Keys, size_bytes: int, is_checkpoint: bool = False
    ) -> None:
        """Save the pages with these keys, each of `size_bytes`, until all are stored or the node
        refuses one. `preceding` has the keys of the prompt's earlier pages, of which the last is
        the parent.
        """
        pages = PageRun(
            keys.tobytes(),
            preceding[-1:].tobytes(),
            PageShape((size_bytes,)),
            b"",
            PageOwner(is_checkpoint=is_checkpoint),
        )
        while (
            size_bytes
            and pages.keys
            and (num_written := self._node.write(pages.sliced(0, wire.MAX_WRITE_KEYS)))
        ):
            pages = pages.sliced(num_written, pages.num_pages)

    def _engine_hit(self, keys: Keys) -> int:
        """Return how many pages hit in the engine's own cache, and then add the prompt to it."""
        cached, step = self._engine_cache, self._engine.pages_per_block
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
    """Replay all requests to an empty simulated node, and return the totals."""
    player = Replay(SimulatedNode(capacity_bytes, eviction), engine)
    for request in requests:
        player.play(request)
    return player.counts
