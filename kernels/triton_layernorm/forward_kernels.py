"""y = xhat * weight + bias, where xhat = (x - pivot) * rstd + shift.

The pivot is the row's mean as fp32 first finds it. When the mean is large beside the spread, the pivot's own
rounding error would swamp the result, so the deviations from it are summed too and `shift` takes it out.
The three statistics are saved as fp32 `[3, rows]`.
"""

import triton
import triton.language as tl

from triton_layernorm.mailbox_kernels import collect, post
from triton_layernorm.tile_kernels import (
    load_parameter,
    load_parameter_tile,
    load_tile,
    sum_both,
    tile_columns,
    tile_rows,
)


@triton.jit
def centre(x, columns, reciprocal_count, WIDTH: tl.constexpr):
    """The tile's pivot, its deviations from the pivot, their sum and the sum of their squares."""
    total = x[0]
    for i in tl.static_range(1, len(x)):
        total += x[i]
    pivot = tl.sum(total, 1)[:, None] * reciprocal_count

    deviations = ()
    for i in tl.static_range(len(x)):
        deviations = deviations + (tl.where(columns[i] < WIDTH, x[i] - pivot, 0.0),)
    total = deviations[0]
    squares = deviations[0] * deviations[0]
    for i in tl.static_range(1, len(x)):
        total += deviations[i]
        squares = tl.fma(deviations[i], deviations[i], squares)
    total, squares = sum_both(total, squares)
    return pivot, deviations, total, squares


@triton.jit
def scale_and_shift(total, squares, eps, WIDTH: tl.constexpr):
    """rstd and shift, from the whole row's sums of deviations."""
    residue = total * (1.0 / WIDTH)
    # `/` and `tl.rsqrt` are approximate, and their error would be shared by the whole row.
    variance = tl.div_rn(tl.fma(-residue, total, squares), tl.full(total.shape, WIDTH, tl.float32))
    variance = tl.where(variance < 0.0, 0.0, variance)
    rstd = tl.div_rn(tl.full(total.shape, 1.0, tl.float32), tl.sqrt_rn(variance + tl.cast(eps, tl.float32)))
    return rstd, -residue * rstd


@triton.jit
def store_statistics(statistics, row, rows, live, pivot, rstd, shift):
    tl.store(statistics + row, pivot, mask=live)
    tl.store(statistics + rows + row, rstd, mask=live)
    tl.store(statistics + rows + rows + row, shift, mask=live)


@triton.jit
def affine(xhat, weight, bias):
    if weight is not None and bias is not None:
        xhat = tl.fma(xhat, weight, bias)
    elif weight is not None:
        xhat *= weight
    elif bias is not None:
        xhat += bias
    return xhat


@triton.jit(do_not_specialize=["rows"])
def layer_norm_forward(
    X,
    Weight,
    Bias,
    Y,
    Statistics,
    rows: tl.int64,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
):
    """Each program normalises one tile of whole rows."""
    row, live = tile_rows(tl.program_id(0), rows, ROWS)
    columns = tile_columns(0, BLOCK, CHUNKS)
    x = load_tile(X + row * WIDTH, live, columns, WIDTH)
    pivot, deviations, total, squares = centre(x, columns, 1.0 / WIDTH, WIDTH)
    rstd, shift = scale_and_shift(total, squares, eps, WIDTH)

    for i in tl.static_range(CHUNKS):
        y = affine(
            tl.fma(deviations[i], rstd, shift),
            None if Weight is None else load_parameter(Weight, columns[i], WIDTH, ROWS),
            None if Bias is None else load_parameter(Bias, columns[i], WIDTH, ROWS),
        )
        tl.store(Y + row * WIDTH + columns[i], y, mask=live & (columns[i] < WIDTH))
    if Statistics is not None:
        store_statistics(Statistics, row, rows, live, pivot, rstd, shift)


@triton.jit
def merge_slices(pivots, totals, squares, WIDTH: tl.constexpr, SPAN: tl.constexpr):
    """The row's pivot and sums of deviations, from those of its slices, `[ROWS, SLOTS]` each."""
    first = tl.arange(0, pivots.shape[1])[None, :] * SPAN
    counts = tl.minimum(tl.maximum(WIDTH - first, 0), SPAN).to(tl.float32)
    pivot = tl.sum(pivots * counts, 1)[:, None] * (1.0 / WIDTH)
    # Moving a slice's pivot by `gap` adds that to each of its deviations.
    gap = pivots - pivot
    moved = tl.fma(counts, gap, totals)
    total, squares = sum_both(moved, tl.fma(gap, totals + moved, squares))
    return pivot, total, squares


@triton.jit(do_not_specialize=["rows"])
def layer_norm_forward_sliced(
    X,
    Weight,
    Bias,
    Y,
    Statistics,
    Mailbox,
    rows: tl.int64,
    eps: tl.float32,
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
    """A group of SLICES programs walks down the rows together, each keeping to its own columns.

    With both POST and COLLECT the programs wait for each other. Launched once with each, they do not.
    """
    SPAN: tl.constexpr = BLOCK * CHUNKS
    group, slice_index = tl.program_id(0) // SLICES, tl.program_id(0) % SLICES
    columns = tile_columns(slice_index * SPAN, BLOCK, CHUNKS)
    reciprocal_count = 1.0 / tl.minimum(WIDTH - slice_index * SPAN, SPAN).to(tl.float32)
    if Weight is not None:
        weight = load_parameter_tile(Weight, columns, WIDTH, ROWS)
    if Bias is not None:
        bias = load_parameter_tile(Bias, columns, WIDTH, ROWS)

    for tile in tl.range(group, (rows + ROWS - 1) // ROWS, tl.num_programs(0) // SLICES, num_stages=STAGES):
        row, live = tile_rows(tile, rows, ROWS)
        x = load_tile(X + row * WIDTH, live, columns, WIDTH)
        own_pivot, deviations, own_total, own_squares = centre(x, columns, reciprocal_count, WIDTH)
        if POST:
            post(Mailbox, row, live, slice_index, own_pivot, own_total, own_squares, SLICES)
        if COLLECT:
            pivots, totals, all_squares = collect(Mailbox, row, rows, SLICES, SLOTS, WAIT=POST)
            pivot, total, squares = merge_slices(pivots, totals, all_squares, WIDTH, SPAN)
            rstd, shift = scale_and_shift(total, squares, eps, WIDTH)
            own_shift = tl.fma(own_pivot - pivot, rstd, shift)
            for i in tl.static_range(CHUNKS):
                y = affine(
                    tl.fma(deviations[i], rstd, own_shift),
                    None if Weight is None else weight[i],
                    None if Bias is None else bias[i],
                )
                tl.store(Y + row * WIDTH + columns[i], y, mask=live & (columns[i] < WIDTH))
            if Statistics is not None:
                store_statistics(Statistics, row, rows, live & (slice_index == 0), pivot, rstd, shift)
