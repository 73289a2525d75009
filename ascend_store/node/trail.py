"""A short memory of which prefixes have been asked for, to see where prompts fork."""

import numpy as np

from ascend_store.node.index import Keys, column


class Trail:
    """Stored pages cannot show a fork inside a page, nor any at all for a model of states alone.

    Each position leaves a tag in a fixed table, over whatever was there. A wrong answer costs one
    checkpoint saved in vain or not saved, and never a wrong hit.
    """

    def __init__(self, num_tags: int = 1 << 21) -> None:
        self._tags = column(num_tags, np.uint32)

    def walk(self, keys: Keys) -> int:
        """Remember a chain, and give how much of it was known."""
        slots = keys[:, 0].view(np.int64) & (len(self._tags) - 1)
        tags = keys[:, 1].astype(np.uint32) | np.uint32(1)
        known: bytes = (self._tags.take(slots) == tags).tobytes()
        self._tags[slots] = tags
        return known.rfind(1) + 1
