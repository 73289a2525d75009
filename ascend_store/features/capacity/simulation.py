"""A trace's hit ratio, by policy and by size."""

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


class Simulation:
    def __init__(self, entries: Sequence[TraceEntry], model: ModelSize | None = None) -> None:
        """A model's sizes take the place of those that the trace has."""
        kinds = {entry.blocks for entry in entries}
        sized = {kind: model.blocks(kind.num_tokens) if model else kind for kind in kinds}
        told = {bool(kind.size_bytes or kind.checkpoint_bytes) for kind in sized.values()}
        if len(told) > 1 or (told == {False} and len(kinds) > 1):
            raise SettingsError(
                "the trace has blocks of several kinds, not all sized: give --model"
            )
        self.has_bytes = told.pop()
        self._engines = {kind: _engine(sized[kind]) for kind in kinds}
        # Equal ids name equal blocks only within one recording, and at one size in tokens.
        spaces: dict[tuple[int, int], int] = {}
        self._requests = []
        for entry in entries:
            space = spaces.setdefault((entry.recording, entry.blocks.num_tokens), len(spaces))
            self._requests.append((_request(entry, space), self._engines[entry.blocks]))
        self.num_recordings = len({entry.recording for entry in entries})
        self.num_requests = len(entries)
        self._num_tokens = sum(map(_num_lacked, entries))

    @property
    def engines(self) -> list[ReplayEngine]:
        return sorted(set(self._engines.values()))

    @property
    def block_bytes(self) -> int:
        """0 if blocks differ in size, or the model keeps none."""
        sizes = {engine.page_bytes for engine in self.engines}
        return sizes.pop() if len(sizes) == 1 else 0

    def check(self, capacity_bytes: int) -> None:
        least = min(engine.page_bytes or engine.checkpoint_bytes for engine in self.engines)
        if capacity_bytes // least > MAX_PAGES:
            raise SettingsError(f"a node holds at most {MAX_PAGES:,} blocks")

    def ceiling(self) -> float:
        """The hit ratio with no limit."""
        return self._future.tokens_hit_without_limit() / max(self._num_tokens, 1)

    def hit_ratio(self, policy: str, capacity_bytes: int, on_request: Callable[[], None]) -> float:
        """From a cold start, of the blocks that the engines lacked."""
        hit = 0.0
        for num_tokens in self._play(policy, capacity_bytes):
            hit += num_tokens
            on_request()
        return hit / max(self._num_tokens, 1)

    @cached_property
    def _future(self) -> FutureAccesses:
        return FutureAccesses(self._requests)

    def _play(self, policy: str, capacity_bytes: int) -> Iterator[float]:
        if policy == OPTIMAL:
            yield from self._future.tokens_hit(capacity_bytes)
            return
        node = SimulatedNode(capacity_bytes, EVICTIONS[policy])
        players = {engine: Replay(node, engine) for engine in self.engines}
        for request, engine in self._requests:
            player = players[engine]
            before = player.tally.hit_blocks
            player.play(request)
            yield (player.tally.hit_blocks - before) * engine.block_tokens


def _engine(blocks: TraceBlocks) -> ReplayEngine:
    is_sized = blocks.size_bytes or blocks.checkpoint_bytes
    return ReplayEngine(
        blocks.num_tokens,
        page_bytes=rounded(blocks.size_bytes) if is_sized else GRAIN,
        checkpoint_bytes=rounded(blocks.checkpoint_bytes),
        asks_for_all=True,
    )


def _num_lacked(entry: TraceEntry) -> int:
    """A recording has no id for a partial block, whose tokens the node's hit rate counts too."""
    size, size_bytes, checkpoint_bytes = entry.blocks
    partial = entry.input_length if size_bytes or checkpoint_bytes else 0
    return max(len(entry.hash_ids) * size, partial) - entry.local_length // size * size


def _request(entry: TraceEntry, id_space: int) -> ReplayRequest:
    return ReplayRequest(
        entry.timestamp,
        entry.input_length,
        entry.hash_ids,
        local_blocks=entry.local_length // entry.blocks.num_tokens,
        output_ids=entry.output_ids,
        id_space=id_space,
    )
