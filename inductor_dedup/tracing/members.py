"""Looks up what some code could get from an object by name, and runs none of the user's code."""

from __future__ import annotations

import contextlib
import dis
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch

from ..support.inspecting import PLAIN, home_of
from ..support.origins import is_users, package_of

METHODS = (types.FunctionType, classmethod, staticmethod, property)
TENSOR_TABLES = ("_parameters", "_buffers")  # of an nn.Module
_ABSENT = object()


def instructions_of(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Those of the functions nested in it too."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from instructions_of(constant)


def globals_of(function: types.FunctionType) -> list[tuple[str, Any]]:
    """The globals and builtins that it loads, each with its name."""
    loads = (
        i for i in instructions_of(function.__code__) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    found = []
    for name in dict.fromkeys(load.argval for load in loads):
        scopes = function.__globals__, function.__builtins__
        found += [(name, scope[name]) for scope in scopes if name in scope][:1]
    return found


def users_classes(value: object) -> list[type]:
    """Those in which Python may look up an attribute of ``value``."""
    own = value.__mro__ if issubclass(type(value), type) else ()  # type: ignore[attr-defined]
    return [kind for kind in (*own, *type(value).__mro__) if is_users(home_of(kind))]


def special_methods(value: object) -> list[Any]:
    """Those of the user's classes, which Python calls though no code names them.

    A hash only says where a dict looks first.
    """
    members = (item for kind in users_classes(value) for item in vars(kind).items())
    return [
        (name, member)
        for name, member in members
        if name.startswith("__") and name.endswith("__") and name != "__hash__"
        if issubclass(type(member), METHODS) or callable(member)
    ]


def attributes(owner: Any, name: str) -> list[Any]:
    """As ``getattr``, with the members that ``super()`` would find. Empty if there is none."""
    is_a_namespace = type(owner) is types.ModuleType or issubclass(type(owner), type)
    if is_a_namespace and not is_users(home_of(owner)):
        return _put_into(owner, name)
    found = inspect.getattr_static(owner, name, _ABSENT)
    if type(found) is types.MemberDescriptorType and not is_a_namespace:
        with contextlib.suppress(AttributeError):  # or the slot is empty
            found = found.__get__(owner)
    if found is _ABSENT and issubclass(type(owner), torch.nn.Module):
        tables = (vars(owner).get(table, {}) for table in TENSOR_TABLES)
        found = next((table[name] for table in tables if name in table), _ABSENT)
    members = (vars(kind).get(name, found) for kind in users_classes(owner))
    return [] if found is _ABSENT else [found, *(each for each in members if each is not found)]


def _put_into(library: Any, name: str) -> list[Any]:
    """What the program may have set on a library's module or class, or a submodule of it."""
    found = vars(library).get(name, _ABSENT)
    if issubclass(type(found), types.ModuleType):
        is_followed = package_of(home_of(found)) == package_of(home_of(library))
    else:
        is_followed = type(found) in (*PLAIN, types.SimpleNamespace) or is_users(home_of(found))
    return [found] if is_followed else []
