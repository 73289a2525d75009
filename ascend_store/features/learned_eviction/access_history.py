"""The history of recent requests, whether or not their pages are still in the pool.

A request's pages are split into a few *runs*, each of which is likely to be reused as a whole:
pages that many conversations share, pages that a few share, the conversation's own earlier pages,
and new pages. Every lookup opens new runs, and its pages leave their old ones.

Runs are numbered from 1, and within a request from the tail to the head. The latest `NUM_RUNS` are
kept in ring buffers, at the slot `run & RING_MASK`. A `TagTable` maps each key to its latest run.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import log
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ascend_store.features.learned_eviction.answer_model import (
    NUM_ANSWER_FEATURES,
    AnswerModel,
    answer_features,
    length_band,
)
from ascend_store.features.learned_eviction.hazard_fit import NO_BAND
from ascend_store.features.learned_eviction.predictor import ReusePredictor, log_scores
from ascend_store.features.learned_eviction.turn_features import NUM_FEATURES, Turn
from ascend_store.node.memory.index import Keys, column
from ascend_store.node.tag_table import TagTable
from ascend_store.protocol.answers import Answer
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
_HOLD_OUT_EVERY = 5
_SUPERSEDED_PENALTY = log(8)
_ENDED_PENALTY = 1e6
_PERIODIC_REPEATS = 2
"""A prompt counts as periodic, like a scheduled job's, once the identical prompt has been looked up
again this many times. One repeat is no evidence: it may be the decode engine of a P/D pair.
"""
_PERIODIC_MIN_SCORES = np.where(
    np.tri(NUM_AGE_BANDS, k=3, dtype=np.bool_),
    -np.log(AGE_BAND_EDGES[1:, None] + AGE_BAND_EDGES[:-1]),
    -np.inf,
)
"""A lower bound on the log score of a *periodic* prompt: one that is sent again and again
unchanged. Ages are grouped into ranges called bands. The row is the band of the gap between the
prompt's last two lookups, and the column is the band of the time since the last one.

Such a prompt is assumed to return within three times its last gap, even if the predictor has not
learned that yet. So until it reaches that age, its score is at least 1 / (gap + age).
"""


class ChainSpan(NamedTuple):
    """Consecutive pages of a prompt that were all last used in the same run. `run` is that run's
    number in the `AccessHistory`.
    """

    run: int
    num_pages: int


class AccessHistory:
    """Remembers which pages recent requests used, and trains the reuse predictor on that record.

    It splits each request's pages into *runs*, which are likely to be reused together. It stores a
    score for each run, and the time at which a later request reused the run.
    """

    def __init__(self) -> None:
        self.now = 0
        """The number of requests so far. This is the clock for all ages and gaps."""
        self.last_run = 0
        self.opened_at: NDArray[np.int64] = column(NUM_RUNS, np.int64)
        self.log_scores = column(NUM_RUNS * NUM_AGE_BANDS, np.float32).reshape(NUM_RUNS, -1)
        """The logarithm of the eviction score of each run (row) in each band of ages (column). The
        lowest score is evicted first. Run n has the row `n & RING_MASK`, which `_score_runs` fills.
        """
        self._latest_run = TagTable(_NUM_TAGS, tag_mask=-1 << _RUN_BITS)
        self._features = column(NUM_RUNS * NUM_FEATURES, np.float32).reshape(NUM_RUNS, -1)
        self._gaps = column(NUM_RUNS * 2, np.uint8).reshape(NUM_RUNS, -1)
        self._reused_at: NDArray[np.int64] = column(NUM_RUNS, np.int64)
        """For each run, the value of `now` when a later request reused its pages, or 0 if none
        has.
        """
        self._answered_at: NDArray[np.int64] = column(NUM_RUNS, np.int64)
        """For each run, the value of `now` when its request's answer ended, or 0 if no engine has
        reported that.
        """
        self._answer_features = column(NUM_RUNS * NUM_ANSWER_FEATURES, np.float32).reshape(
            NUM_RUNS, -1
        )
        self._length_bands: NDArray[np.uint8] = column(NUM_RUNS, np.uint8)
        self._size: NDArray[np.int32] = column(NUM_RUNS, np.int32)
        self._unclaimed: NDArray[np.int32] = column(NUM_RUNS, np.int32)
        """The number of each run's pages that no later request has moved to a newer run."""
        self._num_sharers: NDArray[np.int64] = column(NUM_RUNS, np.int64)
        self._end_keys: Keys = column(NUM_RUNS * 2, np.uint64).reshape(NUM_RUNS, -1)
        """For each run, two values that identify the request which created it: the first 64 bits of
        the key of that request's first page, and the same of its last page.
        """
        self._turns = [Turn()] * NUM_RUNS
        self._predictor = ReusePredictor(NUM_FEATURES)
        self._answer_model = AnswerModel()
        self._random = np.random.default_rng(0)

    def find(self, keys: Keys) -> Runs:
        """For each key, return the number of the run in which its page was last used. The number is
        0 if the history has never seen the key, or has forgotten it.
        """
        runs = self._latest_run.get(keys)
        runs *= (runs > max(self.last_run - NUM_RUNS, 0)) & (runs <= self.last_run)
        return runs

    def assign(self, keys: Keys, runs: Runs | int) -> None:
        """Record that the pages with these keys belong to `runs`, which is either a run number for
        each key or one number for all. `find` returns those numbers from then on.
        """
        self._latest_run.put(keys, runs)

    def known_spans(self, chain: Keys) -> list[ChainSpan]:
        """Return the prefix of a prompt that earlier requests have used, split into spans of pages
        that were last used in the same run. The spans are in the prompt's order.

        A request that uses a page also uses all pages before it. So if the lossy hash table has
        forgotten a key, that page gets the newest run among the pages after it.
        """
        runs = np.maximum.accumulate(self.find(chain)[::-1])[::-1]
        cuts = ((runs[:-1] != runs[1:]).nonzero()[0][-_MAX_SPANS:] + 1).tolist()
        bounds = pairwise([0, *cuts, len(runs)])
        return [ChainSpan(run, stop - start) for start, stop in bounds if (run := runs.item(start))]

    def is_awaiting_next_turn(self, run: int) -> bool:
        """Return whether only one conversation has used this run's pages, and that conversation's
        next turn has not arrived yet.
        """
        return bool(
            self._num_sharers.item(run & RING_MASK) == 1
            and not self._reused_at.item(run & RING_MASK)
        )

    def is_answered(self, run: int) -> bool:
        """Return whether `record_answer` has given this run an answer."""
        return bool(self._answered_at.item(run & RING_MASK))

    def began_with(self, run: int, key: Keys) -> bool:
        """Return whether `key` is the key of the first page in the request that created `run`."""
        return bool(self._end_keys.item(run & RING_MASK, 0) == key.item(0))

    def ended_with(self, run: int, key: Keys) -> bool:
        """Return whether `key` is the key of the last page, generated pages included, of the
        request that created `run`.
        """
        return bool(self._end_keys.item(run & RING_MASK, 1) == key.item(0))

    def record_request(
        self,
        chain: Keys,
        known: list[ChainSpan],
        length: float,
        checkpoint_pages: float = 0,
        num_tokens: int = 0,
    ) -> list[ChainSpan]:
        """Record a request whose pages have the keys `chain`. Split those pages into new runs,
        score the runs, and return them in the prompt's order. This advances `now`, and may train
        the predictor.

        `known` is the result of `known_spans`. `length` is the prompt's length in pages, which may
        be fractional, and `num_tokens` its exact length if that is known. If a hit needs a
        checkpoint, `checkpoint_pages` is the checkpoint's size in pages. The caller must `assign`
        the new runs to the keys.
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
        turn = Turn(length, shared, length - num_known, num_tokens=num_tokens)
        if is_next_turn:
            turn = previous.next_turn(
                length + num_omitted, shared, num_known + num_omitted, gap, num_tokens
            )
        if num_known < len(chain):
            parts.append((len(chain) - num_known, 0, gap if is_next_turn else 0))

        # 3. Open a run for each part, from the tail to the head, and score the runs.
        runs = []
        for num_pages, num_sharers, part_gap in reversed(parts):
            self.last_run += 1
            slot = self.last_run & RING_MASK
            self.opened_at[slot], self._reused_at[slot], self._answered_at[slot] = self.now, 0, 0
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

    def record_answer(self, runs: Sequence[int], answer: Answer, checkpoint_pages: float) -> None:
        """Record the answer of the request for which `record_request` opened `runs`, and score them
        again with that knowledge.

        An answer says nothing about pages that other conversations share. It is ignored if the
        conversation's next turn has come already, or if a hint has ended the conversation.
        """
        if min(runs) <= self.last_run - NUM_RUNS:
            return
        slots = [run & RING_MASK for run in reversed(runs)]
        own = [slot for slot in slots if self._num_sharers.item(slot) == 1]
        if not own or any(self._reused_at.item(slot) or not self._size.item(slot) for slot in own):
            return
        self._answered_at[own], self._length_bands[own] = self.now, length_band(answer)
        self._answer_features[own] = answer_features(answer, self._age(runs[0]))
        self._score_runs(slots, checkpoint_pages)

    def extend(self, run: int, keys: Keys) -> None:
        """Add a request's generated pages, which have these keys, to the size of the request's
        `run`, and record the last of them as the request's last page.
        """
        self._size[run & RING_MASK] += len(keys)
        self._unclaimed[run & RING_MASK] += len(keys)
        self._end_keys[run & RING_MASK, 1] = keys[-1, 0]

    def link_to_previous_turn(self, run: int, parent_run: int, parent: Keys) -> bool:
        """Check whether the request that created `run`, which looked like a conversation's first
        turn, is really a later turn. If so, score the run again as a later turn, and return True.

        A later turn looks like a first one if the engine had the prefix in its own cache and left
        it out of the lookup. The request's save still names the preceding page: its key is
        `parent`, and it belongs to `parent_run`. If an earlier request ended at that page, this
        request is its next turn.
        """
        if not (
            0 < parent_run < run
            and self.is_awaiting_next_turn(parent_run)
            and self.ended_with(parent_run, parent)
        ):
            return False
        slot, previous = run & RING_MASK, self._turns[parent_run & RING_MASK]
        gap, num_known = max(1, self._age(parent_run) - self._age(run)), int(previous.length)
        own = self._turns[slot]
        turn = previous.next_turn(
            num_known + own.length, previous.shared, num_known, gap, own.num_tokens
        )
        self._claim(parent_run, self._size.item(parent_run & RING_MASK), is_next_turn=True)
        self._set_features(slot, turn, 1, gap)
        self._score_runs([slot], 0)
        return True

    def end_conversation(self, chain: Keys, num_shared: int) -> None:
        """Make the pages of a finished conversation the first to be evicted, by giving their runs
        the lowest score.

        `chain` has the keys of the conversation's pages. A run keeps its score if other
        conversations use it too, or if it begins within the first `num_shared` pages.
        """
        for run, num_pages in self.known_spans(chain) if len(chain) else ():
            is_shared, num_shared = num_shared > 0, num_shared - num_pages
            if self.is_awaiting_next_turn(run) and not is_shared:
                self.log_scores[run & RING_MASK] = -_ENDED_PENALTY
                # A size of 0 keeps the run out of training, since a hint and not the predictor has
                # set its score.
                self._size[run & RING_MASK] = 0

    def _age(self, run: int) -> int:
        return self.now - self.opened_at.item(run & RING_MASK)

    def _claim(self, run: int, num_pages: int, is_next_turn: bool) -> None:
        """Record that the current request has used `num_pages` pages of an earlier run, which
        thereby leave that run.

        If they are at least half of the pages that the run had left, the run is marked as reused.
        That mark is the label on which the predictor trains.
        """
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
        """Compute the eviction scores of one request's runs, and store them in `log_scores`.
        `slots` has the runs' rows in that table, ordered from the end of the prompt to its start.

        If a hit needs a checkpoint, `checkpoint_pages` is its size in pages. A checkpoint takes
        memory without adding tokens to the hit, so the score is multiplied by saved / (saved +
        checkpoint_pages), where `saved` counts the pages of prefill that a hit saves. No run scores
        lower than a run that follows it in the prompt, since that one cannot hit without it.
        """
        log_hazards = self._predictor.log_hazards(
            self._features.take(slots, 0), self._gaps.take(slots, 0)
        )
        if self._answered_at.item(slots[0]):  # The runs of one request have the same answer.
            log_hazards[self._answered_at.take(slots) > 0] += self._answer_model.corrections(
                self._answer_features[slots[:1]], self._length_bands[slots[:1]]
            )
        scores = log_scores(log_hazards)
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
        """Train the reuse predictor for one step, on `_BATCH_SIZE` past runs that are drawn at
        random.

        The runs are drawn in two stages:

        1. Draw four times as many candidates as needed, in favour of recent runs. Each candidate is
        found by taking a uniform random number u between 0 and 1, and counting back u ** 2 * N runs
        from the newest, where N is the number of runs in the history. Half of the candidates are
        thus in the newest quarter of the history.

        2. Draw the batch from those candidates, in favour of long runs. A candidate's chance is
        proportional to the square root of its number of pages.

        Each run is labelled with whether it has been reused, and with its age at that reuse or, if
        there was none, its current age.

        The runs whose answer is known also train the `AnswerModel`.
        """
        runs_back = self._random.random(4 * _BATCH_SIZE) ** 2 * min(self.last_run, NUM_RUNS)
        slots = (self.last_run - runs_back.astype(np.int64)) & RING_MASK
        cumulative_weight = np.sqrt(self._size.take(slots)).cumsum()
        points = (np.arange(_BATCH_SIZE) + 0.5) * (cumulative_weight[-1] / _BATCH_SIZE)
        slots = slots[cumulative_weight.searchsorted(points)]
        reused_at = self._reused_at.take(slots)
        opened_at, answered_at = self.opened_at.take(slots), self._answered_at.take(slots)
        ages = np.minimum(np.where(reused_at, reused_at, self.now) - opened_at, MAX_AGE)
        features, gaps = self._features.take(slots, 0), self._gaps.take(slots, 0)
        log_hazards = self._predictor.learn(features, gaps, ages, reused_at > 0)
        if len(answered := answered_at.nonzero()[0]):
            self._answer_model.learn(
                log_hazards[answered],
                self._answer_features[slots[answered]],
                self._length_bands[slots[answered]],
                answer_ages=np.minimum(answered_at - opened_at, MAX_AGE)[answered],
                ages=ages[answered],
                reused=reused_at[answered] > 0,
                is_held_out=opened_at[answered] % _HOLD_OUT_EVERY == 0,
            )
