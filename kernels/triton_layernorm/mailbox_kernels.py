"""How the programs that share a wide row tell each other their sums.

The mailbox is int32 `[rows, SLICES, 4]`: a record for each slice of each row, holding three fp32 values and
padding. Each word is written once, by one program, and is its own flag, since it holds EMPTY until then.
So there are no atomics and no fences, and every reader adds the same values in the same order.

Values go in as scalars and must be summed to scalars when they come out. A scalar has no layout, so the
compiler cannot be led to give a whole tile the layout of a few records.
"""

import triton
import triton.language as tl

EMPTY = tl.constexpr(-1)
RECORD_WORDS = tl.constexpr(4)

# Programs that run at the same time need `relaxed.gpu` accesses on both sides, which `tl.store` cannot make.
WRITE_RECORD = tl.constexpr("""{
    .reg .pred first_thread;
    mov.u32 $0, %tid.x;
    setp.eq.u32 first_thread, $0, 0;
    @first_thread st.relaxed.gpu.global.v4.b32 [$1], {$2, $3, $4, $4};
}""")

# A loop written in Triton would stop the compiler from pipelining the loads of the loop around it.
WAIT_FOR_RECORD = tl.constexpr("""{
    .reg .pred waiting;
    .reg .b32 padding;
    poll:
    ld.relaxed.gpu.global.v4.b32 {$0, $1, $2, padding}, [$3];
    setp.eq.s32 waiting, $0, -1;
    setp.eq.or.s32 waiting, $1, -1, waiting;
    setp.eq.or.s32 waiting, $2, -1, waiting;
    @waiting bra poll;
}""")


@triton.jit
def as_scalar(value):
    """The one element of a `[1, 1]` tensor."""
    return tl.sum(tl.sum(value, 1), 0)


@triton.jit
def as_word(value):
    """The value's bits. EMPTY is a NaN, so a value that collides with it becomes another NaN."""
    word = value.to(tl.int32, bitcast=True)
    return tl.where(word == EMPTY, 0x7FFFFFFF, word)


@triton.jit
def post(mailbox, row, slice_index, a, b, c, SLICES: tl.constexpr, AWAITED: tl.constexpr):
    """Publish this slice's three scalars."""
    record = mailbox + (tl.cast(row, tl.int64) * SLICES + slice_index) * RECORD_WORDS
    if AWAITED:
        operands = [record.to(tl.int64, bitcast=True), as_word(a), as_word(b), as_word(c)]
        tl.inline_asm_elementwise(WRITE_RECORD, "=&r,l,r,r,r", operands, tl.int32, is_pure=False, pack=1)
    else:
        tl.store(record, as_word(a))
        tl.store(record + 1, as_word(b))
        tl.store(record + 2, as_word(c))


@triton.jit
def collect(mailbox, row, SLICES: tl.constexpr, SLOTS: tl.constexpr, WAIT: tl.constexpr):
    """Every slice's three values, `[SLOTS]` each, with zeros after the last slice."""
    slot = tl.arange(0, SLOTS)
    # Spare slots read the last record, which is sure to be written.
    record = mailbox + (tl.cast(row, tl.int64) * SLICES + tl.minimum(slot, SLICES - 1)) * RECORD_WORDS
    if WAIT:
        a, b, c = tl.inline_asm_elementwise(
            WAIT_FOR_RECORD,
            "=&r,=&r,=&r,l",
            [record.to(tl.int64, bitcast=True)],
            (tl.int32, tl.int32, tl.int32),
            is_pure=False,
            pack=1,
        )
    else:
        a, b, c = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    return (
        tl.where(slot < SLICES, a.to(tl.float32, bitcast=True), 0.0),
        tl.where(slot < SLICES, b.to(tl.float32, bitcast=True), 0.0),
        tl.where(slot < SLICES, c.to(tl.float32, bitcast=True), 0.0),
    )
