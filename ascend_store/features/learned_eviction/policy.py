"""The eviction policy for the setting `eviction = learned`. It groups each request's pages into a
few *runs* of consecutive pages, gives each run a score, and evicts the lowest score first.

Scores are logarithms of expected hits per lookup. The score of a page whose run has some age is

    trust * history.log_scores[run, band of age] + (1 - trust) * (-3 - log(1 + age))

The second term alone gives LRU's order. `LruComparison` sets `trust`.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.pages import PageRun
from ascend_store.features.learned_eviction.access_history import (
    NUM_RUNS,
    RING_MASK,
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
from ascend_store.protocol.answers import Answer
from ascend_store.protocol.eviction_scores import (
    AGE_BAND_EDGES,
    AGE_BAND_OF,
    LRU_LOG_SCORES,
    MAX_AGE,
    EvictionScores,
    grades,
)
from ascend_store.protocol.wire import MAX_KEYS

_FORGOTTEN_SCORE = -100.0
_AWAITED_S = 2.0
"""For this long after a lookup, the pages that it hit are evicted only as a last resort, since the
engine is about to load them. An engine that has not loaded within 1 s repeats its lookup.
"""
_MAX_UNANSWERED = 1 << 13
_SAVE_DECAY = 31 / 32
_DEFAULT_CHECKPOINT_PAGES = 16.0
"""The size of a checkpoint, in full-attention pages, that the policy assumes when it cannot compute
that ratio, for example because the model has no full-attention layers.
"""


class LearnedPolicy(EvictionPolicy):
    """The eviction policy that predicts from past lookups which pages will be reused.

    All tenants share its predictor and its history of requests. Each tenant has a `LeafEvictor`,
    which chooses among that tenant's pages by the policy's scores.
    """

    def __init__(self, index: PageIndex, clock: Clock) -> None:
        super().__init__(index, clock)
        self.history = AccessHistory()
        self.lru_comparison = LruComparison(self.history)
        self.version = 0
        """A counter that increases whenever the scores change."""
        self.takes_orphans = False
        """Whether the save in progress may store *orphans*: pages whose preceding page is not in
        the pool. It may if the request's lookup began at these pages, because a later lookup that
        also begins there can hit them without the preceding page.
        """
        self.runs: Runs = column(index.max_pages + 1, np.int64)
        """For each page's row in the page index, the number of the run that the page belongs to.
        The run determines the page's eviction score.
        """
        self.evictable_bytes = 0.0
        self._size_bytes: Any = column(index.max_pages + 1, np.float32).data
        self._awaited_until: NDArray[np.float64] = column(index.max_pages + 1, np.float64)
        self._forest = PrefixForest(index.max_pages)
        self._checkpoint_pages = 0.0
        self._saving_runs: dict[int, int] = {}
        """For the save in progress, maps the first 64 bits of each page's key to the number of the
        run that the page will join.
        """
        self._saving_bytes = self._page_bytes = 0
        self._recent_pages, self._recent_bytes = 0.0, 0.0
        """The pages and the bytes of recent saves, as exponentially decaying sums. Their ratio is
        the mean page size, which converts the memory's size to a number of pages for the simulated
        LRU cache.
        """
        self._latest_spans: tuple[tuple[int, ...], tuple[int, ...]] = (), ()
        """The runs into which the latest request's pages were split, in the prompt's order: a tuple
        of the runs' numbers, and a tuple of how many pages each run has.
        """
        self._unanswered: OrderedDict[str, tuple[tuple[int, ...], float]] = OrderedDict()
        """Maps the id of each recent request whose answer has not been reported to its runs, and to
        the size of its checkpoint in pages.
        """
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
        return super().rank(row) if self.lru_comparison.is_lru else self.score(self.runs.item(row))

    def declines_save(self, parent: int, rival: int) -> bool:
        if parent <= NONE or self.lru_comparison.is_lru or self.rank(rival) <= self.rank(parent):
            return False
        self.on_page_lost(self.runs.item(parent))
        self.on_save_declined()
        return True

    def disk_scores(self, keys: bytes) -> EvictionScores:
        runs = self.history.find(unpack(keys, 2 * MAX_KEYS))
        trust_if_known = 0 if self.lru_comparison.is_lru else self.lru_comparison.trust
        trust = trust_if_known * (runs != 0)[:, None]
        scores = (
            trust * self.history.log_scores[runs & RING_MASK]
            + (1 - trust) * LRU_LOG_SCORES[AGE_BAND_EDGES[:-1]]
        )
        return EvictionScores(self.history.now, grades(scores))

    def predicted_scores(self) -> PredictedScores:
        runs, lengths = self._latest_spans
        return PredictedScores(
            lengths, self.history.log_scores.take(runs, 0, mode="wrap"), self.lru_comparison.trust
        )

    def on_lookup(self, lookup: LookupAccess) -> None:
        if not len(lookup.keys):
            return
        if len(lookup.keys) < lookup.keys_per_page:  # Treat the only, short page as a full one.
            rows = np.append(lookup.short_rows, np.int32(NONE))[:1]
            lookup = lookup._replace(keys_per_page=len(lookup.keys), page_rows=rows)
        chain, keys_per_page = lookup.pages, lookup.keys_per_page

        # 1. Work out the length of the hit, and compare it with what LRU would have hit.
        history, known = self.history, self.history.known_spans(chain)
        num_known = sum(num_pages for _, num_pages in known)
        extends_request = bool(known) and history.ended_with(known[-1].run, chain[num_known - 1])
        num_hit, checkpoint_pages = len(chain), 0.0
        if lookup.has_prefix:
            first_miss = int(lookup.page_rows.argmin())
            if lookup.page_rows.item(first_miss) == NONE:
                num_hit = first_miss
        last_checkpoint = lookup.checkpoint_rows.nonzero()[0][-1:].tolist()
        if len(lookup.checkpoints):
            num_hit = min(
                num_hit, (last_checkpoint[0] + 1) // keys_per_page if last_checkpoint else 0
            )
            checkpoint_pages = self._checkpoint_pages
        pages_per_byte = self._recent_pages / (self._recent_bytes or 1)
        self.lru_comparison.capacity = self.evictable_bytes * pages_per_byte
        self.lru_comparison.compare(known, num_hit, len(chain), bool(len(lookup.checkpoints)))

        # 2. Open new runs for the chain, and move the pages that are in memory to those runs.
        length = len(lookup.keys) / keys_per_page
        runs = self._record_request(
            chain, known, length, checkpoint_pages, lookup.has_prefix, lookup.num_tokens
        )
        if lookup.request_id:
            self._unanswered[lookup.request_id] = self._latest_spans[0], checkpoint_pages
            if len(self._unanswered) > _MAX_UNANSWERED:
                self._unanswered.popitem(last=False)
        self.runs[lookup.page_rows] = runs
        self.runs[lookup.short_rows] = runs.item(max(num_known, 1) - 1)
        # The previous turn's final checkpoint stays in its old run: this turn saves a later one.
        if last_checkpoint and not (extends_request and num_known == num_hit < len(chain)):
            page = min(max(1, (last_checkpoint[0] + 1) // keys_per_page), len(chain)) - 1
            self.runs[lookup.checkpoint_rows.item(last_checkpoint[0])] = runs.item(page)
        if not lookup.has_prefix:  # The checkpoint's save will name no parent to get a run from.
            ends = lookup.checkpoints[keys_per_page - 1 :: keys_per_page][: len(runs)]
            history.assign(ends, runs[: len(ends)])
            history.assign(lookup.checkpoints[-1:], runs.item(-1))

    def on_save(self, pages: PageRun, parent: int, parent_bytes: int) -> None:
        """Decide which run each page of a save will join, and so which eviction score it will have.
        `on_page_added` applies the decision when the page is stored.
        """
        if not pages.keys:
            return
        history = self.history
        parent_and_keys = salted(unpack(pages.parent + pages.keys, MAX_KEYS + 1), pages.shape)
        found = history.find(parent_and_keys)
        keys, runs = parent_and_keys[-pages.num_pages :], found[-pages.num_pages :]
        parent_run, run = found.item(0) if pages.parent else 0, runs.item(0)
        size_bytes = self._saving_bytes = pages.shape.size_bytes
        size = 1.0
        self._page_bytes = parent_bytes or self._page_bytes
        if is_checkpoint := pages.owner.is_checkpoint:
            has_pages = pages.parent and self._page_bytes
            size = size_bytes / self._page_bytes if has_pages else _DEFAULT_CHECKPOINT_PAGES
            self._checkpoint_pages = size
        self._recent_pages = _SAVE_DECAY * self._recent_pages + size * len(keys)
        self._recent_bytes = _SAVE_DECAY * self._recent_bytes + size_bytes * len(keys)
        is_short = size_bytes < self._page_bytes and history.is_awaiting_next_turn(parent_run)
        if parent_run > run and (is_checkpoint or is_short):
            # Lookups do not update the run of a checkpoint or a short page, so `run` is left over
            # from an earlier save. Treat the keys as new.
            runs[:] = run = 0
        self.takes_orphans = bool(run) and history.began_with(run, keys[0])

        if run and is_checkpoint:
            if keys.item(0) not in self._saving_runs and not self.index.find(keys).any():
                self.lru_comparison.grow(run, size)  # Once, however many ranks save it.
        elif self.takes_orphans and pages.parent:
            # The engine used the parent from its own cache, without looking it up.
            if history.link_to_previous_turn(run, parent_run, parent_and_keys[0]):
                self.version += 1
            self.runs[max(parent, NONE)] = run
        elif run or runs.any():
            pass  # The request's lookup has already assigned the runs.
        elif parent_run and (is_checkpoint or history.is_awaiting_next_turn(parent_run)):
            # No lookup had these keys: they are a resume point or generated tokens.
            runs[:] = parent_run
            history.assign(keys, parent_run)
            self.lru_comparison.grow(parent_run, len(keys) * size)
            if not is_checkpoint and size_bytes >= self._page_bytes:
                history.extend(parent_run, keys)
        else:
            runs = self._record_request(
                keys, known=[], length=len(keys), checkpoint_pages=0, has_pages=True
            )
        self._saving_runs = dict(zip(keys[:, 0].tolist(), runs.tolist(), strict=True))

    def on_answer(self, request_id: str, answer: Answer) -> None:
        if request_id in self._unanswered:
            runs, checkpoint_pages = self._unanswered.pop(request_id)
            self.history.record_answer(runs, answer, checkpoint_pages)
            self.version += 1

    def on_read_expected(self, rows: Rows) -> None:
        self._awaited_until[rows] = self.clock() + _AWAITED_S

    def on_read(self, rows: Rows) -> None:
        self._awaited_until[rows] = 0

    def on_conversation_ended(self, pages: Keys, num_shared: int = 0) -> None:
        self.history.end_conversation(pages, num_shared)
        self.version += 1

    def demote(self, policy: TenantEvictor, rows: Rows) -> None:
        """Give the pages in `rows` the lowest score, so that they are evicted first.

        This is needed when a conversation ends, in addition to `on_conversation_ended`, because
        that method lowers only the scores of whole runs, and skips a run that also has pages of a
        shared system prompt.
        """
        self.runs[rows] = -NUM_RUNS  # A run this old has the lowest score.

    # The `PageScorer` interface, for `LeafEvictor`

    def on_page_added(self, row: int, parent: int) -> None:
        run = self._saving_runs.get(self.index.first_word(row))
        self.runs[row] = run or (self.runs.item(parent) if parent > NONE else self.history.last_run)
        if not self.index.is_present.item(row):  # A formerly retained page has its size.
            self._size_bytes[row] = self._saving_bytes
        self.evictable_bytes += self._size_bytes[row]

    def on_page_removed(self, row: int) -> None:
        self.evictable_bytes -= self._size_bytes[row]
        self._awaited_until[row] = 0

    def on_page_lost(self, run: int) -> None:
        if run > self.history.last_run - NUM_RUNS:
            self.lru_comparison.has_lost_page[run & RING_MASK] = True

    def on_save_declined(self) -> None:
        """Count a save that was refused because its pages scored too low.

        Nothing is counted while the policy has fallen back to LRU. A save then fails only if its
        prompt is larger than the memory, which is no decision of the policy's.
        """
        if not self.lru_comparison.is_lru:
            self._num_declined += 1

    def is_awaited(self, row: int) -> bool:
        """Return whether a recent lookup hit this page and its engine has yet to load it, so that
        eviction should spare it.

        This also applies while the policy has fallen back to LRU, because the refresh of a queued
        request's lookup changes no score. The result is False once the request has ended, as an
        engine never loads the pages that its own cache has.
        """
        until: float = self._awaited_until.item(row)
        if not until or until <= self.clock():
            return False
        return not self.history.is_answered(self.runs.item(row))

    def scores(self, runs: Runs) -> NDArray[np.float64]:
        """Return the current eviction score of each run of pages in `runs`. A run that is so old
        that the access history has forgotten it gets `_FORGOTTEN_SCORE`, and so is evicted early.
        """
        history, slots, trust = self.history, runs & RING_MASK, self.lru_comparison.trust
        ages = np.minimum(history.now - history.opened_at.take(slots), MAX_AGE)
        learned = history.log_scores[slots, AGE_BAND_OF.take(ages)].astype(np.float64)
        scores: NDArray[np.float64] = trust * learned
        scores += (1 - trust) * LRU_LOG_SCORES.take(ages)
        scores[runs <= history.last_run - NUM_RUNS] = _FORGOTTEN_SCORE
        return scores

    def score(self, run: int) -> float:
        """Return the current eviction score of one run of pages. This is the scalar version of
        `scores`, which avoids the fixed cost of NumPy's array operations.
        """
        history, slot, trust = self.history, run & RING_MASK, self.lru_comparison.trust
        if run <= history.last_run - NUM_RUNS:
            return _FORGOTTEN_SCORE
        age = min(history.now - history.opened_at.item(slot), MAX_AGE)
        score: float = trust * history.log_scores.item(slot, AGE_BAND_OF.item(age))
        return score + (1 - trust) * float(LRU_LOG_SCORES.item(age))

    def _record_request(
        self,
        chain: Keys,
        known: list[ChainSpan],
        length: float,
        checkpoint_pages: float,
        has_pages: bool,
        num_tokens: int = 0,
    ) -> Runs:
        """Record a request in the access history and in the simulated LRU cache. For each key of
        `chain`, return the number of the new run that its page has joined.
        """
        for run, num_pages in known if has_pages else ():
            self.lru_comparison.grow(run, -num_pages)
        new = self.history.record_request(chain, known, length, checkpoint_pages, num_tokens)
        for run, num_pages in reversed(new):
            self.lru_comparison.open(run, num_pages if has_pages else 0)
        numbers, counts = zip(*new, strict=True)
        self._latest_spans = numbers, counts
        runs = np.array(numbers).repeat(counts)
        self.history.assign(chain, runs)
        self.version += 1
        return runs
