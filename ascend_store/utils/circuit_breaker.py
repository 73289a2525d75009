"""The circuit breaker in front of a lower tier."""

import logging

from ascend_store.utils.backoff import Backoff
from ascend_store.utils.outage_log import OutageLog

_MIN_DELAY_S = 0.25
_MAX_DELAY_S = 4.0
_STABLE_S = 30.0
"""A service must stay up this long for its retry backoff to be reset. A service that flaps
therefore keeps its long delay between probes.
"""


class CircuitBreaker:
    """Tracks whether a service is up, and when to try it again while it is down.

    The breaker starts in the down state, with an attempt due at once. While it is down, its owner
    fails calls without sending them, and probes the service whenever `backoff` is due. The caller
    passes the time in. The class is not thread-safe.
    """

    def __init__(self, name: str, logger: logging.Logger) -> None:
        """Create a breaker that logs as "`name` is down: ..." and "`name` is up again"."""
        self.backoff = Backoff(_MIN_DELAY_S, _MAX_DELAY_S)
        self.log = OutageLog(logger, down=f"{name} is down:", up=f"{name} is up again")
        self.up_since: float | None = None
        """The time at which the service came up, or None while it is down."""
        self.num_outages = 0
        """How often the service has gone from up to down."""

    @property
    def is_up(self) -> bool:
        return self.up_since is not None

    @property
    def error(self) -> str:
        """The latest error. It is empty before the first failure and after a success."""
        return self.log.error

    def record_success(self, now: float) -> None:
        """Mark the service as up since `now`. Call this when a probe succeeds."""
        self.up_since = now
        self.log.record("")

    def record_failure(self, now: float, error: str) -> None:
        """Mark the service as down, and schedule the next probe."""
        if self.up_since is not None:
            self.num_outages += 1
            if now > self.up_since + _STABLE_S:
                self.backoff.reset()
        self.up_since = None
        self.backoff.record_failure(now)
        self.log.record(error)
