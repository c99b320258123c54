"""Looks at the program's live objects without running any of their code."""

from __future__ import annotations

import functools
import types
from collections.abc import Mapping
from typing import Any

import torch

PLAIN = frozenset(  # the types whose repr says all
    {type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme, torch.Size}
)
_FUNCTION_INSIDE = {
    staticmethod: "__func__",
    classmethod: "__func__",
    property: "fget",
    functools.partial: "func",
}


def home_of(value: object) -> object:
    """The name of the module that a value's code is from."""
    kind = type(value)
    if kind is types.FunctionType:
        return value.__globals__.get("__name__")  # type: ignore[attr-defined]
    if issubclass(kind, types.ModuleType):
        return attributes_of(value).get("__name__")
    for wrapper, name in _FUNCTION_INSIDE.items():
        if issubclass(kind, wrapper):
            return home_of(getattr(value, name))
    return type.__getattribute__(value if issubclass(kind, type) else kind, "__module__")


def attributes_of(value: object) -> Mapping[str, Any]:
    """``vars()``, without a class's own ``__getattribute__``."""
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}
