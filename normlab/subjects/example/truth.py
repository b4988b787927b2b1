"""Runs a user's reference often enough to know each result, and how closely it can be hit."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from normlab.core import blame
from normlab.core.cases import Case
from normlab.core.errors import NotApplicable, UsageError
from normlab.core.measurement import Reason
from normlab.judging.estimate import FEW_ELEMENTS, Estimate, Range, Sums
from normlab.judging.precision import autocasting, computing_in
from normlab.judging.rounding import AsAKernel, Jitter
from normlab.judging.sizes import ordinary_size
from normlab.judging.tensors import (
    as_real,
    at_hand,
    coarsest,
    dtype_name,
    same_bits,
    storage_address,
    torch_dtype,
)
from normlab.subjects.errors import error_text, raise_if_host
from normlab.subjects.example import survey
from normlab.subjects.op import Tensors
from normlab.subjects.operands import as_in_a_model, copies, gradient_generator, is_mostly_unused

RUNS = (3, 8, 16)  # pairs of jittered runs: at first, and then for each doubt
FEW_DRAWS = 6  # for a result of few elements
STATISTIC = 1 / 8  # of the largest input. A kernel saves anything smaller in fp32


@contextmanager
def _blamed_on_reference(doing: str) -> Iterator[None]:
    try:
        with blame.running("reference"):
            yield
    except UsageError:
        raise
    except Exception as error:
        raise_if_host(error)
        raise NotApplicable(f"the reference raised {doing}: {error_text(error)}") from None


@contextmanager
def _unless_it_refuses() -> Iterator[None]:
    """A reference may check its own steps, so that rows must sum to 1, say. That run then tells nothing."""
    with suppress(NotApplicable), _blamed_on_reference("with other roundings"):
        yield


def _widened(flat: torch.Tensor) -> torch.Tensor:
    return (
        flat.to(torch.complex128) if flat.is_complex() else flat.double() if dtype_name(flat.dtype) else flat
    )


def _compacted(tensors: Tensors) -> Tensors:
    """The reference's result does not depend on the gaps between a view's elements."""
    storages = [storage_address(tensor) for tensor in tensors.values()]
    return {
        name: tensor.clone()
        if storages.count(storage) == 1 and is_mostly_unused(tensor.untyped_storage().nbytes(), [tensor])
        else tensor
        for (name, tensor), storage in zip(tensors.items(), storages, strict=True)
    }


def _random_state() -> list[int]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return torch.cat(states).tolist()


def _products_use_tf32(device: str) -> bool:
    almost_one = torch.full((256, 256), 1 + 2.0**-20, device=device)
    return bool((almost_one @ torch.eye(256, device=device) == 1).all())


class Truth:
    """`call` runs the reference on named tensors, and gives the parts of its result by their paths."""

    def __init__(
        self,
        call: Callable[[Tensors], dict[str, Any]],
        operands: Tensors,
        choose_trainable: Callable[[tuple[str, ...]], list[str]],
        case: Case,
        device: str,
    ) -> None:
        self._call, self._operands, self._case, self._device = call, _compacted(operands), case, device
        self._generator = gradient_generator(case.seed)  # on the CPU, to be the same everywhere
        self._prefix = "result" if any(name.partition("[")[0] == "output" for name in operands) else "output"
        self._known_steps: dict[Any, bool] = {}
        self._pairs = self._draws = 0
        self.no_gradients = ""  # why the reference gives none, if it does not
        in_play = [as_real(tensor).dtype for tensor in operands.values()]
        self._has_fp8 = any(dtype.is_floating_point and dtype.itemsize == 1 for dtype in in_play)
        in_play += [torch_dtype(case.autocast_dtype)] * case.usage.autocast
        self.narrowest = (
            coarsest(*filter(dtype_name, in_play)) if any(map(dtype_name, in_play)) else torch.float32
        )
        self._find_results()
        floating = [name for name, like in self.likes.items() if dtype_name(like.dtype)]
        # A written argument counts as a result to differentiate only where nothing else is one.
        self.differentiable = [name for name in floating if name not in self.written] or floating
        self.trainable = choose_trainable(self.written) if case.backward and floating else []
        gradients = {f"{name}.grad": operands[name] for name in self.trainable}
        survey.refuse_too_large(survey.bytes_needed(operands, self.likes | gradients), device)
        self.upstream = {name: self._random_gradient(self.likes[name]) for name in self.differentiable}
        self._estimate()

    def _find_results(self) -> None:
        """One plain call shows what the reference returns and writes, and in which dtypes."""
        tensors = copies(self._operands)
        versions = {name: tensor._version for name, tensor in tensors.items()}
        before = _random_state()
        self._forward = survey.Survey(tensors)
        with _blamed_on_reference("on the example"), torch.no_grad(), self._as_written(), self._forward:
            self.parts = self._call(tensors)
        if _random_state()[: len(before)] != before:
            raise UsageError(
                "the reference draws random numbers; pass them in, as a mask or noise in the example"
            )
        outputs = {path: part for path, part in self.parts.items() if isinstance(part, torch.Tensor)}
        self.written = tuple(
            name
            for name, tensor in tensors.items()
            if tensor._version != versions[name] or not same_bits(tensor, self._operands[name])
        )
        self.returned = tuple(
            name for name in self.written if any(map(tensors[name].is_set_to, outputs.values()))
        )
        self.output_names = {path: self._prefix + (path if len(outputs) > 1 else "") for path in outputs}
        self.likes = self._named(outputs, tensors)
        if not self.likes:
            raise UsageError(
                "the reference returns no tensor and writes no argument, so nothing can be judged"
            )

    def _named(self, parts: dict[str, Any], tensors: Tensors) -> Tensors:
        named = {name: parts[path] for path, name in self.output_names.items()}
        return named | {name: as_real(tensors[name]) for name in self.written}

    def _random_gradient(self, like: torch.Tensor) -> torch.Tensor:
        """With values that the narrowest input could hold, since the target may return that dtype."""
        is_large = like.numel() > 2**24 and like.device.type == "cuda"
        generator = gradient_generator(self._case.seed, like.device) if is_large else self._generator
        values = torch.randn(like.shape, generator=generator, device=generator.device)
        return (
            values.add_(self._case.usage.gradient_offset)
            .mul_(2.0**self._case.usage.gradient_exponent)
            .to(self.narrowest)
            .to(like.device, like.dtype)
        )

    def _as_written(self) -> AbstractContextManager[Any]:
        case = self._case
        return (
            autocasting(self._device, torch_dtype(case.autocast_dtype))
            if case.usage.autocast
            else nullcontext()
        )

    def _inputs(self, is_wide: bool) -> Tensors:
        upstream = {f"{name}.grad": gradient for name, gradient in self.upstream.items() if self.trainable}
        return copies(self._operands | upstream, (lambda _, flat: _widened(flat)) if is_wide else None)

    def _run(self, inputs: Tensors, is_wide: bool, *modes: Any, backward: bool = True) -> Tensors:
        """In float64 throughout, or else as the reference is written. It may write to `inputs`."""
        trainable = self.trainable if backward and not self.no_gradients else []
        tensors, leaves = as_in_a_model({name: inputs[name] for name in self._operands}, trainable, [])
        with ExitStack() as stack:
            for mode in (*modes, *([computing_in(torch.float64)] if is_wide else [])):
                stack.enter_context(mode)
            with nullcontext() if is_wide else self._as_written():
                results = self._named(self._call(tensors), tensors)
            sources = [name for name in self.differentiable if results[name].requires_grad]
            gradients: Any = [None] * len(leaves)
            if trainable and not sources:
                self.no_gradients = "the reference's results do not require gradients"
            elif trainable:
                self.differentiable = sources
                sources = [name for name in sources if self._case.usage.through in (None, name)]
                upstream = [inputs[f"{name}.grad"].to(results[name].dtype) for name in sources]
                starts = [results[name] for name in sources]
                gradients = torch.autograd.grad(starts, list(leaves.values()), upstream, allow_unused=True)
        named = zip((f"{name}.grad" for name in leaves), gradients, strict=True)
        results |= {name: as_real(each.to_dense()) for name, each in named if each is not None}
        return {name: tensor.detach() for name, tensor in results.items()}

    def not_finite_after_overflow(self) -> set[str]:
        """The results that infinite upstream gradients reach. A reference may clip them, or refuse them."""
        inputs = self._inputs(is_wide=True)
        for name in self.upstream if self.trainable else ():
            inputs[f"{name}.grad"].fill_(torch.inf)
        with _blamed_on_reference("on infinite upstream gradients"):
            results = self._run(inputs, True)
        return {name for name, result in results.items() if not result.double().isfinite().all()}

    def _surveyed(self) -> tuple[Tensors, survey.Survey]:
        inputs = self._inputs(is_wide=False)
        seen = survey.Survey(inputs)
        # Where .float() makes no copy, a later write spoils what backward needs.
        with _unless_it_refuses():
            return self._run(inputs, False, seen), seen
        with _blamed_on_reference("on the example"):
            return self._run(self._inputs(is_wide=False), False, backward=False), seen

    def _true_results(self) -> Tensors:
        try:
            with _blamed_on_reference("in backward"):
                return self._run(self._inputs(is_wide=True), True)
        except NotApplicable as error:
            self.no_gradients = str(error)
        with _blamed_on_reference("in float64"):
            return self._run(self._inputs(is_wide=True), True)

    def _sums_behind(self, name: str, tensor: torch.Tensor, whole: survey.Survey) -> Sums:
        """A kernel adds up rows, or the elements of a row, one by one. It does not do so with both."""
        seen = self._forward if name in self.likes else whole
        largest = max([*self._operands.values(), *self.likes.values()], key=torch.Tensor.numel)
        reduced = min(
            largest.numel() // max(tensor.numel(), 1), max(largest.shape[:-1].numel(), *largest.shape[-1:], 1)
        )
        return Sums(max(reduced, self._forward.reduced, seen.scan, seen.product), seen.product)

    def _natural_size(self, name: str) -> float:
        """Of a gradient, by its units. It stands in for the size of one that is 0 throughout."""
        if name in self.likes:
            return 0.0
        change = max(
            ordinary_size(self.likes[each]) * ordinary_size(self.upstream[each]) for each in self.upstream
        )
        return change / (ordinary_size(self._operands[name.removesuffix(".grad")]) or 1.0)

    def _estimate(self) -> None:
        written, whole = self._surveyed()
        self.bytes_needed = survey.bytes_needed(self._operands, written, whole)
        survey.refuse_too_large(self.bytes_needed, self._device)
        self.as_written = written = written | self.likes
        self.estimates: dict[str, Estimate | Range] = {}
        for name, result in self._true_results().items():
            tensor = at_hand(result)
            if dtype_name(tensor.dtype) not in (None, "fp64"):
                raise UsageError(
                    f"the reference gives {name} in {tensor.dtype} even from float64; use plain torch"
                )
            if tensor.is_floating_point():
                self.estimates[name] = Estimate(
                    tensor.double().contiguous(),
                    self._sums_behind(name, tensor, whole),
                    self._natural_size(name),
                )
            else:
                self.estimates[name] = Range(tensor)
        self.products = ""
        if self._has_fp8 and whole.product:
            self.products = Reason.FP8
        elif self._device == "cuda" and (whole.convolves or (whole.product and _products_use_tf32("cuda"))):
            self.products = Reason.TF32
        for estimate, result in self._beside_estimates(written):
            estimate.add_sound(result)
        if self.narrowest.itemsize == 2:
            for estimate, result in self._beside_estimates(self._as_a_kernel(None)):
                estimate.add_sound(result)
        is_few = any(each.true.numel() < FEW_ELEMENTS for each in self.estimates.values())
        self._add_runs(RUNS[0], FEW_DRAWS if is_few else 0)

    def _beside_estimates(self, results: Tensors) -> Iterator[tuple[Estimate | Range, torch.Tensor]]:
        for name, estimate in self.estimates.items():
            if name in results and results[name].shape == estimate.true.shape:
                yield estimate, at_hand(results[name])

    def _as_a_kernel(self, seed: int | None) -> Tensors:
        """A 16-bit kernel also saves its large tensors for backward in 16 bits."""
        least = STATISTIC * max(tensor.numel() for tensor in self._operands.values())

        kernel = AsAKernel(self.narrowest, seed)

        def saved(tensor: torch.Tensor) -> torch.Tensor:
            return kernel.shortened(tensor.detach()) if tensor.numel() >= least else tensor.detach()

        hooks = torch.autograd.graph.saved_tensors_hooks(saved, lambda tensor: tensor)
        with _unless_it_refuses():
            modes = kernel, hooks, sdpa_kernel(SDPBackend.MATH)
            return self._run(self._inputs(is_wide=False), False, *modes)
        return {}

    def _add_jittered(self, seed: int, sign: int) -> None:
        with _unless_it_refuses():
            jitter = Jitter(seed, sign, self.narrowest, self._known_steps)
            for estimate, result in self._beside_estimates(
                self._run(self._inputs(is_wide=True), True, jitter)
            ):
                estimate.add_jittered(result, is_second=sign < 0)

    def _add_runs(self, pairs: int, draws: int) -> None:
        for seed in range(self._pairs, pairs):
            self._add_jittered(seed, 1)
            self._add_jittered(seed, -1)
        for seed in range(self._draws, draws if self.narrowest.itemsize == 2 else 0):
            for estimate, result in self._beside_estimates(self._as_a_kernel(seed)):
                estimate.add_draw(result)
        self._pairs, self._draws = pairs, draws

    def refine(self) -> bool:
        """Makes the estimates sharper with more runs of the reference. False once that has been done."""
        runs = next((count for count in RUNS if count > self._pairs), 0)
        if runs:
            with torch.enable_grad():
                self._add_runs(runs, runs)
        return bool(runs)
