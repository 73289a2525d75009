"""A backend's client inside an engine: calls with deadlines, and the circuit breaker.

A thread cannot be killed, as a node's child is. So a call is abandoned at its deadline, and goes
on owning its memory until it returns.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from math import inf
from typing import Any, TypeVar

from ascend_store.compat import result_within
from ascend_store.core.backend import Backend, Result, one_line
from ascend_store.core.errors import StoreError
from ascend_store.core.reasons import PoolError, Reason
from ascend_store.pool_client.direct.staging import StagingBuffer
from ascend_store.storage import layout_directory, page_io
from ascend_store.utils.threads import Threads

logger = logging.getLogger(__name__)

T = TypeVar("T")

SCRATCH_BYTES = layout_directory.SCRATCH_BYTES + page_io.PROBE.size_bytes
_MAX_THREADS = 32
_MIN_PAUSE_S, _MAX_PAUSE_S = 0.25, 4.0
_STABLE_S = 30.0
_WATCH_S = 0.25
_LATE = "it does not answer"


class DirectBackendClient:
    """After a failure or a missed deadline it is *down*, and calls fail at once, until a small
    value has gone to the store and come back. Thread-safe.
    """

    def __init__(
        self,
        label: str,
        connect: Callable[[], Backend],
        enter: Callable[[], None],
        staging: StagingBuffer,
        timeout_s: float,
    ) -> None:
        """`enter` runs first on each thread that calls the library."""
        self.label, self.error, self.num_outages = label, "", 0
        self.has_tried = threading.Event()
        self._connect, self._staging, self._timeout_s = connect, staging, timeout_s
        self._threads = Threads(_MAX_THREADS, "ascend-store-backend", enter)
        self._changed = threading.Condition()
        self._backend: Backend | None = None
        self._is_registered = self._is_closed = False
        self._up_at: float | None = None
        self._pause_s = 0.0
        self._deadlines: dict[Future[Any], float] = {}
        threading.Thread(target=self._keep, name="ascend-store-breaker", daemon=True).start()

    @property
    def is_up(self) -> bool:
        return self._up_at is not None

    @property
    def is_connected(self) -> bool:
        return self._backend is not None

    def start(self, call: Callable[[Backend], T]) -> Future[T]:
        """Raises `PoolError` while down. A call that raises, or runs late, is an outage."""
        with self._changed:
            if (backend := self._backend) is None or not self.is_up:
                raise PoolError(Reason.BACKEND_DOWN)
            up_at, future = self._up_at, self._threads.submit(lambda: call(backend))
            self._deadlines[future] = time.monotonic() + self._timeout_s

        def on_done(future: Future[T]) -> None:
            with self._changed:
                self._deadlines.pop(future, None)
                is_news = self._up_at == up_at  # and not of an outage that has ended
                if is_news and not future.cancelled() and (error := future.exception()):
                    self.fail(one_line(error))

        future.add_done_callback(on_done)
        return future

    def result(self, future: Future[T], deadline: float) -> T:
        if not wait([future], max(0.0, deadline - time.monotonic())).done:
            self.fail(_LATE)
            future.cancel()
            raise PoolError(Reason.BACKEND_LATE)
        if future.cancelled() or future.exception():
            raise PoolError(Reason.BACKEND_DOWN)
        return future.result()

    def fail(self, error: str, for_good: bool = False) -> None:
        with self._changed:
            if self._up_at is not None:
                self.num_outages += 1
                if time.monotonic() > self._up_at + _STABLE_S:
                    self._pause_s = _MIN_PAUSE_S
            if self._up_at is not None or (for_good and self._pause_s < inf):
                self._up_at, self.error = None, ""
                self._say(error)
                self._pause_s = inf if for_good else self._pause_s
                self._deadlines = dict.fromkeys(self._deadlines, inf)
                self._changed.notify_all()

    def close(self) -> bool:
        """Let the calls in flight end, within their deadlines. False if the library still runs."""
        with self._changed:
            self._is_closed, was_up, self._up_at = True, self.is_up, None
            calls, backend = list(self._deadlines), self._backend
            self._changed.notify_all()
        is_quiet = was_up and not wait(calls, self._timeout_s).not_done
        if is_quiet and backend is not None:  # closing under a running call could crash
            is_quiet = not wait([self._threads.submit(backend.close)], self._timeout_s).not_done
        self._threads.close()
        return is_quiet and not self.num_outages

    def _keep(self) -> None:
        while True:
            with self._changed:
                while self.is_up:
                    self._changed.wait(_WATCH_S)
                    if time.monotonic() > min(self._deadlines.values(), default=inf):
                        self.fail(_LATE)
                if self._pause_s == inf or self._changed.wait_for(
                    lambda: self._is_closed, self._pause_s
                ):
                    return
            try:
                self._recover()
                error = ""
            except Exception as caught:
                error = _LATE if isinstance(caught, TimeoutError) else one_line(caught)
            with self._changed:
                if self._is_closed or self._pause_s == inf:
                    return
                self._pause_s = min(max(_MIN_PAUSE_S, 2 * self._pause_s), _MAX_PAUSE_S)
                self._up_at = None if error else time.monotonic()
                self._say(error)
            self.has_tried.set()

    def _recover(self) -> None:
        if (old := self._backend) is not None and not old.reconnects:
            self._backend, self._is_registered = None, False
            if not self._deadlines:
                self._threads.submit(old.close)
        # No deadline: lending may take minutes, and a library cannot be started twice at once.
        backend = self._backend = self._backend or self._threads.submit(self._connect).result()
        if not self._is_registered:
            self._threads.submit(lambda: backend.register(*self._staging.region)).result()
            self._is_registered = True
        probe = self._threads.submit(lambda: self._probe(backend))
        try:
            result_within(probe, self._timeout_s)
        finally:
            probe.cancel()

    def _probe(self, backend: Backend) -> None:
        """A store may answer lookups and move no data, and each get that fails costs staging."""
        result, _ = page_io.round_trip(
            backend, self._staging.scratch + layout_directory.SCRATCH_BYTES
        )
        if result in (Result.FAILED, Result.WRONG_SIZE):
            raise StoreError("it answers, but a test value does not get there and back")

    def _say(self, error: str) -> None:
        """One line when the state changes, not one for each attempt."""
        if error and not self.error:
            logger.warning("the backend (%s) is down: %s", self.label, error)
        elif self.error and not error:
            logger.info("the backend (%s) is up again", self.label)
        self.error = error
