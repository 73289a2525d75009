"""Writes under direct transfer: a commit starts a put, which ends behind the engine's back."""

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
from ascend_store.pool_client.direct.batch_sizer import PUTS_BEHIND, BatchSizer, codes_of
from ascend_store.pool_client.direct.context import DirectContext, only, payloads
from ascend_store.protocol.clients import Lease
from ascend_store.settings import format_size
from ascend_store.storage import page_io

logger = logging.getLogger(__name__)


class DirectSaver:
    def __init__(self, passage: DirectContext, flow: BatchSizer, timeout_s: float) -> None:
        self.error = ""
        """Why the store refuses puts, if it does."""
        self._passage, self._staging, self._client = passage, passage.staging, passage.client
        self._flow, self._timeout_s = flow, timeout_s
        self._lock = threading.Lock()
        self._puts: dict[Future[bytes], int] = {}
        self._logged: set[str] = set()

    @property
    def backlog_bytes(self) -> int:
        with self._lock:
            return sum(self._puts.values())

    @contextmanager
    def write(self, pages: PageRun, shards: Sequence[int]) -> Iterator[Lease]:
        deadline = time.monotonic() + self._timeout_s
        pages = only(pages, shards)
        shape, pages = pages.shape, pages.cut(0, self._flow.num_pages(pages.shape))
        found = self._client.result(self._client.start(partial(_exists, pages)), deadline)
        absent = [i for i, result in enumerate(found) if result != Result.OK]
        slots = self._room_to_put(len(absent), shape, deadline) if absent else []
        count = absent[len(slots)] if len(slots) < len(absent) else len(found)
        lease = Lease(np.zeros((count, len(shards)), np.int64))
        lease.addresses[absent[: len(slots)]] = payloads(slots, shape, shards)
        keys = b"".join(pages.cut(i, i + 1).keys for i in absent[: len(slots)])
        try:
            yield lease
            if lease.committed and slots:
                self._put(PageRun(keys, b"", shape), slots)
                slots = []
        finally:
            self._staging.end(slots, shape.size_bytes)

    def _room_to_put(self, count: int, shape: PageShape, deadline: float) -> list[int]:
        while True:
            with self._lock:
                puts = [put for put in self._puts if not put.done()]
            if len(puts) < PUTS_BEHIND:
                return self._passage.take(count, shape, deadline - time.monotonic())
            if not wait(puts, deadline - time.monotonic(), FIRST_COMPLETED).done:
                with self._lock:  # they are an outage by now, and must not hold up saves after it
                    self._puts = {put: n for put, n in self._puts.items() if put not in puts}
                raise PoolError(Reason.BACKEND_LATE)

    def _put(self, pages: PageRun, slots: list[int]) -> None:
        def put(backend: Backend) -> bytes:
            results = page_io.put(backend, pages.keys, pages.shape, slots)
            if Result.FAILED in results:
                self._client.fail("a put failed")
            if Result.OK in results:
                self.error = ""
            elif Result.FULL in results:
                size = format_size(pages.shape.size_bytes)
                self._say(backend.refusal or f"it has no room for a page of {size}")
            return results

        def end(results: Future[bytes]) -> None:
            codes = codes_of(results, len(slots))
            self._passage.count("written", codes.count(Result.OK), pages.shape)
            self._passage.count("refused", codes.count(Result.FULL))
            self._passage.count("shed", codes.count(Result.FAILED))
            self._staging.end(slots, pages.shape.size_bytes)
            with self._lock:
                self._puts.pop(results, None)

        results = self._client.start(put)
        with self._lock:
            self._puts[results] = len(slots) * pages.shape.size_bytes
        self._flow.measure(results, pages.shape)
        results.add_done_callback(end)

    def _say(self, error: str) -> None:
        self.error = error
        if error not in self._logged:
            self._logged.add(error)
            logger.warning("the backend (%s) takes no pages: %s", self._client.label, error)


def _exists(pages: PageRun, backend: Backend) -> bytes:
    return page_io.exists(backend, pages.keys, pages.shape)
