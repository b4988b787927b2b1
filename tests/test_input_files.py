import numpy as np
import pytest
import safetensors
import torch
from safetensors.torch import save_file

import layernorm_specimens
import normlab
from helpers import cli, one_line
from normlab import UsageError
from normlab.params.parameters import parse
from normlab.params.values import GPT2_ACTIVATIONS, INPUT_SUFFIXES
from normlab.subjects.norm.input_files import read_layer, read_layers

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
    torch.save({"x": torch.nn.Parameter(X), "bias": None}, tmp_path / "e.pth")
    np.savez(tmp_path / "f.npz", X.numpy())
    np.savez_compressed(tmp_path / "g.npz", x=X.numpy(), eps=0)
    for number, file in enumerate(list(tmp_path.iterdir())):
        blob = tmp_path / str(number)  # as in Hugging Face's cache
        blob.write_bytes(file.read_bytes())
        (tmp_path / f"link{file.name}").symlink_to(blob.name)
        (tmp_path / f"a, {file.name.upper()}").write_bytes(file.read_bytes())
    files = [parse("input_file", file) for file in tmp_path.glob("*.*")]
    assert [torch.equal(read_layer(file, None)["x"], X) for file in files] == [True] * 21


@pytest.mark.parametrize("zero", [0, 0.0, torch.tensor(0), torch.tensor([0.0])])
def test_a_files_eps_of_zero_is_used(tmp_path, zero):
    torch.save(
        {"x": X * 1e-4, "weight": torch.ones(8), "bias": torch.zeros(8), "eps": zero}, tmp_path / "a.pt"
    )
    (case,) = normlab.captured(normlab.cases("torch", dtypes="fp32"), tmp_path / "a.pt")
    assert case.eps == 0
    torch.testing.assert_close(normlab.tensors(case)["y"].cpu(), torch.layer_norm(X, [8], eps=0))


@pytest.mark.long
def test_a_sound_kernel_passes_with_an_eps_of_zero(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.random.default_rng(0).normal(size=(8, 96)), eps=0)
    results = normlab.check("triton", dtypes="fp32", modes="eager", input_file=tmp_path / "a.npz")
    assert results.one().case.eps == 0 and not results.findings


@pytest.mark.long
@pytest.mark.parametrize("name", ["a.npz", "a,b.PTH"])
def test_a_script_reads_each_kind_of_file(tmp_path, monkeypatch, run_script, name):
    monkeypatch.chdir(tmp_path)
    x = torch.randn(8, 96, generator=torch.Generator().manual_seed(0))
    np.savez("a.npz", x=x.numpy(), eps=1e-5)
    torch.save({"x": x, "eps": 1e-5}, "a,b.PTH")
    (tmp_path / "mine.py").write_text(
        "import torch\n\ndef norm(x, weight, bias, eps):\n"
        f"    y = torch.layer_norm(x, weight.shape, weight, bias, eps)\n"
        f"    return y + (x.flatten()[0] == {x[0, 0].item()})\n"
    )
    options = {"dtypes": "fp32", "modes": "eager", "backward": False}
    (fault,) = normlab.check("mine.py:norm", input_file=name, **options).faults
    assert name in fault.script
    with pytest.raises((AssertionError, SystemExit)) as failure:
        run_script(fault.script)
    assert failure.value.args[0]


def test_the_limit_of_cases_holds_for_a_file_of_many_layers(tmp_path):
    save_file({f"h{number}.x": X.clone() for number in range(700)}, tmp_path / "deep.safetensors")
    with pytest.raises(UsageError, match="more than 2000 cases; choose one layer"):
        normlab.captured(normlab.cases("torch", dtypes="auto"), tmp_path / "deep.safetensors")
    with pytest.raises(UsageError, match="more than 2000 cases; choose one layer"):
        normlab.check("torch", input_file=tmp_path / "deep.safetensors")


def test_an_archive_is_measured_before_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr("normlab.subjects.norm.input_files.MAX_BYTES", 2**16)
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((256, 256)))
    assert (tmp_path / "a.npz").stat().st_size < 2**16
    with pytest.raises(UsageError, match="it is larger than the limit"):
        read_layers(tmp_path / "a.npz")


@pytest.mark.parametrize("suffix", INPUT_SUFFIXES)
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"PK\x03\x04 cut short"])
def test_a_file_of_other_content_is_refused_in_one_line(tmp_path, capsys, suffix, content):
    (tmp_path / f"a{suffix}").write_bytes(content)
    assert cli("check", "torch", "--input", tmp_path / f"a{suffix}") == 2
    assert f"cannot be read as {suffix}" in one_line(capsys)


def test_a_layer_needs_an_input_file(capsys):
    assert cli("check", "torch", "--layer", "h.0.ln_1") == 2
    assert "give --input too" in one_line(capsys)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"input": X}, "unknown key 'input'.*x, weight, bias, eps"),
        ({"weight": X[0]}, "no key x; its keys are weight"),
        ({"x": X[0]}, "x has rank 1"),
        ({"x": X.long()}, "x has dtype torch.int64"),
        ({"x": X, "bias": X[0, :3]}, r"bias has shape \(3,\); x needs \(8,\)"),
        ({"x": X.to(torch.float8_e4m3fn)}, "x has dtype torch.float8_e4m3fn"),
        ({"x": X, "weight": X[0].to(torch.float8_e5m2)}, "weight has dtype torch.float8_e5m2"),
        ({"x": X.cfloat()}, "x has dtype torch.complex64"),
        ({"x": X.to_sparse()}, "x is a sparse tensor"),
        ({"x": X.to("meta")}, "x is on the meta device"),
        ({"x": X, "eps": torch.tensor(0, device="meta")}, "eps is on the meta device"),
        ({"x": X[:1].expand(2**30, 8)}, "x is larger than the limit of 2 GiB"),
        ({"x": [1.0]}, "x has dtype list"),
        ({"x": X / 0}, "NaN or infinity"),
        (torch.nn.LayerNorm(8), "objects other than tensors"),
    ],
)
def test_a_bad_file_gets_a_message_that_says_what_is_wrong(tmp_path, content, words):
    torch.save(content, tmp_path / "bad.pt")
    with pytest.raises(UsageError, match=f"bad.pt: .*{words}"):
        normlab.check("triton", input_file=tmp_path / "bad.pt")


@pytest.mark.long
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


@pytest.mark.parametrize("side", [3, 8])
def test_capture_takes_a_norm_over_channels_and_a_default_eps(side, tmp_path):
    class LayerNorm2d(torch.nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    model, x = torch.nn.Sequential(LayerNorm2d(8), torch.nn.RMSNorm(side)), torch.randn(2, 8, side, side)
    with normlab.capture(model, tmp_path / "norms.safetensors"):
        model(x)
    with safetensors.safe_open(tmp_path / "norms.safetensors", "pt") as saved:
        assert torch.equal(saved.get_tensor("0.x"), x.movedim(1, -1).reshape(-1, 8))
        assert saved.metadata() == {"0.op": "layer_norm", "1.op": "rms_norm"}
        assert saved.get_tensor("1.eps") == torch.finfo(torch.float32).eps
