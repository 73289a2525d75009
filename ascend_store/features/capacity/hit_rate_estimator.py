"""Estimates the hit rate that the memory tier would have had at other sizes. It does no I/O.

The method is Mattson's stack distance, with the eviction policy's scores in place of recency. A
policy that always evicts the lowest score keeps, at any size, the highest-scoring pages that fit.
So a reused page hits if there is room for it and for all pages with a higher score. The bytes of
those other pages are its *depth*. One depth gives the result for every size, and the scores come
from the node's own policy, which does not depend on the size.

Running a shadow copy of the policy for each size would multiply the policy's cost. Running the
copies on a sample of the conversations would be cheap but noisy, since a pool may hold only a few
dozen. So every request counts, and the cost is cut in three other ways:

- Sampling. A chain's positions are divided into buckets, and one page represents each bucket.
- Runs. The pages of one access that have the same score form a *run*, and are tracked together. A
  page that is used again moves from its previous run to a run of the new access.
- Batches. Depths are computed for many accesses at once, from a few snapshots of the runs' sizes.

Time counts lookups. Scores are quantised into *levels*, where 0 is the best. For a run r of age a:

    level(r, a) = -16 * (trust * predicted(r, a) + (1 - trust) * LRU_LOG_SCORES[a])

Here predicted(r, a) is the policy's lowest log score for r at any age up to a. With trust 0 this is
LRU. When a stretch of r is reused, at level L, these hold for each capacity C:

    depth      = (bytes of other runs at levels better than L) + (those at level L) / 2
    fraction   = clip((C - depth) / (bytes of the stretch), 0, 1)
    tokens hit = the sum, over the access's stretches, of fraction * (tokens of the stretch)

For a hybrid model, the hit instead ends at the last checkpoint that is still in memory. A
checkpoint is in memory if C - depth is at least the size of its whole run.
"""

from bisect import bisect_left
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.math import cdiv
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
_BUCKET_EDGES = [0]
while _BUCKET_EDGES[-1] < 2 * MAX_KEYS:
    _BUCKET_EDGES.append(_BUCKET_EDGES[-1] + 1 + _BUCKET_EDGES[-1] // _SPACING)
_BUCKET_WIDTHS, _BUCKET_ENDS = np.diff(_BUCKET_EDGES), np.array(_BUCKET_EDGES[1:], np.float64)
_SAMPLED = np.array(_BUCKET_EDGES[:-1]) + _BUCKET_WIDTHS // 2
"""For each bucket, the index within a prompt of the one page that the estimator tracks for it. A
*bucket* is a range of consecutive page indices, and the other pages in it are assumed to hit
whenever the tracked page does.

A bucket that starts at position p has 1 + p // 16 pages, and its middle page is sampled:

    bucket     0 | 1 | ... | 15 | 16 17 | 18 19 | ... | 32 33 34 | 35 36 37 | ...
    sampled    0   1         15      17      19            33         36

Sampling by hash would not do. It would include or omit a prefix that every request shares, and with
it a large part of all hits.
"""
_SAMPLED_LIST: list[int] = _SAMPLED.tolist()

_SLOT_BITS, _RUN_BITS = 21, 40
"""The sizes of the hash tables that map a page's key to its run. A table has 2 ** `_SLOT_BITS`
entries. The low `_RUN_BITS` of an entry hold the run's number, and the rest holds bits of the key.
"""
_NUM_RUNS, _MAX_LIVE_RUNS = 1 << 18, 1 << 15
"""How many of the latest runs of pages the estimator keeps scores for, and how many of those runs
it may count as occupying the simulated memory.
"""
_MAX_SNAPSHOT_CELLS = 1 << 15
"""The most cells in the matrix that holds each run's size at several times during one batch of
lookups. The matrix has a column for each run, and a row for each such time, called a *snapshot*.

A small pool changes quickly. It also has few runs, and so gets more snapshots.
"""
_LEVELS_PER_E, _NUM_LEVELS = 16, 384
"""Eviction scores are rounded to integer *levels*, as level = -`_LEVELS_PER_E` * ln(score). There
are `_NUM_LEVELS` levels, and pages at level 0 are evicted last.
"""
_LRU_LEVELS = (-_LEVELS_PER_E * LRU_LOG_SCORES).astype(np.float32)
_NO_SCORES = np.zeros((1, NUM_AGE_BANDS), np.float32)
_NO_WORDS: Ints = np.empty(0, np.int64)


class PageSizes(NamedTuple):
    """The sizes of one model's pages: the tokens that a page covers, the bytes of a page, and the
    bytes of a checkpoint. The last is 0 for a model that needs no checkpoints.
    """

    page_tokens: int
    page_bytes: int
    checkpoint_bytes: int


class PageAccess(NamedTuple):
    """One use of a request's pages, from page index `start` up to but excluding `stop`.

    If `start` is 0, this is the lookup of the prompt. Otherwise it is a save of generated tokens.
    """

    keys: bytes
    """The concatenated keys of the pages, from page `start` on. Each page has `keys_per_page` keys:
    the last is the full page's key, and the others are the keys of short pages that end inside it.
    """
    keys_per_page: int
    start: int
    stop: int
    sizes: PageSizes
    scores: PredictedScores | None
    """The eviction policy's scores for these pages. If None, they are ranked as by LRU."""

    @property
    def is_sampled(self) -> bool:
        """Whether the estimator tracks any of these pages. It tracks only the pages whose index in
        the prompt is listed in `_SAMPLED`.
        """
        return bisect_left(_SAMPLED_LIST, self.start) < bisect_left(_SAMPLED_LIST, self.stop)


class _Reuses(NamedTuple):
    """Everything that a batch of accesses used again, as arrays with one element for each item.

    An *item* is either a checkpoint or a *stretch*: consecutive pages that the access moves from
    one earlier run to one new run.
    """

    access: Ints
    """For each reused stretch of pages or checkpoint, the index in the batch of the access that
    reused it.
    """
    run: Ints
    """For each reused stretch of pages or checkpoint, the number of the run that it belonged to
    before the reuse. A *run* here is the pages of one access that have the same eviction score.
    """
    num_tokens: Floats
    """For each reused stretch of pages or checkpoint, the tokens of prefill that a hit on it
    saves.
    """
    size_bytes: Floats
    """For each reused stretch of pages or checkpoint, the bytes to subtract from the size of its
    earlier run, because the reuse moves them to a new run. This is 0 for a checkpoint that the
    access does not save again.
    """
    is_checkpoint: Flags

    def hits(self, fractions: Floats, num_accesses: int) -> Floats:
        """Return how many tokens each access of the batch hits. `fractions` has, for each reused
        stretch of pages or checkpoint, the share of it that is still in memory.

        The hits on an access's stretches are summed. Of its checkpoints, only the one that saves
        the most tokens counts.
        """
        is_checkpoint = self.is_checkpoint
        tokens = fractions * self.num_tokens
        hits = np.zeros(num_accesses)
        np.maximum.at(hits, self.access[is_checkpoint], tokens[is_checkpoint])
        return hits + np.bincount(self.access, tokens * ~is_checkpoint, num_accesses)


class HitRateEstimator:
    """Estimates how many tokens each lookup would have hit if the node's memory had another size.

    The sizes are the multiples of `capacity_bytes` in `MEMORY_FACTORS`. The module's docstring
    explains the method.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self._capacities = capacity_bytes * np.array(MEMORY_FACTORS)
        self._now, self._num_runs = 0, 1
        self._page_runs = TagTable(1 << _SLOT_BITS, tag_mask=-1 << _RUN_BITS)
        """Maps the key of each sampled page to the number of the run in which that page was last
        used. Run numbers start at 1.
        """
        self._checkpoint_runs = TagTable(1 << _SLOT_BITS, tag_mask=-1 << _RUN_BITS)
        """Maps the key of a sampled page to the number of the run in which the checkpoint at that
        page's end was last saved.
        """
        self._run_levels = column(_NUM_RUNS * NUM_AGE_BANDS, np.int16).reshape(_NUM_RUNS, -1)
        """The eviction policy's score for each run (row) in each range of ages (column), rounded to
        a level. A higher level is evicted earlier. Run n has the row `n % _NUM_RUNS`.
        """
        self._run_times: Ints = column(_NUM_RUNS, np.int64)
        """For each run, how many lookups there had been when the run was created. Run n has the
        index `n % _NUM_RUNS`.
        """
        self._live_runs: Ints = np.empty(0, np.int64)
        """The sorted numbers of the runs whose pages may still be in the largest simulated memory.
        All other runs count as evicted at every size.
        """
        self._live_bytes: Floats = np.empty(0)
        """For each run in `_live_runs`, the bytes of its pages and checkpoints that no later access
        has moved to a newer run.
        """

    def play(self, accesses: list[PageAccess]) -> Floats:
        """Record a non-empty batch of accesses, and return the tokens that each would hit.

        The result has a row for each access. It has a column for each of `MEMORY_FACTORS`, and a
        last one for unlimited memory.
        """
        words, access, bucket = _sample_pages(accesses)
        starts, stops, page_tokens, page_bytes, checkpoint_bytes = np.array(
            [(each.start, each.stop, *each.sizes) for each in accesses]
        ).T
        # Only a prompt advances the clock. Generated pages start at a later page than 0.
        times = self._now + np.cumsum(starts == 0)
        first_run = self._num_runs
        lengths, trust = self._open_runs(accesses, times)
        # Lay the pages of all accesses end to end. The new runs then divide that line in order, so
        # a binary search gives each sample's run. An offset maps a chain position onto the line.
        offsets = np.cumsum(stops - starts) - stops
        run = np.cumsum(lengths).searchsorted(_SAMPLED.take(bucket) + offsets.take(access), "right")
        previous = self._swap_page_runs(words, run + first_run, access)

        # Consecutive samples with the same previous run and the same new run form one stretch.
        #
        #     previous run    7 7 7 9 9 0 0      0 means that the page is new
        #     new run         0 0 0 0 1 1 1      counted from `first_run`
        #     stretches       |---| | | |-|      the first three are reuses
        is_first = np.ones(len(run), np.bool_)
        is_first[1:] = (run[1:] != run[:-1]) | (previous[1:] != previous[:-1])
        stretches = is_first.nonzero()[0]
        num_pages = np.add.reduceat(_BUCKET_WIDTHS.take(bucket), stretches).astype(np.float64)
        new_bytes = np.zeros(len(lengths))
        stretch_bytes = num_pages * page_bytes.take(access.take(stretches))
        np.add.at(new_bytes, run.take(stretches), stretch_bytes)
        is_reuse = previous.take(stretches) > 0
        stretches, num_pages = stretches[is_reuse], num_pages[is_reuse]
        reused_by = access.take(stretches)
        # A hybrid model's pages save no tokens by themselves, since a hit must end at a checkpoint.
        tokens_per_page = np.where(checkpoint_bytes == 0, page_tokens, 0)
        reuses = _Reuses(
            access=reused_by,
            run=previous.take(stretches),
            num_tokens=num_pages * tokens_per_page.take(reused_by),
            size_bytes=stretch_bytes[is_reuse],
            is_checkpoint=np.zeros(len(stretches), np.bool_),
        )

        if checkpoint_bytes.any():
            sizes = checkpoint_bytes.take(access).astype(np.float64)
            checkpoint_run, is_saved = self._match_checkpoints(
                words, run + first_run, previous, access, is_hybrid=sizes > 0, is_learned=trust > 0
            )
            np.add.at(new_bytes, run[is_saved], sizes[is_saved])
            found = checkpoint_run.nonzero()[0]
            found_by = access.take(found)
            checkpoints = _Reuses(
                access=found_by,
                run=checkpoint_run.take(found),
                num_tokens=_BUCKET_ENDS.take(bucket.take(found)) * page_tokens.take(found_by),
                size_bytes=np.where(is_saved, sizes, 0).take(found),
                is_checkpoint=np.ones(len(found), np.bool_),
            )
            reuses = _Reuses._make(map(np.concatenate, zip(reuses, checkpoints, strict=True)))
        fractions = self._hit_fractions(reuses, times, new_bytes, trust)
        self._now = times.item(-1)
        return np.stack([reuses.hits(each, len(accesses)) for each in (*fractions, np.ones(1))], 1)

    def _open_runs(self, accesses: list[PageAccess], times: Ints) -> tuple[list[int], float]:
        """Create the runs of a batch of accesses, and store their scores. `times` has the time of
        each access, counted in lookups.

        Return the number of pages in each new run, and the batch's mean *trust*: the weight, from 0
        to 1, that the eviction policy gave its own predictions rather than LRU's order.
        """
        predictions = [
            access.scores or ((access.stop - access.start,), _NO_SCORES, 0.0) for access in accesses
        ]
        lengths, log_scores, trusts = zip(*predictions, strict=True)
        # A page that scored low at one age was evicted then, even if it would score higher later.
        # So its level is the running maximum over the ages.
        levels = np.maximum.accumulate(-_LEVELS_PER_E * np.concatenate(log_scores), axis=1)
        levels = levels.clip(0, _NUM_LEVELS)
        slots = np.arange(self._num_runs, self._num_runs + len(levels)) % _NUM_RUNS
        self._run_levels[slots] = levels
        self._run_times[slots] = times.repeat([len(each) for each in lengths])
        self._num_runs += len(slots)
        return list(chain.from_iterable(lengths)), sum(trusts) / len(trusts)

    def _swap_page_runs(self, words: Ints, runs: Ints, access: Ints) -> Ints:
        """Record that each sampled page has moved to a new run. Return the number of the run that
        each page was in before, or 0 for a page that has not been seen.

        The arguments have one element for each sampled page: the first 64 bits of its key, the
        number of its new run, and the index of its access in the batch.
        """
        slots, tags = self._page_runs.locate_words(words)
        # A slot may be written several times in one batch. Sort by (slot, index), packed into one
        # word. A sample's old entry is then its left neighbor's if they share a slot.
        in_order = np.sort(slots << 32 | np.arange(len(words)))
        slots, order = in_order >> 32, in_order & 0xFFFFFFFF
        entries = (tags | runs).take(order)
        old, is_repeat = self._page_runs.entries.take(slots), slots[1:] == slots[:-1]
        old[1:] = np.where(is_repeat, entries[:-1], old[1:])
        self._page_runs.entries.put(slots, entries)
        previous = np.empty_like(words)
        previous[order] = self._page_runs.values_of(old, entries)
        # Another key may have overwritten a page's slot. If the next sample of the chain was seen
        # before, this one was too, so give it that run. Two passes repair gaps of up to two.
        is_same_access = access[:-1] == access[1:]
        for _ in range(2):
            lost = ((previous[:-1] == 0) & (previous[1:] != 0) & is_same_access).nonzero()[0]
            previous[lost] = previous[lost + 1]
        return previous

    def _match_checkpoints(
        self,
        words: Ints,
        runs: Ints,
        previous: Ints,
        access: Ints,
        is_hybrid: Flags,
        is_learned: bool,
    ) -> tuple[Ints, Flags]:
        """Simulate the checkpoints that a hybrid model would find and save in a batch of accesses.

        Return two arrays with one element for each sampled page. The first has the number of the
        run that holds an earlier checkpoint at that page, or 0 if there is none. The second has
        whether the page's access saves a checkpoint there.

        An access saves a checkpoint at its last page, and at its fork: the last sampled page that
        an earlier access also had.
        """
        is_end = (np.diff(access, append=-1) != 0) & is_hybrid
        is_fork = (previous > 0) & np.append(previous[1:] == 0, False) & is_hybrid & ~is_end
        end_run = self._swap_checkpoint_runs(words, runs, is_end)
        if is_learned:  # The learned policy does not refresh the previous turn's checkpoint.
            is_fork &= end_run != previous
        # A fork's checkpoint uses the neighboring slot, so that it does not replace an end's.
        fork_run = self._swap_checkpoint_runs(words ^ 1, runs, is_fork)
        return np.maximum(end_run, fork_run) * is_hybrid, is_end | is_fork

    def _swap_checkpoint_runs(self, words: Ints, runs: Ints, is_saved: Flags) -> Ints:
        """For each sampled page, return the number of the run in which a checkpoint was last saved
        at that page, or 0 if none was.

        `words` has the first 64 bits of each page's key. Where `is_saved` is true, this also
        records a new checkpoint, which belongs to the page's run in `runs`.
        """
        slots, tags = self._checkpoint_runs.locate_words(words)
        entries = tags | runs
        # With (slot, index) packed into one word, a binary search finds the latest earlier save of
        # this batch. If that was to another slot, the old entry is the one in the table.
        sort_keys = slots << 32 | np.arange(len(words))
        saved = np.append(-1, np.sort(sort_keys[is_saved]))
        last_save = saved.take(saved.searchsorted(sort_keys) - 1)
        in_batch = entries.take(last_save & 0xFFFFFFFF, mode="clip")
        old = np.where(
            last_save >> 32 == slots, in_batch, self._checkpoint_runs.entries.take(slots)
        )
        self._checkpoint_runs.entries.put(slots[is_saved], entries[is_saved])
        return self._checkpoint_runs.values_of(old, entries)

    def _hit_fractions(
        self, reuses: _Reuses, times: Ints, new_bytes: Floats, trust: float
    ) -> Floats:
        """Return the share of each reused stretch of pages or checkpoint that is still in memory.
        The result has a row for each simulated memory size, and a column for each item of `reuses`.

        The sizes of all runs are computed at only a few times in the batch, called *snapshots*, and
        each reuse is evaluated against the last snapshot before it. This also advances `_live_runs`
        and `_live_bytes` to the end of the batch. `new_bytes` has the initial size of each run that
        the batch created.
        """
        num_old, num_ticks = len(self._live_runs), times.item(-1) - self._now
        runs = np.concatenate(
            [self._live_runs, np.arange(self._num_runs - len(new_bytes), self._num_runs)]
        )
        if not len(runs):
            return np.zeros((len(MEMORY_FACTORS), len(reuses.run)))
        max_snapshots = max(1, _MAX_SNAPSHOT_CELLS // len(runs))
        step = max(1, cdiv(num_ticks, max_snapshots))
        snapshot_times = np.minimum(
            self._now + step * np.arange(cdiv(num_ticks, step) + 1), times[-1]
        )
        run_index = runs.searchsorted(reuses.run)
        is_live, reused_at = runs.take(run_index) == reuses.run, times.take(reuses.access)
        opened_at = self._run_times.take(runs % _NUM_RUNS)

        # `run_bytes[s, r]` is the size of run r at snapshot s. Enter the changes first: a run gets
        # its bytes when it opens, and loses those that are reused. Then add them up over time.
        run_bytes = np.zeros((len(snapshot_times), len(runs)))
        run_bytes[0, :num_old] = self._live_bytes
        first_snapshot = snapshot_times.searchsorted(opened_at[num_old:])
        run_bytes[first_snapshot, np.arange(num_old, len(runs))] = new_bytes
        next_snapshot = snapshot_times.searchsorted(reused_at)
        np.subtract.at(
            run_bytes.ravel(), next_snapshot * len(runs) + run_index, reuses.size_bytes * is_live
        )
        for earlier, later in pairwise(run_bytes):  # This is faster than cumsum.
            later += earlier
        np.maximum(run_bytes, 0, out=run_bytes)
        snapshot, ages = np.maximum(next_snapshot - 1, 0), reused_at - opened_at.take(run_index)
        reused_run_bytes = run_bytes[snapshot, run_index]

        def evaluate(trust: float) -> tuple[Floats, Ints, Floats]:
            """Simulate the batch with the weight `trust` on the policy's predictions, and the rest
            on LRU's order.

            Return three arrays: the share of each reuse that hits at each memory size, each run's
            level at the end of the batch, and for each run the bytes that are then at better
            levels, and so would be evicted after it.
            """
            levels = self._levels_at(runs, snapshot_times[:, None] - opened_at, trust)
            # One bincount gives a histogram of bytes by level for every snapshot.
            cells = levels + _NUM_LEVELS * np.arange(len(snapshot_times))[:, None]
            level_bytes = np.bincount(
                cells.ravel(), run_bytes.ravel(), len(snapshot_times) * _NUM_LEVELS
            )
            level_bytes = level_bytes.reshape(len(snapshot_times), -1)
            better_bytes = level_bytes.cumsum(1) - level_bytes
            level = self._levels_at(reuses.run, ages, trust)
            # The histogram includes the reused run itself, at its level in the snapshot. The depth
            # counts all of it if that level is better than `level`, and half if they are equal.
            own_bytes = reused_run_bytes * (1 + np.sign(level - levels[snapshot, run_index])) / 2
            depths = better_bytes[snapshot, level] + level_bytes[snapshot, level] / 2 - own_bytes
            room = self._capacities[:, None] - depths
            fractions = (room / np.maximum(reuses.size_bytes, 1)).clip(0, 1)
            # A checkpoint is evicted first in its run, so it hits only if the whole run fits.
            fractions = np.where(reuses.is_checkpoint, room >= reused_run_bytes, fractions)
            return fractions * is_live, levels[-1], better_bytes[-1].take(levels[-1])

        fractions, levels, better_bytes = evaluate(trust)
        if 0 < trust < 1:
            # At its real size the policy has partly fallen back to LRU. At the smallest size its
            # predictions might beat LRU, and it would then trust them, so take the better result.
            with_full_trust = evaluate(1)[0][0]
            tokens_hit = reuses.hits(fractions[0], len(times)).sum()
            if reuses.hits(with_full_trust, len(times)).sum() > tokens_hit:
                fractions[0] = with_full_trust

        # Forget the runs that are empty, that even the largest memory has evicted (with a margin),
        # or whose row in the ring buffers will soon be reused.
        kept = (better_bytes < 1.25 * self._capacities[-1]) & (run_bytes[-1] > 0)
        kept = (kept & (runs > self._num_runs - _NUM_RUNS // 2)).nonzero()[0]
        if len(kept) > _MAX_LIVE_RUNS:
            best = levels.take(kept).argpartition(_MAX_LIVE_RUNS)[:_MAX_LIVE_RUNS]
            kept = np.sort(kept.take(best))
        self._live_runs, self._live_bytes = runs.take(kept), run_bytes[-1].take(kept)
        return fractions

    def _levels_at(self, runs: Ints, ages: Ints, trust: float) -> Ints:
        """Return the eviction level of each run when it is `ages` lookups old. A higher level is
        evicted earlier.

        The level blends the policy's prediction, which has the weight `trust`, with LRU's order.
        """
        levels: Any = np.float32(1 - trust) * _LRU_LEVELS.take(ages, mode="clip")
        if trust:
            cells = runs % _NUM_RUNS * NUM_AGE_BANDS + AGE_BAND_OF.take(ages, mode="clip")
            levels += np.float32(trust) * self._run_levels.take(cells)
        whole: Ints = np.minimum(levels, _NUM_LEVELS - 1).astype(np.int64)
        return whole


def _sample_pages(accesses: list[PageAccess]) -> tuple[Ints, Ints, Ints]:
    """Select from a batch of accesses the pages that the estimator tracks: those whose index in the
    prompt is listed in `_SAMPLED`.

    Return three arrays with one element for each such page: the first 64 bits of its key, the index
    of its access in `accesses`, and its bucket, which is its index in `_SAMPLED`.
    """
    # `np.concatenate` needs at least one array, even if no access has a sampled page.
    words, first_buckets, counts = [_NO_WORDS], [], []
    for keys, keys_per_page, start, stop, _, _ in accesses:
        first, last = bisect_left(_SAMPLED_LIST, start), bisect_left(_SAMPLED_LIST, stop)
        if first < last:
            # View the first 64-bit word of each page's last key, without copying `keys`. With three
            # keys for each page, and two words in each key:
            #
            #     keys          | . .  . .  W . | . .  . .  W . |
            #     offset        |---------->
            #     stride                    |-------------->|
            #
            # This runs for every lookup, and `np.ndarray` parses keyword arguments more slowly, so
            # the arguments are positional. They are (shape, dtype, buffer, offset, strides).
            num_pages = stop - start
            stride = KEY_BYTES * keys_per_page
            offset = stride - KEY_BYTES
            page_words: Ints = np.ndarray(num_pages, np.int64, keys, offset, (stride,))
            sampled_pages = _SAMPLED[first:last] - start if start else _SAMPLED[:last]
            words.append(page_words[sampled_pages])
        first_buckets.append(first)
        counts.append(last - first)
    access = np.arange(len(accesses)).repeat(counts)
    # An access's samples are consecutive buckets, so a sample's bucket is its index less a shift.
    shifts = np.cumsum(counts) - counts - first_buckets
    return np.concatenate(words), access, np.arange(len(access)) - shifts.take(access)
