"""The jobs in flight, and the engine's blocks that they hold."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Protocol

from ascend_store.core.jobs import ABSENT, Job, Outcome, Run
from ascend_store.core.reasons import Reason

Release = Callable[[], None]


class Blocks(Protocol):
    """The engine's block manager."""

    @property
    def num_blocks(self) -> int: ...

    def hold(self, block_ids: Sequence[int]) -> Release:
        """Keep these from being reused until the result is called, once."""


@dataclass(slots=True)
class _Entry:
    ranks_left: int
    on_end: Callable[[Reason | None], None] | None = None
    release: Release | None = None
    num_blocks: int = 0
    failure: Reason | None = None


class Ledger:
    """A job ends when its last rank has answered, and fails if any rank failed."""

    def __init__(self, blocks: Blocks, num_ranks: int, counts: Counter[str]) -> None:
        self._blocks, self._num_ranks, self._counts = blocks, num_ranks, counts
        self._entries: dict[int, _Entry] = {}
        self._outbox: list[Job] = []
        self.last_job_id = 0
        self.num_held_blocks = 0
        self.num_loads = 0

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def backlogged(self) -> bool:
        """Saves hold half of the engine's cache, and no more may start."""
        return 2 * self.num_held_blocks >= self._blocks.num_blocks

    def load(
        self,
        request_id: str,
        runs: tuple[Run, ...],
        worth_s: float,
        on_end: Callable[[Reason | None], None],
    ) -> None:
        """The engine itself keeps a load's blocks until every rank has answered."""
        self.num_loads += 1
        self._add(_Entry(self._num_ranks, on_end), request_id, runs, worth_s)

    def save(self, request_id: str, parts: Iterable[Sequence[Run]], shed: bool) -> None:
        """Save the parts whose blocks are all still there, or count them as shed."""
        runs: list[Run] = []
        ids: list[int] = []
        for part in filter(None, parts):
            groups = [group for run in part for group in run.block_ids]
            if shed or any(ABSENT in group for group in groups):
                self.count_drop(Reason.BACKLOG if shed else Reason.BLOCKS_GONE)
            else:
                runs += part
                for group in groups:
                    ids += group
        if runs:
            self.num_held_blocks += len(ids)
            entry = _Entry(self._num_ranks, None, self._blocks.hold(ids), len(ids))
            self._add(entry, request_id, tuple(runs), inf)

    def take_jobs(self) -> list[Job]:
        jobs, self._outbox = self._outbox, []
        return jobs

    def settle(self, outcomes: Iterable[Outcome]) -> None:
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
                self.count_drop(entry.failure)

    def release_all(self) -> None:
        """Only once every rank has promised to commit none of the saves that it has not ended."""
        for entry in self._entries.values():
            self._release(entry)

    def _add(self, entry: _Entry, request_id: str, runs: tuple[Run, ...], worth_s: float) -> None:
        self.last_job_id += 1
        self._entries[self.last_job_id] = entry
        is_load = entry.on_end is not None
        self._outbox.append(Job(self.last_job_id, request_id, is_load, runs, worth_s))

    def _release(self, entry: _Entry) -> None:
        if entry.release is not None:
            entry.release()
            entry.release = None
            self.num_held_blocks -= entry.num_blocks

    def count_drop(self, reason: Reason) -> None:
        self._counts[f"saves_dropped.{reason}"] += 1
