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
    """Describes the contiguous range of host memory in which one shard holds one group's blocks. A
    load reads from this range, and a save writes to it.
    """

    column: int
    """The index of the shard among the shards that this rank copies."""
    preceding_sections: tuple[tuple[int, int], ...]
    """A (group, bytes per block) pair for each group whose blocks precede this range in the
    shard.
    """
    block_bytes: int


@dataclass(frozen=True, eq=False)
class CopyPlan:
    """Lists the byte ranges (*pieces*) to copy for one KV block of one group of layers. Each piece
    is contiguous both on the device and in host memory.

    On the device, piece j of block b is at `addresses[j] + b * block_strides[j]`. On the host, it
    is `offsets[j]` bytes into that block's range in source `source_ids[j]`. A plan is immutable and
    long-lived, so a device may use it as a cache key.
    """

    group: int
    sources: tuple[CopySource, ...]
    starts: Addresses
    """Each piece's byte offset within the block, as if the block's bytes from all of the group's
    tensors were laid end to end. The offsets ascend.

    The pieces of a load cover the whole block.
    """
    addresses: Addresses
    block_strides: Addresses
    source_ids: Addresses
    offsets: Addresses
    sizes: Addresses

    def on_device(self, block_ids: Addresses) -> Places:
        """Return the device address of every piece of these blocks."""
        strides, columns = self._distinct_strides
        return Places(block_ids[:, None] * strides, columns, self.addresses)

    def on_host(self, host_addresses: Addresses) -> Places:
        """Return the host address of every piece of some blocks. `host_addresses[b, s]` is the
        address at which block b starts in `sources[s]`.
        """
        return Places(host_addresses, self.source_ids, self.offsets)

    @cached_property
    def _distinct_strides(self) -> tuple[Addresses, Addresses]:
        return np.unique(self.block_strides, return_inverse=True)


def build_copy_plan(
    group: int,
    layers: Mapping[str, tuple[LayerPart, Sequence[BlockView]]],
    layer_ranges: Sequence[LayerRange],
    shards: Sequence[int],
    is_load: bool,
) -> CopyPlan | None:
    """Return the plan that copies a block of one group between this rank's tensors and a page's
    `shards`, or None if there is nothing to copy.

    A save skips the data that belongs in other shards. For a load, `shards` must include every
    shard that this rank needs.

    `layers` maps each layer's name to this rank's part of it and its tensors. `layer_ranges` is the
    layout in which the page is stored.
    """
    # Find each layer in the stored page: the number of shards that divide it, the first of those
    # shards, its section, and its offset and size within one block of that section.
    stored_layers, first_shard = {}, 0
    for layer_range in layer_ranges:
        preceding: tuple[tuple[int, int], ...] = ()
        for section in layer_range.sections:
            offset, block_bytes = 0, section.block_bytes
            for name, size in section.layers:
                stored_layers[name] = (
                    layer_range.num_parts,
                    first_shard,
                    CopySource(0, preceding, block_bytes),
                    offset,
                    size,
                )
                offset += size
            preceding += ((section.group, block_bytes),)
        first_shard += layer_range.num_parts

    # List the pieces that are contiguous on the host, one per row and overlapping shard.
    sources: dict[CopySource, int] = {}
    pieces, start = [], 0
    for label, (layer, views) in layers.items():
        num_parts, first_shard, source, offset, size = stored_layers[layer_id(label)]
        all_rows = [view.rows for view in views]
        if size != sum(rows.num_rows * rows.row_bytes(num_parts) for rows in all_rows):
            raise ValueError(f"a page's layout does not fit {label}")
        for rows in all_rows:
            row_index = np.arange(rows.num_rows)
            own_bytes, their_bytes = (rows.row_bytes(n) for n in (layer.num_parts, num_parts))
            for part, own_offset, their_offset, width in _overlaps(rows, layer, num_parts):
                if is_load or first_shard + part in shards:
                    source = source._replace(column=shards.index(first_shard + part))
                    source_id = sources.setdefault(source, len(sources))
                    block_starts = start + own_offset + row_index * own_bytes
                    host_offsets = offset + their_offset + row_index * their_bytes
                    pieces.append(np.broadcast_arrays(block_starts, host_offsets, source_id, width))
            start += rows.num_rows * own_bytes
            offset += rows.num_rows * their_bytes
    if not pieces:
        return None
    table = np.concatenate(pieces, axis=1)
    views = [view for _, layer_views in layers.values() for view in layer_views]
    return _intersect_pieces(group, tuple(sources), views, table[:, table[0].argsort()])


def _overlaps(
    rows: BlockRows, layer: LayerPart, num_parts: int
) -> Iterator[tuple[int, int, int, int]]:
    """Yield the byte ranges of one row of a block that this rank has in common with each stored
    part, when the engine that saved the page split the layer's heads into `num_parts` parts.

    Each element is (the stored part's index, the offset in this rank's row, the offset in the
    stored part's row, the size in bytes).
    """
    own_offset = their_offset = 0
    for heads in rows.columns:
        own = heads.of_part(layer.part, layer.num_parts)
        next_head = own.start
        for part in parts_to_read(layer, num_parts):
            theirs = heads.of_part(part, num_parts)
            if (stop := min(own.stop, theirs.stop)) > next_head >= theirs.start:
                yield (
                    part,
                    own_offset + (next_head - own.start) * heads.size_bytes,
                    their_offset + (next_head - theirs.start) * heads.size_bytes,
                    (stop - next_head) * heads.size_bytes,
                )
                next_head = stop
        if next_head != own.stop:
            raise ValueError("a page's shards do not have all of this rank's heads")
        own_offset += heads.width_bytes(layer.num_parts)
        their_offset += heads.width_bytes(num_parts)


def _intersect_pieces(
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
    host_piece = host_starts.searchsorted(starts, "right") - 1
    wanted = (host_piece >= 0) & (starts < host_ends[host_piece])
    starts, sizes, host_piece = starts[wanted], sizes[wanted], host_piece[wanted]
    device_piece = device_starts.searchsorted(starts, "right") - 1
    addresses = addresses[device_piece] + starts - device_starts[device_piece]
    offsets = offsets[host_piece] + starts - host_starts[host_piece]
    strides, source_ids = strides[device_piece], source_ids[host_piece]

    continues_previous = (np.diff([starts, addresses, offsets]) == sizes[:-1]).all(0)
    continues_previous &= (np.diff([strides, source_ids]) == 0).all(0)
    firsts = np.flatnonzero(np.append(True, ~continues_previous))
    columns = [each[firsts] for each in (starts, addresses, strides, source_ids, offsets)]
    columns.append(np.add.reduceat(sizes, firsts))
    return CopyPlan(group, sources, *columns)
