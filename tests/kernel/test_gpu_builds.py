"""The kernels build for six GPUs, and ask none for more threads or shared memory than it has.

A build takes about a second, so the GPUs and the ops take turns at the tuning's boundaries. With
NORMLAB_ALL_BUILDS=1 the sweep builds every combination.
"""

import os
from dataclasses import replace
from functools import cache

import pytest
import torch
from gpu_builds import GPUS, MOST_THREADS, launches_of_training, threads
from norms import ADD_LAYER_NORM, ADD_RMS_NORM, LAYER_NORM, NORMS, RMS_NORM

from triton_layernorm import tuning

BF16, FP32 = torch.bfloat16, torch.float32
ALIGNED = [*range(8, 33000, 8), *range(33792, 140_000, 1024)]
WIDTHS = [width - ragged for width in ALIGNED for ragged in (1, 0)]
EVERYTHING = os.environ.get("NORMLAB_ALL_BUILDS") == "1"


def _assert_fits(gpu, norm, direction, width, dtype, **other_dtypes):
    launches = [
        each
        for is_small in (False, True)
        for each in launches_of_training(norm, width, dtype, gpu, is_small, **other_dtypes)
    ]
    chosen = [launch for launch in launches if launch.name.startswith(direction)]
    assert chosen
    for launch in chosen:
        built, where = launch.build(), f"{norm} {launch.name} at {width} in {dtype}"
        assert threads(built) <= MOST_THREADS, where
        assert built.metadata.shared <= GPUS[gpu].hardware.shared_bytes, where


@cache
def _boundaries(hardware, direction, element_bytes, adds=False):
    """For each kind of tiling, the widest of the rows with most chunks, which is the one that needs most."""
    widest = {}
    for width in WIDTHS:
        if direction == "forward":
            tiling = tuning.forward_tiling(width, element_bytes, element_bytes, hardware)
        else:
            tiling = tuning.backward_tiling(width, element_bytes, hardware, 3 if adds else 2)
        kind = replace(tiling, chunks=0, slices=min(tiling.slices, 2))
        widest[kind] = max(widest.get(kind, (0, 0)), (tiling.chunks, width))
    return sorted(width for _, width in widest.values())


def test_a_ragged_tail_fits_in_a_small_shared_memory():
    _assert_fits("sm_86", LAYER_NORM, "backward", 8191, FP32)


def test_a_wide_forward_fits_amds_threads():
    _assert_fits("gfx942", LAYER_NORM, "forward", 32768, BF16)


@pytest.mark.sweep
@pytest.mark.parametrize("gpu", GPUS)
def test_the_last_step_of_backward_fits(gpu):
    _assert_fits(gpu, LAYER_NORM, "finish", 768, BF16)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("gpu", GPUS)
def test_every_boundary_of_the_tuning_fits(gpu, direction, dtype):
    hardware = GPUS[gpu if EVERYTHING else "sm_90"].hardware
    for turn, norm in enumerate(NORMS):
        widths = _boundaries(hardware, direction, dtype.itemsize, norm.adds and EVERYTHING)
        own_turns = widths[list(GPUS).index(gpu) :: len(GPUS)][turn :: len(NORMS)]
        for width in widths if EVERYTHING else own_turns:
            _assert_fits(gpu, norm, direction, width, dtype)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("gpu", "norm", "dtype"),
    [("sm_86", LAYER_NORM, FP32), ("sm_120", ADD_RMS_NORM, BF16), ("gfx942", RMS_NORM, BF16)],
    ids=str,
)
def test_the_boundaries_that_a_small_shared_memory_adds_fit(gpu, norm, dtype):
    own, usual = (
        _boundaries(GPUS[each].hardware, "backward", dtype.itemsize, norm.adds) for each in (gpu, "sm_90")
    )
    assert set(own) - set(usual)
    for width in set(own) - set(usual):
        _assert_fits(gpu, norm, "backward", width, dtype)


@pytest.mark.sweep
@pytest.mark.parametrize(("gpu", "width"), [("sm_86", 3584), ("sm_90", 8192), ("sm_100", 16384)])
def test_a_16_bit_input_with_a_stream_in_fp32_fits(gpu, width):
    _assert_fits(gpu, ADD_LAYER_NORM, "backward", width, BF16, residual=FP32, dsum=FP32)
