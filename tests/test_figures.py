import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from normlab.measure import inputs as input_module

from normlab import Case, Recipe
from normlab.compare.tally import DEFAULT_ATOL, DEFAULT_RTOL, spacing
from normlab.core.cases import DTYPES
from normlab.ops.norm.comparing import checksum, judge, rows_of
from normlab.ops.norm.formula import reference
from normlab.ops.norm.inputs import copies, make_inputs, torch_dtype

seeded = settings(derandomize=True, max_examples=30, deadline=None, database=None)
any_case = st.builds(
    Case,
    st.just("torch"),
    dtype=st.sampled_from(list(DTYPES)),
    shape=st.tuples(st.integers(4, 20), st.integers(32, 90)),
    op=st.sampled_from(["layer_norm", "rms_norm"]),
    seed=st.integers(0, 1000),
)


def perfect(case):
    inputs = make_inputs(case, "cpu")
    true = {
        name: each.value
        for name, each in reference(rows_of(inputs, slice(None), torch.float64), case).items()
    }
    return inputs, true, {name: value.to(inputs.x.dtype) for name, value in true.items()}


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
    for figures in judge(outputs, inputs, case).values():
        assert (figures.verdict, figures.exact) == ("ok", figures.elements)
        assert figures.error_ratio == pytest.approx(1)
        assert sum(figures.distribution.spacings[12:]) == 0  # nothing reaches a whole spacing


@seeded
@given(any_case, st.integers(0, 10**6), st.sampled_from([1.0, torch.nan, torch.inf]))
def test_one_bad_element_is_wrong(case, place, damage):
    inputs, _, outputs = perfect(case)
    outputs["y"].view(-1)[place % case.elements] += damage
    assert {name: each.verdict for name, each in judge(outputs, inputs, case).items()} == {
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
    figures = judge({"y": got.to(inputs.x.dtype)}, inputs, case)["y"]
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
    whole = judge(outputs, inputs, case)
    monkeypatch.setattr(input_module, "CHUNK_ELEMENTS", 280)
    for name, figures in judge(outputs, inputs, case).items():
        assert figures.error_ratio == pytest.approx(whole[name].error_ratio)
        torch.testing.assert_close(figures.distribution.tiles, whole[name].distribution.tiles)


def test_the_ratio_is_defined_where_rounding_is_exact():
    case = Case("torch", shape=(8, 1))  # y is the bias, and dx is 0
    inputs, _, outputs = perfect(case)
    assert judge(outputs, inputs, case)["y"].error_ratio == 1
    spoiled = judge({"y": outputs["y"] * 1.5}, inputs, case)["y"]
    assert spoiled.verdict == "wrong" and 50 < spoiled.error_ratio < 1000


def test_fp32_losing_digits_to_a_large_mean_is_no_fault():
    case = Case("torch", dtype="fp32", shape=(64, 768), input=Recipe(mean=10_000))
    inputs = make_inputs(case, "cpu")
    figures = judge({"y": F.layer_norm(inputs.x, (768,), inputs.weight, inputs.bias)}, inputs, case)["y"]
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


@pytest.mark.parametrize("layout", ["x transposed", "x sliced", "x stepped", "weight stepped", "dy expanded"])
def test_a_layout_keeps_the_values(layout):
    inputs = make_inputs(Case("torch", shape=(8, 64), input=Recipe(layout=layout)), "cpu")
    view, dense = (getattr(each, layout.split()[0]) for each in (copies(inputs, layout), inputs))
    assert torch.equal(view, dense) and not view.is_contiguous()
