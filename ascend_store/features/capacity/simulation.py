"""Computes a trace's hit ratio for any eviction policy and memory size."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from ascend_store.core.errors import SettingsError
from ascend_store.features.capacity.belady import FutureAccesses
from ascend_store.features.capacity.model_size import ModelSize
from ascend_store.features.capacity.replay import Replay, ReplayEngine, ReplayRequest, SimulatedNode
from ascend_store.features.capacity.trace_file import TraceBlocks, TraceEntry
from ascend_store.features.eviction_policies import EVICTIONS
from ascend_store.node.memory.page_store import MAX_PAGES
from ascend_store.utils.allocator import GRAIN, rounded

OPTIMAL = "optimal"
POLICIES = (*EVICTIONS, OPTIMAL)
MS_PER_TOKEN = 10.0
"""The time per output token that is assumed if a trace does not say when its requests ended."""


class Simulation:
    """Holds one trace, prepared so that it can be replayed at many sizes."""

    def __init__(
        self,
        entries: Sequence[TraceEntry],
        model: ModelSize | None = None,
        ms_per_token: float = MS_PER_TOKEN,
    ) -> None:
        """Convert a trace's entries into requests that can be replayed. If `model` is given, the
        bytes per block and per checkpoint are taken from it, and not from the trace. A request
        with no recorded duration takes `ms_per_token` for each token of its answer.
        """
        kinds = {entry.blocks for entry in entries}
        sized = {kind: model.blocks(kind.num_tokens) if model else kind for kind in kinds}
        has_sizes = {bool(kind.size_bytes or kind.checkpoint_bytes) for kind in sized.values()}
        if len(has_sizes) > 1 or (has_sizes == {False} and len(kinds) > 1):
            raise SettingsError(
                "the trace has blocks of several kinds, not all sized: give --model"
            )
        self.has_bytes = has_sizes.pop()
        """Whether the size of the trace's blocks in bytes is known. If it is not, a capacity can be
        given only as a number of blocks.
        """
        self._engines = {kind: _replay_engine(sized[kind]) for kind in kinds}
        # Equal ids name equal blocks only within one recording, and at one size in tokens.
        id_spaces: dict[tuple[int, int], int] = {}
        self._requests = []
        for entry in entries:
            id_space = id_spaces.setdefault(
                (entry.recording, entry.blocks.num_tokens), len(id_spaces)
            )
            request = replay_request(entry, ms_per_token, id_space)
            self._requests.append((request, self._engines[entry.blocks]))
        self.num_recordings = len({entry.recording for entry in entries})
        self.num_requests = len(entries)
        self.num_answers = sum(entry.answer is not None for entry in entries)
        self._num_tokens = sum(map(_num_tokens_needed, entries))

    @property
    def engines(self) -> list[ReplayEngine]:
        """The settings of the simulated engines. There is one engine for each combination of tokens
        per block, bytes per block and bytes per checkpoint that occurs in the trace.
        """
        return sorted(set(self._engines.values()))

    @property
    def block_bytes(self) -> int:
        """The bytes of KV cache in one block of the trace. It is 0 if the trace has blocks of
        several sizes, or if the model has no full-attention layers.
        """
        sizes = {engine.page_bytes for engine in self.engines}
        return sizes.pop() if len(sizes) == 1 else 0

    def check(self, capacity_bytes: int) -> None:
        """Raise `SettingsError` if this capacity would hold more pages than a node can index."""
        min_page_bytes = min(
            engine.page_bytes or engine.checkpoint_bytes for engine in self.engines
        )
        if capacity_bytes // min_page_bytes > MAX_PAGES:
            raise SettingsError(f"a node holds at most {MAX_PAGES:,} blocks")

    def ceiling(self) -> float:
        """Return the hit ratio that unlimited memory would give."""
        return self._future.tokens_hit_without_limit() / max(self._num_tokens, 1)

    def hit_ratio(self, policy: str, capacity_bytes: int, on_request: Callable[[], None]) -> float:
        """Replay the trace from an empty pool, and return its hit ratio.

        Tokens that the engines had in their own caches count neither as hits nor as misses.
        `on_request` is called after each request, to show progress.
        """
        hit = 0.0
        for num_tokens in self._play(policy, capacity_bytes):
            hit += num_tokens
            on_request()
        return hit / max(self._num_tokens, 1)

    @cached_property
    def _future(self) -> FutureAccesses:
        return FutureAccesses(self._requests)

    def _play(self, policy: str, capacity_bytes: int) -> Iterator[float]:
        """Replay the trace with this eviction policy and memory size, and yield for each request
        how many of its tokens hit.
        """
        if policy == OPTIMAL:
            yield from self._future.tokens_hit(capacity_bytes)
            return
        node = SimulatedNode(capacity_bytes, EVICTIONS[policy])
        players = {engine: Replay(node, engine) for engine in self.engines}
        for request, engine in self._requests:
            for player in players.values():
                player.end_requests(request.timestamp)
            player = players[engine]
            before = player.counts.hit_blocks
            player.play(request)
            yield (player.counts.hit_blocks - before) * engine.block_tokens


def _replay_engine(blocks: TraceBlocks) -> ReplayEngine:
    is_sized = blocks.size_bytes or blocks.checkpoint_bytes
    return ReplayEngine(
        blocks.num_tokens,
        page_bytes=rounded(blocks.size_bytes) if is_sized else GRAIN,
        checkpoint_bytes=rounded(blocks.checkpoint_bytes),
        asks_for_all=True,
    )


def _num_tokens_needed(entry: TraceEntry) -> int:
    """Return how many of a prompt's tokens the engine did not have in its own prefix cache, and so
    had to load from the pool or compute.
    """
    size, size_bytes, checkpoint_bytes = entry.blocks
    num_tokens = len(entry.hash_ids) * size
    if size_bytes or checkpoint_bytes:
        # Only `record` writes sizes. It gives no id to a partial last block, but the node's own
        # hit rate counts that block's tokens.
        num_tokens = max(num_tokens, entry.input_length)
    return num_tokens - entry.local_length // size * size


def replay_request(
    entry: TraceEntry, ms_per_token: float = MS_PER_TOKEN, id_space: int = 0
) -> ReplayRequest:
    """Convert a trace's entry into a request that can be replayed."""
    duration_ms = entry.duration_ms
    if duration_ms is None:
        duration_ms = ms_per_token * entry.answer.num_tokens if entry.answer else 0
    return ReplayRequest(
        entry.timestamp,
        entry.input_length,
        entry.hash_ids,
        local_blocks=entry.local_length // entry.blocks.num_tokens,
        output_ids=entry.output_ids,
        id_space=id_space,
        answer=entry.answer,
        duration_ms=duration_ms,
    )
