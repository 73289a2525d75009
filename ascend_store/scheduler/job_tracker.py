"""The jobs in flight, and the engine's blocks that they reference."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from math import inf
from typing import Protocol

from ascend_store.core.jobs import ABSENT, Job, JobOutcome, PageCopy
from ascend_store.core.reasons import Reason
from ascend_store.scheduler.stats_reporter import StatsReporter

Release = Callable[[], None]
OnEnd = Callable[[Reason | None], None]
OnSaved = Callable[[Sequence[PageCopy]], None]
OnDropped = Callable[[Reason, Sequence[PageCopy]], None]


class BlockManager(Protocol):
    """The part of the engine's KV cache block manager that the store scheduler uses."""

    @property
    def num_blocks(self) -> int: ...

    def ref(self, block_ids: Sequence[int]) -> Release:
        """Increase these blocks' refcounts, so that the engine cannot reuse them. Return a function
        that decreases the refcounts again, which must be called exactly once.
        """


@dataclass(slots=True)
class _Entry:
    ranks_left: int
    runs: tuple[PageCopy, ...]
    on_end: OnEnd | None = None
    on_saved: OnSaved | None = None
    on_dropped: OnDropped | None = None
    release: Release | None = None
    block_ids: Sequence[int] = ()
    """The blocks that the job still references."""
    failure: Reason | None = None


class JobTracker:
    """Tracks each job until its last rank has replied. A job fails if any rank failed."""

    def __init__(self, blocks: BlockManager, num_ranks: int, stats: StatsReporter) -> None:
        self.blocks, self._num_ranks, self.stats = blocks, num_ranks, stats
        self._entries: dict[int, _Entry] = {}
        self._outbox: list[Job] = []
        self.last_job_id = 0
        self.num_referenced_blocks = 0
        self.num_loads = 0

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def backlogged(self) -> bool:
        """Whether unfinished saves reference at least half of the engine's blocks.

        New saves are then postponed or shed. The saves of a P/D transfer are exempt, because a
        decode engine is waiting for them.
        """
        return 2 * self.num_referenced_blocks >= self.blocks.num_blocks

    def referenced_blocks(self) -> Iterable[int]:
        """Return the id of each block that saves reference, once for each reference."""
        return chain.from_iterable(entry.block_ids for entry in self._entries.values())

    def load(
        self,
        request_id: str,
        runs: tuple[PageCopy, ...],
        timeout_s: float,
        on_end: OnEnd,
        queue_s: float = 0.0,
    ) -> None:
        """Queue a load job. Its blocks are not referenced here, because the engine itself does not
        free them until every rank has replied.
        """
        self.num_loads += 1
        self._add(request_id, True, runs, timeout_s, queue_s).on_end = on_end

    def save(
        self,
        request_id: str,
        parts: Iterable[Sequence[PageCopy]],
        shed: bool,
        on_saved: OnSaved | None = None,
        on_dropped: OnDropped | None = None,
    ) -> None:
        """Queue one save job, and reference its blocks until the job ends.

        Each element of `parts` is a list of copies that are only useful together, such as a short
        page and its checkpoint. If the engine has freed any block of a part, that part is left out
        and reported as dropped. If `shed` is true, every part is dropped.
        """
        runs: list[PageCopy] = []
        ids: list[int] = []
        for part in filter(None, parts):
            groups = [group for run in part for group in run.block_ids]
            if shed or any(ABSENT in group for group in groups):
                self._drop(Reason.BACKLOG if shed else Reason.BLOCKS_GONE, part, on_dropped)
            else:
                runs += part
                for group in groups:
                    ids += group
        if runs:
            self.num_referenced_blocks += len(ids)
            entry = self._add(request_id, False, tuple(runs), inf)
            entry.release, entry.block_ids = self.blocks.ref(ids), ids
            entry.on_saved, entry.on_dropped = on_saved, on_dropped

    def take_jobs(self) -> list[Job]:
        """Return the jobs that were queued since the last call."""
        jobs, self._outbox = self._outbox, []
        return jobs

    def record_outcomes(self, outcomes: Iterable[JobOutcome]) -> None:
        """Record these outcomes, and end each job whose last rank has replied."""
        for job_id, failure in outcomes:
            entry = self._entries[job_id]
            entry.failure = entry.failure or failure
            entry.ranks_left -= 1
            if entry.ranks_left:
                continue
            del self._entries[job_id]
            self._release(entry)
            if entry.on_end is not None:
                self.num_loads -= 1
                entry.on_end(entry.failure)
            elif entry.failure is not None:
                self._drop(entry.failure, entry.runs, entry.on_dropped)
            elif entry.on_saved is not None:
                entry.on_saved(entry.runs)

    def release_all(self) -> None:
        """Unreference the blocks of every save in flight.

        Call this only after every rank has cancelled its unfinished saves, because a rank could
        otherwise store a block that the engine has already reused.
        """
        for entry in self._entries.values():
            self._release(entry)

    def _add(
        self,
        request_id: str,
        is_load: bool,
        runs: tuple[PageCopy, ...],
        timeout_s: float,
        queue_s: float = 0.0,
    ) -> _Entry:
        self.last_job_id += 1
        self._outbox.append(Job(self.last_job_id, request_id, is_load, runs, timeout_s, queue_s))
        entry = self._entries[self.last_job_id] = _Entry(self._num_ranks, runs)
        return entry

    def _release(self, entry: _Entry) -> None:
        if entry.release is not None:
            entry.release()
            self.num_referenced_blocks -= len(entry.block_ids)
            entry.release, entry.block_ids = None, ()

    def _drop(self, reason: Reason, runs: Sequence[PageCopy], on_dropped: OnDropped | None) -> None:
        self.stats.record_dropped_save(reason, b"".join(run.keys for run in runs))
        if on_dropped is not None:
            on_dropped(reason, runs)
