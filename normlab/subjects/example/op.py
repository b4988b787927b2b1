"""A user's reference and example, as an Op."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from normlab.core.cases import AFTER_OTHER_SIZES, OTHER_NUMBERS, Case, Usage
from normlab.core.measurement import Comparison, Reason
from normlab.core.profile import Profile
from normlab.judging import estimate as estimates
from normlab.judging.estimate import Estimate, Range
from normlab.judging.exact import unless_rounded
from normlab.judging.tensors import (
    as_real,
    at_hand,
    coarsest,
    dtype_name,
    malformed,
    same_bits,
    storage_address,
    torch_dtype,
)
from normlab.subjects.callables import as_function, signature_of, untried
from normlab.subjects.example import arguments, state, survey, writing
from normlab.subjects.example.results import paired, result_parts, result_tensors, unjudged_parts
from normlab.subjects.example.subject import Subject
from normlab.subjects.example.truth import Truth
from normlab.subjects.kernels import kernels_behind
from normlab.subjects.op import Arguments, KernelOp, Source, Tensors
from normlab.subjects.operands import copies, layouts_for, span

MOST_VARIED_OPERANDS = 8  # how many get probes of their own
MOST_VARIED_NUMBERS = 2  # in turn, in one compiled function
KEPT_TRUTHS = 2
ROOM_FOR_PROBES = 3  # times what the plain call takes
_HARDWARE = {Reason.TF32: estimates.TF32, Reason.FP8: estimates.FP8_ACCUMULATOR}
_truths: OrderedDict[Case, Truth] = OrderedDict()


class ExampleOp(KernelOp):
    def __init__(self, subject: Subject, case: Case, device: str) -> None:
        self.subject, self.case, self.device = subject, case, device
        self.function = as_function(subject.target)
        self._variations = subject.variations(case)
        self.example = self._variations.made(case.input)
        self._given = self.example.tensors | subject.state | self.example.state
        owned = [name for name, tensor in self._given.items() if isinstance(tensor, torch.nn.Parameter)]
        self._declared_parameters = owned
        survey.refuse_too_large(survey.bytes_needed(self._given, {}), device)
        self._truth = self._cached_truth()
        self.written, self.returned = self._truth.written, self._truth.returned
        self.products = self._truth.products
        self.parameters = tuple(
            name for name in dict.fromkeys(owned + self._weights) if name not in self.written
        )
        self.gradient_names = {name: f"{name}.grad" for name in self._truth.trainable}
        self.upstream_names = {name: f"{name}.grad" for name in self._truth.differentiable}

    @cached_property
    def _main(self) -> torch.Tensor | None:
        return arguments.main_tensor(self._variations.given.tensors, self.subject.state)

    @cached_property
    def _weights(self) -> list[str]:
        """What a model would keep in fp32 under mixed precision: its parameters, or else the vectors."""
        floating = {name: tensor for name, tensor in self._given.items() if dtype_name(tensor.dtype)}
        has_rows = self._main is not None and self._main.ndim > 1
        vectors = [name for name, tensor in floating.items() if has_rows and tensor.ndim == 1]
        return [name for name in self._declared_parameters if name in floating] or vectors

    @cached_property
    def _dtypes(self) -> dict[str, torch.dtype]:
        """Tensors of the example's main dtype take the case's. Any others keep theirs."""
        main = self._main.dtype if self._main is not None else None
        dtypes = {
            name: torch_dtype(self.case.dtype) if tensor.dtype == main else tensor.dtype
            for name, tensor in self._given.items()
        }
        if self.case.usage.parameter_dtype:
            dtypes |= dict.fromkeys(self._weights, torch_dtype(self.case.usage.parameter_dtype))
        return dtypes

    @cached_property
    def operands(self) -> Tensors:  # type: ignore[override]
        # An example that is wholly on the CPU is meant for whichever device there is.
        is_portable = all(tensor.device.type == "cpu" for tensor in self._given.values())
        given = {name: tensor.detach() for name, tensor in self._given.items()}
        rounded_to = self.case.input.rounded_to

        def converted(name: str, storage: torch.Tensor) -> torch.Tensor:
            if rounded_to and self._dtypes[name] == torch_dtype(self.case.dtype):
                storage = storage.to(torch_dtype(rounded_to))
            return storage.to(self._dtypes[name])

        return copies(given, converted, self.device if is_portable else None)

    @property
    def upstream(self) -> Tensors:
        return {name: self._truth.upstream[output] for output, name in self.upstream_names.items()}

    @property
    def _requires_gradients(self) -> bool:
        return any(tensor.requires_grad for tensor in self.example.tensors.values())

    def _trainable(self, written: tuple[str, ...]) -> list[str]:
        floating = [
            name for name, tensor in self.example.tensors.items() if dtype_name(as_real(tensor).dtype)
        ]
        by_default = [] if self._requires_gradients else [name for name in floating if name not in written]
        return [name for name, tensor in self._given.items() if tensor.requires_grad or name in by_default]

    def _leaves_room(self, truth: Truth) -> bool:
        return ROOM_FOR_PROBES * truth.bytes_needed < survey.room_on(self.device)

    def _cached_truth(self) -> Truth:
        """One serves every mode, layout and way of calling."""
        case, usage = self.case, self.case.usage
        kept = Usage(
            parameter_dtype=usage.parameter_dtype,
            autocast=usage.autocast,
            through=usage.through,
            gradient_exponent=usage.gradient_exponent,
            gradient_offset=usage.gradient_offset,
        )
        key = case.but(
            mode="eager", memory="poison", repeat=True, fresh=False, autotune=True, layout=None, usage=kept
        )
        if key not in _truths:
            while len(_truths) >= KEPT_TRUTHS or not all(map(self._leaves_room, _truths.values())):
                _truths.popitem(last=False)
            _truths[key] = Truth(
                partial(self.subject.call_reference, self.example),
                self.operands,
                self._trainable,
                case,
                self.device,
            )
        _truths.move_to_end(key)
        return _truths[key]

    @contextmanager
    def bound(self, tensors: Tensors) -> Iterator[Arguments]:
        with state.holding(self.subject.target, self.subject.target_paths, tensors):
            yield self.example.arguments(tensors)

    def outputs(self, result: Any) -> tuple[Tensors, Tensors]:
        names = self._truth.output_names
        if not names:  # the reference only writes its arguments
            return {}, {f"result{path}": tensor for path, tensor in result_tensors(result).items()}
        tensors, extras = paired(result_parts(result), self._truth.parts)
        named = {names[path]: tensor for path, tensor in tensors.items()}
        return named, {f"result{path}": tensor for path, tensor in extras.items()}

    def _like(self, name: str) -> torch.Tensor:
        likes = self._truth.likes
        return likes[name] if name in likes else as_real(self.operands[name.removesuffix(".grad")])

    def _precision(self, name: str, got: torch.Tensor) -> torch.dtype:
        """A result is held to the dtype that the reference gives it, unless less can be expected."""
        like, usage = self._like(name), self.case.usage
        if not dtype_name(like.dtype):
            return like.dtype
        dtypes = [like.dtype]
        # A gradient is no more exact than the outputs that it comes through.
        if name not in self._truth.likes:
            dtypes += [self._truth.likes[output].dtype for output in self.upstream_names]
        narrowest = self._truth.narrowest
        if usage.autocast or usage.parameter_dtype or got.dtype == narrowest:
            dtypes.append(narrowest)
        return coarsest(*dtypes)

    def _estimate(self, name: str) -> Estimate | Range | None:
        """An argument that the reference does not use has a gradient of 0. A parameter's is unknown."""
        if name in self._truth.estimates:
            return self._truth.estimates[name]
        is_state = name.removesuffix(".grad") in self.subject.state and not self.subject.reference_paths
        if self._truth.no_gradients or is_state:
            return None
        return Estimate(at_hand(torch.zeros_like(self._like(name), dtype=torch.float64)), estimates.Sums())

    def needs(self, gradient: str) -> bool:
        estimate = self._estimate(gradient)
        return estimate is not None and bool(estimate.true.any())

    def reached_by_infinity(self) -> set[str]:
        return super().reached_by_infinity() & self._truth.not_finite_after_overflow()

    def _within(
        self, estimate: Estimate | Range, got: torch.Tensor, dtype: torch.dtype, products: str
    ) -> Comparison:
        """The strictest standard that it meets, of those that the hardware in use allows."""
        usual = estimates.TENSOR_CORES if self._truth.narrowest.itemsize < 4 else estimates.PLAIN
        while True:
            comparison = estimate.compare(got, dtype, usual)
            if comparison.verdict == "wrong" and products:
                comparison = estimate.compare(got, dtype, _HARDWARE[Reason(products)])
                comparison = (
                    replace(comparison, reason=Reason(products)) if comparison.verdict == "ok" else comparison
                )
            if not estimates.is_doubtful(comparison) or not self._truth.refine():
                return comparison

    def _compare_one(self, name: str, got: torch.Tensor, products: str) -> Comparison:
        like, estimate, got = self._like(name), self._estimate(name), as_real(got)
        if estimate is None:
            return Comparison(
                "skipped", self._truth.no_gradients or "the reference does not use this parameter"
            )
        got = got.to(like.device) if not got.ndim else got  # it may have been a Python number
        if problem := malformed(got, like):
            return Comparison("wrong", problem, reason=Reason.MALFORMED)
        comparison = self._within(estimate, at_hand(got), self._precision(name, got), products)
        written, narrowest = self._truth.as_written.get(name), self._truth.narrowest
        if (
            written is not None
            and dtype_name(written.dtype)
            and dtype_name(got.dtype)
            and not self.case.usage.autocast
        ):
            comparison = unless_rounded(comparison, got, written, narrowest)
        dtypes = str(got.dtype).removeprefix("torch."), str(like.dtype).removeprefix("torch.")
        return replace(comparison, other_dtype=dtypes) if got.dtype != like.dtype else comparison

    def compare(self, results: Tensors, products: str = "") -> dict[str, Comparison]:
        return {name: self._compare_one(name, got, products) for name, got in results.items()}

    def gaps(self, results: Tensors) -> list[str]:
        parts = self._truth.parts
        gaps = [
            f"result{path} is a {type(parts[path]).__name__}, which can't be judged."
            for path in unjudged_parts(parts)
        ]
        return gaps + [
            f"The example's {name} already holds what the reference writes to it, so a lost write would pass."
            for name in self.written
            if same_bits(self._truth.likes[name], as_real(self.operands[name]))
        ]

    def truth(self) -> Tensors:
        return {name: each.true.to(self._like(name).device) for name, each in self._truth.estimates.items()}

    def earlier(self) -> list[KernelOp]:
        usage = Usage(parameter_dtype=self.case.usage.parameter_dtype, no_grad=self.case.usage.no_grad)
        plain = self.case.but(usage=usage, autocast=self.case.usage.autocast)
        if self.case.usage.sequence == OTHER_NUMBERS:
            numbers = list(self._variations.numbers().items())[:MOST_VARIED_NUMBERS]
            others = [
                plain.but(number=(name, value / 2**step)) for name, value in numbers for step in (3, 2, 1)
            ]
            return [ExampleOp(self.subject, case, self.device) for case in others]
        count = (self.case.input.item or 1) - (self.case.usage.sequence != AFTER_OTHER_SIZES)
        cases = self.subject.cases(plain)[:count]
        is_cast = self._main is not None and dtype_name(self._main.dtype) != self.case.dtype
        cases = [case.but(dtype=self.case.dtype) if is_cast else case for case in cases]
        return [ExampleOp(self.subject, case, self.device) for case in cases]

    def _layouts(self) -> list[str]:
        """Only of tensors that share no storage, since a new layout would end the sharing."""
        storages = [storage_address(tensor) for tensor in self.operands.values()]
        alone = {
            name: tensor
            for (name, tensor), storage in zip(self.operands.items(), storages, strict=True)
            if storages.count(storage) == 1
        }
        by_size = sorted(alone.items(), key=lambda pair: -pair[1].numel())[:MOST_VARIED_OPERANDS]
        # A complex result's gradient is held as pairs of numbers, which a new layout would split.
        bases = [getattr(part, "_base", None) for part in self._truth.parts.values()]
        varies_upstream = self.gradient_names and not any(
            each is not None and each.is_complex() for each in bases
        )
        upstream = list(self.upstream.items())[:MOST_VARIED_OPERANDS] if varies_upstream else []
        return [layout for name, tensor in by_size + upstream for layout in layouts_for(name, tensor)]

    def profile(self) -> Profile:
        signature = signature_of(self.subject.target)
        given = arguments.refuse_misfit(signature, self.example.arguments(self._given), "target")
        given |= self._variations.defaults.keys()
        gaps = [*self.example.gaps, *untried(signature.parameters.values() if signature else (), given)]
        if self.subject.reference is self.subject.target:
            gaps.append("The target was its own reference, in float64, so a wrong formula would not show.")
        if len(self.operands) > MOST_VARIED_OPERANDS:
            gaps.append(f"Only {MOST_VARIED_OPERANDS} of the {len(self.operands)} input tensors were varied.")
        return Profile(
            call=f"{self.case.part or self.case.name.rpartition(':')[2]}({self.example.written_out()})",
            trainable=tuple(self.gradient_names)[:MOST_VARIED_OPERANDS],
            parameters=tuple(name for name in self._weights if name not in self.written),
            differentiable_outputs=tuple(self.upstream_names),
            layouts=tuple(self._layouts()),
            gaps=tuple(gaps),
            requires_gradients=self._requires_gradients,
            kernels=kernels_behind(self.subject.target),
            has_room_for_probes=self._leaves_room(self._truth),
            longest_span=max(map(span, self.operands.values())),
            has_numbers=bool(self._variations.numbers()),
            holds_fp16=any(each.dtype == torch.float16 for each in (self.operands | self.upstream).values()),
        )

    def limits(self) -> dict[str, float]:
        exact = {name: true.to(self._like(name).dtype) for name, true in self.truth().items()}
        return {name: each.limit_rms or 0.0 for name, each in self.compare(exact).items()}

    def source(self) -> Source:
        sizes = dict(self.case.input.sizes) if self._variations.named else {}
        return writing.source(self, self.subject, self.example, self._truth, sizes)
