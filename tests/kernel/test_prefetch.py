"""The settings that prefetch on an H100: when they apply, and that they change no result."""

import pytest
import torch
from gpu_builds import GPUS, launches_of, launches_of_training
from layernorm_checks import assert_same_bits
from norms import ADD_RMS_NORM, LAYER_NORM, RMS_NORM

from triton_layernorm import h100
from triton_layernorm.cooperation import SWITCH

BF16 = torch.bfloat16
TIMED = [
    (norm, width)
    for norm in (LAYER_NORM, RMS_NORM, ADD_RMS_NORM)
    for width in h100.SETTINGS[norm.centred, norm.adds]
]


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    monkeypatch.setenv(SWITCH, "1")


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


def test_programs_prefetch_for_each_other_only_as_that_was_timed(monkeypatch):
    inputs = RMS_NORM.inputs(4096, 1024, BF16, "cpu")
    whole, strided = _backward(inputs), _backward(inputs | {"x": _strided(inputs["x"])})
    assert whole.named["turn"] and not strided.constants["AHEAD"]
    assert strided.programs == whole.programs  # which decide the order of dw's sum
    assert not _backward(inputs, frozen=["weight"]).named["turn"]
    assert not _backward(RMS_NORM.inputs(16, 1024, BF16, "cpu")).named["turn"]
    monkeypatch.setenv(SWITCH, "0")
    assert not _backward(inputs).named["turn"]


@pytest.mark.gpu
@pytest.mark.parametrize(("norm", "width"), TIMED, ids=str)
def test_each_setting_is_right_and_gives_the_bits_of_no_prefetch(norm, width):
    inputs = norm.inputs(2**23 // width + 5, width, BF16, "cuda")
    prefetched = norm.assert_accurate(inputs)
    assert_same_bits(norm.results(inputs | {"x": _strided(inputs["x"])}), prefetched)
