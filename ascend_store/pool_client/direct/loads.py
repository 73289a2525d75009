"""Reads under direct transfer: gets into staging, which run ahead of the copies to the device."""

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
from ascend_store.pool_client.direct.batch_sizer import GETS_AHEAD, BatchSizer
from ascend_store.pool_client.direct.context import DirectContext, only, payloads
from ascend_store.protocol.clients import Lease
from ascend_store.storage import page_io

_REASONS = {Result.MISSING: Reason.EVICTED} | page_io.LOSSES


class _Get(NamedTuple):
    pages: PageRun
    slots: list[int]
    results: Future[bytes]
    tainted: set[int]
    """Of the slots. It is final once `results` is done."""


@dataclass
class _Stream:
    """The gets that are ahead of one thread's copies."""

    rest: PageRun
    """What the thread is expected to read next."""
    gets: deque[_Get] = field(default_factory=deque)
    used_at: float = 0.0


class DirectLoader:
    def __init__(
        self,
        passage: DirectContext,
        flow: BatchSizer,
        timeout_s: float,
        max_age_s: Callable[[str], float],
    ) -> None:
        """`max_age_s` is given a namespace."""
        self._passage, self._staging, self._client = passage, passage.staging, passage.client
        self.flow, self._timeout_s, self._max_age_s = flow, timeout_s, max_age_s
        self._lock = threading.Lock()
        self._streams: dict[int, _Stream] = {}

    @contextmanager
    def read(self, pages: PageRun, shards: Sequence[int]) -> Iterator[Lease]:
        deadline = time.monotonic() + self._timeout_s
        stream = self._stream(only(pages, shards))
        try:
            if not stream.gets:
                self._get_more(stream, wait_s=deadline - time.monotonic())
            if not self.flow.is_wary:
                self._get_ahead(stream)
            get = stream.gets[0]
            results = self._client.result(get.results, deadline)
            count = len(results) - len(results.lstrip(bytes([Result.OK])))
            if results[0] == Result.EXPIRED:  # or each later load would find one more
                self._client.start(partial(_remove, stream.rest))
            if not count:
                raise PoolError(_REASONS.get(Result(results[0]), Reason.BACKEND_DOWN))
            if count == len(results):
                self._get_ahead(stream)
            yield Lease(payloads(get.slots[:count], get.pages.shape, shards))
        except BaseException as error:
            if isinstance(error, PoolError) and error.reason is Reason.BACKEND_LATE:
                self.flow.start_over()
            self._drop(stream)
            raise
        self._end_get(stream.gets.popleft(), count)
        if count < len(results):  # the reader gets to the page that failed next
            rest = get.pages.cut(count, len(results))
            failed: Future[bytes] = Future()
            failed.set_result(results[count:])
            self._drop(stream)
            stream.gets.append(_Get(rest, [], failed, set()))
        stream.rest, stream.used_at = stream.rest.cut(count, pages.num_pages), time.monotonic()
        if stream.gets:
            with self._lock:
                self._streams[threading.get_ident()] = stream

    def drop_idle_streams(self, idle_s: float | None = None) -> None:
        """A load that is given up does not say so."""
        since = time.monotonic() - (self._timeout_s if idle_s is None else idle_s)
        with self._lock:
            idle = [thread for thread, each in self._streams.items() if each.used_at < since]
            streams = [self._streams.pop(thread) for thread in idle]
        for stream in streams:
            self._drop(stream)

    def _stream(self, pages: PageRun) -> _Stream:
        self.drop_idle_streams()
        with self._lock:
            stream = self._streams.pop(threading.get_ident(), None)
        if stream is not None and stream.rest != pages:
            self._drop(stream)
            stream = None
        return stream or _Stream(pages)

    def _drop(self, stream: _Stream) -> None:
        while stream.gets:
            self._end_get(stream.gets.pop(), 0)

    def _get_ahead(self, stream: _Stream) -> None:
        with suppress(PoolError):
            while len(stream.gets) < GETS_AHEAD and self._get_more(stream, wait_s=0.0):
                pass

    def _get_more(self, stream: _Stream, wait_s: float) -> bool:
        start, shape = sum(get.pages.num_pages for get in stream.gets), stream.rest.shape
        if not (count := min(self.flow.num_pages(shape), stream.rest.num_pages - start)):
            return False
        slots = self._passage.take(count, shape, wait_s)
        pages, tainted = stream.rest.cut(start, start + len(slots)), set[int]()
        try:
            results = self._client.start(partial(self._get, pages, slots, tainted))
        except PoolError:
            self._staging.end(slots, shape.size_bytes)
            raise
        self.flow.measure(results, shape)
        stream.gets.append(_Get(pages, slots, results, tainted))
        return True

    def _get(self, pages: PageRun, slots: list[int], tainted: set[int], backend: Backend) -> bytes:
        results = bytes([Result.FAILED]) * len(slots)
        since = time.time() - self._max_age_s(pages.origin.namespace)
        with self._staging.bounce_slots(len(slots), pages.shape.size_bytes) as bounce:
            exposed = slots[len(bounce) :]  # the library writes straight into these
            try:
                results, _ = page_io.get(
                    backend,
                    pages.keys,
                    pages.shape,
                    slots,
                    since,
                    unlist=True,  # saves skip a listed key, so a lost value would never be mended
                    bounce_addresses=bounce + exposed,
                )
            finally:
                pairs = zip(exposed, results[len(bounce) :], strict=True)
                tainted.update(
                    slot for slot, result in pairs if page_io.is_tainted(backend, result)
                )
        self._passage.count("corrupt", results.count(Result.WRONG_SIZE))
        self._passage.count("expired", results.count(Result.EXPIRED))
        if Result.FAILED in results:
            self._client.fail("a get failed")
        return results

    def _end_get(self, get: _Get, num_read: int) -> None:
        """The slots end when the library has returned, however late that is."""

        def end(_: object) -> None:
            size_bytes = get.pages.shape.size_bytes
            self._staging.end(get.tainted, size_bytes, retire=True)
            self._staging.end(set(get.slots) - get.tainted, size_bytes)

        self._passage.count("fetched", num_read, get.pages.shape)
        get.results.cancel()
        get.results.add_done_callback(end)


def _remove(pages: PageRun, backend: Backend) -> bytes:
    return page_io.remove(backend, pages.keys, pages.shape)
