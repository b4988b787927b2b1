"""cuDNN's norms as differentiable functions, to time ours against. Needs `nvidia-cudnn-frontend`."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Normalise the last dimension. Raises where cuDNN has no kernel for the shape."""
    return _CudnnNorm.apply(eps, x, weight, bias)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _CudnnNorm.apply(eps, x, weight)


@dataclass(frozen=True)
class _Problem:
    rows: int
    width: int
    dtype: torch.dtype
    parameter_dtype: torch.dtype
    device: torch.device
    centred: bool

    @property
    def count(self) -> int:
        """Of parameters, and of statistics: weight and bias with mean and rstd, or weight with rstd."""
        return 2 if self.centred else 1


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

    graph, training = _new_graph(problem.device), cudnn.norm_forward_phase.TRAINING
    x = _input(graph, problem.rows, problem.width, problem.dtype)
    parameters = [_input(graph, 1, problem.width, problem.parameter_dtype) for _ in range(problem.count)]
    eps = _input(graph, 1, 1, torch.float32, is_pass_by_value=True)
    norm, bias = (graph.layernorm, parameters[1]) if problem.centred else (graph.rmsnorm, None)
    # By name, since releases of the frontend take these in different orders.
    outputs = norm(norm_forward_phase=training, input=x, scale=parameters[0], bias=bias, epsilon=eps)
    return _build(graph, (x, *parameters, eps), outputs, (problem.dtype, *[torch.float32] * problem.count))


@cache
def _backward_plan(problem: _Problem) -> _Plan:
    graph = _new_graph(problem.device)
    dy, x = (_input(graph, problem.rows, problem.width, problem.dtype) for _ in range(2))
    weight = _input(graph, 1, problem.width, problem.parameter_dtype)
    statistics = [_input(graph, problem.rows, 1, torch.float32) for _ in range(problem.count)]
    inputs = dy, x, weight, *statistics
    if problem.centred:
        outputs = graph.layernorm_backward(*inputs)
    else:
        outputs = graph.rmsnorm_backward(*inputs, has_dbias=False)[:2]
    return _build(graph, inputs, outputs, (problem.dtype, *[problem.parameter_dtype] * problem.count))


class _CudnnNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: float, *tensors: Tensor) -> Tensor:
        x, weight, *bias = (tensor.contiguous() for tensor in tensors)
        width = x.shape[-1]
        problem = _Problem(x.numel() // width, width, x.dtype, weight.dtype, x.device, centred=bool(bias))
        y = torch.empty_like(x)
        statistics = [x.new_empty(problem.rows, dtype=torch.float32) for _ in range(problem.count)]
        host_eps = torch.tensor(eps, dtype=torch.float32, device="cpu")
        _forward_plan(problem).run(x.device, x, weight, *bias, host_eps, y, *statistics)
        ctx.save_for_backward(x, weight, *statistics)
        ctx.problem = problem
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, *statistics = ctx.saved_tensors
        gradients = [torch.empty_like(x), *(torch.empty_like(weight) for _ in statistics)]
        _backward_plan(ctx.problem).run(x.device, dy.contiguous(), x, weight, *statistics, *gradients)
        return None, *gradients
