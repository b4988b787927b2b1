"""The kernels against float64."""

import pytest
import torch
from layernorm_checks import (
    DTYPES,
    assert_accurate,
    assert_rounded_once,
    error_ratio,
    ours,
    random_inputs,
    reference,
    results,
    torchs,
)
from norms import LAYER_NORM

# Each side of the points where the kernel or its way of loading changes, and odd widths in every kernel.
HELD_WIDTHS = [1, 7, 24, 128, 129, 768, 770, 1000, 1023, 1600, 4097, 5120, 12288]
WIDE_WIDTHS = [12287, 20480, 20481, 32768, pytest.param(50257, marks=pytest.mark.gpu), 65536]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", HELD_WIDTHS + WIDE_WIDTHS)
def test_every_element_is_right(width, dtype, device):
    rows = 1061 if device == "cuda" else 37 if width <= 5120 else 5
    inputs = random_inputs(rows, width, dtype, device)
    assert_accurate(results(ours, inputs), inputs)


@pytest.mark.parametrize("width", [768, 1023, 24000, 24001])
@pytest.mark.parametrize("rows", [1, 2, 9])
def test_fewer_rows_than_a_tile_or_a_grid(rows, width, device):
    inputs = random_inputs(rows, width, torch.bfloat16, device)
    assert_accurate(results(ours, inputs), inputs)


@pytest.mark.parametrize("absent", [(), ("weight",), ("weight", "bias")], ids=str)
def test_a_wide_ragged_row_is_right_at_every_alignment(absent, device):
    inputs = LAYER_NORM.inputs(9, 24575, torch.bfloat16, device)  # its body can end at its last chunk's end
    inputs["x"][:, :7] += 50
    inputs["x"][:, -7:] -= 30  # the loose ends now weigh on the statistics
    inputs = {name: tensor for name, tensor in inputs.items() if name not in absent}
    (y,) = LAYER_NORM.call(inputs["x"], inputs.get("weight"), inputs.get("bias"))
    assert_rounded_once({"y": y}, LAYER_NORM.reference(inputs))


@pytest.mark.parametrize("width", [24, 257])
def test_programs_that_walk_many_tiles(width, device):
    inputs = random_inputs(100_003 if device == "cuda" else 601, width, torch.bfloat16, device)
    assert_accurate(results(ours, inputs), inputs)


@pytest.mark.parametrize("width", [262144, pytest.param(1_200_000, marks=pytest.mark.gpu)])
def test_very_wide_rows(width, device):
    inputs = random_inputs(11 if device == "cuda" else 2, width, torch.bfloat16, device)
    assert_accurate(results(ours, inputs), inputs)


@pytest.mark.parametrize("mean", [0, 100, 10_000])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_error_ratio_holds_at_any_mean(dtype, mean, device):
    inputs = random_inputs(4096 if device == "cuda" else 128, 768, dtype, device, mean=mean)
    exact = reference(inputs)
    for name, tensor in results(ours, inputs).items():
        limit = 1.01 if dtype != torch.float32 else 3 if name in ("y", "dx") else 5
        assert error_ratio(tensor, exact[name]) <= limit, name


@pytest.mark.parametrize("trend", [0, 1000])
def test_wide_rows_keep_their_digits_with_a_large_mean_or_a_trend(trend, device):
    inputs = random_inputs(8, 131072, torch.float32, device, mean=10_000)
    inputs.x.add_(torch.linspace(0, trend, inputs.x.shape[1], device=device))
    assert error_ratio(ours(*inputs[:3]), reference(inputs)["y"]) <= 3


@pytest.mark.gpu
@pytest.mark.parametrize("size", [100, 10_000])
@pytest.mark.parametrize("column", [0, 1, 383, 767])
def test_an_outlier_costs_no_more_than_it_costs_torch(column, size):
    # One column holds nearly all of dw's error, so a single draw would compare two random numbers.
    squared_errors = {ours: torch.zeros(4), torchs: torch.zeros(4)}
    for seed in range(32):
        inputs = random_inputs(4096, 768, torch.float32, "cuda", seed=seed)
        inputs.x[:, column] += size
        exact = reference(inputs)
        for call, total in squared_errors.items():
            errors = [(tensor - exact[name]).square().sum() for name, tensor in results(call, inputs).items()]
            total += torch.stack(errors).cpu()
    assert (squared_errors[ours] <= squared_errors[torchs]).all(), squared_errors


@pytest.mark.parametrize("scale", [1e-20, 1e15])
def test_tiny_and_huge_inputs(scale, device):
    inputs = random_inputs(9, 768, torch.float32, device)
    inputs.x.mul_(scale)
    assert_accurate(results(ours, inputs), inputs)


@pytest.mark.parametrize("width", [768, 24000])
def test_a_constant_row_gives_the_bias(width, device):
    x, weight, bias, _ = random_inputs(2, width, torch.float32, device)
    torch.testing.assert_close(ours(x.fill_(1234.567), weight, bias), bias.expand_as(x), rtol=0, atol=1e-6)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter
@pytest.mark.parametrize("width", [24, 1023, 24000, 24001])
@pytest.mark.parametrize("bits", [0x7F80, -1], ids=["infinity", "NaN with the mailbox's empty bits"])
def test_a_bad_row_does_not_spoil_its_neighbours(bits, width, device):
    inputs = random_inputs(3, width, torch.bfloat16, device)
    clean = results(ours, inputs)
    inputs.x[1].view(torch.int16).fill_(bits)
    inputs.dy[1].view(torch.int16).fill_(bits)
    spoiled = results(ours, inputs)
    for name in ("y", "dx"):
        assert spoiled[name][1].isnan().all()
        assert torch.equal(spoiled[name][::2], clean[name][::2])


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1023, 24000])
@pytest.mark.whole_gpu
def test_more_than_two_to_the_31_elements(width):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GB of free GPU memory")
    # Only the last rows have a gradient, so a small reference covers dw and db too.
    last = random_inputs(64, width, torch.bfloat16, "cuda")
    x = torch.randn(2**31 // width + 128, width, dtype=torch.bfloat16, device="cuda")
    dy = torch.zeros_like(x)
    x[-64:], dy[-64:] = last.x, last.dy
    leaves = [tensor.requires_grad_() for tensor in (x, last.weight.clone(), last.bias.clone())]
    y = ours(*leaves)
    dx, dw, db = torch.autograd.grad(y, leaves, dy)
    assert_accurate({"y": y[-64:].detach(), "dx": dx[-64:], "dw": dw, "db": db}, last)
    del x, y, dx, dy, leaves
    torch.cuda.empty_cache()
