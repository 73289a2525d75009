"""Supervises the process that owns the segment of memory which this host contributes to a backend.

The segment needs a process of its own, because the child process that runs the node's calls to the
backend is killed whenever a call times out, and the pages in the segment would be lost with it.
"""

import logging
from collections.abc import Callable

from ascend_store.ipc.supervised_process import Spawn, SupervisedProcess
from ascend_store.node.tiers.child_messages import TierState
from ascend_store.node.tiers.tier_client import TierClient
from ascend_store.settings import format_size
from ascend_store.utils.outage_log import OutageLog

logger = logging.getLogger(__name__)

_ATTEMPT_INTERVAL_S = 5.0


class SegmentOwner:
    """Runs the child process that contributes a segment of this host's memory to the backend. It
    starts that process once the backend is connected and the host has enough free memory.
    """

    def __init__(
        self,
        tier_client: TierClient,
        spawn: Spawn,
        size_bytes: int,
        free_bytes: Callable[[], int],
        clock: Callable[[], float],
    ) -> None:
        self.size_bytes = size_bytes
        self.lent_bytes = 0
        """How many bytes of host memory the backend has accepted from this node so far."""
        self._tier_client = tier_client
        self._free_bytes = free_bytes
        self._clock = clock
        self._process = SupervisedProcess(
            spawn, on_message=self._on_state, on_failure=self._on_failure, clock=clock
        )
        self._next_attempt_at = 0.0
        self._log = OutageLog(
            logger,
            down=f"no memory is contributed to {tier_client.label}:",
            logs_each_new_error=True,
        )

    @property
    def error(self) -> str:
        """Why this host contributes no memory to the backend, or an empty string if there is no
        error.
        """
        return self._log.error

    def tick(self) -> None:
        """Start the child process that contributes memory to the backend, unless it is running or
        the last attempt was too recent. If the host has too little free memory, log that instead.
        """
        if self._process.is_running or not self._tier_client.is_connected:
            return
        now = self._clock()
        if now < self._next_attempt_at:
            return
        self._next_attempt_at = now + _ATTEMPT_INTERVAL_S
        if self.size_bytes > self._free_bytes():
            size = format_size(self.size_bytes)
            self._log.record(f"{size} is more than is free beside the node; lower backend_memory")
        else:
            self._process.start_if_due()

    def close(self, timeout_s: float) -> None:
        """End the child process that contributes memory. It has `timeout_s` to withdraw that memory
        from the backend before it is killed.
        """
        self._process.stop(timeout_s)

    def _on_state(self, state: TierState) -> None:
        self.lent_bytes = state.figures["lent_bytes"]
        self._log.record("")

    def _on_failure(self, error: str) -> None:
        self.lent_bytes = 0
        self._log.record(error)
