"""Writes a kernel, and all that it reaches, as module text that needs only torch and Triton.

One namespace stands for all the user's modules. A name that two of them bind differently gets a
suffix, a module of the user's is rebuilt with the attributes that are used, and so is a class.
"""

from __future__ import annotations

import ast
import builtins
import dataclasses
import enum
import hashlib
import math
import numbers
import pkgutil
import types
from collections.abc import Mapping
from typing import Any

import torch
import triton.language as tl
from triton.runtime.jit import ConstexprFunction, JITCallable, JITFunction

from ...support.origins import is_library
from .scopes import is_users_module, parameters_of, parse, reads_of

Constants = Mapping[str, Mapping[str, Any]]
"""For each constexpr parameter, the values that it stands for by the token that it is given."""

_IMPORTED = {"triton": "triton", "tl": "triton.language"}  # by Inductor, above the kernel


class UnwritableError(Exception):
    """No text rebuilds this value without importing the user's code."""


class _Renamer(ast.NodeTransformer):
    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = names

    def visit_Name(self, node: ast.Name) -> ast.Name:
        return ast.Name(self._names.get(node.id, node.id), node.ctx)


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class Namespace:
    """Collects the statements that bind values, each after those that it depends on."""

    def __init__(self, reserved: tuple[str, ...] = ()) -> None:
        self.statements: list[str] = []
        self.classes: dict[type, None] = {}  # the user's classes whose values have been written
        self._taken = {*vars(builtins), *_IMPORTED, *reserved}
        self._bound = {(name, f"import {path}"): name for name, path in _IMPORTED.items()}
        self._bound = {key: name for key, name in self._bound.items() if name not in reserved}
        self._objects: dict[int, str] = {}
        self._attributes: set[tuple[str, str]] = set()

    def _fresh(self, wanted: str) -> str:
        name = wanted
        number = 1
        while name in self._taken:
            name = f"{wanted}__{(number := number + 1)}"
        self._taken.add(name)
        return name

    def bind(self, wanted: str, text: str) -> str:
        """A name, ``wanted`` if that is free, that stands for the expression ``text``."""
        if text == wanted:
            return wanted
        if (wanted, text) not in self._bound:
            name = self._bound[wanted, text] = self._fresh(wanted)
            self.statements.append(f"{name} = {text}")
        return self._bound[wanted, text]

    def module(self, path: str) -> str:
        """The name under which the library module ``path`` is imported."""
        wanted = "tl" if path == _IMPORTED["tl"] else path.replace(".", "_")
        if (key := (wanted, f"import {path}")) not in self._bound:
            self._bound[key] = self._fresh(wanted)
            self.statements.append(f"import {path} as {self._bound[key]}")
        return self._bound[key]

    def write(self, value: Any) -> str:
        """An expression for ``value``. Raises ``UnwritableError`` if there is none."""
        kind = type(value)
        if kind is float and not math.isfinite(value):
            return f"float('{value}')"
        if kind in (type(None), bool, int, float, str, bytes):
            return repr(value)
        if not is_library(kind.__module__) and not isinstance(value, (type, JITCallable)):
            self.classes[kind] = None
        if kind is tl.constexpr:
            return f"{self.module('triton.language')}.constexpr({self.write(value.value)})"
        if kind is tl.dtype:
            return f"{self.module('triton.language')}.{value.codegen_name()}"
        if kind is tl.pointer_type:
            return f"{self.write(kind)}({self.write(value.element_ty)}, const={value.const})"
        if kind is torch.dtype:
            return f"{self.module('torch')}.{str(value).removeprefix('torch.')}"
        if isinstance(value, enum.Enum):
            return f"{self.write(kind)}({self.write(value.value)})"
        if hasattr(kind, "__members__") and not isinstance(
            value, type
        ):  # an enum of Triton's C++ half
            return f"{self.write(kind)}.{value.name}"
        if isinstance(value, numbers.Real):  # NumPy's, say
            return self.write(int(value) if isinstance(value, numbers.Integral) else float(value))
        if isinstance(value, (tuple, list, dict, set, frozenset, tl.tuple)):
            return self._container(value)
        if dataclasses.is_dataclass(kind):
            fields = (getattr(value, field.name) for field in dataclasses.fields(kind))
            return f"{self.write(kind)}({', '.join(map(self.write, fields))})"
        return self._objects.get(id(value)) or self._named(value)

    def _container(self, value: Any) -> str:
        if isinstance(value, dict):
            pairs = (f"{self.write(key)}: {self.write(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        items = [f"{self.write(item)}, " for item in value]
        if isinstance(value, (set, frozenset)):
            return f"frozenset(({''.join(sorted(items))}))"
        if isinstance(value, list):
            return f"[{''.join(items)}]"
        if isinstance(value, tl.tuple):
            return f"{self.write(tl.tuple)}([{''.join(items)}])"
        return f"{self.write(type(value)) if hasattr(value, '_fields') else ''}({''.join(items)})"

    def _named(self, value: Any) -> str:
        """A module, function or class."""
        if is_users_module(value):
            made = f"{self.module('types')}.ModuleType({value.__name__!r})"
            return self._define(value, value.__name__.rpartition(".")[2], made)
        if isinstance(value, types.ModuleType):
            return self.module(value.__name__)
        module = getattr(value, "__module__", None)
        name = getattr(value, "__name__", "")
        if is_library(module):
            try:
                if pkgutil.resolve_name(f"{module}:{name}") is value:
                    return f"{self.module(str(module))}.{name}"
            except (ImportError, AttributeError, ValueError):
                pass  # made by a library's function for the user
        if isinstance(value, (JITFunction, ConstexprFunction)):
            return self._helper(value)
        if isinstance(value, type):
            name = self._define(value, name, self._class(value))
            for attribute, member in vars(value).items():
                if isinstance(member, JITCallable):
                    self.statements.append(f"{name}.{attribute} = {self.write(member)}")
            return name
        raise UnwritableError(f"a value of type {type(value).__name__}")

    def _define(self, value: object, wanted: str, text: str) -> str:
        name = self._objects[id(value)] = self._fresh(wanted if wanted.isidentifier() else "value")
        self.statements.append(f"{name} = {text}")
        return name

    def _class(self, kind: Any) -> str:
        name = kind.__name__
        self.classes[kind] = None
        if issubclass(kind, enum.Enum):
            base = next(each for each in kind.__mro__ if each.__module__ == "enum")
            members = self.write([(key, each.value) for key, each in kind.__members__.items()])
            mixed = [t.__name__ for t in (int, float, str) if issubclass(kind, t)]
            mixin = f", type={mixed[0]}" if mixed and not issubclass(base, (int, str)) else ""
            return f"{self.write(base)}({name!r}, {members}{mixin})"
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            defaults = self.write(tuple(kind._field_defaults.values()))
            factory = f"{self.module('collections')}.namedtuple"
            return f"{factory}({name!r}, {kind._fields!r}, defaults={defaults})"
        if dataclasses.is_dataclass(kind) and not hasattr(kind, "__triton_aggregate__"):
            fields = [(field.name, "object") for field in dataclasses.fields(kind)]
            return f"{self.module('dataclasses')}.make_dataclass({name!r}, {fields}, frozen=True)"
        raise UnwritableError(f"the class {name}")

    def _helper(self, function: JITCallable) -> str:
        name = self._objects[id(function)] = self._fresh(function.__name__)  # it may be recursive
        definition = self.function(function, function.src)
        definition.name = name
        defaults = (p.default for p in function.signature.parameters.values())
        texts = (self.write(value) for value in defaults if value is not function.signature.empty)
        # Triton compiles a default's expression, so that must be no more than a name.
        names = [_expression(self.bind(f"{name}_default", text)) for text in texts]
        count = len(definition.args.defaults)
        definition.args.defaults = names[:count]
        rest = iter(names[count:])
        definition.args.kw_defaults = [old and next(rest) for old in definition.args.kw_defaults]
        decorator = "constexpr_function" if isinstance(function, ConstexprFunction) else "jit"
        options = "(noinline=True)" if getattr(function, "noinline", False) else ""
        self.statements.append(
            f"\n@{self.module('triton')}.{decorator}{options}\n{ast.unparse(definition)}\n"
        )
        return name

    def _attribute(self, module: Any, attributes: tuple[str, ...]) -> None:
        """Give the stand-in for a user's module what ``module.a.b`` needs."""
        if not (is_users_module(module) and attributes and hasattr(module, attributes[0])):
            return
        owner = self.write(module)
        value = getattr(module, attributes[0])
        if (owner, attributes[0]) not in self._attributes:
            self._attributes.add((owner, attributes[0]))
            self.statements.append(f"{owner}.{attributes[0]} = {self.write(value)}")
        self._attribute(value, attributes[1:])

    def function(self, function: JITCallable, text: str) -> ast.FunctionDef:
        """The definition in ``text``, with all that its body reads bound in this namespace."""
        definition = parse(text)
        names = {}
        for read in reads_of(function, definition):
            try:
                names[read.name] = self.bind(read.name, self.write(read.value))
                self._attribute(read.value, read.attributes)
            except UnwritableError:
                # Triton raises NameError if it gets there. No other module's value may answer.
                names.setdefault(read.name, self._fresh(f"{read.name}__unavailable"))
        if ast.get_docstring(definition) is not None:
            definition.body = definition.body[1:] or [ast.Pass()]
        definition.body = [_Renamer(names).visit(statement) for statement in definition.body]
        definition.returns = None
        for parameter in parameters_of(definition):
            declared = str(function.signature.parameters[parameter.arg].annotation)
            constant = f"{self.module('triton.language')}.constexpr"
            parameter.annotation = _expression(constant) if "constexpr" in declared else None
        return definition


def token_for(value: object) -> str:
    """A plain string that is equal only for equal values. Raises ``UnwritableError``."""
    namespace = Namespace()
    text = namespace.write(value)
    whole = hashlib.sha256("\n".join([*namespace.statements, text]).encode()).hexdigest()
    label = value.name if isinstance(value, enum.Enum) else type(value).__name__
    label = str(value) if isinstance(value, (torch.dtype, float)) else label
    return f"{label}#{whole[:16]}"


def module_text(
    kernel: JITFunction, text: str, constants: Constants, imported: tuple[str, ...]
) -> str:
    """What follows ``@triton.jit`` in a kernel's module, whose top has bound ``imported``."""
    others = (name for name in imported if name not in _IMPORTED)
    namespace = Namespace(reserved=(kernel.__name__, *others))
    definition = namespace.function(kernel, text)
    constexpr = f"{namespace.module('triton.language')}.constexpr"
    for parameter, values in constants.items():
        choice = parameter
        local = f"{parameter}__value"
        for token, value in values.items():
            name = namespace.bind(f"{parameter}__given", namespace.write(tl.constexpr(value)))
            choice = f"{name} if {parameter} == {token!r} else {choice}"
        body = [_Renamer({parameter: local}).visit(statement) for statement in definition.body]
        definition.body = [*ast.parse(f"{local}: {constexpr} = {choice}").body, *body]
    # Nothing is bound yet when the kernel is defined, and Inductor passes every argument.
    definition.args.defaults = [ast.Constant(None) for _ in definition.args.defaults]
    below = "\n".join(namespace.statements)
    # Triton's own hash of a kernel leaves out what it reads through a module or a class.
    mark = f"# reads {hashlib.sha256(below.encode()).hexdigest()[:16]}"
    head, _, body_text = ast.unparse(ast.fix_missing_locations(definition)).partition("\n")
    return f"{head}  {mark}\n{body_text}\n\n{below}\n"
