"""A cache in host memory: one batched copy, straight between the blocks and the pool."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ascend_store import hostcopy
from ascend_store.hostcopy import Addresses
from ascend_store.worker.layout import BlockView


class _Pieces(NamedTuple):
    """The contiguous stretches of block 0, over all the layers of a group."""

    addresses: Addresses
    block_strides: Addresses
    sizes: Addresses
    offsets: Addresses
    """Within the stored block."""

    def of(self, block_ids: Addresses) -> Addresses:
        return self.addresses + block_ids[:, None] * self.block_strides


class CpuDevice:
    def __init__(self, groups: Sequence[Sequence[BlockView]], copy_threads: int) -> None:
        self._views = groups  # they keep the memory alive
        self._pieces = [_pieces(views) for views in groups]
        self._load_threads = min(copy_threads, len(os.sched_getaffinity(0)))

    def mark(self) -> Callable[[], None]:
        return lambda: None  # a CPU has no queue: what was called has run

    def load(self, group: int, block_ids: Addresses, addresses: Addresses) -> None:
        pieces = self._pieces[group]
        stored = addresses[:, None] + pieces.offsets
        hostcopy.copy(pieces.of(block_ids), stored, pieces.sizes, self._load_threads)

    def save(self, group: int, block_ids: Addresses, addresses: Addresses) -> None:
        # On one thread: nobody waits for a save, and the engine needs the cores.
        pieces = self._pieces[group]
        hostcopy.copy(addresses[:, None] + pieces.offsets, pieces.of(block_ids), pieces.sizes)


def _pieces(views: Sequence[BlockView]) -> _Pieces:
    rows: list[tuple[int, int, int]] = []
    for view, _ in views:
        starts = [view.data_ptr()]
        for size, stride in zip(view.shape[1:-1], view.stride()[1:-1], strict=True):
            starts = [start + i * stride for start in starts for i in range(size)]
        rows += [(start, view.stride(0), view.shape[-1]) for start in starts]
    addresses, strides, sizes = np.array(rows, np.int64).reshape(-1, 3).T
    return _Pieces(addresses, strides, sizes, sizes.cumsum() - sizes)
