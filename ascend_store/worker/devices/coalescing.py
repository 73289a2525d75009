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
    """One range of a block's bytes on the host. A staging buffer holds it just as the host does."""

    source_id: int
    offset: int
    size_bytes: int
    rows: Addresses
    """The pieces in it, in the host's order, cut to the length that the kernel wants. Of each: its
    address in block 0, its stride from block to block, its offset in the region, and its size.
    """
    is_aligned: bool
    is_sparse: bool
    """Much of it is other ranks' heads."""

    def on_host(self, stored: Addresses) -> Addresses:
        """Return this region's address for each block, given the blocks' in each source."""
        return stored[:, self.source_id] + self.offset


class StagingBatch(NamedTuple):
    """What fills a staging buffer once, of the regions of all blocks end to end."""

    rows: range
    start: int
    transfers: list[list[int]]
    """Of each: its host address, its offset in the buffer, and its size."""


def coalesce(plan: CopyPlan, is_load: bool, row_bytes: int) -> list[CoalescedCopy]:
    """Group a plan's pieces into regions that are each one range on the host.

    A load's region may span bytes that it does not need. A save must write only its own bytes.
    """
    order = np.lexsort((plan.offsets, plan.source_ids))
    breaks = np.diff(plan.source_ids[order]) != 0
    if not is_load:
        breaks |= np.diff(plan.offsets[order]) != plan.sizes[order[:-1]]
    runs = np.split(order, np.flatnonzero(breaks) + 1)
    return [_region(plan, pieces, row_bytes) for pieces in runs]


def _region(plan: CopyPlan, pieces: Addresses, row_bytes: int) -> CoalescedCopy:
    offset = int(plan.offsets[pieces[0]])
    which, skips, sizes = cut_at_multiples(np.zeros_like(pieces), plan.sizes[pieces], row_bytes)
    of_row = pieces[which]
    offsets = plan.offsets[of_row] + skips - offset
    rows = np.stack([plan.addresses[of_row] + skips, plan.block_strides[of_row], offsets, sizes], 1)
    size_bytes = int(offsets[-1] + sizes[-1])
    is_aligned, is_sparse = not (rows & 15).any(), int(sizes.sum()) < 0.75 * size_bytes
    return CoalescedCopy(
        int(plan.source_ids[pieces[0]]), offset, size_bytes, rows, is_aligned, is_sparse
    )


def find_batches(
    region: CoalescedCopy, hosts: Addresses, buffer_bytes: int, is_one_allocation: bool = False
) -> Iterator[StagingBatch]:
    """`hosts` has the region's address for each block. A block may be larger than the buffer.

    Transfers are cut where registered pieces may meet, unless all of `hosts` was registered as one.
    """
    size, num_rows = region.size_bytes, len(region.rows)
    offsets, sizes = region.rows[:, 2], region.rows[:, 3]

    # A batch has the rows that start in one step. That is whole blocks if one fits, since a cut
    # costs a transfer. Otherwise the last row may reach beyond the step.
    step = buffer_bytes // size * size or buffer_bytes - int(sizes.max())
    block, offset = np.divmod(np.arange(0, len(hosts) * size, step), size)
    bounds = np.union1d(block * num_rows + offsets.searchsorted(offset), [len(hosts) * num_rows])
    block, row = np.divmod(bounds[:-1], num_rows)
    starts = block * size + offsets[row]
    block, row = np.divmod(bounds[1:] - 1, num_rows)
    ends = block * size + offsets[row] + sizes[row]

    # A transfer ends with its batch, with a registered piece, or if the next block is elsewhere.
    jumps = (np.flatnonzero(np.diff(hosts) != size) + 1) * size
    edges = np.unique(np.concatenate([starts, ends, jumps]))
    batch = starts.searchsorted(edges[:-1], "right") - 1
    wanted = edges[:-1] < ends[batch]
    at, lengths, batch = edges[:-1][wanted], np.diff(edges)[wanted], batch[wanted]
    addresses = hosts[at // size] + at % size
    which, cut = np.arange(len(addresses)), addresses
    if not is_one_allocation:
        which, cut, lengths = cut_at_multiples(addresses, lengths, REGISTER_BYTES)
    in_buffer = (at - starts[batch] - addresses)[which] + cut
    transfers = np.stack([cut, in_buffer, lengths], 1).tolist()

    firsts = batch[which].searchsorted(np.arange(len(bounds))).tolist()
    for rows, start, (first, stop) in zip(
        pairwise(bounds.tolist()), starts.tolist(), pairwise(firsts), strict=True
    ):
        yield StagingBatch(range(*rows), start, transfers[first:stop])


def cut_at_multiples(
    starts: Addresses, sizes: Addresses, step: int
) -> tuple[Addresses, Addresses, Addresses]:
    """Cut ranges at each multiple of `step`. Return each part's range index, start and size."""
    ends, firsts = starts + sizes, starts // step
    counts = (ends - 1) // step - firsts + 1
    which = np.repeat(np.arange(len(starts)), counts)
    cells = (np.arange(len(which)) + (firsts + counts - counts.cumsum())[which]) * step
    begins = np.maximum(cells, starts[which])
    return which, begins, np.minimum(cells + step, ends[which]) - begins
