"""Writes Python source that makes a live object again, from its present code and values.

Each definition has a provisional name, NAME__TAG__, so that the definitions of several objects can be merged.
"""

import ast
import base64
import copyreg
import dataclasses
import enum
import hashlib
import inspect
import marshal
import math
import re
import sys
import textwrap
import types
from collections.abc import Callable
from typing import Any, cast, get_origin

from normlab.params import rebuilding
from normlab.params.function_syntax import Relinker, syntax_of
from normlab.params.packing import ADDED_ATTRIBUTES, global_names, kernel_source, module_contents, submodules
from normlab.params.recipes import (
    Call,
    Decorated,
    Named,
    installed_name,
    is_installed,
    is_jitted,
    method,
    ops_named_in,
    recipe,
    registrations,
)

_RESTORE = '''def {name}(value, state):
    """Gives an object the attributes that it had."""
    if isinstance(value, torch.nn.Module):
        torch.nn.Module.__init__(value)
    getattr(value, "__setstate__", lambda state: vars(value).update(state))(state)
    return value'''
_MADE_BY_PYTHON = (
    *("__module__", "__dict__", "__weakref__", "__doc__", "__annotations__", "__slots__", "__dataclass"),
    *("_abc_impl", "__abstractmethods__", "__orig_bases__", "__parameters__", "__match_args__"),
    *("__firstlineno__", "__static_attributes__", *ADDED_ATTRIBUTES),
)


def _provisional(name: str, *identity: Any) -> str:
    word = re.sub(r"\W", "", name).rstrip("_") or "value"
    word = word[1:] if word.startswith("__") else word  # a class would mangle it
    return f"{word}__{hashlib.sha256(repr((name, identity)).encode()).hexdigest()[:8]}__"


def _expression(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body


def _is_constant(value: Any) -> bool:
    return value is None or value is ... or type(value) in (bool, int, float, complex, str, bytes)


def _shortest_home(module: str, path: str) -> str:
    """Such as torch.nn for torch.nn.modules.linear."""
    parts, name = module.split("."), path.partition(".")[0]
    homes = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
    wanted = getattr(sys.modules[module], name)
    return next((home for home in homes if vars(sys.modules[home]).get(name) is wanted), module)


def _was_written(cls: type, name: str) -> bool:
    """Whether the member is the user's, and not one that Python or a dataclass adds."""
    member = vars(cls)[name]
    if name.startswith(_MADE_BY_PYTHON) or name in vars(cls).get("__dataclass_fields__", ()):
        return False
    if dataclasses.is_dataclass(cls) and inspect.isfunction(member):
        return inspect.unwrap(member).__code__.co_filename != "<string>"
    return not inspect.ismemberdescriptor(member)


class Writer:
    def __init__(self, storages: dict[int, Call], small_views: dict[int, Any]) -> None:
        self._small_views = small_views
        self.definitions: dict[str, str] = {}  # by provisional name, each after what it needs
        self.storage_list = _provisional("storages", [each.args for each in storages.values()])
        self._storages = list(storages)  # their addresses
        self._names: dict[int, tuple[str, Any]] = {}  # the value is held so that its id stays its own
        self._kernel_sources: dict[int, str] = {}
        self._waiting: list[Callable[[], Any]] = []

    def write(self, value: Any) -> str:
        """An expression for the value. What it needs is added to `definitions`."""
        expression = self.expression(value)
        for step in self._waiting:  # it grows meanwhile
            step()
        return expression

    def variable(self, value: Any, name: str, scope: int) -> str:
        """The name for a global that a function reads. It is defined later, which allows for cycles."""
        if isinstance(value, types.ModuleType) and is_installed(value):
            return self._module(value.__name__, name)
        is_definition = callable(value) and getattr(inspect.unwrap(value), "__name__", name) == name
        variable = _provisional(name, id(value) if is_definition else scope)
        self._waiting.append(lambda: self._define(value, variable))
        return variable

    def _module(self, module: str, name: str = "") -> str:
        if module == "triton.language" and not name:
            name = "tl"
        if not name or module == name:
            self.definitions.setdefault(f"import {module}", f"import {module}")
            return module
        variable = _provisional(name, module)
        self.definitions.setdefault(variable, f"import {module} as {variable}")
        return variable

    def _define(self, value: Any, variable: str) -> str:
        if variable in self.definitions:
            return variable
        if id(value) in self._names or _is_constant(value):
            source = self.expression(value)
        else:
            self._names[id(value)] = variable, value
            source = self._source(value, variable)
        if source != variable:
            self.definitions[variable] = f"{variable} = {source}"
        return variable

    def expression(self, value: Any) -> str:
        import torch

        if type(value) is float and not math.isfinite(value):
            return f"float('{value}')"
        if _is_constant(value):
            return repr(value)
        if id(value) in self._names:
            return self._names[id(value)][0]
        is_code = callable(value) and not installed_name(value) and not inspect.isbuiltin(value)
        if isinstance(value, torch.Tensor) or (is_code and not inspect.ismethod(value)):
            name = getattr(value, "__name__", getattr(value, "_name", type(value).__name__.lower()))
            name = "function" if name == "<lambda>" else name
            return self._define(value, _provisional(name, id(value)))
        return self._source(value, "")

    def _source(self, value: Any, variable: str) -> str:
        """An expression, or `variable` once a statement has defined that."""
        import torch

        if isinstance(value, Call):
            return self._call(value)
        if isinstance(value, torch.UntypedStorage):
            return self._storage(value)
        if id(value) in self._small_views:
            like = {"dtype": value.dtype, "device": str(value.device)}
            blank = Call(torch.empty_strided, tuple(value.shape), value.stride(), **like)
            filled = method(blank, "copy_", method(self._small_views[id(value)][1], "detach"))
            return self._call(method(filled, "requires_grad_", value.requires_grad))
        if name := installed_name(value):
            return self._call(Named(*name))
        if made := recipe(value):
            return self._from_recipe(value, made, variable)
        if isinstance(value, types.FunctionType):
            return self._function(value, variable, [])
        if isinstance(value, type):
            return self._class(value, variable)
        if type(value) in (tuple, list, set, frozenset):
            items = ", ".join(map(self.expression, value))
            forms: dict[type, str] = {tuple: f"({items}{',' * (len(value) == 1)})", list: f"[{items}]"}
            return forms.get(type(value), f"{type(value).__name__}([{items}])")
        if type(value) in (dict, types.MappingProxyType):
            return (
                "{" + ", ".join(f"{self.expression(k)}: {self.expression(v)}" for k, v in value.items()) + "}"
            )
        if isinstance(value, torch.dtype):
            return str(value)
        if isinstance(value, types.ModuleType):
            return self._call(Call(Named("types", "SimpleNamespace"), **module_contents(vars(value))))
        return self._instance(value)

    def _storage(self, storage: Any) -> str:
        return f"{self.storage_list}[{self._storages.index(storage._cdata)}]"

    def _call(self, call: Call) -> str:
        if call.function is rebuilding.resolve:
            module, path, *needed = call.args
            for each in needed:
                self.expression(each)
            module = _shortest_home(module, path) if path else module
            return path if module == "builtins" else ".".join(filter(None, [self._module(module), path]))
        if call.function is rebuilding.provide_op:
            return ", ".join(self._module(module) for module in call.args[1])
        if call.function is getattr:
            return f"{self.expression(call.args[0])}.{call.args[1]}"
        arguments = [
            *map(self.expression, call.args),
            *(f"{k}={self.expression(v)}" for k, v in call.kwargs.items()),
        ]
        return f"{self.expression(call.function)}({', '.join(arguments)})"

    def _from_recipe(self, value: Any, made: Call, variable: str) -> str:
        def register() -> None:
            for number, call in enumerate(registrations(value)):
                self.definitions[f"{variable} {number}"] = self._call(call)

        self._waiting.append(register)
        decorators, inner = [], value
        layer: Call | None = made
        while isinstance(layer, Decorated):
            if is_jitted(inner):
                self._kernel_sources[id(inner.fn.__code__)] = kernel_source(inner)
            decorators.append(layer.function)
            inner = layer.args[0]
            layer = recipe(inner)
        if decorators and variable and isinstance(inner, types.FunctionType) and not installed_name(inner):
            return self._function(inner, variable, decorators)
        return self._call(made)

    def _function(self, function: types.FunctionType, variable: str, decorators: list[Any]) -> str:
        node = self._definition(function)
        if node is None or isinstance(node, ast.Lambda):
            source = ast.unparse(node) if node else self._bytecode(function)
            for decorator in reversed(decorators):
                source = f"{self.expression(decorator)}({source})"
            return source
        node.name = variable
        if any(getattr(decorator, "kwargs", {}).get("schema") for decorator in decorators):
            self._annotate(node, function)
        node.decorator_list = [_expression(self.expression(decorator)) for decorator in decorators]
        self.definitions[variable] = ast.unparse(node)
        for name, held in vars(function).items():
            if not name.startswith(("__", *ADDED_ATTRIBUTES)):
                self.definitions[f"{variable}.{name}"] = f"{variable}.{name} = {self.expression(held)}"
        return variable

    def _definition(self, function: types.FunctionType) -> Any:
        """With its defaults as they are now, and with only those annotations that Triton reads."""
        kernel_text = self._kernel_sources.get(id(function.__code__))
        node = syntax_of(function.__code__, kernel_text)
        if node is None:
            return None
        self._waiting += [lambda op=op: self.expression(op) for op in ops_named_in(function.__code__)]
        body, arguments, keywords = (
            Relinker(self.variable, function),
            node.args,
            function.__kwdefaults__ or {},
        )
        self._import_submodules(function, body)
        node.body = body.visit(node.body) if isinstance(node, ast.Lambda) else [*map(body.visit, node.body)]
        node.decorator_list, node.returns = [], None
        arguments.defaults = [_expression(self.expression(each)) for each in function.__defaults__ or ()]
        arguments.kw_defaults = [
            _expression(self.expression(keywords[each.arg])) if each.arg in keywords else None
            for each in arguments.kwonlyargs
        ]
        for argument in [each for each in ast.walk(arguments) if isinstance(each, ast.arg)]:
            annotation = function.__annotations__.get(argument.arg) if kernel_text else None
            argument.annotation = _expression(self.expression(annotation)) if annotation else None
        return node

    def _annotate(self, node: ast.FunctionDef, function: types.FunctionType) -> None:
        """Up to torch 2.11, triton_op reads the annotations even when it is given a schema."""
        self._module("typing")
        hints = {
            name: _expression(repr(hint) if get_origin(hint) else self.expression(hint))
            for name, hint in function.__annotations__.items()
        }
        node.returns = hints.get("return")
        for argument in [each for each in ast.walk(node.args) if isinstance(each, ast.arg)]:
            argument.annotation = hints.get(argument.arg)

    def _import_submodules(self, function: types.FunctionType, body: Relinker) -> None:
        for module in submodules(function.__code__, [value for value, _ in body.outer.values()]):
            if not module.__name__.startswith(("torch.", "triton.")) or module.__name__.count(".") > 1:
                self._module(module.__name__, module.__name__)

    def _bytecode(self, function: types.FunctionType) -> str:
        """For a function whose source is gone."""

        def nameless(code: types.CodeType) -> types.CodeType:
            constants = [
                nameless(each) if isinstance(each, types.CodeType) else each for each in code.co_consts
            ]
            return code.replace(co_filename="<script>", co_consts=tuple(constants))

        blob = base64.urlsafe_b64encode(marshal.dumps(nameless(function.__code__))).decode()
        code = Call(Named("marshal", "loads"), Call(Named("base64", "urlsafe_b64decode"), blob))
        scope = {
            name: function.__globals__[name]
            for name in global_names(function.__code__)
            if name in function.__globals__
        }
        scope |= {"__builtins__": Call(vars, Call(__import__, "builtins"))}
        cells = tuple(
            Call(Named("types", "CellType"), cell.cell_contents) for cell in function.__closure__ or ()
        )
        return self._call(
            Call(Named("types", "FunctionType"), code, scope, None, function.__defaults__, cells)
        )

    def _class(self, cls: Any, variable: str) -> str:
        if issubclass(cls, enum.Enum):
            return self._call(Call(cls.__base__, cls.__name__, {each.name: each.value for each in cls}))
        if issubclass(cls, tuple) and "_fields" in vars(cls):
            defaults = tuple(cls._field_defaults.values())
            return self._call(
                Call(Named("collections", "namedtuple"), cls.__name__, cls._fields, defaults=defaults)
            )
        bases = ", ".join(self.expression(base) for base in cls.__bases__ if base is not object)
        lines, header = [], f"class {variable}({bases}):".replace("():", ":")
        if "__dataclass_fields__" in vars(cls):
            decorator = Call(Named("dataclasses", "dataclass"), frozen=cls.__dataclass_params__.frozen)
            header = f"@{self._call(decorator)}\n{header}"
            lines += [self._field(field) for field in dataclasses.fields(cls)]
        lines += [self._member(name, member) for name, member in vars(cls).items() if _was_written(cls, name)]
        body = textwrap.indent("\n".join(lines or ["pass"]), "    ")
        self.definitions[variable] = ast.unparse(ast.parse(f"{header}\n{body}"))
        return variable

    def _field(self, field: dataclasses.Field[Any]) -> str:
        options = {name: getattr(field, name) for name in ("default", "default_factory", "kw_only")}
        given = {name: held for name, held in options.items() if held is not dataclasses.MISSING}
        return f"{field.name}: object = {self._call(Call(Named('dataclasses', 'field'), **given))}"

    def _member(self, name: str, member: Any) -> str:
        is_wrapped = type(member) in (staticmethod, classmethod) or (
            type(member) is property and not member.fset
        )
        function: Any = getattr(member, "__func__", getattr(member, "fget", None)) if is_wrapped else member
        decorators = [type(member).__name__] * is_wrapped
        is_own = (
            isinstance(function, types.FunctionType) and not installed_name(function) and not recipe(function)
        )
        node = self._definition(function) if is_own else None
        if isinstance(node, ast.FunctionDef):
            node.name, node.decorator_list = name, [*map(_expression, decorators)]
            return ast.unparse(node)
        return f"{name} = {self.expression(Call(type(member), function) if is_wrapped else member)}"

    def _instance(self, value: Any) -> str:
        import torch

        if inspect.isroutine(value) and not isinstance(
            getattr(value, "__self__", sys), types.ModuleType | None
        ):
            return f"{self.expression(cast(Any, value).__self__)}.{value.__name__}"
        if isinstance(value, property):
            return self._call(Call(property, value.fget, value.fset))
        try:
            reduced = copyreg.dispatch_table.get(type(value), lambda value: value.__reduce_ex__(4))(value)
        except Exception:
            return repr(f"an object of type {type(value).__name__}, which has no source form")
        if isinstance(reduced, str):
            return self._call(Named(getattr(value, "__module__", type(value).__module__), reduced))
        make, arguments, state, items, pairs = cast(Any, (*reduced, None, None, None)[:5])
        if make is vars(copyreg)["__newobj__"]:
            make = Call(getattr, arguments[0], "__new__")
        made = Call(make, *arguments)
        if content := dict(pairs or ()) or list(items or ()):  # a subclass of dict or list
            made = Call(make, *arguments, content) if isinstance(make, type) else Call(type(value), content)
        if isinstance(value, torch.nn.Module):  # without its many empty tables of hooks
            usual = vars(torch.nn.Module())
            state = {
                name: held
                for name, held in state.items()
                if name not in usual or (held or None) != (usual[name] or None)
            }
        if not state:
            return self._call(made)
        restore = _provisional("restore")
        self.definitions.setdefault(restore, _RESTORE.format(name=restore))
        return f"{restore}({self._call(made)}, {self.expression(state)})"
