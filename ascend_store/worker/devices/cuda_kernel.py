"""The Triton kernel that gathers and scatters the pieces of blocks, for all layers at once.

Its arguments are raw addresses with fixed types, on which Triton does not specialise. So every
model uses the same two variants, aligned and unaligned, and both are compiled at start-up.

The kernel reads two int64 tables. Item `at` of a launch is row `at % num_rows` of block `at //
num_rows`:

    rows[r]   = (address in block 0, block stride, offset in the region, size)
    blocks[b] = (block id, position of the block's region)

    address in the cache  = address in block 0 + block id * block stride
    address in the region = position + offset in the region + shift
"""

from typing import Any

import triton  # type: ignore[import-untyped]
import triton.language as tl  # type: ignore[import-untyped]

from ascend_store.core.math import cdiv

ROW_BYTES = 512
_NUM_PROGRAMS = 32
"""The grid size: a quarter of an H100's SMs, which already copy many times faster than PCIe."""
_NUM_WARPS = 8
_ROWS_PER_TILE = {True: 64, False: 16}
"""How many rows one program of the kernel moves at a time, for aligned (True) and unaligned (False)
copies. An unaligned copy takes fewer, as it needs a register for each byte.
"""


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["rows", "num_rows", "blocks", "first", "stop", "shift", "is_load"]
)
def move_rows(
    rows: tl.int64,
    num_rows: tl.int32,
    blocks: tl.int64,
    first: tl.int32,
    stop: tl.int32,
    shift: tl.int64,
    is_load: tl.int32,
    IS_ALIGNED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_BYTES: tl.constexpr,
) -> None:
    tile = first + tl.program_id(0) * TILE_ROWS
    while tile < stop:
        at = tile + tl.arange(0, TILE_ROWS)
        live = at < stop
        row = rows.to(tl.pointer_type(tl.int64)) + at % num_rows * 4
        block = blocks.to(tl.pointer_type(tl.int64)) + at // num_rows * 2
        block_id = tl.load(block, live, 0)
        in_cache = tl.load(row, live, 0) + block_id * tl.load(row + 1, live, 0)
        in_region = tl.load(block + 1, live, 0) + tl.load(row + 2, live, 0) + shift
        size = tl.load(row + 3, live, 0).to(tl.int32)
        source = tl.where(is_load != 0, in_region, in_cache)
        target = tl.where(is_load != 0, in_cache, in_region)
        if IS_ALIGNED:  # these hints make each thread move 16 bytes at a time
            reads = tl.multiple_of(source.to(tl.pointer_type(tl.int32)), 16)
            writes = tl.multiple_of(target.to(tl.pointer_type(tl.int32)), 16)
            length = size // 16 * 4
            columns = tl.arange(0, TILE_BYTES // 4)[None, :]
        else:
            reads = source.to(tl.pointer_type(tl.int8))
            writes = target.to(tl.pointer_type(tl.int8))
            length = size
            columns = tl.arange(0, TILE_BYTES)[None, :]
        wanted = columns < length[:, None]
        tl.store(writes[:, None] + columns, tl.load(reads[:, None] + columns, wanted), wanted)
        tile += tl.num_programs(0) * TILE_ROWS


def launch(
    rows: int,
    num_rows: int,
    blocks: int,
    span: range,
    shift: int,
    is_load: bool,
    is_aligned: bool,
    kernel: Any = move_rows,
) -> None:
    """Queue the gather/scatter kernel on the current stream. It moves the rows in `span`, which
    numbers the rows of all blocks end to end.

    `rows` and `blocks` are the device addresses of the two tables that the module describes.
    `is_aligned` promises that every address, stride and size is a multiple of 16.
    """
    skipped, first = divmod(span.start, num_rows)  # so that the kernel can count in 32 bits
    tile_rows = _ROWS_PER_TILE[is_aligned]
    kernel[(min(_NUM_PROGRAMS, cdiv(len(span), tile_rows)),)](
        rows,
        num_rows,
        blocks + skipped * 16,
        first,
        first + len(span),
        shift,
        int(is_load),
        IS_ALIGNED=is_aligned,
        TILE_ROWS=tile_rows,
        TILE_BYTES=ROW_BYTES,
        num_warps=_NUM_WARPS,
    )
