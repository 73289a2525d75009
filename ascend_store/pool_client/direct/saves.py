"""Saves under direct transfer. A worker copies pages into the staging buffer and commits them, and
they are then put in the backend in the background.
"""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from functools import partial

import numpy as np

from ascend_store.core.backend import Backend, Result
from ascend_store.core.pages import PageRun, PageShape
from ascend_store.core.reasons import PoolError, Reason
from ascend_store.pool_client.direct.batch_sizer import MAX_PUTS_IN_FLIGHT, BatchSizer, result_codes
from ascend_store.pool_client.direct.context import DirectContext, payload_addresses, select_shards
from ascend_store.protocol.clients import Lease
from ascend_store.settings import format_size
from ascend_store.storage import page_io
from ascend_store.storage.refusal_log import RefusalLog

logger = logging.getLogger(__name__)


class DirectSaver:
    """Serves write leases under direct transfer. It leases slots of the staging buffer, and puts
    the pages in the backend once the lease is committed.
    """

    def __init__(self, context: DirectContext, batch_sizer: BatchSizer, timeout_s: float) -> None:
        self._context = context
        self._staging = context.staging
        self._client = context.client
        self._batch_sizer = batch_sizer
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        self._puts: dict[Future[bytes], int] = {}
        """The size in bytes of each put in flight."""
        self._refusals = RefusalLog(f"the backend ({context.client.label})", logger)

    @property
    def error(self) -> str:
        """The reason why the backend refuses to store pages. It is empty if the backend has stored
        a page since its last refusal.
        """
        return self._refusals.error

    @property
    def backlog_bytes(self) -> int:
        with self._lock:
            return sum(self._puts.values())

    @contextmanager
    def write(self, pages: PageRun, shards: Sequence[int]) -> Iterator[Lease]:
        """Yield a lease on staging memory, into which the caller copies these `shards` of as many
        leading `pages` as fit. A page that the backend already has gets the address 0, and need not
        be copied.

        The addresses are valid until the `with` block ends. If the caller has committed the lease
        by then, the put of the pages to the backend starts in the background.
        """
        deadline = time.monotonic() + self._timeout_s
        pages = select_shards(pages, shards)
        shape, pages = pages.shape, pages.sliced(0, self._batch_sizer.num_pages(pages.shape))
        found = self._client.result(self._client.start(partial(_exists, pages)), deadline)
        absent = [i for i, result in enumerate(found) if result != Result.OK]
        slots = self._wait_for_slots(len(absent), shape, deadline) if absent else []
        count = absent[len(slots)] if len(slots) < len(absent) else len(found)
        lease = Lease(np.zeros((count, len(shards)), np.int64))
        lease.addresses[absent[: len(slots)]] = payload_addresses(slots, shape, shards)
        keys = b"".join(pages.sliced(i, i + 1).keys for i in absent[: len(slots)])
        try:
            yield lease
            if lease.committed and slots:
                self._put(PageRun(keys, b"", shape), slots)
                slots = []
        finally:
            self._staging.release(slots, shape.size_bytes)

    def _wait_for_slots(self, count: int, shape: PageShape, deadline: float) -> list[int]:
        """Wait until fewer than `MAX_PUTS_IN_FLIGHT` puts are in flight, and return the addresses
        of 1 to `count` staging slots, each for one page. Raise `PoolError` if there is none by
        `deadline`.
        """
        while True:
            with self._lock:
                puts = [put for put in self._puts if not put.done()]
            if len(puts) < MAX_PUTS_IN_FLIGHT:
                return self._context.allocate_slots(count, shape, deadline - time.monotonic())
            if not wait(puts, deadline - time.monotonic(), FIRST_COMPLETED).done:
                # These puts have timed out, and must not delay the saves after the outage.
                with self._lock:
                    self._puts = {put: n for put, n in self._puts.items() if put not in puts}
                raise PoolError(Reason.BACKEND_LATE)

    def _put(self, pages: PageRun, slots: list[int]) -> None:
        def put(backend: Backend) -> bytes:
            results = page_io.put(backend, pages.keys, pages.shape, slots)
            if Result.FAILED in results:
                self._client.fail("a put failed")
            if Result.OK in results:
                self._refusals.record("")
            elif Result.FULL in results:
                size = format_size(pages.shape.size_bytes)
                self._refusals.record(backend.refusal or f"it has no room for a page of {size}")
            return results

        def on_done(results: Future[bytes]) -> None:
            codes = result_codes(results, len(slots))
            self._context.count("written", codes.count(Result.OK), pages.shape)
            self._context.count("refused", codes.count(Result.FULL))
            self._context.count("shed", codes.count(Result.FAILED))
            self._staging.release(slots, pages.shape.size_bytes)
            with self._lock:
                self._puts.pop(results, None)

        results = self._client.start(put)
        with self._lock:
            self._puts[results] = len(slots) * pages.shape.size_bytes
        self._batch_sizer.measure(results, pages.shape)
        results.add_done_callback(on_done)


def _exists(pages: PageRun, backend: Backend) -> bytes:
    return page_io.exists(backend, pages.keys, pages.shape)
