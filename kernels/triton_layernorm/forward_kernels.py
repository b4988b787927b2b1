"""y = xhat * weight + bias, where xhat = (x - pivot) * rstd + shift.

The pivot is a first estimate of the row's mean. When the mean is large beside the spread, even its rounding
error would swamp the result, so the deviations from it are summed too, and `shift` takes out what is left.
The three statistics are saved as fp32 `[3, rows]`.
"""

# Tuples here grow in loops that Triton unrolls, and it allows no annotation that would tell mypy so.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from triton_layernorm.tile_kernels import (
    in_row,
    load_chunk,
    load_parameter,
    load_tile,
    store_chunk,
    sum_both,
    tile_lanes,
    tile_lead,
    tile_rows,
    widen,
)


@triton.jit
def scale_and_shift(deviations, squares, eps, WIDTH: tl.constexpr):
    """rstd and shift, from each lane's sum of deviations and sum of their squares."""
    total, squares = sum_both(deviations, squares)
    residue = total * (1.0 / WIDTH)
    # `/` and `tl.rsqrt` are approximate, and their error would be shared by the whole row.
    variance = tl.div_rn(tl.fma(-residue, total, squares), WIDTH * 1.0)
    variance = tl.where(variance < 0.0, 0.0, variance)
    rstd = tl.div_rn(1.0, tl.sqrt_rn(variance + tl.cast(eps, tl.float32)))
    return rstd, -residue * rstd


@triton.jit
def affine(xhat, Weight, Bias, lane, lead, WIDTH: tl.constexpr):
    ROWS: tl.constexpr = xhat.shape[0]
    if Weight is not None and Bias is not None:
        weight = load_parameter(Weight, lane, lead, WIDTH, ROWS)
        xhat = tl.fma(xhat, weight, load_parameter(Bias, lane, lead, WIDTH, ROWS))
    elif Weight is not None:
        xhat *= load_parameter(Weight, lane, lead, WIDTH, ROWS)
    elif Bias is not None:
        xhat += load_parameter(Bias, lane, lead, WIDTH, ROWS)
    return xhat


@triton.jit
def store_statistics(Statistics, row, rows, pivot, rstd, shift):
    if Statistics is not None:
        tl.store(Statistics + row, pivot, mask=row < rows)
        tl.store(Statistics + rows + row, rstd, mask=row < rows)
        tl.store(Statistics + rows + rows + row, shift, mask=row < rows)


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
    ALIGN: tl.constexpr,
):
    """Each program holds one tile of whole rows in registers."""
    row = tile_rows(tl.program_id(0), ROWS, ALIGN)
    lead = tile_lead(tl.program_id(0), WIDTH, ALIGN)
    lanes = tile_lanes(0, BLOCK, CHUNKS)
    x = widen(load_tile(X, row, rows, lanes, lead, WIDTH, ALIGN))

    total = x[0]
    for i in tl.static_range(1, CHUNKS):
        total += x[i]
    pivot = tl.sum(total, 1)[:, None] * (1.0 / WIDTH)

    deviations = ()
    for i in tl.static_range(CHUNKS):
        deviations = deviations + (tl.where(in_row(lanes[i], lead, WIDTH), x[i] - pivot, 0.0),)
    total, squares = deviations[0], deviations[0] * deviations[0]
    for i in tl.static_range(1, CHUNKS):
        total += deviations[i]
        squares = tl.fma(deviations[i], deviations[i], squares)
    rstd, shift = scale_and_shift(total, squares, eps, WIDTH)

    for i in tl.static_range(CHUNKS):
        y = affine(tl.fma(deviations[i], rstd, shift), Weight, Bias, lanes[i], lead, WIDTH)
        store_chunk(Y, y, row, row < rows, lanes[i], lead, WIDTH, ALIGN, i, CHUNKS)
    store_statistics(Statistics, row, rows, pivot, rstd, shift)


@triton.jit(do_not_specialize=["rows"])
def layer_norm_forward_streamed(
    X,
    Weight,
    Bias,
    Y,
    Statistics,
    rows: tl.int64,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
    ALIGN: tl.constexpr,
    RUN: tl.constexpr,
    HOLD_FIRST: tl.constexpr,
):
    """Each program reads one row twice, a chunk at a time, the second time from the L2 cache.

    The pivot is the mean of the first chunk. To make that a fair sample of the row, the chunks take turns
    along it, RUN columns at a time. With HOLD_FIRST that chunk stays in registers and is read only once.
    """
    row = tile_rows(tl.program_id(0), 1, 1)
    tl.assume(tl.program_id(0) < rows)  # which removes the row masks, and their registers
    lead = tile_lead(tl.program_id(0), WIDTH, ALIGN)
    index = tl.arange(0, BLOCK)[None, :]
    first = index // RUN * (RUN * CHUNKS) + index % RUN

    sample = load_chunk(X, row, rows, first, lead, WIDTH, ALIGN, EVICTION="" if HOLD_FIRST else "evict_last")
    sample = sample.to(tl.float32)
    end = lead + WIDTH
    sampled = end // (RUN * CHUNKS) * RUN + tl.minimum(end % (RUN * CHUNKS), RUN) - lead
    pivot = tl.sum(sample, 1)[:, None] / sampled
    total = tl.where(in_row(first, lead, WIDTH), sample - pivot, 0.0)
    squares = total * total
    for i in tl.range(1, CHUNKS, loop_unroll_factor=3):
        lane = first + i * RUN
        x = load_chunk(X, row, rows, lane, lead, WIDTH, ALIGN, EVICTION="evict_last").to(tl.float32)
        deviation = tl.where(lane < end, x - pivot, 0.0)
        total += deviation
        squares = tl.fma(deviation, deviation, squares)
    rstd, shift = scale_and_shift(total, squares, eps, WIDTH)

    # Backwards, since the chunk read last is the likeliest to be in a cache still.
    for i in range(CHUNKS - 1 if HOLD_FIRST else CHUNKS):
        lane = first + (CHUNKS - 1 - i) * RUN
        x = load_chunk(X, row, rows, lane, lead, WIDTH, ALIGN, EVICTION="evict_first").to(tl.float32)
        y = affine(tl.fma(x - pivot, rstd, shift), Weight, Bias, lane, lead, WIDTH)
        store_chunk(Y, y, row, row < rows, lane, lead, WIDTH, ALIGN, EVICTION="evict_first")
    if HOLD_FIRST:
        y = affine(tl.fma(sample - pivot, rstd, shift), Weight, Bias, first, lead, WIDTH)
        store_chunk(Y, y, row, row < rows, first, lead, WIDTH, ALIGN, EVICTION="evict_first")
    store_statistics(Statistics, row, rows, pivot, rstd, shift)
