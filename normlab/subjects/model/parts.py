"""A model's modules: the call that each gets, and its like in a reference. Reproducers carry this source."""

import copy
import functools
import inspect
import re
from typing import Any

import torch

from normlab.subjects.model.holdings import Holdings
from normlab.subjects.model.program import Program
from normlab.subjects.nested import copied, find_tensors


def compiler_in_force() -> Any:
    """The outermost `torch.compile` that the running code is within, as a decorator. None outside any."""
    frame, found = inspect.currentframe(), None
    while frame:
        if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame":
            kind = type(context := frame.f_locals.get("self")).__name__
            if kind == "DisableContext" and frame.f_code.co_name == "_fn":
                break
            found = context if kind == "OptimizeContext" else found
        frame = frame.f_back
    return found


def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Modules that go through one compiled function share their graphs."""
    return module(*args, **kwargs)


def recorded_calls(whole: Program, paths: Any) -> dict[str, dict[str, Any]]:
    """Each one's first call in an eager step, or its first with gradients, as under checkpointing."""
    calls = {}  # type: dict[str, dict[str, Any]]
    shared = {id(each): each for each in whole.holdings.modules.values()}

    def record(path: str, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if path not in calls or (torch.is_grad_enabled() and not calls[path]["backward"]):
            is_cast = torch.is_autocast_enabled(whole.device)
            with torch.no_grad():
                arguments = copied((list(args), kwargs), shared)
            calls[path] = {
                "arguments": arguments,
                "backward": torch.is_grad_enabled(),
                "autocast": torch.get_autocast_dtype(whole.device) if is_cast else None,
                "compiler": calls[path]["compiler"] if path in calls else compiler_in_force(),
            }

    def add_hooks(hooks: Any) -> None:
        for path in paths:
            module, hook = whole.holdings.modules[path], functools.partial(record, path)
            hooks.enter_context(module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))

    whole.step_with_hooks(add_hooks)
    return calls


def part_of(whole: Program, path: str, call: dict[str, Any], in_fp32: bool = False) -> Program:
    whole.holdings.reset()
    module, arguments = whole.holdings.modules[path], call["arguments"]
    if in_fp32:
        floating = [each for each in find_tensors(arguments).values() if each.is_floating_point()]
        wide = {id(each): each.detach().float().requires_grad_(each.requires_grad) for each in floating}
        module, arguments = copy.deepcopy(module).float(), copied(arguments, wide)
    autocast = None if in_fp32 else call["autocast"]
    settings = whole.seed, call["backward"], autocast, whole.is_evaluated, whole.has_dropout
    return Program(module, arguments, Holdings(module), *settings)


def unwrapped(name: str) -> str:
    """The same for a tensor or a module in two models, of which one is compiled, parallel or checkpointed."""
    name = re.sub(r"(?:^|(?<=\.))(_orig_mod|_checkpoint_wrapped_module)(\.|$)|^module(\.|$)", "", name)
    return name.removesuffix(".").replace("output[0]", "output")


def counterpart(path: str, other: Holdings) -> str | None:
    return next((each for each in other.modules if unwrapped(each) == unwrapped(path)), None)


def in_the_dtypes_of(model: Holdings, reference: Any) -> Any:
    """A reference may be wider than the model, but its modules must take the model's activations."""
    dtypes = {unwrapped(name): each.dtype for name, each in model.tensors.items() if each.is_floating_point()}
    owned = reference.state_dict(keep_vars=True) if isinstance(reference, torch.nn.Module) else {}
    owned |= dict(reference.named_buffers()) if owned else {}
    cast = {}
    for name, tensor in owned.items():
        if torch.is_tensor(tensor) and dtypes.get(unwrapped(name), tensor.dtype) != tensor.dtype:
            values = tensor.detach().to(dtypes[unwrapped(name)])
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            cast[id(tensor)] = torch.nn.Parameter(values, tensor.requires_grad) if is_parameter else values
    return copy.deepcopy(reference, cast) if cast else reference


def start_both_backwards(
    program: Program, parts: dict[str, Any], reference: Program, theirs: dict[str, Any]
) -> dict[str, str]:
    """From the same gradients, at the outputs that both have. Gives the reference's name for each."""
    names = {unwrapped(name): name for name, part in theirs.items() if part is not None}
    shared = {
        name: names[unwrapped(name)] for name in parts if parts[name] is not None and unwrapped(name) in names
    }
    program.start_backward_from({name: theirs[other] for name, other in shared.items()})
    reference.upstream = {shared[name]: each for name, each in program.upstream.items()}
    return shared
