"""The eviction scores that the node's memory passes on to its disk, for each age of a page.

A page's age is the number of lookups on the node since its last use. Ages are grouped into bands,
each √2 times as wide as the one before.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

AGE_BAND_EDGES = np.unique(np.round(2 ** (np.arange(-2, 35) / 2)).astype(np.int64))
NUM_AGE_BANDS = len(AGE_BAND_EDGES) - 1
MAX_AGE = int(AGE_BAND_EDGES[-1]) - 1
AGE_BAND_OF = np.arange(NUM_AGE_BANDS, dtype=np.uint8).repeat(np.diff(AGE_BAND_EDGES))
LRU_LOG_SCORES = -3 - np.log1p(np.arange(MAX_AGE + 1))
"""For each age, the log of the eviction score of a page about which nothing else is known. The
score falls with age, so such pages are evicted in LRU order.
"""


class EvictionScores(NamedTuple):
    """The eviction scores of a run of pages, for every age that the pages may reach. With them, the
    disk tier can rank the pages later without running the eviction policy.
    """

    now: int
    """The node's count of lookups, which is the clock for ages."""
    grades: bytes
    """The quantized scores: for each page, `NUM_AGE_BANDS` bytes. The page with the lowest byte for
    its current age band is evicted first.
    """


def grades(log_scores: NDArray[np.floating]) -> bytes:
    """Convert the logarithms of eviction scores, one for each page and age band, to one byte each.
    A page's oldest age band always gets 0, the value that is evicted first.
    """
    steps = (255 + 10 * log_scores).clip(1, 255).astype(np.uint8)
    steps[..., -1] = 0
    return steps.tobytes()
