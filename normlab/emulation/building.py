"""Builds a kernel for an H100 as far as Triton IR, so that the CPU refuses what a GPU refuses.

The later stages take seconds for each kernel, so their limits, such as shared memory, are not applied.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from triton import knobs
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.code_generator import ast_to_ttir
from triton.compiler.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction

from normlab.core.errors import CannotEmulate

TARGET = GPUTarget("cuda", 90, 32)
_run_on_a_gpu = JITFunction.run
_built_ir: dict[tuple[str, str | None], str] = {}


def _triton_ir(source: Any, options: Mapping[str, Any]) -> str:
    backend = make_backend(TARGET)
    parsed = backend.parse_options(dict(options))
    source.attrs = {}  # alignment has no bearing on whether a kernel builds
    key = source.hash(), knobs.language.fp32_default
    if key not in _built_ir:
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        functions = backend.get_codegen_implementation(parsed)
        module = ast_to_ttir(source.fn, source, context, parsed, functions, backend.get_module_map())
        _built_ir[key] = module.str_nodebug()
    return _built_ir[key]


class BuiltKernel:
    """Stands in for a CompiledKernel, which launch code may ask about its resources, or launch again."""

    n_regs = 32
    n_spills = 0

    def __init__(self, source: Any, target: GPUTarget, options: Mapping[str, Any]):
        self._kernel = source.fn
        self.name = source.name
        self.asm = {"ttir": _triton_ir(source, options)}
        self.metadata = SimpleNamespace(**options, name=source.name, shared=1024)

    def _init_handles(self) -> None:
        pass

    def __getitem__(self, grid: Any) -> Any:
        return lambda *args, stream=None: self._kernel[grid](*args)


def build_eager(kernel: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> BuiltKernel:
    """Triton itself specialises the arguments, checks the options and keeps the result."""
    if kernel.is_gluon():
        raise CannotEmulate("The kernel is written in Gluon, which only a GPU can run.")
    kernel.device_caches[0]  # the first look-up sets `compile`
    with patch.object(kernel, "compile", BuiltKernel):
        return _run_on_a_gpu(kernel, *args, grid=None, warmup=True, **kwargs)


def build_declared(kernel: Any, signature: Mapping[str, str], constants: Mapping[str, Any]) -> None:
    """With the types that Inductor declares, which may differ from those of an eager launch."""
    types = {name: "constexpr" if name in constants else signature[name] for name in kernel.arg_names}
    _triton_ir(ASTSource(kernel, types, dict(constants)), {})
