"""Decides which pages of one request to save, and when."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ascend_store.core.jobs import ABSENT, PageCopy
from ascend_store.core.keys import BlockTable, HashChain
from ascend_store.core.lookup import LookupResult
from ascend_store.core.pages import KEY_BYTES
from ascend_store.core.specs import Kind

_MAX_BATCH_TOKENS = 32768


class SavePolicy(NamedTuple):
    """Which tokens of a request go to the pool."""

    prompt: bool = True
    output: bool = True
    max_tokens: int = 0
    """Only this many leading tokens of a request may be saved. 0 means no limit."""


class SavePlan:
    """Plans one request's saves, from its admission to its end or its preemption.

    Whole prefix pages are saved as they fill. More is saved at each *resume point*, where a later
    request's hit is likely to end: the prompt's end, the turn's end, and a fork. A resume point
    gets a short page if it lies inside a page, and a checkpoint if the model has sliding-window or
    Mamba layers.
    """

    def __init__(
        self,
        chain: HashChain,
        table: BlockTable,
        stored: LookupResult,
        policy: SavePolicy,
        num_prompt_tokens: int,
        start: int,
        fork: int,
        is_awaited: bool = False,
    ) -> None:
        """Plan to save the pages that the lookup result `stored` does not have. `start` is the
        first token that the engine computes.

        `is_awaited` means that a decode engine is waiting for the pages. They are then saved after
        every step, instead of in large batches.
        """
        spec = chain.spec
        self.chain, self._spec, self._table, self._stored = chain, spec, table, stored
        self.prompt_end = spec.longest_hit(num_prompt_tokens)
        self._limit = None if policy.output else num_prompt_tokens
        if cap := policy.max_tokens:
            self.prompt_end = min(self.prompt_end, spec.align(cap))
            self._limit, fork = min(self._limit or cap, cap), min(fork, self.prompt_end)
        self._pages_end = 0 if policy.prompt else self._page_start(num_prompt_tokens)
        points = {fork, self.prompt_end} if policy.prompt else set()
        self._points = sorted(point for point in points if point >= max(1, start))
        self._position, self._due = 0, spec.alignment
        self._max_batch = spec.alignment if is_awaited else _MAX_BATCH_TOKENS
        self.referenced_blocks: dict[tuple[int, int], int] = {}
        """Sliding-window and Mamba blocks that the saver has referenced for the request's last
        checkpoint. Maps (group, index in the block table) to the block id.
        """

    def advance(self, num_tokens: int) -> bool:
        """Record that `num_tokens` tokens have their KV, and return whether a save is due."""
        if num_tokens < self._due or (position := self._boundary(num_tokens)) < self._due:
            return False
        self._position = position
        self._due = position + self._spec.alignment
        if position < self.prompt_end:
            # A job for each chunk of a long prefill would cost more than its lookup does.
            points = [point for point in self._points if point > position]
            self._due = min(position + min(position, self._max_batch), self.prompt_end, *points)
        return True

    def end_turn(self, num_tokens: int) -> None:
        """Record that the request has ended with `num_tokens` tokens. If that is beyond the prompt,
        make it a resume point, so that the conversation's next turn can hit up to there.

        `num_tokens` may be less than at the last `advance`: an abort ignores steps in flight.
        """
        self._position = self._boundary(num_tokens)
        if self._position > self.prompt_end:
            self._points.append(self._position)

    def take_pages(self) -> PageCopy | None:
        """Return the copy of the whole prefix pages that have filled since the last call, or None
        if there are none. Leading pages that the pool already has are left out.
        """
        start, stop = self._pages_end, self._page_start(self._position)
        if not self._spec.has_prefix or stop <= start:
            return None
        self._pages_end = stop
        while start < stop and self._has(self._stored.prefix, start + self._spec.page_tokens):
            start += self._spec.page_tokens
        return self.chain.prefix_copy(start, stop, self._table) if start < stop else None

    def take_points(self) -> Iterator[list[PageCopy]]:
        """For each resume point that the request has reached since the last call, yield the copies
        that a hit there still needs: a short page, a checkpoint, both or neither.
        """
        spec, stored = self._spec, self._stored
        while self._points and self._points[0] <= self._position:
            point, runs = self._points.pop(0), []
            if spec.has_prefix and point % spec.page_tokens and not self._has(stored.prefix, point):
                runs.append(self.chain.prefix_copy(self._page_start(point), point, self._table))
            if spec.needs_checkpoint(point) and not self._has(stored.checkpoints, point):
                runs.append(self.chain.checkpoint_copy(point, self._table_with_referenced))
            yield runs

    def unsaved_keys(self) -> bytes:
        """Return the packed keys of the prompt's pages that the pool did not have at the lookup,
        and that `take_pages` and `take_points` have not returned yet.
        """
        spec, scope, keys = self._spec, self.chain.scope, []

        def add(salt: bytes, present: bytes, ends: Iterable[int]) -> None:
            every = self.chain.keys(salt, 0, self.prompt_end, spec.alignment)
            for end in ends:
                if not self._has(present, end):
                    index = end // spec.alignment * KEY_BYTES
                    keys.append(every[index - KEY_BYTES : index])

        if spec.has_prefix:
            page = spec.page_tokens
            whole = range(self._pages_end + page, self.prompt_end + 1, page)
            add(scope.prefix, self._stored.prefix, sorted({*whole, *self._points}))
        if spec.has_checkpoints:
            add(scope.checkpoint, self._stored.checkpoints, self._points)
        return b"".join(keys)

    def blocks_at_risk(self) -> dict[tuple[int, int], int]:
        """Return the sliding-window and Mamba blocks that must be referenced, because the engine
        might free them before the checkpoint at the request's end is saved.

        The result maps (group, index in the block table) to the block id.

        The request's end is not known in advance, so its checkpoint may fall on any multiple of the
        cache's alignment, and the engine frees blocks as they slide out of the window. Only the
        window's oldest blocks are returned, because the others cannot be freed before the request
        has advanced by twice the alignment.
        """
        position, step = self._position, self._spec.alignment
        at_risk: dict[tuple[int, int], int] = {}
        if self._spec.has_checkpoints and position >= self.prompt_end:
            candidate = max(position, self.prompt_end + step)
            for i, group in enumerate(self._spec.groups):
                if group.kind in (Kind.WINDOW, Kind.STATE):
                    start = group.blocks_to_resume(candidate).start
                    safe_from = group.blocks_to_resume(position + 2 * step).start
                    ids = self._table_with_referenced(
                        i, start, min(safe_from, position // group.block_size)
                    )
                    at_risk |= {
                        (i, index): block
                        for index, block in enumerate(ids, start)
                        if block != ABSENT
                    }
        return at_risk

    def _table_with_referenced(self, group: int, start: int, stop: int) -> list[int]:
        ids = self._table(group, start, stop) if start < stop else []
        for (its_group, index), block in self.referenced_blocks.items():
            if its_group == group and start <= index < stop:
                ids[index - start] = block
        return ids

    def _boundary(self, num_tokens: int) -> int:
        return self._spec.align(min(num_tokens, self._limit or num_tokens, self.chain.end))

    def _page_start(self, position: int) -> int:
        return position - position % self._spec.page_tokens

    def _has(self, present: bytes, position: int) -> bool:
        index = position // self._spec.alignment - 1
        return present[index : index + 1] == b"\1"
