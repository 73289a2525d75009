"""Runs one rank's part of each load and save job, off the engine's thread."""

import logging
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import NamedTuple

from ascend_store.core.jobs import Job, PageCopy
from ascend_store.core.reasons import PoolError, Reason
from ascend_store.hostcopy import Addresses
from ascend_store.protocol.clients import LoadLimits, TransferClient
from ascend_store.worker.kv_cache import KVCache
from ascend_store.worker.page_copier import PageCopier

logger = logging.getLogger(__name__)

_NUM_LOAD_THREADS = 3
"""The most threads for loads from memory, and as many for loads from the lower tiers."""
_OVERTAKE_FACTOR = 4
"""A load goes to another thread to avoid waiting behind one that is this many times as large.

Loads of similar sizes run in order, because sharing the bus would only make them all end late.
"""


class _SubmittedJob(NamedTuple):
    job: Job
    executor: futures.Executor
    size_bytes: int


class Worker:
    """Runs one rank's jobs on background threads.

    Saves, loads from memory and loads from lower tiers have separate threads, so that no request
    waits behind a slower kind of job. A short load also overtakes a long one. Every job ends
    exactly once, and only when nothing can still touch its blocks. Only the engine's thread may
    call the methods.
    """

    def __init__(
        self,
        pool: TransferClient,
        rank: int,
        *,
        clock: Callable[[], float] = time.monotonic,
        new_executor: Callable[[int, str], futures.Executor] = futures.ThreadPoolExecutor,
        wait_for_futures: Callable[..., object] = futures.wait,
    ) -> None:
        """Create the worker of one rank. Only the seeded simulation passes the keyword arguments,
        to control time and threads.
        """
        self._clock, self._wait_for_futures = clock, wait_for_futures
        self._pool, self._rank = pool, rank
        # An executor starts its thread only when it gets its first job.
        self._loaders, self._lower_tier_loaders = (
            [new_executor(1, name) for _ in range(_NUM_LOAD_THREADS)]
            for name in ("ascend-store-load", "ascend-store-fetch")
        )
        self._saver = new_executor(1, "ascend-store-save")
        self._running: dict[futures.Future[Reason | None], _SubmittedJob] = {}
        self.loads_cancelled_through = 0
        """Loads whose job id is at most this value are cancelled, and are reported as failed."""
        self.saves_cancelled_through = 0
        """Saves whose job id is at most this value are cancelled. They commit no further pages, so
        the engine may reuse their blocks at once.
        """

    def submit(self, jobs: Iterable[Job], cache: KVCache) -> None:
        """Queue the jobs. Their copies wait for the work that is already queued on the device."""
        wait_for_device = None
        for job in jobs:
            wait_for_device = wait_for_device or cache.device.mark()
            size_bytes = sum(run.num_pages * run.plan.fetched_bytes for run in job.runs)
            executor = self._choose_loader(job, size_bytes) if job.is_load else self._saver
            future = executor.submit(self._run, job, cache, wait_for_device)
            self._running[future] = _SubmittedJob(job, executor, size_bytes)

    def run(self, job: Job, cache: KVCache) -> Reason | None:
        """Run a job on the calling thread, and return why it failed or None.

        For a caller that would wait for the job anyway, this saves two switches between threads.
        Use it only for a cache on the CPU, because a copy on an accelerator may change its thread's
        current device.
        """
        return self._run(job, cache, cache.device.mark())

    def wait_for_a_load(self, timeout_s: float) -> None:
        """Block until any load has ended, or until the timeout."""
        loads = [future for future, each in self._running.items() if each.job.is_load]
        self._wait_for_futures(loads, timeout_s, futures.FIRST_COMPLETED)

    def wait_for_all(self, timeout_s: float | None = None) -> None:
        """Block until every submitted job has ended, or until the timeout."""
        self._wait_for_futures(self._running, timeout_s)

    def take_ended(self) -> list[tuple[Job, Reason | None]]:
        """Remove and return the jobs that have ended, each with its failure or None."""
        ended = []
        for future in [future for future in self._running if future.done()]:
            job = self._running.pop(future).job
            is_cancelled_load = job.is_load and self._is_cancelled(job)
            ended.append((job, Reason.CANCELLED if is_cancelled_load else future.result()))
        return ended

    def close(self) -> None:
        """Wait for the queued jobs and stop the threads."""
        for executor in (*self._loaders, *self._lower_tier_loaders, self._saver):
            executor.shutdown()

    def _choose_loader(self, job: Job, size_bytes: int) -> futures.Executor:
        """Return the first executor for this kind of load that has no much larger job to finish, or
        else the last one, whose jobs are the smallest.
        """
        loaders = self._lower_tier_loaders if any(run.tiers for run in job.runs) else self._loaders
        busy = {
            other.executor
            for future, other in self._running.items()
            if other.size_bytes >= _OVERTAKE_FACTOR * size_bytes and not future.done()
        }
        return next((loader for loader in loaders if loader not in busy), loaders[-1])

    def _is_cancelled(self, job: Job) -> bool:
        last = self.loads_cancelled_through if job.is_load else self.saves_cancelled_through
        return job.id <= last or not job.runs

    def _run(self, job: Job, cache: KVCache, wait_for_device: Callable[[], None]) -> Reason | None:
        """Run a job on the calling thread, and return why it failed or None."""
        try:
            self._raise_if_cancelled(job)
            wait_for_device()
            deadline = self._clock() + job.timeout_s
            for run in job.runs:
                if run.plan.shards[self._rank]:
                    self._copy(job, run, cache, deadline)
        except PoolError as error:
            return error.reason
        except Exception:  # A bug or a device error may cost a hit, but not the engine.
            logger.exception("a %s failed", "load" if job.is_load else "save")
            return Reason.COPY_FAILED
        return None

    def _copy(self, job: Job, run: PageCopy, cache: KVCache, deadline: float) -> None:
        """Copy this rank's shards of one run of pages, stopping if the job is cancelled or late."""
        rank = self._rank

        def copy_blocks(first_page: int, payloads: Addresses) -> None:
            cache.copy_blocks(run, rank, first_page, payloads, is_load=job.is_load)
            if not job.is_load:
                # If this passes, the engine still referenced the blocks when the copy ended.
                self._raise_if_cancelled(job)

        copier = PageCopier(
            self._pool,
            run.pages(rank),
            run.plan.shards[rank],
            is_load=job.is_load,
            limits=LoadLimits(deadline, job.queue_s),
        )
        copier.copy(
            copy_blocks, before_lease=lambda: self._raise_if_cancelled_or_late(job, deadline)
        )

    def _raise_if_cancelled_or_late(self, job: Job, deadline: float) -> None:
        self._raise_if_cancelled(job)
        if self._clock() > deadline:
            raise PoolError(Reason.TOO_SLOW)

    def _raise_if_cancelled(self, job: Job) -> None:
        if self._is_cancelled(job):
            raise PoolError(Reason.CANCELLED)
