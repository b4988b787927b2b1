"""DTensors. Rows are independent, so each rank normalises its own and nothing is gathered."""

from collections.abc import Callable
from math import prod
from typing import Any

from torch import Tensor


def is_sharded(*tensors: Tensor | None) -> bool:
    # By name, since importing the class is slow, and not every build of torch has it.
    return any(type(tensor).__name__ == "DTensor" for tensor in tensors)


def _local(tensor: Any, placements: list[Any], of_gradient: list[Any]) -> Tensor | None:
    if tensor is None:
        return None
    if tuple(tensor.placements) != tuple(placements):
        tensor = tensor.redistribute(tensor.device_mesh, placements)
    return tensor.to_local(grad_placements=of_gradient)


def on_local_rows(
    norm: Callable[..., tuple[Tensor, ...]],
    x: Any,
    residual: Any,
    normalized_shape: tuple[int, ...],
    weight: Any,
    bias: Any,
) -> tuple[Tensor, ...]:
    """`norm` takes the other arguments, as plain tensors. Its results have the shape of x."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh = x.device_mesh if isinstance(x, DTensor) else None
    for tensor in (x, residual, weight, bias):
        if tensor is not None and not (isinstance(tensor, DTensor) and tensor.device_mesh == mesh):
            raise RuntimeError("got mixed torch.Tensor and DTensor, or two meshes: all must be on one mesh")
    if residual is not None and residual.shape != x.shape:
        raise RuntimeError(f"Expected residual to be of same shape as input, but got {list(residual.shape)}")

    leading = x.ndim - len(normalized_shape)
    by_rows = [each if each.is_shard() and each.dim < leading else Replicate() for each in x.placements]
    whole = [Replicate() for _ in by_rows]
    # A rank's dw and db cover only its own rows.
    shares = [Partial() if each.is_shard() else Replicate() for each in by_rows]

    inputs = _local(x, by_rows, by_rows), _local(residual, by_rows, by_rows)
    results = norm(*inputs, normalized_shape, _local(weight, whole, shares), _local(bias, whole, shares))
    strides = tuple(prod(x.shape[i + 1 :]) for i in range(x.ndim))
    return tuple(DTensor.from_local(each, mesh, by_rows, shape=x.shape, stride=strides) for each in results)
