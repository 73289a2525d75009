"""What the memory would have hit at other sizes. A state machine.

A policy that evicts the page of least worth holds, at any size, the pages of most worth that fit.
So a page is a hit wherever there is room for it and for all that is worth more: its *depth*. One
depth answers for every size, and worths come from the node's own policy, which knows no size.

Shadow copies of the policy would each cost as much as the policy. On a sample of conversations
they would be cheap, but a pool may hold only a few dozen. So every request counts, a few of its
pages stand for the others, and the work is done in batches.
"""

from bisect import bisect_left
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.pages import KEY_BYTES, MEMORY_FACTORS
from ascend_store.node.eviction import PredictedScores
from ascend_store.node.memory.index import column
from ascend_store.node.tag_table import TagTable
from ascend_store.protocol.eviction_scores import AGE_BAND_OF, LRU_LOG_SCORES, NUM_AGE_BANDS
from ascend_store.protocol.wire import MAX_KEYS

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

_SPACING = 16
_BOUNDS = [0]
while _BOUNDS[-1] < 2 * MAX_KEYS:
    _BOUNDS.append(_BOUNDS[-1] + 1 + _BOUNDS[-1] // _SPACING)
_WIDTHS, _STOPS = np.diff(_BOUNDS), np.array(_BOUNDS[1:], np.float64)
_SAMPLED = np.array(_BOUNDS[:-1]) + _WIDTHS // 2
"""The positions in a chain whose pages stand for those around them. Sampling by hash would take
or leave a prefix that every request has, and with it a large share of the hits."""
_POSITIONS: list[int] = _SAMPLED.tolist()

_SLOT_BITS, _RUN_BITS = 21, 40
_NUM_RUNS, _MAX_LIVE = 1 << 18, 1 << 15
_CELLS = 1 << 15
"""Of runs by moments, in one batch. A small pool changes fast, and gets more moments."""
_STEPS, _NUM_LEVELS = 16, 384
"""Levels of worth, from the best: so many to a factor of e, and in all."""
_PLAIN_LEVEL = (-_STEPS * LRU_LOG_SCORES).astype(np.float32)
_NO_WORTHS = np.zeros((1, NUM_AGE_BANDS), np.float32)


class PageSizes(NamedTuple):
    page_tokens: int
    page_bytes: int
    checkpoint_bytes: int


class PageAccess(NamedTuple):
    """Pages that a request has asked for or, from a later `start`, has generated."""

    keys: bytes
    keys_per_page: int
    start: int
    stop: int
    sizes: PageSizes
    prospects: PredictedScores | None

    @property
    def is_sampled(self) -> bool:
        return bisect_left(_POSITIONS, self.start) < bisect_left(_POSITIONS, self.stop)


class _Claims(NamedTuple):
    """Stretches of pages that were used again, and checkpoints that were met."""

    use: Ints
    run: Ints
    num_tokens: Floats
    """That it saves."""
    size_bytes: Floats
    """That leave the run."""
    is_checkpoint: Flags

    def hits(self, shares: Floats, num_uses: int) -> Floats:
        """Pages add up, and of checkpoints only the last counts."""
        tokens, hits, at = shares * self.num_tokens, np.zeros(num_uses), self.is_checkpoint
        np.maximum.at(hits, self.use[at], tokens[at])
        return hits + np.bincount(self.use, tokens * ~at, num_uses)


class HitRateEstimator:
    """A *run* is those of one use's pages to which the policy gives the same worth."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacities = capacity_bytes * np.array(MEMORY_FACTORS)
        self._now, self._num_runs = 0, 1
        self._latest = TagTable(1 << _SLOT_BITS, tag_mask=-1 << _RUN_BITS)
        """By a key's first bits, its last bits and its latest run."""
        self._checkpoints = TagTable(1 << _SLOT_BITS, tag_mask=-1 << _RUN_BITS)
        """The same, for the checkpoint after that page."""
        self._levels = column(_NUM_RUNS * NUM_AGE_BANDS, np.int16).reshape(_NUM_RUNS, -1)
        self._born: Ints = column(_NUM_RUNS, np.int64)
        self._live: Ints = np.empty(0, np.int64)
        """The runs that the largest memory may still hold, in order."""
        self._held: Floats = np.empty(0)

    def play(self, uses: list[PageAccess]) -> Floats:
        """For each, the tokens hit at each of `MEMORY_FACTORS`, and then with no limit."""
        words, use, sample = _samples(uses)
        starts, stops, page_tokens, page_bytes, checkpoint_bytes = np.array(
            [(each.start, each.stop, *each.sizes) for each in uses]
        ).T
        times = self._now + np.cumsum(starts == 0)
        first = self._num_runs
        lengths, trust = self._open(uses, times)
        offsets = np.cumsum(stops - starts) - stops
        run = np.cumsum(lengths).searchsorted(_SAMPLED.take(sample) + offsets.take(use), "right")
        before = self._swap(words, run + first, use)

        # Samples that came from one run and went to one run are one stretch.
        is_first = np.ones(len(run), np.bool_)
        is_first[1:] = (run[1:] != run[:-1]) | (before[1:] != before[:-1])
        at = is_first.nonzero()[0]
        num_pages = np.add.reduceat(_WIDTHS.take(sample), at).astype(np.float64)
        born = np.zeros(len(lengths))
        np.add.at(born, run.take(at), num_pages * page_bytes.take(use.take(at)))
        is_old = before.take(at) > 0
        at, num_pages = at[is_old], num_pages[is_old]
        by = use.take(at)
        tokens = num_pages * (page_tokens * (checkpoint_bytes == 0)).take(by)
        claims = _Claims(by, before.take(at), tokens, num_pages * page_bytes.take(by), at < 0)

        if checkpoint_bytes.any():
            sizes = checkpoint_bytes.take(use).astype(np.float64)
            met, is_saved = self._meet(words, run + first, before, use, sizes > 0, trust > 0)
            np.add.at(born, run[is_saved], sizes[is_saved])
            at = met.nonzero()[0]
            tokens = _STOPS.take(sample.take(at)) * page_tokens.take(use.take(at))
            more = use.take(at), met.take(at), tokens, (sizes * is_saved).take(at), at >= 0
            claims = _Claims._make(map(np.concatenate, zip(claims, more, strict=True)))
        shares = self._shares(claims, times, born, trust)
        self._now = times.item(-1)
        return np.stack([claims.hits(each, len(uses)) for each in (*shares, np.ones(1))], 1)

    def _open(self, uses: list[PageAccess], times: Ints) -> tuple[list[int], float]:
        """Number the new runs. Gives their lengths, and the policy's trust in their worths."""
        told = [use.prospects or ((use.stop - use.start,), _NO_WORTHS, 0.0) for use in uses]
        lengths, worths, trusts = zip(*told, strict=True)
        # What has once been worth little was evicted then, whatever it would be worth now.
        levels = np.maximum.accumulate(-_STEPS * np.concatenate(worths), 1).clip(0, _NUM_LEVELS)
        slots = np.arange(self._num_runs, self._num_runs + len(levels)) % _NUM_RUNS
        self._levels[slots] = levels
        self._born[slots] = times.repeat([len(each) for each in lengths])
        self._num_runs += len(slots)
        return list(chain.from_iterable(lengths)), sum(trusts) / len(trusts)

    def _swap(self, words: Ints, runs: Ints, use: Ints) -> Ints:
        """Note each key's run, and give the one before it, or 0."""
        slots, tags = self._latest.locate_words(words)
        in_order = np.sort(slots << 32 | np.arange(len(words)))
        slots, order = in_order >> 32, in_order & 0xFFFFFFFF
        entries = (tags | runs).take(order)
        old, is_repeat = self._latest.entries.take(slots), slots[1:] == slots[:-1]
        old[1:] = np.where(is_repeat, entries[:-1], old[1:])
        self._latest.entries.put(slots, entries)
        before = np.empty_like(words)
        before[order] = self._latest.values_of(old, entries)
        # Another key may have taken a page's slot. If its child is known, so was it.
        for _ in range(2):
            lost = ((before[:-1] == 0) & (before[1:] != 0) & (use[:-1] == use[1:])).nonzero()[0]
            before[lost] = before[lost + 1]
        return before

    def _meet(
        self, words: Ints, runs: Ints, before: Ints, use: Ints, is_hybrid: Flags, is_learned: bool
    ) -> tuple[Ints, Flags]:
        """For each sample, the run of the checkpoint that it finds or 0, and whether it saves one.

        They are saved at a use's end, and where it parts from all earlier ones.
        """
        is_end = (np.diff(use, append=-1) != 0) & is_hybrid
        is_fork = (before > 0) & np.append(before[1:] == 0, False) & is_hybrid & ~is_end
        ended = self._swap_checkpoints(words, runs, is_end)
        if is_learned:  # it does not renew the checkpoint of the turn before
            is_fork &= ended != before
        forked = self._swap_checkpoints(words ^ 1, runs, is_fork)
        return np.maximum(ended, forked) * is_hybrid, is_end | is_fork

    def _swap_checkpoints(self, words: Ints, runs: Ints, is_saved: Flags) -> Ints:
        """As `_swap`, but only some are noted."""
        slots, tags = self._checkpoints.locate_words(words)
        entries = tags | runs
        places = slots << 32 | np.arange(len(words))
        saved = np.append(-1, np.sort(places[is_saved]))
        last = saved.take(saved.searchsorted(places) - 1)
        in_batch = entries.take(last & 0xFFFFFFFF, mode="clip")
        old = np.where(last >> 32 == slots, in_batch, self._checkpoints.entries.take(slots))
        self._checkpoints.entries.put(slots[is_saved], entries[is_saved])
        return self._checkpoints.values_of(old, entries)

    def _shares(self, claims: _Claims, times: Ints, born: Floats, trust: float) -> Floats:
        """By factor, how much of each claim is a hit. It is judged at the last moment before it."""
        num_old, num_ticks = len(self._live), times.item(-1) - self._now
        runs = np.concatenate([self._live, np.arange(self._num_runs - len(born), self._num_runs)])
        if not len(runs):
            return np.zeros((len(MEMORY_FACTORS), len(claims.run)))
        step = max(1, -(-num_ticks // max(1, _CELLS // len(runs))))
        moments = np.minimum(self._now + step * np.arange(-(-num_ticks // step) + 1), times[-1])
        at = runs.searchsorted(claims.run)
        is_live, claimed_at = runs.take(at) == claims.run, times.take(claims.use)
        births = self._born.take(runs % _NUM_RUNS)

        held = np.zeros((len(moments), len(runs)))
        held[0, :num_old] = self._held
        held[moments.searchsorted(births[num_old:]), np.arange(num_old, len(runs))] = born
        after = moments.searchsorted(claimed_at)
        np.subtract.at(held.ravel(), after * len(runs) + at, claims.size_bytes * is_live)
        for earlier, later in pairwise(held):  # quicker than cumsum
            later += earlier
        np.maximum(held, 0, out=held)
        moment, ages = np.maximum(after - 1, 0), claimed_at - births.take(at)

        def judge(trust: float) -> tuple[Floats, Ints, Floats]:
            """Also gives each run's last level, and the bytes at better ones."""
            levels = self._level(runs, moments[:, None] - births, trust)
            cells = levels + _NUM_LEVELS * np.arange(len(moments))[:, None]
            at_level = np.bincount(cells.ravel(), held.ravel(), len(moments) * _NUM_LEVELS)
            at_level = at_level.reshape(len(moments), -1)
            above, level = at_level.cumsum(1) - at_level, self._level(claims.run, ages, trust)
            own = held[moment, at] * (1 + np.sign(level - levels[moment, at])) / 2
            depths = above[moment, level] + at_level[moment, level] / 2 - own
            room = self._capacities[:, None] - depths
            shares = (room / np.maximum(claims.size_bytes, 1)).clip(0, 1)
            # A checkpoint is the first of its run to go.
            shares = np.where(claims.is_checkpoint, room >= held[moment, at], shares)
            return shares * is_live, levels[-1], above[-1].take(levels[-1])

        shares, levels, above = judge(trust)
        if 0 < trust < 1:
            # The policy has fallen back on LRU at this size. With less room its forecast may win.
            trusting = judge(1)[0][0]
            if claims.hits(trusting, len(times)).sum() > claims.hits(shares[0], len(times)).sum():
                shares[0] = trusting

        kept = (above < 1.25 * self._capacities[-1]) & (held[-1] > 0)
        kept = (kept & (runs > self._num_runs - _NUM_RUNS // 2)).nonzero()[0]
        if len(kept) > _MAX_LIVE:
            kept = np.sort(kept.take(levels.take(kept).argpartition(_MAX_LIVE)[:_MAX_LIVE]))
        self._live, self._held = runs.take(kept), held[-1].take(kept)
        return shares

    def _level(self, runs: Ints, ages: Ints, trust: float) -> Ints:
        levels: Any = np.float32(1 - trust) * _PLAIN_LEVEL.take(ages, mode="clip")
        if trust:
            cells = runs % _NUM_RUNS * NUM_AGE_BANDS + AGE_BAND_OF.take(ages, mode="clip")
            levels += np.float32(trust) * self._levels.take(cells)
        whole: Ints = np.minimum(levels, _NUM_LEVELS - 1).astype(np.int64)
        return whole


def _samples(uses: list[PageAccess]) -> tuple[Ints, Ints, Ints]:
    """Of each sampled page: its key's first word, its use, and its place in `_SAMPLED`."""
    words, firsts, counts = [_SAMPLED[:0]], [], []
    for keys, keys_per_page, start, stop, _, _ in uses:
        first, last = bisect_left(_POSITIONS, start), bisect_left(_POSITIONS, stop)
        if first < last:
            stride = KEY_BYTES * keys_per_page
            pages: Ints = np.ndarray(stop - start, np.int64, keys, stride - KEY_BYTES, (stride,))
            words.append(pages[_SAMPLED[first:last] - start if start else _SAMPLED[:last]])
        firsts.append(first)
        counts.append(last - first)
    use = np.arange(len(uses)).repeat(counts)
    shifts = np.cumsum(counts) - counts - firsts
    return np.concatenate(words), use, np.arange(len(use)) - shifts.take(use)
