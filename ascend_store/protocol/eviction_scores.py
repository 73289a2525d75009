"""The eviction scores that the node's memory passes on to its disk, for each age of a page.

Ages count the node's lookups, and fall into bands that grow by a factor of √2.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

AGE_BAND_EDGES = np.unique(np.round(2 ** (np.arange(-2, 35) / 2)).astype(np.int64))
NUM_AGE_BANDS = len(AGE_BAND_EDGES) - 1
MAX_AGE = int(AGE_BAND_EDGES[-1]) - 1
AGE_BAND_OF = np.arange(NUM_AGE_BANDS, dtype=np.uint8).repeat(np.diff(AGE_BAND_EDGES))
LRU_LOG_SCORES = -3 - np.log1p(np.arange(MAX_AGE + 1))
"""The log score of a page of which only the age is known. It falls with age, which gives LRU."""


class EvictionScores(NamedTuple):
    now: int
    grades: bytes
    """One byte for each page and age band. The page with the lowest is evicted first."""


def grades(log_scores: NDArray[np.floating]) -> bytes:
    """Return log scores, one for each age band, as bytes. In the last band all pages are equal."""
    steps = (255 + 10 * log_scores).clip(1, 255).astype(np.uint8)
    steps[..., -1] = 0
    return steps.tobytes()
