"""Counts the bytes written to the disk against a daily budget. This is a state machine."""

from collections.abc import Callable

import msgspec

DAY_S = 86400
_HOUR_S = 3600


class WriteHistory(msgspec.Struct):
    """The state of a `WriteBudget`, which is all that must survive a restart of the node."""

    bytes_per_day: int | None = None
    """The budget that was in force."""
    updated_at: float = 0
    """The Unix time at which `spent_bytes` was last brought up to date."""
    spent_bytes: float = 0
    """The bytes that have been written, and that the passing of time has not yet paid for."""
    bytes_by_hour: dict[int, int] = {}
    """The bytes written in each of the last 24 hours, by the hour's number in Unix time."""


class WriteBudget:
    """A token bucket that holds one day's budget, and is refilled evenly throughout the day.

    Over any n days, the node therefore writes at most n + 1 days' budget. A write that may not be
    withheld can overdraw the bucket, and later writes then wait until the debt is paid.
    """

    def __init__(
        self,
        bytes_per_day: int | None,
        clock: Callable[[], float],
        history: WriteHistory | None = None,
    ) -> None:
        """Create a budget, which is unlimited if `bytes_per_day` is None. `clock` returns Unix
        seconds. Without the `history` of an earlier run, the bucket starts full.
        """
        self.bytes_per_day = bytes_per_day
        self.history = history or WriteHistory()
        self._clock = clock
        if self.history.bytes_per_day != bytes_per_day:
            # What a larger budget allowed must not stop all writes under this one for days.
            self.history.spent_bytes = min(self.history.spent_bytes, bytes_per_day or 0)
            self.history.bytes_per_day = bytes_per_day

    def remaining_bytes(self) -> float:
        """Return how many bytes a limited budget has left. It is negative while overdrawn."""
        assert self.bytes_per_day is not None
        self._refill()
        return self.bytes_per_day - self.history.spent_bytes

    def bytes_in_last_day(self) -> int:
        """Return the bytes written in the current hour and the 23 before it."""
        self._refill()
        return sum(self.history.bytes_by_hour.values())

    def spend(self, size_bytes: int) -> None:
        """Record that this many bytes have been written."""
        self._refill()
        history = self.history
        if self.bytes_per_day is not None:
            history.spent_bytes += size_bytes
        hour = int(history.updated_at // _HOUR_S)
        history.bytes_by_hour[hour] = history.bytes_by_hour.get(hour, 0) + size_bytes

    def _refill(self) -> None:
        history, now = self.history, self._clock()
        elapsed_s = max(0.0, now - history.updated_at)  # The clock may have been set back.
        earned_bytes = (self.bytes_per_day or 0) * elapsed_s / DAY_S
        history.spent_bytes = max(0.0, history.spent_bytes - earned_bytes)
        if (hour := now // _HOUR_S) != history.updated_at // _HOUR_S:
            history.bytes_by_hour = {
                each: size for each, size in history.bytes_by_hour.items() if 0 <= hour - each < 24
            }
        history.updated_at = now
