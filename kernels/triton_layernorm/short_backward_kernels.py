"""Backward for few rows, in one launch. The formulas are in `backward_kernels.py`.

Such a call takes as long as its launches and their chains of loads do, and its tensors are in the cache. So
x and dy are read twice: down the columns for dw and db, and along the rows for dx.
"""

# Tuples here grow in loops that Triton unrolls, and it allows no annotation that would tell mypy so.
# mypy: disable-error-code="assignment, misc, annotation-unchecked"

import triton
import triton.language as tl

from triton_layernorm.backward_kernels import load_weight, row_sums, store_input_gradient, xhat_and_g
from triton_layernorm.chaining_kernels import await_earlier_kernels
from triton_layernorm.mailbox_kernels import scalar
from triton_layernorm.statistics_kernels import load_statistics, normalise
from triton_layernorm.tile_kernels import (
    add_pairs,
    load_chunk,
    load_tile,
    skip_gaps,
    tile_lanes,
    tile_lead,
    tile_rows,
    widen,
)


@triton.jit
def add_up_strip(
    DY,
    X,
    Statistics,
    DW,
    DB,
    first,
    rows,
    bundle,
    row_gap,
    bundle_gap,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    TALL: tl.constexpr,
    NARROW: tl.constexpr,
    PARTS: tl.constexpr,
):
    """Its PARTS are stacked, so that each has warps of its own. A sum across many warps is slow."""
    COLUMNS: tl.constexpr = NARROW // PARTS
    line, across = tl.arange(0, PARTS * TALL)[:, None], first + tl.arange(0, COLUMNS)[None, :]
    column = line // TALL * COLUMNS + across
    dw, db = tl.zeros(column.shape, tl.float32), tl.zeros(column.shape, tl.float32)
    for top in range(0, rows, TALL):
        row = tl.cast(top, tl.int64) + line % TALL
        dy = load_chunk(DY, row, rows, column, 0, WIDTH, 1, 0, 1).to(tl.float32)
        x = load_chunk(skip_gaps(X, row, bundle, row_gap, bundle_gap), row, rows, column, 0, WIDTH, 1, 0, 1)
        dw = tl.fma(dy, normalise(x.to(tl.float32), load_statistics(Statistics, row, rows, CENTRED)), dw)
        db += dy
    dw, db = tl.reshape(dw, (PARTS, TALL, COLUMNS)), tl.reshape(db, (PARTS, TALL, COLUMNS))
    if CENTRED:
        dw, db = tl.reduce((dw, db), 1, add_pairs)
    else:
        dw = tl.sum(dw, 1)
    column = tl.arange(0, PARTS)[:, None] * COLUMNS + across
    if DW is not None:
        tl.store(DW + column, dw, mask=column < WIDTH)
    if DB is not None:
        tl.store(DB + column, db, mask=column < WIDTH)


@triton.jit(do_not_specialize=["rows", "bundle", "row_gap", "bundle_gap"])
def layer_norm_backward_short(
    DY,
    DSum,
    X,
    Weight,
    Statistics,
    DX,
    DResidual,
    DW,
    DB,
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
    SLICES: tl.constexpr,
    SLOTS: tl.constexpr,
    TALL: tl.constexpr,
    NARROW: tl.constexpr,
    PARTS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """The first programs take NARROW columns each, TALL rows at a time. The others take one slice of a tile.

    A row is added up in the same order as by the kernels for many rows, so dx has the same bits.
    """
    await_earlier_kernels(CHAINED)
    STRIPS: tl.constexpr = 0 if DW is None and DB is None else (WIDTH + NARROW - 1) // NARROW
    program = tl.program_id(0)
    if program < STRIPS:
        add_up_strip(
            DY,
            X,
            Statistics,
            DW,
            DB,
            program * NARROW,
            rows,
            bundle,
            row_gap,
            bundle_gap,
            WIDTH,
            CENTRED,
            TALL,
            NARROW,
            PARTS,
        )
    elif DX is not None:
        tile, own_slice = (program - STRIPS) // SLICES, (program - STRIPS) % SLICES
        row, lead = tile_rows(tile, ROWS, ALIGN), tile_lead(tile, WIDTH, ALIGN)
        statistics = load_statistics(Statistics, row, rows, CENTRED)
        slot = tl.arange(0, SLOTS)
        totals, projections = tl.zeros((SLOTS,), tl.float32), tl.zeros((SLOTS,), tl.float32)
        for turn in tl.static_range(1, SLICES + 1):  # its own slice comes last, and stays in registers
            index = (own_slice + turn) % SLICES
            lanes = tile_lanes(index * (BLOCK * CHUNKS) if SLICES > 1 else 0, BLOCK, CHUNKS)
            Source = skip_gaps(X, row, bundle, row_gap, bundle_gap)
            x = widen(load_tile(Source, row, rows, lanes, lead, WIDTH, ALIGN))
            dy = widen(load_tile(DY, row, rows, lanes, lead, WIDTH, ALIGN))
            dsum = (
                None
                if DSum is None or turn < SLICES
                else load_tile(DSum, row, rows, lanes, lead, WIDTH, ALIGN)
            )
            xhat, g = xhat_and_g(x, dy, load_weight(Weight, lanes, lead, WIDTH, ROWS, OFFSET), statistics)
            sums = row_sums(xhat, g, CENTRED)
            if SLICES > 1:
                totals = tl.where(slot == index, scalar(sums[0]), totals)
                projections = tl.where(slot == index, scalar(sums[1]), projections)
        if SLICES > 1:
            sums = tl.sum(totals, 0), tl.sum(projections, 0)
        store_input_gradient(
            DX, DResidual, xhat, g, statistics, sums, dsum, row, row < rows, lanes, lead, WIDTH, ALIGN
        )
