"""Says which calls would make an object again, for objects that hold caches, handles or device memory."""

import functools
import importlib.metadata
import inspect
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from normlab.core.errors import UsageError
from normlab.core.sources import ALWAYS_INSTALLED, OWN_KERNELS, is_library_file
from normlab.params import rebuilding
from normlab.params.cell_source import nested_code

_PICKLED_BY_TORCH = {"torch.nn.modules.module", "torch.nn.utils.parametrize", "torch.nn.parallel.distributed"}
_BETWEEN_RANKS = (
    "process_group",
    "device_mesh",
    "reducer",
    "logger",
    "_comm_hooks",
)  # an audit runs one rank


class Call:
    def __init__(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuilding.call, (self.function, self.args, self.kwargs)


class Named(Call):
    """Something in an installed module, or the module itself."""

    def __init__(self, module: str, path: str = "") -> None:
        super().__init__(rebuilding.resolve, module, path)


def method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Call:
    return Call(Call(getattr, owner, name), *args, **kwargs)


def is_installed(module: ModuleType | None) -> bool:
    """Whether the worker can import the same module by its name."""
    if module is None or module.__name__ == "__main__" or module.__name__ not in sys.modules:
        return False
    top = sys.modules.get(module.__name__.partition(".")[0], module)
    if top.__name__ in (*ALWAYS_INSTALLED, *OWN_KERNELS, *sys.builtin_module_names):
        return True
    place = (
        vars(module).get("__file__")
        or vars(top).get("__file__")
        or next(iter(vars(top).get("__path__", [])), "")
    )
    return is_library_file(place) or place.endswith(".so") or bool(installed_in(top))


def installed_in(package: ModuleType) -> str:
    """The folder into which pip put a package, as with --target. Empty for any other package."""
    folder = os.path.dirname(next(iter(vars(package).get("__path__", [])), ""))
    return folder if folder and package.__name__ in _installed_packages(folder) else ""


@functools.cache
def _installed_packages(folder: str) -> set[str]:
    found = importlib.metadata.distributions(path=[folder])
    records = [each.read_text("RECORD") or "" for each in found]  # a source checkout's egg-info has none
    return {line.partition("/")[0] for record in records for line in record.splitlines()}


def innermost(value: Any) -> Any:
    """The function under a kernel's or an op's decorators."""
    from torch.library import CustomOpDef
    from triton.runtime import KernelInterface

    if isinstance(value, CustomOpDef):
        return _triton_op_body(value) or value._init_fn
    while isinstance(value, KernelInterface) or is_jitted(value):
        value = value.fn
    return value


def is_jitted(value: Any) -> bool:
    return any(
        base.__name__ in ("JITCallable", "JITFunction", "InterpretedFunction") for base in type(value).__mro__
    )


def installed_name(value: Any) -> tuple[str, str] | None:
    """The installed module that holds the very object, and its name there."""
    if isinstance(value, ModuleType):
        return (value.__name__, "") if is_installed(value) else None
    inner = innermost(value)
    with suppress(AttributeError, KeyError, TypeError):
        module: Any = sys.modules[inner.__module__]
        if type(inner) is FunctionType and not is_installed(sys.modules[inner.__globals__["__name__"]]):
            return None  # a patch that has taken the place and the names of the original
        for path in (inner.__qualname__, inner.__name__) if is_installed(module) else ():
            if (
                functools.reduce(lambda owner, part: getattr(owner, part, None), path.split("."), module)
                is value
            ):
                return module.__name__, path
    return None


def _closure(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _tensor(tensor: Any) -> Call:
    """A tensor that has a history arrives as a leaf."""
    import torch

    empty = Call(Named("torch", "empty"), 0, dtype=tensor.dtype, device=str(tensor.device))
    layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    made = method(empty, "set_", tensor.untyped_storage(), *layout)
    made = method(made, "conj") if tensor.is_conj() else made
    made = method(made, "_neg_view") if tensor.is_neg() else made
    if isinstance(tensor, torch.nn.Parameter):
        return Call(Named("torch", "nn.Parameter"), made, requires_grad=tensor.requires_grad)
    return method(made, "requires_grad_") if tensor.requires_grad else made


def module_state(module: Any) -> dict[str, Any] | None:
    """For a module whose own pickling is torch's, which forgets `.compile()` and refuses some others."""
    kind = type(module)
    saver, loader = kind.__getstate__.__module__, kind.__setstate__.__module__
    if (
        kind.__reduce_ex__ is not object.__reduce_ex__
        or saver not in _PICKLED_BY_TORCH
        or loader[:6] != "torch."
    ):
        return None
    is_parallel = saver == "torch.nn.parallel.distributed"
    return vars(module) | dict.fromkeys(_BETWEEN_RANKS if is_parallel else ())


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value}


def _jitted(kernel: Any) -> Call:
    if type(kernel).__name__ == "ConstexprFunction":
        return Call(Named("triton", "constexpr_function"), kernel.fn)
    held = vars(kernel) | vars(kernel).get("kwargs", {})  # TRITON_INTERPRET keeps them apart
    names = "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "launch_metadata"
    options = _given(**{name: held.get(name) for name in names})
    jit = Named("triton", "jit")
    return Call(Call(jit, **options) if options else jit, kernel.fn)


def _autotuned(tuner: Any) -> Call:
    pruning = _given(perf_model=tuner.perf_model, early_config_prune=tuner.early_config_prune)
    options = _given(
        reset_to_zero=tuner.reset_to_zero,
        restore_value=tuner.restore_value,
        pre_hook=tuner.user_defined_pre_hook and tuner.pre_hook,
        post_hook=tuner.user_defined_post_hook and tuner.post_hook,
        prune_configs_by=pruning and pruning | {"top_k": tuner.configs_top_k},
    )
    return Call(Call(Named("triton", "autotune"), tuner.configs, tuner.keys, **options), tuner.fn)


def _triton_op_body(op: Any) -> Any:
    return _closure(op._init_fn)["fn"] if op._init_fn.__module__ == "torch._library.triton" else None


def _custom_op(op: Any) -> Call:
    """Its later registrations are in `registrations`, since they often refer to the op itself."""
    arguments = op._opoverload._schema.arguments
    written = [
        argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write
    ]
    define = Named("torch", "library.triton_op" if _triton_op_body(op) else "library.custom_op")
    own = [device for device, kernel in _device_kernels(op).items() if device and kernel is op._init_fn]
    options = _given(device_types=None not in op._backend_fns and own)
    return Call(Call(define, op._qualname, mutates_args=written, schema=op._schema, **options), innermost(op))


def _device_kernels(op: Any) -> dict[str | None, Any]:
    return {device: _closure(inspect.unwrap(kernel))["fn"] for device, kernel in op._backend_fns.items()}


def registrations(value: Any) -> list[Call]:
    """The calls that complete an object once it is made."""
    import torch

    if isinstance(value, torch.Tensor):
        return [Call(setattr, value, name, held) for name, held in vars(value).items() if name[0] != "_"]
    if not isinstance(value, torch.library.CustomOpDef):
        return []
    kernels = {
        device: kernel for device, kernel in _device_kernels(value).items() if kernel is not value._init_fn
    }
    calls = [method(value, "register_kernel", device, kernel) for device, kernel in kernels.items()]
    if value._abstract_fn not in (None, _triton_op_body(value)):
        calls.append(method(value, "register_fake", value._abstract_fn))
    if value._backward_fn:
        calls.append(
            method(value, "register_autograd", value._backward_fn, setup_context=value._setup_context_fn)
        )
    casts = vars(value).get("_autocast_dtype") or {
        device: vars(value).get(f"_autocast_{device}_dtype") for device in ("cpu", "cuda")
    }
    return calls + [
        method(value, "register_autocast", device, dtype) for device, dtype in casts.items() if dtype
    ]


def _dynamo_decorator(context: Any) -> Call:
    if type(context).__name__ == "DisableContext":
        return Named("torch", "compiler.disable")
    return Call(Named("torch", "compile"), **compile_arguments(context))


def compile_arguments(context: Any) -> dict[str, Any]:
    """Those that torch.compile was given. Its mode is among the options."""
    backend = context.callback
    while inner := getattr(
        backend, "_torchdynamo_orig_backend", getattr(backend, "_torchdynamo_orig_callable", None)
    ):
        backend = inner
    backend = backend if hasattr(backend, "dynamic") else getattr(backend, "__wrapped__", backend)
    held = vars(backend)
    is_known = held.get("compiler_name") in sys.modules["torch"].compiler.list_backends(())
    options = _given(
        backend=held.get("compiler_name") if is_known else held.get("compiler_fn"),
        options=held.get("config"),
        fullgraph=_is_fullgraph(context),
    )
    dynamic = {} if held.get("dynamic") is None else {"dynamic": held["dynamic"]}
    return options | held.get("kwargs", {}) | dynamic


def is_compiled(value: Any) -> bool:
    """Or kept from being compiled: a wrapper of Dynamo's."""
    is_function = (
        type(value) is FunctionType and value.__globals__.get("__name__") == "torch._dynamo.eval_frame"
    )
    return is_function or type(value).__name__ == "OptimizedModule"


def _is_fullgraph(context: Any) -> bool:
    convert = getattr(context.callback, "_torchdynamo_orig_backend", None)
    convert = convert or getattr(context.callback, "_torchdynamo_orig_callable", None)
    return bool(getattr(context, "fullgraph", False)) or type(convert).__name__ == "ConvertFrameAssert"


def _registering(name: str) -> list[Any]:
    """The definition of an op, or the imports of the modules that registered it."""
    import torch

    if op := torch._library.custom_ops.OPDEFS.get(name):
        if not is_installed(sys.modules.get(innermost(op).__module__)):
            return [op]
        return [Named(innermost(op).__module__)]
    places = torch._C._dispatch_dump(name)
    modules = [
        module.__name__
        for module in list(sys.modules.values())
        if type(module) is ModuleType and module.__name__ != "__main__"
        if f"{vars(module).get('__file__')}:" in places or module.__name__ == name.partition("::")[0]
    ]
    if not modules and name in torch.library._defs:
        raise UsageError(f"the op {name} is not defined in a module; define it with torch.library.custom_op")
    return [Call(rebuilding.provide_op, name, modules)]


def ops_named_in(code: CodeType) -> list[Any]:
    """What must be run for the ops that the code may reach through `torch.ops`."""
    import torch

    parts = list(nested_code(code))
    words = {word for part in parts for word in (*part.co_names, *part.co_consts) if isinstance(word, str)}
    spaces = sorted(words & set(torch.ops) - {"aten", "prims"}) if "ops" in words else []
    names = [f"{space}::{name}" for space in spaces for name in sorted(words) if _is_op(space, name)]
    return [step for name in names for step in _registering(name)]


def _is_op(space: str, name: str) -> bool:
    import torch

    return name.isidentifier() and bool(torch._C._jit_get_schemas_for_operator(f"{space}::{name}"))


def _from_torch_ops(path: str, names: list[str]) -> Call:
    steps = [
        step for name in names if not name.startswith(("aten:", "prims:")) for step in _registering(name)
    ]
    return Call(rebuilding.resolve, "torch", f"ops.{path}", *steps)


def recipe(value: Any) -> Call | None:
    import torch
    import triton

    kind = type(value)
    if kind in (torch.Tensor, torch.nn.Parameter):
        is_plain = value.layout == torch.strided and not (
            value.is_meta or value.is_quantized or value.is_nested
        )
        return _tensor(value) if is_plain else None
    if kind is FunctionType and is_compiled(value):
        held = _closure(value)
        return Call(_dynamo_decorator(held["self"]), held["fn"]) if {"self", "fn"} <= set(held) else None
    if is_compiled(value):
        return Call(_dynamo_decorator(value.dynamo_ctx), value._orig_mod)
    if is_jitted(value):
        return _jitted(value)
    if isinstance(value, triton.runtime.Autotuner):
        return _autotuned(value)
    if isinstance(value, triton.runtime.Heuristics):
        return Call(Call(Named("triton", "heuristics"), value.values), value.fn)
    if kind is triton.Config:
        options = {name: held for name, held in vars(value).items() if held is not None}
        return Call(Named("triton", "Config"), options.pop("kwargs"), **options)
    if kind is triton.language.constexpr:
        return Call(Named("triton.language", "constexpr"), value.value)
    if kind is triton.language.dtype:
        return Call(Named("triton.language", "dtype"), value.name)
    if isinstance(value, torch.library.CustomOpDef):
        return _custom_op(value)
    if isinstance(value, torch._ops.OpOverload):
        return _from_torch_ops(str(value), [value._schema.name])
    if isinstance(value, torch._ops.OpOverloadPacket):
        return _from_torch_ops(str(value), [value._qualified_op_name])
    if isinstance(value, torch._ops._OpNamespace):
        names = [name for name in sorted(torch.library._defs) if name.startswith(f"{value.name}::")]
        return _from_torch_ops(value.name, names)
    return _standard_recipe(value)


def _standard_recipe(value: Any) -> Call | None:
    makers: dict[type, Callable[[], Call]] = {
        functools.partial: lambda: Call(
            Named("functools", "partial"), value.func, *value.args, **value.keywords
        ),
        type(functools.cache(len)): lambda: Call(
            Call(Named("functools", "lru_cache"), **value.cache_parameters()), value.__wrapped__
        ),
        functools.cached_property: lambda: Call(Named("functools", "cached_property"), value.func),
        type(threading.Lock()): lambda: Call(Named("threading", "Lock")),
        type(threading.RLock()): lambda: Call(Named("threading", "RLock")),
        threading.local: lambda: Call(Named("threading", "local")),
    }
    return makers[type(value)]() if type(value) in makers else None
