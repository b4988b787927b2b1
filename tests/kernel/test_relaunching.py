"""The shortcut that later launches take on an NVIDIA GPU, followed on a CPU as far as the launcher."""

from itertools import product
from types import SimpleNamespace

import pytest
import torch
from gpu_builds import GPUS
from norms import ADD_LAYER_NORM, NORMS
from triton.runtime.jit import JITFunction

from triton_layernorm import launch, plans
from triton_layernorm.functional import forget_plans


class Compiled:
    """Stands for a kernel that Triton built for some arguments, and takes only others of their kind."""

    function = packed_metadata = None

    def __init__(self, kernel, arguments, relaunches):
        self._parameters, self._built_for, self._relaunches = kernel.params, arguments, relaunches
        unused = ["global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl"]
        before_the_arguments = 13  # in the C launcher of Triton 3.6
        self.run = SimpleNamespace(
            **dict.fromkeys(unused, 0), launch=lambda *given: self._launch(*given[before_the_arguments:])
        )

    def __getitem__(self, grid):
        return self._launch

    def _launch(self, *arguments):
        self._relaunches.append(arguments)
        for parameter, first, now in zip(self._parameters, self._built_for, arguments, strict=True):
            if parameter.is_constexpr or first is None:
                assert now == first, parameter.name
            elif torch.is_tensor(first):
                assert type(now) is int and now % 16 == 0, parameter.name
            else:
                assert type(now) is type(first), parameter.name


@pytest.fixture
def relaunches_on(monkeypatch):
    def pretend(gpu):
        def run(kernel, *arguments, **options):
            return Compiled(kernel, arguments, relaunches)

        def launcher(kernel, _, *others, **options):
            return launch.Launcher(kernel, torch.device("cuda", 0), *others, **options)

        relaunches = []
        monkeypatch.setattr(JITFunction, "run", run)
        monkeypatch.setattr(plans, "Launcher", launcher)
        for module in (launch, plans):
            monkeypatch.setattr(module, "hardware_of", lambda device: GPUS[gpu].hardware)
        return relaunches

    forget_plans()
    yield pretend
    forget_plans()


def _call_in_every_way(norm, width):
    ways = product((2, 5, 300), (0, 8, 1), (torch.bfloat16, torch.float32))
    for rows, padding, residual in ways:
        inputs = norm.inputs(rows, width, torch.bfloat16, "cpu", residual=residual)
        inputs["x"] = torch.empty(rows, width + padding, dtype=torch.bfloat16)[:, :width]
        for frozen in [(), ("x",), ("weight", "bias")]:
            norm.results(inputs, frozen=frozen)
        norm.call(inputs["x"], inputs["weight"], inputs.get("bias"), inputs.get("residual"))


@pytest.mark.parametrize(("width", "c_launcher"), [(64, True), (24000, False)])
@pytest.mark.parametrize("norm", NORMS, ids=str)
def test_a_kernel_is_only_relaunched_with_what_it_was_built_for(
    norm, width, c_launcher, relaunches_on, monkeypatch
):
    monkeypatch.setattr(launch, "_KNOWS_C_LAUNCHER", c_launcher)
    relaunches = relaunches_on("sm_90")
    _call_in_every_way(norm, width)
    assert relaunches


def test_on_amd_triton_specialises_every_launch(relaunches_on):
    relaunches = relaunches_on("gfx942")
    _call_in_every_way(ADD_LAYER_NORM, 64)
    assert not relaunches
