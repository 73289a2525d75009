"""What a request's keys tell of its conversation, as numbers for the forecast."""

from math import log2
from typing import NamedTuple

NUM_TRAITS = 21


class Turn(NamedTuple):
    """One request. Lengths are in pages."""

    length: float = 0
    shared: int = 0
    """Its leading pages that other conversations have had too."""
    new: float = 0
    dropped: int = 0
    """Of the turn before."""
    number: int = 0
    repeats: int = 0
    """An engine asks again for a request that has queued, and so does the next engine."""
    pace: float = 0
    """A running mean of the logarithms of the gaps between turns."""

    def is_continued_by(self, known: int) -> bool:
        """By a request that has so many of its pages: at least half of those that are its own."""
        return known > self.shared and 2 * known >= int(self.length) + self.shared

    def followed(self, length: float, shared: int, known: int, gap: int) -> "Turn":
        if length == self.length and known == int(length):
            return self._replace(repeats=self.repeats + 1)
        pace = self.pace + (log2(gap) - self.pace) / min(self.number + 1, 4)
        dropped = max(0, int(self.length) - known)
        return Turn(length, shared, length - known, dropped, self.number + 1, 0, pace)

    def traits(self, num_pages: int, sharers: int, gap: int) -> list[float]:
        """Of one of its runs, each scaled to about 1. `sharers` is 0 for new pages."""
        waited = log2(gap) / 4 - 1.5 if gap else 0
        if sharers > 1:
            return [1, 1, log2(sharers) / 2, waited, log2(num_pages) / 2 - 1] + [0] * 16
        is_new, is_later, new = not sharers, self.number > 0, log2(0.25 + self.new) / 2 - 0.5
        of_the_turn = [
            log2(1 + self.number) / 2,
            is_later,
            self.number > 1,
            new,
            is_later * new,
            self.new < 1,
            log2(self.length) / 2 - 2,
            waited,
            log2(1 + self.repeats),
            log2(1 + self.dropped) / 2,
            log2(1 + self.shared) / 2,
        ]
        of_new_pages = [1, self.dropped > 0, is_later, is_later * new, self.shared > 1]
        return [1, 0, 0, 0, 0, *of_the_turn, *(of_new_pages if is_new else [0] * 5)]
