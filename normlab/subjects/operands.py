"""Copies of operands, as a call receives them."""

from collections.abc import Callable

import torch


def gradient_generator(seed: int, device: torch.device | str = "cpu") -> torch.Generator:
    """With the inputs' own seed, the upstream gradient would equal the first of them."""
    return torch.Generator(device).manual_seed(seed ^ 0x9E3779B9)


def distinct(tensor: torch.Tensor) -> torch.Tensor:
    """Without the repeats of an expanded dimension, so that it can be written to."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def is_mostly_unused(storage_bytes: int, views: list[torch.Tensor]) -> bool:
    return storage_bytes > 2**24 + 4 * sum(view.numel() * view.element_size() for view in views)


def span(tensor: torch.Tensor) -> int:
    """How many elements of its storage lie from its first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def span_of(views: list[torch.Tensor], values: list[torch.Tensor]) -> tuple[torch.Tensor, int]:
    """New memory from the first view to the last, with these values in them, and its offset in the old."""
    ends = [view.storage_offset() + span(view) - 1 for view in views]
    start = int(min(view.storage_offset() for view in views)) // 256 * 256  # keeps the alignment
    count, like = max(int(max(ends)) + 1 - start, 1), values[0]
    if like.device.type == "cpu":  # pages that nothing touches cost nothing
        flat = torch.frombuffer(__import__("mmap").mmap(-1, count * like.element_size()), dtype=like.dtype)
    else:
        flat = like.new_zeros(count)
    for view, own in zip(views, values, strict=True):
        place = distinct(flat.as_strided(view.shape, view.stride(), view.storage_offset() - start))
        place.copy_(own.view(place.shape))
    return flat, start


def copies(
    tensors: dict[str, torch.Tensor],
    change: Callable[[str, torch.Tensor], torch.Tensor] | None = None,
    device: str | None = None,
) -> dict[str, torch.Tensor]:
    """With the same strides, alignment and shared storage. `change` maps floating values to others."""
    groups: dict[object, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        groups.setdefault((tensor.untyped_storage().data_ptr() or name, tensor.dtype), {})[name] = tensor

    def copied(name: str, flat: torch.Tensor) -> torch.Tensor:
        changed = change(name, flat) if change and (flat.is_floating_point() or flat.is_complex()) else flat
        return changed.to(device or flat.device, copy=changed is flat)

    found = {}
    for group in groups.values():
        (name, first), views = next(iter(group.items())), [each.detach() for each in group.values()]
        if is_mostly_unused(first.untyped_storage().nbytes(), views):
            flat, start = span_of(views, [copied(name, distinct(view).flatten()) for view in views])
        else:
            flat, start = copied(name, first.new_empty(0).set_(first.untyped_storage())), 0
        for name, view in group.items():
            layout = view.storage_offset() - start, view.shape, view.stride()
            found[name] = flat.new_empty(0).set_(flat.untyped_storage(), *layout)
            found[name] = found[name].conj() if view.is_conj() else found[name]
    return {name: found[name] for name in tensors}


def laid_out(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    """The same values in a view. Its storage is large enough for a dense read to stay in bounds."""
    if layout == "expanded":  # of a tensor of ones
        return torch.eye(1, tensor.numel(), device=tensor.device, dtype=tensor.dtype)[0, 0].expand(
            tensor.shape
        )
    if layout == "offset":
        return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    if layout == "odd-strided":  # is_contiguous() ignores the stride of a dimension of size 1
        dense = tensor.contiguous()
        strides = [
            (1 if stride > 1 else 2) if size == 1 else stride
            for size, stride in zip(dense.shape, dense.stride(), strict=True)
        ]
        return dense.as_strided(dense.shape, strides)
    if layout in ("transposed", "permuted"):
        other = -1 if layout == "transposed" else 1
        return tensor.transpose(0, other).contiguous().transpose(0, other)
    if layout == "cropped":  # as heads cut from a fused QKV: no single stride steps through all rows
        *leading, rows, width = tensor.shape
        return tensor.new_zeros(*leading, 3 * rows, width)[..., :rows, :].copy_(tensor)
    width = tensor.shape[-1]
    storage = tensor.new_zeros(*tensor.shape[:-1], 2 * width)
    return (storage[..., :width] if layout == "sliced" else storage[..., ::2]).copy_(tensor)


class Activation(torch.autograd.Function):
    """Makes a leaf look like the result of an earlier layer, which a kernel may write in place."""

    @staticmethod
    def forward(ctx: object, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: object, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def as_in_a_model(
    tensors: dict[str, torch.Tensor], trainable: list[str], parameters: list[str]
) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """The tensors to pass, and the leaves that their gradients arrive at."""
    passed, leaves = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        if name in parameters and tensor.requires_grad:  # a model's own, which an optimiser may hold
            passed[name] = leaves[name] = tensor
        elif name in parameters:
            passed[name] = leaves[name] = torch.nn.Parameter(tensor, requires_grad=name in trainable)
        elif name in trainable:
            leaves[name] = tensor.detach().requires_grad_()
            passed[name] = Activation.apply(leaves[name])
    return passed, {name: leaves[name] for name in trainable}


def other_values(name: str, storage: torch.Tensor) -> torch.Tensor:
    """For a call that only disturbs the one that is judged. Signs stay, for the sake of logarithms."""
    return ((storage if storage.is_complex() else storage.float()).roll(1) / 2).to(storage.dtype)


def layouts_for(name: str, tensor: torch.Tensor) -> list[str]:
    """The ways in which this tensor could lie in memory besides densely."""
    long = [size > 1 for size in tensor.shape]
    possible = {
        "transposed": len(long) > 1 and long[0] and long[-1],
        "sliced": any(long[:-1]),
        "stepped": any(long),
        "permuted": len(long) > 2 and long[0] and long[1],
        "cropped": any(long[:-2]),
        "offset": any(long),
        "odd-strided": any(long) and not all(long),
    }
    return [f"{name} {layout}" for layout, applies in possible.items() if applies]
