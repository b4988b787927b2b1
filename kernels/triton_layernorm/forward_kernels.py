"""y = xhat * (weight + OFFSET) + bias, with xhat as in `statistics_kernels.py`.

With a Residual, x + residual is rounded to the dtype of Sum, stored there, and normalised in place of x.
"""

# Tuples here grow in loops that Triton unrolls, and it allows no annotation that would tell mypy so.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from triton_layernorm.chaining_kernels import admit_the_next_kernel, await_earlier_kernels
from triton_layernorm.statistics_kernels import (
    centred_statistics,
    standardise,
    store_statistics,
    uncentred_statistics,
)
from triton_layernorm.tile_kernels import (
    in_fp32,
    in_row,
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
def load_parameters(Weight, Bias, column, inside, ROWS: tl.constexpr):
    """0 stands for one that is absent."""
    weight = 0.0 if Weight is None else load_parameter(Weight, column, inside, ROWS)
    return weight, 0.0 if Bias is None else load_parameter(Bias, column, inside, ROWS)


@triton.jit
def with_parameters(xhat, Weight, Bias, parameters, OFFSET: tl.constexpr):
    weight, bias = in_fp32(parameters[0], OFFSET), in_fp32(parameters[1], 0.0)
    if Weight is not None and Bias is not None:
        xhat = tl.fma(xhat, weight, bias)
    elif Weight is not None:
        xhat *= weight
    elif Bias is not None:
        xhat += bias
    return xhat


@triton.jit
def affine(xhat, Weight, Bias, column, inside, OFFSET: tl.constexpr):
    parameters = load_parameters(Weight, Bias, column, inside, xhat.shape[0])
    return with_parameters(xhat, Weight, Bias, parameters, OFFSET)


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
    EARLY: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Each program holds one tile of whole rows in registers. If EARLY, it holds the parameters too."""
    await_earlier_kernels(CHAINED)
    admit_the_next_kernel(rows * WIDTH, CHAINED and not EARLY)
    row = tile_rows(tl.program_id(0), ROWS, ALIGN)
    lead = tile_lead(tl.program_id(0), WIDTH, ALIGN)
    lanes = tile_lanes(0, BLOCK, CHUNKS)
    x = load_tile(skip_gaps(X, row, bundle, row_gap, bundle_gap), row, rows, lanes, lead, WIDTH, ALIGN)
    parameters = ()
    for i in tl.static_range(CHUNKS if EARLY else 0):
        parameters = parameters + (
            load_parameters(Weight, Bias, lanes[i] - lead, in_row(lanes[i], lead, WIDTH), ROWS),
        )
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
        xhat = standardise(x[i], statistics)
        if EARLY:
            y = with_parameters(xhat, Weight, Bias, parameters[i], OFFSET)
        else:
            y = affine(xhat, Weight, Bias, lanes[i] - lead, in_row(lanes[i], lead, WIDTH), OFFSET)
        store_chunk(Y, y, row, row < rows, lanes[i], lead, WIDTH, ALIGN, i, CHUNKS)
    store_statistics(Statistics, row, rows, statistics)
