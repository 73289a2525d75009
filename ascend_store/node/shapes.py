"""The shapes of the pages in memory. There are few, so a page has only a number for its own."""

import hashlib
from collections import Counter
from functools import lru_cache

import numpy as np

from ascend_store.core.pages import KEY_BYTES, Shape
from ascend_store.node.index import Keys


class Shapes:
    def __init__(self) -> None:
        self._by_number: dict[int, Shape] = {}
        self._numbers: dict[Shape, int] = {}
        self._num_pages: Counter[int] = Counter()
        self._last = 0

    def __getitem__(self, number: int) -> Shape:
        return self._by_number[number]

    def number(self, shape: Shape) -> int:
        """0 if no page has it."""
        return self._numbers.get(shape, 0)

    def are_all(self, layout: bytes) -> bool:
        return all(shape.layout == layout for shape in self._numbers)

    def add_page(self, shape: Shape) -> int:
        if not (number := self.number(shape)):
            number = self._last = self._last + 1
            self._numbers[shape], self._by_number[number] = number, shape
        self._num_pages[number] += 1
        return number

    def remove_page(self, number: int) -> None:
        self._num_pages[number] -= 1
        if not self._num_pages[number]:
            del self._num_pages[number], self._numbers[self._by_number.pop(number)]


def place_in(layouts: list[bytes], layout: bytes) -> int:
    """It must fit a byte. Beyond that a page passes for the reader's own, and fails to load."""
    if layout not in layouts:
        layouts.append(layout)
    place = layouts.index(layout)
    return place if place < 256 else 0


def salted(keys: Keys, shape: Shape) -> Keys:
    """A part of a page is indexed under another key than the whole. Twice undoes it."""
    return keys if shape.is_whole else keys ^ _salt(bytes(map(bool, shape.sizes)) + shape.layout)


@lru_cache(64)
def _salt(shards: bytes) -> Keys:
    return np.frombuffer(hashlib.sha256(shards).digest()[:KEY_BYTES], np.uint64)
