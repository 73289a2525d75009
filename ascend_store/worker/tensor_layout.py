"""Reads where the bytes of a block lie from a tensor's own shape and strides.

One block has two descriptions. Take a tensor of shape [blocks, tokens, heads, head_dim] whose heads
are divided among the ranks:

    rows (`BlockRows`), in which another TP size finds its heads:
        token 0   [head 0][head 1]
        token 1   [head 0][head 1]

    pieces (`BlockView.pieces`), the contiguous ranges that a device copies:
        [token 0 ........ token 1 ........]     one piece, unless the strides leave gaps
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from ascend_store.core.errors import UnsupportedError
from ascend_store.core.layouts import LayerPart
from ascend_store.hostcopy import Addresses

_MAX_PIECES = 4096
"""The most pieces in one block of one tensor. More would mean that the tensor was misread."""
PLAIN_NPU_FORMATS = {"NCHW": 0, "ND": 2, "NCDHW": 30, "NC": 35, "NCL": 47}


class ShardedAxis(NamedTuple):
    """The dimension of a tensor along which ranks divide it."""

    dim: int
    segments: tuple[tuple[int, int], ...]
    """The sections that make up the dimension, each as (its length on this rank, its number of
    heads in the whole model). There are several if the dimension concatenates tensors that are
    sharded separately.
    """


class LayerShard(NamedTuple):
    """One rank's KV tensors for one layer, which are part `part` of `num_parts` of the whole layer.
    Ranks with the same `part` hold the same bytes.
    """

    tensors: object
    """This rank's KV cache for the layer: one tensor, or a tuple or list of tensors (such as K and
    V).
    """
    part: int = 0
    num_parts: int = 1
    axes: Sequence[ShardedAxis] | None = None
    """For each tensor, the dimension along which ranks divide it. If None, the layer cannot be
    resharded, so only an engine with the same `num_parts` can load it.
    """


class HeadRange(NamedTuple):
    """A range of attention heads that TP ranks divide among them. The whole model has `total`."""

    total: int
    size_bytes: int
    """The number of bytes that one head takes in one row of a block (see `BlockRows`)."""

    def of_part(self, part: int, num_parts: int) -> range:
        """Return the indices of the heads that part `part` of `num_parts` holds. If there are more
        parts than heads, several parts hold the same head.
        """
        first = part * self.total // num_parts
        return range(first, first + max(1, self.total // num_parts))

    def width_bytes(self, num_parts: int) -> int:
        """Return how many bytes of a block's row one rank holds when these heads are divided into
        `num_parts` parts.
        """
        return len(self.of_part(0, num_parts)) * self.size_bytes


class BlockRows(NamedTuple):
    """Describes a block of one tensor in a way that is valid at any TP size.

    The block is `num_rows` rows, usually one for each token. Each row holds the rank's share of the
    heads of every `HeadRange` in `columns`, one after another.
    """

    num_rows: int
    columns: tuple[HeadRange, ...]

    def row_bytes(self, num_parts: int) -> int:
        """Return the size of one row when the layer is divided into `num_parts`."""
        return sum(heads.width_bytes(num_parts) for heads in self.columns)


class BlockView(NamedTuple):
    """One tensor of a layer, seen as the bytes of its blocks."""

    bytes: torch.Tensor
    """A uint8 view of the tensor's memory. Dimension 0 counts blocks, the last dimension is a
    contiguous range of bytes, and any dimensions between them count such ranges in address order.
    """
    form: str
    """The tensor's dtype, block shape and memory order, as text. Two engines can share a layer's
    stored KV cache only if this text is equal.
    """
    rows: BlockRows

    @property
    def block_bytes(self) -> int:
        return prod(self.bytes.shape[1:])

    def pieces(self) -> Addresses:
        """Return the contiguous byte ranges of one block, as an array of shape [3, ranges]. Its
        rows are each range's address in block 0, its stride from block to block, and its size.
        """
        view = self.bytes
        starts = np.array([view.data_ptr()], np.int64)
        for size, stride in zip(view.shape[1:-1], view.stride()[1:-1], strict=True):
            starts = (starts[:, None] + np.arange(size) * stride).ravel()
        return np.array(np.broadcast_arrays(starts, view.stride(0), view.shape[-1]))


def has_private_format(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is in one of an NPU's private formats, such as FRACTAL_NZ.

    Such a tensor is tiled and padded regardless of its strides, and a view of it may be a copy.
    """
    if tensor.device.type != "npu":
        return False
    import torch_npu

    return int(torch_npu.get_npu_format(tensor)) not in PLAIN_NPU_FORMATS.values()


def view_layer(name: str, cache: object, num_blocks: int) -> tuple[LayerPart, list[BlockView]]:
    """Return the `LayerPart` that describes this rank's KV cache of one layer, and a `BlockView` of
    each of its tensors. Raise `UnsupportedError` if the tensors cannot be copied by address.
    """
    shard = cache if isinstance(cache, LayerShard) else LayerShard(cache)
    tensors = shard.tensors if isinstance(shard.tensors, tuple | list) else [shard.tensors]
    axes: Sequence[ShardedAxis | None] = shard.axes or (None,) * len(tensors)
    views = [
        _view_blocks(name, tensor, num_blocks, shard.num_parts, axis)
        for tensor, axis in zip(tensors, axes, strict=True)
        if not isinstance(tensor, torch.Tensor) or tensor.numel()  # MLA's rope tensor may be empty.
    ]
    if not views:
        raise UnsupportedError(f"the cache of {name} is empty")
    form, block_bytes = "; ".join(v.form for v in views), sum(v.block_bytes for v in views)
    return LayerPart(form, block_bytes, shard.part, shard.num_parts), views


def _view_blocks(
    name: str, tensor: object, num_blocks: int, num_parts: int, axis: ShardedAxis | None
) -> BlockView:
    """Return a `BlockView` of one KV tensor, or raise `UnsupportedError` if its blocks cannot be
    copied by address.

    Dimension 0 must have length `num_blocks`, or a multiple of it if the attention kernel divides
    each block into smaller blocks.
    """
    if not isinstance(tensor, torch.Tensor):
        raise UnsupportedError(f"the cache of {name} is a {type(tensor).__name__}, not a tensor")
    subject = f"the cache of {name}, of shape {tuple(tensor.shape)},"
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_meta:
        raise UnsupportedError(f"{subject} is not plain strided memory")
    if has_private_format(tensor):
        raise UnsupportedError(f"{subject} is in a private format of the NPU, such as FRACTAL_NZ")
    if not tensor.ndim or tensor.shape[0] % num_blocks:
        raise UnsupportedError(f"{subject} does not have its {num_blocks} blocks in dimension 0")
    # `unflatten` would lose the stride of a head dimension of size 1, and so its place in memory.
    kernel_blocks_per_block = tensor.shape[0] // num_blocks
    blocks = tensor.detach().as_strided(
        (num_blocks, kernel_blocks_per_block, *tensor.shape[1:]),
        (kernel_blocks_per_block * tensor.stride(0), *tensor.stride()),
    )

    extent = 1
    for stride, size in sorted(zip(blocks.stride(), blocks.shape, strict=True)):
        if size > 1 and stride < extent:
            raise UnsupportedError(f"{subject} overlaps itself: its strides are {tensor.stride()}")
        extent += (size - 1) * stride

    # Order the dimensions within a block by stride, and merge those that are contiguous.
    sharded_dim = None if axis is None else axis.dim + 1
    order = [dim for dim in range(1, blocks.ndim) if blocks.shape[dim] > 1 or dim == sharded_dim]
    order.sort(key=lambda dim: (blocks.stride(dim), blocks.shape[dim]), reverse=True)
    dims = [(1, 1)]  # (size, stride), innermost first
    for dim in reversed(order):
        size, stride = dims[-1]
        if blocks.shape[dim] == 1 or blocks.stride(dim) == size * stride:
            dims[-1] = (size * blocks.shape[dim], stride)
        else:
            dims.append((blocks.shape[dim], blocks.stride(dim)))
    if prod(size for size, _ in dims[1:]) > _MAX_PIECES:
        raise UnsupportedError(f"{subject} scatters a block over more than {_MAX_PIECES} pieces")
    sizes, strides = zip((num_blocks, blocks.stride(0)), *reversed(dims), strict=True)
    as_bytes = blocks.as_strided(sizes, strides).view(torch.uint8)

    shape: list[object] = list(blocks.shape[1:])
    if axis is None:
        rows = BlockRows(1, (HeadRange(num_parts, prod(as_bytes.shape[1:])),))
    else:
        rows, shape[axis.dim] = _block_rows(subject, blocks, order, axis, num_parts), None
    columns = [list(heads) for heads in rows.columns]
    return BlockView(as_bytes, f"{tensor.dtype} {shape} in order {order} of {columns}", rows)


def _block_rows(
    subject: str, blocks: torch.Tensor, order: list[int], axis: ShardedAxis, num_parts: int
) -> BlockRows:
    """Return the `BlockRows` of a sharded tensor. A block has one row for each combination of
    indices in the dimensions that come before the sharded dimension in memory order.
    """
    sharded_at = order.index(axis.dim + 1)
    inner_bytes = prod(blocks.shape[dim] for dim in order[sharded_at + 1 :]) * blocks.itemsize
    fits = sum(length for length, _ in axis.segments) == blocks.shape[axis.dim + 1]
    columns = []
    for length, total in axis.segments:
        heads_per_part = max(1, total // num_parts)
        fits &= not (length % heads_per_part or max(total, num_parts) % min(total, num_parts))
        columns.append(HeadRange(total, length // heads_per_part * inner_bytes))
    if not fits:
        raise UnsupportedError(f"{subject} is not one of {num_parts} parts along {axis}")
    return BlockRows(prod(blocks.shape[dim] for dim in order[:sharded_at]), tuple(columns))
