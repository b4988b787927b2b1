"""Reading, writing and summing a tile.

A tile is a tuple of equal chunks, each `[ROWS, BLOCK]`. Triton's tensors have power-of-two sides, so chunks
are how a width such as 5120 is held without padding it to 8192.

A lane is a position along the tile, and is usually a column. But where rows start at odd addresses, the tile
starts `lead` elements before the row, at a multiple of ALIGN, so that its loads and stores can still be
vectors of ALIGN elements. Rows that are ALIGN apart have the same lead and share a tile.
"""

import triton
import triton.language as tl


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
def in_whole_vector(lane, lead, WIDTH: tl.constexpr, ALIGN: tl.constexpr):
    """Whether all of the lane's vector lies in the row."""
    return (lane >= (lead + ALIGN - 1) // ALIGN * ALIGN) & (lane < (lead + WIDTH) // ALIGN * ALIGN)


@triton.jit
def load_tile(tensor, row, rows, lanes, lead, WIDTH: tl.constexpr, ALIGN: tl.constexpr):
    """A tile in the tensor's dtype, with zeros outside its rows."""
    BLOCK: tl.constexpr = lanes[0].shape[1]
    start = tensor + row * WIDTH // ALIGN * ALIGN
    chunks = ()
    for i in tl.static_range(len(lanes)):
        if ALIGN == 1:
            chunk = tl.load(start + lanes[i], mask=(row < rows) & (lanes[i] < WIDTH), other=0.0)
        elif (i + 1) * BLOCK <= WIDTH:
            chunk = tl.load(start + lanes[i], mask=row < rows, other=0.0)
        else:
            # A row's last vector reaches into the next row, so the last row must read its tail by elements.
            tail = (lead + WIDTH) // ALIGN * ALIGN
            vectors_end = tl.where(row < rows - 1, tail + ALIGN, tl.where(row < rows, tail, 0))
            chunk = tl.load(start + lanes[i], mask=lanes[i] < vectors_end, other=0.0)
            in_tail = (row == rows - 1) & (lanes[i] >= tail) & (lanes[i] < lead + WIDTH)
            chunk = tl.where(in_tail, tl.load(start + lanes[i], mask=in_tail), chunk)
        if ALIGN > 1 and (i == 0 or (i + 1) * BLOCK > WIDTH):
            chunk = tl.where(in_row(lanes[i], lead, WIDTH), chunk, tl.zeros_like(chunk))
        chunks = chunks + (chunk,)
    return chunks


@triton.jit
def widen(tile):
    chunks = ()
    for i in tl.static_range(len(tile)):
        chunks = chunks + (tile[i].to(tl.float32),)
    return chunks


@triton.jit
def store_chunk(
    tensor, chunk, row, live, lanes, i: tl.constexpr, lead, WIDTH: tl.constexpr, ALIGN: tl.constexpr
):
    BLOCK: tl.constexpr = lanes[0].shape[1]
    address = tensor + row * WIDTH // ALIGN * ALIGN + lanes[i]
    if ALIGN == 1:
        tl.store(address, chunk, mask=live & (lanes[i] < WIDTH))
    elif i > 0 and (i + 1) * BLOCK <= WIDTH:
        tl.store(address, chunk, mask=live)
    else:
        whole = in_whole_vector(lanes[i], lead, WIDTH, ALIGN)
        tl.store(address, chunk, mask=live & whole)
        tl.store(address, chunk, mask=live & in_row(lanes[i], lead, WIDTH) & ~whole)


@triton.jit
def load_parameter(parameter, lane, lead, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    """One chunk of the weight or bias in fp32.

    Loading it once for each row gives it the layout of x. A single row would be laid out differently, and
    then passed between threads through shared memory.
    """
    lane = lane + tl.zeros((ROWS, 1), tl.int32)
    return tl.load(parameter + (lane - lead), mask=in_row(lane, lead, WIDTH), other=0.0).to(tl.float32)


@triton.jit
def add_pairs(a, b, other_a, other_b):
    return a + other_a, b + other_b


@triton.jit
def sum_both(a, b):
    """The row sums of two tensors, `[ROWS, 1]` each, for the barriers of one."""
    a, b = tl.reduce((a, b), 1, add_pairs)
    return a[:, None], b[:, None]
