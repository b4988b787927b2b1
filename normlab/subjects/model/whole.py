"""Makes the unit for a user's model, and those for its modules."""

import functools
import inspect
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from normlab.core.errors import UsageError
from normlab.judging.tensors import coarsest, dtype_name
from normlab.subjects.callables import refuse_uncallable, signature_of
from normlab.subjects.example.arguments import checked_examples, refuse_misfit
from normlab.subjects.model.stepping import copied, find_tensors
from normlab.subjects.model.unit import Unit
from normlab.subjects.op import Tensors

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "convolution")


class _ProductDtypes(TorchDispatchMode):
    """Shows an autocast that the model switches on for itself."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket.__name__ in _PRODUCTS:
            self.dtypes.add(args[0].dtype)
        return op(*args, **(kwargs or {}))


def reached_by(function: Any) -> dict[Any, Any]:
    """What a callable that is no module holds, by name. Reproducer scripts carry this source."""
    if isinstance(function, functools.partial):
        return reached_by(function.func) | dict(enumerate(function.args)) | function.keywords
    owner = getattr(function, "__self__", function)
    if isinstance(owner, torch.nn.Module):
        return {"model": owner}
    if inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        return {**variables.globals, **variables.nonlocals}
    return dict(getattr(owner, "__dict__", {}))


def modules_of(function: Any) -> dict[str, nn.Module]:
    """As `named_modules` gives them. Where there are several models, a path starts with the model's name."""
    roots = {
        str(name): each for name, each in reached_by(function).items() if isinstance(each, torch.nn.Module)
    }
    roots = {name: getattr(root, "_orig_mod", root) for name, root in roots.items()}
    modules: dict[str, Any] = {}
    memo: set[Any] = set()
    for name, root in roots.items():
        modules |= root.named_modules(memo, prefix=name if len(roots) > 1 else "")
    return modules


def from_factory(factory: Any, device: str) -> tuple[Any, Any]:
    advice = "give a model and an example, or a function of the device that returns (model, example)"
    if isinstance(factory, nn.Module) or inspect.isclass(factory) or not callable(factory):
        raise UsageError(f"there is no example; {advice}")
    made = factory(torch.device(device))
    if not isinstance(made, tuple | list) or len(made) != 2:
        raise UsageError(f"the function returns a {type(made).__name__}; {advice}")
    return made[0], made[1]


def whole_model(model: Any, example: Any, unit: Unit) -> Unit:
    """`unit` gives the settings."""
    model = getattr(model, "_orig_mod", model)  # it may have been compiled already
    if inspect.isclass(model):
        raise UsageError(f"{model.__name__} is a class; give a model that is made from it")
    refuse_uncallable(model, "model")
    examples = checked_examples(example, unit.device)
    if len(examples) > 1:
        raise UsageError("an audit takes one example; put the arguments of one call in a tuple")
    refuse_misfit(signature_of(model), examples[0], "model")
    free: Tensors = {
        str(name): each for name, each in reached_by(model).items() if isinstance(each, nn.Parameter)
    }
    unit = replace(unit, function=model, arguments=examples[0], modules=modules_of(model), free_tensors=free)
    tensors = [*unit.parameters.values(), *find_tensors(unit.arguments).values()]
    if not tensors or any(tensor.is_meta for tensor in tensors):
        raise UsageError("the model and its example hold no tensor, or one on the meta device")
    unit.device = "cuda" if any(tensor.is_cuda for tensor in tensors) else "cpu"
    with _ProductDtypes() as products:
        unit.step(backward=False)
    dtypes = [tensor.dtype for tensor in unit.parameters.values() or tensors]
    dtypes = [dtype for dtype in (*dtypes, *products.dtypes) if dtype_name(dtype)]
    unit.coarsest_dtype = coarsest(*dtypes) if dtypes else torch.float32
    return unit


def parts_of(whole: Unit, paths: tuple[str, ...]) -> dict[str, Unit]:
    """Each module, with the inputs of its first call in eager. One that is never called is left out."""
    parts: dict[str, Unit] = {}
    every_module = list(whole.modules.values())

    def record(path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if path not in parts:
            is_autocast = torch.is_autocast_enabled(whole.device)
            parts[path] = replace(
                whole,
                function=module,
                arguments=copied((list(args), kwargs), every_module, lambda tensor: tensor),
                modules=dict(module.named_modules()),
                autocast=torch.get_autocast_dtype(whole.device) if is_autocast else None,
                with_gradients=torch.is_grad_enabled(),
                free_tensors={},
            )

    with ExitStack() as hooks:
        for path in paths:
            hook = functools.partial(record, path)
            hooks.enter_context(
                whole.modules[path].register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
            )
        whole.step(backward=False)
    return parts
