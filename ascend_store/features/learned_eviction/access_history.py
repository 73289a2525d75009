"""The history of recent requests, whether or not their pages are still in the pool.

A request's pages are split into a few *runs*, each of which is likely to be reused as a whole:
pages that many conversations share, pages that a few share, the conversation's own earlier pages,
and new pages. Every lookup opens new runs, and its pages leave their old ones.

Runs are numbered from 1, and within a request from the tail to the head. The latest `NUM_RUNS` are
kept in ring buffers, at the slot `run & RING_MASK`. A `TagTable` maps each key to its latest run.
"""

from itertools import pairwise
from math import log
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ascend_store.features.learned_eviction.predictor import NO_BAND, ReusePredictor
from ascend_store.features.learned_eviction.turn_features import NUM_FEATURES, Turn
from ascend_store.node.memory.index import Keys, column
from ascend_store.node.tag_table import TagTable
from ascend_store.protocol.eviction_scores import (
    AGE_BAND_EDGES,
    AGE_BAND_OF,
    MAX_AGE,
    NUM_AGE_BANDS,
)

Runs = NDArray[np.int64]

NUM_RUNS = 1 << 16
RING_MASK = NUM_RUNS - 1
WARMUP_LOOKUPS = 64
_NUM_TAGS = 1 << 21
_RUN_BITS = 42
_MAX_SPANS = 64
_BATCH_SIZE = 256
_SUPERSEDED_PENALTY = log(8)
_ENDED_PENALTY = 1e6
_PERIODIC_REPEATS = 2
"""A prompt is periodic after this many repeats. One repeat may be just a P/D decode engine."""
_PERIODIC_MIN_SCORES = np.where(
    np.tri(NUM_AGE_BANDS, k=3, dtype=np.bool_),
    -np.log(AGE_BAND_EDGES[1:, None] + AGE_BAND_EDGES[:-1]),
    -np.inf,
)
"""The minimum log score of a periodic prompt, by the bands of its last gap and of its age.

Such a prompt is assumed to return within three times its last gap, even if the predictor has not
learned that yet. Until then its score is at least 1 / (gap + age).
"""


class ChainSpan(NamedTuple):
    """Consecutive pages of a chain that have the same latest run."""

    run: int
    num_pages: int


class AccessHistory:
    """Forms runs from requests, records their reuse, and trains the predictor on them."""

    def __init__(self) -> None:
        self.now = 0
        """The number of requests so far. This is the clock for all ages and gaps."""
        self.last_run = 0
        self.opened_at: NDArray[np.int64] = column(NUM_RUNS, np.int64)
        self.log_scores = column(NUM_RUNS * NUM_AGE_BANDS, np.float32).reshape(NUM_RUNS, -1)
        """For each run and age band, the predictor's log score as adjusted by `_score_runs`."""
        self._latest_run = TagTable(_NUM_TAGS, tag_mask=-1 << _RUN_BITS)
        self._features = column(NUM_RUNS * NUM_FEATURES, np.float32).reshape(NUM_RUNS, -1)
        self._gaps = column(NUM_RUNS * 2, np.uint8).reshape(NUM_RUNS, -1)
        self._reused_at: NDArray[np.int64] = column(NUM_RUNS, np.int64)
        """The time at which each run was reused, or 0 if it has not been."""
        self._size: NDArray[np.int32] = column(NUM_RUNS, np.int32)
        self._unclaimed: NDArray[np.int32] = column(NUM_RUNS, np.int32)
        """The number of each run's pages that no later request has moved to a newer run."""
        self._num_sharers: NDArray[np.int64] = column(NUM_RUNS, np.int64)
        self._end_keys: Keys = column(NUM_RUNS * 2, np.uint64).reshape(NUM_RUNS, -1)
        """For each run, the first word of the first key and of the last key of its request."""
        self._turns = [Turn()] * NUM_RUNS
        self._predictor = ReusePredictor(NUM_FEATURES)
        self._random = np.random.default_rng(0)

    def find(self, keys: Keys) -> Runs:
        """Return each key's latest run, or 0 for a key that is new or forgotten."""
        runs = self._latest_run.get(keys)
        runs *= (runs > max(self.last_run - NUM_RUNS, 0)) & (runs <= self.last_run)
        return runs

    def assign(self, keys: Keys, runs: Runs | int) -> None:
        """Make these runs the latest runs of the keys."""
        self._latest_run.put(keys, runs)

    def known_spans(self, chain: Keys) -> list[ChainSpan]:
        """Return the spans of a chain's leading pages that the history knows, from the head on.

        A page is never used later than its parent. So a key that the lossy table has forgotten gets
        the run of its descendants.
        """
        runs = np.maximum.accumulate(self.find(chain)[::-1])[::-1]
        cuts = ((runs[:-1] != runs[1:]).nonzero()[0][-_MAX_SPANS:] + 1).tolist()
        bounds = pairwise([0, *cuts, len(runs)])
        return [ChainSpan(run, stop - start) for start, stop in bounds if (run := runs.item(start))]

    def is_awaiting_next_turn(self, run: int) -> bool:
        """Return whether a run belongs to a single conversation that has not reused it yet."""
        return bool(
            self._num_sharers.item(run & RING_MASK) == 1
            and not self._reused_at.item(run & RING_MASK)
        )

    def began_with(self, run: int, key: Keys) -> bool:
        """Return whether the request that opened a run had this key first."""
        return bool(self._end_keys.item(run & RING_MASK, 0) == key.item(0))

    def ended_with(self, run: int, key: Keys) -> bool:
        """Return whether the request that opened a run had this key last."""
        return bool(self._end_keys.item(run & RING_MASK, 1) == key.item(0))

    def record_request(
        self, chain: Keys, known: list[ChainSpan], length: float, checkpoint_pages: float = 0
    ) -> list[ChainSpan]:
        """Advance the clock, open a request's runs, and return them from the head on.

        `known` is the result of `known_spans`. `length` is the prompt's length in pages, which may
        be fractional. If a hit needs a checkpoint, `checkpoint_pages` is the checkpoint's size in
        pages. The caller must `assign` the new runs to the keys.
        """
        self.now += 1
        num_known = sum(num_pages for _, num_pages in known)

        # 1. Decide whether this is the next turn of the request that last used its known pages.
        # An engine may omit from its lookup the leading pages that its own cache has.
        previous, gap, is_next_turn, num_omitted = Turn(), 0, False, 0
        if known:
            last = known[-1].run
            previous, gap = self._turns[last & RING_MASK], self._age(last)
            is_next_turn = previous.is_continued_by(num_known)
            if self.is_awaiting_next_turn(last) and self.ended_with(last, chain[num_known - 1]):
                is_next_turn, num_omitted = True, max(0, int(previous.length) - num_known)

        # 2. Merge neighbouring spans unless the number of sharers drops past a power of two.
        # A part is (pages, sharers, gap since its last use).
        parts: list[tuple[int, int, int]] = []
        for run, num_pages in known:
            num_sharers = self._num_sharers.item(run & RING_MASK) + (not is_next_turn)
            self._claim(run, num_pages, is_next_turn)
            if parts and num_sharers.bit_length() >= parts[-1][1].bit_length():
                merged, num_sharers, _ = parts.pop()
                num_pages += merged
            parts.append((num_pages, num_sharers, self._age(run)))
        shared = sum(num_pages for num_pages, num_sharers, _ in parts if num_sharers > 1)
        turn = Turn(length, shared, length - num_known)
        if is_next_turn:
            turn = previous.next_turn(length + num_omitted, shared, num_known + num_omitted, gap)
        if num_known < len(chain):
            parts.append((len(chain) - num_known, 0, gap if is_next_turn else 0))

        # 3. Open a run for each part, from the tail to the head, and score the runs.
        runs = []
        for num_pages, num_sharers, part_gap in reversed(parts):
            self.last_run += 1
            slot = self.last_run & RING_MASK
            self.opened_at[slot], self._reused_at[slot] = self.now, 0
            self._size[slot] = self._unclaimed[slot] = num_pages
            self._num_sharers[slot] = max(num_sharers, 1)
            self._end_keys[slot] = chain[0, 0], chain[-1, 0]
            self._set_features(slot, turn, num_sharers, part_gap)
            runs.append(ChainSpan(self.last_run, num_pages))
        self._score_runs([run & RING_MASK for run, _ in runs], checkpoint_pages)

        # 4. Train at every lookup at first, and later at every 16th.
        if self.now >= WARMUP_LOOKUPS and not self.now % min(16, 1 + self.now // 1024):
            self._learn()
        return runs[::-1]

    def extend(self, run: int, keys: Keys) -> None:
        """Append to a run the pages that its request has generated."""
        self._size[run & RING_MASK] += len(keys)
        self._unclaimed[run & RING_MASK] += len(keys)
        self._end_keys[run & RING_MASK, 1] = keys[-1, 0]

    def link_to_previous_turn(self, run: int, parent_run: int, parent: Keys) -> bool:
        """Reclassify an apparent first turn as a later turn, and return whether that happened.

        The engine had the prefix in its own cache and left it out of the lookup, but its save names
        the `parent` page. If an earlier request ended at that page, `run` is that request's next
        turn.
        """
        if not (
            0 < parent_run < run
            and self.is_awaiting_next_turn(parent_run)
            and self.ended_with(parent_run, parent)
        ):
            return False
        slot, previous = run & RING_MASK, self._turns[parent_run & RING_MASK]
        gap, num_known = max(1, self._age(parent_run) - self._age(run)), int(previous.length)
        turn = previous.next_turn(
            num_known + self._turns[slot].length, previous.shared, num_known, gap
        )
        self._claim(parent_run, self._size.item(parent_run & RING_MASK), is_next_turn=True)
        self._set_features(slot, turn, 1, gap)
        self._score_runs([slot], 0)
        return True

    def end_conversation(self, chain: Keys, num_shared: int) -> None:
        """Give the lowest score to a chain's unshared runs that begin after `num_shared` pages."""
        for run, num_pages in self.known_spans(chain) if len(chain) else ():
            is_shared, num_shared = num_shared > 0, num_shared - num_pages
            if self.is_awaiting_next_turn(run) and not is_shared:
                self.log_scores[run & RING_MASK] = -_ENDED_PENALTY
                self._size[run & RING_MASK] = 0  # A hinted run is no example to train on.

    def _age(self, run: int) -> int:
        return self.now - self.opened_at.item(run & RING_MASK)

    def _claim(self, run: int, num_pages: int, is_next_turn: bool) -> None:
        """Move pages out of a run. Taking at least half of the remaining pages counts as reuse."""
        slot = run & RING_MASK
        unclaimed = self._unclaimed.item(slot)
        self._unclaimed[slot] = max(0, unclaimed - num_pages)
        if 2 * num_pages >= unclaimed and not self._reused_at.item(slot):
            self._reused_at[slot] = self.now
            if is_next_turn and self._num_sharers.item(slot) == 1:
                # Only an outdated checkpoint or an abandoned branch remains in this run.
                self.log_scores[slot] -= _SUPERSEDED_PENALTY

    def _set_features(self, slot: int, turn: Turn, num_sharers: int, gap: int) -> None:
        mean_gap = round(2**turn.mean_log_gap) if num_sharers <= 1 and turn.number > 1 else 0
        self._turns[slot] = turn
        self._features[slot] = turn.features(self._size.item(slot), num_sharers, gap)
        self._gaps[slot] = [
            AGE_BAND_OF.item(min(age, MAX_AGE)) if age else NO_BAND for age in (gap, mean_gap)
        ]

    def _score_runs(self, slots: list[int], checkpoint_pages: float) -> None:
        """Compute the scores of one request's runs, which are given from the tail to the head.

        A checkpoint takes memory without adding tokens to the hit, so the score is multiplied by
        saved / (saved + checkpoint_pages), where `saved` counts the pages of prefill that a hit
        saves. No run scores lower than a later run of its chain, since the later run depends on it.
        """
        scores = self._predictor.log_scores(
            self._features.take(slots, 0), self._gaps.take(slots, 0)
        )
        for slot, score in zip(slots, scores, strict=True) if checkpoint_pages else ():
            turn, is_shared = self._turns[slot], self._num_sharers.item(slot) > 1
            saved = max(1, turn.shared if is_shared else turn.length - turn.shared)
            score += log(saved / (saved + checkpoint_pages))
        if (
            self._turns[slots[0]].repeats >= _PERIODIC_REPEATS
            and self._gaps.item(slots[0], 0) != NO_BAND
        ):
            scores[0] = np.maximum(scores[0], _PERIODIC_MIN_SCORES[self._gaps.item(slots[0], 0)])
        self.log_scores[slots] = np.maximum.accumulate(scores)

    def _learn(self) -> None:
        """Train the predictor on one batch, sampled in favour of recent runs and long runs.

        A candidate lies u ** 2 of the way back through the history, for a uniform u. The batch is
        drawn from the candidates in proportion to the square root of their size.
        """
        runs_back = self._random.random(4 * _BATCH_SIZE) ** 2 * min(self.last_run, NUM_RUNS)
        slots = (self.last_run - runs_back.astype(np.int64)) & RING_MASK
        cumulative_weight = np.sqrt(self._size.take(slots)).cumsum()
        points = (np.arange(_BATCH_SIZE) + 0.5) * (cumulative_weight[-1] / _BATCH_SIZE)
        slots = slots[cumulative_weight.searchsorted(points)]
        reused_at = self._reused_at.take(slots)
        ages = np.where(reused_at, reused_at, self.now) - self.opened_at.take(slots)
        features, gaps = self._features.take(slots, 0), self._gaps.take(slots, 0)
        self._predictor.learn(features, gaps, np.minimum(ages, MAX_AGE), reused_at > 0)
