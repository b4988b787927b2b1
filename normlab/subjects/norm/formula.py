"""LayerNorm and RMSNorm, written out. In float64 this is the truth, and autograd gives its gradients."""

import torch
from torch import Tensor


def moments(x: Tensor, centred: bool) -> tuple[Tensor, Tensor]:
    mean = x.mean(-1, keepdim=True) if centred else torch.zeros_like(x[..., :1])
    variance = (x - mean).square().mean(-1, keepdim=True)
    return mean, variance


def statistics(x: Tensor, eps: float, centred: bool) -> tuple[Tensor, Tensor]:
    mean, variance = moments(x, centred)
    return mean, 1 / (variance + eps).sqrt()


def normalise(x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return (x - mean) * rstd * weight + bias
