"""Tells whether some code could read more than `reach.py` has found.

Whoever would reuse a result of that code must then run it again.
"""

from __future__ import annotations

import abc
import dis
import functools
import logging
import re
import types
import typing
from collections.abc import Iterator

import torch

from ..support.dispatch import OPS, CustomOp
from ..support.inspecting import PLAIN, home_of
from ..support.origins import is_standard, is_users, package_of
from .reach import METHODS, SELF_READING, CachedFunction, Reach

_PURE_MODULES = frozenset(  # of Python's own
    {"builtins", "math", "cmath", "operator", "_operator", "functools", "_functools", "itertools"}
    | {"typing", "types", "collections", "dataclasses", "enum", "abc", "contextlib", "numbers"}
    | {"re", "warnings", "logging", "reprlib"}
)
_OPEN_ENDED = frozenset(
    {"getattr", "hasattr", "attrgetter", "methodcaller", "vars", "dir", "globals", "__dict__"}
    | {"eval", "exec", "__import__", "open", "input", "id", "hash", "environ", "getenv"}
    | {"__getattribute__", "__globals__", "__subclasses__", "seed", "initial_seed", "knobs"}
    | {"mem_get_info", "memory_allocated", "memory_reserved", "load_library"}
    | {"isEnabledFor", "getEffectiveLevel", "filters", "asdict", "astuple"}
)
_OPENED = (  # with their subclasses
    *(type, types.ModuleType, dict, list, tuple, logging.Logger, CustomOp, *OPS, *SELF_READING),
    types.DynamicClassAttribute,
)
_OPENED_EXACTLY = frozenset(
    {*METHODS, *PLAIN, object, types.MethodType, types.BuiltinFunctionType, types.SimpleNamespace}
    | {types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType}
    | {types.MemberDescriptorType, types.ClassMethodDescriptorType}
    | {functools.partial, functools.cached_property, CachedFunction, re.Pattern}
    | {abc.ABC, typing.Generic, typing.Protocol}
)
_IMPORT = dis.opmap["IMPORT_NAME"]


def unseen_reads(reach: Reach) -> Iterator[str]:
    """Each way in which the code could, as what follows "the code" in a sentence."""
    yield from (f"uses {name}" for name in reach.names if name in _OPEN_ENDED)
    for value in reach.values:
        kind = type(value)
        home = value.__module__ if kind is types.BuiltinFunctionType else None
        package = package_of(home or home_of(value))
        if (is_standard(package) and package not in _PURE_MODULES) or package == "numpy":
            yield f"uses {package}"
        elif kind is types.BuiltinFunctionType and value.__name__ in _OPEN_ENDED:  # by another name
            yield f"uses {value.__name__}"
        elif issubclass(kind, torch.Tensor):
            yield "reads a tensor that is not an argument"
        elif kind is CachedFunction and is_users(home_of(value.__wrapped__)):
            yield f"calls {value.__qualname__}, which keeps its results"
        elif kind is types.FunctionType and is_users(package) and _imports(value.__code__):
            yield f"imports a module in {value.__qualname__}"
        elif not _is_opened(value):
            yield f"reads a {kind.__name__}"


def _is_opened(value: object) -> bool:
    """Whether all that code could get from it has been reached, or is described with it."""
    if type(value) in (set, frozenset):
        return all(type(item) in PLAIN for item in value)  # type: ignore[attr-defined]
    if issubclass(type(value), _OPENED):
        return True
    # The methods of a library's class read attributes that no code of the user's names.
    return all(
        kind in _OPENED_EXACTLY or is_users(home_of(kind)) or _is_a_declaration(kind)
        for kind in type(value).__mro__
    )


def _is_a_declaration(kind: type) -> bool:
    return package_of(home_of(kind)) in ("triton", "typing") or kind.__name__ == "_tuplegetter"


def _imports(code: types.CodeType) -> bool:
    nested = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return _IMPORT in code.co_code[::2] or any(map(_imports, nested))
