"""How the programs that share a wide row tell each other their sums.

The mailbox is int32 `[rows, SLICES, 4]`: a record for each slice of each row, holding three fp32 values and
padding. Each word is written once, by one program, and is its own flag, since it holds EMPTY until then.
So there are no atomics and no fences, and every reader adds the same values in the same order.
"""

import triton
import triton.language as tl

EMPTY = tl.constexpr(-1)
RECORD_WORDS = tl.constexpr(4)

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
def as_word(value):
    """The value's bits. EMPTY is a NaN, so a value that collides with it becomes another NaN."""
    word = value.to(tl.int32, bitcast=True)
    return tl.where(word == EMPTY, 0x7FFFFFFF, word)


@triton.jit
def post(mailbox, row, live, slice_index, a, b, c, SLICES: tl.constexpr):
    """Publish this slice's three values, `[ROWS, 1]` each."""
    word = tl.arange(0, RECORD_WORDS)[None, :]
    record = as_word(tl.where(word == 0, a, tl.where(word == 1, b, c)))
    tl.store(mailbox + (row * SLICES + slice_index) * RECORD_WORDS + word, record, mask=live)


@triton.jit
def collect(mailbox, row, rows, SLICES: tl.constexpr, SLOTS: tl.constexpr, WAIT: tl.constexpr):
    """Every slice's three values, `[ROWS, SLOTS]` each, with zeros after the last slice."""
    slot = tl.arange(0, SLOTS)[None, :]
    # Positions outside the mailbox read the nearest real record, which is sure to be written.
    record = mailbox + (tl.minimum(row, rows - 1) * SLICES + tl.minimum(slot, SLICES - 1)) * RECORD_WORDS
    if WAIT:
        a, b, c = tl.inline_asm_elementwise(
            WAIT_FOR_RECORD,
            "=&r,=&r,=&r,l",
            [record.to(tl.int64, bitcast=True)],
            dtype=(tl.int32, tl.int32, tl.int32),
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
