"""Reading, writing and summing a tile.

A tile is a tuple of equal chunks, each `[ROWS, BLOCK]`. Triton's tensors have power-of-two sides, so chunks
are how a width such as 5120 is held without padding it to 8192.
"""

import triton
import triton.language as tl


@triton.jit
def tile_rows(tile, rows, ROWS: tl.constexpr):
    """The tile's row numbers, `[ROWS, 1]` in 64 bits, and which of them exist."""
    row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, row < rows


@triton.jit
def tile_columns(first, BLOCK: tl.constexpr, CHUNKS: tl.constexpr):
    """Each chunk's column numbers, `[1, BLOCK]`."""
    columns = ()
    for i in tl.static_range(CHUNKS):
        columns = columns + (first + i * BLOCK + tl.arange(0, BLOCK)[None, :],)
    return columns


@triton.jit
def load_tile(row_start, live, columns, WIDTH: tl.constexpr):
    """A tile in fp32, with zeros outside the tensor."""
    chunks = ()
    for i in tl.static_range(len(columns)):
        chunk = tl.load(row_start + columns[i], mask=live & (columns[i] < WIDTH), other=0.0)
        chunks = chunks + (chunk.to(tl.float32),)
    return chunks


@triton.jit
def load_parameter(parameter, column, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    """One chunk of the weight or bias in fp32.

    Loading it once for each row gives it the layout of x. A single row would be laid out differently, and
    then passed between threads through shared memory.
    """
    column = column + tl.zeros((ROWS, 1), tl.int32)
    return tl.load(parameter + column, mask=column < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def load_parameter_tile(parameter, columns, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    chunks = ()
    for i in tl.static_range(len(columns)):
        chunks = chunks + (load_parameter(parameter, columns[i], WIDTH, ROWS),)
    return chunks


@triton.jit
def add_pairs(a, b, other_a, other_b):
    return a + other_a, b + other_b


@triton.jit
def sum_both(a, b):
    """The row sums of two tensors, `[ROWS, 1]` each, for the barriers of one."""
    a, b = tl.reduce((a, b), 1, add_pairs)
    return a[:, None], b[:, None]
