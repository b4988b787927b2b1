"""Lets the CUDA calls that launch code usually makes work on a machine with no GPU.

Tensors that are asked for on "cuda" are made on the CPU, and their `device` says so.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, TensorVariable, UserFunctionVariable

# An H100, but for its processor count: a grid sized by that is interpreted one program at a time.
_PROPERTIES = SimpleNamespace(
    name="normlab's stand-in for a GPU",
    major=9,
    minor=0,
    multi_processor_count=8,
    total_memory=80 * 2**30,
    warp_size=32,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
    L2_cache_size=50 * 2**20,
)
_AUTOCAST_METHODS = ("__init__", "__enter__", "__exit__")
_TOLD_THE_TRUTH = ("torch", "triton", "normlab", "triton_layernorm")


def properties_for_triton(device: Any = None) -> dict[str, int]:
    return {
        "max_shared_mem": _PROPERTIES.shared_memory_per_block_optin,
        "max_num_regs": _PROPERTIES.regs_per_multiprocessor,
        "multiprocessor_count": _PROPERTIES.multi_processor_count,
        "warpSize": _PROPERTIES.warp_size,
        "sm_clock_rate": 1980000,
        "mem_clock_rate": 2619000,
        "mem_bus_width": 5120,
    }


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _StreamOrEvent:
    """Work on the CPU is done when its call returns, so there is never anything to wait for."""

    cuda_stream = 0
    __init__ = synchronize = wait_stream = wait_event = wait = record = __exit__ = _nothing

    def __enter__(self) -> "_StreamOrEvent":
        return self

    def record_event(self, event: Any = None) -> "_StreamOrEvent":
        return self

    def query(self) -> bool:
        return True


_STREAM = _StreamOrEvent()
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "current_device": lambda: 0,
    "device_count": lambda: 1,
    "get_device_properties": lambda device=None: _PROPERTIES,
    "get_device_capability": lambda device=None: (_PROPERTIES.major, _PROPERTIES.minor),
    "get_device_name": lambda device=None: _PROPERTIES.name,
    "mem_get_info": lambda device=None: (_PROPERTIES.total_memory, _PROPERTIES.total_memory),
    "is_bf16_supported": lambda including_emulation=True: True,
    "is_current_stream_capturing": lambda: False,
    "current_stream": lambda device=None: _STREAM,
    "default_stream": lambda device=None: _STREAM,
    "stream": lambda stream: nullcontext(),
    **dict.fromkeys(("set_device", "set_stream", "synchronize"), _nothing),
}


def _is_target(namespace: dict[str, Any]) -> bool:
    return namespace.get("__name__", "").partition(".")[0] not in _TOLD_THE_TRUTH


def _claim_cuda_to_targets() -> None:
    """Launch code asserts `x.is_cuda`, or else falls back on torch, which would leave its kernel untested."""
    traced = TensorVariable.method_attr_is_cuda

    def when_run(tensor: torch.Tensor) -> bool:
        return _is_target(sys._getframe(1).f_globals) or torch._C.TensorBase.is_cuda.__get__(tensor)  # type: ignore[attr-defined]

    def when_traced(variable: TensorVariable, tracer: Any) -> Any:
        return ConstantVariable.create(True) if _is_target(tracer.f_globals) else traced(variable, tracer)

    torch.Tensor.is_cuda = property(when_run)  # type: ignore[assignment]
    TensorVariable.method_attr_is_cuda = when_traced  # type: ignore[assignment]


def _for_targets_only(real: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real, updated=())
    def choose(*args: Any, **kwargs: Any) -> Any:
        return (stand_in if _is_target(sys._getframe(1).f_globals) else real)(*args, **kwargs)

    return choose


_traced_as: dict[int, Callable[..., Any]] = {id(_StreamOrEvent): lambda *args, **kwargs: _STREAM}


def _answer(name: str, stand_in: Callable[..., Any]) -> None:
    setattr(torch.cuda, name, _for_targets_only(getattr(torch.cuda, name), stand_in))
    _traced_as[id(getattr(torch.cuda, name))] = stand_in


def _in_fp32(norm: Callable[..., Any]) -> Callable[..., Any]:
    def widened(value: Any) -> Any:
        return value.float() if getattr(value, "dtype", None) in (torch.bfloat16, torch.float16) else value

    def apply(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        options = {name: widened(each) for name, each in kwargs.items()}
        return norm(widened(input), *map(widened, args), **options).to(input.dtype)

    return apply


def claim_a_gpu() -> None:
    """For a test suite, which would otherwise skip what needs one.

    Its references expect CUDA's norms too, which keep in fp32 what the CPU's keep in 16 bits.
    """
    _answer("is_available", lambda: True)
    for name in ("layer_norm", "group_norm"):
        setattr(torch.nn.functional, name, _in_fp32(getattr(torch.nn.functional, name)))


def _answer_cuda_calls() -> None:
    cuda: Any = torch.cuda
    for name, stand_in in _FUNCTIONS.items():
        _answer(name, stand_in)
    cuda.device = nullcontext
    cuda.Stream = cuda.Event = _StreamOrEvent
    call_function = InstructionTranslatorBase.call_function

    def call_stand_in(tracer: Any, function: Any, args: Any, kwargs: Any) -> None:
        known = vars(function.realize())
        stand_in = _traced_as.get(id(known.get("value", known.get("fn"))))
        if stand_in and _is_target(tracer.f_globals):
            function = UserFunctionVariable(stand_in)  # type: ignore[arg-type]
        call_function(tracer, function, args, kwargs)

    InstructionTranslatorBase.call_function = call_stand_in  # type: ignore[assignment]


def _on_cpu(device: Any) -> Any:
    is_cuda = type(device) is int or (isinstance(device, str | torch.device) and "cuda" in str(device))
    return torch.device("cpu") if is_cuda else device


def _no_device() -> int:
    """A CPU-only build lacks the call that raises this, and Inductor expects the error."""
    raise RuntimeError("Found no NVIDIA driver")


@functools.cache  # the overrides last only as long as the library
def _allocate_on_cpu() -> torch.library.Library:
    """Every factory, and every copy to a device, gets its memory from one of two operators."""

    def redirected(operator: Any) -> Callable[..., torch.Tensor]:
        return torch.compiler.disable(lambda *args, **options: operator(*args, **options | {"device": "cpu"}))

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the notice that a kernel is overridden
        for operator in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
            library.impl(operator, redirected(operator), "CUDA")
    torch.cuda._lazy_init = _nothing
    vars(torch._C).setdefault("_cuda_getDevice", _no_device)
    # torch asks the driver which device "cuda" means. From 2.9 it can do without.
    getattr(torch._C, "_ensureCUDADeviceGuardSet", _nothing)()
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor.to("cpu")  # type: ignore[method-assign, assignment]
    return library


def _trace_on_cpu() -> None:
    """Tracing allocates nothing, so there the device is changed as each call enters the graph."""
    create_proxy = SubgraphTracer.create_proxy

    def create_on_cpu(
        tracer: Any, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **more: Any
    ) -> Any:
        if kind == "call_method" and target == "cuda":
            target, args, kwargs = "cpu", args[:1], {}
        if kind == "call_method" and target == "to":
            args = (args[0], *map(_on_cpu, args[1:2]), *args[2:])
        if "device" in kwargs:
            kwargs = {**kwargs, "device": _on_cpu(kwargs["device"])}
        return create_proxy(tracer, kind, target, args, kwargs, *rest, **more)

    SubgraphTracer.create_proxy = create_on_cpu  # type: ignore[assignment]


def _autocast_on_cpu() -> None:
    """What launch code asks of CUDA's autocast, as `custom_fwd` does, applies to the tensors that it has."""
    modes: Any = torch.amp.autocast_mode
    create, enter, leave, cast = *(vars(modes.autocast)[name] for name in _AUTOCAST_METHODS), modes._cast

    def create_on_cpu(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        self.cuda_before = [] if device_type == "cuda" else None
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        create(self, device_type, dtype, *args, **kwargs)

    def set_cuda(enabled: bool, dtype: torch.dtype) -> None:
        torch.set_autocast_enabled("cuda", enabled)
        torch.set_autocast_dtype("cuda", dtype)

    def enter_both(self: Any) -> Any:
        if self.cuda_before is not None:
            self.cuda_before.append((torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")))
            set_cuda(self._enabled, self.fast_dtype)
        return enter(self)

    def leave_both(self: Any, *error: Any) -> Any:
        if self.cuda_before:
            set_cuda(*self.cuda_before.pop())
        return leave(self, *error)

    create_on_cpu.__signature__ = inspect.signature(create)  # type: ignore[attr-defined]
    for name, method in zip(_AUTOCAST_METHODS, (create_on_cpu, enter_both, leave_both), strict=True):
        setattr(modes.autocast, name, method)
    modes._cast = lambda value, device, dtype: cast(value, "cpu" if device == "cuda" else device, dtype)


def _leave_uncompiled(code: CodeType) -> None:
    """After a graph break, Dynamo compiles every function that is called, unless it is torch's own."""
    skip_code(code)
    for inner in filter(inspect.iscode, code.co_consts):
        _leave_uncompiled(inner)


def install() -> None:
    for function in filter(inspect.isfunction, globals().values()):
        if function.__module__ == __name__:
            _leave_uncompiled(function.__code__)
    _autocast_on_cpu()
    _claim_cuda_to_targets()
    _answer_cuda_calls()
    _allocate_on_cpu()
    _trace_on_cpu()
