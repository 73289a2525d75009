"""Loads under direct transfer. Pages are fetched from the backend into the staging buffer, ahead of
the copies from there to the device.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ascend_store.core.backend import Backend, Result
from ascend_store.core.pages import PageRun
from ascend_store.core.reasons import PoolError, Reason
from ascend_store.pool_client.direct.batch_sizer import MAX_GETS_IN_FLIGHT, BatchSizer
from ascend_store.pool_client.direct.context import DirectContext, payload_addresses, select_shards
from ascend_store.protocol.clients import Lease
from ascend_store.storage import page_io

_REASONS = {Result.MISSING: Reason.EVICTED} | page_io.MISS_REASONS


class _Get(NamedTuple):
    pages: PageRun
    slots: list[int]
    results: Future[bytes]
    tainted: set[int]
    """The addresses of the staging slots that the backend's client library may still write to,
    because their get failed. The set is final once `results` is done.
    """


@dataclass
class _Stream:
    """The read-ahead state of one loading thread: the backend gets that have been started for pages
    that the thread has not yet copied to the device.
    """

    remaining: PageRun
    """The pages that the thread is expected to read next."""
    gets: deque[_Get] = field(default_factory=deque)
    used_at: float = 0.0


class DirectLoader:
    """Serves read leases under direct transfer, by fetching pages from the backend into the staging
    buffer. It also prefetches the pages that each loading thread will read next.
    """

    def __init__(
        self,
        context: DirectContext,
        batch_sizer: BatchSizer,
        timeout_s: float,
        max_age_s: Callable[[str], float],
    ) -> None:
        """Create the loader. `max_age_s` returns the maximum age of a namespace."""
        self.batch_sizer = batch_sizer
        self._context = context
        self._staging = context.staging
        self._client = context.client
        self._timeout_s = timeout_s
        self._max_age_s = max_age_s
        self._lock = threading.Lock()
        self._streams: dict[int, _Stream] = {}

    @contextmanager
    def read(self, pages: PageRun, shards: Sequence[int]) -> Iterator[Lease]:
        """Grant a lease on the leading pages of `pages`, as many as one get has fetched.

        The addresses are valid until the context ends. Raise `PoolError` if the first page cannot
        be read.
        """
        deadline = time.monotonic() + self._timeout_s
        stream = self._take_stream(select_shards(pages, shards))
        try:
            if not stream.gets:
                self._start_get(stream, wait_s=deadline - time.monotonic())
            if not self.batch_sizer.is_after_failure:
                self._prefetch(stream)
            get = stream.gets[0]
            results = self._client.result(get.results, deadline)
            count = len(results) - len(results.lstrip(bytes([Result.OK])))
            if results[0] == Result.EXPIRED:
                # Remove the following pages too, or each later load would stop at the next one.
                self._client.start(partial(_remove, stream.remaining))
            if not count:
                raise PoolError(_REASONS.get(Result(results[0]), Reason.BACKEND_DOWN))
            if count == len(results):
                self._prefetch(stream)
            yield Lease(payload_addresses(get.slots[:count], get.pages.shape, shards))
        except BaseException as error:
            if isinstance(error, PoolError) and error.reason is Reason.BACKEND_LATE:
                self.batch_sizer.reset()
            self._drop(stream)
            raise
        self._end_get(stream.gets.popleft(), count)
        if count < len(results):
            # The next read starts at the page that failed, and must get that page's error.
            remaining = get.pages.sliced(count, len(results))
            failed: Future[bytes] = Future()
            failed.set_result(results[count:])
            self._drop(stream)
            stream.gets.append(_Get(remaining, [], failed, set()))
        stream.remaining, stream.used_at = (
            stream.remaining.sliced(count, pages.num_pages),
            time.monotonic(),
        )
        if stream.gets:
            with self._lock:
                self._streams[threading.get_ident()] = stream

    def drop_idle_streams(self, idle_s: float | None = None) -> None:
        """Discard the prefetched pages of each thread that has not read for `idle_s`, which
        defaults to the loader's timeout, and free their staging slots. The loader is not told when
        a load is abandoned, so it has to infer that from the idle time.
        """
        since = time.monotonic() - (self._timeout_s if idle_s is None else idle_s)
        with self._lock:
            idle = [thread for thread, each in self._streams.items() if each.used_at < since]
            streams = [self._streams.pop(thread) for thread in idle]
        for stream in streams:
            self._drop(stream)

    def _take_stream(self, pages: PageRun) -> _Stream:
        """Return the calling thread's read-ahead state if `pages` are the pages that it was
        expected to read next. Otherwise discard that state, and return a new one.
        """
        self.drop_idle_streams()
        with self._lock:
            stream = self._streams.pop(threading.get_ident(), None)
        if stream is not None and stream.remaining != pages:
            self._drop(stream)
            stream = None
        return stream or _Stream(pages)

    def _drop(self, stream: _Stream) -> None:
        while stream.gets:
            self._end_get(stream.gets.pop(), 0)

    def _prefetch(self, stream: _Stream) -> None:
        with suppress(PoolError):
            while len(stream.gets) < MAX_GETS_IN_FLIGHT and self._start_get(stream, wait_s=0.0):
                pass

    def _start_get(self, stream: _Stream, wait_s: float) -> bool:
        """Start a backend get for the next pages that a loading thread will read and that have not
        been requested yet, waiting up to `wait_s` for room in the staging buffer. Return False if
        all of the thread's pages have already been requested, or if enough of them are in flight.
        """
        start, shape = sum(get.pages.num_pages for get in stream.gets), stream.remaining.shape
        num_in_flight = sum(get.pages.num_pages for get in stream.gets if not get.results.done())
        count = self.batch_sizer.num_pages_to_get(shape, num_in_flight)
        count = min(count, stream.remaining.num_pages - start)
        if not count:
            return False
        slots = self._context.allocate_slots(count, shape, wait_s)
        pages, tainted = stream.remaining.sliced(start, start + len(slots)), set[int]()
        try:
            results = self._client.start(partial(self._get, pages, slots, tainted))
        except PoolError:
            self._staging.release(slots, shape.size_bytes)
            raise
        self.batch_sizer.measure(results, shape)
        stream.gets.append(_Get(pages, slots, results, tainted))
        return True

    def _get(self, pages: PageRun, slots: list[int], tainted: set[int], backend: Backend) -> bytes:
        results = bytes([Result.FAILED]) * len(slots)
        since = time.time() - self._max_age_s(pages.owner.namespace)
        with self._staging.bounce_slots(len(slots), pages.shape.size_bytes) as bounce:
            exposed = slots[len(bounce) :]  # The library writes straight into these.
            try:
                results, _ = page_io.get(
                    backend,
                    pages.keys,
                    pages.shape,
                    slots,
                    since,
                    # Saves skip a key that is listed, so a lost value would never be replaced.
                    remove_missing=True,
                    bounce_addresses=bounce + exposed,
                )
            finally:
                pairs = zip(exposed, results[len(bounce) :], strict=True)
                tainted.update(
                    slot for slot, result in pairs if page_io.is_tainted(backend, result)
                )
        self._context.count("corrupt", results.count(Result.WRONG_SIZE))
        self._context.count("expired", results.count(Result.EXPIRED))
        if Result.FAILED in results:
            self._client.fail("a get failed")
        return results

    def _end_get(self, get: _Get, num_read: int) -> None:
        """Finish with a backend get: count `num_read` of its pages as fetched, cancel it if it has
        not started, and release its slots in the staging buffer.

        The slots are released only once the backend's client library has returned from the get,
        however late that is, because the library may write to them while the get runs.
        """

        def on_done(_: object) -> None:
            size_bytes = get.pages.shape.size_bytes
            self._staging.release(get.tainted, size_bytes, retire=True)
            self._staging.release(set(get.slots) - get.tainted, size_bytes)

        self._context.count("fetched", num_read, get.pages.shape)
        get.results.cancel()
        get.results.add_done_callback(on_done)


def _remove(pages: PageRun, backend: Backend) -> bytes:
    return page_io.remove(backend, pages.keys, pages.shape)
