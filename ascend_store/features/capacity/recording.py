"""Turns what a node tells of its requests into a trace's lines."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

from ascend_store.features.capacity.trace_file import TraceLine
from ascend_store.v1 import admin_pb2 as pb

MAX_DISTINCT_BLOCKS = 8_000_000
_HELD_MS, _MAX_HELD_BLOCKS = 600_000, 4_000_000
"""A line is held for so long, since its request may still be generating."""


class Recording:
    def __init__(self) -> None:
        self.num_requests = 0
        self._ids: dict[int, int] = {}
        self._held: OrderedDict[int, TraceLine] = OrderedDict()
        self._num_held_blocks = 0
        self._start_ms: int | None = None

    @property
    def is_full(self) -> bool:
        return len(self._ids) >= MAX_DISTINCT_BLOCKS

    def add(self, step: pb.RequestStep) -> None:
        if step.HasField("arrive_time"):
            now_ms = step.arrive_time.ToMilliseconds()
            self._start_ms = now_ms if self._start_ms is None else self._start_ms
            self.num_requests += 1
            # Under speculative decoding, a block has no hash until some tokens follow it.
            least = len(step.blocks) * step.block_tokens
            self._held[step.request] = TraceLine(
                max(0, now_ms - self._start_ms),
                min(max(step.num_tokens, least), least + step.block_tokens - 1),
                self._numbered(step.blocks),
                output_length=0,
                block_tokens=step.block_tokens,
                block_bytes=step.block_bytes,
                checkpoint_bytes=step.checkpoint_bytes,
            )
        elif line := self._held.get(step.request):
            line.local_length = min(step.local_tokens or line.local_length, line.input_length)
            # The node may take a part of a later prompt for output. That prompt has come before.
            if step.blocks and step.blocks[0] not in self._ids:
                line.output_ids += self._numbered(step.blocks)
                end = (len(line.hash_ids) + len(line.output_ids)) * (line.block_tokens or 0)
                line.output_length = end - line.input_length

    def take(self, everything: bool = False) -> Iterator[TraceLine]:
        """The lines that are done with, in order."""
        while self._held:
            oldest, newest = next(iter(self._held.values())), next(reversed(self._held.values()))
            is_old = newest.timestamp - oldest.timestamp > _HELD_MS
            if not (everything or is_old or self._num_held_blocks > _MAX_HELD_BLOCKS):
                return
            self._num_held_blocks -= len(oldest.hash_ids) + len(oldest.output_ids)
            yield self._held.popitem(last=False)[1]

    def _numbered(self, blocks: Iterable[int]) -> list[int]:
        """In the order of their first appearance, which tells nothing of their content."""
        ids = [self._ids.setdefault(block, len(self._ids)) for block in blocks]
        self._num_held_blocks += len(ids)
        return ids
