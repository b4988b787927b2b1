"""Puts an op between two other layers. Reproducer scripts carry the source of these functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten


def between_layers(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function to compile. Its layers are trainable but change no value, so the truth stays as it is."""

    def with_branch(x: Any, linear: list[torch.Tensor]) -> Any:
        if not linear or (x.shape[-1:], x.dtype) != (linear[0].shape[:1], linear[0].dtype):
            return x
        return x + torch.nn.functional.linear(x.new_ones(*x.shape[:-1], 8), *linear).to(x.dtype)

    def model(first: list[Any], last: list[Any], gain: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        leaves = [with_branch(x, linear) for x, linear in zip(leaves, first, strict=True)]
        args, kwargs = tree_unflatten(leaves, structure)
        result = function(*args, **kwargs)
        return tree_map_only(
            torch.Tensor, lambda y: with_branch(y * gain.to(y), last) if y.requires_grad else y, result
        )

    return model


def with_layers(model: Callable[..., Any], writes_inputs: bool) -> Callable[..., Any]:
    """Calls a model from `between_layers` as its op would be called. An op must get the inputs it writes."""

    def linear(x: torch.Tensor, has_bias: bool) -> list[torch.Tensor]:
        shapes = [(x.shape[-1], 8), *[(x.shape[-1],)] * has_bias]
        return [torch.nn.Parameter(x.new_zeros(shape)) for shape in shapes]

    def call(*args: Any, **kwargs: Any) -> Any:
        leaves = tree_leaves((args, kwargs))
        tensors = [x for x in leaves if torch.is_tensor(x)]
        storages = [x.untyped_storage().data_ptr() for x in tensors]
        # A layer's result has no other layout, and shares its memory with nothing.
        alone = [x for x, storage in zip(tensors, storages, strict=True) if storages.count(storage) == 1]
        activations = [x for x in alone if x.ndim and x.is_contiguous() and not (x.is_leaf or writes_inputs)]
        # One bias is enough, and two with the same gradient break Inductor's C++ in torch 2.11.
        first = [
            linear(x, x is activations[0]) if any(x is each for each in activations) else [] for x in leaves
        ]
        last = linear(activations[0], True) if activations else []
        gain = torch.nn.Parameter(torch.ones((), device=tensors[0].device if tensors else None))
        return model(first, last, gain, *args, **kwargs)

    return call


def donated_storages(tensors: Any) -> set[int]:
    """The addresses of the saved tensors that a compiled backward of these may write over."""
    waiting, seen, addresses = [getattr(each, "grad_fn", None) for each in tensors], {None}, set()
    while waiting:
        node: Any = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            metadata: Any = getattr(getattr(node, "_forward_cls", None), "metadata", None)
            for index in getattr(metadata, "bw_donated_idxs", None) or ():
                saved = node.saved_tensors[index - metadata.num_symints_saved_for_bw :][:1]
                addresses |= {each.untyped_storage().data_ptr() for each in saved}
    return addresses
