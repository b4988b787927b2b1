"""Backward for rows that several programs share. The formulas are in `backward_kernels.py`."""

# Tuples here grow in loops that Triton unrolls, and it allows no annotation that would tell mypy so.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from triton_layernorm.backward_kernels import (
    accumulate,
    load_weight,
    row_sums,
    store_input_gradient,
    store_share,
    xhat_and_g,
    zero_tile,
)
from triton_layernorm.mailbox_kernels import collect, post, request, take_a_number
from triton_layernorm.prefetch_kernels import prefetch_for_backward
from triton_layernorm.statistics_kernels import load_statistics
from triton_layernorm.tile_kernels import (
    load_tile,
    skip_gaps,
    tile_lanes,
    tile_lead,
    tile_rows,
    widen,
)


@triton.jit
def pack(x, dy):
    """x and dy in as few registers as will hold them: a 16-bit value alone would take a whole one."""
    chunks = ()
    for i in tl.static_range(len(x)):
        if x[i].dtype.primitive_bitwidth == 16 and dy[i].dtype.primitive_bitwidth == 16:
            low = x[i].to(tl.uint16, bitcast=True).to(tl.uint32)
            high = dy[i].to(tl.uint16, bitcast=True).to(tl.uint32)
            chunks = chunks + (((high << 16) | low,),)
        else:
            chunks = chunks + ((x[i], dy[i]),)
    return chunks


@triton.jit
def unpack(chunks, X_TYPE: tl.constexpr, DY_TYPE: tl.constexpr):
    """What `pack` was given, in fp32."""
    x, dy = (), ()
    for i in tl.static_range(len(chunks)):
        if len(chunks[i]) == 1:
            x = x + (chunks[i][0].to(tl.uint16).to(X_TYPE, bitcast=True),)
            dy = dy + ((chunks[i][0] >> 16).to(tl.uint16).to(DY_TYPE, bitcast=True),)
        else:
            x, dy = x + (chunks[i][0],), dy + (chunks[i][1],)
    return widen(x), widen(dy)


@triton.jit(do_not_specialize=["rows", "bundle", "row_gap", "bundle_gap"])
def layer_norm_backward_sliced(
    DY,
    DSum,
    X,
    Weight,
    Statistics,
    DX,
    DResidual,
    Shares,
    Mailbox,
    rows: tl.int64,
    bundle,
    row_gap,
    bundle_gap,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
    ALIGN: tl.constexpr,
    SLICES: tl.constexpr,
    SLOTS: tl.constexpr,
    STAGES: tl.constexpr,
    AHEAD: tl.constexpr,
    LATE: tl.constexpr,
    NEEDS_DW: tl.constexpr,
    NEEDS_DB: tl.constexpr,
    POST: tl.constexpr,
    COLLECT: tl.constexpr,
):
    """A group of SLICES programs walks down the rows, each keeping to its own columns.

    dx needs sums over the whole row, so a program posts its own and writes the row's dx one step later, when
    the others' have had time to arrive. With both POST and COLLECT a group's programs wait for each other if
    they must. Launched once with each they never wait, and give the same bits. With neither, dx is skipped.
    """
    CONCURRENT: tl.constexpr = POST and COLLECT
    program = take_a_number(Mailbox) if CONCURRENT else tl.program_id(0)
    group, slice_index = program // SLICES, program % SLICES
    groups = tl.num_programs(0) // SLICES
    first = slice_index * (BLOCK * CHUNKS)
    lanes, columns = tile_lanes(first, BLOCK, CHUNKS), tl.minimum(BLOCK * CHUNKS, WIDTH - first)
    lead = tile_lead(group, WIDTH, ALIGN)
    weight = load_weight(Weight, lanes, lead, WIDTH, 1, OFFSET)
    dw, db = zero_tile(1, BLOCK, CHUNKS), zero_tile(1, BLOCK, CHUNKS)
    X_TYPE: tl.constexpr = X.dtype.element_ty
    DY_TYPE: tl.constexpr = DY.dtype.element_ty
    held = pack(zero_tile(1, BLOCK, CHUNKS, X_TYPE), zero_tile(1, BLOCK, CHUNKS, DY_TYPE))
    held_statistics = zero_tile(1, 1, 3 if CENTRED else 1)
    one_step = groups.to(tl.int64) * WIDTH  # DSum is read a step later than x and dy

    for step in tl.range(group, rows + groups, groups, num_stages=STAGES):
        upcoming = tl.cast(step + AHEAD * groups, tl.int64) * WIDTH + first
        if AHEAD and not LATE:
            prefetch_for_backward(X, DY, DSum, upcoming, columns, rows * WIDTH, one_step)
        row = tile_rows(step, 1, ALIGN)
        x = load_tile(skip_gaps(X, row, bundle, row_gap, bundle_gap), row, rows, lanes, lead, WIDTH, ALIGN)
        dy = load_tile(DY, row, rows, lanes, lead, WIDTH, ALIGN)
        statistics = load_statistics(Statistics, row, rows, CENTRED)
        if COLLECT:
            # The first step holds no row yet. It reads its own row's sums, and stores nothing.
            held_step = tl.maximum(step - groups, group)
            requested = request(Mailbox, held_step, SLICES, SLOTS, CONCURRENT)
        xhat, g = xhat_and_g(widen(x), widen(dy), weight, statistics)
        dw, db = accumulate(dw, db, xhat, widen(dy))
        if POST:
            post(Mailbox, step, slice_index, row_sums(xhat, g, CENTRED), SLICES, CONCURRENT)
        if COLLECT:
            sums = collect(requested, SLICES, CONCURRENT)
        if AHEAD and LATE:
            prefetch_for_backward(X, DY, DSum, upcoming, columns, rows * WIDTH, one_step)
        if COLLECT:
            held_x, held_dy = unpack(held, X_TYPE, DY_TYPE)
            xhat, g = xhat_and_g(held_x, held_dy, weight, held_statistics)
            held_row, exists = row - groups, row >= groups
            dsum = (
                None
                if DSum is None
                else load_tile(DSum, tile_rows(held_step, 1, ALIGN), rows, lanes, lead, WIDTH, ALIGN)
            )
            store_input_gradient(
                DX,
                DResidual,
                xhat,
                g,
                held_statistics,
                sums,
                dsum,
                held_row,
                exists,
                lanes,
                lead,
                WIDTH,
                ALIGN,
            )
            held, held_statistics = pack(x, dy), statistics

    if NEEDS_DW:
        store_share(Shares, group, 0, dw, lanes, lead, WIDTH)
    if NEEDS_DB:
        store_share(Shares, group, 1, db, lanes, lead, WIDTH)
