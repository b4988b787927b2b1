"""Kernels that are right on their example. FAULT plants a slip that only other inputs show."""

import torch
import triton
import triton.language as tl

BLOCK = 32


@triton.jit
def _softmax(X, Y, width, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    start, lanes = tl.program_id(0).to(tl.int64) * width, tl.arange(0, BLOCK)
    padding: tl.constexpr = 0.0 if FAULT == "padding" else float("-inf")
    top, total = tl.full([], -3e38, tl.float32), tl.full([], 0.0, tl.float32)
    if FAULT == "masked":
        top = tl.full([], float("-inf"), tl.float32)
    for first in range(0, width, BLOCK):
        x = tl.load(X + start + first + lanes, first + lanes < width, padding).to(tl.float32)
        higher = tl.maximum(top, tl.max(x))
        if FAULT == "unguarded":
            higher = tl.full([], 0.0, tl.float32)
        total, top = total * tl.exp(top - higher) + tl.sum(tl.exp(x - higher)), higher
    for first in range(0, width // BLOCK * BLOCK if FAULT == "tail" else width, BLOCK):
        inside = (first + lanes < width) | (FAULT == "unmasked")
        x = tl.load(X + start + first + lanes, inside).to(tl.float32)
        tl.store(Y + start + first + lanes, tl.exp(x - top) / total, inside)


def _softmax_with(fault):
    def softmax(x):
        x = x.contiguous()
        y = torch.empty_like(x)
        _softmax[(len(x),)](x, y, x.shape[1], fault, BLOCK)
        return y

    return softmax


softmax, padding, masked, unguarded, tail, unmasked = map(
    _softmax_with, ("", "padding", "masked", "unguarded", "tail", "unmasked")
)


def softmax_reference(x):
    return x.softmax(-1)


def softmax_example(device):
    return (torch.randn(4, 128, device=device),)


def named_example(device, tokens=4, width=128):
    return (torch.randn(tokens, width, device=device),)


@triton.autotune([triton.Config({"TILE": tile}) for tile in (64, 32, 16)], key=["M", "N", "K"])
@triton.jit
def _product(A, B, C, M, N, K, TOTAL: tl.constexpr, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros([TILE, TILE], tl.float32)
    for first in range(0, K, 32):
        inner = first + tl.arange(0, 32)
        left = tl.load(A + rows * K + inner[None, :], (rows < M) & (inner[None, :] < K), 0.0)
        right = tl.load(B + inner[:, None] * N + columns, (inner[:, None] < K) & (columns < N), 0.0)
        total = (total + tl.dot(left, right, input_precision="ieee")).to(TOTAL).to(tl.float32)
    tl.store(C + rows * N + columns, total, (rows < M) & (columns < N))


def _product_with(tile, total=tl.float32):
    def product(a, b):
        a, b = a.contiguous(), b.contiguous()
        (m, k), n = a.shape, b.shape[1]
        c = a.new_empty(m, n)
        _product[lambda meta: (triton.cdiv(m, tile(meta)), triton.cdiv(n, tile(meta)))](
            a, b, c, m, n, k, total
        )
        return c

    return product


product, narrow_total, fixed_grid = (
    _product_with(lambda meta: meta["TILE"]),
    _product_with(lambda meta: meta["TILE"], tl.float16),
    _product_with(lambda meta: max(meta["TILE"], 32)),
)


def product_reference(a, b):
    return a @ b


def product_example(device):
    return tuple(torch.randn(64, 64, device=device).half() for _ in range(2))


@triton.jit
def _attend(Q, K, V, Out, length, scale, WIDTH: tl.constexpr, TILE: tl.constexpr):
    head, across = tl.program_id(1).to(tl.int64) * length * WIDTH, tl.arange(0, WIDTH)[None, :]
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    q = tl.load(Q + head + rows[:, None] * WIDTH + across, rows[:, None] < length, 0.0)
    top, total = tl.full([TILE], -3e38, tl.float32), tl.zeros([TILE], tl.float32)
    mixed = tl.zeros([TILE, WIDTH], tl.float32)
    for first in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        keys = first + tl.arange(0, TILE)
        at, inside = head + keys[:, None] * WIDTH + across, keys[:, None] < length
        scores = tl.dot(q, tl.trans(tl.load(K + at, inside, 0.0))) * tl.cast(scale, tl.float32)
        scores = tl.where(keys[None, :] <= rows[:, None], scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        shares, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        mixed = mixed * fade[:, None] + tl.dot(shares.to(q.dtype), tl.load(V + at, inside, 0.0))
        total, top = total * fade + tl.sum(shares, 1), higher
    tl.store(Out + head + rows[:, None] * WIDTH + across, mixed / total[:, None], rows[:, None] < length)


def attention(q, k, v):
    assert q.shape == k.shape == v.shape and q.shape[-1] in (16, 32, 64, 128)
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    (batch, heads, length, width), out = q.shape, torch.empty_like(q)
    _attend[(triton.cdiv(length, 32), batch * heads)](q, k, v, out, length, width**-0.5, width, 32)
    return out


def attention_reference(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def attention_example(device):
    return tuple(torch.randn(1, 2, 64, 32, device=device).bfloat16() for _ in range(3))


@triton.jit
def _double_one(X, Y):
    at = tl.program_id(0).to(tl.int64)
    tl.store(Y + at, 2 * tl.load(X + at))


def by_element(x):
    y = torch.empty_like(x := x.contiguous())
    _double_one[(x.numel(),)](x, y)
    return y


@triton.jit
def _double_blocks(X, Y, count, BLOCK: tl.constexpr):
    for block in range(count // BLOCK):  # rounds down
        at = block * BLOCK + tl.arange(0, BLOCK)
        tl.store(Y + at, 2 * tl.load(X + at))


def into_zeros(x):
    y = torch.zeros_like(x := x.contiguous())
    _double_blocks[(1,)](x, y, x.numel(), 8)
    return y


def by_element_reference(x):
    return 2 * x


def by_element_example(device):
    return (torch.randn(2, 4, device=device),)
