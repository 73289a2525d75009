"""The worker's half of the pool under direct transfer: slots of staging, handed to the backend."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ascend_store.backend import directory, shards
from ascend_store.backend.driver import Driver
from ascend_store.backend.speed import WINDOW_S, Speed
from ascend_store.core.backend import Backend, Result
from ascend_store.core.layouts import DIRECT
from ascend_store.core.pages import Pages, Shape
from ascend_store.core.pool import Lease, Pinner
from ascend_store.core.reasons import PoolError, Reason
from ascend_store.pool import wire
from ascend_store.pool.liaison import START_TIMEOUT_S, Liaison
from ascend_store.pool.staging import Staging
from ascend_store.pool.store_client import SCRATCH_BYTES, StoreClient
from ascend_store.settings import Settings, format_size

logger = logging.getLogger(__name__)

_GETS_AHEAD, _PUTS_BEHIND = 4, 2
_SPEED_LASTS_S = 10.0
"""A store that is thought too slow gets no loads, and would never be seen to have recovered."""
_REASONS = {Result.MISSING: Reason.EVICTED} | shards.LOSSES


class _Get(NamedTuple):
    pages: Pages
    slots: list[int]
    results: Future[bytes]
    tainted: set[int]
    """Of the slots. It is final once `results` is done."""


@dataclass
class _Stream:
    """The gets that are ahead of one thread's copies."""

    rest: Pages
    """What the thread is expected to read next."""
    gets: deque[_Get] = field(default_factory=deque)
    used_at: float = 0.0


class _Flow:
    """How much one call may move. After an outage it starts again from one page, so that a store
    which goes on failing retires little staging.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = self._earned_bytes = limit_bytes
        self._speed, self._measured_at = Speed(), -inf
        self._lock = threading.Lock()

    @property
    def bytes_per_s(self) -> float:
        with self._lock:
            is_fresh = time.monotonic() < self._measured_at + _SPEED_LASTS_S
            return self._speed.bytes_per_s if is_fresh else inf

    @property
    def is_wary(self) -> bool:
        return not self._earned_bytes

    def num_pages(self, shape: Shape) -> int:
        size_bytes = min(self._earned_bytes, self.bytes_per_s * WINDOW_S / _GETS_AHEAD)
        return max(1, int(size_bytes) // shape.size_bytes)

    def measure(self, results: Future[bytes], shape: Shape) -> None:
        with self._lock:
            mark = self._speed.begin(time.monotonic())

        def end(_: object) -> None:
            codes = _codes(results, 1)
            moved_bytes = codes.count(Result.OK) * shape.size_bytes
            with self._lock:
                self._speed.end(time.monotonic(), mark, moved_bytes)
                self._measured_at = time.monotonic() if moved_bytes else self._measured_at
                earned_bytes = min(self._limit_bytes, self._earned_bytes + moved_bytes)
                self._earned_bytes = 0 if Result.FAILED in codes else earned_bytes

        results.add_done_callback(end)

    def start_over(self) -> None:
        self._earned_bytes = 0


class DirectMemory:
    """A `PoolMemory`. It keeps no page: a read is a get, and a commit starts a put."""

    place = DIRECT

    def __init__(
        self, settings: Settings, driver: Driver, device: Pinner, num_local_ranks: int, engine: str
    ) -> None:
        self._settings, self._engine = settings, engine
        self._lend_bytes = 0
        if driver.needs_device:  # the node has none, so it cannot lend
            total = settings.backend_memory
            self._lend_bytes = driver.memory_bytes if total is None else total // num_local_ranks
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._streams: dict[int, _Stream] = {}
        self._puts: dict[Future[bytes], int] = {}
        self._has_warned = False
        self._put_error = ""
        self._logged: set[str] = set()
        # Half of the staging is enough to keep both ways busy.
        self._getting = _Flow(min(shards.GET_BYTES, settings.staging_memory // 4 // _GETS_AHEAD))
        self._putting = _Flow(min(shards.PUT_BYTES, settings.staging_memory // 4 // _PUTS_BEHIND))
        self._liaison = Liaison(settings, num_local_ranks, self._report, self._run_errand)
        self._staging = Staging(settings.staging_memory, SCRATCH_BYTES)
        self._client = StoreClient(
            driver.label,
            lambda: driver.connect_in_engine(settings.tier_timeout, device.index, self._lend_bytes),
            device.enter,
            self._staging,
            settings.transfer_timeout,
        )

    def start(self) -> None:
        """Have the store and the node there for the first request, if they can be had."""
        self._client.has_tried.wait(START_TIMEOUT_S)
        self._liaison.start()
        size = format_size(self._staging.size_bytes)
        logger.info("direct transfer to %s, through %s of staging", self._client.label, size)

    @contextmanager
    def read(self, pages: Pages, shards: Sequence[int]) -> Iterator[Lease]:
        deadline = time.monotonic() + self._settings.transfer_timeout
        stream = self._stream(_only(pages, shards))
        try:
            if not stream.gets:
                self._get_more(stream, wait_s=deadline - time.monotonic())
            if not self._getting.is_wary:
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
            yield Lease(_payloads(get.slots[:count], get.pages.shape, shards))
        except BaseException as error:
            if isinstance(error, PoolError) and error.reason is Reason.BACKEND_LATE:
                self._getting.start_over()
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

    @contextmanager
    def write(self, pages: Pages, shards: Sequence[int]) -> Iterator[Lease]:
        deadline = time.monotonic() + self._settings.transfer_timeout
        pages = _only(pages, shards)
        shape, pages = pages.shape, pages.cut(0, self._putting.num_pages(pages.shape))
        self._drop_idle_streams()
        found = self._client.result(self._client.start(partial(_exists, pages)), deadline)
        absent = [i for i, result in enumerate(found) if result != Result.OK]
        slots = self._room_to_put(len(absent), shape, deadline) if absent else []
        count = absent[len(slots)] if len(slots) < len(absent) else len(found)
        lease = Lease(np.zeros((count, len(shards)), np.int64))
        lease.addresses[absent[: len(slots)]] = _payloads(slots, shape, shards)
        keys = b"".join(pages.cut(i, i + 1).keys for i in absent[: len(slots)])
        try:
            yield lease
            if lease.committed and slots:
                self._put(Pages(keys, b"", shape), slots)
                slots = []
        finally:
            self._staging.end(slots, shape.size_bytes)

    def pin_for(self, device: Pinner) -> None:
        self._staging.pin(device)

    def close(self) -> None:
        if self._liaison.is_closed:
            return
        self._drop_idle_streams(idle_s=-1)
        is_quiet = self._client.close()
        self._liaison.close()
        self._staging.close(may_be_written=not is_quiet)

    # Loads

    def _stream(self, pages: Pages) -> _Stream:
        self._drop_idle_streams()
        with self._lock:
            stream = self._streams.pop(threading.get_ident(), None)
        if stream is not None and stream.rest != pages:
            self._drop(stream)
            stream = None
        return stream or _Stream(pages)

    def _drop_idle_streams(self, idle_s: float | None = None) -> None:
        """A load that is given up does not say so."""
        since = time.monotonic() - (self._settings.transfer_timeout if idle_s is None else idle_s)
        with self._lock:
            idle = [thread for thread, each in self._streams.items() if each.used_at < since]
            streams = [self._streams.pop(thread) for thread in idle]
        for stream in streams:
            self._drop(stream)

    def _drop(self, stream: _Stream) -> None:
        while stream.gets:
            self._end_get(stream.gets.pop(), 0)

    def _get_ahead(self, stream: _Stream) -> None:
        with suppress(PoolError):
            while len(stream.gets) < _GETS_AHEAD and self._get_more(stream, wait_s=0.0):
                pass

    def _get_more(self, stream: _Stream, wait_s: float) -> bool:
        start, shape = sum(get.pages.num_pages for get in stream.gets), stream.rest.shape
        if not (count := min(self._getting.num_pages(shape), stream.rest.num_pages - start)):
            return False
        slots = self._take(count, shape, wait_s)
        pages, tainted = stream.rest.cut(start, start + len(slots)), set[int]()
        try:
            results = self._client.start(partial(self._get, pages, slots, tainted))
        except PoolError:
            self._staging.end(slots, shape.size_bytes)
            raise
        self._getting.measure(results, shape)
        stream.gets.append(_Get(pages, slots, results, tainted))
        return True

    def _get(self, pages: Pages, slots: list[int], tainted: set[int], backend: Backend) -> bytes:
        results = bytes([Result.FAILED]) * len(slots)
        since = time.time() - self._liaison.max_age_s(pages.origin.namespace)
        try:
            # Saves skip what the store lists, so a key without its value would never be mended.
            results, _ = shards.get(backend, pages.keys, pages.shape, slots, since, unlist=True)
        finally:
            pairs = zip(slots, results, strict=True)
            tainted.update(slot for slot, result in pairs if shards.is_tainted(backend, result))
        self._count("corrupt", results.count(Result.WRONG_SIZE))
        self._count("expired", results.count(Result.EXPIRED))
        if Result.FAILED in results:
            self._client.fail("a get failed")
        return results

    def _end_get(self, get: _Get, num_read: int) -> None:
        """The slots end when the library has returned, however late that is."""

        def end(_: object) -> None:
            size_bytes = get.pages.shape.size_bytes
            self._staging.end(get.tainted, size_bytes, retire=True)
            self._staging.end(set(get.slots) - get.tainted, size_bytes)

        self._count("fetched", num_read, get.pages.shape)
        get.results.cancel()
        get.results.add_done_callback(end)

    # Saves

    def _room_to_put(self, count: int, shape: Shape, deadline: float) -> list[int]:
        while True:
            with self._lock:
                puts = [put for put in self._puts if not put.done()]
            if len(puts) < _PUTS_BEHIND:
                return self._take(count, shape, deadline - time.monotonic())
            if not wait(puts, deadline - time.monotonic(), FIRST_COMPLETED).done:
                with self._lock:  # they are an outage by now, and must not hold up saves after it
                    self._puts = {put: n for put, n in self._puts.items() if put not in puts}
                raise PoolError(Reason.BACKEND_LATE)

    def _put(self, pages: Pages, slots: list[int]) -> None:
        def put(backend: Backend) -> bytes:
            results = shards.put(backend, pages.keys, pages.shape, slots)
            if Result.FAILED in results:
                self._client.fail("a put failed")
            if Result.OK in results:
                self._put_error = ""
            elif Result.FULL in results:
                size = format_size(pages.shape.size_bytes)
                self._say(backend.refusal or f"it has no room for a page of {size}")
            return results

        def end(results: Future[bytes]) -> None:
            codes = _codes(results, len(slots))
            self._count("written", codes.count(Result.OK), pages.shape)
            self._count("refused", codes.count(Result.FULL))
            self._count("shed", codes.count(Result.FAILED))
            self._staging.end(slots, pages.shape.size_bytes)
            with self._lock:
                self._puts.pop(results, None)

        results = self._client.start(put)
        with self._lock:
            self._puts[results] = len(slots) * pages.shape.size_bytes
        self._putting.measure(results, pages.shape)
        results.add_done_callback(end)

    def _say(self, error: str) -> None:
        self._put_error = error
        if error not in self._logged:
            self._logged.add(error)
            logger.warning("the backend (%s) takes no pages: %s", self._client.label, error)

    # Both

    def _take(self, count: int, shape: Shape, wait_s: float) -> list[int]:
        if not self._client.is_up:
            raise PoolError(Reason.BACKEND_DOWN)
        if slots := self._staging.take(count, shape.size_bytes, wait_s):
            return slots
        size, staging = format_size(shape.size_bytes), self._staging
        if slots is None and shape.size_bytes <= staging.size_bytes:
            self._client.fail(
                f"failed gets have retired {format_size(staging.retired_bytes)} of staging_memory, "
                f"and a page of {size} no longer fits; restart the engine",
                for_good=True,
            )
            raise PoolError(Reason.BACKEND_DOWN)
        if slots is None and not self._has_warned:
            self._has_warned = True
            logger.warning("pages of %s are not pooled: raise the setting staging_memory", size)
        raise PoolError(Reason.POOL_FULL)

    def _count(self, what: str, num_pages: int, shape: Shape | None = None) -> None:
        with self._lock:
            self._counts[f"pages_{what}.direct"] += num_pages
            if shape is not None:
                self._counts[f"bytes_{what}.direct"] += num_pages * sum(shape.sizes)

    def _report(self) -> tuple[wire.Rank, Counter[str]]:
        self._drop_idle_streams()
        client, staging = self._client, self._staging
        with self._lock:
            counts = self._counts + Counter({"outages.direct": client.num_outages})
            backlog_bytes = sum(self._puts.values())
        speed = self._getting.bytes_per_s
        rank = wire.Rank(
            engine=self._engine,
            name=client.label,
            state="up" if client.is_up else "down" if client.error else "connecting",
            error=client.error,
            put_error=self._put_error,
            staging_bytes=staging.size_bytes,
            leased_bytes=max(0, staging.leased_bytes),
            retired_bytes=staging.retired_bytes,
            backlog_bytes=backlog_bytes,
            lent_bytes=self._lend_bytes * client.is_connected,
            get_bytes_per_s=None if speed == inf else max(1, round(speed)),
        )
        return rank, counts

    def _run_errand(self, errand: wire.Exchange | wire.Probe) -> wire.Listed:
        def run(backend: Backend) -> wire.Listed:
            scratch = self._staging.scratch
            if isinstance(errand, wire.Probe):
                return wire.Listed(id=errand.id, error=shards.round_trip(backend, scratch)[1])
            found = directory.exchange(backend, scratch, errand.directory, dict(errand.listings))
            if found is None:
                return wire.Listed(id=errand.id, error="a get failed")
            return wire.Listed(id=errand.id, listings=(*found.items(),))

        deadline = time.monotonic() + self._settings.transfer_timeout
        try:
            return self._client.result(self._client.start(run), deadline)
        except PoolError as error:
            return wire.Listed(id=errand.id, error=self._client.error or error.reason)


def _remove(pages: Pages, backend: Backend) -> bytes:
    return shards.remove(backend, pages.keys, pages.shape)


def _exists(pages: Pages, backend: Backend) -> bytes:
    return shards.exists(backend, pages.keys, pages.shape)


def _only(pages: Pages, wanted: Sequence[int]) -> Pages:
    """Each rank moves its own shards."""
    sizes = tuple(size * (i in wanted) for i, size in enumerate(pages.shape.sizes))
    return pages._replace(shape=pages.shape._replace(sizes=sizes), tiers=b"")


def _payloads(slots: list[int], shape: Shape, wanted: Sequence[int]) -> NDArray[np.int64]:
    offsets = np.array(shape.payload_offsets(wanted), np.int64)
    return np.array(slots, np.int64)[:, None] + offsets


def _codes(results: Future[bytes], count: int) -> bytes:
    failed = results.cancelled() or results.exception()
    return bytes([Result.FAILED]) * count if failed else results.result()
