"""y = xhat * (weight + OFFSET) + bias, with xhat as in `statistics_kernels.py`.

With a Residual, x + residual is rounded to the dtype of Sum, stored there, and normalised in place of x.
"""

# Tuples here grow in loops that Triton unrolls, and it allows no annotation that would tell mypy so.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from triton_layernorm.statistics_kernels import (
    centred_statistics,
    normalise,
    standardise,
    store_statistics,
    uncentred_statistics,
)
from triton_layernorm.tile_kernels import (
    in_row,
    load_chunk,
    load_parameter,
    load_tile,
    skip_gaps,
    store_chunk,
    tile_lanes,
    tile_lead,
    tile_rows,
    widen,
)


@triton.jit
def affine(xhat, Weight, Bias, lane, lead, WIDTH: tl.constexpr, OFFSET: tl.constexpr):
    ROWS: tl.constexpr = xhat.shape[0]
    if Weight is not None and Bias is not None:
        weight = load_parameter(Weight, lane, lead, WIDTH, ROWS, OFFSET)
        xhat = tl.fma(xhat, weight, load_parameter(Bias, lane, lead, WIDTH, ROWS, 0.0))
    elif Weight is not None:
        xhat *= load_parameter(Weight, lane, lead, WIDTH, ROWS, OFFSET)
    elif Bias is not None:
        xhat += load_parameter(Bias, lane, lead, WIDTH, ROWS, 0.0)
    return xhat


@triton.jit
def rounded_sum(x, residual, Sum):
    return (x.to(tl.float32) + residual.to(tl.float32)).to(Sum.dtype.element_ty)


@triton.jit
def centre(x, lanes, lead, eps, WIDTH: tl.constexpr):
    """A tile's deviations from its rows' pivots, and their statistics."""
    total = x[0]
    for i in tl.static_range(1, len(x)):
        total += x[i]
    pivot = tl.sum(total, 1)[:, None] * (1.0 / WIDTH)

    deviations = ()
    for i in tl.static_range(len(x)):
        deviations = deviations + (tl.where(in_row(lanes[i], lead, WIDTH), x[i] - pivot, 0.0),)
    total, squares = deviations[0], deviations[0] * deviations[0]
    for i in tl.static_range(1, len(x)):
        total += deviations[i]
        squares = tl.fma(deviations[i], deviations[i], squares)
    return deviations, centred_statistics(pivot, total, squares, eps, WIDTH)


@triton.jit(do_not_specialize=["rows", "bundle", "row_gap", "bundle_gap"])
def layer_norm_forward(
    X,
    Residual,
    Weight,
    Bias,
    Y,
    Sum,
    Statistics,
    rows: tl.int64,
    eps: tl.float32,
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
):
    """Each program holds one tile of whole rows in registers."""
    row = tile_rows(tl.program_id(0), ROWS, ALIGN)
    lead = tile_lead(tl.program_id(0), WIDTH, ALIGN)
    lanes = tile_lanes(0, BLOCK, CHUNKS)
    x = load_tile(skip_gaps(X, row, bundle, row_gap, bundle_gap), row, rows, lanes, lead, WIDTH, ALIGN)
    if Residual is not None:
        residual = load_tile(Residual, row, rows, lanes, lead, WIDTH, ALIGN)
        sums = ()
        for i in tl.static_range(CHUNKS):
            sums = sums + (rounded_sum(x[i], residual[i], Sum),)
            store_chunk(Sum, sums[i], row, row < rows, lanes[i], lead, WIDTH, ALIGN, i, CHUNKS)
        x = sums
    x = widen(x)

    if CENTRED:
        x, statistics = centre(x, lanes, lead, eps, WIDTH)
    else:
        squares = x[0] * x[0]
        for i in tl.static_range(1, CHUNKS):
            squares = tl.fma(x[i], x[i], squares)
        statistics = uncentred_statistics(squares, eps, WIDTH)

    for i in tl.static_range(CHUNKS):
        y = affine(standardise(x[i], statistics), Weight, Bias, lanes[i], lead, WIDTH, OFFSET)
        store_chunk(Y, y, row, row < rows, lanes[i], lead, WIDTH, ALIGN, i, CHUNKS)
    store_statistics(Statistics, row, rows, statistics)


@triton.jit
def first_reading(
    X, Residual, Sum, row, rows, lane, lead, WIDTH: tl.constexpr, ALIGN: tl.constexpr, EVICTION: tl.constexpr
):
    """A chunk of what is normalised, in fp32. EVICTION is for the tensor that the second reading uses."""
    if Residual is None:
        x = load_chunk(X, row, rows, lane, lead, WIDTH, ALIGN, EVICTION=EVICTION)
    else:
        x = load_chunk(X, row, rows, lane, lead, WIDTH, ALIGN, EVICTION="evict_first")
        residual = load_chunk(Residual, row, rows, lane, lead, WIDTH, ALIGN, EVICTION="evict_first")
        x = rounded_sum(x, residual, Sum)
        store_chunk(Sum, x, row, row < rows, lane, lead, WIDTH, ALIGN, EVICTION=EVICTION)
    return x.to(tl.float32)


@triton.jit(do_not_specialize=["rows", "bundle", "row_gap", "bundle_gap"])
def layer_norm_forward_streamed(
    X,
    Residual,
    Weight,
    Bias,
    Y,
    Sum,
    Statistics,
    rows: tl.int64,
    eps: tl.float32,
    bundle,
    row_gap,
    bundle_gap,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    OFFSET: tl.constexpr,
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
    Source = skip_gaps(X, row, bundle, row_gap, bundle_gap)

    sample = first_reading(
        Source, Residual, Sum, row, rows, first, lead, WIDTH, ALIGN, "" if HOLD_FIRST else "evict_last"
    )
    if CENTRED:
        end = lead + WIDTH
        sampled = end // (RUN * CHUNKS) * RUN + tl.minimum(end % (RUN * CHUNKS), RUN) - lead
        pivot = tl.sum(sample, 1)[:, None] / sampled
        total = tl.where(in_row(first, lead, WIDTH), sample - pivot, 0.0)
        squares = total * total
    else:
        squares = sample * sample
    for i in tl.range(1, CHUNKS, loop_unroll_factor=3):
        lane = first + i * RUN
        x = first_reading(Source, Residual, Sum, row, rows, lane, lead, WIDTH, ALIGN, "evict_last")
        if CENTRED:
            x = tl.where(lane < end, x - pivot, 0.0)
            total += x
        squares = tl.fma(x, x, squares)
    if CENTRED:
        statistics = centred_statistics(pivot, total, squares, eps, WIDTH)
    else:
        statistics = uncentred_statistics(squares, eps, WIDTH)

    if Residual is not None:
        Source = Sum
        tl.debug_barrier()  # a thread may read what another has stored
    # Backwards, since the chunk read last is the likeliest to be in a cache still.
    for i in range(CHUNKS - 1 if HOLD_FIRST else CHUNKS):
        lane = first + (CHUNKS - 1 - i) * RUN
        x = load_chunk(Source, row, rows, lane, lead, WIDTH, ALIGN, EVICTION="evict_first").to(tl.float32)
        y = affine(normalise(x, statistics), Weight, Bias, lane, lead, WIDTH, OFFSET)
        store_chunk(Y, y, row, row < rows, lane, lead, WIDTH, ALIGN, EVICTION="evict_first")
    if HOLD_FIRST:
        y = affine(normalise(sample, statistics), Weight, Bias, first, lead, WIDTH, OFFSET)
        store_chunk(Y, y, row, row < rows, first, lead, WIDTH, ALIGN, EVICTION="evict_first")
    store_statistics(Statistics, row, rows, statistics)
