"""Remembers the keys of recent lookups, to find where a new prompt forks from earlier ones."""

import numpy as np

from ascend_store.node.memory.index import Keys
from ascend_store.node.tag_table import TagTable

NUM_PREFIX_TAGS = 1 << 21
_SEEN = 1


class SeenPrefixFilter:
    """A lossy set of the keys that recent lookups have contained.

    The stored pages cannot serve instead. They do not show a fork inside a page, and a model that
    stores only checkpoints has no prefix pages at all. A wrong answer costs one checkpoint that is
    saved in vain or not saved, and never a wrong hit.
    """

    def __init__(self, num_tags: int = NUM_PREFIX_TAGS) -> None:
        self._table = TagTable(num_tags, tag_mask=0xFFFF_FFFE, dtype=np.uint32)

    def record(self, keys: Keys) -> None:
        """Remember the keys of a lookup. This may overwrite keys of earlier lookups."""
        self._table.put(keys, _SEEN)

    def has_first(self, keys: bytes) -> bool:
        """Return whether a recent lookup contained the first of these concatenated keys."""
        return self._table.get_one(keys) == _SEEN

    def num_seen(self, keys: Keys, stride: int) -> int:
        """Return how many leading keys of a chain an earlier lookup has also had.

        The search tests every `stride`th key, and then each key of the stride after the last match.
        """
        start = self._count_to_last_seen(keys[stride - 1 :: stride]) * stride
        return start + self._count_to_last_seen(keys[start : start + stride])

    def _count_to_last_seen(self, keys: Keys) -> int:
        is_seen: bytes = (self._table.get(keys) == _SEEN).tobytes()
        return is_seen.rfind(1) + 1
