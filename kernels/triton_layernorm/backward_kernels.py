"""The three gradients, from one read of x and dy.

With g = dy * weight:  dx = (g - mean(g) - xhat * mean(g * xhat)) * rstd,  dw = sum(dy * xhat),  db = sum(dy).
The means run along a row and the sums down a column.
"""

import triton
import triton.language as tl

from triton_layernorm.mailbox_kernels import as_scalar, collect, post
from triton_layernorm.tile_kernels import load_parameter_tile, load_tile, sum_both, tile_columns, tile_rows


@triton.jit
def zero_tile(ROWS: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr):
    chunks = ()
    for _ in tl.static_range(CHUNKS):
        chunks = chunks + (tl.zeros((ROWS, BLOCK), tl.float32),)
    return chunks


@triton.jit
def row_sums(g, xhat):
    """The sums of g and of g * xhat along the tile's rows."""
    total = g[0]
    projection = g[0] * xhat[0]
    for i in tl.static_range(1, len(g)):
        total += g[i]
        projection = tl.fma(g[i], xhat[i], projection)
    return sum_both(total, projection)


@triton.jit
def store_column_sums(partial, chunks, columns, WIDTH: tl.constexpr):
    for i in tl.static_range(len(chunks)):
        tl.store(partial + columns[i], tl.sum(chunks[i], 0)[None, :], mask=columns[i] < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def layer_norm_backward(
    DY,
    X,
    Weight,
    Statistics,
    DX,
    PartialDW,
    PartialDB,
    Mailbox,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
    SLICES: tl.constexpr,
    SLOTS: tl.constexpr,
    STAGES: tl.constexpr,
    POST: tl.constexpr,
    COLLECT: tl.constexpr,
):
    """A group of SLICES programs walks down the rows, writing dx and keeping its share of dw and db.

    An output that is None is not computed. Row sums pass through the mailbox if there is one: with both POST
    and COLLECT the programs wait for each other, and launched once with each they do not.
    """
    group, slice_index = tl.program_id(0) // SLICES, tl.program_id(0) % SLICES
    columns = tile_columns(slice_index * (BLOCK * CHUNKS), BLOCK, CHUNKS)
    if Weight is not None:
        weight = load_parameter_tile(Weight, columns, WIDTH, ROWS)
    dw = zero_tile(ROWS, BLOCK, CHUNKS)
    db = zero_tile(ROWS, BLOCK, CHUNKS)

    for tile in tl.range(group, (rows + ROWS - 1) // ROWS, tl.num_programs(0) // SLICES, num_stages=STAGES):
        row, live = tile_rows(tile, rows, ROWS)
        x = load_tile(X + row * WIDTH, live, columns, WIDTH)
        dy = load_tile(DY + row * WIDTH, live, columns, WIDTH)
        pivot = tl.load(Statistics + row, mask=live, other=0.0)
        rstd = tl.load(Statistics + rows + row, mask=live, other=0.0)
        shift = tl.load(Statistics + rows + rows + row, mask=live, other=0.0)

        xhat, g, next_dw, next_db = (), (), (), ()
        for i in tl.static_range(CHUNKS):
            xhat = xhat + (tl.fma(x[i] - pivot, rstd, shift),)
            g = g + (dy[i] if Weight is None else dy[i] * weight[i],)
            next_dw = next_dw + (tl.fma(dy[i], xhat[i], dw[i]),)
            next_db = next_db + (db[i] + dy[i],)
        dw, db = next_dw, next_db

        if DX is not None:
            total, projection = row_sums(g, xhat)
            if Mailbox is not None:
                if POST:
                    total, projection = as_scalar(total), as_scalar(projection)
                    post(Mailbox, tile, slice_index, total, projection, total, SLICES, AWAITED=COLLECT)
                if COLLECT:
                    totals, projections, _ = collect(Mailbox, tile, SLICES, SLOTS, WAIT=POST)
                    total, projection = tl.sum(totals, 0), tl.sum(projections, 0)
            if COLLECT:
                for i in tl.static_range(CHUNKS):
                    dx = (g[i] - tl.fma(xhat[i], projection * (1.0 / WIDTH), total * (1.0 / WIDTH))) * rstd
                    tl.store(DX + row * WIDTH + columns[i], dx, mask=live & (columns[i] < WIDTH))

    if PartialDW is not None and COLLECT:
        store_column_sums(PartialDW + group.to(tl.int64) * WIDTH, dw, columns, WIDTH)
    if PartialDB is not None and COLLECT:
        store_column_sums(PartialDB + group.to(tl.int64) * WIDTH, db, columns, WIDTH)


@triton.jit(do_not_specialize=["groups"])
def layer_norm_finish(
    PartialDW,
    PartialDB,
    DW,
    DB,
    groups: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Add up the groups' fp32 shares of dw and db, `[groups, WIDTH]` each, and round once."""
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    dw = tl.zeros((ROWS, BLOCK), tl.float32)
    db = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range((groups + ROWS - 1) // ROWS):
        group, live = tile_rows(tile, groups, ROWS)
        if DW is not None:
            dw += tl.load(PartialDW + group * WIDTH + column, mask=live & (column < WIDTH), other=0.0)
        if DB is not None:
            db += tl.load(PartialDB + group * WIDTH + column, mask=live & (column < WIDTH), other=0.0)
    if DW is not None:
        tl.store(DW + column, tl.sum(dw, 0)[None, :], mask=column < WIDTH)
    if DB is not None:
        tl.store(DB + column, tl.sum(db, 0)[None, :], mask=column < WIDTH)
