"""Builds a kernel's Triton IR, and reads from it which arguments the kernel can write."""

import inspect
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch._higher_order_ops.triton_kernel_wrap import Param, ttir_to_functions
from torch._inductor.ir import TensorBox
from triton._C.libtriton import ir
from triton.compiler.compiler import ASTSource, make_backend
from triton.runtime.jit import MockTensor, mangle_type

from normlab.core.evidence import ELSEWHERE
from normlab.hooks.replay import SYMBOLIC

INLINE_ASM = "tt.elementwise_inline_asm"
_WRITES_FIRST_OPERAND = re.compile(r"store|atomic|scatter|descriptor_reduce")


@dataclass(frozen=True)
class Write:
    operation: str  # as the IR names it
    argument: str  # or ELSEWHERE


def build(kernel: Any, signature: dict[str, str], constants: dict[str, Any]) -> Any:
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
    return source.make_ir(*arguments)


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor | TensorBox)


def _scalar_type(value: Any) -> str:
    if isinstance(value, SYMBOLIC):
        value = {torch.SymFloat: 2.0, torch.SymBool: True}.get(type(value), 2)
    return str(mangle_type(value))


def _origins(operations: dict[Any, list[Any]], values: list[Any]) -> set[int]:
    """The parameters that these values are computed from, other than by loading."""
    waiting, visited = list(values), set()
    while waiting:
        value = waiting.pop()
        if value not in visited:
            visited.add(value)
            producers = [each for each in operations.get(value, []) if "load" not in each.name]
            waiting += [operand for each in producers for operand in each.args]
    return {value.idx for value in visited if isinstance(value, Param)}


def _addresses(functions: dict[str, Any], name: str) -> list[tuple[str, set[int]]]:
    """Each writing operation in a function and its callees, with the parameters that give its address."""
    operations = functions[name]
    found = []
    for operation in (each for group in operations.values() for each in group):
        if operation.name == "tt.call":
            for inner, indices in _addresses(functions, operation.fn_call_name):
                found.append((inner, _origins(operations, [operation.args[index] for index in indices])))
        elif operation.name == INLINE_ASM and not operation.is_pure:
            found.append((operation.name, _origins(operations, operation.args)))
        elif _WRITES_FIRST_OPERAND.search(operation.name):
            found.append((operation.name, _origins(operations, operation.args[:1])))
    return found


def writes_of(
    kernel: Any, arguments: dict[str, Any], descriptors: dict[str, Any], variables: Collection[str]
) -> set[Write] | None:
    """None if the kernel does not build. Scalars are constants, unless they are named in `variables`."""
    signature, constants, parameters = {}, {}, []
    for parameter in kernel.params:
        name = parameter.name
        value = arguments.get(name, parameter.default)
        if name in descriptors:
            block_shape = list(descriptors[name][1][0])
            signature[name] = f"tensordesc<{mangle_type(MockTensor(value.dtype))[1:]}{block_shape}>"
            parameters += [name] * (1 + 2 * len(block_shape))  # its sizes and strides follow it
        elif is_tensor(value):
            signature[name] = mangle_type(MockTensor(value.dtype))
            parameters.append(name)
        elif name in variables and not parameter.is_constexpr:
            signature[name] = parameter.annotation_type or _scalar_type(value)
            parameters.append(name)
        else:
            signature[name] = "constexpr"
            constants[name] = 2 if isinstance(value, SYMBOLIC) else value
    try:
        functions = ttir_to_functions(build(kernel, signature, constants))
    except Exception:  # the kernel's own code runs in a build, and may raise anything
        return None
    writes = set()
    for operation, indices in _addresses(functions, next(iter(functions))):
        tensors = [parameters[index] for index in indices if is_tensor(arguments.get(parameters[index]))]
        writes |= {Write(operation, name) for name in tensors or [ELSEWHERE]}
    return writes
