"""y = xhat * weight + bias, where xhat = (x - pivot) * rstd + shift.

The pivot is the row's mean as fp32 first finds it. When the mean is large beside the spread, the pivot's own
rounding error would swamp the result, so the deviations from it are summed too and `shift` takes it out.
The three statistics are saved as fp32 `[3, rows]`.
"""

import triton
import triton.language as tl

from triton_layernorm.mailbox_kernels import as_scalar, collect, post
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
    variance = tl.div_rn(tl.fma(-residue, total, squares), WIDTH * 1.0)
    variance = tl.where(variance < 0.0, 0.0, variance)
    rstd = tl.div_rn(1.0, tl.sqrt_rn(variance + tl.cast(eps, tl.float32)))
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
    """The row's pivot and sums of deviations, from those of its slices, `[SLOTS]` each."""
    first = tl.arange(0, pivots.shape[0]) * SPAN
    counts = tl.minimum(tl.maximum(WIDTH - first, 0), SPAN).to(tl.float32)
    pivot = tl.sum(pivots * counts, 0) * (1.0 / WIDTH)
    # Moving a slice's pivot by `gap` adds that to each of its deviations.
    gap = pivots - pivot
    moved = tl.fma(counts, gap, totals)
    return pivot, tl.sum(moved, 0), tl.sum(tl.fma(gap, totals + moved, squares), 0)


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

    for row in tl.range(group.to(tl.int64), rows, tl.num_programs(0) // SLICES, num_stages=STAGES):
        row = tl.cast(row, tl.int64)
        live = row < rows
        x = load_tile(X + row * WIDTH, live, columns, WIDTH)
        own_pivot, deviations, own_total, own_squares = centre(x, columns, reciprocal_count, WIDTH)
        if POST:
            post(Mailbox, row, slice_index, as_scalar(own_pivot), as_scalar(own_total), as_scalar(own_squares), SLICES, AWAITED=COLLECT)
        if COLLECT:
            pivots, totals, all_squares = collect(Mailbox, row, SLICES, SLOTS, WAIT=POST)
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
