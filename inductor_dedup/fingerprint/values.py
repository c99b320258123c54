"""Values as text that is equal only for values that Triton treats alike."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch.fx.immutable_collections import immutable_dict, immutable_list
from triton.runtime.jit import JITCallable

from ..support.origins import in_triton

# Exact types: a subclass can carry state and behaviour that its repr hides.
_LITERALS = (type(None), type(...), bool, int, float, str, bytes, torch.dtype)
_PURE_MODULES = ("math", "operator", "_operator")
_PURE_BUILTINS = (
    *(abs, all, any, bool, divmod, enumerate, float, hasattr, int, isinstance, len, list, max),
    *(min, pow, print, range, reversed, round, sorted, str, sum, tuple, type, zip, getattr),
)


class IndescribableError(Exception):
    """The value could change without its description changing, so its kernel is unique."""


def describe_value(value: Any, describe_function: Callable[[Any], str]) -> str:
    """Describe ``value``, handing each jit function in it to ``describe_function``."""

    def each(items: Any) -> list[str]:
        return [describe_value(item, describe_function) for item in items]

    kind = type(value)
    if kind in _LITERALS:
        return repr(value)  # tells 1 from 1.0 from True, and 0.0 from -0.0
    if kind in (tuple, torch.Size):
        return f"({', '.join(each(value))})"
    if kind in (list, immutable_list):
        return f"[{', '.join(each(value))}]"
    if kind in (dict, immutable_dict):
        pairs = zip(each(value), each(value.values()), strict=True)
        return "{" + ", ".join(f"{key}: {item}" for key, item in pairs) + "}"
    if kind is tl.constexpr:
        return f"constexpr({describe_value(value.value, describe_function)})"
    if kind is tl.dtype:
        return f"tl.{value.name}"
    if isinstance(value, JITCallable):
        return describe_function(value)
    return _library_name(value)


def _library_name(value: Any) -> str:
    """The name of a module, class, function or enum member that no user code defines."""
    if isinstance(value, types.ModuleType):
        if in_triton(value.__name__) or value.__name__ in _PURE_MODULES:
            return f"<{value.__name__}>"
    elif isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType)):
        known = (
            in_triton(value.__module__)
            or value.__module__ in _PURE_MODULES
            or any(value is builtin for builtin in _PURE_BUILTINS)
        )
        if known and "<" not in value.__qualname__:  # closures and lambdas share their names
            return f"<{value.__module__}.{value.__qualname__}>"
    elif in_triton(type(value).__module__) and hasattr(type(value), "__members__"):
        return f"<{type(value).__qualname__}.{value.name}>"
    raise IndescribableError(f"a value of type {type(value).__name__}")


def scalar_class(value: bool | int | float) -> str:
    """What Triton compiles into a kernel about a scalar that is not a constexpr."""
    if type(value) is not int:
        return type(value).__name__
    if value == 1 or not -(2**63) <= value < 2**63:
        return repr(value)
    width = "i32" if -(2**31) <= value < 2**31 else "i64"
    return f"{width}/16" if value % 16 == 0 else width
