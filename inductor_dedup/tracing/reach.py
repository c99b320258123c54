"""Reads what a function could launch, without running it or anything else of the user's."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from triton.runtime.jit import JITFunction, KernelInterface

from ..fingerprint import IndescribableError, describe
from ..support.origins import closure_of, is_users
from ..support.patching import find
from .graphs import code_names, op_definition

if TYPE_CHECKING:
    from torch._library.custom_ops import CustomOpDef


_LIMIT = 20_000  # values; a walk that needs more has strayed into a whole library
_DEFINITIONS = find("torch._library.custom_ops:OPDEFS")
_TRITON_OPS = find("torch._library.triton:triton_ops_to_kernels")
_CustomOpDef = find("torch._library.custom_ops:CustomOpDef")
_OPS = (find("torch._ops:OpOverload"), find("torch._ops:OpOverloadPacket"))
_CachedFunction = type(functools.cache(len))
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

    return repr((code.co_code, code.co_names, [constant(each) for each in code.co_consts]))


def _attribute(owner: Any, name: str) -> Any:
    """As ``getattr``, but it runs nothing."""
    found = inspect.getattr_static(owner, name, _ABSENT)
    if type(found) is types.MemberDescriptorType and not isinstance(owner, type):  # a slot
        return getattr(owner, name, _ABSENT)
    if found is _ABSENT and issubclass(type(owner), torch.nn.Module):
        tensors = (vars(owner).get(table, {}) for table in ("_parameters", "_buffers"))
        return next((table[name] for table in tensors if name in table), _ABSENT)
    return found


class Reach:
    """The kernels, code and plain values that some functions reach.

    It follows globals, closures and containers. In a module, class or object of the user's, it
    follows each attribute whose name the code mentions, and so in a function or an ``nn.Module``.
    A computed name is beyond it.
    """

    def __init__(self) -> None:
        self.kernels: list[Any] = []
        self.facts: list[str] = []
        self._seen: dict[int, Any] = {}  # which keeps each id its value's own
        self.names = dict.fromkeys(["forward", "__call__"])  # which a call need not name
        self._owners: list[Any] = []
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
                values += self._open(value)
            values = [*self._named_attributes(), *self._named_ops()]

    @property
    def values(self) -> list[Any]:
        """All that it has reached, but for numbers and strings, in the order of their finding."""
        return list(self._seen.values())

    def _named_attributes(self) -> Iterator[Any]:
        names = list(self.names)
        for owner in self._owners:
            for name in names[self._asked.get(id(owner), 0) :]:
                if (found := _attribute(owner, name)) is not _ABSENT:
                    yield found
            self._asked[id(owner)] = len(names)

    def _named_ops(self) -> Iterator[Any]:
        """The ops that the code may call as ``torch.ops.namespace.name``."""
        for name in sorted(_TRITON_OPS):
            definition = _DEFINITIONS.get(name)
            is_named = name.rpartition("::")[2] in self.names
            if is_named and definition is not None and id(definition) not in self._seen:
                yield definition

    def _open(self, value: Any) -> list[Any]:
        """Note what ``value`` is, and return what it leads to."""
        kind = type(value)
        if kind in (type(None), bool, int, float, str):
            self.facts.append(repr(value))
            return []
        if id(value) in self._seen:
            return []
        self._seen[id(value)] = value
        self.facts.append(kind.__qualname__)
        if issubclass(kind, KernelInterface):
            return self._open_kernel(value)
        if kind is types.FunctionType:
            return self._open_function(value)
        if issubclass(kind, _CustomOpDef):
            return [body_of(value)] if value._qualname in _TRITON_OPS else []
        if issubclass(kind, _OPS):
            return [op_definition(value)]
        if kind is functools.partial:
            return [value.func, value.args, value.keywords]
        if kind is types.MethodType:
            return [value.__func__, value.__self__]
        if kind in (staticmethod, classmethod, _CachedFunction):
            return [value.__wrapped__]
        if kind is property:
            return [value.fget]
        if kind is functools.cached_property:
            return [value.func]
        if kind is types.BuiltinMethodType:  # as `table.get`
            self.facts.append(value.__name__)
            return [value.__self__]
        if issubclass(kind, torch.nn.Module):
            self._owners.append(value)
            return [vars(value).get("_modules")]
        return self._open_data(value)

    def _open_kernel(self, kernel: KernelInterface) -> list[Any]:
        """The kernel's fingerprint covers its text, but not the Python that runs at a launch."""
        self.kernels.append(kernel)
        own = vars(kernel)
        python = [own.get(name) for name in ("early_config_prune", "perf_model", "values", "run")]
        for kind in type(kernel).__mro__:
            python += vars(kind).values() if is_users(kind.__module__) else ()
        python += own.get("pre_run_hooks", ())
        return python if isinstance(kernel, JITFunction) else [*python, own.get("fn")]

    def _open_function(self, function: types.FunctionType) -> list[Any]:
        if not is_users(function.__globals__.get("__name__")):
            self.facts.append(function.__qualname__)
            return [vars(function).get("__wrapped__")]  # a library's decorator, if it is one
        names = dict.fromkeys(code_names(function.__code__))
        self.names.update(names)
        self._owners += [function] if vars(function) else []
        self.facts.append(code_text(function.__code__))
        scope = function.__globals__
        named = [scope[name] for name in names if name in scope]
        return [
            *named,
            *closure_of(function).values(),
            function.__defaults__,
            function.__kwdefaults__,
        ]

    def _open_data(self, value: Any) -> list[Any]:
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            home = vars(value).get("__name__")
        else:
            home = value.__module__ if issubclass(kind, type) else kind.__module__
        if is_users(home) or kind is types.SimpleNamespace:
            self._owners.append(value)
        if issubclass(kind, dict):
            return [each for pair in dict.items(value) for each in pair]
        if issubclass(kind, (list, tuple)):
            return list((list if issubclass(kind, list) else tuple).__iter__(value))
        if not is_users(kind.__module__):
            with suppress(IndescribableError):  # a dtype or a constexpr, say
                self.facts.append(describe(value))
        return []
