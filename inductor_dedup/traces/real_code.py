"""Describes the user's code that runs for real during a compile, as that of a custom op does.

Nothing sees what such code reads. So all that it could reach is described, and code that could
reach more than its text shows is refused, with ``CannotKeepError``.
"""

from __future__ import annotations

import dis
import enum
import functools
import logging
import re
import types
from collections.abc import Iterator
from typing import Any

import torch

from ..caches.aot_key import refusals, unkeyed
from ..support.origins import is_standard, is_users, package_of
from ..support.patching import find
from ..tracing.graphs import triton_op_name
from ..tracing.reach import Reach, TooLargeError
from .codes import nested_in
from .portraits import PLAIN, Look, Portraits, home_of
from .reasons import CannotKeepError

_DEFINITIONS = find("torch._library.custom_ops:OPDEFS")
_CustomOp = find("torch._library.custom_ops:CustomOpDef")
_OPS = (find("torch._ops:OpOverload"), find("torch._ops:OpOverloadPacket"))
_all_ops = find("torch._C:_dispatch_get_all_op_names")
_CachedFunction = type(functools.cache(len))
_PURE_MODULES = frozenset(  # of Python's own
    {"builtins", "math", "cmath", "operator", "_operator", "functools", "_functools", "itertools"}
    | {"typing", "types", "collections", "dataclasses", "enum", "abc", "contextlib", "numbers"}
    | {"re", "warnings", "logging"}
)
_OPEN_ENDED = frozenset(
    {"getattr", "hasattr", "attrgetter", "methodcaller", "vars", "dir", "globals", "__dict__"}
    | {"eval", "exec", "__import__", "open", "input", "id", "hash", "environ", "getenv"}
    | {"__getattribute__", "__globals__", "__subclasses__", "seed", "initial_seed", "knobs"}
    | {"mem_get_info", "memory_allocated", "memory_reserved", "load_library"}
    | {"isEnabledFor", "getEffectiveLevel", "filters"}
)
_OPENED = (
    *(type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType),
    *(types.MemberDescriptorType, types.SimpleNamespace, dict, list, tuple, enum.Enum),
    *(staticmethod, classmethod, property, functools.partial, functools.cached_property),
    *(_CachedFunction, _CustomOp, *_OPS, torch.nn.Module, logging.Logger, re.Pattern),
)
_METHODS = (types.FunctionType, classmethod, staticmethod, property)
_CALLED_ON_A_CLASS = ("__class_getitem__", "__subclasshook__")
_MAKING_A_CLASS = ("__new__", "__init__", "__prepare__", "__call__")  # Dynamo traces the last
_IMPORT = dis.opmap["IMPORT_NAME"]


def _functions_of(name: str) -> list[Any]:
    if (definition := _DEFINITIONS.get(name)) is None:
        raise CannotKeepError(f"the op {name} was not made by torch.library.custom_op")
    own_rules = 1 if triton_op_name(definition._opoverload) else 0
    if refusals.has_traced_kernels(definition) or len(definition._torch_dispatch_fns) > own_rules:
        raise CannotKeepError(f"the op {name} has a rule that runs while it is traced")
    return [
        definition,
        definition._abstract_fn,
        definition._backward_fn,
        definition._setup_context_fn,
    ]


def _ops_named_by(reach: Reach) -> Iterator[str]:
    for value in reach.values:
        if isinstance(value, _CustomOp):
            yield value._qualname
        elif isinstance(value, _OPS) and unkeyed.is_custom_op(value):
            yield unkeyed.qualified_name(value)
    for name in sorted(_all_ops()) if "ops" in reach.names else ():
        space, _, op = name.partition(".")[0].partition("::")
        if space in reach.names and op in reach.names and space not in ("aten", "prims"):
            yield f"{space}::{op}"


def _unseen_reads(reach: Reach) -> Iterator[str]:
    yield from (f"uses {name}" for name in reach.names if name in _OPEN_ENDED)
    for value in reach.values:
        home = (
            getattr(value, "__module__", None) if type(value) is types.BuiltinFunctionType else None
        )
        package = package_of(home or home_of(value))
        if (is_standard(package) and package not in _PURE_MODULES) or package == "numpy":
            yield f"uses {package}"
        elif isinstance(value, torch.Tensor):
            yield "reads a tensor that is not an argument"
        elif type(value) is _CachedFunction and is_users(home_of(value.__wrapped__)):
            yield f"calls {value.__qualname__}, which keeps its results"
        elif type(value) is types.FunctionType and is_users(package) and _imports(value):
            yield f"imports a module in {value.__qualname__}"
        elif not _is_opened(value):
            yield f"reads a {type(value).__name__}"


def _is_opened(value: object) -> bool:
    """Whether all that code could get from it has been reached, or is described with it."""
    home = home_of(type(value))
    if type(value) in (set, frozenset):
        return all(type(item) in PLAIN for item in value)  # type: ignore[attr-defined]
    is_known = type(value) in PLAIN or isinstance(value, _OPENED)
    return is_known or is_users(home) or package_of(home) in ("triton", "typing")


def _imports(function: types.FunctionType) -> bool:
    return any(_IMPORT in code.co_code[::2] for _, code in nested_in(function.__code__))


def _special_methods(reach: Reach) -> list[Any]:
    """Those of the user's objects, which Python calls though no code names them."""
    kinds = (each if isinstance(each, type) else type(each) for each in reach.values)
    return [
        member
        for kind in kinds
        for base in kind.__mro__
        for name, member in (vars(base).items() if is_users(base.__module__) else ())
        if name.startswith("__") and type(member) is types.FunctionType
    ]


def _describe(title: str, roots: list[Any], ops: list[str], portraits: Portraits) -> object:
    reach = Reach()
    count = -1
    try:
        while count < len(reach.values):  # what is reached may have special methods, or call ops
            count = len(reach.values)
            ops = list(dict.fromkeys([*ops, *_ops_named_by(reach)]))
            behind_ops = (function for name in ops for function in _functions_of(name))
            reach.add(*roots, *behind_ops, *_special_methods(reach))
    except TooLargeError:
        raise CannotKeepError(f"{title} reaches too much code") from None
    for reason in _unseen_reads(reach):
        raise CannotKeepError(f"the code of {title} {reason}")
    overloads = [_DEFINITIONS[name]._opoverload for name in ops]
    schemas = [(str(op._schema), sorted(map(str, op.tags))) for op in overloads]
    values = [
        portraits.of(value, Look.SURFACE if isinstance(value, types.ModuleType) else Look.WHOLE)
        for value in reach.values
    ]
    return schemas, reach.facts, values


def describe_op(name: str, portraits: Portraits) -> object:
    """Its fake function or a ``triton_op``'s body, and its backward formula."""
    return _describe(f"the op {name}", [], [name], portraits)


def describe_class(kind: type, portraits: Portraits) -> object:
    """What runs when a class is subscripted, tested against or shown, and an enum's methods."""

    def members_of(owner: type) -> Iterator[tuple[str, Any]]:
        theirs = (base for base in owner.__mro__ if is_users(home_of(base)))
        found = (item for base in theirs for item in vars(base).items())
        return ((name, each) for name, each in found if isinstance(each, _METHODS))

    is_an_enum = issubclass(kind, enum.Enum)
    methods = [
        *(each for name, each in members_of(kind) if is_an_enum or name in _CALLED_ON_A_CLASS),
        *(each for name, each in members_of(type(kind)) if name not in _MAKING_A_CLASS),
    ]
    theirs = [method for method in methods if is_users(home_of(method))]
    return theirs and _describe(f"the class {kind.__name__}", [kind, *theirs], [], portraits)
