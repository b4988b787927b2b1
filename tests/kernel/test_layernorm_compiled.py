"""Compiling, exporting and capturing change no bit."""

import copy

import pytest
import torch
from layernorm_checks import DTYPES, assert_same_bits, ours, random_inputs, results, training_losses
from torch._inductor import config as inductor_config
from torch.fx.experimental.proxy_tensor import make_fx

from triton_layernorm import LayerNorm, ops

MODES = {
    "dynamo": {"backend": "eager"},
    "aot_eager": {"backend": "aot_eager"},
    "inductor": {},
    "dynamic": {"dynamic": True},
    "reduce-overhead": {"mode": "reduce-overhead"},
    "max-autotune": {"mode": "max-autotune"},
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with inductor_config.patch(force_disable_caches=True):
        yield


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        (768, torch.float32),
        pytest.param(1023, torch.float16, marks=pytest.mark.gpu),
        pytest.param(24000, torch.bfloat16, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_compiling_changes_no_bit(width, dtype, mode, device):
    compiled = torch.compile(ours, fullgraph=True, **MODES[mode])
    for seed in range(3):  # CUDA graphs warm up, record and then replay
        inputs = random_inputs(19, width, dtype, device, seed=seed)
        assert_same_bits(results(compiled, inputs), results(ours, inputs))


@pytest.mark.parametrize("width", [768, 24000])
def test_inference_gives_the_bits_of_training(width, device):
    inputs = random_inputs(3, width, torch.float32, device)
    with torch.no_grad():
        eager, compiled = ours(*inputs[:3]), torch.compile(ours, fullgraph=True)(*inputs[:3])
    y = results(ours, inputs)["y"]
    assert torch.equal(eager, y) and torch.equal(compiled, y)


def test_dynamic_shapes_compile_once(device):
    compiled = torch.compile(ours, fullgraph=True, dynamic=True)
    results(compiled, random_inputs(5, 96, torch.bfloat16, device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows, width in [(16, 96), (33, 128)]:
            inputs = random_inputs(rows, width, torch.bfloat16, device)
            assert_same_bits(results(compiled, inputs), results(ours, inputs))


def test_compiled_with_autocast_a_frozen_input_and_no_bias(device):
    inputs = random_inputs(5, 96, torch.bfloat16, device)._replace(bias=None)

    def under_autocast(*leaves):
        with torch.autocast(device, torch.bfloat16):
            return ours(*leaves)

    compiled = torch.compile(under_autocast, fullgraph=True)
    assert_same_bits(results(compiled, inputs, ["dx"]), results(under_autocast, inputs, ["dx"]))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(strict, device):
    module = LayerNorm((4, 6), device=device)
    torch.nn.init.normal_(module.weight)
    example, x = torch.randn(3, 4, 6, device=device), torch.randn(7, 4, 6, device=device)
    program = torch.export.export(
        module, (example,), dynamic_shapes=[{0: torch.export.Dim("n")}], strict=strict
    )
    assert torch.ops.triton_layernorm.norm.default in [node.target for node in program.graph.nodes]
    assert torch.equal(program.module()(x), module(x))


@pytest.mark.parametrize("tracer", ["dynamic", "symbolic_trace", "make_fx"])
def test_a_traced_module_keeps_its_eps_and_its_bits(tracer, device):
    module = torch.nn.Sequential(LayerNorm(24, eps=0.5, device=device), LayerNorm(24, device=device))
    example, x = torch.randn(2, 3, 24, device=device)
    traced = {
        "dynamic": lambda: torch.compile(module, fullgraph=True, dynamic=True),
        "symbolic_trace": lambda: torch.fx.symbolic_trace(module),
        "make_fx": lambda: make_fx(module)(example),
    }[tracer]()
    assert torch.equal(traced(x), module(x))


LAYER_NORM = (1e-5, True, 0.0, False, False)  # the forward operator's arguments from eps on


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_opcheck_forward(dtype, device):
    x, weight, bias, _ = (tensor.requires_grad_() for tensor in random_inputs(6, 24, dtype, device))
    transposed = x.detach().t().requires_grad_()
    torch.library.opcheck(ops.forward_op, (x, None, (24,), weight, bias, *LAYER_NORM))
    torch.library.opcheck(ops.forward_op, (transposed, None, (24, 6), None, None, *LAYER_NORM))


@pytest.mark.parametrize("needs", [(True, True, True), (True, False, False), (False, False, True)], ids=str)
def test_opcheck_backward(needs, device):
    x, weight, bias, dy = random_inputs(6, 24, torch.bfloat16, device)
    *_, statistics = ops.forward_op(x, None, (24,), weight, bias, *LAYER_NORM)
    norm = (24,), True, 0.0, x.dtype, None, bias.dtype
    torch.library.opcheck(ops.backward_op, (dy, None, x, weight, statistics, *norm, needs))


def test_the_operator_in_programs_exported_by_the_first_release_still_runs(device):
    def exported(x, weight, bias):
        return torch.ops.triton_layernorm.forward.default(x, [24], weight, bias, 1e-5, False)[0]

    inputs = random_inputs(6, 24, torch.bfloat16, device)
    for call in (exported, torch.compile(exported, fullgraph=True, backend="aot_eager")):
        assert_same_bits(results(call, inputs), results(ours, inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [768, 24000])
def test_a_captured_graph_replays_on_new_inputs(width):
    static = random_inputs(300, width, torch.bfloat16, "cuda")
    results(ours, static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = results(ours, static)
    for seed in (1, 2):
        inputs = random_inputs(300, width, torch.bfloat16, "cuda", seed=seed)
        for destination, source in zip(static, inputs, strict=True):
            destination.copy_(source)
        graph.replay()
        assert_same_bits(captured, results(ours, inputs))


def _swap_norms(model):
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is torch.nn.LayerNorm:
                norm = LayerNorm(child.normalized_shape, child.eps, device=child.weight.device)
                norm.load_state_dict(child.state_dict())
                setattr(parent, name, norm)
    return model


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_gpt2_trains_to_the_same_loss(compiled, device):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(
        vocab_size=64, n_positions=16, n_embd=96, n_layer=1, n_head=2, **no_dropout
    )
    original = transformers.GPT2LMHeadModel(config).to(device)
    swapped = _swap_norms(copy.deepcopy(original))
    assert sum(isinstance(module, LayerNorm) for module in swapped.modules()) == 3
    if compiled:
        # On a CPU, Inductor would spend a minute building C++ for the rest of the model.
        swapped = torch.compile(
            swapped, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
        )

    tokens = torch.randint(64, (2, 16), device=device)
    expected = training_losses(original, tokens)
    assert expected[-1] < 0.75 * expected[0]
    assert training_losses(swapped, tokens) == pytest.approx(expected, rel=1e-4)
