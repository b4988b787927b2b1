"""The timing method, and the cuDNN peer that it is used on."""

import pytest
import torch
from layernorm_checks import error_ratio, ours, random_inputs, reference, results, torchs
from norms import EPS, RMS_NORM

from normlab.subjects.norm import cudnn_peer, timing

pytestmark = pytest.mark.gpu


def _leaves_and_dy(rows, width):
    x, weight, bias, dy = random_inputs(rows, width, torch.bfloat16, "cuda")
    return [x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()], [dy]


@pytest.mark.parametrize("compiled", [False, True])
def test_device_times_are_no_faster_than_memory_allows(compiled):
    seconds = timing.device_seconds(torch.compile(torchs) if compiled else ours, *_leaves_and_dy(65536, 1024))
    assert seconds.keys() == {"forward", "backward", "forward_ceiling", "backward_ceiling"}
    least = 2 * 65536 * 1024 * 2 / 20e12  # no GPU moves 20 TB/s, so anything less timed an empty graph
    assert min(seconds.values()) > least


def test_without_dy_only_the_forward_is_timed():
    assert timing.device_seconds(ours, _leaves_and_dy(512, 768)[0], []).keys() == {
        "forward",
        "forward_ceiling",
    }


def test_training_costs_the_host_more_than_inference():
    seconds = timing.host_seconds(ours, *_leaves_and_dy(512, 768))
    assert 0 < seconds["inference"] < seconds["training"]


def test_the_cudnn_peer_computes_layer_norm():
    pytest.importorskip("cudnn")
    inputs = random_inputs(512, 1024, torch.bfloat16, "cuda")
    exact = reference(inputs)
    for name, tensor in results(lambda *leaves: cudnn_peer.layer_norm(*leaves, 1e-5), inputs).items():
        assert error_ratio(tensor, exact[name]) < 1.01, name


def test_the_cudnn_peer_computes_rms_norm():
    pytest.importorskip("cudnn")
    inputs = RMS_NORM.inputs(512, 1024, torch.bfloat16, "cuda")
    exact = RMS_NORM.reference(inputs)
    for name, tensor in RMS_NORM.results(
        inputs, lambda x, weight: [cudnn_peer.rms_norm(x, weight, EPS)]
    ).items():
        assert error_ratio(tensor, exact[name]) < 1.01, name
