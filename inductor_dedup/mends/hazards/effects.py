"""Reads from their source whether functions could write to a tensor, or to a launch's arguments.

It lists what is known to be harmless, and doubts the rest. A function may keep notes in the kernel
object, fill containers of its own, and call the standard library and functions that do the same.
"""

from __future__ import annotations

import ast
import builtins
import dataclasses
import functools
import hashlib
import inspect
import io
import logging
import numbers
import pathlib
import textwrap
import types
from collections.abc import Collection
from typing import Any

import triton
from triton.runtime.jit import KernelInterface

from ...support.origins import closure_of, in_triton, is_library, is_standard, package_of

_UNKNOWN = object()
_CONTAINERS = (dict, list, set)
_MUTATORS = {"append", "extend", "insert", "remove", "sort", "reverse", "add", "discard"}
_MUTATORS |= {"pop", "popitem", "clear", "update", "setdefault"}
_PLAIN_TYPES = (str, bytes, int, float, tuple, *_CONTAINERS, pathlib.Path, io.TextIOWrapper)
_LIBRARY_TYPES = (logging.Logger, type(hashlib.sha256()), triton.Config)
_HARMLESS_METHODS = {
    *(name for kind in (*_PLAIN_TYPES, *_LIBRARY_TYPES) for name in dir(kind) if name[0] != "_"),
    *("size", "stride", "numel", "dim", "element_size", "is_contiguous", "data_ptr"),  # a tensor's
    *("early_config_prune", "perf_model", "pre_hook", "post_hook"),  # which only serve a tuning
}
# These reach attributes, memory or the kernel's surroundings in ways that the source does not show.
_OPAQUE_BUILTINS = (setattr, delattr, exec, eval, vars, globals, locals)
_OPAQUE_MODULES = {"_operator", "operator", "ctypes", "_ctypes"}
_LAUNCH_STATE = {"fn", "run", "src", "debug", "values", "arg_names", "params", "pre_run_hooks"}
_NEW_VALUES = (ast.Dict, ast.List, ast.Set, ast.DictComp, ast.ListComp, ast.SetComp, ast.Constant)


class DoubtError(Exception):
    """The source does not show that the code is harmless. The message says where."""

    @classmethod
    def at(cls, node: ast.AST) -> DoubtError:
        return cls(f"at `{ast.unparse(node).splitlines()[0]}`")


@functools.lru_cache(maxsize=256)
def _parsed(code: types.CodeType, file: str) -> Any:
    """The syntax tree of a function's code.

    Safe to memoise by these two: equal code objects may differ only in their file.
    """
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        raise DoubtError(f"the source of `{code.co_name}` cannot be read") from None
    if code.co_name != "<lambda>":
        return tree.body[0]
    lambdas = [node for node in ast.walk(tree) if isinstance(node, ast.Lambda)]
    if len(lambdas) != 1:
        raise DoubtError("a lambda shares its line with another")
    return lambdas[0]


def definition_of(function: types.FunctionType) -> Any:
    """The syntax tree of the function itself, not of one that it wraps."""
    return _parsed(function.__code__, function.__code__.co_filename)


def _is_harmless_library_call(callee: Any) -> bool:
    module = str(getattr(callee, "__module__", None))
    name = getattr(callee, "__name__", "")
    if any(callee is each for each in _OPAQUE_BUILTINS) or module in _OPAQUE_MODULES:
        return False
    if package_of(module) == "torch":
        return name.startswith(("is_", "get_", "current_"))
    return is_standard(module) or (in_triton(module) and not name.startswith("set_"))


class Effects:
    """Checks functions that run at a launch of ``kernel``. Its methods raise ``DoubtError``."""

    def __init__(self, kernel: KernelInterface, allowed: Collection[ast.AST] = ()) -> None:
        self.kernel = kernel
        self.allowed = allowed  # calls and stores that the caller has checked
        self._seen: set[tuple[types.FunctionType, bool]] = set()

    def check_function(self, function: types.FunctionType, *, is_method: bool = False) -> None:
        """Check a function once. ``is_method`` says that its first parameter is the kernel."""
        if (function, is_method) not in self._seen:
            self._seen.add((function, is_method))
            _Function(self, function, is_method).check()

    def check_callable(self, callee: Any, *, is_method: bool = False) -> None:
        if isinstance(callee, (staticmethod, classmethod, types.MethodType)):
            self.check_callable(callee.__func__)
        elif isinstance(callee, type(functools.cache(len))):
            self.check_callable(callee.__wrapped__, is_method=is_method)
        elif inspect.isfunction(callee) and not _is_library_code(callee):
            self.check_function(callee, is_method=is_method)
        elif isinstance(callee, type) and not _is_harmless_library_call(callee):
            self._check_constructor(callee)
        elif isinstance(callee, (KernelInterface, functools.partial)) or (
            not _is_harmless_library_call(callee)
        ):
            raise DoubtError(f"it calls `{getattr(callee, '__name__', type(callee).__name__)}`")

    def _check_constructor(self, kind: type) -> None:
        is_generated = dataclasses.is_dataclass(kind) or issubclass(kind, tuple)
        for name in ("__post_init__",) if is_generated else ("__new__", "__init__"):
            if inspect.isfunction(method := getattr(kind, name, None)):
                self.check_callable(method)
        if package_of(kind.__module__) == "torch":
            raise DoubtError(f"it makes a `{kind.__name__}`")


def _is_library_code(function: types.FunctionType) -> bool:
    return is_library(function.__globals__.get("__name__"))


class _Function:
    """The check of one function, with the functions that are nested in it."""

    def __init__(self, effects: Effects, function: types.FunctionType, is_method: bool) -> None:
        self._effects = effects
        self._function = function
        definition = definition_of(function)
        body = definition.body if isinstance(definition.body, list) else [definition.body]
        self._nodes = [node for statement in body for node in ast.walk(statement)]
        first = [*definition.args.posonlyargs, *definition.args.args][:1]
        self._self = first[0].arg if is_method and first else None
        self._parameters = {n.arg for n in ast.walk(definition) if isinstance(n, ast.arg)}
        self._nested = {node.name for node in self._nodes if isinstance(node, ast.FunctionDef)}
        stored = [
            n for n in self._nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
        ]
        self._locals = self._parameters | self._nested | {node.id for node in stored}
        owning = {id(target) for node in self._nodes for target in _owning_targets(node)}
        self._borrowed = self._parameters | {n.id for n in stored if id(n) not in owning}

    def check(self) -> None:
        for node in self._nodes:
            if not any(node is each for each in self._effects.allowed) and not self._allows(node):
                raise DoubtError.at(node)

    def _allows(self, node: ast.AST) -> bool:
        if isinstance(node, (ast.Global, ast.Yield, ast.YieldFrom, ast.Await)):
            return False
        if isinstance(node, ast.Call):
            return self._allows_call(node)
        if isinstance(node, ast.AugAssign):  # which changes a tensor or a list in place
            return self._allows_increment(node)
        if isinstance(node, ast.Assign) and getattr(node.value, "id", None) in self._parameters:
            # The kernel's own containers may be changed, so `kwargs` must not become one.
            return not any(self._is_kernel(getattr(t, "value", None)) for t in node.targets)
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            return self._is_own_container(node.value)
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            if self._is_kernel(node.value):
                return node.attr not in _LAUNCH_STATE
            return self._function.__name__ == "__init__" and ast.unparse(node.value) == "self"
        if isinstance(node, ast.Attribute) and node.attr.endswith("_"):  # as in-place methods do
            return node.attr in ("__name__", "__qualname__", "__module__", "__class__")
        if inspect.isfunction(found := self._resolve(node)):  # it may be handed to `map`, say
            return self._allows_reference(found, self._is_kernel(getattr(node, "value", None)))
        return True

    def _allows_reference(self, function: types.FunctionType, is_method: bool) -> bool:
        if function.__name__ == "run" and is_method:
            return True  # each call of it is checked as a launch
        if not _is_library_code(function):
            self._effects.check_function(function, is_method=is_method)
        return True

    def _allows_call(self, call: ast.Call) -> bool:
        callee = call.func
        name = getattr(callee, "attr", None)
        if name == "run" or any(keyword.arg == "out" for keyword in call.keywords):
            return False
        if isinstance(callee, ast.Name) and callee.id in self._nested | {"cls"}:
            return True
        if name in _MUTATORS and self._is_own_container(callee.value):  # type: ignore[attr-defined]
            return True
        if name in _HARMLESS_METHODS - _MUTATORS and self._is_kernel(callee.value):  # type: ignore[attr-defined]
            return True  # a method of that name is checked where it is named
        if (found := self._resolve(callee)) is not _UNKNOWN:
            is_method = self._is_kernel(getattr(callee, "value", None))
            self._effects.check_callable(found, is_method=is_method)
            return True
        if name is None or name in _MUTATORS:
            return False
        # The receiver's class is unknown, so check each method of that name in this module.
        classes = [each for each in self._function.__globals__.values() if isinstance(each, type)]
        if ast.unparse(callee).startswith("super("):
            classes += type(self._effects.kernel).__mro__
        methods = [vars(kind)[name] for kind in classes if name in vars(kind)]
        methods = [m for m in methods if not isinstance(m, types.MethodDescriptorType)]
        for method in methods:
            self._effects.check_callable(method)
        return bool(methods) or name in _HARMLESS_METHODS

    def _allows_increment(self, node: ast.AugAssign) -> bool:
        target = node.target
        if isinstance(target, ast.Name):
            return target.id not in self._borrowed
        if isinstance(target, ast.Subscript):  # a count, in a table that outlasts the launch
            is_lasting = isinstance(self._resolve(target.value), _CONTAINERS)
            return is_lasting and isinstance(node.value, ast.Constant)
        return isinstance(self._resolve(target), numbers.Number)

    def _is_kernel(self, node: ast.AST | None) -> bool:
        return isinstance(node, ast.Name) and node.id == self._self

    def _is_own_container(self, node: ast.AST) -> bool:
        """Whether ``node`` is a container that this function made, or one for lasting notes."""
        if isinstance(node, ast.Name) and node.id in self._locals:
            return node.id not in self._borrowed
        is_launch_state = getattr(node, "attr", None) in _LAUNCH_STATE
        return isinstance(self._resolve(node), _CONTAINERS) and not is_launch_state

    def _resolve(self, node: ast.AST) -> Any:
        """What a name, or an attribute of a module, a class or the kernel, is at present."""
        if isinstance(node, ast.Attribute):
            owner = self._resolve(node.value)
            if isinstance(owner, (types.ModuleType, type)) or owner is self._effects.kernel:
                return inspect.getattr_static(owner, node.attr, _UNKNOWN)
        elif self._is_kernel(node):
            return self._effects.kernel
        elif isinstance(node, ast.Name) and node.id not in self._locals:
            if node.id in self._function.__code__.co_freevars:
                return closure_of(self._function).get(node.id, _UNKNOWN)
            return self._function.__globals__.get(node.id, getattr(builtins, node.id, _UNKNOWN))
        return _UNKNOWN


def _owning_targets(node: ast.AST) -> list[ast.expr]:
    """The targets of an assignment that leaves them with a value which nobody else holds."""
    if isinstance(node, ast.AugAssign):
        return [node.target]
    if not isinstance(node, (ast.Assign, ast.AnnAssign)):
        return []
    maker = getattr(getattr(node.value, "func", None), "id", None)
    if not isinstance(node.value, _NEW_VALUES) and maker not in ("dict", "list", "set", "tuple"):
        return []
    return node.targets if isinstance(node, ast.Assign) else [node.target]
