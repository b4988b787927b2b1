"""Forward for rows too wide to hold in fp32. Each program takes one row, a chunk at a time.

The first HELD chunks stay in registers, in their own dtype. The others are read twice, the second time from
the L2 cache. The pivot is the mean of the first chunk. To make that a fair sample of the row, the chunks take
turns along it, RUN columns at a time.

A ragged row is a body of whole vectors of ALIGN elements, with a few loose elements at each end. The body
starts at column `head`, so the weight and bias come as ALIGN copies, one for each head: see
`layer_norm_shift`.
"""

# Tuples here grow in loops that Triton unrolls, and it allows no annotation that would tell mypy so.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from triton_layernorm.chaining_kernels import admit_the_next_kernel, await_earlier_kernels
from triton_layernorm.forward_kernels import affine, rounded_sum
from triton_layernorm.prefetch_kernels import prefetch
from triton_layernorm.statistics_kernels import (
    centred_statistics,
    normalise,
    store_statistics,
    uncentred_statistics,
)
from triton_layernorm.tile_kernels import skip_gaps, tile_rows

PREFETCHED = tl.constexpr(16384)  # elements: enough to keep memory busy until the next program has started


@triton.jit
def layer_norm_shift(
    Weight, Bias, Weights, Biases, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr
):
    """Copy h of a parameter starts at its column h, and is padded to BLOCK * CHUNKS."""
    head, chunk = tl.program_id(0) // CHUNKS, tl.program_id(0) % CHUNKS
    column = head + chunk * BLOCK + tl.arange(0, BLOCK)
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if Weight is not None:
        tl.store(Weights + place, tl.load(Weight + column, mask=column < WIDTH, other=0.0))
    if Bias is not None:
        tl.store(Biases + place, tl.load(Bias + column, mask=column < WIDTH, other=0.0))


@triton.jit
def first_reading(X, Residual, Sum, place, inside, EVICTION: tl.constexpr):
    """Some of what is normalised. EVICTION is for the tensor that a second reading would use."""
    if Residual is None:
        x = tl.load(X + place, mask=inside, other=0.0, eviction_policy=EVICTION)
    else:
        x = tl.load(X + place, mask=inside, other=0.0, eviction_policy="evict_first")
        residual = tl.load(Residual + place, mask=inside, other=0.0, eviction_policy="evict_first")
        x = rounded_sum(x, residual, Sum)
        tl.store(Sum + place, x, mask=inside, eviction_policy=EVICTION)
    return x


@triton.jit
def deviation(x, inside, pivot):
    """In fp32. RMSNorm has no pivot."""
    x = x.to(tl.float32)
    if pivot is not None:
        x = tl.where(inside, x - pivot, 0.0)
    return x


@triton.jit
def scalar_sum(x):
    """A scalar has no layout, so through one the ends of a row cannot give theirs to the body."""
    return tl.sum(tl.sum(x, 1), 0)


@triton.jit
def as_if_new(x):
    """16-bit values, unchanged. Without this the compiler keeps their fp32 copies, and spills."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, 0, 0x3210;", "=r,r", [x], x.dtype, is_pure=False, pack=2
    )


@triton.jit
def output(Y, x, statistics, Weight, Bias, column, inside, OFFSET: tl.constexpr):
    y = affine(normalise(x.to(tl.float32), statistics), Weight, Bias, column, inside, OFFSET)
    return y.to(Y.dtype.element_ty)


@triton.jit
def store_all(Y, outputs):
    """Each is some of y, with its place and its mask."""
    for i in tl.static_range(len(outputs)):
        y, place, inside = outputs[i]
        tl.store(Y + place, y, mask=inside, eviction_policy="evict_first")


@triton.jit(do_not_specialize=["rows", "bundle", "row_gap", "bundle_gap"])
def layer_norm_forward_wide(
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
    HELD: tl.constexpr,
    PACKED: tl.constexpr,
    AHEAD: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """With AHEAD, a program prefetches the start of the row that many further on."""
    await_earlier_kernels(CHAINED)
    admit_the_next_kernel(rows * WIDTH, CHAINED)
    row = tl.program_id(0).to(tl.int64)
    X = skip_gaps(X, row, bundle, row_gap, bundle_gap)
    if ALIGN == 1:
        start, body, copy = row * WIDTH, WIDTH, 0
    else:
        start = (row * WIDTH + ALIGN - 1) // ALIGN * ALIGN
        head = (start - row * WIDTH).to(tl.int32)
        body, copy = (WIDTH - head) // ALIGN * ALIGN, head.to(tl.int64) * (BLOCK * CHUNKS)
    index = tl.arange(0, BLOCK)[None, :]
    first = index // RUN * (RUN * CHUNKS) + index % RUN

    held = ()
    for i in tl.static_range(HELD):
        lane = first + i * RUN
        held = held + (first_reading(X, Residual, Sum, start + lane, lane < body, "evict_first"),)
    sample = held[0] if HELD else first_reading(X, Residual, Sum, start + first, first < body, "evict_last")
    if ALIGN > 1:
        loose = tl.arange(0, 2 * ALIGN)[None, :]
        loose = tl.where(loose < head, loose, loose + body)
        ends = first_reading(X, Residual, Sum, row * WIDTH + loose, loose < WIDTH, "")

    sampled = body // (RUN * CHUNKS) * RUN + tl.minimum(body % (RUN * CHUNKS), RUN)
    pivot = scalar_sum(sample.to(tl.float32)) / sampled if CENTRED else None
    total = deviation(sample, first < body, pivot)
    squares = total * total
    for i in tl.static_range(1, HELD):
        x = deviation(held[i], first + i * RUN < body, pivot)
        total, squares = total + x, tl.fma(x, x, squares)
    for chunk in tl.range(HELD if HELD else 1, CHUNKS, loop_unroll_factor=3):
        lane = first + chunk * RUN
        x = deviation(
            first_reading(X, Residual, Sum, start + lane, lane < body, "evict_last"), lane < body, pivot
        )
        total, squares = total + x, tl.fma(x, x, squares)
    if AHEAD and bundle is None:
        prefetch(X, (row + AHEAD) * WIDTH, PREFETCHED, rows * WIDTH)
    if ALIGN > 1:
        x = deviation(ends, loose < WIDTH, pivot)
        total += tl.where(index == 0, scalar_sum(x), 0.0)
        squares += tl.where(index == 0, scalar_sum(x * x), 0.0)
    if CENTRED:
        statistics = centred_statistics(pivot + tl.zeros((1, 1), tl.float32), total, squares, eps, WIDTH)
    else:
        statistics = uncentred_statistics(squares, eps, WIDTH)

    if Residual is not None:
        X = Sum
        tl.debug_barrier()  # a thread may read what another has stored
    # No load can move above a store, so chunks are stored in pairs, which puts twice the loads in flight.
    # Where nothing is held two programs share a processor, and have no registers to spare for that.
    TOGETHER: tl.constexpr = 2 if HELD else 1
    for i in tl.static_range(0, HELD, TOGETHER):
        outputs = ()
        # Not min(), which gives no constexpr in Triton 3.4.
        for j in tl.static_range(i, i + TOGETHER if i + TOGETHER < HELD else HELD):
            lane = first + j * RUN
            kept = as_if_new(held[j]) if PACKED else held[j]
            y = output(Y, kept, statistics, Weight, Bias, copy + lane, lane < body, OFFSET)
            outputs = outputs + ((y, start + lane, lane < body),)
        store_all(Y, outputs)
    # Backwards, since the chunk read last is the likeliest to be in a cache still.
    for done in range(0, CHUNKS - HELD, TOGETHER):
        reread = ()
        for j in tl.static_range(TOGETHER):
            lane = first + (CHUNKS - 1 - done - j) * RUN
            inside = lane < body
            if (CHUNKS - HELD) % TOGETHER:
                inside = inside & (done + j < CHUNKS - HELD)
            again = tl.load(X + start + lane, mask=inside, other=0.0, eviction_policy="evict_first")
            y = output(Y, again, statistics, Weight, Bias, copy + lane, inside, OFFSET)
            reread = reread + ((y, start + lane, inside),)
        store_all(Y, reread)
    if ALIGN > 1:
        scalars = ()
        for i in tl.static_range(len(statistics)):
            scalars = scalars + (scalar_sum(statistics[i]),)
        y_at_ends = output(Y, ends, scalars, Weight, Bias, loose, loose < WIDTH, OFFSET)
        store_all(Y, ((y_at_ends, row * WIDTH + loose, loose < WIDTH),))
    store_statistics(Statistics, tile_rows(row, 1, 1), rows, statistics)
