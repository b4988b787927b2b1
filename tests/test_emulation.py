"""Kernels and launch code give on the CPU what they give on a GPU. Most of these run on either."""

import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.language import exp2, static_range
from triton.language.extra import libdevice
from triton.language.extra.cuda.libdevice import erf

import normlab
from helpers import with_block_pointers
from normlab.core.errors import CannotEmulate
from normlab.hooks import autotuning, precision
from normlab.worker import memory

pytestmark = pytest.mark.any_device
on_cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="it is about the CPU emulation")


def _normal(*shape, device, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)


@triton.jit
def _product(A, B, C, PRECISION: tl.constexpr = "", FORBID: tl.constexpr = False):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    a, b = tl.load(A + tile), tl.load(B + tile)
    if FORBID:
        tl.store(C + tile, tl.dot(a, b, allow_tf32=False))
    elif PRECISION == "":
        tl.store(C + tile, tl.dot(a, b))
    else:
        tl.store(C + tile, tl.dot(a, b, input_precision=PRECISION))


@pytest.mark.parametrize(
    ("dtype", "options", "is_tf32"),
    [
        (torch.bfloat16, {}, False),
        (torch.float16, {}, False),
        (torch.float32, {}, True),
        (torch.float32, {"PRECISION": "ieee"}, False),
        (torch.float32, {"PRECISION": "tf32x3"}, False),
        (torch.float32, {"FORBID": True}, False),
    ],
)
def test_a_product_has_the_precision_that_it_asks_for(device, dtype, options, is_tf32):
    a, b = _normal(2, 64, 64, device=device, dtype=dtype)
    c = torch.empty(64, 64, device=device)
    with precision.watching_products() as products:
        _product[(1,)](a, b, c, **options)
    if is_tf32:
        a, b = ((operand.view(torch.int32) >> 13 << 13).view(dtype) for operand in (a, b))
    assert products == ({"tf32"} if is_tf32 else set())
    torch.testing.assert_close(c.double(), a.double() @ b.double(), rtol=0, atol=5e-5)


def test_the_default_precision_can_be_set_in_the_environment(device, monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    a, b, c = _normal(3, 64, 64, device=device)
    with precision.watching_products() as products:
        triton.jit(_product.fn)[(1,)](a, b, c)
    assert not products
    torch.testing.assert_close(c.double(), a.double() @ b.double(), rtol=0, atol=5e-5)


@triton.jit
def _attention(Q, K, V, OUT, length, scale):
    rows = tl.program_id(0) * 16 + tl.arange(0, 16)
    q = tl.load(Q + rows[:, None] * 16 + tl.arange(0, 16)[None, :], rows[:, None] < length, 0.0)
    peak, total = tl.full([16], -float("inf"), tl.float32), tl.zeros([16], tl.float32)
    out = tl.zeros([16, 16], tl.float32)
    for start in tl.range(0, min(length, (tl.program_id(0) + 1) * 16), 16, num_stages=2):
        columns = start.to(tl.int64) + tl.arange(0, 16)
        tile, inside = columns[:, None] * 16 + tl.arange(0, 16)[None, :], columns[:, None] < length
        scores = tl.dot(q, tl.trans(tl.load(K + tile, inside, 0.0))) * scale
        scores = tl.where(columns[None, :] <= rows[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, scores.max(1))
        weights, decay = exp2(scores - new_peak[:, None]), exp2(peak - new_peak)
        v = tl.load(V + tile, inside, 0.0)
        out = tl.dot(weights.to(v.dtype), v, out * decay[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    result = (out / total[:, None]).to(q.dtype)
    tl.store(OUT + rows[:, None] * 16 + tl.arange(0, 16)[None, :], result, rows[:, None] < length)


@triton.jit
def _by_blocks(X, Y, length):
    source = tl.make_block_ptr(X, (length,), (1,), (0,), (16,), (0,))
    target = tl.make_block_ptr(Y, (length,), (1,), (0,), (16,), (0,))
    for _ in range(0, length, 16):
        tl.store(target, tl.load(source, boundary_check=(0,), padding_option="zero"), boundary_check=(0,))
        source, target = tl.advance(source, (16,)), target.advance((16,))


@with_block_pointers
def test_block_pointers(device):
    x, y = _normal(40, device=device), torch.empty(40, device=device)
    _by_blocks[(1,)](x, y, 40)
    assert torch.equal(x, y)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_causal_attention(device, dtype):
    q, k, v = _normal(3, 40, 16, device=device, dtype=dtype)
    out = torch.empty_like(q)
    _attention[(3,)](q, k, v, out, 40, 1.44269504 / 4)
    truth = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=True
    )
    assert (out - truth).norm() < torch.finfo(dtype).eps * truth.norm()


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b)


@triton.jit
def _miscellany(X, OUT, LOCK, TOTAL):
    lanes = tl.arange(0, 16)
    x = tl.load(X + lanes)
    tl.store(OUT + lanes, tl.cumsum(x.to(tl.float32), 0, reverse=True))
    tl.store(OUT + 16 + lanes, tl.associative_scan(x.to(tl.float32), 0, _larger))
    tl.store(OUT + 32 + lanes, tl.argmax(x, 0))
    tl.store(OUT + 48 + lanes, tl.where(x > 0 and not lanes < 8, 1.0, 0.0))
    tl.store(OUT + 64 + lanes, tl.where((tl.sum(x.to(tl.float32) * x) > 0) & (lanes < 8), 1.0, 0.0))
    while tl.atomic_cas(LOCK, 0, 1) == 1:
        pass
    for _ in static_range(2):
        tl.atomic_add(TOTAL + lanes, x)
    tl.atomic_xchg(LOCK, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_scans_argmax_logic_locks_and_atomics(device, dtype):
    x, lanes = _normal(16, device=device, dtype=dtype), torch.arange(16, device=device)
    out, total = torch.empty(5, 16, device=device), torch.zeros_like(x)
    _miscellany[(1,)](x, out, torch.zeros(1, dtype=torch.int32, device=device), total)
    rows = x.float().flip(0).cumsum(0).flip(0), x.cummax(0)[0], x.argmax().expand(16), (x > 0) & (lanes >= 8)
    torch.testing.assert_close(out, torch.stack([row.float() for row in (*rows, lanes < 8)]))
    assert torch.equal(total, 2 * x)


@triton.jit
def _special(X, OUT):
    lanes = tl.arange(0, 16)
    x = tl.load(X + lanes)
    tl.store(OUT + lanes, erf(x) + libdevice.tanh(x) + tl.extra.cuda.libdevice.expm1(x) + libdevice.sin(x))
    tl.store(OUT + 16 + lanes, tl.where(libdevice.isnan(libdevice.log1p(x)), 1.0, 0.0))
    tl.store(OUT + 32 + lanes, libdevice.pow(x, 3) + libdevice.div_rn(x, 3.0) + libdevice.llrint(x))
    tl.store(OUT + 48 + lanes, x.to(tl.float8e4nv).to(tl.float32))


def test_libdevice_and_fp8(device):
    x, out = _normal(16, device=device), torch.empty(4, 16, device=device)
    _special[(1,)](x, out)
    rows = (
        x.erf() + x.tanh() + x.expm1() + x.sin(),
        x < -1,
        x**3 + x / 3 + x.round(),
        x.to(torch.float8_e4m3fn),
    )
    torch.testing.assert_close(out, torch.stack([row.float() for row in rows]))


@triton.jit
def _by_descriptor(X, Y):
    source = tl.make_tensor_descriptor(X, [3, 16], [16, 1], [4, 16])
    target = tl.make_tensor_descriptor(Y, [3, 16], [16, 1], [4, 16])
    if tl.program_id(0) == 0:
        target.atomic_add([0, 0], source.load([0, 0]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_atomic_add_through_a_descriptor(device, dtype):
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, device="cuda", dtype=torch.int8))
    x, y = _normal(3, 16, device=device, dtype=dtype), torch.ones(3, 16, device=device, dtype=dtype)
    _by_descriptor[(2,)](x, y)
    assert torch.equal(y, x + 1)


@triton.jit
def _in_assembly(X):
    tl.store(X, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(X)], tl.float32, True, 1))


@triton.jit
def _rounded_down(X):
    tl.store(X, libdevice.add_rd(tl.load(X), 1.0))


@on_cpu_only
@pytest.mark.parametrize(
    ("kernel", "feature"), [(_in_assembly, "inline assembly"), (_rounded_down, "add_rd")]
)
def test_what_only_a_gpu_can_run_is_named(kernel, feature):
    with pytest.raises(CannotEmulate, match=feature):
        kernel[(1,)](torch.ones(1))


@triton.jit
def _changes_type_in_a_loop(X, count):
    total = 0
    for index in range(count):
        total += tl.load(X + index)
    tl.store(X, total)


@triton.jit
def _changes_shape_in_a_branch(X, count):
    value = tl.load(X + tl.arange(0, 2))
    if count > 100:
        value = tl.load(X + tl.arange(0, 4))
    tl.store(X, tl.sum(value))


@pytest.mark.parametrize("kernel", [_changes_type_in_a_loop, _changes_shape_in_a_branch])
def test_a_kernel_that_does_not_build_is_refused(device, kernel):
    with pytest.raises(triton.CompilationError):
        kernel[(1,)](torch.ones(4, device=device), 4)


def test_a_grid_that_is_too_long_on_its_second_axis_is_refused(device):
    x = torch.ones(16, device=device)
    with pytest.raises(RuntimeError, match="invalid argument"):
        _add[(1, 65536)](x, x, 1.0)


def _counter():
    """An autotuned kernel that adds its STEP. The first config is pruned, and the second does not build."""
    hooked = []
    configs = [triton.Config({"STEP": step}, pre_hook=hooked.append) for step in range(1, 30)]

    @triton.autotune(configs, key=[], prune_configs_by={"early_config_prune": lambda all, _, **__: all[1:]})
    @triton.jit
    def count(X, STEP: tl.constexpr):
        tl.static_assert(STEP != 2)
        tl.store(X, tl.load(X) + STEP)

    return count, hooked


def test_one_config_launches_once_and_remembers_nothing(device):
    (count, hooked), x = _counter(), torch.zeros(1, device=device)
    with autotuning.one_config(0):
        count[(1,)](x)
    assert x.item() == hooked[-1]["STEP"] == 3 and not count.cache and len(count.configs) == 29


@on_cpu_only
def test_tuning_costs_one_trial_and_its_residue_shows():
    (count, _), x = _counter(), torch.zeros(1)
    count[(1,)](x)
    assert x.item() == 6
    count[(1,)](x)
    assert x.item() == 9


@triton.jit
def _add(X, Y, amount):
    lanes = tl.arange(0, 16)
    tl.store(Y + lanes, tl.load(X + lanes) + amount)


def _makes_cuda_tensors(x):
    y = torch.empty(16, device="cuda")
    _add[(1,)](x.cuda(), y, 1.0)
    ones = torch.ones(16, device=torch.device("cuda", torch.cuda.current_device()))
    return y.to("cuda") + ones * torch.tensor(2.0, device="cuda:0") + torch.zeros_like(x, device=0)


def _asks_about_the_gpu(x):
    y = torch.empty_like(x)
    properties = triton.runtime.driver.active.utils.get_device_properties(torch.cuda.current_device())
    assert properties["multiprocessor_count"] == torch.cuda.get_device_properties(0).multi_processor_count
    assert torch.cuda.device_count() > 0 and torch.cuda.get_device_capability(x.device) >= (8, 0)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.device(x.device.index), torch.cuda.stream(side):
        _add[(1,)](x, y, 3.0)
    torch.cuda.synchronize()
    return y


@on_cpu_only
@pytest.mark.parametrize("function", [_makes_cuda_tensors, _asks_about_the_gpu])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_launch_code_that_names_cuda_runs(function, is_compiled):
    if function is _makes_cuda_tensors and not is_compiled and torch.__version__ < "2.9":
        pytest.skip('torch 2.8 asks the driver about .to("cuda")')
    x = torch.arange(16.0)
    run = torch.compile(function, backend="aot_eager", fullgraph=True) if is_compiled else function
    assert torch.equal(run(x), x + 3)


@on_cpu_only
def test_torch_and_normlab_see_no_gpu():
    for module in ("torch.cuda", "normlab.worker"):
        assert eval("torch.cuda.device_count()", {"torch": torch, "__name__": module}) == 0
    assert not torch.cuda.is_available() and not torch.cuda.is_initialized()


def test_resizing_and_out_arguments_get_the_poison(device):
    grown, whole = torch.ones(2, device=device), torch.ones(8, device=device)
    with memory.holding("nan", device):
        grown.resize_(2, 3)
        torch.empty(2, out=whole[4:6])
        fresh = torch.empty(5, out=torch.ones(0, device=device))
        counted = torch.arange(4.0, out=torch.ones(0, device=device))
    assert grown.flatten().isnan().tolist() == [False] * 2 + [True] * 4
    assert whole.isnan().tolist() == [False] * 4 + [True] * 2 + [False] * 2
    assert fresh.isnan().all() and counted.tolist() == [0, 1, 2, 3]


@triton.jit
def _integers(X, N, OUT):
    lanes = tl.arange(0, 8)
    x = tl.load(X + lanes)
    tl.store(OUT + lanes, ((x > 0) + (x > 1)).to(tl.int64))
    tl.store(OUT + 8 + lanes, ((x > 0) - (x > 1)).to(tl.int64))
    tl.store(OUT + 16 + lanes, tl.histogram(tl.load(N + lanes), 8))


def test_one_bit_wraps_and_a_histogram_ignores_what_is_in_no_bin(device):
    x = torch.tensor([-1, 0.5, 2, 0, 0, 0, 0, 0], device=device)
    n = torch.tensor([0, 7, 8, 8, 3, 3, 8, 8], device=device, dtype=torch.int32)
    out = torch.empty(3, 8, device=device, dtype=torch.int64)
    _integers[(1,)](x, n, out)
    assert out.tolist() == [[0, 1, 0, 0, 0, 0, 0, 0]] * 2 + [[1, 0, 0, 2, 0, 0, 0, 1]]


@triton.jit
def _converted(X, OUT):
    lanes = tl.arange(0, 8)
    tl.store(OUT + lanes, tl.load(X + lanes).to(OUT.dtype.element_ty))


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (torch.int32, [2**31 - 1, -(2**31), 0, 2**31 - 1, 2, -2, 200, -200]),
        (torch.int64, [2**63 - 1, -(2**63), -(2**63), 2**63 - 1, 2, -2, 200, -200]),
        (torch.int16, [2**15 - 1, -(2**15), 0, 2**15 - 1, 2, -2, 200, -200]),
        (torch.int8, [-1, 0, 0, -1, 2, -2, -56, 56]),
        (torch.uint8, [255, 0, 0, 255, 2, 0, 200, 0]),
    ],
    ids=str,
)
def test_a_float_past_an_integers_range(device, dtype, expected):
    x = torch.tensor([1e30, -1e30, torch.nan, torch.inf, 2.9, -2.9, 200, -200], device=device)
    out = torch.empty(8, device=device, dtype=dtype)
    _converted[(1,)](x, out)
    assert out.tolist() == expected


@triton.jit
def _with_a_promise(X, Y, start):
    lanes = tl.arange(0, 256)
    offsets = tl.max_contiguous(tl.multiple_of(start + lanes, 16), 256)
    tl.store(Y + lanes, tl.load(tl.multiple_of(X + offsets, 16)))


@on_cpu_only  # a GPU would not survive it
def test_a_promise_of_alignment_is_checked():
    x, y = torch.arange(300.0), torch.empty(256)
    _with_a_promise[(1,)](x, y, 32)
    assert torch.equal(y, x[32:288])
    with pytest.raises(MemoryError, match="misaligned address.*tl.multiple_of"):
        _with_a_promise[(1,)](x, y, 3)


def _added_into(make):
    class Added(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + 1

        @staticmethod
        def backward(ctx, dy):
            dx = make(dy)
            _add[(1,)](dy.contiguous(), dx, 0.0)
            return dx

    return Added.apply


@pytest.mark.parametrize(
    ("make", "is_reachable"),
    [
        (lambda like: torch.empty(16), False),
        (lambda like: (torch.arange(16) * 2).float(), False),
        (lambda like: torch.empty(16).to(like.device), True),
        (lambda like: torch.zeros(16).cuda(), True),
        (lambda like: torch.empty(16, device=like.device), True),
    ],
)
def test_a_kernel_cannot_reach_a_tensor_that_was_left_on_the_host(make, is_reachable):
    results = normlab.check(
        _added_into(make), reference=lambda x: x + 1, example=torch.ones(16), modes="eager"
    )
    assert results.one().tensors["x.grad"].verdict == ("ok" if is_reachable else "raised")


class _InFp32(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x):
        return x @ x


def test_cudas_stand_ins_work_in_a_frame_that_dynamo_gave_up(device):
    def step(x):
        for _ in range(2):
            with torch.autocast("cuda", torch.bfloat16):
                torch._dynamo.graph_break()
                y = x @ x
        return y.dtype, y.is_cuda, torch.cuda.get_device_capability()[0] > 5

    assert torch.compile(step, backend="eager")(torch.eye(4, device=device)) == (torch.bfloat16, True, True)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_cudas_autocast_and_custom_fwd_apply(device, is_compiled):
    def both(x):
        with torch.autocast("cuda", torch.bfloat16):
            return x @ x, _InFp32.apply(x.bfloat16())

    results = (torch.compile(both, backend="aot_eager") if is_compiled else both)(torch.eye(4, device=device))
    assert [each.dtype for each in results] == [torch.bfloat16, torch.float32]
    assert not torch.is_autocast_enabled("cuda") and not torch.is_autocast_enabled("cpu")


@pytest.mark.long
@pytest.mark.skipif(torch.cuda.is_available(), reason="it is about the CPU emulation")
def test_a_build_of_torch_without_cuda_can_compile_a_product():
    script = """
import torch
vars(torch._C).pop("_cuda_getDevice", None)
from normlab.emulation import driver
driver.enable()
torch.compile(torch.nn.Linear(8, 8).bfloat16())(torch.randn(4, 8).bfloat16())
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
