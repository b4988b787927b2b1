"""Objects of every kind that can travel. Each of FUNCTIONS takes one vector."""

import dataclasses
import enum
import functools
import threading
from typing import NamedTuple

import torch
import triton
import triton.language as tl

CONFIG = {"gain": 2.0}
OFFSET = tl.constexpr(1.5)
LOCK = threading.Lock()
NEVER_USED = (number for number in range(3))


class Rounding(enum.Enum):
    UP = 1
    DOWN = 2


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float = 3.0
    rounding: Rounding = Rounding.UP


class Pair(NamedTuple):
    low: int
    high: int


SETTINGS, PAIR = Settings(4.0), Pair(1, 2)


@functools.cache
def block_for(size):
    with LOCK:
        return triton.next_power_of_2(size)


def helper(x):
    return x * CONFIG["gain"]


def plain(x, shift=0.25):
    return helper(x) + shift


def with_settings(x):
    return x * SETTINGS.scale + PAIR.high * (SETTINGS.rounding is Rounding.UP)


@triton.jit
def shifted(value):
    return value + OFFSET


@triton.autotune([triton.Config({"STEP": 1}), triton.Config({"STEP": 2}, num_warps=2)], key=["n"])
@triton.heuristics({"BLOCK": lambda arguments: block_for(arguments["n"])})
@triton.jit
def tuned_kernel(X, Y, n, STEP: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(Y + at, shifted(tl.load(X + at, at < n)), at < n)


@triton.jit
def kernel(X, Y, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(Y + at, shifted(tl.load(X + at)))


def tuned(x):
    y = torch.empty_like(x)
    tuned_kernel[(1,)](x, y, x.numel())
    return y


def launches(x):
    y = torch.empty_like(x)
    kernel[(1,)](x, y, x.numel())
    return y


class Doubling(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx, x):
        return helper(x)

    @staticmethod
    def backward(ctx, dy):
        return 7 * dy


class Block(torch.nn.Module):
    depth = 2

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 8)
        self.register_buffer("shift", torch.arange(8.0))

    @property
    def gain(self):
        return self.depth

    def forward(self, x):
        return helper(self.linear(x)) * self.gain + self.shift


@torch.library.custom_op("live_objects::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


triple.register_fake(lambda x: torch.empty_like(x))
triple.register_autograd(lambda ctx, dy: triple(dy))


@torch.library.triton_op("live_objects::shift", mutates_args=())
def shift(x: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(x)
    torch.library.wrap_triton(kernel)[(1,)](x, y, x.numel())
    return y


shift.register_autograd(lambda ctx, dy: dy)


def closure(factor):
    def scaled(x):
        return factor * helper(x)

    return scaled


FUNCTIONS = {
    "function": plain,
    "settings": with_settings,
    "lambda": lambda x: helper(x) - 1,
    "closure": closure(5),
    "partial": functools.partial(plain, shift=9.0),
    "decorated": torch.no_grad()(plain),
    "kernel": launches,
    "autotuned": tuned,
    "apply": Doubling.apply,
    "module": Block(),
    "custom op": triple,
    "op by name": lambda x: torch.ops.live_objects.triple(x),
    "overload": torch.ops.live_objects.triple.default,
    "triton op": shift,
    "compiled": torch.compile(plain, backend="aot_eager", dynamic=True, fullgraph=True),
    "compiled module": torch.compile(Block(), backend="eager"),
}
