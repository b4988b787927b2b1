"""How the programs that share a wide row tell each other their two sums.

The mailbox is int64: a counter, and then a word for each slice of each row, with the bits of two fp32 sums.
Each word is written once, by one program, and is its own flag, since it holds EMPTY until then. So there are
no fences, and every reader adds the same values in the same order.

Sums go in and come out as scalars. A scalar has no layout, so the compiler cannot be led to give a whole
tile the layout of a few words.
"""

import triton
import triton.language as tl

EMPTY = tl.constexpr(-1)

# Programs that run at the same time need `relaxed.gpu` accesses, which `tl.load` and `tl.store` do not make.
WRITE = tl.constexpr("""{
    .reg .pred first_thread;
    mov.u32 $0, %tid.x;
    setp.eq.u32 first_thread, $0, 0;
    @first_thread st.relaxed.gpu.global.b64 [$1], $2;
}""")
READ = tl.constexpr("ld.relaxed.gpu.global.b64 $0, [$1];")
# A loop written in Triton would stop the compiler from pipelining the loads of the loop around it.
READ_WHILE_EMPTY = tl.constexpr("""{
    .reg .pred empty;
    mov.b64 $0, $2;
    poll:
    setp.eq.s64 empty, $0, -1;
    @empty ld.relaxed.gpu.global.b64 $0, [$1];
    @empty bra poll;
}""")


@triton.jit
def take_a_number(mailbox):
    """Programs are numbered as they start, so each waits only for some that run, or that start next."""
    return (tl.atomic_add(mailbox, 1, sem="relaxed") - EMPTY).to(tl.int32)


@triton.jit
def scalar(total):
    """Of a `[1, 1]` sum."""
    return tl.sum(tl.sum(total, 1), 0)


@triton.jit
def bits_of(total):
    """As the low half of a word."""
    return scalar(total).to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def post(mailbox, row, slice_index, sums, SLICES: tl.constexpr, CONCURRENT: tl.constexpr):
    word = (bits_of(sums[0]) << 32) | bits_of(sums[1])
    word = tl.where(word == EMPTY, word - 1, word)  # both are pairs of NaNs
    address = mailbox + 1 + tl.cast(row, tl.int64) * SLICES + slice_index
    if CONCURRENT:
        operands = [address.to(tl.int64, bitcast=True), word]
        tl.inline_asm_elementwise(WRITE, "=&r,l,l", operands, tl.int32, is_pure=False, pack=1)
    else:
        tl.store(address, word)


@triton.jit
def request(mailbox, row, SLICES: tl.constexpr, SLOTS: tl.constexpr, CONCURRENT: tl.constexpr):
    """Start reading a row's words, so that other work can hide the delay. Pass the result to `collect`."""
    # SLOTS is SLICES rounded up to a power of two. The spare slots read the last word again.
    address = mailbox + 1 + tl.cast(row, tl.int64) * SLICES + tl.minimum(tl.arange(0, SLOTS), SLICES - 1)
    if CONCURRENT:
        address = address.to(tl.int64, bitcast=True)
        words = tl.inline_asm_elementwise(READ, "=l,l", [address], tl.int64, is_pure=False, pack=1)
    else:
        words = tl.load(address)
    return address, words


@triton.jit
def collect(requested, SLICES: tl.constexpr, CONCURRENT: tl.constexpr):
    """The row's two sums over all slices, once each slice has posted."""
    address, words = requested
    if CONCURRENT:
        words = tl.inline_asm_elementwise(
            READ_WHILE_EMPTY, "=&l,l,l", [address, words], tl.int64, is_pure=False, pack=1
        )
    words = tl.where(tl.arange(0, words.shape[0]) < SLICES, words, 0)
    a = (words >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    b = words.to(tl.int32).to(tl.float32, bitcast=True)
    return tl.sum(a, 0), tl.sum(b, 0)
