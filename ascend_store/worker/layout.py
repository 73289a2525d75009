"""Where the bytes of a block lie, read from a tensor's own shape and strides."""

from math import prod
from typing import NamedTuple

import torch

from ascend_store.core.errors import UnsupportedError

_MAX_PIECES = 4096
"""Of one block of one tensor. No kernel keeps its cache in more, so it is likely misread."""


class BlockView(NamedTuple):
    bytes: torch.Tensor
    """The same memory as uint8, shaped [blocks, *pieces, bytes of a piece], in address order."""
    form: str
    """Equal for two tensors exactly when a block's bytes mean the same in both."""

    @property
    def block_bytes(self) -> int:
        return prod(self.bytes.shape[1:])


def view_blocks(name: str, tensor: object, num_blocks: int) -> BlockView:
    """Dimension 0 must count blocks, or a whole number of the kernel's smaller blocks to each."""
    if not isinstance(tensor, torch.Tensor):
        raise UnsupportedError(f"the cache of {name} is a {type(tensor).__name__}, not a tensor")
    what = f"the cache of {name}, of shape {tuple(tensor.shape)},"
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_meta:
        raise UnsupportedError(f"{what} is not plain strided memory")
    if not tensor.ndim or not tensor.numel() or tensor.shape[0] % num_blocks:
        raise UnsupportedError(f"{what} does not have its {num_blocks} blocks in dimension 0")
    blocks = torch.unflatten(tensor.detach(), 0, (num_blocks, -1))

    reach = 1
    for stride, size in sorted(zip(blocks.stride(), blocks.shape, strict=True)):
        if size > 1 and stride < reach:
            raise UnsupportedError(f"{what} overlaps itself: its strides are {tensor.stride()}")
        reach += (size - 1) * stride

    order = [dim for dim in range(1, blocks.ndim) if blocks.shape[dim] > 1]
    order.sort(key=blocks.stride, reverse=True)
    dims = [(1, 1)]  # (size, stride), the innermost first, with contiguous ones merged
    for dim in reversed(order):
        size, stride = dims[-1]
        if blocks.stride(dim) == size * stride:
            dims[-1] = (size * blocks.shape[dim], stride)
        else:
            dims.append((blocks.shape[dim], blocks.stride(dim)))
    if prod(size for size, _ in dims[1:]) > _MAX_PIECES:
        raise UnsupportedError(f"{what} scatters a block over more than {_MAX_PIECES} pieces")

    sizes, strides = zip((num_blocks, blocks.stride(0)), *reversed(dims), strict=True)
    form = f"{tensor.dtype} {list(blocks.shape[1:])} in order {order}"
    return BlockView(blocks.as_strided(sizes, strides).view(torch.uint8), form)
