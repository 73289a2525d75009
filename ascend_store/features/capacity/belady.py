"""Belady's optimum: the most that a policy could hit if it knew the future."""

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
    """Every block of every request, end to end, and where each is needed next.

    Checkpoints cost nothing here, so for a hybrid model this is a bound that nothing reaches.
    """

    def __init__(self, requests: Sequence[tuple[ReplayRequest, ReplayEngine]]) -> None:
        chains = [page_keys(with_output(*each), each[1])[:, 0].copy() for each in requests]
        lengths = list(map(len, chains))
        self._stops = np.cumsum(lengths)
        self._page_bytes = np.array([engine.page_bytes for _, engine in requests])
        self._block_tokens = np.array([engine.block_tokens for _, engine in requests])
        words = np.concatenate(chains)
        is_needed = np.zeros(len(words), np.bool_)
        for (request, engine), start in zip(requests, self._stops - lengths, strict=True):
            asked = request.input_length // engine.block_tokens
            is_needed[start + request.local_blocks : start + asked] = True

        order = words.argsort(kind="stable")
        words, never = words[order], len(words)
        needs = np.where(is_needed[order], np.arange(never), never)
        following = np.append(np.minimum.accumulate(needs[::-1])[::-1], never)[1:]
        is_same = (following < never) & (words.take(following, mode="clip") == words)
        self._next: NDArray[np.int64] = np.empty(never, np.int64)
        self._next[order] = np.where(is_same, order.take(following, mode="clip"), never)

    def tokens_hit_without_limit(self) -> int:
        is_hit = np.zeros(len(self._next) + 1, np.bool_)
        is_hit[self._next] = True
        hits = np.append(0, is_hit[:-1].cumsum())[self._stops]
        return int(np.diff(hits, prepend=0) @ self._block_tokens)

    def tokens_hit(self, capacity_bytes: int) -> Iterator[int]:
        """By each request. The cache is the sorted places at which its blocks are needed next."""
        cache, start = self._next[:0], 0
        least, most = self._page_bytes.min(), self._page_bytes.max()
        for stop, block_tokens in zip(self._stops.tolist(), self._block_tokens, strict=True):
            num_hit = int(cache.searchsorted(stop))
            yield num_hit * int(block_tokens)
            new = np.sort(self._next[start:stop])
            cache, start = cache[num_hit:], stop
            new = new[: new.searchsorted(len(self._next))]
            at = cache.searchsorted(new)
            is_absent = at == cache.searchsorted(new, "right")
            cache = np.insert(cache, at[is_absent], new[is_absent])
            if least < most:
                sizes = self._page_bytes.take(self._stops.searchsorted(cache, "right"))
                cache = cache[sizes.cumsum() <= capacity_bytes]
            elif most:
                cache = cache[: capacity_bytes // most]
