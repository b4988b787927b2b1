"""Puts these norms in place of a model's own, wherever running both shows that they are the same."""

import copy
import inspect
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from triton_layernorm.arguments import DTYPES
from triton_layernorm.module import RESULT_DTYPES, LayerNorm, RMSNorm

TOLERANCE = 1e-5  # of a result's size, in fp32


@dataclass
class Replacement:
    """By their paths, as `named_modules` gives them."""

    replaced: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)  # the norms that were left alone, each with the reason

    def __str__(self) -> str:
        lines = [f"Replaced {len(self.replaced)} norms, and left {len(self.left)} alone."]
        return "\n".join(lines + [f"  {path or 'the model'}: {why}" for path, why in self.left.items()])


class _Unlike(Exception):
    """Why a module can't be replaced."""


@dataclass(frozen=True)
class _Formula:
    shape: tuple[int, ...]
    eps: float
    centred: bool
    offset: float

    def __call__(self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        dimensions = tuple(range(-len(self.shape), 0))
        x = x - x.mean(dimensions, keepdim=True) if self.centred else x
        y = x * (x.square().mean(dimensions, keepdim=True) + self.eps).rsqrt()
        y = y if weight is None else y * (weight + self.offset)
        return y if bias is None else y + bias


def _shape_of(module: nn.Module) -> tuple[int, ...]:
    """Raises unless its make-up allows it to be one of these norms."""
    parameters = dict(module.named_parameters())
    if any(module.children()) or list(module.buffers()) or not parameters.keys() <= {"weight", "bias"}:
        raise _Unlike("it holds more than a weight and a bias")
    if "forward" in vars(module):
        raise _Unlike("its forward has been replaced")
    if len(inspect.signature(module.forward).parameters) != 1:
        raise _Unlike("its forward takes more than one input")
    if any(each.dtype not in DTYPES or nn.parameter.is_lazy(each) for each in parameters.values()):
        raise _Unlike("its parameters are not in bf16, fp16 or fp32")
    shape: Any = next((each.shape for each in parameters.values()), getattr(module, "normalized_shape", None))
    if not shape:
        raise _Unlike("it does not say which width it takes")
    return (shape,) if isinstance(shape, int) else tuple(shape)


class _Probe:
    """Runs a module's own code with other parameters, and without its hooks."""

    def __init__(self, module: nn.Module, shape: tuple[int, ...]) -> None:
        self._module, self._shape, self._generator = module, shape, torch.Generator().manual_seed(0)
        devices = [each.device for each in module.parameters() if not each.is_meta]
        self._device = devices[0] if devices else torch.device("cpu")
        self.parameters = {name: self.random() for name, _ in module.named_parameters()}

    def random(self, *leading: int) -> Tensor:
        values = torch.randn(
            *leading, *self._shape, generator=self._generator, device="cpu", dtype=torch.float32
        )
        return values.to(self._device).requires_grad_()

    def run(self, x: Tensor, training: bool = True, dtype: torch.dtype = torch.float32) -> Tensor:
        stand_in: Any = copy.copy(self._module)
        stand_in._parameters = self._module._parameters | {
            n: each.to(dtype) for n, each in self.parameters.items()
        }
        stand_in.training = training
        return stand_in.forward(x)

    def agrees_with(self, formula: _Formula) -> bool:
        """In both passes and both modes, at each rank, and where eps is all or nothing."""
        scales = 1.0, max(formula.eps, 1e-12) ** 0.5, 1e4
        for leading, scale, training in zip(
            [(3,), (2, 3), (2, 3, 2)] * 2, scales * 2, [True] * 3 + [False] * 3, strict=True
        ):
            x, dy = ((self.random(*leading) + 0.5) * scale).detach().requires_grad_(), self.random(*leading)
            leaves, results = [x, *self.parameters.values()], []
            for y in (self.run(x.clone(), training), formula(x, **self.parameters)):
                results.append([y, *torch.autograd.grad(y, leaves, dy)])
            pairs = zip(*results, strict=True)
            if not all(a.shape == b.shape and (a - b).norm() <= TOLERANCE * b.norm() for a, b in pairs):
                return False
        return True

    def result_dtype(self) -> str:
        """Which of `RESULT_DTYPES` it follows, where the input and the parameters differ."""
        seen = {}
        for pair in product((torch.bfloat16, torch.float32), repeat=2):
            try:
                seen[pair] = self.run(self.random(3).to(pair[0]), dtype=pair[1]).dtype
            except RuntimeError:  # it refuses that pair
                continue
        for name, rule in RESULT_DTYPES.items():
            if all(rule(*pair) == dtype for pair, dtype in seen.items()):
                return name
        raise _Unlike("its result has a dtype of its own")


def _formula_of(module: nn.Module, probe: _Probe, shape: tuple[int, ...]) -> _Formula:
    numbers = [each for each in vars(module).values() if isinstance(each, float) and 0 <= each < 1]
    numbers += [torch.finfo(torch.float32).eps] * (getattr(module, "eps", 0) is None)
    kinds = [(True, 0.0)] + [(False, offset) for offset in (0.0, 1.0) if "bias" not in probe.parameters]
    try:
        return next(
            each
            for eps in numbers
            for kind in kinds
            if probe.agrees_with(each := _Formula(shape, eps, *kind))
        )
    except StopIteration:
        raise _Unlike("it computes something else, or keeps its eps out of sight") from None
    except Exception as error:  # as when it takes channels first
        raise _Unlike(f"it raises {type(error).__name__} on rows of its width") from None


def _replace(module: Any) -> None:
    """The object stays, and with it the parameters, their names, the hooks and every reference to it."""
    shape = _shape_of(module)
    probe = _Probe(module, shape)
    formula = _formula_of(module, probe, shape)
    is_torchs = type(module).forward in (nn.LayerNorm.forward, nn.RMSNorm.forward)
    result_dtype = None if is_torchs else probe.result_dtype()
    module.__class__ = LayerNorm if formula.centred else RMSNorm
    for name in ("weight", "bias")[: 1 + formula.centred]:
        if name not in module._parameters:
            vars(module).pop(name, None)
            module.register_parameter(name, None)
    module.normalized_shape, module.eps, module.result_dtype = shape, formula.eps, result_dtype
    module.elementwise_affine = module.weight is not None
    if not formula.centred:
        module.weight_offset = formula.offset


def replace_norms(model: nn.Module) -> Replacement:
    """Makes each LayerNorm and RMSNorm of a torch, transformers or timm model one of ours, in place.

    A module is replaced only if its own code gives the same results and gradients as our formula does.
    """
    done = Replacement()
    for path, module in model.named_modules():
        is_a_norm = any("norm" in kind.__name__.lower() for kind in type(module).__mro__)
        if is_a_norm and not isinstance(module, LayerNorm | RMSNorm):
            try:
                with (
                    torch.inference_mode(False),
                    torch.enable_grad(),
                    torch.autocast("cuda", enabled=False),
                    torch.autocast("cpu", enabled=False),
                ):
                    _replace(module)
                done.replaced.append(path)
            except _Unlike as why:
                done.left[path] = str(why)
    return done
