"""The setting `eviction = learned`: gives each page its run, and each run its worth."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.pages import PageRun
from ascend_store.features.learned_eviction.access_history import (
    NUM_RUNS,
    SLOT,
    AccessHistory,
    ChainSpan,
    Runs,
)
from ascend_store.features.learned_eviction.leaf_evictor import LeafEvictor, PrefixForest
from ascend_store.features.learned_eviction.lru_comparison import LruComparison
from ascend_store.node.eviction.base import (
    Clock,
    EvictionPolicy,
    LookupAccess,
    PredictedScores,
    TenantEvictor,
)
from ascend_store.node.memory.index import NONE, Keys, PageIndex, Rows, column, unpack
from ascend_store.node.memory.shapes import salted
from ascend_store.protocol.eviction_scores import (
    AGE_BAND_EDGES,
    AGE_BAND_OF,
    LRU_LOG_SCORES,
    MAX_AGE,
    EvictionScores,
    grades,
)
from ascend_store.protocol.wire import MAX_KEYS

_FORGOTTEN = -100.0
_AWAITED_S = 2.0
"""An engine that has not begun to load a second after its lookup asks again."""
_RECENT = 31 / 32
_STATE_PAGES = 16.0
"""What a checkpoint counts as, where there are no pages to measure it by."""


class LearnedPolicy(EvictionPolicy):
    """All tenants share what is learned, so that each one's policy is only a list of its leaves."""

    def __init__(self, index: PageIndex, clock: Clock) -> None:
        super().__init__(index, clock)
        self.history = AccessHistory()
        self.guard = LruComparison(self.history)
        self.version = 0
        """Grows whenever the pages' worth has changed."""
        self.takes_orphans = False
        """The engine that is saving did not ask for the parent, so it can do without."""
        self.runs: Runs = column(index.max_pages + 1, np.int64)
        self.held_bytes = 0.0
        self._size_bytes: Any = column(index.max_pages + 1, np.float32).data
        self._awaited_until: NDArray[np.float64] = column(index.max_pages + 1, np.float64)
        self._forest = PrefixForest(index.max_pages)
        self._checkpoint_pages = 0.0
        self._saving: dict[int, int] = {}
        self._saving_bytes = self._page_bytes = 0
        self._recent_pages, self._recent_bytes = 0.0, 0.0
        """Of the latest saves. The guard counts the memory in pages of their size."""
        self._latest: tuple[tuple[int, ...], tuple[int, ...]] = (), ()
        self._num_declined = 0

    @property
    def num_declined(self) -> int:
        return self._num_declined

    def new_evictor(self) -> TenantEvictor:
        return LeafEvictor(self._forest, self)

    def walk(self, policy: TenantEvictor) -> Iterator[int]:
        assert isinstance(policy, LeafEvictor)
        return policy.walk()

    def rank(self, row: int) -> float:
        return super().rank(row) if self.guard.is_lru else self.worth(self.runs.item(row))

    def declines_save(self, parent: int, rival: int) -> bool:
        if parent <= NONE or self.guard.is_lru or self.rank(rival) <= self.rank(parent):
            return False
        self.cut(self.runs.item(parent))
        self.decline()
        return True

    def disk_scores(self, keys: bytes) -> EvictionScores:
        runs = self.history.find(unpack(keys, 2 * MAX_KEYS))
        trust = (0 if self.guard.is_lru else self.guard.trust) * (runs != 0)[:, None]
        worths = (
            trust * self.history.worth[runs & SLOT]
            + (1 - trust) * LRU_LOG_SCORES[AGE_BAND_EDGES[:-1]]
        )
        return EvictionScores(self.history.now, grades(worths))

    def predicted_scores(self) -> PredictedScores:
        runs, lengths = self._latest
        return PredictedScores(
            lengths, self.history.worth.take(runs, 0, mode="wrap"), self.guard.trust
        )

    def on_lookup(self, lookup: LookupAccess) -> None:
        if not len(lookup.keys):
            return
        if len(lookup.keys) < lookup.keys_per_page:  # take its short page for a whole one
            rows = np.append(lookup.short_rows, np.int32(NONE))[:1]
            lookup = lookup._replace(keys_per_page=len(lookup.keys), page_rows=rows)
        chain, keys_per_page = lookup.pages, lookup.keys_per_page
        history, old = self.history, self.history.stretches(chain)
        known = sum(num_pages for _, num_pages in old)
        at_the_end = bool(old) and history.ended_with(old[-1].run, chain[known - 1])
        num_hit, checkpoint_pages = len(chain), 0.0
        if lookup.has_prefix and not lookup.page_rows.item(gap := int(lookup.page_rows.argmin())):
            num_hit = gap
        stored = lookup.checkpoint_rows.nonzero()[0][-1:].tolist()
        if len(lookup.checkpoints):
            num_hit = min(num_hit, (stored[0] + 1) // keys_per_page if stored else 0)
            checkpoint_pages = self._checkpoint_pages
        self.guard.capacity = self.held_bytes * (self._recent_pages / (self._recent_bytes or 1))
        self.guard.compare(old, num_hit, len(chain), bool(len(lookup.checkpoints)))

        length = len(lookup.keys) / keys_per_page
        runs = self._visit(chain, old, length, checkpoint_pages, lookup.has_prefix)
        self.runs[lookup.page_rows] = runs
        self.runs[lookup.short_rows] = runs.item(max(known, 1) - 1)
        # One at the end of the turn before has now served, and this turn will save a better one.
        if stored and not (at_the_end and known == num_hit < len(chain)):
            page = min(max(1, (stored[0] + 1) // keys_per_page), len(chain)) - 1
            self.runs[lookup.checkpoint_rows.item(stored[0])] = runs.item(page)
        if not lookup.has_prefix:  # a checkpoint will name no parent by which to find its run
            ends = lookup.checkpoints[keys_per_page - 1 :: keys_per_page][: len(runs)]
            history.note(ends, runs[: len(ends)])
            history.note(lookup.checkpoints[-1:], runs.item(-1))

    def on_save(self, pages: PageRun, parent: int, parent_bytes: int) -> None:
        if not pages.keys:
            return
        history = self.history
        both = salted(unpack(pages.parent + pages.keys, MAX_KEYS + 1), pages.shape)
        found = history.find(both)
        keys, runs = both[-pages.num_pages :], found[-pages.num_pages :]
        above, run = found.item(0) if pages.parent else 0, runs.item(0)
        size_bytes = self._saving_bytes = pages.shape.size_bytes
        size = 1.0
        self._page_bytes = parent_bytes or self._page_bytes
        if is_checkpoint := pages.owner.is_checkpoint:
            has_pages = pages.parent and self._page_bytes
            size = size_bytes / self._page_bytes if has_pages else _STATE_PAGES
            self._checkpoint_pages = size
        self._recent_pages = _RECENT * self._recent_pages + size * len(keys)
        self._recent_bytes = _RECENT * self._recent_bytes + size_bytes * len(keys)
        is_short = size_bytes < self._page_bytes and history.is_own(above)
        if above > run and (is_checkpoint or is_short):
            runs[:] = run = 0  # no lookup renews these, so that is the run of an earlier save
        self.takes_orphans = bool(run) and history.began_with(run, keys[0])

        if run and is_checkpoint:
            if keys.item(0) not in self._saving and not self.index.find(keys).any():
                self.guard.grow(run, size)  # once, however many ranks save it
        elif self.takes_orphans and pages.parent:  # the engine has used that, and not said so
            self.version += history.graft(run, above, both[0])
            self.runs[max(parent, NONE)] = run
        elif run or runs.any():
            pass  # their lookup has given them their runs
        elif above and (is_checkpoint or history.is_own(above)):
            runs[:] = above  # what no lookup has: a resume point, or what the request generated
            history.note(keys, above)
            self.guard.grow(above, len(keys) * size)
            if not is_checkpoint and size_bytes >= self._page_bytes:
                history.extend(above, keys)
        else:
            runs = self._visit(keys, [], len(keys), 0, True)
        self._saving = dict(zip(keys[:, 0].tolist(), runs.tolist(), strict=True))

    def on_read_expected(self, rows: Rows) -> None:
        self._awaited_until[rows] = self.clock() + _AWAITED_S

    def on_read(self, rows: Rows) -> None:
        self._awaited_until[rows] = 0

    def on_conversation_ended(self, pages: Keys, num_shared: int = 0) -> None:
        self.history.finish(pages, num_shared)
        self.version += 1

    def demote(self, policy: TenantEvictor, rows: Rows) -> None:
        """The history may have them in one run with a long system prompt, and have spared it."""
        self.runs[rows] = -NUM_RUNS  # too old to be remembered

    # For `LeafEvictor`

    def enter(self, row: int, parent: int) -> None:
        run = self._saving.get(self.index.first_word(row))
        self.runs[row] = run or (self.runs.item(parent) if parent > NONE else self.history.last_run)
        if not self.index.whole.item(row):  # or it is back from a pin, and has its size
            self._size_bytes[row] = self._saving_bytes
        self.held_bytes += self._size_bytes[row]

    def leave(self, row: int) -> None:
        self.held_bytes -= self._size_bytes[row]
        self._awaited_until[row] = 0

    def cut(self, run: int) -> None:
        if run > self.history.last_run - NUM_RUNS:
            self.guard.was_cut[run & SLOT] = True

    def decline(self) -> None:
        """Under LRU, a page finds no room only if its chain is too long for the memory."""
        self._num_declined += not self.guard.is_lru

    def is_awaited(self, row: int) -> bool:
        """Under LRU such a page is the last to go anyway."""
        until: float = self._awaited_until.item(row)
        return until > 0 and not self.guard.is_lru and until > self.clock()

    def worths(self, runs: Runs) -> NDArray[np.float64]:
        """With no trust this ranks by age alone. A run too old to be remembered goes first."""
        history, slots, trust = self.history, runs & SLOT, self.guard.trust
        ages = np.minimum(history.now - history.opened_at.take(slots), MAX_AGE)
        worths: NDArray[np.float64] = trust * history.worth[slots, AGE_BAND_OF.take(ages)].astype(
            np.float64
        )
        worths += (1 - trust) * LRU_LOG_SCORES.take(ages)
        worths[runs <= history.last_run - NUM_RUNS] = _FORGOTTEN
        return worths

    def worth(self, run: int) -> float:
        history, slot, trust = self.history, run & SLOT, self.guard.trust
        if run <= history.last_run - NUM_RUNS:
            return _FORGOTTEN
        age = min(history.now - history.opened_at.item(slot), MAX_AGE)
        worth: float = trust * history.worth.item(slot, AGE_BAND_OF.item(age))
        return worth + (1 - trust) * float(LRU_LOG_SCORES.item(age))

    def _visit(
        self, chain: Keys, old: list[ChainSpan], length: float, checkpoint: float, has_pages: bool
    ) -> Runs:
        """Gives each key's run."""
        for run, num_pages in old if has_pages else ():
            self.guard.grow(run, -num_pages)
        new = self.history.visit(chain, old, length, checkpoint)
        for run, num_pages in reversed(new):
            self.guard.open(run, num_pages * has_pages)
        numbers, counts = zip(*new, strict=True)
        self._latest = numbers, counts
        runs = np.array(numbers).repeat(counts)
        self.history.note(chain, runs)
        self.version += 1
        return runs
