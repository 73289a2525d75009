"""The Triton kernel that gathers and scatters the pieces of blocks on an NPU, for all layers.

It reads the same two tables as the CUDA kernel (see `cuda_kernel`). triton-ascend cannot compile
that kernel well, because an NPU's vector core moves contiguous ranges, not tiles of unrelated
addresses. So this kernel uses only what vllm-ascend's own kernels for Mamba states rely on: one
range per program, addresses that become pointers outside any loop, and masked tiles of 8,192 bytes.

The kernel moves bytes, so any dtype works. It has two variants, one for loads and one for saves.
"""

from typing import Any

import torch
import triton  # type: ignore[import-untyped]
import triton.language as tl  # type: ignore[import-untyped]

_TILE_BYTES = 8192
_MAX_PROGRAMS = 65535
"""The largest grid that CANN accepts for one launch."""


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["rows", "num_rows", "blocks", "first", "shift"]
)
def move_npu_rows(
    rows: tl.tensor,
    num_rows: tl.int64,
    blocks: tl.tensor,
    first: tl.int64,
    shift: tl.int64,
    IS_LOAD: tl.constexpr,
    TILE_BYTES: tl.constexpr,
) -> None:
    at = first + tl.program_id(0)
    row = rows + at % num_rows * 4
    block = blocks + at // num_rows * 2
    in_cache = tl.load(row) + tl.load(block) * tl.load(row + 1)
    in_staging = tl.load(block + 1) + tl.load(row + 2) + shift
    size = tl.load(row + 3).to(tl.int32)
    if IS_LOAD:
        source = in_staging.to(tl.pointer_type(tl.uint8))
        target = in_cache.to(tl.pointer_type(tl.uint8))
    else:
        source = in_cache.to(tl.pointer_type(tl.uint8))
        target = in_staging.to(tl.pointer_type(tl.uint8))
    columns = tl.arange(0, TILE_BYTES)
    for done in range(0, size, TILE_BYTES):
        wanted = done + columns < size
        tile = tl.load(source + done + columns, mask=wanted)
        tl.store(target + done + columns, tile, mask=wanted)


def launch(
    rows: torch.Tensor,
    blocks: torch.Tensor,
    span: range,
    shift: int,
    is_load: bool,
    kernel: Any = move_npu_rows,
) -> None:
    """Queue the gather/scatter kernel on the current stream, for the table rows in `span`.

    `rows` is a `CoalescedCopy.rows` table. `blocks` has each block's id and the byte position of
    that block's data, and adding `shift` to a position gives an address in the staging buffer.
    `span` numbers the rows of all blocks end to end.
    """
    for first in span[::_MAX_PROGRAMS]:
        grid = (min(_MAX_PROGRAMS, span.stop - first),)
        kernel[grid](rows, len(rows), blocks, first, shift, IS_LOAD=is_load, TILE_BYTES=_TILE_BYTES)
