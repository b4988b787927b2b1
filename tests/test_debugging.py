"""The closer look at a check: its source, its cases and its maps."""

from dataclasses import replace

import numpy as np
import pytest

import normlab
from normlab import plots
from normlab.report import probe_plots

pytestmark = pytest.mark.any_device
SOURCE = """
import torch, triton
import triton.language as tl


@triton.jit
def scale(X, Y, N, BLOCK: tl.constexpr):
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0) * N + cols
    x = tl.load(X + at, cols < N)
    if tl.program_id(1) == 1:
        x = -x
    if N == 1000003:
        x = x + 1
    tl.store(Y + at, x * 2 * (1 < 2), cols < N)


def kernel(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    scale[x.shape[0], triton.cdiv(x.shape[1], 16)](x, y, x.shape[1], 16)
    return y


def plain(x):
    return 2 * x


def example(device, rows=3, width=40):
    return (torch.randn(rows, width, device=device),)
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    file = tmp_path_factory.mktemp("debugging") / "scaling.py"
    file.write_text(SOURCE)
    code = {"reference": f"{file}:plain", "example": f"{file}:example"}
    return normlab.check(f"{file}:kernel", modes="eager", vary="sizes", backward=False, **code)


def test_the_source_is_whole_with_suspects_and_untaken_paths_marked(results):
    shown = normlab.marked_source(results)
    signs = {line[7:].strip(): line[0] for line in shown.plain.splitlines() if line[2:6].strip().isdigit()}
    assert signs["x = -x"] == ">" and signs["if N == 1000003:"] == "?"
    assert signs["def scale(X, Y, N, BLOCK: tl.constexpr):"] == " " and "(1 &lt; 2)" in shown.html


def test_the_smallest_failing_case_stands_beside_a_passing_one(results):
    failing, passing = normlab.nearest_cases(results).plain.splitlines()[1:]
    assert "width = 17" in failing and "wrong" in failing and "width = 16" in passing and "ok" in passing
    widths = {int(each.value): bool(each.failed) for each in results.trials if each.varied == "width"}
    assert {16, 17} <= set(widths) and all(failed == (width > 16) for width, failed in widths.items())
    assert plots.trials(results).png() and not any(
        each.failed for each in results.trials if each.varied == "rows"
    )


def test_the_map_shows_the_wrong_tile_between_its_edges(results):
    axis = normlab.fault_map(results).axes[0, 0]
    errors = np.asarray(axis.images[0].get_array())
    assert np.flatnonzero(errors.max(0) > errors.min()).tolist() == list(range(16, 32))
    upright = {first[0] for first, second in axis.collections[0].get_segments() if first[0] == second[0]}
    assert upright == {15.5, 31.5} and not probe_plots.tile_edges(np.ones((2, 2)))


def test_the_histograms_show_a_failing_probe_where_the_example_passes(results):
    def words(results):
        return [text.get_text() for text in normlab.fault_histograms(results).axes[0, 0].texts]

    sound = normlab.judge([results.faults[0].passing])
    assert "wrong" not in words(sound) and "wrong" in words(replace(results, measurements=list(sound)))


def test_tensors_come_from_results_or_from_a_finding(results):
    for source in (results, results.faults[0]):
        tensors = normlab.tensors(source)
        assert tensors["x"].shape == (1, 17) and tensors["output"][0, -1] == -2 * tensors["x"][0, -1]
    with pytest.raises(normlab.UsageError, match="takes results"):
        normlab.tensors("x")


def test_a_sound_kernel_has_nothing_to_show():
    sound = normlab.judge(normlab.cases("torch", "eager", "fp32", "2x8"))
    views = normlab.marked_source, normlab.nearest_cases, normlab.fault_map, plots.trials
    assert [view(sound) for view in views] == [None] * 4
