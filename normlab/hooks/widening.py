"""Tells whether a scalar that Inductor passes as fp64 drags a kernel's arithmetic along."""

import re
from typing import Any

from normlab.hooks.kernel_ir import build

_FP64_ARITHMETIC = re.compile(r"(arith\.(add|sub|mul|div|max\w*|min\w*)f|math\.\w+) [^\n]*[ x]f64")


def _computes_in_fp64(kernel: Any, signature: dict[str, str], constants: dict[str, Any]) -> bool:
    return bool(_FP64_ARITHMETIC.search(str(build(kernel, signature, constants))))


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
