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
"""The limit for one block of one tensor. No kernel uses more, so such a tensor is misread."""
PLAIN_NPU_FORMATS = {"NCHW": 0, "ND": 2, "NCDHW": 30, "NC": 35, "NCL": 47}


class ShardedAxis(NamedTuple):
    """The dimension of a tensor along which ranks divide it."""

    dim: int
    segments: tuple[tuple[int, int], ...]
    """What lies end to end along it: each one's length here, and its heads in the whole model."""


class LayerShard(NamedTuple):
    """A rank's tensors for one layer. Ranks with the same `part` hold the same bytes."""

    tensors: object
    """A tensor, or a tuple or list of them."""
    part: int = 0
    num_parts: int = 1
    axes: Sequence[ShardedAxis] | None = None
    """One for each tensor. Without them, only an engine with as many parts can read this one."""


class HeadRange(NamedTuple):
    """A dimension of `total` heads in the whole model, which the ranks divide among them."""

    total: int
    size_bytes: int
    """The size of one head within one row."""

    def of_part(self, part: int, num_parts: int) -> range:
        """Return the heads that a part holds. With more parts than heads, several hold one head."""
        first = part * self.total // num_parts
        return range(first, first + max(1, self.total // num_parts))

    def width_bytes(self, num_parts: int) -> int:
        return len(self.of_part(0, num_parts)) * self.size_bytes


class BlockRows(NamedTuple):
    """A block's bytes at any number of parts: so many rows, each with its heads of each column."""

    num_rows: int
    columns: tuple[HeadRange, ...]

    def row_bytes(self, num_parts: int) -> int:
        return sum(heads.width_bytes(num_parts) for heads in self.columns)


class BlockView(NamedTuple):
    """One tensor of a layer, seen as the bytes of its blocks."""

    bytes: torch.Tensor
    """The same memory as uint8, shaped [blocks, *pieces, bytes of a piece], in address order."""
    form: str
    rows: BlockRows

    @property
    def block_bytes(self) -> int:
        return prod(self.bytes.shape[1:])

    def pieces(self) -> Addresses:
        """The address, the stride from block to block and the size of each piece of block 0."""
        view = self.bytes
        starts = np.array([view.data_ptr()], np.int64)
        for size, stride in zip(view.shape[1:-1], view.stride()[1:-1], strict=True):
            starts = (starts[:, None] + np.arange(size) * stride).ravel()
        return np.array(np.broadcast_arrays(starts, view.stride(0), view.shape[-1]))


def has_private_format(tensor: torch.Tensor) -> bool:
    """Such an NPU tensor is tiled and padded whatever its strides say, and a view may be a copy."""
    if tensor.device.type != "npu":
        return False
    import torch_npu

    return int(torch_npu.get_npu_format(tensor)) not in PLAIN_NPU_FORMATS.values()


def view_layer(name: str, cache: object, num_blocks: int) -> tuple[LayerPart, list[BlockView]]:
    """Return a layer's description and its tensors' views, or raise `UnsupportedError`."""
    share = cache if isinstance(cache, LayerShard) else LayerShard(cache)
    tensors = share.tensors if isinstance(share.tensors, tuple | list) else [share.tensors]
    axes: Sequence[ShardedAxis | None] = share.axes or (None,) * len(tensors)
    views = [
        _view_blocks(name, tensor, num_blocks, share.num_parts, axis)
        for tensor, axis in zip(tensors, axes, strict=True)
        if not isinstance(tensor, torch.Tensor) or tensor.numel()  # such as MLA's unused rope
    ]
    if not views:
        raise UnsupportedError(f"the cache of {name} is empty")
    form, block_bytes = "; ".join(v.form for v in views), sum(v.block_bytes for v in views)
    return LayerPart(form, block_bytes, share.part, share.num_parts), views


def _view_blocks(
    name: str, tensor: object, num_blocks: int, num_parts: int, axis: ShardedAxis | None
) -> BlockView:
    """Dimension 0 must count blocks, or a whole number of the kernel's smaller blocks to each."""
    if not isinstance(tensor, torch.Tensor):
        raise UnsupportedError(f"the cache of {name} is a {type(tensor).__name__}, not a tensor")
    what = f"the cache of {name}, of shape {tuple(tensor.shape)},"
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_meta:
        raise UnsupportedError(f"{what} is not plain strided memory")
    if has_private_format(tensor):
        raise UnsupportedError(f"{what} is in a private format of the NPU, such as FRACTAL_NZ")
    if not tensor.ndim or tensor.shape[0] % num_blocks:
        raise UnsupportedError(f"{what} does not have its {num_blocks} blocks in dimension 0")
    # Not `unflatten`, which forgets the stride of a single head, and with it the heads' order.
    per_block = tensor.shape[0] // num_blocks
    blocks = tensor.detach().as_strided(
        (num_blocks, per_block, *tensor.shape[1:]), (per_block * tensor.stride(0), *tensor.stride())
    )

    reach = 1
    for stride, size in sorted(zip(blocks.stride(), blocks.shape, strict=True)):
        if size > 1 and stride < reach:
            raise UnsupportedError(f"{what} overlaps itself: its strides are {tensor.stride()}")
        reach += (size - 1) * stride

    divided = axis and axis.dim + 1
    order = [dim for dim in range(1, blocks.ndim) if blocks.shape[dim] > 1 or dim == divided]
    order.sort(key=lambda dim: (blocks.stride(dim), blocks.shape[dim]), reverse=True)
    dims = [(1, 1)]  # (size, stride), the innermost first, with contiguous ones merged
    for dim in reversed(order):
        size, stride = dims[-1]
        if blocks.shape[dim] == 1 or blocks.stride(dim) == size * stride:
            dims[-1] = (size * blocks.shape[dim], stride)
        else:
            dims.append((blocks.shape[dim], blocks.stride(dim)))
    if prod(size for size, _ in dims[1:]) > _MAX_PIECES:
        raise UnsupportedError(f"{what} scatters a block over more than {_MAX_PIECES} pieces")
    sizes, strides = zip((num_blocks, blocks.stride(0)), *reversed(dims), strict=True)
    as_bytes = blocks.as_strided(sizes, strides).view(torch.uint8)

    shape: list[object] = list(blocks.shape[1:])
    if axis is None:
        rows = BlockRows(1, (HeadRange(num_parts, prod(as_bytes.shape[1:])),))
    else:
        rows, shape[axis.dim] = _rows(what, blocks, order, axis, num_parts), None
    columns = [list(heads) for heads in rows.columns]
    return BlockView(as_bytes, f"{tensor.dtype} {shape} in order {order} of {columns}", rows)


def _rows(
    what: str, blocks: torch.Tensor, order: list[int], axis: ShardedAxis, num_parts: int
) -> BlockRows:
    at = order.index(axis.dim + 1)
    inner_bytes = prod(blocks.shape[dim] for dim in order[at + 1 :]) * blocks.itemsize
    fits = sum(length for length, _ in axis.segments) == blocks.shape[axis.dim + 1]
    columns = []
    for length, total in axis.segments:
        held = max(1, total // num_parts)
        fits &= not (length % held or max(total, num_parts) % min(total, num_parts))
        columns.append(HeadRange(total, length // held * inner_bytes))
    if not fits:
        raise UnsupportedError(f"{what} is not one of {num_parts} parts along {axis}")
    return BlockRows(prod(blocks.shape[dim] for dim in order[:at]), tuple(columns))
