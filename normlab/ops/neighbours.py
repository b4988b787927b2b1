"""Puts an op between two other layers. Reproducer scripts carry the source of these functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten


def between_layers(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function to compile. Its layers are trainable but change no value, so the truth stays as it is."""

    def model(gains: list[Any], last_gain: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        pairs = zip(leaves, gains, strict=True)
        args, kwargs = tree_unflatten([x if gain is None else x * gain for x, gain in pairs], structure)
        result = function(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda y: y * last_gain.to(y) if y.requires_grad else y, result)

    return model


def with_layers(model: Callable[..., Any], writes_inputs: bool) -> Callable[..., Any]:
    """Calls a model from `between_layers` as its op would be called. An op must get the inputs it writes."""

    def gain_for(x: Any) -> torch.Tensor | None:
        is_activation = torch.is_tensor(x) and x.is_floating_point() and not x.is_leaf
        return torch.nn.Parameter(x.new_ones(x.shape[-1:])) if is_activation and not writes_inputs else None

    def call(*args: Any, **kwargs: Any) -> Any:
        leaves = tree_leaves((args, kwargs))
        device = next((leaf.device for leaf in leaves if torch.is_tensor(leaf)), None)
        last_gain = torch.nn.Parameter(torch.ones((), device=device))
        return model([gain_for(leaf) for leaf in leaves], last_gain, *args, **kwargs)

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
