"""RMSNorm and the fused adds against float64, and what every norm's bits do not depend on."""

import pytest
import torch
from gpu_builds import launches_of
from layernorm_checks import DTYPES, assert_rounded_once, assert_same_bits, error_ratio
from norms import ADD_LAYER_NORM, ADD_RMS_NORM, LAYER_NORM, NORMS, OTHER_NORMS, RMS_NORM

long, gpu = pytest.mark.long, pytest.mark.gpu
BF16, FP16, FP32 = DTYPES
NARROW_AND_WIDE = [96, pytest.param(24000, marks=long)]


def _on_a_gpu(*values):
    return [pytest.param(value, marks=gpu) for value in values]


@pytest.mark.parametrize("norm", OTHER_NORMS, ids=str)
@pytest.mark.parametrize(
    ("width", "dtype"),
    [(7, FP32), (768, BF16)]
    + [
        pytest.param(*each, marks=long)
        for each in [(1023, FP16), (12287, FP32), (24001, BF16), (40000, FP16)]
    ],
    ids=str,
)
def test_every_element_is_right(width, dtype, norm, device):
    norm.assert_accurate(norm.inputs(37 if width < 5000 else 5, width, dtype, device))


@pytest.mark.parametrize(("norm", "width"), [(RMS_NORM, 257), (ADD_RMS_NORM, 20481)], ids=str)
def test_ragged_rows(norm, width, device):
    norm.assert_accurate(norm.inputs(2, width, BF16, device))


@gpu
@pytest.mark.parametrize("norm", OTHER_NORMS, ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("width", [128, 1023, 4096, 5120, 12288, 16384, 32768, 50257, 65536, 73729])
def test_every_element_is_right_in_many_rows(width, dtype, norm):
    norm.assert_accurate(norm.inputs(1061, width, dtype, "cuda"))


@pytest.mark.parametrize("norm", OTHER_NORMS, ids=str)
@pytest.mark.parametrize("dtype", [BF16, *(pytest.param(each, marks=long) for each in (FP16, FP32))], ids=str)
def test_error_ratio(dtype, norm, device):
    inputs = norm.inputs(4096 if device == "cuda" else 128, 768, dtype, device)
    exact = norm.reference(inputs)
    for name, tensor in norm.results(inputs).items():
        limit = 1.01 if dtype != FP32 else 5 if name in ("dw", "db") else 3
        assert error_ratio(tensor, exact[name]) <= limit, name


@pytest.mark.parametrize("width", NARROW_AND_WIDE)
def test_the_offset_is_added_to_the_weight_in_fp32(width, device):
    gemma = RMS_NORM.using(weight_offset=1.0)
    inputs = gemma.inputs(5, width, BF16, device)
    inputs["weight"] *= 0.01  # of which 1 + weight would keep almost nothing in bf16
    gemma.assert_accurate(inputs)


@pytest.mark.parametrize("width", NARROW_AND_WIDE)
@pytest.mark.parametrize(
    ("norm", "residual"),
    [(ADD_RMS_NORM.using(fp32_sum=True), BF16), (ADD_RMS_NORM, FP32), (ADD_LAYER_NORM, FP32)],
    ids=str,
)
def test_a_sum_in_fp32(norm, residual, width, device):
    actual = norm.assert_accurate(norm.inputs(5, width, BF16, device, residual=residual, dsum=FP32))
    assert [actual[name].dtype for name in ("y", "sum", "dx", "dresidual")] == [BF16, FP32, BF16, residual]


@pytest.mark.parametrize(("dtype", "weight"), [(BF16, FP32), (FP32, BF16), (BF16, None)], ids=str)
def test_rms_norm_takes_a_weight_of_any_dtype_or_none(dtype, weight, device):
    inputs = RMS_NORM.inputs(5, 96, dtype, device, weight=weight or dtype)
    if weight is None:
        del inputs["weight"]
    assert RMS_NORM.assert_accurate(inputs)["y"].dtype == dtype


@pytest.mark.parametrize("width", NARROW_AND_WIDE)
@pytest.mark.parametrize("residual", [BF16, FP32], ids=str)
def test_freezing_an_operand_leaves_the_other_gradients_unchanged(residual, width, device):
    inputs = ADD_RMS_NORM.inputs(3, width, BF16, device, residual=residual, dsum=residual)
    expected = ADD_RMS_NORM.results(inputs)
    for frozen in [("x",), ("residual", "weight"), ("x", "residual")]:
        actual = ADD_RMS_NORM.results(inputs, frozen=frozen)
        assert len(actual) == len(expected) - len(frozen)
        assert_same_bits(actual, {name: expected[name] for name in actual})


@pytest.mark.parametrize("norm", [RMS_NORM, pytest.param(ADD_LAYER_NORM, marks=long)], ids=str)
@pytest.mark.parametrize("width", [96, pytest.param(257, marks=long), *_on_a_gpu(4096, 16384, 50257)])
def test_a_rows_bits_do_not_depend_on_the_number_of_rows(width, norm, device):
    inputs = norm.inputs(3000 if device == "cuda" else 140, width, FP32, device)
    whole = norm.results(inputs)
    # Only a ragged row's place in the batch, modulo its vector's length, decides the order of its sums.
    for rows in (slice(0, 1), slice(132, 139) if width % 4 else slice(133, 139)):
        part = norm.results({name: each[rows] if each.ndim == 2 else each for name, each in inputs.items()})
        by_rows = [name for name in part if name not in ("dw", "db")]
        assert_same_bits(
            {name: part[name] for name in by_rows}, {name: whole[name][rows] for name in by_rows}
        )


@gpu
@pytest.mark.parametrize("norm", [NORMS[0], ADD_RMS_NORM], ids=str)
@pytest.mark.parametrize(
    "width", [24, 96, 384, 1001, 1024, 1280, 4096, 4097, 5376, 12288, 16384, 24001, 32768]
)
@pytest.mark.parametrize("other_dtypes", [{}, {"weight": FP32, "bias": FP32}], ids=["bf16", "mixed"])
def test_the_kernels_for_few_rows_give_the_bits_of_those_for_many(other_dtypes, width, norm):
    inputs = norm.inputs(2**22 // width + 600, width, BF16, "cuda", **other_dtypes)
    whole = norm.results(inputs)
    part = norm.assert_accurate({name: each[:7] if each.ndim == 2 else each for name, each in inputs.items()})
    assert_same_bits({"y": part["y"], "dx": part["dx"]}, {"y": whole["y"][:7], "dx": whole["dx"][:7]})


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter
@pytest.mark.parametrize("width", [24, pytest.param(24001, marks=long)])
def test_a_bad_row_does_not_spoil_its_neighbours(width, device):
    inputs = ADD_RMS_NORM.inputs(3, width, BF16, device)
    clean = ADD_RMS_NORM.results(inputs)
    for name in ("residual", "dy", "dsum"):
        inputs[name][1].view(torch.int16).fill_(-1)  # a NaN with the bits of an empty mailbox
    spoiled = ADD_RMS_NORM.results(inputs)
    for name in ("y", "sum", "dx"):
        assert spoiled[name][1].isnan().all() and torch.equal(spoiled[name][::2], clean[name][::2])


# Views of a fused QKV tensor, [batch, tokens, 3 * heads, width].
READ_IN_PLACE = {
    "heads of k": lambda qkv: qkv[:, :, 2:4],
    "one head": lambda qkv: qkv[:, :, 1],
    "all tokens but the last": lambda qkv: qkv[:, :-1],
    "heads before tokens": lambda qkv: qkv[0].transpose(0, 1),
    "a repeated row": lambda qkv: qkv[0, 0, 0].expand(5, -1),
}
COPIED = {
    "three levels of rows": lambda qkv: qkv[:, :-1, :2],
    "an unaligned start": lambda qkv: qkv[..., 1:9],
    "a ragged width": lambda qkv: qkv[..., :-1],
    "an unaligned stride": lambda qkv: qkv.flatten().as_strided((3, 16), (20, 1)),
    "every other column": lambda qkv: qkv[..., ::2],
}


def _view_of_qkv(norm, view, width, device):
    x = (READ_IN_PLACE | COPIED)[view](torch.randn(2, 3, 6, width, device=device, dtype=BF16))
    inputs = norm.inputs(x[..., 0].numel(), x.shape[-1], BF16, device)
    return {name: each.view(x.shape) if each.ndim == 2 else each for name, each in inputs.items()} | {"x": x}


@pytest.mark.parametrize(
    ("norm", "view", "width"),
    [(RMS_NORM, view, 32) for view in READ_IN_PLACE | COPIED]
    + [(norm, "heads of k", 128) for norm in (LAYER_NORM, ADD_RMS_NORM)]
    + [pytest.param(norm, "one head", 24000, marks=long) for norm in (LAYER_NORM, ADD_RMS_NORM)]
    + [pytest.param(norm, "heads of k", width, marks=gpu) for norm in NORMS for width in (4096, 65536)],
    ids=str,
)
def test_strided_rows_give_the_bits_of_contiguous_ones(norm, view, width, device):
    inputs = _view_of_qkv(norm, view, width, device)
    assert_same_bits(norm.results(inputs), norm.results(inputs | {"x": inputs["x"].contiguous()}))


@pytest.mark.parametrize("view", READ_IN_PLACE | COPIED)
def test_both_passes_read_strided_rows_where_they_lie(view):
    inputs = _view_of_qkv(RMS_NORM, view, 32, "cpu")
    forward, backward, _ = launches_of(lambda: RMS_NORM.results(inputs), "sm_90")
    for launch in (forward, backward):
        assert (launch.named["X"].data_ptr() == inputs["x"].data_ptr()) == (view in READ_IN_PLACE)


@gpu
@pytest.mark.parametrize("norm", [RMS_NORM, ADD_RMS_NORM], ids=str)
@pytest.mark.whole_gpu
def test_strided_rows_more_than_two_to_the_31_elements_apart(norm):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GB of free GPU memory")
    inputs = norm.inputs(3, 4096, BF16, "cuda")
    far_apart = torch.empty(2**32 + 4096, dtype=BF16, device="cuda").as_strided((3, 4096), (2**31, 1))
    assert_rounded_once(norm.results(inputs | {"x": far_apart.copy_(inputs["x"])}), norm.reference(inputs))
