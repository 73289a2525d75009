"""A lossy hash table of fixed size, for remembering a small value for each recently seen key."""

import struct
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ascend_store.node.memory.index import Keys, column

Words = NDArray[np.int64]

_KEY = struct.Struct("qq")


class TagTable:
    """A direct-mapped table, as in a CPU cache: a new key overwrites whichever key had its slot.

    A key is two uniformly random 64-bit words. The first word chooses the slot. Some bits of the
    second word, the *tag*, are stored in the slot's entry, and the entry's other bits hold a value:

        slot  = first_word & (num_slots - 1)
        tag   = second_word & tag_mask
        entry = tag | value

    So the table can forget a key, and with a chance of 2 ** -(bits in the tag) it mistakes one key
    for another. Use it only where neither can cause a wrong hit.
    """

    def __init__(self, num_slots: int, tag_mask: int, dtype: DTypeLike = np.int64) -> None:
        """Create an empty table of `num_slots` entries, which must be a power of two. `tag_mask`
        selects the bits of an entry that are copied from the key to recognise it, and `dtype` is an
        entry's type.
        """
        self.entries: NDArray[Any] = column(num_slots, dtype)
        self._slot_mask, self._tag_mask = num_slots - 1, tag_mask

    def put(self, keys: Keys, values: Words | int) -> None:
        """Store a value for each key, overwriting any other key in the same slot. A value must have
        none of the bits of `tag_mask` set, because an entry uses those bits to recognise its key.
        """
        slots, tags = self.locate(keys)
        self.entries[slots] = tags | values

    def get(self, keys: Keys) -> Words:
        """Return the value stored for each key.

        For a key that is not in the table, the result has some bit of `tag_mask` set, so it equals
        no value that can be stored. Such results are not replaced with a default, because that
        would take another pass over the keys, and callers only compare the results.
        """
        slots, tags = self.locate(keys)
        values: Words = self.entries.take(slots) ^ tags
        return values

    def put_one(self, key: bytes, value: int) -> None:
        """Store a value for one packed key, without the fixed cost of numpy's array operations."""
        first, second = _KEY.unpack_from(key)
        self.entries[first & self._slot_mask] = second & self._tag_mask | value

    def get_one(self, key: bytes) -> int:
        """Return the value for the one key at the start of `key`, without the fixed cost of numpy's
        array operations. If the key is not in the table, the result has some bit of `tag_mask` set.
        """
        first, second = _KEY.unpack_from(key)
        value: int = self.entries.item(first & self._slot_mask) ^ (second & self._tag_mask)
        return value

    # For callers that read and write `entries` themselves

    def locate(self, keys: Keys) -> tuple[Words, Words]:
        """Return two arrays: the index in `entries` at which each key is stored, and each key's
        tag, which is the bits of the key that are stored there to recognise it.
        """
        words = keys.view(np.int64)
        return words[:, 0] & self._slot_mask, words[:, 1] & self._tag_mask

    def locate_words(self, words: Words) -> tuple[Words, Words]:
        """Return each key's index in `entries` and its tag, as `locate` does, for a caller that has
        only 64 bits of each key. Both are taken from those 64 bits.
        """
        return words & self._slot_mask, words & self._tag_mask

    def values_of(self, entries: Words, tagged: Words) -> Words:
        """Extract the values from entries that the caller has read from the table. `tagged` has the
        tag of the key that was looked up for each entry. The value is 0 where the entry belongs to
        another key.
        """
        has_same_tag = (entries ^ tagged) & self._tag_mask == 0
        values: Words = (entries & ~self._tag_mask) * has_same_tag
        return values
