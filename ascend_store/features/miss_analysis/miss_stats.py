"""The tokens hit and missed over the last day, by reason."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

from ascend_store.core.reasons import Reason
from ascend_store.features.miss_analysis.causes import MissCause

MAX_SINCE_S = 24 * 3600
_RINGS = ((1, 900), (60, MAX_SINCE_S))
"""Each one's step, and how far back it goes, in seconds."""


@dataclass(slots=True)
class MissCounts:
    num_tokens: int = 0
    num_requests: int = 0
    latest: tuple[str, MissCause] | None = None
    """A request's id, and its case."""


Tallies = dict[Reason | None, MissCounts]
"""The hits are under None."""


class MissStats:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._rings: list[deque[tuple[int, Tallies]]] = [
            deque(maxlen=span_s // step_s + 1) for step_s, span_s in _RINGS
        ]

    def add(self, tallies: Tallies) -> None:
        for ring, (step_s, _) in zip(self._rings, _RINGS, strict=True):
            slot = int(self._clock() // step_s)
            if not ring or ring[-1][0] < slot:
                ring.append((slot, {}))
            _add(ring[-1][1], tallies)

    def since(self, seconds: float) -> Tallies:
        """It errs by up to one step, towards more."""
        at = next(i for i, (_, span_s) in enumerate(_RINGS) if seconds <= span_s)
        first = (self._clock() - seconds) // _RINGS[at][0]
        slots = list(takewhile(lambda slot: slot[0] >= first, reversed(self._rings[at])))
        total: Tallies = {}
        for _, tallies in reversed(slots):
            _add(total, tallies)
        return total


def _add(total: Tallies, later: Tallies) -> None:
    for reason, tally in later.items():
        if (into := total.get(reason)) is None:
            into = total[reason] = MissCounts()
        into.num_tokens += tally.num_tokens
        into.num_requests += tally.num_requests
        into.latest = tally.latest or into.latest
