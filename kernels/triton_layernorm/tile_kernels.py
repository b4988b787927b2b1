"""Reading, writing and summing a tile.

A tile is a tuple of equal chunks, each `[ROWS, BLOCK]`. Triton's tensors have power-of-two sides, so chunks
are how a width such as 5120 is held without padding it to 8192.

A lane is a position along the tile, and is usually a column. But where rows are ragged, the tile
starts `lead` elements before the row, at a multiple of ALIGN, so that its loads and stores can still be
vectors of ALIGN elements. Rows that are ALIGN apart have the same lead and share a tile.
"""

# Tuples here grow in loops that Triton unrolls, and it allows no annotation that would tell mypy so.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

GAP_UNIT = tl.constexpr(8)  # elements: at least a vector of any dtype


@triton.jit
def tile_count(rows, ROWS: tl.constexpr, ALIGN: tl.constexpr):
    return (rows + ROWS * ALIGN - 1) // (ROWS * ALIGN) * ALIGN


@triton.jit
def tile_rows(tile, ROWS: tl.constexpr, ALIGN: tl.constexpr):
    """The tile's row numbers, `[ROWS, 1]` in 64 bits."""
    tile = tl.cast(tile, tl.int64)
    return (tile // ALIGN * ROWS + tl.arange(0, ROWS)[:, None]) * ALIGN + tile % ALIGN


@triton.jit
def tile_lead(tile, WIDTH: tl.constexpr, ALIGN: tl.constexpr):
    return tile % ALIGN * (WIDTH % ALIGN) % ALIGN


@triton.jit
def tile_lanes(first, BLOCK: tl.constexpr, CHUNKS: tl.constexpr):
    """Each chunk's lanes, `[1, BLOCK]`."""
    lanes = ()
    for i in tl.static_range(CHUNKS):
        lanes = lanes + (first + i * BLOCK + tl.arange(0, BLOCK)[None, :],)
    return lanes


@triton.jit
def in_row(lane, lead, WIDTH: tl.constexpr):
    return (lane >= lead) & (lane < lead + WIDTH)


@triton.jit
def skip_gaps(tensor, row, bundle, row_gap, bundle_gap):
    """Where the tensor would start if it were contiguous and had this row where it is. See `strides.py`."""
    if bundle is not None:
        bundles_before = (row.to(tl.int32) // bundle).to(tl.int64)  # a 64-bit division is slow
        tensor = tensor + (row * row_gap + bundles_before * bundle_gap) * GAP_UNIT
    return tensor


@triton.jit
def load_chunk(
    tensor,
    row,
    rows,
    lane,
    lead,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    INDEX: tl.constexpr,
    CHUNKS: tl.constexpr,
):
    """Chunk INDEX of a tile's CHUNKS, in the tensor's dtype, with zeros outside its rows.

    The vector at each end of a row may be partly outside it. Only the first chunk can hold the start, and
    only the chunks of lanes WIDTH to WIDTH + ALIGN - 1 the end, so the others skip the care that takes.
    """
    BLOCK: tl.constexpr = lane.shape[1]
    END: tl.constexpr = WIDTH // BLOCK
    HOLDS_END: tl.constexpr = (INDEX - END) % CHUNKS <= (WIDTH + ALIGN - 1) // BLOCK - END
    address = tensor + row * WIDTH // ALIGN * ALIGN + lane
    if ALIGN == 1 or not HOLDS_END:
        inside = (row < rows) & (lane < WIDTH // ALIGN * ALIGN)
        chunk = tl.load(address, mask=inside, other=0.0)
    else:
        # A row's last vector reaches into the next row, so the last row must read its tail by elements.
        tail = (lead + WIDTH) // ALIGN * ALIGN
        vectors_end = tl.where(row < rows - 1, tail + ALIGN, tl.where(row < rows, tail, 0))
        chunk = tl.load(address, mask=lane < vectors_end, other=0.0)
        in_last_tail = (row == rows - 1) & (lane >= tail) & (lane < lead + WIDTH)
        chunk = tl.where(in_last_tail, tl.load(address, mask=in_last_tail), chunk)
    if ALIGN > 1 and (INDEX == 0 or HOLDS_END):
        chunk = tl.where(in_row(lane, lead, WIDTH), chunk, tl.zeros_like(chunk))
    return chunk


@triton.jit
def store_chunk(
    tensor,
    chunk,
    row,
    live,
    lane,
    lead,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    INDEX: tl.constexpr,
    CHUNKS: tl.constexpr,
):
    BLOCK: tl.constexpr = lane.shape[1]
    END: tl.constexpr = WIDTH // BLOCK
    HOLDS_END: tl.constexpr = (INDEX - END) % CHUNKS <= (WIDTH + ALIGN - 1) // BLOCK - END
    address = tensor + row * WIDTH // ALIGN * ALIGN + lane
    if ALIGN == 1 or not (INDEX == 0 or HOLDS_END):
        tl.store(address, chunk, mask=live & (lane < WIDTH // ALIGN * ALIGN))
    else:
        first, tail = (lead + ALIGN - 1) // ALIGN * ALIGN, (lead + WIDTH) // ALIGN * ALIGN
        in_whole_vector = (lane >= first) & (lane < tail)
        tl.store(address, chunk, mask=live & in_whole_vector)
        tl.store(address, chunk, mask=live & in_row(lane, lead, WIDTH) & ~in_whole_vector)


@triton.jit
def load_tile(tensor, row, rows, lanes, lead, WIDTH: tl.constexpr, ALIGN: tl.constexpr):
    chunks = ()
    for i in tl.static_range(len(lanes)):
        chunks = chunks + (load_chunk(tensor, row, rows, lanes[i], lead, WIDTH, ALIGN, i, len(lanes)),)
    return chunks


@triton.jit
def widen(tile):
    chunks = ()
    for i in tl.static_range(len(tile)):
        chunks = chunks + (tile[i].to(tl.float32),)
    return chunks


@triton.jit
def load_parameter(parameter, column, inside, ROWS: tl.constexpr):
    """One chunk of the weight or bias.

    Loading it once for each row gives it the layout of x. A single row would be laid out differently, and
    then passed between threads through shared memory.
    """
    column = column + tl.zeros((ROWS, 1), tl.int32)
    return tl.load(parameter + column, mask=inside, other=0.0)


@triton.jit
def in_fp32(parameter, OFFSET: tl.constexpr):
    chunk = tl.cast(parameter, tl.float32)
    if OFFSET != 0.0:
        chunk += OFFSET
    return chunk


@triton.jit
def add_pairs(a, b, other_a, other_b):
    return a + other_a, b + other_b


@triton.jit
def sum_both(a, b):
    """The row sums of two tensors, `[ROWS, 1]` each, for the barriers of one."""
    a, b = tl.reduce((a, b), 1, add_pairs)
    return a[:, None], b[:, None]
