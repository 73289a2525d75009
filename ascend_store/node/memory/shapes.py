"""Distinguishes pages of different layouts, and a node's part of a page from the whole page."""

import hashlib
from functools import lru_cache

import numpy as np

from ascend_store.core.pages import KEY_BYTES, PageShape
from ascend_store.node.memory.index import Keys


def layout_index(layouts: list[bytes], layout: bytes) -> int:
    """Return the index of `layout` in `layouts`, appending it if it is new.

    A lookup's reply has one byte for the index, so an index above 255 is returned as 0. That is the
    index of the reader's own layout, so the reader tries to load the page, and the load fails.
    """
    if layout not in layouts:
        layouts.append(layout)
    index = layouts.index(layout)
    return index if index < 256 else 0


def salted(keys: Keys, shape: PageShape) -> Keys:
    """Return the keys under which the index stores pages of this shape.

    If the node has only some shards of a page, its key is XORed with a hash of the layout and of
    which shards those are. Applying this function twice gives the original keys.
    """
    return keys if shape.is_whole else keys ^ _salt(bytes(map(bool, shape.sizes)) + shape.layout)


@lru_cache(64)
def _salt(shards: bytes) -> Keys:
    return np.frombuffer(hashlib.sha256(shards).digest()[:KEY_BYTES], np.uint64)
