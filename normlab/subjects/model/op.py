"""A model or one of its modules, as an Op."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from normlab.core.cases import SECOND_SHAPE, Case
from normlab.core.errors import NotApplicable
from normlab.core.finding import listed
from normlab.core.measurement import Comparison, Reason
from normlab.judging.spread import Spread
from normlab.judging.tensors import as_numbers, coarsest, dtype_name, malformed, same_bits
from normlab.subjects.example.survey import Survey
from normlab.subjects.model.parts import start_both_backwards, unwrapped
from normlab.subjects.model.program import Program
from normlab.subjects.model.truth import ModelTruth
from normlab.subjects.op import Arguments, Malformed, Op, Tensors

Around = Callable[[], AbstractContextManager[Any]]
_PLAIN = (str, bytes)


def _may_use_tf32(program: Program, survey: Survey) -> bool:
    if program.device == "cpu":
        return False
    is_one = torch.full((256, 256), 1 + 2.0**-20, device="cuda") @ torch.eye(256, device="cuda") == 1
    precision = getattr(getattr(torch.backends.cudnn, "conv", None), "fp32_precision", None)
    convolves = survey.convolves and (precision == "tf32" if precision else torch.backends.cudnn.allow_tf32)
    return bool(convolves or (survey.product and is_one.all()))


def explored(program: Program, around: Around) -> tuple[dict[str, Any], Survey, torch.dtype]:
    """The parts of its result, what it does, and the precision that it computes in. TF32 has fp16's."""
    with around(), Survey({}) as survey:
        parts = program.explore()
    weights = [each for each in program.holdings.tensors.values() if isinstance(each, torch.nn.Parameter)]
    known = {id(each) for each in weights}
    if strays := [
        each for each in survey.parameters.values() if id(each) not in known and each.requires_grad
    ]:
        raise NotApplicable(
            f"it uses a parameter of shape {list(strays[0].shape)} that can't be reached from it; keep the "
            "model in a variable, a container or an attribute"
        )
    tensors = [*weights, *program.given.values(), *filter(torch.is_tensor, parts.values())]
    dtypes = {*survey.factors, *(each.dtype for each in tensors)}
    return parts, survey, coarsest(*filter(dtype_name, dtypes), torch.float64)


class ModelOp(Op):
    """`reference` is the program itself, or a baseline. Each `around` is the context of its eager runs."""

    def __init__(
        self, case: Case, program: Program, around: Around, reference: Program, around_reference: Around
    ) -> None:
        self.case, self.program, self.reference = case, program, reference
        self.device, self.function = program.device, program.function
        self.modules, self.compiler = program.holdings.modules, None  # the model's own, around this module
        self.first_shape: ModelOp | None = None
        self.is_lazy = False  # a result with the reference's very bits then passes without figures
        parts, survey, self.dtype = explored(program, around)
        theirs = parts
        if reference is not program:
            theirs, survey, dtype = explored(reference, around_reference)
            self.dtype = coarsest(self.dtype, dtype)
        self.survey = survey
        self.products = Reason.TF32 if self.dtype == torch.float32 and _may_use_tf32(program, survey) else ""
        self._match(parts, theirs)
        self.written, self.parameters = tuple(program.written), tuple(program.parameters)
        self.gradient_names = {name: f"{name}.grad" for name in program.trainable}
        self.upstream_names = program.roles()[1]
        wide = torch.float32 if self.dtype.itemsize == 2 else torch.float64
        self._truth_in = partial(ModelTruth, reference, survey, wide=wide, around=around_reference)
        self.model_truth = self._truth_in(torch.float16 if self.products else self.dtype)
        self._theirs = {unwrapped(name): name for name in self.model_truth.as_written}

    def _match(self, parts: dict[str, Any], theirs: dict[str, Any]) -> None:
        shared = start_both_backwards(self.program, parts, self.reference, theirs)
        self._forms = {name: torch.Tensor if torch.is_tensor(parts[name]) else parts[name] for name in shared}
        self._unshared = [
            name for name, each in parts.items() if torch.is_tensor(each) and name not in shared
        ]
        self._unshared += [
            name for name, each in theirs.items() if torch.is_tensor(each) and name not in shared.values()
        ]
        tensors = [
            (parts[name], theirs[other]) for name, other in shared.items() if torch.is_tensor(parts[name])
        ]
        if not tensors and not self.program.written:
            raise NotApplicable(
                "the model gives no tensor" + " that the reference gives too" * bool(self._unshared)
            )
        if self.case.part and any(own.shape != getattr(other, "shape", None) for own, other in tensors):
            raise NotApplicable("its result has another form than the reference's")

    def take_on(self, case: Case, compiled_call: Callable[..., Any] | None) -> None:
        """Another way of compiling. The grad mode and the autocast are the program's own."""
        program = self.program
        self.case = case.but(autocast=False, no_grad=not program.backward)
        self.function = partial(compiled_call, program.function) if compiled_call else program.function
        prefix = f"{case.part}." if case.part else ""
        program.keep_out(path.removeprefix(prefix) for path in case.excluded if path.startswith(prefix))
        if self.first_shape:
            self.first_shape.case = self.first_shape.case.but(own_compile=case.usage.own_compile)
            self.first_shape.program.excluded = program.excluded

    @property
    def unsteady(self) -> Tensors:
        return self.model_truth.unsteady

    @property
    def operands(self) -> Tensors:
        return self.program.holdings.values | self.program.given

    @property
    def upstream(self) -> Tensors:
        return {f"{name}.grad": each for name, each in self.program.upstream.items()}

    def roles(self) -> tuple[dict[str, str], dict[str, str], list[str]]:
        return self.program.roles()

    def inputs(self, disturbing: bool = False) -> Tensors:
        return self.program.inputs()

    def resizable(self) -> dict[str, list[int]]:
        """Where the model compiles itself, its own `dynamic` decides."""
        given = {} if self.case.usage.own_compile else self.program.given
        sizes = [(at, new) for at, _, new in self.program.sizes]
        if self.case.part:  # whichever of its sizes have come from those
            changed = {size for _, size in self.case.input.sizes}
            return {
                name: [at for at, size in enumerate(each.shape) if size in changed]
                for name, each in given.items()
            }
        return {
            name: [at for at, new in sizes if each.shape[at:][:1] == (new,)] for name, each in given.items()
        }

    def as_called(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return partial(self.program.parts_of_call, function)

    @contextmanager
    def bound(self, tensors: Tensors) -> Iterator[Arguments]:
        with self.program.bound(tensors) as arguments:
            yield arguments

    def outputs(self, result: dict[str, Any]) -> tuple[Tensors, Tensors]:
        for name, form in self._forms.items():
            part = result.get(name)
            if (form is torch.Tensor) != torch.is_tensor(part) or (isinstance(form, _PLAIN) and part != form):
                raise Malformed(f"{name} is {part!r:.40}, unlike in eager", Reason.NOT_A_TENSOR)
        tensors = {name: part for name, part in result.items() if torch.is_tensor(part)}
        return tensors, {}

    def needs(self, gradient: str) -> bool:
        name = self._theirs.get(unwrapped(gradient))
        return name is not None and bool(self.model_truth.as_written[name].any())

    def _compare_one(self, name: str, got: torch.Tensor) -> Comparison:
        truth, theirs = self.model_truth, self._theirs[unwrapped(name)]
        written, is_own = truth.as_written[theirs], self.reference is self.program
        if problem := malformed(got, written):
            return Comparison("wrong", problem, reason=Reason.MALFORMED)
        dtypes = str(got.dtype).removeprefix("torch."), str(written.dtype).removeprefix("torch.")
        if got.dtype != written.dtype and (is_own or got.is_floating_point() != written.is_floating_point()):
            return Comparison("wrong", "it is in {}, not {}".format(*dtypes), reason=Reason.MALFORMED)
        if is_own and (nan := int(as_numbers(got).isnan().sum())):
            return Comparison(
                "wrong", f"{nan} of {got.numel()} elements are NaN", nan=nan, elements=got.numel()
            )
        if self.is_lazy and same_bits(got, written):
            return Comparison("ok", exact=got.numel(), elements=got.numel())
        estimate, got = truth.estimates[theirs], as_numbers(truth.steadied(theirs, got))
        while True:
            comparison = (
                estimate.compare(got) if isinstance(estimate, Spread) else estimate.compare(got, got.dtype)
            )
            if comparison.verdict != "wrong" or comparison.nan or not truth.refine():
                return replace(comparison, other_dtype=dtypes if len(set(dtypes)) > 1 else None)

    def compare(self, results: Tensors, products: str = "") -> dict[str, Comparison]:
        if products and not self.products and self.dtype == torch.float32:  # a kernel's own tl.dot
            self.products, self.model_truth = products, self._truth_in(torch.float16)
        shared = {name: each for name, each in results.items() if unwrapped(name) in self._theirs}
        extra = [name for name in results if name not in shared and self.reference is self.program]
        unasked = Comparison("wrong", "eager gives no such tensor", reason=Reason.MALFORMED)
        return {name: self._compare_one(name, got) for name, got in shared.items()} | {
            name: unasked for name in extra if results[name].any()
        }

    def gaps(self, results: Tensors) -> list[str]:
        truth, gaps = self.model_truth, []
        if truth.no_wider_copy:
            gaps.append(f"Results were held to eager's alone, since {truth.no_wider_copy}.")
        for name, rows in list(truth.unsteady.items())[:1]:
            gaps.append(
                f"{int(rows.sum())} of the {rows.numel()} rows of {name} were set aside, since rounding can "
                "change a choice there, as where a router nearly ties."
            )
        own = {unwrapped(name) for name in results}
        alone = [name for name in results if unwrapped(name) not in self._theirs and results[name].any()]
        alone += [name for key, name in self._theirs.items() if key not in own]
        if self.reference is not self.program and (alone := [*self._unshared, *alone]):
            gaps.append(f"Only one of the two models gives {listed(alone, 4)}, so that was not judged.")
        return gaps

    def truth(self) -> Tensors:
        estimates, written = self.model_truth.estimates, self.model_truth.as_written
        return {name: each.true.view(written[name].shape) for name, each in estimates.items()}

    def earlier(self) -> list[Op]:
        return [self.first_shape] if self.case.usage.sequence == SECOND_SHAPE and self.first_shape else []

    def other_numbers(self) -> tuple[tuple[str, str, str], ...]:
        """The module's settings, such as eps, that the reference has under no name: name, own, and other."""
        own, theirs = (
            {
                name: each
                for name, each in vars(program.function).items()
                if type(each) is float and each not in (0, 1)
            }
            for program in (self.program, self.reference)
        )
        others = [each for each in theirs.values() if each not in own.values()]
        return tuple(
            (name, repr(each), repr(theirs.get(name, others[0])))
            for name, each in own.items()
            if others and each not in theirs.values()
        )

    def other_weights(self) -> dict[str, bool]:
        """For each parameter that the reference has too, whether its values differ."""
        theirs = {unwrapped(name): each for name, each in self.reference.holdings.values.items()}
        return {
            name: not torch.equal(own, theirs[unwrapped(name)].to(own))
            for name, own in self.program.holdings.values.items()
            if isinstance(self.program.holdings.tensors[name], torch.nn.Parameter)
            and unwrapped(name) in theirs
        }
