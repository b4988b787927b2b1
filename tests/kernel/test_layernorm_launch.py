"""The tuning rules, and how kernels reach the GPU."""

from contextlib import contextmanager

import pytest
import torch
from layernorm_checks import assert_same_bits, ours, random_inputs, results
from triton import knobs

from triton_layernorm import functional, launch, tuning

H100 = tuning.Hardware(processors=132, shared_bytes=227 * 1024, nvidia=True)
SMALL_GPU = tuning.Hardware(processors=40, shared_bytes=64 * 1024, nvidia=True)
WIDTHS = [*range(1, 1100), *range(1100, 70000, 97), 12287, 18431, *(2**power for power in range(12, 22))]


def _forward(width, element_bytes, hardware):
    return tuning.forward_tiling(width, element_bytes, element_bytes, hardware)


def _forward_with_fp32_parameters(width, element_bytes, hardware):
    return tuning.forward_tiling(width, element_bytes, 4, hardware)


def _is_power_of_two(number):
    return number > 0 and number & (number - 1) == 0


@pytest.mark.parametrize(
    "hardware", [H100, SMALL_GPU, tuning.INTERPRETER], ids=["H100", "small", "interpreter"]
)
@pytest.mark.parametrize("element_bytes", [2, 4])
@pytest.mark.parametrize("rule", [_forward, _forward_with_fp32_parameters, tuning.backward_tiling])
def test_every_width_gets_a_tiling_that_covers_it_and_fits(rule, element_bytes, hardware):
    for width in WIDTHS:
        tiling = rule(width, element_bytes, hardware)
        span = tiling.block * tiling.chunks
        lead = 0 if tiling.run else tiling.align - 1  # the wide forward keeps a row's ends apart
        assert span * (tiling.slices - 1) < width <= span * tiling.slices - lead, width
        assert all(map(_is_power_of_two, (tiling.rows, tiling.block, tiling.warps))), width
        assert tiling.warps <= 32 and tiling.stages >= 1, width
        assert (tiling.stages - 1) * 2 * tiling.rows * span * element_bytes < hardware.shared_bytes, width


@contextmanager
def _setting(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@pytest.fixture
def forget_plans():
    functional.forget_plans()
    yield functional.forget_plans
    functional.forget_plans()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("frozen", "kernels"),
    [((), ["forward", "backward", "finish"]), (("dw", "db"), ["forward", "backward"])],
)
def test_a_launch_hook_sees_every_launch_and_no_needless_one(frozen, kernels):
    inputs = random_inputs(900, 768, torch.bfloat16, "cuda")
    results(ours, inputs, frozen)
    seen = []
    with _setting(knobs.runtime, "launch_enter_hook", lambda metadata: seen.append(metadata.get()["name"])):
        results(ours, inputs, frozen)
    assert seen == [f"layer_norm_{kernel}" for kernel in kernels]


@pytest.mark.gpu
@pytest.mark.parametrize("width", [768, 16384, 40000])
def test_the_row_count_causes_no_compiling(width, forget_plans):
    results(ours, random_inputs(7, width, torch.bfloat16, "cuda"))
    compiled = []
    with _setting(knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"])):
        for rows in (1, 16, 4096):
            forget_plans()  # so that Triton chooses the specialisation afresh
            results(ours, random_inputs(rows, width, torch.bfloat16, "cuda"))
        assert not compiled
        results(ours, random_inputs(7, width + 8, torch.bfloat16, "cuda"))
    assert compiled


@pytest.mark.gpu
@pytest.mark.parametrize("width", [768, 40000])
@pytest.mark.parametrize("c_launcher", {False, launch._KNOWS_C_LAUNCHER})
def test_relaunching_repeats_the_first_launch(c_launcher, width, forget_plans):
    inputs, other = (random_inputs(2000, width, torch.bfloat16, "cuda", seed=seed) for seed in (0, 1))
    with _setting(launch, "_KNOWS_C_LAUNCHER", c_launcher):
        first = results(ours, inputs)
        for _ in range(20):
            results(ours, other)  # or a launch that did nothing would find the right answer in reused memory
            assert_same_bits(results(ours, inputs), first)


@pytest.mark.gpu
def test_wide_backward_passes_on_two_streams_do_not_block_each_other():
    inputs = random_inputs(2000, 40000, torch.bfloat16, "cuda")
    expected = results(ours, inputs)
    torch.cuda.synchronize()
    outcomes = []
    for stream in [torch.cuda.Stream(), torch.cuda.Stream(priority=-1)] * 4:
        with torch.cuda.stream(stream):
            outcomes.append(results(ours, inputs))
    torch.cuda.synchronize()
    for outcome in outcomes:
        assert_same_bits(outcome, expected)


@pytest.mark.gpu
def test_kernels_run_on_the_current_stream():
    inputs = random_inputs(512, 768, torch.bfloat16, "cuda")
    expected = results(ours, inputs)
    late = inputs._replace(x=torch.zeros_like(inputs.x))
    stream = torch.cuda.Stream()
    for _ in range(2):  # the first pass allocates, which would wait for the GPU
        late.x.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
            late.x.copy_(inputs.x)
            actual = results(ours, late)
        torch.cuda.synchronize()
        assert_same_bits(actual, expected)
        del actual


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_the_tensors_device():
    inputs = random_inputs(512, 768, torch.bfloat16, "cuda:1")
    with torch.cuda.device(1):
        expected = results(ours, inputs)
    with torch.cuda.device(0):
        assert_same_bits(results(ours, inputs), expected)
