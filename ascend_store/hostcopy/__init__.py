"""Batched copies between host buffers, given by address."""

import ctypes
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

try:
    from ascend_store.hostcopy import _native
except ImportError:  # installed without a compiler
    IS_NATIVE = False
else:
    IS_NATIVE = True

Addresses = NDArray[np.int64]


class Places(NamedTuple):
    """Piece j of row i is at `bases[i, columns[j]] + offsets[j]`.

    Pieces can be as small as one head of one token, and a list of them all would take a quarter as
    long to make as to copy.
    """

    bases: Addresses
    columns: Addresses
    offsets: Addresses

    @classmethod
    def at(cls, offsets: Addresses, bases: Addresses | int = 0) -> "Places":
        """With one base for each row."""
        return cls(np.reshape(bases, (-1, 1)), np.zeros(len(offsets), np.int64), offsets)

    def addresses(self) -> Addresses:
        return self.bases.take(self.columns, 1) + self.offsets


def copy(targets: Places, sources: Places, sizes: Addresses, max_threads: int = 1) -> None:
    """Copy pieces that do not overlap, without the GIL. Piece j of each row has `sizes[j]`."""
    num_rows, per_row = len(targets.bases), len(sizes)
    for bases, columns, offsets in (targets, sources):
        if (len(bases), len(columns), len(offsets)) != (num_rows, per_row, per_row):
            raise ValueError("the two sides of a copy differ in shape")
    if IS_NATIVE:
        arrays = [np.ascontiguousarray(each, np.int64) for each in (*targets, *sources, sizes)]
        a, b, c, d, e, f, g = (array.ctypes.data for array in arrays)
        to, origin = (a, b, c, targets.bases.shape[1]), (d, e, f, sources.bases.shape[1])
        _native.copy(to, origin, g, num_rows, per_row, max_threads)
    else:
        pieces = np.broadcast_arrays(targets.addresses(), sources.addresses(), sizes)
        for piece in zip(*(each.ravel().tolist() for each in pieces), strict=True):
            ctypes.memmove(*piece)
