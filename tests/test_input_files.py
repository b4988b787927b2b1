import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import layernorm_specimens
import normlab
from normlab import UsageError
from normlab.ops.norm.input_files import read_layer, read_layers
from normlab.params.values import GPT2_ACTIVATIONS

X = torch.arange(24.0).view(3, 8)


def test_captured_activations_come_back_as_a_cases_input(tmp_path):
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 16), torch.nn.LayerNorm(16, eps=1e-3), torch.nn.RMSNorm(16)
    )
    torch.nn.init.normal_(model[1].weight)
    batch = torch.randn(2, 5, 4)
    with normlab.capture(model, tmp_path / "model.safetensors"):
        model(batch)
    first, second = normlab.captured(normlab.cases("triton", dtypes="fp32"), tmp_path / "model.safetensors")
    assert (first.shape, first.eps, second.input.layer) == ((10, 16), 1e-3, "2")
    torch.testing.assert_close(normlab.tensors(first)["y"], model[:2](batch).detach().view(10, 16))
    assert not model[1]._forward_pre_hooks


def test_every_kind_of_file_gives_the_same_x(tmp_path):
    np.save(tmp_path / "a.npy", X.numpy().astype(">f4"))
    torch.save(X, tmp_path / "b.pt")
    torch.save({"x": X, "eps": 1e-6}, tmp_path / "c.pt")
    save_file({"x": X}, tmp_path / "d.safetensors")
    assert [torch.equal(read_layer(file, None)["x"], X) for file in tmp_path.iterdir()] == [True] * 4


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"input": X}, "unknown key 'input'.*x, weight, bias, eps"),
        ({"weight": X[0]}, "no key x; its keys are weight"),
        ({"x": X[0]}, "x has rank 1"),
        ({"x": X.long()}, "x has dtype torch.int64"),
        ({"x": X, "bias": X[0, :3]}, r"bias has shape \(3,\); x needs \(8,\)"),
        ({"x": X / 0}, "NaN or infinity"),
        (torch.nn.LayerNorm(8), "objects other than tensors"),
    ],
)
def test_a_bad_file_gets_a_message_that_says_what_is_wrong(tmp_path, content, words):
    torch.save(content, tmp_path / "bad.pt")
    with pytest.raises(UsageError, match=f"bad.pt: .*{words}"):
        normlab.check("triton", input_file=tmp_path / "bad.pt")


def test_the_gpt2_sample_has_outlier_channels():
    sizes = read_layers(GPT2_ACTIVATIONS)["h.5.ln_1"]["x"].abs().amax(0)
    assert sizes.max() > 100 * sizes.median()
    assert not normlab.check("triton", dtypes="bf16", modes="eager", input_file="gpt2").findings


@pytest.mark.long
def test_a_fault_keeps_its_kind_on_captured_input():
    results = normlab.check(
        layernorm_specimens.target("padding-in-variance"), modes="eager", input_file="gpt2", layer="h.0.ln_1"
    )
    assert any(seen.faulty for seen in results) and [finding.kind for finding in results.faults] == [
        "padding-in-variance"
    ]
