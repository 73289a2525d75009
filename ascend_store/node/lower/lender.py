"""The process that holds the memory which this host lends to the backend.

It is not the client, since that is killed at every deadline, and its pages would go with it.
"""

import logging
import signal
from collections.abc import Callable

from ascend_store.node.child import Child
from ascend_store.node.lower.link import Link, Spawn
from ascend_store.node.lower.messages import State, Word
from ascend_store.pool.wire import Broken
from ascend_store.settings import format_size

logger = logging.getLogger(__name__)

_PAUSE_S = 5.0


class Lender:
    def __init__(
        self,
        link: Link,
        spawn: Spawn,
        size_bytes: int,
        free_bytes: Callable[[], int],
        clock: Callable[[], float],
    ) -> None:
        self.size_bytes, self.lent_bytes, self.error = size_bytes, 0, ""
        self._link, self._spawn, self._free_bytes, self._clock = link, spawn, free_bytes, clock
        self._child: Child | None = None
        self._retry_at = 0.0

    def tick(self) -> None:
        if self._child is None and self._link.is_connected and self._clock() >= self._retry_at:
            self._retry_at = self._clock() + _PAUSE_S
            if self.size_bytes > self._free_bytes():
                size = format_size(self.size_bytes)
                self._say(f"{size} is more than is free beside the node; lower backend_memory")
                return
            try:
                self._child = self._spawn(self._hear)
            except OSError as error:
                self._say(str(error))

    def close(self, timeout_s: float) -> None:
        if self._child is not None:
            self._child.end(signal.SIGTERM)
            self._child.wait(timeout_s)
            self._child.end()

    def _hear(self, child: Child, word: Word) -> None:
        if isinstance(word, State) and child is self._child:
            self.lent_bytes, self.error = word.figures["lent_bytes"], ""
        elif isinstance(word, Broken) and child is self._child:
            self._say(word.error)
            self._child, self.lent_bytes = None, 0
            child.end()

    def _say(self, error: str) -> None:
        if error != self.error:
            logger.warning("no memory is lent to %s: %s", self._link.label, error)
        self.error = error
