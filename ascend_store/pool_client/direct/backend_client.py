"""A backend's client inside an engine's process: calls with deadlines, behind a circuit breaker.

The node runs such calls in a child process, which it kills if a call hangs. Here they run on
threads, which cannot be killed. So a call that misses its deadline is only abandoned, and its
memory is not reused until the backend's library returns from it.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from ascend_store.compat import result_within
from ascend_store.core.backend import Backend, Result, one_line
from ascend_store.core.errors import StoreError
from ascend_store.core.reasons import PoolError, Reason
from ascend_store.ipc.pending_calls import PendingCalls
from ascend_store.pool_client.direct.staging import StagingBuffer
from ascend_store.storage import layout_directory, page_io
from ascend_store.utils.circuit_breaker import CircuitBreaker
from ascend_store.utils.threads import Threads

logger = logging.getLogger(__name__)

T = TypeVar("T")

SCRATCH_BYTES = layout_directory.SCRATCH_BYTES + page_io.PROBE.size_bytes
_MAX_THREADS = 32
_DEADLINE_CHECK_INTERVAL_S = 0.25
_TIMEOUT_ERROR = "it does not answer"


class DirectBackendClient:
    """Runs calls to a backend on background threads. It is thread-safe.

    After an error or a missed deadline the backend is down, and calls fail at once. A monitor
    thread brings it up again once a test value has been written and read back.
    """

    def __init__(
        self,
        label: str,
        connect: Callable[[], Backend],
        enter: Callable[[], None],
        staging: StagingBuffer,
        timeout_s: float,
    ) -> None:
        """Start to connect to the backend in the background, by calling `connect`.

        Each background thread runs `enter`, which selects the rank's device, before its first call.
        """
        self.label = label
        self.has_tried = threading.Event()
        """Set when the first attempt to connect has ended, with or without success."""
        self._connect = connect
        self._staging = staging
        self._timeout_s = timeout_s
        self._threads = Threads(_MAX_THREADS, "ascend-store-backend", enter)
        self._changed = threading.Condition()
        self._breaker = CircuitBreaker(f"the backend ({label})", logger)
        self._pending: PendingCalls[Future[Any]] = PendingCalls()
        self._backend: Backend | None = None
        self._is_registered = False
        self._is_stopped = False
        """Whether the client is closed or has failed permanently, and so will not connect again."""
        threading.Thread(target=self._monitor, name="ascend-store-breaker", daemon=True).start()

    @property
    def is_up(self) -> bool:
        return self._breaker.is_up and not self._is_stopped

    @property
    def is_connected(self) -> bool:
        """Whether the backend's client library has a connection. That can be true even while the
        circuit breaker treats the backend as down.
        """
        return self._backend is not None

    @property
    def error(self) -> str:
        return self._breaker.error

    @property
    def num_outages(self) -> int:
        return self._breaker.num_outages

    def start(self, call: Callable[[Backend], T]) -> Future[T]:
        """Start `call` on a background thread, or raise `PoolError` while the backend is down.

        A call that raises or times out takes the backend down.
        """
        with self._changed:
            backend = self._backend
            if backend is None or not self.is_up:
                raise PoolError(Reason.BACKEND_DOWN)
            up_since = self._breaker.up_since
            future = self._threads.submit(lambda: call(backend))
            call_id = self._pending.add(future, time.monotonic(), self._timeout_s)

        def on_done(future: Future[T]) -> None:
            with self._changed:
                self._pending.pop(call_id)
                # A call from before the last outage says nothing about the backend's state.
                is_current = self._breaker.up_since == up_since
                if is_current and not future.cancelled() and (error := future.exception()):
                    self.fail(one_line(error))

        future.add_done_callback(on_done)
        return future

    def result(self, future: Future[T], deadline: float) -> T:
        """Wait for a call from `start`, and raise `PoolError` if it fails or misses `deadline`."""
        if not wait([future], max(0.0, deadline - time.monotonic())).done:
            self.fail(_TIMEOUT_ERROR)
            future.cancel()
            raise PoolError(Reason.BACKEND_LATE)
        if future.cancelled() or future.exception():
            raise PoolError(Reason.BACKEND_DOWN)
        return future.result()

    def fail(self, error: str) -> None:
        """Mark the backend as down, so that calls fail at once until a probe succeeds. This does
        nothing if the backend is already down.
        """
        with self._changed:
            if self.is_up:
                self._breaker.record_failure(time.monotonic(), error)
                self._pending.clear_deadlines()
                self._changed.notify_all()

    def fail_permanently(self, error: str) -> None:
        """Mark the backend as down for the rest of this process's life, with no more probes."""
        with self._changed:
            if not self._is_stopped:
                self._is_stopped = True
                self._breaker.log.error = ""  # This error is logged even during an outage.
                self._breaker.record_failure(time.monotonic(), error)
                self._changed.notify_all()

    def close(self) -> bool:
        """Wait for the calls in flight, up to the timeout, and close the backend.

        Return False if the backend's client library may still be running a call, and so may still
        write to the staging buffer.
        """
        with self._changed:
            was_up = self.is_up
            self._is_stopped = True
            calls = list(self._pending.values())
            backend = self._backend
            self._changed.notify_all()
        is_idle = was_up and not wait(calls, self._timeout_s).not_done
        if is_idle and backend is not None:  # Closing a library during a call could crash it.
            is_idle = not wait([self._threads.submit(backend.close)], self._timeout_s).not_done
        self._threads.close()
        return is_idle and not self.num_outages

    def _monitor(self) -> None:
        """Run the background thread that watches the backend. While the backend is up, mark it as
        down if a call misses its deadline. While it is down, try to reconnect and probe it, with
        backoff.
        """
        while True:
            with self._changed:
                while self.is_up:
                    self._changed.wait(_DEADLINE_CHECK_INTERVAL_S)
                    if time.monotonic() > self._pending.next_deadline():
                        self.fail(_TIMEOUT_ERROR)
                delay_s = max(0.0, self._breaker.backoff.retry_at - time.monotonic())
                if self._changed.wait_for(lambda: self._is_stopped, delay_s):
                    return
            try:
                self._recover()
                error = ""
            except Exception as caught:
                error = _TIMEOUT_ERROR if isinstance(caught, TimeoutError) else one_line(caught)
            with self._changed:
                if self._is_stopped:
                    return
                if error:
                    self._breaker.record_failure(time.monotonic(), error)
                else:
                    self._breaker.record_success(time.monotonic())
            self.has_tried.set()

    def _recover(self) -> None:
        """Connect if need be, and probe the backend. Raise if it does not work."""
        old = self._backend
        if old is not None and not old.reconnects:
            self._backend = None
            self._is_registered = False
            if not self._pending:
                self._threads.submit(old.close)
        # Connecting has no deadline. Contributing a segment may take minutes, and a library cannot
        # be started twice at once.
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
        """Raise unless a test value can be written and read back.

        Checking that a key exists would not do as a probe. A store may answer such checks and yet
        move no data, and each failed get makes part of the staging buffer unusable.
        """
        result, _ = page_io.round_trip(
            backend, self._staging.scratch + layout_directory.SCRATCH_BYTES
        )
        if result in (Result.FAILED, Result.WRONG_SIZE):
            raise StoreError("it answers, but a test value cannot be written and read back")
