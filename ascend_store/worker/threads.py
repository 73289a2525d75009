"""Threads for work that may block on a file system for ever.

A `ThreadPoolExecutor` will not do: Python joins its threads at exit, so a mount that hangs would
keep the engine from stopping.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_background(work: Callable[[], R]) -> "Future[R]":
    """Start `work` on a daemon thread, and return the future of its result or its exception."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    try:
        threading.Thread(target=run, name="pool-digest", daemon=True).start()
    except RuntimeError as error:  # the process may start no more threads
        future.set_exception(error)
    return future


def parallel_map(work: Callable[[T], R], items: Sequence[T], num_threads: int) -> list[R]:
    """Return `work(item)` for each item, in order. The first exception ends all the threads."""
    queue, results = deque(enumerate(items)), dict[int, R]()

    def drain() -> None:
        while True:
            try:
                index, item = queue.popleft()
            except IndexError:
                return
            try:
                results[index] = work(item)
            except Exception:
                queue.clear()
                raise

    threads = [in_background(drain) for _ in range(min(num_threads, len(items)))]
    for error in [thread.exception() for thread in threads]:
        if error is not None:
            raise error
    return [results[index] for index in range(len(items))]
