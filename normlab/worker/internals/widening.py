"""Tells whether a scalar that Inductor passes as fp64 drags a kernel's arithmetic along."""

import inspect
import re
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.compiler.compiler import ASTSource, make_backend

_FP64_ARITHMETIC = re.compile(r"(arith\.(add|sub|mul|div|max\w*|min\w*)f|math\.\w+) [^\n]*[ x]f64")


def _computes_in_fp64(kernel: Any, signature: dict[str, str], constants: dict[str, Any]) -> bool:
    target = triton.runtime.driver.active.get_current_target()
    backend = make_backend(target)
    options = backend.parse_options({})
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = ASTSource(kernel, signature, constants)
    arguments = [options, backend.get_codegen_implementation(options), backend.get_module_map(), context]
    if "target" in inspect.signature(source.make_ir).parameters:
        arguments.insert(0, target)
    return bool(_FP64_ARITHMETIC.search(str(source.make_ir(*arguments))))


def widened_scalars(kernel: Any, triton_meta: dict[str, Any], config: dict[str, Any]) -> tuple[str, ...]:
    """Empty for a kernel that casts such scalars down at once, or that uses fp64 of its own accord."""
    signature = dict(triton_meta["signature"])
    undeclared = [parameter.name for parameter in kernel.params if not parameter.annotation_type]
    wide = tuple(name for name in undeclared if signature.get(name) == "fp64")
    constants = {k: v for k, v in (triton_meta["constants"] | config).items() if k in kernel.arg_names}
    signature = {name: "constexpr" if name in constants else signature[name] for name in kernel.arg_names}
    if not wide or not _computes_in_fp64(kernel, signature, constants):
        return ()
    return () if _computes_in_fp64(kernel, signature | dict.fromkeys(wide, "fp32"), constants) else wide
