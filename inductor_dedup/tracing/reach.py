"""Reads what a function could launch or read, without running it or anything else of the user's.

`unseen_reads.py` says when that is not all.
"""

from __future__ import annotations

import abc
import enum
import functools
import logging
import re
import types
import typing
from collections import OrderedDict, defaultdict, namedtuple
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import Field
from typing import TYPE_CHECKING, Any

import torch
from triton import Config
from triton.runtime.jit import JITFunction, KernelInterface

from ..fingerprint import IndescribableError, describe
from ..support.dispatch import DEFINITIONS, OPS, TORCHS_OPS, CustomOp
from ..support.inspecting import PLAIN, attributes_of, home_of
from ..support.origins import closure_of, in_triton, is_users, package_of
from ..support.patching import find
from .graphs import code_names, fake_function, overloads_of, triton_op_name
from .members import TENSOR_TABLES, attributes, globals_of, special_methods, users_classes

if TYPE_CHECKING:
    from torch._library.custom_ops import CustomOpDef


_LIMIT = 20_000  # values; a walk that needs more has strayed into a whole library
_all_ops = find("torch._C:_dispatch_get_all_op_names")
_OP_NAMESPACES = (find("torch._ops:_Ops"), find("torch._ops:_OpNamespace"))
CachedFunction = type(functools.cache(len))
# Library code that reads the attributes of an instance, by names that the user's code lacks.
_SELF_READING = (
    *(torch.nn.Module, enum.Enum, torch.autocast, Config),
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
_TOLD_BY_REPR = (  # with all of `typing`
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType, types.WrapperDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.GenericAlias, types.UnionType),
    *(type(vars(namedtuple("Any", "field"))["field"]), torch.finfo, torch.iinfo),
)
_CONTAINERS = (dict, list, tuple)
_WITHOUT_STATE = (object, abc.ABC, typing.Generic, typing.Protocol)
_ALWAYS_FOLLOWED = ("forward", "backward", "setup_context", "__getattr__", "_missing_")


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
        self.names = dict.fromkeys(_ALWAYS_FOLLOWED)  # and those that the code mentions
        self.ops: dict[str, None] = {}  # by their qualified names, with their overloads'
        self.unopened: list[Any] = []  # the values that hold more than the facts say
        self._opens_kernels = opens_kernels
        self._numbers: dict[int, int] = {}  # the place of each of the values, by its id
        self._owners: list[Any] = [torch.Tensor]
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
                if found := attributes(owner, name):
                    self.facts.append(f"{place}.{name}")
                    yield tuple(found)
            self._asked[id(owner)] = len(names)

    def _named_ops(self) -> Iterator[Any]:
        """The ops that the code may call as ``torch.ops.namespace.name``."""
        for name in sorted(_all_ops()) if "ops" in self.names else ():
            space, _, op = name.partition(".")[0].partition("::")
            if space in self.names and op in self.names and name not in self.ops:
                yield from self._behind_op(name)

    def _behind_op(self, name: str) -> list[Any]:
        """Its definition, if ``custom_op`` has made it, or else its fake function."""
        self.ops[name] = None
        if name.startswith(TORCHS_OPS):
            return [name]
        return [name, DEFINITIONS.get(name) or fake_function(name)]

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
            return self._open_op(value)
        if issubclass(kind, OPS):
            return [part for name in overloads_of(value) for part in self._behind_op(name)]
        if kind in _WRAPPERS:
            return [getattr(value, name) for name in _WRAPPERS[kind]]
        if issubclass(kind, types.DynamicClassAttribute):  # as an enum's `value`
            return [value.fget]
        if issubclass(kind, types.ModuleType):
            return self._open_module(value)
        if issubclass(kind, type):
            return self._open_class(value)
        return self._open_object(value)

    def _open_module(self, module: types.ModuleType) -> list[Any]:
        kind = type(module)
        if kind is types.ModuleType or users_classes(module):
            self._owners.append(module)
        elif issubclass(kind, _OP_NAMESPACES):  # which the code may know by another name
            self.names.update(dict.fromkeys(str(home_of(module)).split(".")))
        elif is_users(home_of(module)):  # as one that `install_config_module` has changed
            self.unopened.append(module)
        return [_library_of(module), *special_methods(module)]

    def _open_op(self, op: CustomOpDef) -> list[Any]:
        """What may run while it is traced. A ``triton_op``'s fake function is its body."""
        self.ops[op._qualname] = None
        body = body_of(op) if triton_op_name(op._opoverload) else None
        return [op._qualname, body, op._abstract_fn, op._backward_fn, op._setup_context_fn]

    def _open_kernel(self, kernel: KernelInterface) -> list[Any]:
        """The kernel's fingerprint covers its text, but not the Python that runs at a launch."""
        self.kernels.append(kernel)
        if not self._opens_kernels:
            return []
        own = vars(kernel)
        python = [own.get(name) for name in ("early_config_prune", "perf_model", "values", "run")]
        for kind in users_classes(kernel):
            python += vars(kind).values()
        python += own.get("pre_run_hooks", ())
        return python if isinstance(kernel, JITFunction) else [*python, own.get("fn")]

    def _open_function(self, function: types.FunctionType) -> list[Any]:
        captured = closure_of(function).values()
        name = home_of(function), function.__qualname__
        if package_of(home_of(function)) == "einops":  # which stock's cache vouches for
            return [name]
        if not is_users(home_of(function)):  # it may be a library's decorator, around the user's
            is_a_hook_of_ours = package_of(home_of(function)) == "inductor_dedup"
            wrapped = vars(function).get("__wrapped__")
            return [wrapped] if is_a_hook_of_ours else [name, wrapped, *captured]
        self.names.update(dict.fromkeys(code_names(function.__code__)))
        self._owners += [function] if vars(function) else []
        self.facts.append(code_text(function.__code__))
        return [
            function.__name__,
            *globals_of(function),
            *captured,
            function.__defaults__,
            function.__kwdefaults__,
        ]

    def _open_class(self, kind: type) -> list[Any]:
        names = [(_library_of(base), base.__qualname__) for base in kind.__mro__]
        if not is_users(home_of(kind)):
            return names
        self._owners.append(kind)
        return [*names, vars(kind).get("_member_map_"), *special_methods(kind)]  # an enum has one

    def _open_object(self, value: Any) -> list[Any]:
        kind = type(value)
        if issubclass(kind, logging.Logger):
            return [value.level, value.disabled]
        if kind in _TOLD_BY_REPR or home_of(kind) == "typing":
            return [repr(value)]
        if kind in (set, frozenset) and all(type(item) in PLAIN for item in value):
            return sorted(map(repr, value))
        if home_of(kind) == "dataclasses" and not attributes_of(value) and kind is not Field:
            return []  # a marker, such as MISSING
        if in_triton(home_of(kind)) and kind is not Config:
            with suppress(IndescribableError):
                return [describe(value)]
        parts: list[Any] = []
        if users_classes(value) or kind is types.SimpleNamespace:
            self._owners.append(value)
            parts.append(kind)
        if issubclass(kind, _SELF_READING):
            parts += (each for each in attributes_of(value).items() if each[0] not in TENSOR_TABLES)
        elif not issubclass(kind, _CONTAINERS) and any(map(_may_have_state, kind.__mro__)):
            self.unopened.append(value)
        return [*parts, *_contents(value)]


def _may_have_state(kind: type) -> bool:
    """Whether it is a library's class, whose methods read what no code of the user's names."""
    is_known = kind in (*_WITHOUT_STATE, *PLAIN, types.SimpleNamespace)
    return not is_known and not is_users(home_of(kind))


def _contents(value: Any) -> list[Any]:
    """What it holds as a container, a number or a string."""
    kind = type(value)
    if issubclass(kind, dict):
        ordered: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        factory = [value.default_factory] if issubclass(kind, defaultdict) else []
        return [*ordered.items(value), *factory]
    if issubclass(kind, (list, tuple)):
        return list((list if issubclass(kind, list) else tuple).__iter__(value))
    plain: list[Any] = [base for base in kind.__mro__ if base in PLAIN]
    return [base.__repr__(value) for base in plain]
