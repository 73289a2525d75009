"""Keeps one child process running: starts it, restarts it after a failure, and stops it."""

import signal
from collections.abc import Callable
from typing import Any

from ascend_store.ipc.child_process import ChildHandle, OnMessage
from ascend_store.protocol.wire import FatalError, Message
from ascend_store.utils.backoff import Backoff

Spawn = Callable[[OnMessage], ChildHandle]
"""Starts a child whose messages go to the given function. It may raise `OSError`."""


def terminate(child: ChildHandle, timeout_s: float) -> None:
    """Send SIGTERM to `child`, wait up to `timeout_s` for it to exit, and then send SIGKILL."""
    child.end(signal.SIGTERM)
    child.wait(timeout_s)
    child.end()


class SupervisedProcess:
    """Runs at most one child at a time. Its owner calls `start_if_due` on every tick.

    A child has failed when it cannot be started, sends `FatalError` or closes its socket. The
    supervisor then kills the child, ignores its remaining messages, and calls `on_failure`.
    """

    def __init__(
        self,
        spawn: Spawn,
        *,
        on_message: Callable[[Any], None],
        on_failure: Callable[[str], None],
        clock: Callable[[], float],
        backoff: Backoff | None = None,
        exit_timeout_s: float = 0.0,
    ) -> None:
        """Create the supervisor, without starting a child.

        Args:
            spawn: Starts a child.
            on_message: Receives each message of the current child, except `FatalError`.
            on_failure: Receives the error once for each failure. It may raise.
            clock: Returns the monotonic time.
            backoff: Delays restarts. Without it, a restart is due at once.
            exit_timeout_s: How long to block for a failed child to exit, so that what it holds,
                such as a port, is free for the next one.
        """
        self._spawn = spawn
        self._on_message = on_message
        self._on_failure = on_failure
        self._clock = clock
        self._backoff = backoff or Backoff(0.0, 0.0)
        self._exit_timeout_s = exit_timeout_s
        self._child: ChildHandle | None = None

    @property
    def is_running(self) -> bool:
        return self._child is not None

    @property
    def pid(self) -> int | None:
        return None if self._child is None else self._child.pid

    def start_if_due(self) -> bool:
        """Start a child if none runs and the backoff allows it. Return whether one was started."""
        if self._child is not None or not self._backoff.is_due(self._clock()):
            return False
        try:
            self._child = self._spawn(self._on_child_message)
        except OSError as error:
            self._fail(f"cannot start its process: {error.strerror or error}")
            return False
        return True

    def mark_healthy(self) -> None:
        """Reset the delay between restarts, which grows with each failure of the child. Call this
        once the child has shown that it works.
        """
        self._backoff.reset()

    def send(self, message: Message) -> None:
        """Send a message to the child. The message is dropped if no child runs."""
        if self._child is not None:
            self._child.send(message)

    def stop(self, timeout_s: float) -> None:
        """Stop the child, if one is running: send it SIGTERM, and then SIGKILL after at most
        `timeout_s`. `on_failure` is not called.
        """
        child, self._child = self._child, None
        if child is not None:
            terminate(child, timeout_s)

    def _on_child_message(self, child: ChildHandle, message: object) -> None:
        if child is not self._child:
            return
        if not isinstance(message, FatalError):
            self._on_message(message)
            return
        self._child = None
        child.end()
        if self._exit_timeout_s:
            child.wait(self._exit_timeout_s)
        self._fail(message.error)

    def _fail(self, error: str) -> None:
        self._backoff.record_failure(self._clock())
        self._on_failure(error)
