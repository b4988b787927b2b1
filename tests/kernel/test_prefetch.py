"""The settings that prefetch on an H100: when they apply, and that they change no result."""

import pytest
import torch
from gpu_builds import GPUS, launches_of, launches_of_training
from layernorm_checks import assert_same_bits
from norms import LAYER_NORM, RMS_NORM

BF16 = torch.bfloat16


def _backward(inputs, **options):
    return launches_of(lambda: RMS_NORM.results(inputs, **options), "sm_90")[1]


def _strided(x):
    return x.new_empty(len(x), x.shape[1] + 8)[:, :-8].copy_(x)


@pytest.mark.parametrize("gpu", GPUS)
def test_no_other_gpu_prefetches(gpu):
    for width in (4096, 65536):
        asks = [each.constants.get("AHEAD") for each in launches_of_training(LAYER_NORM, width, BF16, gpu)]
        assert any(asks) == (gpu == "sm_90")


@pytest.mark.parametrize("width", [768, 50257])
def test_the_instruction_is_built(width):
    backward = launches_of_training(LAYER_NORM, width, BF16, "sm_90")[-2]
    assert backward.build().asm["ptx"].count("prefetch.L2") == 2


def test_only_contiguous_rows_are_prefetched():
    inputs = RMS_NORM.inputs(4096, 1024, BF16, "cpu")
    whole, strided = _backward(inputs), _backward(inputs | {"x": _strided(inputs["x"])})
    assert whole.constants["AHEAD"] and not strided.constants["AHEAD"]
    assert strided.programs == whole.programs  # which decide the order of dw's sum


@pytest.mark.gpu
@pytest.mark.parametrize("norm", [LAYER_NORM, RMS_NORM], ids=str)
@pytest.mark.parametrize("width", [128, 896, 2560, 3072, 4096, 5376, 8192, 16384, 32768])
def test_a_prefetch_changes_no_bit(norm, width):
    inputs = norm.inputs(2**23 // width + 5, width, BF16, "cuda")
    prefetched = norm.assert_accurate(inputs)
    assert_same_bits(norm.results(inputs | {"x": _strided(inputs["x"])}), prefetched)
