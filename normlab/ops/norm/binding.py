"""Gives every target, module class or function, the same way of being called."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from normlab.core.cases import Case
from normlab.core.errors import UsageError
from normlab.core.evidence import CallSource

_ROLES = {
    "weight": ("weight", "w", "gamma", "g", "gain", "scale"),
    "bias": ("bias", "b", "beta", "shift"),
    "eps": ("eps", "epsilon", "variance_epsilon"),
    "normalized_shape": ("normalized_shape",),
}


Arguments = tuple[list[Any], dict[str, Any]]


@dataclass(frozen=True)
class Subject:
    function: Callable[..., Any]  # what gets compiled
    bind: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Arguments]  # from x, weight and bias
    roles: frozenset[str]  # which of weight and bias it has
    spelling: CallSource


def _role(name: str) -> str | None:
    return next((role for role, names in _ROLES.items() if name.lower().strip("_") in names), None)


def _from_module_class(cls: type[nn.Module], case: Case, like: torch.Tensor) -> Subject:
    accepted = inspect.signature(cls).parameters
    options: dict[str, Any] = {name: case.eps for name in accepted if _role(name) == "eps"}
    if case.op == "layer_norm" and "bias" in accepted and accepted["bias"].default is False:
        options["bias"] = True
    module = cls(case.width, **options).to(like.device, like.dtype)
    keywords = "".join(f", {name}={value!r}" for name, value in options.items())
    setup = [f"norm = target({case.width}{keywords}).to(device, dtype)"]
    for owner, part in module.named_modules():
        for name in _ROLES["eps"]:
            if isinstance(getattr(part, name, None), float) and getattr(part, name) != case.eps:
                setattr(part, name, case.eps)
                setup.append(f"norm.get_submodule({owner!r}).{name} = eps")
    paths = [path for path, parameter in module.named_parameters() if parameter.numel() == case.width]
    by_role = {role: path for path in paths if (role := _role(path.rpartition(".")[2])) in ("weight", "bias")}
    unnamed = (path for path in paths if path not in by_role.values())
    by_role |= dict(
        zip([role for role in ("weight", "bias") if role not in by_role], list(unnamed), strict=False)
    )
    shapes = {path: module.get_parameter(path).shape for path in by_role.values()}

    def bind(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Arguments:
        for role, path in by_role.items():
            tensor = weight if role == "weight" else bias
            owner, _, name = path.rpartition(".")
            delattr(module.get_submodule(owner), name)  # a parameter's slot takes only parameters
            setattr(
                module.get_submodule(owner),
                name,
                tensor.view(shapes[path]) if len(shapes[path]) > 1 else tensor,
            )
        return [x], {}

    binding = tuple(f"norm.{path} = {role}" for role, path in by_role.items())
    roles = frozenset(map(str, by_role))
    return Subject(
        module, bind, roles, CallSource(tuple(setup), binding, "x", tuple(sorted(roles, reverse=True)))
    )


def _argument_roles(parameters: list[inspect.Parameter], op: str) -> list[str | None]:
    """By name where the names tell, and else by position in (x, weight, bias, eps)."""
    roles = ["x", *(_role(parameter.name) for parameter in parameters[1:])]
    required = [i for i, p in enumerate(parameters) if roles[i] is None and p.default is p.empty]
    missing = [role for role in ("weight", "bias", "eps") if role not in roles]
    if len(required) < len(missing) and "bias" in missing and (op == "rms_norm" or "eps" in roles):
        missing.remove("bias")
    if len(required) > len(missing):
        names = ", ".join(parameter.name for parameter in parameters)
        raise UsageError(f"the target takes ({names}); wrap it in a function of (x, weight, bias, eps)")
    for index, role in zip(required, missing, strict=False):
        roles[index] = role
    return roles


def _from_function(target: Any, case: Case) -> Subject:
    described = getattr(target, "_init_fn", target)  # a torch.library custom op
    function = target
    owner: Any = getattr(target, "__self__", target)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        described = owner.forward

        def function(*args: Any) -> Any:
            return owner.apply(*args)

    try:
        declared = list(inspect.signature(described).parameters.values())
    except ValueError:  # a C++ function
        declared = []
    parameters = [p for p in declared if p.name != "ctx" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if len(parameters) <= 1 and (not declared or any(p.kind is p.VAR_POSITIONAL for p in declared)):
        positional = inspect.Parameter.POSITIONAL_ONLY
        parameters = [inspect.Parameter(name, positional) for name in ("x", "weight", "bias", "eps")]
    roles = _argument_roles(parameters, case.op)
    without_bias = case.op == "rms_norm"
    held = frozenset(role for role in roles if role == "weight" or (role == "bias" and not without_bias))

    def bind(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Arguments:
        values: dict[Any, Any] = {"x": x, "weight": weight, "bias": None if without_bias else bias}
        values |= {"eps": case.eps, "normalized_shape": (case.width,)}
        given = [(p, values.get(role, p.default)) for p, role in zip(parameters, roles, strict=True)]
        keywords = {p.name: value for p, value in given if p.kind is p.KEYWORD_ONLY}
        return [value for p, value in given if p.name not in keywords], keywords

    words: dict[Any, str] = {role: role for role in ("x", "eps", *held)} | {"normalized_shape": "(width,)"}
    arguments = ", ".join(
        f"{p.name}=" * (p.kind is p.KEYWORD_ONLY) + words.get(role, "None" if role else repr(p.default))
        for p, role in zip(parameters, roles, strict=True)
    )
    setup = "norm = target.apply" if inspect.isclass(target) else "norm = target"
    return Subject(
        function, bind, held, CallSource((setup,), (), arguments, tuple(sorted(held, reverse=True)))
    )


def adapt(target: Any, case: Case, like: torch.Tensor) -> Subject:
    if inspect.isclass(target) and issubclass(target, nn.Module):
        return _from_module_class(target, case, like)
    if not callable(target) or isinstance(target, nn.Module) or hasattr(target, "warmup"):
        raise UsageError(
            f"the target is of type {type(target).__name__}; name a module class that takes the width, "
            "or a function of (x, weight, bias, eps)"
        )
    return _from_function(target, case)
