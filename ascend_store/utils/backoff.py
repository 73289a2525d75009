"""Exponential backoff between the attempts of an operation that keeps failing."""

from math import inf


class Backoff:
    """Tracks when the next attempt is due. The delay doubles with each failure, up to `max_s`.

    The caller passes the time in, so any clock will do. There is no jitter, which keeps the seeded
    simulation deterministic. The class is not thread-safe.
    """

    def __init__(self, min_s: float, max_s: float) -> None:
        self._min_s = min_s
        self._max_s = max_s
        self._delay_s = min_s
        self.retry_at = -inf
        """The earliest time of the next attempt. The first attempt is due at once."""

    def is_due(self, now: float) -> bool:
        """Return whether the next attempt may start."""
        return now >= self.retry_at

    def postpone(self, now: float) -> None:
        """Schedule the next attempt for the current delay after `now`, without doubling the
        delay.
        """
        self.retry_at = now + self._delay_s

    def record_failure(self, now: float) -> None:
        """Schedule the next attempt for the current delay after `now`, and then double the
        delay.
        """
        self.postpone(now)
        self._delay_s = min(2 * self._delay_s, self._max_s)

    def reset(self) -> None:
        """Forget all failures. The next attempt is due at once, and the delay is `min_s` again."""
        self._delay_s = self._min_s
        self.retry_at = -inf
