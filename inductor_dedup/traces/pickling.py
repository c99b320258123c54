"""Writes a trace down with none of the user's objects in it.

Such an object is written as its number among those that the reads have met, and a later process
takes its own object of that number. What has no number is torch's or ours, or is refused.
"""

from __future__ import annotations

import dataclasses
import enum
import importlib
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..support.dispatch import OPS
from ..support.inspecting import PLAIN, home_of
from ..support.origins import is_users
from ..support.patching import find
from .bytecode import module_with
from .codes import Codes, make_resume_function, nested_in
from .portraits import Portraits
from .reasons import CannotKeepError, ChangedError

_Source = find("torch._guards:Source")
_BY_NAME = (type, types.FunctionType, types.BuiltinFunctionType, enum.Enum)


def _source(kind: type, fields: dict[str, Any]) -> Any:
    """Without the hash that it had in another process, and whatever its constructor takes."""
    made: Any = object.__new__(kind)
    vars(made).update(fields)
    return made


def _code(shell: bytes, names: tuple[str, ...], constants: tuple[Any, ...]) -> types.CodeType:
    code: types.CodeType = marshal.loads(shell)
    return code.replace(co_names=names, co_consts=constants)


def _is_dynamos_own_lambda(value: object) -> bool:
    """Its bytecode calls one to take a NULL off Python's stack."""
    if type(value) is not types.FunctionType or value.__name__ != "<lambda>":
        return False
    is_bare = not (value.__closure__ or value.__defaults__ or value.__kwdefaults__)
    return is_bare and home_of(value) == "torch._dynamo.codegen"


def _function(code: types.CodeType, module: types.ModuleType) -> Any:
    return types.FunctionType(code, vars(module))


def _op(name: str) -> Any:
    found = torch.ops
    for part in name.split("."):
        found = getattr(found, part)
    return found


class Writer(pickle.Pickler):
    """``dump`` the questions, then set ``portraits`` and ``dump`` the outcome."""

    def __init__(self, codes: Codes, made_up: Sequence[str], vet: Callable[[Any], None]) -> None:
        """``vet`` is given each string and integer, and raises if it must not be stored."""
        self.file = io.BytesIO()
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)
        self.portraits: Portraits | None = None
        self._codes = codes
        self._made_up = {name: index for index, name in enumerate(made_up)}
        self._vet = vet
        self._nested: dict[int, tuple[Any, ...]] | None = None

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is str and value in self._made_up:
            return "name", self._made_up[value]
        if kind in (str, bytes, int):
            self._vet(value)
        if kind in PLAIN or kind is tuple or self.portraits is None:
            return None
        if module := module_with(value):
            return "globals of", module.__name__
        if kind is types.CodeType:
            return self._place_of(value, self.portraits)
        number = self.portraits.number_of(value)
        is_by_name = isinstance(value, _BY_NAME) and not is_users(home_of(value))
        if number is None or (is_by_name and "<" not in getattr(value, "__qualname__", "")):
            return None
        return "object", number

    def _place_of(self, code: types.CodeType, portraits: Portraits) -> Any:
        """Dynamo keeps what it has compiled on the code object, so an equal one will not do."""
        if self._nested is None:
            numbered = [
                each for each in enumerate(portraits.objects) if type(each[1]) is type(code)
            ]
            self._nested = {
                id(inner): ("code", number, path)
                for number, outer in numbered
                for path, inner in nested_in(outer)
            }
        if id(code) not in self._nested and (arguments := self._codes.arguments_of(code)):
            return "resume", arguments
        return self._nested.get(id(code))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _Source):
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
            return _source, (type(value), fields)
        if isinstance(value, types.CodeType):
            shell = marshal.dumps(value.replace(co_names=(), co_consts=()))
            return _code, (bytearray(shell), value.co_names, value.co_consts)
        if _is_dynamos_own_lambda(value):
            return _function, (value.__code__, sys.modules[str(home_of(value))])
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, OPS):
            return _op, (str(value),)
        is_an_object = not isinstance(value, _BY_NAME) and is_users(home_of(value))
        if is_an_object or isinstance(value, (torch.Tensor, torch.nn.Module)):
            raise CannotKeepError(f"its guards or bytecode hold a {type(value).__name__}")
        return NotImplemented

    def write(self, value: object) -> None:
        try:
            self.dump(value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise CannotKeepError(f"it holds something that cannot be written ({error})") from None


class Loader(pickle.Unpickler):
    """``load`` the questions, then set ``objects`` and ``load`` the outcome."""

    def __init__(self, content: bytes, made_up: Sequence[str]) -> None:
        super().__init__(io.BytesIO(content))
        self.objects: Sequence[Any] = ()
        self._made_up = made_up

    def persistent_load(self, place: Any) -> Any:
        kind, *rest = place
        if kind == "name":
            return self._made_up[rest[0]]
        if kind == "globals of":
            return vars(importlib.import_module(rest[0]))
        if kind == "resume":
            return make_resume_function(*rest[0])
        found = self.objects[rest[0]]
        for index in rest[1] if kind == "code" else ():
            found = found.co_consts[index]
        return found

    def find_class(self, module: str, name: str) -> Any:
        """A key of a dict may be one of the user's classes. Its module is not ours to import."""
        if not is_users(module):
            return super().find_class(module, name)
        try:
            if module in sys.modules:
                return super().find_class(module, name)
        except AttributeError:
            pass
        raise ChangedError(f"{module}.{name} is missing")
