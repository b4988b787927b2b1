"""The installed Triton builds every kernel for an H100, as it was designed. This needs no GPU."""

import re

import pytest
import torch
from gpu_builds import launches_of, launches_of_training
from norms import ADD_RMS_NORM, LAYER_NORM, RMS_NORM

long = pytest.mark.long


def _forward_and_backward(width, norm=LAYER_NORM):
    return launches_of_training(norm, width, torch.bfloat16, "sm_90")[-3:-1]


@pytest.mark.parametrize(
    ("width", "vector"), [(768, "v4.b32"), (1023, "v2.b32"), (50257, "v4.b32"), (65536, "v4.b32")]
)
def test_forward_moves_vectors(width, vector):
    forward, _ = _forward_and_backward(width)
    ptx = forward.build().asm["ptx"]
    assert re.search(f"ld.global.*{vector}", ptx) and re.search(f"st.global.*{vector}", ptx)


@pytest.mark.parametrize(
    ("norm", "width"),
    [(LAYER_NORM, width) for width in (768, 1023, 50257, 65536)]
    + [pytest.param(ADD_RMS_NORM, width, marks=long) for width in (4096, 65536)],
    ids=str,
)
def test_backward_prefetches_and_adds_nothing_with_atomics(norm, width):
    _, backward = _forward_and_backward(width, norm)
    ptx, tensors = backward.build().asm["ptx"], 3 if norm.adds else 2
    assert ptx.count("cp.async.c") >= tensors * backward.constants["CHUNKS"] * backward.constants["STAGES"]
    assert len(re.findall(r"\b(?:atom|red)\.", ptx)) == ("sliced" in backward.name)  # its number


@pytest.mark.parametrize("norm", [LAYER_NORM, pytest.param(ADD_RMS_NORM, marks=long)], ids=str)
def test_a_program_posts_before_it_waits(norm):
    # Its first step waits for its own sums, so the other order would hang a GPU.
    _, backward = _forward_and_backward(65536, norm)
    assert re.findall(r"st\.relaxed|bra poll", backward.build().asm["ptx"]) == ["st.relaxed", "bra poll"]


def _layouts_of_sums(launch):
    """Which thread holds which element of each tensor that is summed, and so the order of the additions."""
    ir = launch.build().asm["ttgir"]
    layouts = dict(re.findall(r"^(#\w+) = (#ttg.*)$", ir, re.MULTILINE))
    summed = re.findall(r"^ *\}\) : \((tensor<.*?)\) ->", ir, re.MULTILINE)
    return [re.sub(r"#\w+", lambda name: layouts.get(name[0], name[0]), each) for each in summed]


@pytest.mark.parametrize(
    ("norm", "width"),
    [(RMS_NORM, 128), *(pytest.param(LAYER_NORM, width, marks=long) for width in (72, 768, 65536))],
    ids=str,
)
def test_strided_rows_are_summed_in_the_order_of_contiguous_ones(norm, width):
    def sums(inputs):
        forward, backward, _ = launches_of(lambda: norm.results(inputs), "sm_90")
        assert backward.build().asm["ptx"].count("cp.async.c") >= 2 * backward.constants["STAGES"]
        return _layouts_of_sums(forward), _layouts_of_sums(backward)

    inputs = norm.inputs(3, width, torch.bfloat16, "cpu")
    strided = torch.empty(3, width + 8, dtype=torch.bfloat16)[:, :width]
    assert sums(inputs | {"x": strided}) == sums(inputs) and all(sums(inputs))


@pytest.mark.parametrize("is_small", [False, True])
@pytest.mark.parametrize("width", [768, pytest.param(32768, marks=long)])
def test_a_kernel_that_starts_early_waits_before_it_touches_memory(width, is_small):
    for launch in launches_of_training(ADD_RMS_NORM, width, torch.bfloat16, "sm_90", is_small):
        first = re.search(
            r"griddepcontrol.wait|\.global|cp\.async",
            launch.build().asm["ptx"].partition(".entry")[2].partition("{")[2],
        )
        is_bounded = launch.name in ("backward", "backward_sliced")
        assert launch.options.get("launch_pdl", False) == (first[0] == "griddepcontrol.wait") != is_bounded
        assert "launch_cooperative_grid" not in launch.options
