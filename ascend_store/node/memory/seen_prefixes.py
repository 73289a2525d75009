"""Remembers the keys of recent lookups, to find where a new prompt forks from earlier ones."""

import numpy as np

from ascend_store.node.memory.index import Keys
from ascend_store.node.tag_table import TagTable

NUM_PREFIX_TAGS = 1 << 21
_SEEN = 1


class SeenPrefixFilter:
    """A lossy set of the keys that recent lookups have contained. The node uses it to find where a
    new prompt forks from earlier ones, so that the engine can save a checkpoint there.

    The stored pages cannot tell the node this, because they do not show a fork inside a page, and a
    model that stores only checkpoints has no prefix pages at all. A wrong answer from the set costs
    one checkpoint that is saved in vain or not saved, and never causes a wrong hit.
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
        """Return the length, in keys, of the prefix that this prompt shares with earlier lookups.

        To save time, the search first tests only every `stride`th key, and then tests each of the
        `stride` keys that follow the last match.
        """
        start = self._count_to_last_seen(keys[stride - 1 :: stride]) * stride
        return start + self._count_to_last_seen(keys[start : start + stride])

    def _count_to_last_seen(self, keys: Keys) -> int:
        is_seen: bytes = (self._table.get(keys) == _SEEN).tobytes()
        return is_seen.rfind(1) + 1
