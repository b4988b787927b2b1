"""Launches that torch's analysis may lose. Each function in COPIES should copy x into y, which holds zeros.

As a script, this compiles each of them in the mode given and prints what happened as JSON.
"""

import json
import sys

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

WIDTH = 16
COPIES = {}


def copies(function):
    COPIES[function.__name__] = function
    return function


@triton.jit
def _row():
    return tl.program_id(0) * 16 + tl.arange(0, 16)


@triton.jit
def _move(X, Y):
    tl.store(Y + _row(), tl.load(X + _row()))


@triton.jit
def plain_kernel(X, Y, rows):
    if tl.program_id(0) < rows:
        _move(X, Y)


@triton.jit
def method_kernel(X, Y, one):
    tl.store(Y + _row(), tl.load(X + _row()) * one.to(tl.float32))


@triton.jit
def _like(value, scalar):
    return value.to(scalar.dtype)


@triton.autotune([triton.Config({"UNUSED": 1}), triton.Config({"UNUSED": 2})], key=[])
@triton.jit
def attribute_kernel(one, X, Y, UNUSED: tl.constexpr):
    tl.store(Y + _row(), _like(tl.load(X + _row()), one))


@triton.jit
def dividing_kernel(X, Y, rows, spare):
    if tl.program_id(0) >= rows:
        tl.store(Y, rows // spare)
    _move(X, Y)


@triton.jit
def default_kernel(X, Y, NEGATE: tl.constexpr = False):
    x = tl.load(X + _row())
    tl.store(Y + _row(), -x if NEGATE else x)


@triton.jit
def _clock():
    return tl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def asm_kernel(X, Y, timed):
    if timed > 0:  # noqa: SIM102  the build must see the scalar alone
        if tl.program_id(1) > 0:  # never, so the interpreter can run it
            _clock()
    _move(X, Y)


@triton.jit
def string_kernel(X, Y, how: tl.constexpr):
    if how == "DUPLICATE":
        _move(X, Y)


@triton.jit
def bare_string_kernel(X, Y, label):
    _move(X, Y)


@triton.jit
def tuple_kernel(X, Y, sizes):
    if tl.program_id(0) < sizes[0]:
        _move(X, Y)


@triton.jit
def accumulating_kernel(X, Y, rows):
    tile = tl.make_tensor_descriptor(Y, [rows, 16], [16, 1], [1, 16])
    tile.atomic_add([tl.program_id(0), 0], tl.load(X + _row())[None, :])


@triton.jit
def two_outputs_kernel(X, Y, SPARE, rows):
    _move(X, SPARE)
    accumulating_kernel(X, Y, rows)


@triton.jit
def host_descriptor_kernel(X, tile):
    tile.atomic_add([tl.program_id(0), 0], tl.load(X + _row())[None, :])


@triton.jit
def indirect_kernel(X, ADDRESSES, Y):  # Y only tells the interpreter that its memory is in bounds
    _move(X, tl.load(ADDRESSES).to(tl.pointer_type(tl.float32)))


@triton.jit
def threshold_kernel(X, Y, rows, least):
    if rows >= least:
        _move(X, Y)


@triton.jit
def early_return_kernel(X, Y, rows):
    if rows < 4:
        return
    _move(X, Y)


@copies
def plain(x, y):
    plain_kernel[(len(x),)](x, y, len(x))


@copies
def method(x, y):
    method_kernel[(len(x),)](x, y, 1.0)


@copies
def attribute_in_a_helper(x, y):
    attribute_kernel[(len(x),)](1.0, x, y)


@copies
def division_by_a_constant(x, y):
    dividing_kernel[(len(x),)](x, y, len(x), 0)


@copies
def default(x, y):
    default_kernel[(len(x),)](x, y)


@copies
def one_of_two(x, y):
    between = torch.empty_like(x)
    default_kernel[(len(x),)](x, between, NEGATE=False)
    default_kernel[(len(x),)](between, y)
    default_kernel[(2,)](between, y, NEGATE=False)


@copies
def asm(x, y):
    asm_kernel[(len(x),)](x, y, 5)


@copies
def asm_turned_off(x, y):
    asm_kernel[(len(x),)](x, y, 0)


@copies
def constexpr_string(x, y):
    string_kernel[(len(x),)](x, y, "DUPLICATE")


@copies
def string(x, y):
    bare_string_kernel[(len(x),)](x, y, "copy")


@copies
def tuple_argument(x, y):
    tuple_kernel[(len(x),)](x, y, (8, WIDTH))


@copies
def descriptor(x, y):
    accumulating_kernel[(len(x),)](x, y, len(x))


@copies
def descriptor_beside_a_store(x, y):
    two_outputs_kernel[(len(x),)](x, y, torch.empty_like(x), len(x))


def host_descriptor(x, y):
    """Dynamo traces this only where there is a GPU."""
    host_descriptor_kernel[(len(x),)](x, TensorDescriptor.from_tensor(y, [1, WIDTH]))


@torch.compiler.disable
def _address_of(tensor):
    return torch.tensor([tensor.data_ptr()], device=tensor.device)


@copies
def loaded_address(x, y):
    indirect_kernel[(len(x),)](x, _address_of(y), y)


@copies
def threshold(x, y):
    between = torch.empty_like(x)
    threshold_kernel[(len(x),)](x, between[:], len(x), 3)
    plain(between, y)


@copies
def early_return(x, y):
    early_return_kernel[(len(x),)](x, y, len(x))


@copies
def unread_results(x, y):
    plain(x, torch.empty_like(x))
    method(x, torch.empty_like(x))
    threshold_kernel[(len(x),)](x, torch.empty_like(x), len(x), 3)
    plain(x, y)


@copies
def store_turned_off(x, y):
    plain(x, y)
    threshold_kernel[(len(x),)](x, y, 1, 3)


@torch.library.custom_op("dropping::opaque", mutates_args=["y"])
def _opaque(x: torch.Tensor, y: torch.Tensor) -> None:
    method(x, y)


@copies
def in_a_custom_op(x, y):
    _opaque(x, y)


@torch.library.triton_op("dropping::transparent", mutates_args=[])
def _transparent(x: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(x)
    torch.library.wrap_triton(method_kernel)[(x.shape[0],)](x, y, 1.0)
    return y


@copies
def in_a_triton_op(x, y):
    plain(_transparent(x), y)


@copies
def never_traced(x, y):
    (plain if torch.compiler.is_compiling() else method)(x, y)


def _norm_then(*steps):
    def layer_norm(x, weight, bias, eps):
        y = torch.nn.functional.layer_norm(x, weight.shape, weight, bias, eps).view(-1, WIDTH)
        for step in steps:
            y, before = torch.empty_like(y), y
            step(before, y)
        return y.view(x.shape)

    return layer_norm


three_faulty_kernels = _norm_then(method, default, attribute_in_a_helper)
through_an_address = _norm_then(loaded_address)
with_asm_turned_off = _norm_then(asm_turned_off)


class _LostInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = torch.empty_like(x)
        default_kernel[(x.numel() // WIDTH,)](x, y, NEGATE=False)
        return y

    @staticmethod
    def backward(ctx, dy):
        dx = torch.empty_like(dy)
        default_kernel[(dy.numel() // WIDTH,)](dy.contiguous(), dx)
        return dx


def lost_in_backward(x, weight, bias, eps):
    return _LostInBackward.apply(torch.nn.functional.layer_norm(x, weight.shape, weight, bias, eps))


SECOND_SHAPE = (plain, method, threshold, early_return, unread_results)


def outcome(copy, mode, device):
    """Whether the last call was right, and the launches that the compiler's evidence says were dropped."""
    from normlab.hooks.compiler import compiling

    with compiling(copy, mode) as (function, compilation):
        try:
            for rows in (8, 12) if copy in SECOND_SHAPE else (8,):
                x = torch.randn(rows, WIDTH, device=device)
                y = torch.zeros_like(x)
                function(x, y)
            result = "right" if torch.equal(x, y) else "wrong"
        except Exception:
            result = "raised"
    launches = compilation.analyses.launches()
    return {
        "result": result,
        "dropped": [[each.kernel, each.cause.name, each.removed_in] for each in launches if each.dropped],
        "failed": sorted({each.cause.name for each in launches if each.failure}),
    }


if __name__ == "__main__":
    from normlab.emulation import driver
    from normlab.hooks import compiler

    if not torch.cuda.is_available():
        driver.enable()
    compiler.configure()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(json.dumps({name: outcome(copy, sys.argv[1], device) for name, copy in COPIES.items()}))
