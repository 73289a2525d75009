"""Runs one rank's part of each job, off the engine's thread."""

import logging
from collections.abc import Callable, Iterable
from concurrent import futures

from ascend_store.core.jobs import KEY_BYTES, Job, Run
from ascend_store.core.pool import PoolMemory
from ascend_store.core.reasons import PoolError, Reason
from ascend_store.worker.cache import Cache

logger = logging.getLogger(__name__)


class Worker:
    """Loads and saves have a thread each, so that no request waits behind a save.

    Every job ends exactly once, and only when nothing can still touch its blocks. The methods are
    for one thread, the engine's.
    """

    def __init__(self, pool: PoolMemory, shard: int) -> None:
        self._pool, self._shard = pool, shard
        self._loader = futures.ThreadPoolExecutor(1, "ascend-store-load")
        self._saver = futures.ThreadPoolExecutor(1, "ascend-store-save")
        self._running: dict[futures.Future[Reason | None], Job] = {}
        self.loads_cancelled_through = 0
        """Loads up to this job id are reported as failed."""
        self.saves_cancelled_through = 0
        """Saves up to this job id commit nothing more, so their blocks may be reused at once."""

    def submit(self, jobs: Iterable[Job], cache: Cache) -> None:
        """The copies follow whatever the engine has queued on the device so far."""
        after = None
        for job in jobs:
            after = after or cache.device.mark()
            executor = self._loader if job.is_load else self._saver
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
        self._loader.shutdown()
        self._saver.shutdown()

    def _is_cancelled(self, job: Job) -> bool:
        last = self.loads_cancelled_through if job.is_load else self.saves_cancelled_through
        return job.id <= last or not job.runs

    def _run(self, job: Job, cache: Cache, after: Callable[[], None]) -> Reason | None:
        try:
            after()
            for run in job.runs:
                done = 0
                while done < run.num_pages:
                    self._check(job)
                    done += (self._load if job.is_load else self._save)(job, run, done, cache)
        except PoolError as error:
            return error.reason
        except Exception:  # a fault of ours or of the device must cost a hit, not the engine
            logger.exception("a %s failed", "load" if job.is_load else "save")
            return Reason.COPY_FAILED
        return None

    def _load(self, job: Job, run: Run, first: int, cache: Cache) -> int:
        with self._pool.read(run.keys[first * KEY_BYTES :], run.bounds[-1]) as lease:
            for blocks in cache.blocks_of(run, first, lease.addresses, self._shard):
                cache.device.load(*blocks)
            return len(lease.addresses)

    def _save(self, job: Job, run: Run, first: int, cache: Cache) -> int:
        at = first * KEY_BYTES
        parent = run.keys[at - KEY_BYTES : at] if first else run.parent
        num_shards = len(run.bounds) - 1
        with self._pool.write(
            run.keys[at:], parent, run.bounds[-1], self._shard, num_shards
        ) as lease:
            for blocks in cache.blocks_of(run, first, lease.addresses, self._shard):
                cache.device.save(*blocks)
            self._check(job)  # if it passes, the blocks were still held when the copy ended
            lease.commit()
            return len(lease.addresses)

    def _check(self, job: Job) -> None:
        if self._is_cancelled(job):
            raise PoolError(Reason.CANCELLED)
