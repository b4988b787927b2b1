"""Makes the installed torch work out which tensors a Triton kernel writes as torch 2.10 does.

That release builds the kernel with its scalars as constants, with 2 for each symbolic size, and without its
default arguments. It knows fewer of the operations that write. If the analysis raises, it takes every Tensor
to be written. Inductor's arguments are TensorBoxes, so it finds none.

Reproducer scripts include this file's text, so it imports nothing of normlab's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import sympy
import torch
import triton.compiler.compiler
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor.ir import TensorBox

ANALYSIS = next(
    name
    for name in ("identify_accessed_tensors", "identify_mutated_tensors")
    if hasattr(triton_kernel_wrap, name)
)
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool, sympy.Expr)
KNOWN_WRITES = (
    "tt.store",
    "tt.atomic_cas",
    "tt.atomic_rmw",
    "tt.descriptor_store",
    "tt.experimental_descriptor_store",
    "tt.experimental_tensormap_create",
)


@contextmanager
def replaying(fallback: str) -> Iterator[None]:
    """With `fallback` "new", a failed analysis counts TensorBoxes too, as in torch 2.11."""
    generate, analyse = triton_kernel_wrap.generate_ttir, getattr(triton_kernel_wrap, ANALYSIS)
    source, log = triton.compiler.compiler.ASTSource, triton_kernel_wrap.log
    operations = getattr(triton_kernel_wrap, "_KERNEL_ACCESS_OPS", {})  # before that table, none was added
    known = {name: use for name, use in operations.items() if name in KNOWN_WRITES or not use.write_indexes}

    def generate_with_constants(kernel: Any, kwargs: dict[str, Any], *rest: Any) -> Any:
        given = kwargs | (kernel.configs[0].kwargs if getattr(kernel, "configs", None) else {})
        if left_out := [name for name in getattr(kernel, "arg_names", ()) if name not in given]:
            raise ValueError(f"Incorrect number of arguments passed to kernel: {left_out} are missing")
        scalars = {
            name: 2 if isinstance(value, SYMBOLIC) else value
            for name, value in given.items()
            if not isinstance(value, torch.Tensor | TensorBox)
        }

        def old_source(function: Any, signature: Any, constants: Any, _attributes: Any) -> Any:
            declared = {name: value for name, value in scalars.items() if name in signature}
            # Alignment attributes do not matter here, and newer Tritons fail on those of a constant.
            return source(function, signature, constants | declared, {})

        with patch.object(triton.compiler.compiler, "ASTSource", old_source):
            module, parameters = generate(kernel, kwargs, *rest)
        return module, [name for name in parameters if name not in scalars]

    def analyse_with_fallback(kernel: Any, kwargs: dict[str, Any], *rest: Any) -> Any:
        with patch.object(log, "warning", wraps=log.warning) as warning:
            result = analyse(kernel, kwargs, *rest)
        if not any(call.kwargs.get("exc_info") for call in warning.call_args_list):
            return result
        tensor = torch.Tensor if fallback == "old" else (torch.Tensor, TensorBox)
        written = [name for name, value in kwargs.items() if isinstance(value, tensor)]
        if isinstance(result, list):
            return written
        writes = result.read_writes.writes
        result.read_writes.writes = type(writes)(write for write in writes if write.name in written)
        return result

    with (
        patch.object(triton_kernel_wrap, "generate_ttir", generate_with_constants),
        patch.object(triton_kernel_wrap, ANALYSIS, analyse_with_fallback),
        patch.dict(operations, known, clear=True),
    ):
        yield
