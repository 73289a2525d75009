"""Turns a copy plan's many small pieces into few large transfers. This is arithmetic only.

    device cache      [a]   [b]   [c]   [d]     pieces of two blocks, which a kernel gathers
    staging buffer    [a b][c d]                one region (`CoalescedCopy`) for each block
    host memory       [a b] ... [c d]           one transfer for each contiguous range

A `StagingBatch` is as much of this as fits in the staging buffer at once.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ascend_store.hostcopy import Addresses
from ascend_store.protocol.host_memory import REGISTER_BYTES
from ascend_store.worker.copy_plan import CopyPlan


class CoalescedCopy(NamedTuple):
    """A *region*: a part of one KV block that is contiguous in host memory, and so can cross the
    bus in one transfer. The device's staging buffer holds its bytes in the same order.
    """

    source_id: int
    offset: int
    size_bytes: int
    rows: Addresses
    """The table that the gather/scatter kernel reads. Each row is one contiguous byte range on the
    device, no longer than the kernel can move at once. The rows are in host order.

    The four columns are the address in block 0, the stride from block to block, the offset in the
    region, and the size.
    """
    is_aligned: bool
    """Whether every address, stride, offset and size in `rows` is a multiple of 16 bytes."""
    is_sparse: bool
    """Whether more than a quarter of the region's bytes are not copied by this rank, for example
    because they are other ranks' heads.
    """

    def on_host(self, host_addresses: Addresses) -> Addresses:
        """Return the host address at which this region starts, for each block. `host_addresses[b,
        s]` is the address of block b in the plan's source s.
        """
        return host_addresses[:, self.source_id] + self.offset


class StagingBatch(NamedTuple):
    """As much of a copy as fits in the device's staging buffer at once.

    A *position* is a byte offset into the data of all the copy's blocks, laid end to end.
    """

    rows: range
    """The rows of the kernel's table that this batch moves, numbered across all blocks. Row r of
    the n-th block has the number `n * rows_per_block + r`.
    """
    start: int
    """The offset of the batch's first byte within the data of all blocks, laid end to end. That
    byte goes to the start of the staging buffer.
    """
    transfers: list[list[int]]
    """The batch's host-device transfers, each as [host address, offset in the staging buffer,
    size].
    """


def coalesce(plan: CopyPlan, is_load: bool, row_bytes: int) -> list[CoalescedCopy]:
    """Group the byte ranges that a plan copies for one block into regions, each of which is one
    contiguous range of host memory. `row_bytes` is the largest range that the gather/scatter kernel
    moves at once.

    For a load, a region may include gaps between the ranges, since reading extra bytes is harmless.
    For a save, each gap starts a new region, because a save must write only its own bytes.
    """
    order = np.lexsort((plan.offsets, plan.source_ids))
    breaks = np.diff(plan.source_ids[order]) != 0
    if not is_load:
        breaks |= np.diff(plan.offsets[order]) != plan.sizes[order[:-1]]
    runs = np.split(order, np.flatnonzero(breaks) + 1)
    return [_region(plan, pieces, row_bytes) for pieces in runs]


def _region(plan: CopyPlan, pieces: Addresses, row_bytes: int) -> CoalescedCopy:
    """Return the contiguous host region that spans the plan's byte ranges with the indices
    `pieces`. For the kernel's table, each range is cut into rows of at most `row_bytes`.
    """
    offset = int(plan.offsets[pieces[0]])
    piece_index, offsets_in_piece, sizes = cut_at_multiples(
        np.zeros_like(pieces), plan.sizes[pieces], row_bytes
    )
    piece_of_row = pieces[piece_index]
    offsets = plan.offsets[piece_of_row] + offsets_in_piece - offset
    rows = np.stack(
        [
            plan.addresses[piece_of_row] + offsets_in_piece,
            plan.block_strides[piece_of_row],
            offsets,
            sizes,
        ],
        1,
    )
    size_bytes = int(offsets[-1] + sizes[-1])
    is_aligned = not (rows & 15).any()
    is_sparse = int(sizes.sum()) < 0.75 * size_bytes
    return CoalescedCopy(
        int(plan.source_ids[pieces[0]]), offset, size_bytes, rows, is_aligned, is_sparse
    )


def find_batches(
    region: CoalescedCopy, hosts: Addresses, buffer_bytes: int, is_one_allocation: bool = False
) -> Iterator[StagingBatch]:
    """Divide a copy into batches that each fit in the staging buffer. The copy moves the same
    contiguous part (`region`) of each of many blocks.

        regions, end to end    |block 0|block 1|block 2|block 3|
        batches                |---------------|---------------|    here two blocks fit the buffer
        transfers              |---------------|-------|-------|    blocks 2 and 3 are not adjacent

    `hosts` has the region's host address for each block. A block may be larger than the buffer.
    Transfers are also cut at multiples of `REGISTER_BYTES`, unless `is_one_allocation` says that
    all of `hosts` was registered in one piece.
    """
    size, num_rows = region.size_bytes, len(region.rows)
    offsets, sizes = region.rows[:, 2], region.rows[:, 3]

    # A batch has the rows that start within one step. If a block fits in the buffer, a step is a
    # whole number of blocks, since cutting one costs a transfer. Otherwise the step leaves room for
    # the last row to reach beyond it.
    step = buffer_bytes // size * size or buffer_bytes - int(sizes.max())
    block, offset = np.divmod(np.arange(0, len(hosts) * size, step), size)
    row_bounds = np.union1d(
        block * num_rows + offsets.searchsorted(offset), [len(hosts) * num_rows]
    )
    block, row = np.divmod(row_bounds[:-1], num_rows)
    starts = block * size + offsets[row]
    block, row = np.divmod(row_bounds[1:] - 1, num_rows)
    ends = block * size + offsets[row] + sizes[row]

    # A transfer ends at the end of its batch, at the end of a registered piece of host memory, and
    # wherever the next block is not adjacent on the host.
    host_gaps = (np.flatnonzero(np.diff(hosts) != size) + 1) * size
    edges = np.unique(np.concatenate([starts, ends, host_gaps]))
    batch = starts.searchsorted(edges[:-1], "right") - 1
    wanted = edges[:-1] < ends[batch]
    positions, lengths, batch = edges[:-1][wanted], np.diff(edges)[wanted], batch[wanted]
    addresses = hosts[positions // size] + positions % size
    range_index, cut_addresses = np.arange(len(addresses)), addresses
    if not is_one_allocation:
        range_index, cut_addresses, lengths = cut_at_multiples(addresses, lengths, REGISTER_BYTES)
    in_buffer = (positions - starts[batch] - addresses)[range_index] + cut_addresses
    transfers = np.stack([cut_addresses, in_buffer, lengths], 1).tolist()

    firsts = batch[range_index].searchsorted(np.arange(len(row_bounds))).tolist()
    for rows, start, (first, stop) in zip(
        pairwise(row_bounds.tolist()), starts.tolist(), pairwise(firsts), strict=True
    ):
        yield StagingBatch(range(*rows), start, transfers[first:stop])


def cut_at_multiples(
    starts: Addresses, sizes: Addresses, step: int
) -> tuple[Addresses, Addresses, Addresses]:
    """Cut the ranges given by `starts` and `sizes` at each multiple of `step`. Return three arrays
    with an element for each resulting part: the index of its range, its start, and its size.
    """
    ends, first_cells = starts + sizes, starts // step
    counts = (ends - 1) // step - first_cells + 1
    range_index = np.repeat(np.arange(len(starts)), counts)
    cell_starts = (
        np.arange(len(range_index)) + (first_cells + counts - counts.cumsum())[range_index]
    ) * step
    begins = np.maximum(cell_starts, starts[range_index])
    return range_index, begins, np.minimum(cell_starts + step, ends[range_index]) - begins
