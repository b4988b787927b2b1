"""LayerNorm or RMSNorm, as an Op."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from normlab.core.cases import AFTER_OTHER_SIZES, IN_A_MODEL, SECOND_SHAPE, Case, Recipe
from normlab.core.measurement import Comparison, Reason
from normlab.core.profile import Profile
from normlab.judging.exact import unless_rounded
from normlab.judging.tally import Expected, Tally
from normlab.judging.tensors import as_rows, chunks_of, coarsest, malformed, torch_dtype
from normlab.subjects.kernels import kernels_behind
from normlab.subjects.norm.binding import Binding
from normlab.subjects.norm.bounds import add_up, by_formula, expected_for, with_summation_slack
from normlab.subjects.norm.inputs import make_inputs
from normlab.subjects.op import Arguments, KernelOp, Malformed, Source, Tensors

_GRADIENTS = {"x": "dx", "weight": "dw", "bias": "db"}
_SHAPED_LIKE = {"y": "x", "dx": "x", "dw": "weight", "db": "bias"}
_LAYOUTS = (
    *("x transposed", "x sliced", "x stepped", "x offset", "weight stepped", "weight offset", "bias stepped"),
    *("dy transposed", "dy sliced", "dy expanded"),  # the last is what y.sum() sends back
)
MOST_SAVED_ELEMENTS = 2**14  # of plain noise, which a reproducer can draw again
_REMAKING = """def load(name):
    torch.manual_seed({case.seed})
    x, weight, bias, dy = (torch.randn(shape) for shape in {shapes})
    t = {{"x": {x}, "weight": {weight}, "bias": {bias}, "dy": dy}}
    dtypes = dict.fromkeys(["weight", "bias"], {parameter_dtype})
    t = {{key: each.to(device, dtypes.get(key, {dtype})) for key, each in t.items()}}
    if name.startswith("inputs"):
        return t
    plain = lambda t: {{"y": torch.{case.op}(t["x"], {width}, t["weight"], eps={case.eps}) + t["bias"]}}
    wide = {{key: each.double() for key, each in t.items()}}
    return Step(plain, *roles, wide).forward().backward().results"""


def _earlier_shapes(case: Case) -> list[tuple[int, ...]]:
    sizes = list(case.shape[:-1])
    grown = [size + 3 for size in sizes]
    # A cache may be keyed by any one size, or by their product. Last comes the same batch of shorter
    # sequences, for a cache with room for one entry.
    halved = [[*sizes[:index], (size + 1) // 2, *sizes[index + 1 :]] for index, size in enumerate(sizes)]
    by_sequence = {SECOND_SHAPE: [grown], AFTER_OTHER_SIZES: [*halved, grown, sizes[::-1], *halved[-1:]]}
    return [(*leading, case.width) for leading in by_sequence.get(case.usage.sequence or "", [])]


class NormOp(KernelOp):
    def __init__(self, binding: Binding, case: Case, device: str) -> None:
        self.binding, self.case, self.device = binding, case, device
        self.function = binding.function
        self.parameters = binding.parameters
        self.gradient_names = {name: _GRADIENTS[name] for name in ("x", *binding.parameters)}
        self.upstream_names = {"y": "dy"}

    @cached_property
    def _inputs(self) -> Tensors:
        inputs = make_inputs(self.case, self.device)
        # A target without a weight or a bias is judged as one with weight 1 or bias 0.
        for name, neutral in (("weight", 1), ("bias", 0)):
            if name not in self.binding.parameters:
                inputs[name].fill_(neutral)
        return inputs

    @property
    def operands(self) -> Tensors:
        return {name: self._inputs[name] for name in _GRADIENTS}

    @property
    def upstream(self) -> Tensors:
        return {"dy": self._inputs["dy"]}

    def bound(self, tensors: Tensors) -> AbstractContextManager[Arguments]:
        return nullcontext(self.binding.arguments(tensors))

    def outputs(self, result: Any) -> tuple[Tensors, Tensors]:
        y, *others = result if isinstance(result, tuple | list) and result else [result]
        if not isinstance(y, torch.Tensor):
            raise Malformed(f"it returned a {type(y).__name__}, not a tensor")
        numbered = enumerate(others, 1)
        return {"y": y}, {f"y[{index}]": each for index, each in numbered if isinstance(each, torch.Tensor)}

    def _block(self, rows: slice) -> Tensors:
        return self._inputs | {name: as_rows(self._inputs[name])[rows] for name in ("x", "dy")}

    def _precision(self, name: str) -> torch.dtype:
        """A result that is wider than x need be no more exact than x."""
        computed_in = self.case.autocast_dtype if self.case.usage.autocast else self.case.dtype
        return coarsest(torch_dtype(computed_in), self._inputs[_SHAPED_LIKE[name]].dtype)

    def _problem(self, name: str, got: torch.Tensor) -> str:
        like, narrowest = self._inputs[_SHAPED_LIKE[name]], self._precision(name)
        is_wider = got.is_floating_point() and got.element_size() > narrowest.itemsize
        fits = is_wider or got.dtype in (like.dtype, narrowest)
        return malformed(got, like) or ("" if fits else f"wrong dtype: {got.dtype}, not {like.dtype}")

    def compare(self, results: Tensors, products: str = "") -> dict[str, Comparison]:
        problems = {name: self._problem(name, got) for name, got in results.items()}
        flat = {name: as_rows(got) for name, got in results.items() if not problems[name]}
        tallies = {
            name: Tally(self._precision(name), results[name].shape, flat[name].device) for name in flat
        }

        def add(name: str, rows: slice, expected: Expected) -> None:
            yardsticks = expected.yardsticks.to(tallies[name].dtype).double()
            tallies[name].add(flat[name][rows], replace(expected, yardsticks=yardsticks), rows.start)

        totals: dict[str, Expected] = {}
        for rows in chunks_of(as_rows(self._inputs["x"])):
            expected = expected_for(self._block(rows), self.case)
            for name in tallies:
                if _SHAPED_LIKE[name] == "x":
                    add(name, rows, expected[name])
                else:
                    totals[name] = add_up(totals.get(name), expected[name])
        for name, total in totals.items():
            add(name, slice(0, 1), with_summation_slack(total, self.case.rows, tallies[name].dtype))
        compared = {name: tally.comparison() for name, tally in tallies.items()}
        for name, total in totals.items() if not self.case.usage.autocast else ():  # which may cast a weight
            sound = total.value.to(self._inputs[_SHAPED_LIKE[name]].dtype)
            compared[name] = unless_rounded(compared[name], flat[name], sound, tallies[name].dtype)
        return {
            name: Comparison("wrong", problem, reason=Reason.MALFORMED) if problem else compared[name]
            for name, problem in problems.items()
        }

    def truth(self) -> Tensors:
        return by_formula(self._inputs, self.case)

    def earlier(self) -> list[KernelOp]:
        shapes = _earlier_shapes(self.case)
        return [NormOp(self.binding, self.case.but(shape=shape), self.device) for shape in shapes]

    def profile(self) -> Profile:
        held = ("x", *self.parameters, *["dy"] * self.case.backward)
        return Profile(
            call=self.binding.call,
            trainable=tuple(self.gradient_names),
            parameters=self.parameters,
            differentiable_outputs=("y",),
            layouts=tuple(layout for layout in _LAYOUTS if layout.split()[0] in held),
            gaps=tuple(self.binding.gaps),
            is_recognised=self.binding.takes_eps or len(self.parameters) == 2,
            optional=self.binding.optional,
            has_eval_mode=isinstance(self.function, torch.nn.Module),
            kernels=kernels_behind(self.function),
            holds_fp16="fp16" in (self.case.dtype, self.case.usage.parameter_dtype),
        )

    def limits(self) -> dict[str, float]:
        zeros = {name: torch.zeros_like(self._inputs[like]) for name, like in _SHAPED_LIKE.items()}
        return {name: each.limit_rms or 0.0 for name, each in self.compare(zeros).items()}

    def _remaking(self) -> str:
        case, usage, recipe = self.case, self.case.usage, self.case.input
        is_noise = recipe == Recipe(mean=recipe.mean, scale=recipe.scale) and not case.formula
        has_other_tensors = (
            usage.gradient_exponent or usage.infinite_gradient or usage.sequence not in (None, IN_A_MODEL)
        )
        if case.elements <= MOST_SAVED_ELEMENTS or not is_noise or has_other_tensors:
            return ""
        return _REMAKING.format(
            case=case,
            width=[case.width],
            shapes=(case.shape, case.width, case.width, case.shape),
            x="x" if recipe == Recipe() else f"x * {recipe.scale} + {recipe.mean}",
            weight="weight" if "weight" in self.parameters else "weight**0",
            bias="bias" if "bias" in self.parameters else "bias * 0",
            dtype=torch_dtype(case.dtype),
            parameter_dtype=torch_dtype(usage.parameter_dtype or case.dtype),
        )

    def source(self) -> Source:
        naming = [
            "y, *others = result if isinstance(result, (tuple, list)) else [result]",
            'return {"y": y} | {f"y[{at}]": z for at, z in enumerate(others, 1) if torch.is_tensor(z)}',
        ]
        return Source(
            [*self.binding.call_source, *naming], self.binding.setup_source, remaking=self._remaking()
        )
