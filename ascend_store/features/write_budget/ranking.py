"""Ranks the pages that could be written to the disk by how likely they are to be reused."""

from math import exp

import numpy as np
from numpy.typing import NDArray

from ascend_store.node.eviction import EvictionPolicy
from ascend_store.node.memory.index import Keys
from ascend_store.node.tag_table import TagTable
from ascend_store.protocol.eviction_scores import AGE_BAND_OF, NUM_AGE_BANDS

_NUM_TAGS = 1 << 21
_SEEN = 1
_SCORED_AGE_BAND = AGE_BAND_OF.item(64)
"""A page is valued by the score that it will have after 64 lookups without a use. A page that
returns sooner is still in memory, and gains nothing from the disk.
"""
_SECOND_USE_VALUE = 2
"""What a second use adds to a page's value. Twice the eviction score adds 7.

Further uses add nothing. Counting them delayed an agent's pages until many of their hits had
passed, and got fewer hits than first come, first served.
"""
_NUM_VALUES = 256 + _SECOND_USE_VALUE


class ReuseRanking:
    """Gives each page a value, and compares that with the values of other recent pages.

    The value is the eviction policy's score, plus a little if the page has been saved or hit
    before. LRU has no scores, so under that policy the second use alone decides. Pages are
    remembered by key, so it is also a second use when an evicted page is computed again.
    """

    def __init__(self, eviction: EvictionPolicy, window_bytes: int) -> None:
        """Create a ranking that compares a page with about the last `window_bytes` of pages."""
        self._eviction, self._window_bytes = eviction, window_bytes
        self._seen = TagTable(_NUM_TAGS, tag_mask=0xFFFF_FFFE, dtype=np.uint32)
        self._bytes_by_value = np.zeros(_NUM_VALUES)

    def rank(self, keys: Keys, sizes: NDArray[np.int64]) -> NDArray[np.float64]:
        """Record a use of each of these pages, whose sizes are in bytes. Return for each page the
        fraction of the recently ranked bytes that were less valuable. A tie counts as half.
        """
        values = _SECOND_USE_VALUE * (self._seen.get(keys) == _SEEN)
        self._seen.put(keys, _SEEN)
        if scores := self._eviction.disk_scores(keys.tobytes()):
            values += np.frombuffer(scores.grades, np.uint8)[_SCORED_AGE_BAND::NUM_AGE_BANDS]

        recent = self._bytes_by_value
        recent *= exp(-sizes.sum() / self._window_bytes)
        recent += np.bincount(values, sizes, _NUM_VALUES)
        up_to_value = recent.cumsum()
        ranks: NDArray[np.float64] = (up_to_value[values] - recent[values] / 2) / up_to_value[-1]
        return ranks
