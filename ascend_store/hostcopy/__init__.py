"""Copies many pieces between host buffers in one call, given their raw addresses.

`Places` describes one side of a copy, and `copy` performs it. The C extension `_native` uses
several threads and streaming stores. If the package was installed without a compiler, `IS_NATIVE`
is False and `copy` calls `memmove` for each piece.
"""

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
    """The source or the target addresses of a copy. They form a table with a row for each block and
    the same contiguous byte ranges (*pieces*) in every row.

    Piece j of row i is at `bases[i, columns[j]] + offsets[j]`. This compact form matters because a
    piece can be as small as one head of one token. Listing every address would then take a quarter
    as long as the copy itself.
    """

    bases: Addresses
    columns: Addresses
    offsets: Addresses

    @classmethod
    def at(cls, offsets: Addresses, bases: Addresses | int = 0) -> "Places":
        """Return the addresses for which piece j of row i is at `bases[i] + offsets[j]`."""
        return cls(np.reshape(bases, (-1, 1)), np.zeros(len(offsets), np.int64), offsets)

    def addresses(self) -> Addresses:
        """Return the address of every piece, shaped [rows, pieces]."""
        return self.bases.take(self.columns, 1) + self.offsets


def copy(targets: Places, sources: Places, sizes: Addresses, max_threads: int = 1) -> None:
    """Copy each piece from `sources` to `targets`, with the GIL released.

    Piece j of every row has `sizes[j]` bytes. The addresses are not checked: the caller must ensure
    that they are valid, and that no pieces overlap.
    """
    num_rows, per_row = len(targets.bases), len(sizes)
    for bases, columns, offsets in (targets, sources):
        if (len(bases), len(columns), len(offsets)) != (num_rows, per_row, per_row):
            raise ValueError("the two sides of a copy differ in shape")
    if IS_NATIVE:
        arrays = [np.ascontiguousarray(each, np.int64) for each in (*targets, *sources, sizes)]
        pointers = [array.ctypes.data for array in arrays]  # `arrays` keeps this memory alive.
        target_places = (pointers[0], pointers[1], pointers[2], targets.bases.shape[1])
        source_places = (pointers[3], pointers[4], pointers[5], sources.bases.shape[1])
        _native.copy(target_places, source_places, pointers[6], num_rows, per_row, max_threads)
    else:
        pieces = np.broadcast_arrays(targets.addresses(), sources.addresses(), sizes)
        for piece in zip(*(each.ravel().tolist() for each in pieces), strict=True):
            ctypes.memmove(*piece)
