"""What pages will be worth as they age, as the node's memory tells its disk.

Ages count the node's lookups, and fall into bands that grow by a factor of √2.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

EDGES = np.unique(np.round(2 ** (np.arange(-2, 35) / 2)).astype(np.int64))
NUM_BANDS = len(EDGES) - 1
MAX_AGE = int(EDGES[-1]) - 1
BAND_OF = np.arange(NUM_BANDS, dtype=np.uint8).repeat(np.diff(EDGES))
PLAIN_WORTH = -3 - np.log1p(np.arange(MAX_AGE + 1))
"""By age, the logarithm of a page's hits per lookup, if nothing is known of it. This is LRU."""


class EvictionScores(NamedTuple):
    now: int
    grades: bytes
    """For each page and band. The lowest goes first."""


def grades(worths: NDArray[np.floating]) -> bytes:
    """Of the logarithms of worths by band. In the last band all pages are equal."""
    steps = (255 + 10 * worths).clip(1, 255).astype(np.uint8)
    steps[..., -1] = 0
    return steps.tobytes()
