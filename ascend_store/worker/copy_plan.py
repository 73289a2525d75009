"""Maps each byte of a rank's blocks to its place in the shards of a page, at any TP size.

A rank of TP 1 that loads a page which TP 2 wrote copies these four pieces of a two-row block:

    device block    row 0: [h0 h1|h2 h3]    row 1: [h0 h1|h2 h3]
                              a     b                 c     d
    shard 0         [a][c]      heads 0 and 1 of each row
    shard 1         [b][d]      heads 2 and 3 of each row

A `CopyPlan` lists the pieces of one block. Every other block of the group has the same pieces at
another base address.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ascend_store.core.layouts import LayerPart, LayerRange, layer_id, parts_to_read
from ascend_store.hostcopy import Addresses, Places
from ascend_store.worker.tensor_layout import BlockRows, BlockView


class CopySource(NamedTuple):
    """One section of one shard."""

    column: int
    """The shard's place among those that this rank copies."""
    before: tuple[tuple[int, int], ...]
    """The group and the block's bytes of each section before it in the shard."""
    block_bytes: int


@dataclass(frozen=True, eq=False)
class CopyPlan:
    """The pieces of one block of a group, each contiguous on the device and on the host.

    Piece j of block b is at `addresses[j] + b * block_strides[j]` on the device, and `offsets[j]`
    into that block in source `source_ids[j]`. A copy plan lives long, so a device may cache by it.
    """

    group: int
    sources: tuple[CopySource, ...]
    starts: Addresses
    """Ascending, in the bytes of the group's views end to end. A load covers them all."""
    addresses: Addresses
    block_strides: Addresses
    source_ids: Addresses
    offsets: Addresses
    sizes: Addresses

    def on_device(self, block_ids: Addresses) -> Places:
        strides, columns = self._distinct_strides
        return Places(block_ids[:, None] * strides, columns, self.addresses)

    def on_host(self, stored: Addresses) -> Places:
        """`stored` has each block's address in each source."""
        return Places(stored, self.source_ids, self.offsets)

    @cached_property
    def _distinct_strides(self) -> tuple[Addresses, Addresses]:
        return np.unique(self.block_strides, return_inverse=True)


def build_copy_plan(
    group: int,
    layers: Mapping[str, tuple[LayerPart, Sequence[BlockView]]],
    bands: Sequence[LayerRange],
    shards: Sequence[int],
    is_load: bool,
) -> CopyPlan | None:
    """Return the plan for one group's blocks, or None if these shards have none of it."""
    places, first = {}, 0
    for band in bands:
        before: tuple[tuple[int, int], ...] = ()
        for section in band.sections:
            offset, block_bytes = 0, section.block_bytes
            for name, size in section.layers:
                places[name] = (
                    band.num_parts,
                    first,
                    CopySource(0, before, block_bytes),
                    offset,
                    size,
                )
                offset += size
            before += ((section.group, block_bytes),)
        first += band.num_parts

    sources: dict[CopySource, int] = {}
    pieces, start = [], 0
    for label, (layer, views) in layers.items():
        num_parts, first, source, offset, size = places[layer_id(label)]
        all_rows = [view.rows for view in views]
        if size != sum(rows.num_rows * rows.row_bytes(num_parts) for rows in all_rows):
            raise ValueError(f"a page's layout does not fit {label}")
        for rows in all_rows:
            at = np.arange(rows.num_rows)
            own_bytes, their_bytes = (rows.row_bytes(n) for n in (layer.num_parts, num_parts))
            for part, own, theirs, width in _overlaps(rows, layer, num_parts):
                if is_load or first + part in shards:
                    source = source._replace(column=shards.index(first + part))
                    number = sources.setdefault(source, len(sources))
                    here, there = start + own + at * own_bytes, offset + theirs + at * their_bytes
                    pieces.append(np.broadcast_arrays(here, there, number, width))
            start += rows.num_rows * own_bytes
            offset += rows.num_rows * their_bytes
    if not pieces:
        return None
    table = np.concatenate(pieces, axis=1)
    views = [view for _, own in layers.values() for view in own]
    return _joined(group, tuple(sources), views, table[:, table[0].argsort()])


def _overlaps(
    rows: BlockRows, layer: LayerPart, num_parts: int
) -> Iterator[tuple[int, int, int, int]]:
    """Yield the ranges of one row that this rank shares with each part of the writer.

    Each is the writer's part, the offset in our row, the offset in the writer's row, and the size.
    """
    own_at = their_at = 0
    for heads in rows.columns:
        own = heads.of_part(layer.part, layer.num_parts)
        done = own.start
        for part in parts_to_read(layer, num_parts):
            theirs = heads.of_part(part, num_parts)
            if (stop := min(own.stop, theirs.stop)) > done >= theirs.start:
                yield (
                    part,
                    own_at + (done - own.start) * heads.size_bytes,
                    their_at + (done - theirs.start) * heads.size_bytes,
                    (stop - done) * heads.size_bytes,
                )
                done = stop
        if done != own.stop:
            raise ValueError("a page's shards do not have all of this rank's heads")
        own_at += heads.width_bytes(layer.num_parts)
        their_at += heads.width_bytes(num_parts)


def _joined(
    group: int, sources: tuple[CopySource, ...], views: Sequence[BlockView], host: Addresses
) -> CopyPlan:
    """Return the plan whose pieces are contiguous on both the host and the device.

    host pieces      |-------|-------|
    device pieces    |-----|---------|
    plan             |-----|-|-------|    and neighbours that are adjacent on both sides merge
    """
    host_starts, offsets, source_ids, host_sizes = host
    addresses, strides, device_sizes = np.concatenate([view.pieces() for view in views], axis=1)
    device_starts = device_sizes.cumsum() - device_sizes
    host_ends = host_starts + host_sizes
    edges = np.unique(np.concatenate([host_starts, host_ends, device_starts]))
    starts, sizes = edges[:-1], np.diff(edges)
    h = host_starts.searchsorted(starts, "right") - 1
    wanted = (h >= 0) & (starts < host_ends[h])
    starts, sizes, h = starts[wanted], sizes[wanted], h[wanted]
    d = device_starts.searchsorted(starts, "right") - 1
    addresses, offsets = (
        addresses[d] + starts - device_starts[d],
        offsets[h] + starts - host_starts[h],
    )
    strides, source_ids = strides[d], source_ids[h]

    follows = (np.diff([starts, addresses, offsets]) == sizes[:-1]).all(0)
    follows &= (np.diff([strides, source_ids]) == 0).all(0)
    firsts = np.flatnonzero(np.append(True, ~follows))
    columns = [each[firsts] for each in (starts, addresses, strides, source_ids, offsets)]
    columns.append(np.add.reduceat(sizes, firsts))
    return CopyPlan(group, sources, *columns)
