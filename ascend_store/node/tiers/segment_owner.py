"""The process that holds the memory which this host lends to the backend.

It is not the client, since that is killed at every deadline, and its pages would go with it.
"""

import logging
import signal
from collections.abc import Callable

from ascend_store.ipc.child_process import ChildProcess
from ascend_store.node.tiers.child_messages import FromTier, TierState
from ascend_store.node.tiers.tier_client import Spawn, TierClient
from ascend_store.protocol.wire import FatalError
from ascend_store.settings import format_size

logger = logging.getLogger(__name__)

_PAUSE_S = 5.0


class SegmentOwner:
    def __init__(
        self,
        link: TierClient,
        spawn: Spawn,
        size_bytes: int,
        free_bytes: Callable[[], int],
        clock: Callable[[], float],
    ) -> None:
        self.size_bytes, self.lent_bytes, self.error = size_bytes, 0, ""
        self._link, self._spawn, self._free_bytes, self._clock = link, spawn, free_bytes, clock
        self._child: ChildProcess | None = None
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

    def _hear(self, child: ChildProcess, word: FromTier) -> None:
        if isinstance(word, TierState) and child is self._child:
            self.lent_bytes, self.error = word.figures["lent_bytes"], ""
        elif isinstance(word, FatalError) and child is self._child:
            self._say(word.error)
            self._child, self.lent_bytes = None, 0
            child.end()

    def _say(self, error: str) -> None:
        if error != self.error:
            logger.warning("no memory is lent to %s: %s", self._link.label, error)
        self.error = error
