"""One training step that leaves a model as it was. Reproducer scripts carry the source of these functions."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


def find_tensors(value: Any, name: str = "", depth: int = 8) -> dict[str, torch.Tensor]:
    """By their paths through containers and objects, such as a cache of keys and values."""
    if isinstance(value, torch.Tensor):
        return {name.lstrip(".") or "output": value}
    if not depth or callable(value) or inspect.ismodule(value):
        return {}
    if isinstance(value, list | tuple):
        members = {f"{name or 'output'}[{index}]": each for index, each in enumerate(value)}
    else:
        fields = {key: getattr(value, key, None) for key in getattr(value, "__dataclass_fields__", ())}
        is_mapping = hasattr(value, "keys") and hasattr(value, "items")
        attributes = value if is_mapping else getattr(value, "__dict__", fields)
        members = {f"{name}.{key}": each for key, each in attributes.items()}
    return {
        path: tensor
        for key, each in members.items()
        for path, tensor in find_tensors(each, key, depth - 1).items()
    }


def copied(value: Any, modules: list[torch.nn.Module], change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """With new tensors that are cut off from their history. Modules and their parameters stay shared."""
    memo: dict[int, Any] = {
        id(each): each for module in modules for each in (module, *module.parameters(False))
    }
    for tensor in find_tensors(value).values():
        if id(tensor) not in memo:
            values = change(tensor.detach())
            is_dense = 0 in tensor.stride() or not tensor.numel()
            new = (
                values.clone()
                if is_dense
                else values.new_empty_strided(tensor.shape, tensor.stride()).copy_(values)
            )
            memo[id(tensor)] = new.requires_grad_(tensor.requires_grad)
    return copy.deepcopy(value, memo)


@contextmanager
def restoring(modules: list[torch.nn.Module]) -> Iterator[None]:
    """Undoes what a step does to modules: updated buffers, and attributes such as cached tables."""
    saved = [(module, dict(vars(module)), dict(module._buffers)) for module in modules]
    buffers = {id(each): (each, each.data) for module in modules for each in module.buffers(False)}
    for buffer, values in buffers.values():
        buffer.data = values.clone()
    try:
        yield
    finally:
        for buffer, values in buffers.values():
            buffer.data = values
        for module, attributes, own_buffers in saved:
            vars(module).clear()
            vars(module).update(attributes)
            module._buffers.update(own_buffers)


def run_backward(result: Any, inputs: dict[str, torch.Tensor], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """From the result's loss, or else from random gradients that `dtype` can hold."""
    outputs = {name: tensor for name, tensor in find_tensors(result).items() if tensor.requires_grad}
    for tensor in inputs.values():
        tensor.grad = None
    if "loss" in outputs:
        outputs["loss"].sum().backward()
    elif outputs:
        # From integers, which are drawn alike whatever dtype the model computes in.
        span = round(1 / torch.finfo(dtype).eps) if dtype.itemsize < 8 else 2**23
        gradients = []
        for index, tensor in enumerate(outputs.values()):
            generator = torch.Generator(tensor.device).manual_seed(index)
            steps = torch.randint(
                -2 * span, 2 * span + 1, tensor.shape, generator=generator, device=tensor.device
            )
            gradients.append(steps.to(tensor.dtype) / span)
        torch.autograd.backward(list(outputs.values()), gradients)
    found = {
        f"{name}.grad": tensor.grad.to_dense() for name, tensor in inputs.items() if tensor.grad is not None
    }
    for tensor in inputs.values():
        tensor.grad = None
    return found


def as_activations(arguments: Any, modules: list[torch.nn.Module]) -> Any:
    """No longer leaves, so that a module may write to them in place as it could in its model."""
    memo: dict[int, Any] = {
        id(each): each for module in modules for each in (module, *module.parameters(False))
    }
    for tensor in find_tensors(arguments).values():
        is_new_leaf = tensor.requires_grad and id(tensor) not in memo and 0 not in tensor.stride()
        new = tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor) if is_new_leaf else tensor
        memo.setdefault(id(tensor), new)
    return copy.deepcopy(arguments, memo)


def zero_dropout(modules: list[torch.nn.Module]) -> None:
    """They stay in training mode, so nothing else about their path changes."""
    for module in modules:
        for name, value in list(vars(module).items()):
            if (
                isinstance(value, float)
                and "drop" in (type(module).__name__ if name == "p" else name).lower()
            ):
                setattr(module, name, 0.0)
