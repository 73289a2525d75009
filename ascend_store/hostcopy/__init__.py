"""Batched copies between host buffers, given by address."""

import ctypes

import numpy as np
from numpy.typing import NDArray

try:
    from ascend_store.hostcopy import _native
except ImportError:  # installed without a compiler
    IS_NATIVE = False
else:
    IS_NATIVE = True

Addresses = NDArray[np.int64]


def copy(targets: Addresses, sources: Addresses, sizes: Addresses, max_threads: int = 1) -> None:
    """Copy pieces that do not overlap, without the GIL. The three arrays broadcast together."""
    to, origin, size = (
        np.ascontiguousarray(array, np.int64).ravel()
        for array in np.broadcast_arrays(targets, sources, sizes)
    )
    if IS_NATIVE:
        _native.copy(to.ctypes.data, origin.ctypes.data, size.ctypes.data, len(to), max_threads)
    else:
        for piece in zip(to.tolist(), origin.tolist(), size.tolist(), strict=True):
            ctypes.memmove(*piece)
