from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from normlab import Case, Recipe
from normlab.core.cases import DTYPES
from normlab.judging import tensors
from normlab.judging.tally import DEFAULT_ATOL, DEFAULT_RTOL
from normlab.judging.tensors import checksum, spacing, torch_dtype
from normlab.subjects.norm.binding import bind
from normlab.subjects.norm.op import NormOp
from normlab.subjects.operands import copies, laid_out, layouts_for

seeded = settings(derandomize=True, max_examples=30, deadline=None, database=None)
any_case = st.builds(
    Case,
    st.just("torch"),
    dtype=st.sampled_from(list(DTYPES)),
    shape=st.tuples(st.integers(4, 20), st.integers(32, 90)),
    op=st.sampled_from(["layer_norm", "rms_norm"]),
    seed=st.integers(0, 1000),
)


def op_for(case):
    op = NormOp(bind(torch.nn.LayerNorm, case.but(op="layer_norm"), "cpu"), case, "cpu")
    return op, SimpleNamespace(**op.operands, **op.upstream)


def perfect(case):
    op, inputs = op_for(case)
    true = op.truth()
    return inputs, true, {name: value.to(inputs.x.dtype) for name, value in true.items()}


def judge(outputs, case):
    return op_for(case)[0].compare(outputs)


@seeded
@given(any_case)
def test_the_reference_agrees_with_autograd(case):
    inputs, true, _ = perfect(case)
    x, w, b = (tensor.double().requires_grad_() for tensor in (inputs.x, inputs.weight, inputs.bias))
    y = (
        F.layer_norm(x, w.shape, w, b, case.eps)
        if case.op == "layer_norm"
        else F.rms_norm(x, w.shape, w, case.eps) + b
    )
    expected = [y.detach(), *torch.autograd.grad(y, (x, w, b), inputs.dy.double())]
    torch.testing.assert_close(list(true.values()), expected, rtol=1e-11, atol=1e-11)


@seeded
@given(any_case)
def test_the_rounded_truth_scores_one(case):
    inputs, _, outputs = perfect(case)
    for figures in judge(outputs, case).values():
        assert (figures.verdict, figures.exact) == ("ok", figures.elements)
        assert figures.error_ratio == pytest.approx(1)
        assert sum(figures.distribution.spacings[12:]) == 0  # nothing reaches a whole spacing


@seeded
@given(any_case, st.integers(0, 10**6), st.sampled_from([1.0, torch.nan, torch.inf]))
def test_one_bad_element_is_wrong(case, place, damage):
    inputs, _, outputs = perfect(case)
    outputs["y"].view(-1)[place % case.elements] += damage
    assert {name: each.verdict for name, each in judge(outputs, case).items()} == {
        "y": "wrong",
        "dx": "ok",
        "dw": "ok",
        "db": "ok",
    }


@seeded
@given(any_case)
def test_the_figures_and_tolerances_are_the_real_ones(case):
    inputs, true, outputs = perfect(case)
    got = (outputs["y"] * 1.1 + 0.01).double()
    figures = judge({"y": got.to(inputs.x.dtype)}, case)["y"]
    error, rtol = (got - true["y"]).abs(), DEFAULT_RTOL[inputs.x.dtype]
    assert (figures.max_abs, figures.mean_abs) == pytest.approx((error.max().item(), error.mean().item()))
    assert figures.error_ratio == pytest.approx(
        (error.norm() / (outputs["y"].double() - true["y"]).norm()).item()
    )
    assert sum(figures.distribution.absolute) == error.count_nonzero()
    for factor, passes in ((1.001, True), (0.999, False)):
        assert torch.allclose(got, true["y"], rtol, figures.atol * factor) == passes
        assert torch.allclose(got, true["y"], figures.rtol * factor, DEFAULT_ATOL) == passes


def test_chunking_changes_no_figure(monkeypatch):
    case = Case("torch", shape=(50, 40))
    inputs, _, outputs = perfect(case)
    outputs = {name: tensor * 1.01 for name, tensor in outputs.items()}
    op, _ = op_for(case)
    whole = op.compare(outputs)
    monkeypatch.setattr(tensors, "CACHED_ELEMENTS", 280)
    for name, figures in op.compare(outputs).items():
        assert figures.error_ratio == pytest.approx(whole[name].error_ratio)
        torch.testing.assert_close(figures.distribution.tiles, whole[name].distribution.tiles)


def test_the_ratio_is_defined_where_rounding_is_exact():
    case = Case("torch", shape=(8, 1))  # y is the bias, and dx is 0
    inputs, _, outputs = perfect(case)
    assert judge(outputs, case)["y"].error_ratio == 1
    spoiled = judge({"y": outputs["y"] * 1.5}, case)["y"]
    assert spoiled.verdict == "wrong" and 50 < spoiled.error_ratio < 1000


def test_fp32_losing_digits_to_a_large_mean_is_no_fault():
    case = Case("torch", dtype="fp32", shape=(64, 768), input=Recipe(mean=10_000))
    _, inputs = op_for(case)
    figures = judge({"y": F.layer_norm(inputs.x, (768,), inputs.weight, inputs.bias)}, case)["y"]
    assert figures.verdict == "ok" and figures.error_ratio > 1000


@seeded
@given(st.sampled_from(list(DTYPES)), st.floats(0, 6e4))
def test_spacing_is_the_gap_to_the_next_number(dtype, value):
    number = torch.tensor(value).to(torch_dtype(dtype))
    assert (
        spacing(number.double(), number.dtype) == number.nextafter(number * 2 + 1).double() - number.double()
    )


def test_the_checksum_sees_a_swap():
    values = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    assert checksum(values) == checksum(values.clone()) != checksum(values.flip(0))


def test_where_the_truth_is_zero_there_is_no_ratio():
    case = Case("torch", shape=(8, 1))
    _, _, outputs = perfect(case)
    near, far = (judge({"dx": outputs["dx"] + error}, case)["dx"] for error in (1e-9, 1e3))
    assert (near.verdict, near.error_ratio, far.verdict, far.error_ratio) == ("ok", None, "wrong", None)
    assert near.max_abs == pytest.approx(1e-9, rel=0.01) and "the true value is 0" in far.detail


def test_a_wider_result_is_no_fault_and_a_narrower_one_is():
    case = Case("torch", dtype="fp16", shape=(8, 64))
    _, _, outputs = perfect(case)
    assert judge({"y": outputs["y"].float()}, case)["y"].verdict == "ok"
    assert "wrong dtype" in judge({"y": outputs["y"].bfloat16()}, case)["y"].detail


@seeded
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_a_layout_keeps_the_values_and_a_copy_keeps_the_layout(shape):
    dense = torch.randn(shape)
    for layout in layouts_for("x", dense):
        view = laid_out(dense, layout.split()[1])
        copy = copies({"x": view})["x"]
        assert torch.equal(view, dense) and torch.equal(copy, dense) and copy.data_ptr() != view.data_ptr()
        assert (
            (copy.stride(), copy.storage_offset())
            == (view.stride(), view.storage_offset())
            != (dense.stride(), 0)
        )
