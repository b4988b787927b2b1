"""Works out how to pass x, weight, bias and eps to a norm, and refuses where that would be a guess."""

import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from normlab.core.cases import Case
from normlab.core.errors import USE_A_REFERENCE, UsageError
from normlab.core.finding import listed
from normlab.judging.tensors import torch_dtype
from normlab.subjects.callables import as_function, refuse_uncallable, signature_of, untried
from normlab.subjects.op import Arguments, Tensors

# A role goes to the one name that matches its earliest pattern, so `weight` wins over a gate called `g`.
_PATTERNS = {
    "weight": (r"weights?", r"w|wt|gamma", r"(norm|ln|rms)_?(weight|w|scale)", r"g|gain|scale"),
    "bias": (r"bias(es)?", r"b|beta", r"(norm|ln)_?(bias|b)", r"shift"),
    "eps": (r"eps(ilon)?", r"\w+_eps(ilon)?", r"e"),
    "normalized_shape": (r"normali[sz]ed_shape",),
}
_DOCUMENTED = inspect.signature(lambda x, weight, bias, eps, /: None)


@dataclass(frozen=True)
class Binding:
    function: Callable[..., Any]
    arguments: Callable[[Tensors], Arguments]  # a module takes its parameters from the tensors here
    parameters: tuple[str, ...]  # which of weight and bias it has
    takes_eps: bool
    call: str  # for people to read
    gaps: list[str]
    # The same as Python, for a script that has `target` and `device`, and tensors `t`.
    setup_source: list[str]
    call_source: list[str]
    optional: tuple[str, ...] = ()  # those of its parameters that are None by default


def _roles(names: Iterable[str]) -> dict[str, str]:
    """For each name that clearly stands for one of a norm's arguments, which."""
    names, roles = list(names), {}
    for role, patterns in _PATTERNS.items():
        for pattern in patterns:
            found = [
                name for name in names if re.fullmatch(pattern, name.rpartition(".")[2].strip("_").lower())
            ]
            if len(found) == 1:
                roles[found[0]] = role
            if found:
                break
    return roles


def _named(signature: inspect.Signature | None) -> list[inspect.Parameter]:
    parameters = signature.parameters.values() if signature else ()
    return [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _refuse_unknown(what: str, parameters: list[inspect.Parameter], known: Iterable[str]) -> None:
    if unknown := [each.name for each in parameters if each.default is each.empty and each.name not in known]:
        raise UsageError(
            f"{what} requires {listed(unknown)}, which is not clearly one of a norm's x, weight, bias and "
            f"eps; rename it if it is, or else {USE_A_REFERENCE}"
        )


def _parameter_paths(module: nn.Module, width: int) -> dict[str, str]:
    """The module's weight and bias: by name, or else by starting as all ones or all zeros."""
    parameters = dict(module.named_parameters())
    per_channel = [path for path, parameter in parameters.items() if parameter.numel() == width]
    paths = {role: path for path, role in _roles(per_channel).items() if role in ("weight", "bias")}
    for role, start in (("weight", 1), ("bias", 0)):
        fitting = [
            path for path in per_channel if path not in paths.values() and (parameters[path] == start).all()
        ]
        if role not in paths and len(fitting) == 1:
            paths[role] = fitting[0]
    if others := [path for path in parameters if path not in paths.values()]:
        raise UsageError(f"the module has {listed(others, 4)} besides a norm's parameters; {USE_A_REFERENCE}")
    return {role: paths[role] for role in ("weight", "bias") if role in paths}


def _set_eps(module: nn.Module, eps: float) -> list[str]:
    """For a module whose constructor does not take it. Gives the attributes that hold it."""
    paths = []
    for owner, part in module.named_modules():
        numbers = [name for name, value in vars(part).items() if isinstance(value, float)]
        for name in (name for name, role in _roles(numbers).items() if role == "eps"):
            setattr(part, name, eps)
            paths.append(f"{owner}.{name}".lstrip("."))
    return paths


def _attribute_source(path: str) -> str:
    owner, _, name = path.rpartition(".")
    return f"function.get_submodule({owner!r}).{name}" if owner else f"function.{name}"


def _from_module_class(cls: type[nn.Module], case: Case, device: str) -> Binding:
    declared = _named(inspect.signature(cls))[1:]
    options: dict[str, Any] = {
        name: case.eps for name, role in _roles(each.name for each in declared).items() if role == "eps"
    }
    takes_eps = bool(options)
    if case.op == "layer_norm" and any(each.name == "bias" and each.default is False for each in declared):
        options["bias"] = True
    _refuse_unknown("the module's constructor", declared, options)
    dtype = torch_dtype(case.usage.parameter_dtype or case.dtype)
    module = cls(case.width, **options).to(device, dtype)
    forward = signature_of(module)
    _refuse_unknown("the module's forward", _named(forward)[1:], ())
    eps_paths = _set_eps(module, case.eps)
    paths = _parameter_paths(module, case.width)
    shapes = {role: tuple(module.get_parameter(path).shape) for role, path in paths.items()}

    def arguments(tensors: Tensors) -> Arguments:
        is_new_layer = any(attrgetter(path)(module) is not tensors[role] for role, path in paths.items())
        for role, path in paths.items():
            owner, _, name = path.rpartition(".")
            tensor = tensors[role].view(shapes[role]) if len(shapes[role]) > 1 else tensors[role]
            delattr(module.get_submodule(owner), name)  # a parameter's slot takes only parameters
            setattr(module.get_submodule(owner), name, tensor)
        if case.usage.eval_mode and (is_new_layer or module.training):
            module.train()  # a module may pack its parameters as it switches, so it does that with these
            module.eval()
        return [tensors["x"]], {}

    call_source = []
    for role, path in paths.items():
        view = f".view({shapes[role]})" if len(shapes[role]) > 1 else ""
        call_source += [f"del {_attribute_source(path)}", f'{_attribute_source(path)} = t["{role}"]{view}']
    if case.usage.eval_mode:
        changes = [f'{_attribute_source(path)} is not t["{role}"]' for role, path in paths.items()]
        switches = "switches = " + " or ".join(["function.training", *changes])
        call_source = [switches, *call_source, "if switches:", "    function.train()", "    function.eval()"]
    made = ", ".join([str(case.width), *(f"{name}={value!r}" for name, value in options.items())])
    given = listed(f"{role} as .{path}" for role, path in paths.items())
    settings = [each for each in declared if each.name not in ("device", "dtype")]
    return Binding(
        function=module,
        arguments=arguments,
        parameters=tuple(paths),
        takes_eps=takes_eps or bool(eps_paths),
        call=f"{cls.__name__}({made})(x)" + (f", with {given}" if given else ""),
        gaps=untried([*settings, *_named(forward)[1:]], set(options)),
        setup_source=[f"function = target({made}).to(device, {dtype})"]
        + [f"{_attribute_source(path)} = {case.eps!r}" for path in eps_paths],
        call_source=[*call_source, 'result = run(t["x"])'],
    )


def _from_function(target: Any, case: Case) -> Binding:
    signature = signature_of(target)
    declared = _named(signature)
    if signature is None or (len(declared) <= 1 and re.search(r"(?<!\*)\*\w", str(signature))):
        declared = _named(_DOCUMENTED)  # it takes *args, and so says nothing of itself
    if not declared:
        raise UsageError(f"the target takes no argument, so it is not a norm; {USE_A_REFERENCE}")
    # A number as the default, as in scale=1.0, means that the argument is no tensor.
    eligible = [each for each in declared[1:] if not isinstance(each.default, int | float)]
    roles = _roles(each.name for each in eligible)
    roles = {name: role for name, role in roles.items() if role != "eps"}
    roles |= {
        name: role for name, role in _roles(each.name for each in declared[1:]).items() if role == "eps"
    }
    roles[declared[0].name] = "x"
    _refuse_unknown("the target", declared, roles)
    held = ("weight", "bias") if case.op == "layer_norm" else ("weight",)
    parameters = tuple(role for role in held if role in roles.values() and role not in case.usage.omitted)
    defaults = {roles.get(each.name): each.default for each in declared}
    constants = {"eps": case.eps, "normalized_shape": (case.width,), "weight": None, "bias": None}

    def passed(tensors: dict[str, Any]) -> list[tuple[inspect.Parameter, Any]]:
        values: dict[Any, Any] = constants | {name: tensors[name] for name in ("x", *parameters)}
        return [(each, values.get(roles.get(each.name), each.default)) for each in declared]

    def arguments(tensors: Tensors) -> Arguments:
        values = passed(tensors)
        keywords = {each.name: value for each, value in values if each.kind is each.KEYWORD_ONLY}
        return [value for each, value in values if each.name not in keywords], keywords

    def written_out(spell: str, named: bool) -> str:
        words = []
        for each, value in passed(dict.fromkeys(("x", *parameters))):
            role = roles.get(each.name)
            text = spell.format(role) if role in ("x", *parameters) else repr(value)
            needs_name = each.kind is each.KEYWORD_ONLY or (named and text != each.name)
            words.append(f"{each.name}={text}" if needs_name else text)
        return ", ".join(words)

    given = {name for name, role in roles.items() if role != "bias" or "bias" in parameters}
    return Binding(
        function=as_function(target),
        arguments=arguments,
        parameters=parameters,
        takes_eps="eps" in roles.values(),
        call=f"{case.name.rpartition(':')[2]}({written_out('{}', named=True)})",
        gaps=untried(declared, given),
        setup_source=["function = target.apply" if inspect.isclass(target) else "function = target"],
        call_source=["result = run(" + written_out('t["{}"]', named=False) + ")"],
        optional=tuple(role for role in parameters if defaults[role] is None),
    )


def bind(target: Any, case: Case, device: str) -> Binding:
    if inspect.isclass(target) and issubclass(target, nn.Module):
        return _from_module_class(target, case, device)
    if isinstance(target, torch.nn.Module):
        raise UsageError(
            f"the target is a module, not a module class that takes the width; {USE_A_REFERENCE}"
        )
    refuse_uncallable(target, "target")
    return _from_function(target, case)
