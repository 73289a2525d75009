"""How pages of several layouts, and parts of pages, are told apart."""

import hashlib
from functools import lru_cache

import numpy as np

from ascend_store.core.pages import KEY_BYTES, PageShape
from ascend_store.node.memory.index import Keys


def place_in(layouts: list[bytes], layout: bytes) -> int:
    """It must fit a byte. Beyond that a page passes for the reader's own, and fails to load."""
    if layout not in layouts:
        layouts.append(layout)
    place = layouts.index(layout)
    return place if place < 256 else 0


def salted(keys: Keys, shape: PageShape) -> Keys:
    """A part of a page is indexed under another key than the whole. Twice undoes it."""
    return keys if shape.is_whole else keys ^ _salt(bytes(map(bool, shape.sizes)) + shape.layout)


@lru_cache(64)
def _salt(shards: bytes) -> Keys:
    return np.frombuffer(hashlib.sha256(shards).digest()[:KEY_BYTES], np.uint64)
