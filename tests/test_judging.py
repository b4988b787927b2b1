"""What `check` makes of the comparison: whole results, notes, missing verdicts, blame and size."""

import collections
import dataclasses
import json
import os
import time
import types

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import normlab
from helpers import AS_GIVEN, cli, kinds
from normlab import UsageError
from normlab.core.targets import live_folder

pytestmark = pytest.mark.any_device
X = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))


def check(kernel, reference, example=(X,), **options):
    return normlab.check(kernel, reference=reference, example=example, modes="eager", **AS_GIVEN | options)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


HOLDERS = {
    "slots": Slotted,
    "namespace": lambda value: types.SimpleNamespace(inner={"deep": [value]}),
    "deque": lambda value: collections.deque([None, value]),
    "number": lambda value: value.sum().item(),
    "array": lambda value: value.detach().cpu().numpy(),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_part_is_judged_whatever_holds_it(hold):
    def reference(x):
        return x + 1, hold(x.exp())

    check(reference, reference, backward=False).assert_ok()
    assert check(lambda x: (x + 1, hold(x.exp() * 1.01)), reference, backward=False).faults


@pytest.mark.parametrize(
    "result", [lambda x: (None, x + 1), lambda x: (x + 1, x[:2], None), lambda x: (x + 1, x, "b")]
)
def test_a_misplaced_or_misshapen_part_is_a_fault(result):
    expected = {2: lambda x: (x + 1, None), 3: lambda x: (x + 1, x * 1, None)}[len(result(X))]
    assert check(result, expected, backward=False).faults


def test_a_part_that_cannot_be_judged_is_a_gap():
    def function(x):
        return x + 1, object()

    assert "result[1] is a object, which can't be judged." in check(function, function, backward=False).gaps


def test_complex_results_and_gradients_are_judged():
    example = (torch.complex(X, X.flip(0)),)
    results = check(lambda x: torch.fft.ifft(x), lambda x: torch.fft.ifft(x), example)
    assert not results.findings and results.one().tensors["x.grad"].verdict == "ok"
    assert check(lambda x: torch.fft.ifft(x).conj(), lambda x: torch.fft.ifft(x), example).faults


def cut_short(x):
    return (x.float().exp().contiguous().view(torch.int32) >> 16 << 16).view(torch.float32).bfloat16()


@pytest.mark.parametrize(
    ("kernel", "note"), [(lambda x: x.float().exp(), "other-dtype"), (cut_short, "biased")]
)
def test_a_note(kernel, note):
    results = check(kernel, lambda x: x.exp(), (X.bfloat16(),), backward=False)
    assert [each.kind for each in results.findings] == [note] and not results.faults


def drowned(x):
    return (x + 1e7) - 1e7


def example(device):
    return (torch.randn(8, 64, device=device),)


def test_no_verdict_is_no_pass(tmp_path, capsys):
    code = f"{__file__}:drowned", "--reference", f"{__file__}:drowned", "--example", f"{__file__}:example"
    options = "--modes", "eager", "--forward-only"
    assert cli("check", *code, *options) == 2 and "has no verdict" in capsys.readouterr().out
    assert cli("check", *code, *options, "--no-strict") == 0
    with pytest.raises(AssertionError, match="no certain value|rounding is so large"):
        check(drowned, drowned, backward=False).assert_ok()
    assert (
        cli(
            "check",
            "torch.nn.functional:silu",
            "--reference",
            "torch.nn.functional:silu",
            *code[3:],
            *options,
            "--json",
            tmp_path / "a.json",
        )
        == 0
    )
    (row,) = json.loads((tmp_path / "a.json").read_text())["measurements"]
    assert 1e-7 < row["sensitivity"] < 1e-5 and row["excused"] == 0


@triton.jit
def _double(X, Y, COUNT: tl.constexpr):
    tl.store(Y + tl.arange(0, COUNT), 3 * tl.load(X + tl.arange(0, COUNT)))


def behind_a_fallback(x):
    if x.numel() != 2:
        return 2 * x
    y = torch.empty_like(x)
    _double[(1,)](x, y, 2)
    return y


def test_a_kernel_that_never_ran_has_no_verdict():
    results = check(behind_a_fallback, lambda x: 2 * x, backward=False)
    assert not results.faults and results.one().first.verdict == "skipped"
    with pytest.raises(AssertionError, match="never launched _double"):
        results.assert_ok()


@pytest.mark.long
@pytest.mark.parametrize("role", ["reference", "example"])
@pytest.mark.parametrize("failure", [lambda _: time.sleep(600), lambda _: os._exit(3)], ids=["hangs", "dies"])
def test_a_reference_or_example_that_hangs_or_dies_is_the_cause(role, failure):
    code = {"reference": lambda x: x + 1, "example": (X,), role: failure}
    with pytest.raises(UsageError, match=f"^the {role} [^\\n]*$"):
        check(lambda x: x + 1, **code, timeout=5)


def test_a_small_view_travels_without_its_storage(run_script):
    view = torch.empty(2**12, 2**16)[:, 8:24].normal_()  # of a gigabyte

    def wrong(x):
        assert x.stride() == (2**16, 1) or x.is_contiguous()
        return x + 2

    results = check(wrong, lambda x: x + 1, (view,), backward=False)
    assert kinds(results) == ["unexplained"]
    folder = live_folder(results.one().case.example)
    assert sum(file.stat().st_size for file in os.scandir(os.path.dirname(folder))) < 2**27


def test_an_example_past_the_limit_is_refused_before_it_is_copied():
    with pytest.raises(
        UsageError, match=r"too large: judging it takes \d+ GB or more, and the limit on this"
    ):
        check(
            lambda x: x + 1,
            lambda x: x + 1,
            lambda device: (torch.ones(1, device=device).expand(2**20, 2**16),),
        )


@triton.jit
def _multiply(A, B, C, DEPTH: tl.constexpr, STEP: tl.constexpr):
    rows, inner = tl.arange(0, 64), tl.arange(0, STEP)
    total = tl.zeros([64, 64], tl.float32)
    for start in range(0, DEPTH, STEP):
        left = tl.load(A + rows[:, None] * DEPTH + start + inner)
        total = tl.dot(left, tl.load(B + rows * DEPTH + start + inner[:, None]), total)
    tl.store(C + rows[:, None] * 64 + rows, total)


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [128, 4096])
@pytest.mark.parametrize(
    ("dtype", "note"), [(torch.float8_e4m3fn, "fp8-accumulator"), (torch.float32, "tf32")]
)
def test_tensor_cores_are_sound_and_hide_no_lost_step(dtype, note, depth):
    def product(a, b):
        result = a.new_empty(64, 64, dtype=torch.float32)
        _multiply[(1,)](a.clone(memory_format=torch.contiguous_format), b.contiguous(), result, depth, 64)
        return result

    def reference(a, b):
        return a.float() @ b.float().T

    example = tuple(torch.randn(64, depth).to(dtype) for _ in range(2))
    results = check(product, reference, example, backward=False)
    results.assert_ok()
    assert note in [each.kind for each in results.findings]
    assert check(product, lambda a, b: reference(a[:, 32:], b[:, 32:]), example, backward=False).faults


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_the_head_of_llama_3_is_judged():
    def head(device):
        shapes = (256, 4096), (128256, 4096)
        return tuple(torch.randn(shape, device=device, dtype=torch.bfloat16) / 8 for shape in shapes)

    if torch.cuda.mem_get_info()[1] < 75e9:
        pytest.skip("needs 80 GB")
    results = check(lambda x, weight: F.linear(x, weight), lambda x, weight: x @ weight.T, head)
    results.assert_ok()
    assert results.one().tensors["weight.grad"].sensitivity < 0.02
