"""Threads for calls that may never return."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Threads:
    """Python waits at exit for the threads of a `ThreadPoolExecutor`, and not for these.

    They start as they are needed, up to `limit`. Each runs `enter` first.
    """

    def __init__(self, limit: int, name: str, enter: Callable[[], object] = lambda: None) -> None:
        self._limit, self._name, self._enter = limit, name, enter
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = (
            queue.SimpleQueue()
        )
        self._lock = threading.Lock()
        self._num_threads = self._num_calls = 0

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._num_calls += 1
            if self._num_threads < min(self._num_calls, self._limit):
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._num_threads += 1
        self._calls.put((future, call))
        return future

    def close(self) -> None:
        """Each ends after the calls that were submitted. Nothing waits for that."""
        for _ in range(self._num_threads):
            self._calls.put(None)

    def _work(self) -> None:
        has_entered = False
        for future, call in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    if not has_entered:
                        self._enter()
                        has_entered = True
                    future.set_result(call())
                except Exception as error:
                    future.set_exception(error)
            with self._lock:
                self._num_calls -= 1
