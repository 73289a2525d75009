"""Runs one rank's part of each job, off the engine's thread."""

import logging
import time
from collections.abc import Callable, Iterable
from concurrent import futures

from ascend_store.core.jobs import Job, PageCopy
from ascend_store.core.reasons import PoolError, Reason
from ascend_store.protocol.clients import TransferClient
from ascend_store.worker.kv_cache import KVCache

logger = logging.getLogger(__name__)


class Worker:
    """Saves, loads from memory and loads from farther have a thread each, so that no request waits
    behind something slower.

    Every job ends exactly once, and only when nothing can still touch its blocks. The methods are
    for one thread, the engine's.
    """

    def __init__(self, pool: TransferClient, rank: int) -> None:
        self._pool, self._rank = pool, rank
        self._loader = futures.ThreadPoolExecutor(1, "ascend-store-load")
        self._far_loader = futures.ThreadPoolExecutor(1, "ascend-store-fetch")
        self._saver = futures.ThreadPoolExecutor(1, "ascend-store-save")
        self._running: dict[futures.Future[Reason | None], Job] = {}
        self.loads_cancelled_through = 0
        """Loads up to this job id are reported as failed."""
        self.saves_cancelled_through = 0
        """Saves up to this job id commit nothing more, so their blocks may be reused at once."""

    def submit(self, jobs: Iterable[Job], cache: KVCache) -> None:
        """The copies follow whatever the engine has queued on the device so far."""
        after = None
        for job in jobs:
            after = after or cache.device.mark()
            loader = self._far_loader if any(run.tiers for run in job.runs) else self._loader
            executor = loader if job.is_load else self._saver
            self._running[executor.submit(self._run, job, cache, after)] = job

    def wait_for_a_load(self, timeout_s: float) -> None:
        loads = [future for future, job in self._running.items() if job.is_load]
        futures.wait(loads, timeout_s, futures.FIRST_COMPLETED)

    def wait_for_all(self, timeout_s: float | None = None) -> None:
        futures.wait(self._running, timeout_s)

    def take_ended(self) -> list[tuple[Job, Reason | None]]:
        ended = []
        for future in [future for future in self._running if future.done()]:
            job = self._running.pop(future)
            stale = job.is_load and self._is_cancelled(job)
            ended.append((job, Reason.CANCELLED if stale else future.result()))
        return ended

    def close(self) -> None:
        for executor in (self._loader, self._far_loader, self._saver):
            executor.shutdown()

    def _is_cancelled(self, job: Job) -> bool:
        last = self.loads_cancelled_through if job.is_load else self.saves_cancelled_through
        return job.id <= last or not job.runs

    def _run(self, job: Job, cache: KVCache, after: Callable[[], None]) -> Reason | None:
        try:
            self._check(job)
            after()
            deadline = time.monotonic() + job.worth_s
            for run in job.runs:
                done = 0
                while done < run.num_pages and run.cut.shards[self._rank]:
                    self._check(job)
                    if time.monotonic() > deadline:
                        return Reason.TOO_SLOW
                    done += self._copy(job, run, done, cache)
        except PoolError as error:
            return error.reason
        except Exception:  # a fault of ours or of the device must cost a hit, not the engine
            logger.exception("a %s failed", "load" if job.is_load else "save")
            return Reason.COPY_FAILED
        return None

    def _copy(self, job: Job, run: PageCopy, first: int, cache: KVCache) -> int:
        lend, copy = (
            (self._pool.read, cache.device.load)
            if job.is_load
            else (self._pool.write, cache.device.save)
        )
        pages = run.pages(self._rank).cut(first, run.num_pages)
        with lend(pages, run.cut.shards[self._rank]) as lease:
            for blocks in cache.blocks_of(run, first, lease.addresses, self._rank, job.is_load):
                copy(*blocks)
            if not job.is_load:
                self._check(job)  # if it passes, the blocks were still held when the copy ended
                lease.commit()
            return len(lease.addresses)

    def _check(self, job: Job) -> None:
        if self._is_cancelled(job):
            raise PoolError(Reason.CANCELLED)
