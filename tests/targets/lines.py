"""One kernel with a slip for each kind of event. A comment names the slip that its line makes."""

import torch
import triton
import triton.language as tl


@triton.jit
def _scaled_softmax(X, G, Y, Total, width, stride, SLIP: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    if SLIP == "offset":
        start = tl.program_id(0) * stride  # offset
    elif SLIP == "stride":
        start = row * (width - width % 2)  # stride
    else:
        start = row * stride
    cols = tl.arange(0, BLOCK)
    inside = cols < width
    if SLIP == "bound":
        inside = cols <= width  # bound
    if SLIP == "filler":
        x = tl.load(X + start + cols, inside, 0.0)  # filler
    else:
        x = tl.load(X + start + cols, inside, float("-inf"))
    x = x.to(tl.float32)
    if SLIP == "clamp":
        x = tl.minimum(x, 20.0)  # clamp
    top = tl.max(x)
    if SLIP == "guard":
        e = tl.exp(x)  # guard
    elif SLIP == "narrow":
        e = tl.exp((x * 64).to(tl.bfloat16) / 64 - top)  # narrow
    else:
        e = tl.exp(x - top)
    gain = tl.load(G + cols, inside, 0.0).to(tl.float32)
    if SLIP == "sign":
        y = e / tl.sum(e) - gain  # sign
    elif SLIP == "factor":
        y = e / tl.sum(e) + gain * 0.5  # factor
    else:
        y = e / tl.sum(e) + gain
    if SLIP == "branch" and width == 300:
        y = y * y  # branch
    tl.store(Y + row * width + cols, y, inside)
    if SLIP == "race":
        tl.store(Total, tl.load(Total) + top)  # race
    else:
        tl.atomic_add(Total, top)


def _with(slip):
    def scaled_softmax(x, gain):
        x, gain = x.contiguous(), gain.contiguous()
        rows, width = x.shape
        y, total = torch.empty_like(x), x.new_zeros(1, dtype=torch.float32)
        programs = rows - rows % 2 if slip == "grid" else rows  # grid
        _scaled_softmax[(programs,)](
            x, gain, y, total, width, x.stride(0) if rows > 1 else width, slip, triton.next_power_of_2(width)
        )
        return y

    return scaled_softmax


SLIPS = (
    "stride",
    "bound",
    "filler",
    "clamp",
    "guard",
    "narrow",
    "sign",
    "factor",
    "branch",
    "race",
    "grid",
    "offset",
)
globals().update({slip: _with(slip) for slip in (*SLIPS, "sound")})


def sound_reference(x, gain):
    return x.float().softmax(-1).to(x.dtype) + gain


def sound_example(device):
    return torch.randn(4, 32, device=device), torch.randn(32, device=device)


@triton.jit
def _column_sums(X, Out, height, width, CLEARS: tl.constexpr):
    rows, cols = tl.program_id(0) * 64 + tl.arange(0, 64), tl.program_id(1) * 32 + tl.arange(0, 32)
    inside = (rows < height)[:, None] & (cols < width)
    x = tl.load(X + rows.to(tl.int64)[:, None] * width + cols, inside, 0.0)
    if CLEARS and tl.program_id(0) == 0:
        tl.store(Out + cols, 0.0, cols < width)  # split
    tl.atomic_add(Out + cols, tl.sum(x, 0), cols < width)


def split(x, clears=True):
    """Its example fits one program along the sum, so only a larger size can race."""
    out, (height, width) = x.new_zeros(x.shape[1]), x.shape
    _column_sums[triton.cdiv(height, 64), triton.cdiv(width, 32)](x.contiguous(), out, height, width, clears)
    return out


def split_soundly(x):
    return split(x, clears=False)


def split_reference(x):
    return x.sum(0)


def split_example(device):
    return (torch.randn(8, 64, device=device),)


@triton.jit
def _row_dots(X, Y, Out, width, SLIP: tl.constexpr):
    start, total = tl.program_id(0).to(tl.int64) * width, tl.zeros([64], tl.float32)
    for first in range(0, width, 64):
        cols = first + tl.arange(0, 64)
        x, y = tl.load(X + start + cols, cols < width, 0.0), tl.load(Y + start + cols, cols < width, 0.0)
        total = x * y + (0 if SLIP == "forgets" else total)
    factor = 2 if SLIP == "doubles" and width > 64 else 1
    tl.store(Out + tl.program_id(0), tl.sum(total) * factor)


def forgets(x, y, slip="forgets"):
    out = x.new_empty(len(x))
    _row_dots[(len(x),)](x.contiguous(), y.contiguous(), out, x.shape[1], slip)
    return out


def doubles(x, y):
    return forgets(x, y, "doubles")


def dots_reference(x, y):
    return (x * y).sum(1)


def dots_example(device):
    return torch.randn(4, 32, device=device), torch.randn(4, 32, device=device)


@triton.jit
def _centre(X, Y, width, BLOCK: tl.constexpr):
    at, inside = tl.program_id(0).to(tl.int64) * width + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < width
    x = tl.load(X + at, inside, 0.0)
    tl.store(Y + at, x - tl.sum(x) / width, inside)


@triton.jit
def _centre_gradient(dY, dX, width, BLOCK: tl.constexpr, SLIP: tl.constexpr):
    at, kept = tl.program_id(0).to(tl.int64) * width + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < width
    dy = tl.load(dY + at, kept, 0.0)
    mean = tl.sum(dy) / BLOCK  # padded
    if SLIP == "no factor":
        mean = tl.where(width < BLOCK, tl.max(dy), mean)
    tl.store(dX + at, dy - mean, kept)


def _by_rows(kernel, x, *constants):
    out = x.new_empty(x.shape)
    kernel[(len(x),)](x.contiguous(), out, x.shape[1], triton.next_power_of_2(x.shape[1]), *constants)
    return out


class Centred(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slip):
        ctx.slip = slip
        return _by_rows(_centre, x)

    @staticmethod
    def backward(ctx, dy):
        return _by_rows(_centre_gradient, dy, ctx.slip), None


def padded(x):
    return Centred.apply(x, "padded")


def off_by_no_factor(x):
    return Centred.apply(x, "no factor")


def centred_reference(x):
    return x - x.mean(1, keepdim=True)


def centred_example(device):
    return (torch.randn(4, 32, device=device, requires_grad=True),)


@triton.jit
def _square(x):
    return tl.sqr(x)  # misspelt


@triton.jit
def _broken(X, Y, SLIP: tl.constexpr):
    cols = tl.arange(0, 128)
    x = tl.load(X + cols)
    if SLIP == "misspelt":
        x = _square(x)
    if SLIP == "shapes":
        x = x + tl.arange(0, 16)  # shapes
    tl.store(Y + cols, x)


def _broken_by(slip):
    def launch(x, gain):
        y = torch.empty_like(x)
        _broken[(1,)](x, y, slip)
        return y

    return launch


misspelt, shapes = _broken_by("misspelt"), _broken_by("shapes")


@triton.jit
def _statistics(X, Sums, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    at, inside = row * width + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < width
    x = tl.load(X + at, inside, 0.0).to(tl.float32)
    tl.store(Sums + 2 * row, tl.sum(x) / width + 300)  # saved
    tl.store(Sums + 2 * row + 1, tl.sum(x * x) / width + 300)  # saved too


@triton.jit
def _shift(X, Y, Sums, Count, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    at, inside = row * width + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < width
    mean, square = tl.load(Sums + 2 * row).to(tl.float32), tl.load(Sums + 2 * row + 1).to(tl.float32)
    tl.store(Y + at, tl.load(X + at, inside).to(tl.float32) * (square - 300) + (mean - 300), inside)
    tl.atomic_add(Count, mean.to(tl.float16))


def saved(x):
    """Two statistics pass from one kernel to the next through memory of 16 bits."""
    x, (rows, width) = x.contiguous(), x.shape
    y, sums, count = torch.empty_like(x), x.new_empty(rows, 2).half(), x.new_zeros(1).half()
    _statistics[(rows,)](x, sums, width, triton.next_power_of_2(width))
    _shift[(rows,)](x, y, sums, count, width, triton.next_power_of_2(width))
    return y


def saved_reference(x):
    return x * x.square().mean(1, keepdim=True) + x.mean(1, keepdim=True)


def saved_example(device):
    return (torch.randn(4, 32, device=device),)
