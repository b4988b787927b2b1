"""Asking the L2 cache for memory before it is loaded. This needs sm_90, and changes no result."""

# Triton reads the annotations, and mypy would only say that it does not.
# mypy: disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

PREFETCH = tl.constexpr("""{
    .reg .pred asks;
    mov.u32 $0, %tid.x;
    setp.eq.u32 asks, $0, 0;
    setp.gt.and.s32 asks, $2, 0, asks;
    @asks cp.async.bulk.prefetch.L2.global [$1], $2;
}""")


@triton.jit
def prefetch(tensor, start, count, total):
    """`count` elements from `start`, of a contiguous tensor of `total`. Nothing past its end is touched."""
    if tensor is not None:
        BYTES: tl.constexpr = tensor.dtype.element_ty.primitive_bitwidth // 8
        first = start * BYTES & -16  # the instruction takes whole vectors
        size = tl.minimum(tl.maximum(total * BYTES - first, 0), count * BYTES).to(tl.int32) & -16
        operands = [tensor.to(tl.int64, bitcast=True) + first, size]
        tl.inline_asm_elementwise(PREFETCH, "=&r,l,r", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_for_backward(X, DY, DSum, start, count, total, dsum_behind):
    prefetch(X, start, count, total)
    prefetch(DY, start, count, total)
    prefetch(DSum, start - dsum_behind, count, total)
