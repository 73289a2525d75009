"""What pages will be worth as they age, as the node's memory tells its disk.

Ages count the node's lookups, and fall into bands that grow by a factor of √2.
"""

from typing import NamedTuple

import numpy as np

EDGES = np.unique(np.round(2 ** (np.arange(-2, 35) / 2)).astype(np.int64))
NUM_BANDS = len(EDGES) - 1
MAX_AGE = int(EDGES[-1]) - 1
BAND_OF = np.arange(NUM_BANDS, dtype=np.uint8).repeat(np.diff(EDGES))


class Outlook(NamedTuple):
    now: int
    asked_at: list[int]
    """For each page."""
    grades: bytes
    """For each page and band, from 1 to 255. The lowest goes first."""
