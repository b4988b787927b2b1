"""The three gradients, from one reading of x and dy.

With g = dy * weight:  dx = (g - mean(g) - xhat * mean(g * xhat)) * rstd,  dw = sum(dy * xhat),  db = sum(dy).
The means run along a row. The sums run down a column: each group of programs keeps its share of them in
registers, and `layer_norm_finish` adds up the shares, which are fp32 `[groups, 2, WIDTH]`.

RMSNorm has no mean(g). After a fused add, X is the sum, and the sum's own gradient DSum is added to dx. That
is the residual's gradient too, which needs a tensor of its own, DResidual, only if its dtype is another.
"""

# Tuples here grow in loops that Triton unrolls, and it allows no annotation that would tell mypy so.
# mypy: disable-error-code="assignment, misc, annotation-unchecked"

import triton
import triton.language as tl

from triton_layernorm.chaining_kernels import await_earlier_kernels
from triton_layernorm.prefetch_kernels import prefetch_for_backward
from triton_layernorm.statistics_kernels import load_statistics, normalise
from triton_layernorm.tile_kernels import (
    in_fp32,
    in_row,
    load_parameter,
    load_tile,
    skip_gaps,
    store_chunk,
    sum_both,
    tile_count,
    tile_lanes,
    tile_lead,
    tile_rows,
    widen,
)


@triton.jit
def zero_tile(ROWS: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr, TYPE: tl.constexpr = tl.float32):
    chunks = ()
    for _ in tl.static_range(CHUNKS):
        chunks = chunks + (tl.zeros((ROWS, BLOCK), TYPE),)
    return chunks


@triton.jit
def load_weight(Weight, lanes, lead, WIDTH: tl.constexpr, ROWS: tl.constexpr, OFFSET: tl.constexpr):
    chunks = ()
    for i in tl.static_range(len(lanes)):
        column, inside = lanes[i] - lead, in_row(lanes[i], lead, WIDTH)
        chunks = chunks + (
            1.0 if Weight is None else in_fp32(load_parameter(Weight, column, inside, ROWS), OFFSET),
        )
    return chunks


@triton.jit
def xhat_and_g(x, dy, weight, statistics):
    xhat, g = (), ()
    for i in tl.static_range(len(x)):
        xhat = xhat + (normalise(x[i], statistics),)
        g = g + (dy[i] * weight[i],)
    return xhat, g


@triton.jit
def accumulate(dw, db, xhat, dy):
    next_dw, next_db = (), ()
    for i in tl.static_range(len(dy)):
        next_dw = next_dw + (tl.fma(dy[i], xhat[i], dw[i]),)
        next_db = next_db + (db[i] + dy[i],)
    return next_dw, next_db


@triton.jit
def row_sums(xhat, g, CENTRED: tl.constexpr):
    """The sums of g and of g * xhat along the tile's rows. RMSNorm gets zero for the first."""
    total, projection = g[0], g[0] * xhat[0]
    for i in tl.static_range(1, len(g)):
        total += g[i]
        projection = tl.fma(g[i], xhat[i], projection)
    if CENTRED:
        total, projection = sum_both(total, projection)
    else:
        projection = tl.sum(projection, 1)[:, None]
        total = tl.zeros_like(projection)
    return total, projection


@triton.jit
def input_gradient(xhat, g, statistics, sums, WIDTH: tl.constexpr):
    total, projection = sums
    if len(statistics) == 3:
        dx = (g - tl.fma(xhat, projection * (1.0 / WIDTH), total * (1.0 / WIDTH))) * statistics[1]
    else:
        dx = tl.fma(xhat, projection * (-1.0 / WIDTH), g) * statistics[0]
    return dx


@triton.jit
def store_input_gradient(
    DX,
    DResidual,
    xhat,
    g,
    statistics,
    sums,
    dsum,
    row,
    live,
    lanes,
    lead,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
):
    for i in tl.static_range(len(g)):
        dx = input_gradient(xhat[i], g[i], statistics, sums, WIDTH)
        if dsum is not None:
            dx += dsum[i].to(tl.float32)
        store_chunk(DX, dx, row, live, lanes[i], lead, WIDTH, ALIGN, i, len(g))
        if DResidual is not None:
            store_chunk(DResidual, dx, row, live, lanes[i], lead, WIDTH, ALIGN, i, len(g))


@triton.jit
def store_share(Shares, group, half: tl.constexpr, share, lanes, lead, WIDTH: tl.constexpr):
    start = Shares + (group.to(tl.int64) * 2 + half) * WIDTH
    for i in tl.static_range(len(share)):
        tl.store(start + (lanes[i] - lead), tl.sum(share[i], 0)[None, :], mask=in_row(lanes[i], lead, WIDTH))


@triton.jit(do_not_specialize=["rows", "bundle", "row_gap", "bundle_gap"])
def layer_norm_backward(
    DY,
    DSum,
    X,
    Weight,
    Statistics,
    DX,
    DResidual,
    Shares,
    rows: tl.int64,
    bundle,
    row_gap,
    bundle_gap,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
    ALIGN: tl.constexpr,
    STAGES: tl.constexpr,
    AHEAD: tl.constexpr,
    LATE: tl.constexpr,
    NEEDS_DW: tl.constexpr,
    NEEDS_DB: tl.constexpr,
):
    """Each program walks down tiles of whole rows. DX is None if it is not needed.

    The number of programs is a multiple of ALIGN, so all the tiles of one program have the same lead.

    With AHEAD, each step prefetches a tile that many steps ahead, at its start or, if LATE, half way through.
    """
    group, groups = tl.program_id(0), tl.num_programs(0)
    lead = tile_lead(group, WIDTH, ALIGN)
    lanes = tile_lanes(0, BLOCK, CHUNKS)
    weight = load_weight(Weight, lanes, lead, WIDTH, ROWS, OFFSET)
    dw, db = zero_tile(ROWS, BLOCK, CHUNKS), zero_tile(ROWS, BLOCK, CHUNKS)

    for tile in tl.range(group, tile_count(rows, ROWS, ALIGN), groups, num_stages=STAGES):
        upcoming = tl.cast(tile + AHEAD * groups, tl.int64) * (ROWS * WIDTH)
        if AHEAD and not LATE:
            prefetch_for_backward(X, DY, DSum, upcoming, ROWS * WIDTH, rows * WIDTH, 0)
        row = tile_rows(tile, ROWS, ALIGN)
        Source = skip_gaps(X, row, bundle, row_gap, bundle_gap)
        x = widen(load_tile(Source, row, rows, lanes, lead, WIDTH, ALIGN))
        dy = widen(load_tile(DY, row, rows, lanes, lead, WIDTH, ALIGN))
        statistics = load_statistics(Statistics, row, rows, CENTRED)
        xhat, g = xhat_and_g(x, dy, weight, statistics)
        dw, db = accumulate(dw, db, xhat, dy)
        if DX is not None:
            sums = row_sums(xhat, g, CENTRED)
            if AHEAD and LATE:
                prefetch_for_backward(X, DY, DSum, upcoming, ROWS * WIDTH, rows * WIDTH, 0)
            dsum = None if DSum is None else load_tile(DSum, row, rows, lanes, lead, WIDTH, ALIGN)
            store_input_gradient(
                DX, DResidual, xhat, g, statistics, sums, dsum, row, row < rows, lanes, lead, WIDTH, ALIGN
            )

    if NEEDS_DW:
        store_share(Shares, group, 0, dw, lanes, lead, WIDTH)
    if NEEDS_DB:
        store_share(Shares, group, 1, db, lanes, lead, WIDTH)


@triton.jit(do_not_specialize=["groups"])
def layer_norm_finish(
    Shares,
    DW,
    DB,
    groups: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Adds up the groups' shares and rounds once. Each output that is not None has its own programs."""
    await_earlier_kernels(CHAINED)
    STRIPS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    half = tl.program_id(0) // STRIPS + (1 if DW is None else 0)
    column = tl.program_id(0) % STRIPS * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(tile_count(groups, ROWS, 1)):
        group = tile_rows(tile, ROWS, 1)
        exists = (group < groups) & (column < WIDTH)
        total += tl.load(Shares + (group * 2 + half) * WIDTH + column, mask=exists, other=0.0)
    total = tl.sum(total, 0)[None, :]
    if DW is not None:
        tl.store(DW + column, total, mask=(column < WIDTH) & (half == 0))
    if DB is not None:
        tl.store(DB + column, total, mask=(column < WIDTH) & (half == 1))
