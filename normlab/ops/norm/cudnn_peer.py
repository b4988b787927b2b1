"""cuDNN's norms as differentiable functions, to time ours against. Needs `nvidia-cudnn-frontend`."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Normalise the last dimension. Raises where cuDNN has no kernel for the shape."""
    return _CudnnLayerNorm.apply(x, weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _CudnnRMSNorm.apply(x, weight, eps)


@dataclass(frozen=True)
class _Problem:
    rows: int
    width: int
    dtype: torch.dtype
    parameter_dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class _Plan:
    """A built cuDNN graph, and its inputs and outputs in the order that `run` takes them."""

    graph: Any
    ports: tuple[Any, ...]

    def run(self, device: torch.device, *tensors: Tensor) -> None:
        import cudnn

        handle = _handle(device)
        cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream(device).cuda_stream)
        workspace = torch.empty(self.graph.get_workspace_size(), dtype=torch.uint8, device=device)
        self.graph.execute(dict(zip(self.ports, tensors, strict=True)), workspace, handle=handle)


@cache
def _handle(device: torch.device) -> int:
    import cudnn

    with torch.cuda.device(device):
        return cudnn.create_handle()


def _new_graph(device: torch.device) -> Any:
    import cudnn

    fp32 = cudnn.data_type.FLOAT
    return cudnn.pygraph(intermediate_data_type=fp32, compute_data_type=fp32, handle=_handle(device))


def _input(graph: Any, rows: int, width: int, dtype: torch.dtype, **options: bool) -> Any:
    return graph.tensor(dim=[rows, width, 1, 1], stride=[width, 1, width, width], data_type=dtype, **options)


def _build(graph: Any, inputs: tuple[Any, ...], outputs: list[Any], dtypes: tuple[torch.dtype, ...]) -> _Plan:
    import cudnn

    for output, dtype in zip(outputs, dtypes, strict=True):
        output.set_output(True).set_data_type(dtype)
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    return _Plan(graph, (*inputs, *outputs))


@cache
def _forward_plan(problem: _Problem) -> _Plan:
    import cudnn

    graph = _new_graph(problem.device)
    x = _input(graph, problem.rows, problem.width, problem.dtype)
    weight = _input(graph, 1, problem.width, problem.parameter_dtype)
    bias = _input(graph, 1, problem.width, problem.parameter_dtype)
    eps = _input(graph, 1, 1, torch.float32, is_pass_by_value=True)
    outputs = graph.layernorm(cudnn.norm_forward_phase.TRAINING, x, weight, bias, eps)
    return _build(graph, (x, weight, bias, eps), outputs, (problem.dtype, torch.float32, torch.float32))


@cache
def _backward_plan(problem: _Problem) -> _Plan:
    graph = _new_graph(problem.device)
    dy = _input(graph, problem.rows, problem.width, problem.dtype)
    x = _input(graph, problem.rows, problem.width, problem.dtype)
    weight = _input(graph, 1, problem.width, problem.parameter_dtype)
    mean = _input(graph, problem.rows, 1, torch.float32)
    rstd = _input(graph, problem.rows, 1, torch.float32)
    outputs = graph.layernorm_backward(dy, x, weight, mean, rstd)
    dtypes = (problem.dtype, problem.parameter_dtype, problem.parameter_dtype)
    return _build(graph, (dy, x, weight, mean, rstd), outputs, dtypes)


class _CudnnLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
        width = x.shape[-1]
        ctx.problem = problem = _Problem(x.numel() // width, width, x.dtype, weight.dtype, x.device)
        y = torch.empty_like(x)
        mean, rstd = (x.new_empty(problem.rows, dtype=torch.float32) for _ in range(2))
        host_eps = torch.tensor(eps, dtype=torch.float32, device="cpu")
        _forward_plan(problem).run(x.device, x, weight, bias, host_eps, y, mean, rstd)
        ctx.save_for_backward(x, weight, mean, rstd)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[override]
        x, weight, mean, rstd = ctx.saved_tensors
        dx, dw, db = torch.empty_like(x), torch.empty_like(weight), torch.empty_like(weight)
        _backward_plan(ctx.problem).run(x.device, dy.contiguous(), x, weight, mean, rstd, dx, dw, db)
        return dx, dw, db, None


@cache
def _rms_forward_plan(problem: _Problem) -> _Plan:
    import cudnn

    graph = _new_graph(problem.device)
    x = _input(graph, problem.rows, problem.width, problem.dtype)
    weight = _input(graph, 1, problem.width, problem.parameter_dtype)
    eps = _input(graph, 1, 1, torch.float32, is_pass_by_value=True)
    training = cudnn.norm_forward_phase.TRAINING
    outputs = graph.rmsnorm(norm_forward_phase=training, input=x, scale=weight, bias=None, epsilon=eps)
    return _build(graph, (x, weight, eps), outputs, (problem.dtype, torch.float32))


@cache
def _rms_backward_plan(problem: _Problem) -> _Plan:
    graph = _new_graph(problem.device)
    dy = _input(graph, problem.rows, problem.width, problem.dtype)
    x = _input(graph, problem.rows, problem.width, problem.dtype)
    weight = _input(graph, 1, problem.width, problem.parameter_dtype)
    rstd = _input(graph, problem.rows, 1, torch.float32)
    dx, dw, _ = graph.rmsnorm_backward(grad=dy, input=x, scale=weight, inv_variance=rstd, has_dbias=False)
    return _build(graph, (dy, x, weight, rstd), [dx, dw], (problem.dtype, problem.parameter_dtype))


class _CudnnRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x, weight = x.contiguous(), weight.contiguous()
        width = x.shape[-1]
        ctx.problem = problem = _Problem(x.numel() // width, width, x.dtype, weight.dtype, x.device)
        y, rstd = torch.empty_like(x), x.new_empty(problem.rows, dtype=torch.float32)
        host_eps = torch.tensor(eps, dtype=torch.float32, device="cpu")
        _rms_forward_plan(problem).run(x.device, x, weight, host_eps, y, rstd)
        ctx.save_for_backward(x, weight, rstd)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        x, weight, rstd = ctx.saved_tensors
        dx, dw = torch.empty_like(x), torch.empty_like(weight)
        _rms_backward_plan(ctx.problem).run(x.device, dy.contiguous(), x, weight, rstd, dx, dw)
        return dx, dw, None
