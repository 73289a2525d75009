"""What has been asked for lately, whether or not it is still in the pool.

A request's pages fall into a few *runs* that will share a fate: those that many conversations
share, those that few do, its own conversation's, and the new ones. Runs are numbered from 1 on, the
tail of a chain first, and the latest are kept in a ring. A fixed table gives each key's latest run.
"""

from itertools import pairwise
from math import log
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ascend_store.features.learned_eviction.predictor import NO_BAND, ReusePredictor
from ascend_store.features.learned_eviction.turn_features import NUM_TRAITS, Turn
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
SLOT = NUM_RUNS - 1
FIRST_LESSON = 64
_NUM_TAGS = 1 << 21
_RUN_BITS = 42
_MAX_STRETCHES = 64
_BATCH = 256
_LEFT_BEHIND = log(8)
_FINISHED = 1e6
_HABIT = 2
"""So many repeats of a prompt. One may be a decode engine's, after a prefill engine's."""
_HABITUAL = np.where(
    np.tri(NUM_AGE_BANDS, k=3, dtype=np.bool_),
    -np.log(AGE_BAND_EDGES[1:, None] + AGE_BAND_EDGES[:-1]),
    -np.inf,
)
"""By the bands of its last gap and of its age, the least that such a prompt is worth: it is taken
to come again within three such gaps, however new that is to the forecast.
"""


class ChainSpan(NamedTuple):
    """Pages of a chain whose latest run is the same."""

    run: int
    num_pages: int


class AccessHistory:
    def __init__(self) -> None:
        self.now = 0
        self.last_run = 0
        self.opened_at: NDArray[np.int64] = column(NUM_RUNS, np.int64)
        self.worth = column(NUM_RUNS * NUM_AGE_BANDS, np.float32).reshape(NUM_RUNS, -1)
        """See `ReusePredictor.worth`."""
        self._latest_run = TagTable(_NUM_TAGS, tag_mask=-1 << _RUN_BITS)
        self._traits = column(NUM_RUNS * NUM_TRAITS, np.float32).reshape(NUM_RUNS, -1)
        self._gaps = column(NUM_RUNS * 2, np.uint8).reshape(NUM_RUNS, -1)
        self._reused_at: NDArray[np.int64] = column(NUM_RUNS, np.int64)
        self._size: NDArray[np.int32] = column(NUM_RUNS, np.int32)
        self._unclaimed: NDArray[np.int32] = column(NUM_RUNS, np.int32)
        self._sharers: NDArray[np.int64] = column(NUM_RUNS, np.int64)
        self._ends: Keys = column(NUM_RUNS * 2, np.uint64).reshape(NUM_RUNS, -1)
        """The first words of the first and last key of each run's request."""
        self._turns = [Turn()] * NUM_RUNS
        self._forecast = ReusePredictor(NUM_TRAITS)
        self._random = np.random.default_rng(0)

    def find(self, keys: Keys) -> Runs:
        """0 for a key that is new, or forgotten."""
        runs = self._latest_run.get(keys)
        runs *= (runs > max(self.last_run - NUM_RUNS, 0)) & (runs <= self.last_run)
        return runs

    def note(self, keys: Keys, runs: Runs | int) -> None:
        self._latest_run.put(keys, runs)

    def stretches(self, chain: Keys) -> list[ChainSpan]:
        """Of its leading pages that are known.

        No page was asked for later than its parent, which makes up for entries that others took.
        """
        runs = np.maximum.accumulate(self.find(chain)[::-1])[::-1]
        cuts = ((runs[:-1] != runs[1:]).nonzero()[0][-_MAX_STRETCHES:] + 1).tolist()
        bounds = pairwise([0, *cuts, len(runs)])
        return [ChainSpan(run, stop - start) for start, stop in bounds if (run := runs.item(start))]

    def is_own(self, run: int) -> bool:
        """Whether only one conversation has had it, and has not come back for it yet."""
        return bool(self._sharers.item(run & SLOT) == 1 and not self._reused_at.item(run & SLOT))

    def began_with(self, run: int, key: Keys) -> bool:
        return bool(self._ends.item(run & SLOT, 0) == key.item(0))

    def ended_with(self, run: int, key: Keys) -> bool:
        return bool(self._ends.item(run & SLOT, 1) == key.item(0))

    def visit(
        self, chain: Keys, old: list[ChainSpan], length: float, checkpoint_pages: float = 0
    ) -> list[ChainSpan]:
        """Gives the request's runs. `old` are its `stretches`, and `length` need not be whole.

        If a hit needs a checkpoint, which takes as much memory as so many pages, all that leads up
        to it is worth that much less.
        """
        self.now += 1
        known = sum(num_pages for _, num_pages in old)
        before, gap, follows, hidden = Turn(), 0, False, 0
        if old:
            last = old[-1].run
            before, gap = self._turns[last & SLOT], self._age(last)
            follows = before.is_continued_by(known)
            if self.is_own(last) and self.ended_with(last, chain[known - 1]):
                follows, hidden = True, max(0, int(before.length) - known)
        parts: list[tuple[int, int, int]] = []
        for run, num_pages in old:
            sharers = self._sharers.item(run & SLOT) + (not follows)
            self._claim(run, num_pages, follows)
            if parts and sharers.bit_length() >= parts[-1][1].bit_length():
                merged, sharers, _ = parts.pop()
                num_pages += merged
            parts.append((num_pages, sharers, self._age(run)))
        shared = sum(num_pages for num_pages, sharers, _ in parts if sharers > 1)
        turn = Turn(length, shared, length - known)
        if follows:
            turn = before.followed(length + hidden, shared, known + hidden, gap)
        if known < len(chain):
            parts.append((len(chain) - known, 0, gap * follows))

        runs = []
        for num_pages, sharers, waited in reversed(parts):
            self.last_run += 1
            slot = self.last_run & SLOT
            self.opened_at[slot], self._reused_at[slot] = self.now, 0
            self._size[slot] = self._unclaimed[slot] = num_pages
            self._sharers[slot], self._ends[slot] = max(sharers, 1), (chain[0, 0], chain[-1, 0])
            self._describe(slot, turn, sharers, waited)
            runs.append(ChainSpan(self.last_run, num_pages))
        self._score([run & SLOT for run, _ in runs], checkpoint_pages)
        # There is most to learn at first.
        if self.now >= FIRST_LESSON and not self.now % min(16, 1 + self.now // 1024):
            self._learn()
        return runs[::-1]

    def extend(self, run: int, keys: Keys) -> None:
        """With pages that its request has generated."""
        self._size[run & SLOT] += len(keys)
        self._unclaimed[run & SLOT] += len(keys)
        self._ends[run & SLOT, 1] = keys[-1, 0]

    def graft(self, run: int, onto: int, parent: Keys) -> bool:
        """What seemed a first turn has a parent, which the engine held and so did not ask for.

        If another request ended there, this is its next turn.
        """
        if not (0 < onto < run and self.is_own(onto) and self.ended_with(onto, parent)):
            return False
        slot, before = run & SLOT, self._turns[onto & SLOT]
        gap, known = max(1, self._age(onto) - self._age(run)), int(before.length)
        turn = before.followed(known + self._turns[slot].length, before.shared, known, gap)
        self._claim(onto, self._size.item(onto & SLOT), follows=True)
        self._describe(slot, turn, 1, gap)
        self._score([slot], 0)
        return True

    def finish(self, chain: Keys, num_shared: int) -> None:
        for run, num_pages in self.stretches(chain) if len(chain) else ():
            is_shared, num_shared = num_shared > 0, num_shared - num_pages
            if self.is_own(run) and not is_shared:
                self.worth[run & SLOT] = -_FINISHED
                self._size[run & SLOT] = 0  # it has nothing to teach about runs without the hint

    def _age(self, run: int) -> int:
        return self.now - self.opened_at.item(run & SLOT)

    def _claim(self, run: int, num_pages: int, follows: bool) -> None:
        """A run counts as reused when a request has at least half of what remains of it."""
        slot = run & SLOT
        unclaimed = self._unclaimed.item(slot)
        self._unclaimed[slot] = max(0, unclaimed - num_pages)
        if 2 * num_pages >= unclaimed and not self._reused_at.item(slot):
            self._reused_at[slot] = self.now
            if follows and self._sharers.item(slot) == 1:
                self.worth[slot] -= _LEFT_BEHIND  # what stays in it: a checkpoint, or a dead end

    def _describe(self, slot: int, turn: Turn, sharers: int, gap: int) -> None:
        pace = round(2**turn.pace) if sharers <= 1 and turn.number > 1 else 0
        self._turns[slot] = turn
        self._traits[slot] = turn.traits(self._size.item(slot), sharers, gap)
        self._gaps[slot] = [
            AGE_BAND_OF.item(min(age, MAX_AGE)) if age else NO_BAND for age in (gap, pace)
        ]

    def _score(self, slots: list[int], checkpoint_pages: float) -> None:
        """Of one request's runs, from its tail on. None is worth less than one that needs it."""
        worths = self._forecast.worth(self._traits.take(slots, 0), self._gaps.take(slots, 0))
        for slot, worth in zip(slots, worths, strict=True) if checkpoint_pages else ():
            turn, is_shared = self._turns[slot], self._sharers.item(slot) > 1
            saved = max(1, turn.shared if is_shared else turn.length - turn.shared)
            worth += log(saved / (saved + checkpoint_pages))
        if self._turns[slots[0]].repeats >= _HABIT and self._gaps.item(slots[0], 0) != NO_BAND:
            worths[0] = np.maximum(worths[0], _HABITUAL[self._gaps.item(slots[0], 0)])
        self.worth[slots] = np.maximum.accumulate(worths)

    def _learn(self) -> None:
        """From a sample that favours the recent runs and the long ones."""
        back = self._random.random(4 * _BATCH) ** 2 * min(self.last_run, NUM_RUNS)
        slots = (self.last_run - back.astype(np.int64)) & SLOT
        mass = np.sqrt(self._size.take(slots)).cumsum()
        slots = slots[mass.searchsorted((np.arange(_BATCH) + 0.5) * (mass[-1] / _BATCH))]
        reused_at = self._reused_at.take(slots)
        ages = np.where(reused_at, reused_at, self.now) - self.opened_at.take(slots)
        traits, gaps = self._traits.take(slots, 0), self._gaps.take(slots, 0)
        self._forecast.learn(traits, gaps, np.minimum(ages, MAX_AGE), reused_at > 0)
