"""Computes Belady's optimum: the most that any eviction policy could hit if it knew the future."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ascend_store.features.capacity.replay import (
    ReplayEngine,
    ReplayRequest,
    page_keys,
    with_output,
)


class FutureAccesses:
    """Knows, for each access to a block in a trace, when a later request next needs that block.

    The blocks of all requests are laid end to end, and a *position* is an index into that list:

        position     0 1 2 | 3 4 5 | 6 7
        block        a b c | a b d | a e      three requests
        _next_use    3 4 8 | 6 8 8 | 8 8      8, the length, means never

    A block that the engine had in its own cache, or that it generated, is stored but is not a use.
    Checkpoints take no memory here, so for a hybrid model no real policy can reach this bound.
    """

    def __init__(self, requests: Sequence[tuple[ReplayRequest, ReplayEngine]]) -> None:
        chains = [page_keys(with_output(*each), each[1])[:, 0].copy() for each in requests]
        lengths = list(map(len, chains))
        self._request_ends = np.cumsum(lengths)
        self._page_bytes = np.array([engine.page_bytes for _, engine in requests])
        self._block_tokens = np.array([engine.block_tokens for _, engine in requests])
        block_keys = np.concatenate(chains)
        is_needed = np.zeros(len(block_keys), np.bool_)
        for (request, engine), start in zip(requests, self._request_ends - lengths, strict=True):
            num_prompt_blocks = request.input_length // engine.block_tokens
            is_needed[start + request.local_blocks : start + num_prompt_blocks] = True

        # A stable sort puts all accesses to one block side by side, in the order of time. A running
        # minimum from the right then finds, for each access, the next one that is needed.
        order = block_keys.argsort(kind="stable")
        block_keys, never = block_keys[order], len(block_keys)
        needed_at = np.where(is_needed[order], np.arange(never), never)
        next_needed = np.append(np.minimum.accumulate(needed_at[::-1])[::-1], never)[1:]
        is_same = (next_needed < never) & (block_keys.take(next_needed, mode="clip") == block_keys)
        self._next_use: NDArray[np.int64] = np.empty(never, np.int64)
        self._next_use[order] = np.where(is_same, order.take(next_needed, mode="clip"), never)

    def tokens_hit_without_limit(self) -> int:
        """Return the total tokens that a cache of unlimited size would hit."""
        is_hit = np.zeros(len(self._next_use) + 1, np.bool_)
        is_hit[self._next_use] = True
        hits = np.append(0, is_hit[:-1].cumsum())[self._request_ends]
        return int(np.diff(hits, prepend=0) @ self._block_tokens)

    def tokens_hit(self, capacity_bytes: int) -> Iterator[int]:
        """For each request in turn, yield how many tokens it hits in a cache of `capacity_bytes`
        that always evicts the block whose next use is furthest away.

        The cache is represented by the sorted positions, in the list of all accesses, at which its
        blocks are next needed. A request hits the entries that lie before the position of the
        request's end. Eviction cuts off the largest positions.
        """
        cache, start = self._next_use[:0], 0
        min_page_bytes, max_page_bytes = self._page_bytes.min(), self._page_bytes.max()
        for stop, block_tokens in zip(self._request_ends.tolist(), self._block_tokens, strict=True):
            num_hit = int(cache.searchsorted(stop))
            yield num_hit * int(block_tokens)
            next_uses = np.sort(self._next_use[start:stop])
            cache, start = cache[num_hit:], stop
            next_uses = next_uses[: next_uses.searchsorted(len(self._next_use))]
            insert_at = cache.searchsorted(next_uses)
            is_absent = insert_at == cache.searchsorted(next_uses, "right")
            cache = np.insert(cache, insert_at[is_absent], next_uses[is_absent])
            if min_page_bytes < max_page_bytes:
                sizes = self._page_bytes.take(self._request_ends.searchsorted(cache, "right"))
                cache = cache[sizes.cumsum() <= capacity_bytes]
            elif max_page_bytes:
                cache = cache[: capacity_bytes // max_page_bytes]
