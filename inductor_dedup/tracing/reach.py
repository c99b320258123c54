"""Reads what a function could launch or read, without running it or anything else of the user's.

`unseen_reads.py` says when that is not all.
"""

from __future__ import annotations

import builtins
import enum
import functools
import inspect
import logging
import re
import types
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from triton.runtime.jit import JITFunction, KernelInterface

from ..fingerprint import IndescribableError, describe
from ..support.dispatch import DEFINITIONS, OPS, CustomOp
from ..support.inspecting import PLAIN, attributes_of, home_of
from ..support.origins import closure_of, is_users, package_of
from ..support.patching import find
from .graphs import code_names, op_definition

if TYPE_CHECKING:
    from torch._library.custom_ops import CustomOpDef


_LIMIT = 20_000  # values; a walk that needs more has strayed into a whole library
_TRITON_OPS = find("torch._library.triton:triton_ops_to_kernels")
CachedFunction = type(functools.cache(len))
METHODS = (types.FunctionType, classmethod, staticmethod, property)
# Library code that reads the attributes of an instance, by names that the user's code lacks.
SELF_READING = (
    *(torch.nn.Module, enum.Enum, torch.autocast),
    find("torch.utils._contextlib:_DecoratorContextManager"),
)
_WRAPPERS = {  # the attributes that say what each does
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__name__", "__self__"),  # as `table.get`
    re.Pattern: ("pattern", "flags"),
    property: ("fget", "fset", "fdel"),
    **dict.fromkeys((staticmethod, classmethod, CachedFunction), ("__wrapped__",)),
}
_TENSOR_TABLES = ("_parameters", "_buffers")  # of an nn.Module, which are asked by name
_ABSENT = object()


class TooLargeError(Exception):
    """The function reaches more values than are worth reading."""


def body_of(definition: CustomOpDef) -> Any:
    """The function that was given to ``triton_op``, which torch keeps only in a closure."""
    return closure_of(definition._init_fn).get("fn")


def code_text(code: types.CodeType) -> str:
    """What a function does, without its file and line numbers."""

    def constant(value: object) -> str:
        if isinstance(value, types.CodeType):
            return code_text(value)
        return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)

    constants = [constant(each) for each in code.co_consts]
    parameters = code.co_varnames, code.co_argcount, code.co_kwonlyargcount
    handlers = getattr(code, "co_exceptiontable", None)
    return repr((code.co_code, code.co_names, constants, parameters, handlers))


def _library_of(value: object) -> object:
    """Its module's name, unless it is the user's, which we describe by what it holds."""
    return None if is_users(home := home_of(value)) else home


def _users_classes(value: object) -> list[type]:
    """Those in which Python may look up an attribute of ``value``."""
    own = value.__mro__ if issubclass(type(value), type) else ()  # type: ignore[attr-defined]
    return [kind for kind in (*own, *type(value).__mro__) if is_users(home_of(kind))]


def _attributes(owner: Any, name: str) -> list[Any]:
    """As ``getattr``, but it runs nothing. It adds the members that ``super()`` would find."""
    if type(owner) is types.ModuleType and not is_users(home_of(owner)):
        return _put_into(owner, name)
    found = inspect.getattr_static(owner, name, _ABSENT)
    if type(found) is types.MemberDescriptorType and not isinstance(owner, type):  # a slot
        found = getattr(owner, name, _ABSENT)
    if found is _ABSENT and issubclass(type(owner), torch.nn.Module):
        tables = (vars(owner).get(table, {}) for table in _TENSOR_TABLES)
        found = next((table[name] for table in tables if name in table), _ABSENT)
    members = (vars(kind).get(name, found) for kind in _users_classes(owner))
    return [] if found is _ABSENT else [found, *(each for each in members if each is not found)]


def _put_into(library: types.ModuleType, name: str) -> list[Any]:
    """What the program may have set on a library's module, or the submodule that may hold it."""
    found = vars(library).get(name, _ABSENT)
    if issubclass(type(found), types.ModuleType):
        is_followed = package_of(home_of(found)) == package_of(home_of(library))
    else:
        is_followed = type(found) in (*PLAIN, types.SimpleNamespace) or is_users(home_of(found))
    return [found] if is_followed else []


class Reach:
    """The kernels, code and values that some functions reach.

    It follows globals, closures and containers. In a module, class, object or function of the
    user's, it follows each attribute whose name the code mentions, and each special method.
    """

    def __init__(self, *, opens_kernels: bool = True) -> None:
        """Without ``opens_kernels`` it leaves out their heuristics, pruners and subclasses."""
        self.kernels: list[Any] = []
        self.facts: list[str] = []  # equal in two processes only if all that was reached is
        self.values: list[Any] = []  # all but numbers, strings and tuples, as they were found
        self.names = dict.fromkeys(["forward", "__getattr__"])  # which a use need not name
        self._opens_kernels = opens_kernels
        self._numbers: dict[int, int] = {}  # the place of each of the values, by its id
        self._owners: list[Any] = [builtins]
        self._asked: dict[int, int] = {}  # for each owner, how many of the names it has been asked
        self._count = 0

    def add(self, *roots: Any) -> None:
        """Collect all that these values reach. Raises ``TooLargeError``."""
        values = list(roots)
        while values:
            for value in values:  # which grows
                self._count += 1
                if self._count > _LIMIT:
                    raise TooLargeError
                parts = self._open(value)
                self.facts.append(f"{len(parts)} parts")
                values += parts
            values = [*self._named_attributes(), *self._named_ops()]

    def _named_attributes(self) -> Iterator[Any]:
        names = list(self.names)
        for place, owner in enumerate(self._owners):
            for name in names[self._asked.get(id(owner), 0) :]:
                if found := _attributes(owner, name):
                    self.facts.append(f"{place}.{name}")
                    yield tuple(found)
            self._asked[id(owner)] = len(names)

    def _named_ops(self) -> Iterator[Any]:
        """The ops that the code may call as ``torch.ops.namespace.name``."""
        for name in sorted(_TRITON_OPS):
            definition = DEFINITIONS.get(name)
            is_named = name.rpartition("::")[2] in self.names
            if is_named and definition is not None and id(definition) not in self._numbers:
                yield definition

    def _open(self, value: Any) -> list[Any]:
        """Note what ``value`` is, and return what it leads to."""
        kind = type(value)
        if kind in PLAIN:
            self.facts.append(repr(value))
            return []
        if kind is tuple:  # which Python may share by chance
            return list(value)
        if id(value) in self._numbers:
            self.facts.append(f"value {self._numbers[id(value)]}")
            return []
        self._numbers[id(value)] = len(self.values)
        self.values.append(value)
        self.facts.append(kind.__qualname__)
        if issubclass(kind, KernelInterface):
            return self._open_kernel(value)
        if kind is types.FunctionType:
            return self._open_function(value)
        if issubclass(kind, CustomOp):
            return [value._qualname, body_of(value) if value._qualname in _TRITON_OPS else None]
        if issubclass(kind, OPS):
            return [str(value), op_definition(value)]
        if kind in _WRAPPERS:
            return [getattr(value, name) for name in _WRAPPERS[kind]]
        if issubclass(kind, types.DynamicClassAttribute):  # as an enum's `value`
            return [value.fget]
        if issubclass(kind, types.ModuleType):
            self._owners += [value] if kind is types.ModuleType or _users_classes(value) else []
            return [_library_of(value), *_special_methods(value)]
        if issubclass(kind, type):
            return self._open_class(value)
        return self._open_object(value)

    def _open_kernel(self, kernel: KernelInterface) -> list[Any]:
        """The kernel's fingerprint covers its text, but not the Python that runs at a launch."""
        self.kernels.append(kernel)
        if not self._opens_kernels:
            return []
        own = vars(kernel)
        python = [own.get(name) for name in ("early_config_prune", "perf_model", "values", "run")]
        for kind in _users_classes(kernel):
            python += vars(kind).values()
        python += own.get("pre_run_hooks", ())
        return python if isinstance(kernel, JITFunction) else [*python, own.get("fn")]

    def _open_function(self, function: types.FunctionType) -> list[Any]:
        captured = closure_of(function).values()
        if not is_users(home_of(function)):  # it may be a library's decorator, around the user's
            name = home_of(function), function.__qualname__
            is_a_hook_of_ours = package_of(home_of(function)) == "inductor_dedup"
            wrapped = vars(function).get("__wrapped__")
            return [wrapped] if is_a_hook_of_ours else [name, wrapped, *captured]
        names = dict.fromkeys(code_names(function.__code__))
        self.names.update(names)
        self._owners += [function] if vars(function) else []
        self.facts.append(code_text(function.__code__))
        scope = function.__globals__
        named = [(name, scope[name]) for name in names if name in scope]
        return [
            function.__name__,
            *named,
            *captured,
            function.__defaults__,
            function.__kwdefaults__,
        ]

    def _open_class(self, kind: type) -> list[Any]:
        names = [(_library_of(base), base.__qualname__) for base in kind.__mro__]
        if not is_users(home_of(kind)):
            return names
        self._owners.append(kind)
        return [*names, vars(kind).get("_member_map_"), *_special_methods(kind)]  # an enum has one

    def _open_object(self, value: Any) -> list[Any]:
        kind = type(value)
        parts: list[Any] = []
        if _users_classes(value):
            self._owners.append(value)
            parts.append(kind)
        elif kind is types.SimpleNamespace:
            self._owners.append(value)
        elif not issubclass(kind, (dict, list, logging.Logger)):
            with suppress(IndescribableError):  # a constexpr, say
                parts.append(describe(value))
        if issubclass(kind, SELF_READING):
            own = attributes_of(value).items()
            parts += (each for each in own if each[0] not in _TENSOR_TABLES)
        if issubclass(kind, dict):
            ordered: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
            parts += ordered.items(value)
            parts += [value.default_factory] if issubclass(kind, defaultdict) else []
        elif issubclass(kind, (list, tuple)):
            parts += (list if issubclass(kind, list) else tuple).__iter__(value)
        elif kind in (set, frozenset):
            parts += sorted(repr(item) for item in value if type(item) in PLAIN)
        elif base := next((each for each in kind.__mro__[1:-1] if each in PLAIN), None):
            parts.append(base.__repr__(value))  # type: ignore[call-arg]
        return parts


def _special_methods(value: object) -> list[Any]:
    """Those of the user's classes, which Python calls though no code names them."""
    members = (item for kind in _users_classes(value) for item in vars(kind).items())
    return [
        (name, member)
        for name, member in members
        if name.startswith("__") and name.endswith("__") and isinstance(member, METHODS)
    ]
