"""The kernel that gathers and scatters the pieces of blocks, for all layers at once.

It takes plain addresses, typed and never specialised, so there are two variants of it whatever the
model, and both are compiled at start-up.
"""

from typing import Any

import triton  # type: ignore[import-untyped]
import triton.language as tl  # type: ignore[import-untyped]

from ascend_store.core.math import cdiv

ROW_BYTES = 512
_NUM_PROGRAMS = 32
"""A quarter of an H100's SMs. They move bytes many times faster than the bus does."""
_NUM_WARPS = 8
_ROWS_PER_TILE = {True: 64, False: 16}  # by alignment; a byte takes a register as four bytes do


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
    """Queue, on the current stream, a span of the rows of all blocks end to end.

    `rows` is the address of a region's table. `blocks` is that of a table with each block's id and
    the address of its region, less `shift`. Aligned means that everything is a multiple of 16.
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
