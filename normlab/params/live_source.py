"""Writes out the code behind a live object, for a reproducer: its cells, and the values that they use."""

import ast
import copyreg
import functools
import hashlib
import importlib
import inspect
import io
import pickle
import re
import sys
import textwrap
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from normlab.core.privacy import public_path
from normlab.core.sources import package_root
from normlab.params.cell_source import source_of, statements_run
from normlab.params.packing import global_names, submodules
from normlab.params.recipes import Named, innermost, is_compiled, is_installed, ops_named_in, recipe
from normlab.params.surroundings import Changes

MOST_SAVED_BYTES = 16 * 2**20
_TORCH = "__import__('importlib').import_module('torch')"


@dataclass
class Written:
    expression: str = ""
    statements: list[str] = field(default_factory=list)
    definitions: dict[str, list[str]] = field(default_factory=dict)  # the statements of each name
    files: dict[str, bytes] = field(default_factory=dict)  # what `saved_object` reads


def search_line(file: Path) -> str:
    """Lets a script import that file, from the folder where the check was run or from the file's own."""
    depth = len(file.relative_to(package_root(file)).parts)
    return f"sys.path.insert(0, {str(Path(*Path(public_path(file)).parts[:-depth]))!r})"


def _is_literal(value: Any) -> bool:
    with suppress(Exception):
        return type(value).__module__ == "builtins" and ast.literal_eval(repr(value)) == value
    return False


def _own_name(value: Any) -> str:
    return re.sub(r"\W", "", getattr(innermost(value), "__name__", type(value).__name__)).replace(
        "lambda", "kernel"
    )


def _home(value: Any) -> ModuleType | None:
    """The module that it can be imported from under its own name."""
    home = sys.modules.get(getattr(innermost(value), "__module__", None) or "")
    return (
        home
        if home and home.__name__ != "__main__" and getattr(home, _own_name(value), None) is value
        else None
    )


def _binds(statement: ast.stmt, name: str) -> bool:
    targets = getattr(statement, "targets", [getattr(statement, "target", ast.Pass())])
    names = [
        node.id
        for target in targets
        for node in ast.walk(target)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]
    return name in (getattr(statement, "name", None), *names)


def _cell_statements(name: str) -> list[str]:
    """The one that defined it, with those that it builds on, and later ones such as `op.register_fake`."""
    found: list[str] = []
    for statement, text in reversed(statements_run()):
        if _binds(statement, name):
            found.insert(0, text)
            if name not in global_names(
                compile(ast.unparse(getattr(statement, "value", ast.Pass())), "", "exec")
            ):
                return found
        elif re.match(rf"@?{name}\.register", text):
            found.insert(0, text)
    return []


def _definition(function: Any) -> Any:
    """The syntax of a def or a lambda."""
    text, code = source_of(function.__code__) or ("", function.__code__)
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if c or d]

    def is_it(node: Any) -> bool:
        if isinstance(node, ast.FunctionDef):
            return min([node.lineno, *(each.lineno for each in node.decorator_list)]) == code.co_firstlineno
        body = node.body  # a line may have several lambdas
        return node.lineno == code.co_firstlineno and all(
            (body.lineno, body.col_offset) <= start and end <= (body.end_lineno, body.end_col_offset)
            for start, end in spans
        )

    kind = ast.Lambda if code.co_name == "<lambda>" else ast.FunctionDef
    return next(node for node in ast.walk(ast.parse(text)) if isinstance(node, kind) and is_it(node))


def _scope(*functions: Any) -> dict[str, Any]:
    scope: dict[str, Any] = {}
    for function in functions:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        scope = function.__globals__ | scope | {name: cell.cell_contents for name, cell in cells}
    return scope


def _reduced(tensor: Any) -> tuple[Any, ...]:
    """As bytes, since torch saves only one dtype for a storage. A view leaves a large storage behind."""
    import torch

    own = tensor.detach().clone() if tensor.untyped_storage().nbytes() > MOST_SAVED_BYTES else tensor
    layout = own.storage_offset(), tuple(own.shape), own.stride()
    arguments: tuple[Any, ...] = own.untyped_storage(), *layout, False, {}, own.dtype
    return (
        torch._utils._rebuild_tensor_v3,
        arguments,
        tensor.requires_grad,
        None,
        None,
        torch.Tensor.requires_grad_,
    )


class _TheScript:
    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, ("__main__",)


class _Writer:
    def __init__(self, can_save: bool) -> None:
        self.written, self._can_save = Written(), can_save
        self._values: dict[str, Any] = {}
        self._notebook = vars(sys.modules["__main__"])

    def name_for(self, value: Any) -> str:
        held = [
            name for name, each in (self._values | self._notebook).items() if each is value and name[0] != "_"
        ]
        name = _own_name(value) if _own_name(value) in held or not held else held[0]
        while self._values.get(name, value) is not value or (name == type(value).__name__ and not held):
            name = f"{name.lower()}_"
        self.define(name, value)
        return name

    def _expression(self, value: Any) -> str:
        return repr(value) if _is_literal(value) else self.name_for(value)

    def make(self, changes: Changes) -> None:
        for change in changes:
            value = self._expression(change.value)
            module = f"__import__('importlib').import_module({change.module!r})"
            self.written.statements.append(change.statement(module.replace(_TORCH, "torch"), value))

    def define(self, name: str, value: Any) -> None:
        if name in self._values:
            if self._values[name] is not value:
                raise ValueError(f"{name} stands for two things")
            return
        self._values[name] = value
        self.written.definitions[name] = self._statements(name, value)
        self.written.statements += self.written.definitions[name]

    def _with_needs(self, statements: list[str], scope: dict[str, Any], own: str = "") -> list[str]:
        for code in (compile(text, "", "exec", dont_inherit=True) for text in statements):
            used = {name: scope[name] for name in global_names(code) if name in scope and name[:2] != "__"}
            for name, value in used.items():
                if name != own:
                    self.define(name, value)
            for op in ops_named_in(code):
                if callable(op):
                    self.name_for(op)
            self.written.statements += [
                f"import {each.__name__}"
                for each in submodules(code, used.values())
                if each.__name__.partition(".")[0] not in ("torch", "triton")
            ]
        return statements

    def _statements(self, name: str, value: Any) -> list[str]:
        import torch

        if _is_literal(value):
            return [f"{name} = {value!r}"]
        if home := value if isinstance(value, ModuleType) else _home(value):
            taken = value.__name__ if home is value else _own_name(value)
            line = (
                f"from {home.__name__} " * (home is not value)
                + f"import {taken}"
                + f" as {name}" * (taken != name)
            )
            is_found = is_installed(home) or not getattr(home, "__file__", None)
            return [line] if is_found else [search_line(Path(str(home.__file__))), line]
        is_code = callable(value) and not isinstance(value, torch.nn.Module)
        if is_code and self._notebook.get(name) is value and (statements := _cell_statements(name)):
            return self._with_needs(statements, self._notebook)
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return self._with_needs([f"{name} = torch.ops.{value}"], {"torch": torch})
        if inspect.isfunction(value) and (compiling := recipe(value)):
            (function,), decorator = compiling.args, compiling.function
            options = "".join(f", {key}={self._expression(each)}" for key, each in decorator.kwargs.items())
            called = decorator.args[1] if isinstance(decorator, Named) else "compile"
            return [f"{name} = torch.{called}({self.name_for(function)}{options})"]
        if inspect.isclass(value):
            methods = [getattr(each, "__func__", each) for each in vars(value).values()]
            scope = vars(sys.modules[value.__module__]) | _scope(*filter(inspect.isfunction, methods))
            text, own = textwrap.dedent(inspect.getsource(value)), value.__name__
        elif inspect.isfunction(function := innermost(value)):
            node, scope = _definition(function), _scope(function)
            if function is value and isinstance(node, ast.FunctionDef):
                node.decorator_list = []
            own = getattr(node, "name", name)
            text = f"{name} = " * isinstance(node, ast.Lambda) + ast.unparse(node)
        else:
            return self._saving(name, value)
        return self._with_needs([text], scope, own) + [f"{name} = {own}"] * (name != own)

    def _saving(self, name: str, value: Any) -> list[str]:
        import torch

        writer = self

        class Pickler(pickle.Pickler):
            def reducer_override(self, each: Any) -> Any:
                if type(each) is torch.Tensor and recipe(each) and not (each.is_conj() or each.is_neg()):
                    return _reduced(each)
                if is_compiled(each) and (made := recipe(each)):
                    options = made.function.kwargs
                    compiler = functools.partial(torch.compile, **options)
                    return torch.compiler.disable if isinstance(made.function, Named) else compiler, made.args
                if isinstance(each, torch.nn.Module) and vars(each).get("_compiled_call_impl"):
                    return copyreg.__newobj__, (type(each),), vars(each)  # type: ignore[attr-defined]
                is_code = inspect.isclass(each) or inspect.isfunction(innermost(each))
                if is_code and not is_installed(sys.modules.get(innermost(each).__module__)):
                    return getattr, (_TheScript(), writer.name_for(each))
                return NotImplemented

        if not self._can_save:
            advice = (
                f'# It is too large to carry. Save it beside this script: torch.save({name}, "{name}.pt")'
            )
            classes = {type(each) for each in getattr(value, "modules", list)()}
            for each in (each for each in classes if not is_installed(sys.modules.get(each.__module__))):
                self.name_for(each)
            return [f'{advice}\n{name} = torch.load("{name}.pt", weights_only=False)']
        stream = io.BytesIO()
        torch.save(value, stream, SimpleNamespace(Pickler=Pickler, __name__="pickle"))  # type: ignore[arg-type]
        key = f"{name} {hashlib.sha256(stream.getvalue()).hexdigest()[:6]}"
        self.written.files[key] = stream.getvalue()
        return [f"{name} = saved_object({key!r})"]


def written_out(value: Any, tensor_bytes: int) -> Written:
    writer = _Writer(can_save=tensor_bytes <= MOST_SAVED_BYTES)
    try:
        if isinstance(value, Changes):
            writer.make(value)
        else:
            writer.written.expression = writer.name_for(value)
    except Exception as error:  # the check itself does not need it
        return Written(
            f"sys.exit('Define this object here: it has no source form ({type(error).__name__}).')"
        )
    return writer.written
