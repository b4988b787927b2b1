"""Runs a user's reference often enough to know each result, and how closely it can be hit."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from normlab.compare.estimate import NUDGE, Estimate
from normlab.compare.tensors import coarsest, dtype_name, same_bits, torch_dtype
from normlab.core.cases import Case
from normlab.core.errors import NotApplicable, UsageError
from normlab.ops.errors import error_text, raise_if_host
from normlab.ops.op import Tensors
from normlab.ops.operands import as_in_a_model, copies
from normlab.ops.precision import autocasting, computing_in

NUDGED_PAIRS = 4
FEW_ELEMENTS = 64  # below this, one run of the reference says too little of its own rounding error
ROUNDING_DRAWS = 6
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "convolution")
_SCANS = ("cumsum", "cumprod", "logcumsumexp")


class _LongSums(TorchDispatchMode):
    """Notes the operations in which a kernel is likely to add up many terms one after another."""

    def __init__(self) -> None:
        super().__init__()
        self.product = self.scan = 0
        self.convolves = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        longest = max((size for tensor in tensors for size in tensor.shape), default=0)
        if name in _PRODUCTS or "attention" in name:
            self.product = max(self.product, longest)
        if name in _SCANS:
            self.scan = max(self.scan, longest)
        self.convolves |= name == "convolution"
        return op(*args, **(kwargs or {}))


@contextmanager
def _blamed_on_reference(doing: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise_if_host(error)
        raise NotApplicable(f"the reference raised {doing}: {error_text(error)}") from None


def _random_state() -> list[int]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return torch.cat(states).tolist()


def _products_use_tf32(device: str) -> bool:
    almost_one = torch.full((256, 256), 1 + 2.0**-20, device=device)
    return bool((almost_one @ torch.eye(256, device=device) == 1).all())


class Truth:
    """`call` runs the reference on named tensors, and gives its outputs by their paths in its result."""

    def __init__(
        self,
        call: Callable[[Tensors], Tensors],
        operands: Tensors,
        choose_trainable: Callable[[tuple[str, ...]], list[str]],
        case: Case,
        device: str,
    ) -> None:
        self._call, self._operands, self._case, self._device = call, operands, case, device
        self._generator = torch.Generator().manual_seed(case.seed)  # on the CPU, to be the same everywhere
        self._prefix = "result" if any(name.partition("[")[0] == "output" for name in operands) else "output"
        self.no_gradients = ""  # why the reference gives none, if it does not
        in_play = [tensor.dtype for tensor in operands.values() if dtype_name(tensor.dtype)]
        in_play += [torch_dtype(case.autocast_dtype)] * case.usage.autocast
        self.narrowest = coarsest(torch.float64, *in_play)
        self._find_results()
        floating = [name for name, like in self.likes.items() if dtype_name(like.dtype)]
        # A written argument counts as a result to differentiate only where nothing else is one.
        self.differentiable = [name for name in floating if name not in self.written] or floating
        self.trainable = choose_trainable(self.written) if case.backward and floating else []
        self.upstream = {name: self._random_gradient(self.likes[name]) for name in self.differentiable}
        self._estimate()

    def _find_results(self) -> None:
        """One plain call shows what the reference returns and writes, and in which dtypes."""
        tensors = copies(self._operands)
        versions = {name: tensor._version for name, tensor in tensors.items()}
        before = _random_state()
        with _blamed_on_reference("on the example"), torch.no_grad(), self._computing_in(None):
            outputs = self._call(tensors)
        if _random_state()[: len(before)] != before:
            raise UsageError(
                "the reference draws random numbers; pass them in, as a mask or noise in the example"
            )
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

    def _named(self, outputs: Tensors, tensors: Tensors) -> Tensors:
        named = {self.output_names[path]: tensor for path, tensor in outputs.items()}
        return named | {name: tensors[name] for name in self.written}

    def _random_gradient(self, like: torch.Tensor) -> torch.Tensor:
        """With values that the narrowest input could hold, since the target may return that dtype."""
        values = torch.randn(like.shape, generator=self._generator) * 2.0**self._case.usage.gradient_exponent
        return values.to(self.narrowest).to(like.device, like.dtype)

    @contextmanager
    def _computing_in(self, dtype: torch.dtype | None) -> Iterator[None]:
        with ExitStack() as stack:
            if dtype:
                stack.enter_context(computing_in(dtype))
            elif self._case.usage.autocast:
                stack.enter_context(autocasting(self._device, torch_dtype(self._case.autocast_dtype)))
            yield

    def _run(self, dtype: torch.dtype | None, inputs: Tensors, backward: bool = True) -> Tensors:
        """In `dtype` throughout, or else as the reference is written. It may write to `inputs`."""
        trainable = self.trainable if backward and not self.no_gradients else []
        tensors, leaves = as_in_a_model({name: inputs[name] for name in self._operands}, trainable, [])
        with self._computing_in(dtype):
            results = self._named(self._call(tensors), tensors)
        found = {name: tensor.detach().clone() for name, tensor in results.items()}
        sources = [name for name in self.differentiable if results[name].requires_grad]
        if trainable and not sources:
            self.no_gradients = "the reference's results do not require gradients"
        elif trainable:
            self.differentiable = sources
            sources = [name for name in sources if self._case.usage.through in (None, name)]
            upstream = [inputs[f"{name}.grad"].to(results[name].dtype) for name in sources]
            with computing_in(dtype) if dtype else ExitStack():
                gradients = torch.autograd.grad(
                    [results[name] for name in sources], list(leaves.values()), upstream, allow_unused=True
                )
            found |= {
                f"{name}.grad": each for name, each in zip(leaves, gradients, strict=True) if each is not None
            }
        return found

    def _inputs(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Tensors:
        upstream = {f"{name}.grad": gradient for name, gradient in self.upstream.items()}
        return copies(
            self._operands | upstream, lambda _, flat: change(flat) if dtype_name(flat.dtype) else flat
        )

    def not_finite_after_overflow(self) -> set[str]:
        """The results that infinite upstream gradients reach. A reference may clip them, or refuse them."""
        inputs = self._inputs(torch.Tensor.double)
        for name in self.upstream:
            inputs[f"{name}.grad"].fill_(torch.inf)
        with _blamed_on_reference("on infinite upstream gradients"):
            results = self._run(torch.float64, inputs)
        return {name for name, result in results.items() if not result.isfinite().all()}

    def _moved(self, seed: int, size: float) -> Callable[[torch.Tensor], torch.Tensor]:
        """Moves each value by a random share of itself, in float64. One seed gives one direction."""
        generator = torch.Generator(self._device).manual_seed(seed)

        def move(flat: torch.Tensor) -> torch.Tensor:
            noise = torch.randn(flat.shape, generator=generator, device=self._device).to(flat.device)
            return flat.double() * (1 + size * noise.double())

        return move

    def _true_results(self) -> Tensors:
        with _blamed_on_reference("in float64"), torch.no_grad(), computing_in(torch.float64):
            self._call({name: self._wide[name].clone() for name in self._operands})
        try:
            return self._run(torch.float64, copies(self._wide))
        except RuntimeError as error:
            raise_if_host(error)
            self.no_gradients = f"the reference's backward raised {error_text(error)}"
            return self._run(torch.float64, copies(self._wide))

    def _estimate(self) -> None:
        self._wide = self._inputs(torch.Tensor.double)
        with _LongSums() as sums:
            true = self._true_results()
        del self._wide
        for name, tensor in true.items():
            if dtype_name(tensor.dtype) not in (None, "fp64"):
                raise UsageError(
                    f"the reference gives {name} in {tensor.dtype} even from float64; use plain torch"
                )
        largest = max(tensor.numel() for tensor in (*self._operands.values(), *true.values()))
        self.estimates = {
            name: Estimate(
                true=tensor.double() if tensor.is_floating_point() else tensor,
                summed=max(largest // max(tensor.numel(), 1), sums.scan, sums.product),
                multiplied=sums.product,
                is_gradient=name not in self.likes,
            )
            for name, tensor in true.items()
        }
        on_gpu = self._device == "cuda"
        self.multiplies_in_tf32 = on_gpu and (
            sums.convolves or (sums.product > 0 and _products_use_tf32("cuda"))
        )
        self._add_sound(None)
        if self._case.dtype != "fp64":
            self._add_sound(torch.float32)
        for seed in range(NUDGED_PAIRS):
            for name, pair in self._nudged(seed, NUDGE).items():
                self.estimates[name].add_nudged(*pair)
        self._add_possible_integers()
        if any(each.true.numel() < FEW_ELEMENTS for each in self.estimates.values()):
            self._add_rounding_noise()

    def _add_sound(self, dtype: torch.dtype | None) -> None:
        def inputs() -> Tensors:
            return self._inputs(lambda flat: flat.to(dtype or flat.dtype))

        try:
            results = self._run(dtype, inputs())
        except (
            RuntimeError
        ) as error:  # where .float() makes no copy, a later write spoils what backward needs
            raise_if_host(error)
            with _blamed_on_reference("on the example"):
                results = self._run(dtype, inputs(), backward=False)
        for name in results.keys() & self.estimates.keys():
            self.estimates[name].add_sound(results[name])

    def _nudged(self, seed: int, size: float) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """The true results for inputs that are moved one way, and the opposite way."""
        try:
            up, down = (
                self._run(torch.float64, self._inputs(self._moved(seed, each))) for each in (size, -size)
            )
        except (AssertionError, RuntimeError, ValueError) as error:  # it checks that rows sum to 1, say
            raise_if_host(error)
            return {}
        return {name: (up[name], down[name]) for name in self.estimates}

    def _add_possible_integers(self) -> None:
        """A rounding in 16 bits can tip an argmax or a quantised value, which has no small error to show."""
        has_integers = any(not each.true.is_floating_point() for each in self.estimates.values())
        for seed in range(NUDGED_PAIRS if has_integers and self.narrowest.itemsize == 2 else 0):
            for name, pair in self._nudged(seed, 2 * torch.finfo(self.narrowest).eps).items():
                for result in pair:
                    self.estimates[name].add_possible(result)

    def _add_rounding_noise(self) -> None:
        """The reference's own error on neighbouring inputs, for results so small that it can be 0 by luck."""
        eps = torch.finfo(self.narrowest).eps
        small = {name: each for name, each in self.estimates.items() if each.true.numel() < FEW_ELEMENTS}
        errors: dict[str, list[torch.Tensor]] = {
            name: [] for name in small if small[name].true.is_floating_point()
        }
        for seed in range(ROUNDING_DRAWS):
            move = self._moved(seed, eps)
            neighbours = self._inputs(lambda flat, move=move: move(flat).to(flat.dtype))  # type: ignore[misc]
            try:
                true = self._run(torch.float64, copies(neighbours, lambda _, flat: flat.double()))
                own = self._run(None, neighbours)
            except (AssertionError, RuntimeError, ValueError) as error:
                raise_if_host(error)
                return
            for name in errors:
                if true[name].shape == own[name].shape == small[name].true.shape:
                    errors[name].append((own[name].double() - true[name].double()).abs().nan_to_num(0, 0, 0))
        for name, draws in errors.items():
            if draws:  # the median passes over a draw that crossed a step
                small[name].rounding_noise = torch.stack(draws).median(0).values
