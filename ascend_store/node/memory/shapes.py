"""Helpers for the layouts and shapes of pages. One numbers the layouts in a lookup's reply. The
other gives a page of which the node has only some shards a different key from the whole page.
"""

import hashlib
from functools import lru_cache

import numpy as np

from ascend_store.core.pages import KEY_BYTES, PageShape
from ascend_store.node.memory.index import Keys


def layout_index(layouts: list[bytes], layout: bytes) -> int:
    """Return the index of `layout` in `layouts`, appending it if it is new.

    An index above 255 is returned as 0, because a lookup's reply has only one byte for each page's
    layout. Index 0 stands for the layout of the engine that made the lookup, so that engine then
    tries to load the page in the wrong layout, and the load fails.
    """
    if layout not in layouts:
        layouts.append(layout)
    index = layouts.index(layout)
    return index if index < 256 else 0


def salted(keys: Keys, shape: PageShape) -> Keys:
    """Return the keys under which the memory tier's index stores the pages with these `keys` and
    this shape.

    Whole pages keep their keys. If the node has only some shards of each page, the keys are XORed
    with a hash of the layout and of which shards those are (the *salt*), so that such a part is
    never mistaken for the whole page. Applying this function twice gives the original keys.
    """
    return keys if shape.is_whole else keys ^ _salt(bytes(map(bool, shape.sizes)) + shape.layout)


@lru_cache(64)
def _salt(shards: bytes) -> Keys:
    return np.frombuffer(hashlib.sha256(shards).digest()[:KEY_BYTES], np.uint64)
