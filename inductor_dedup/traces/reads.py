"""The questions that a trace depends on. Any process can put them to its live frame."""

from __future__ import annotations

import abc
import copy
import functools
import importlib
import os
import sys
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..support.inspecting import PLAIN, attributes_of, home_of
from ..support.origins import is_users
from ..support.patching import find
from . import real_code
from .calls import Call
from .codes import Codes, hashed
from .portraits import Look, Portraits

_guard_helpers = find("torch._dynamo.guards:_get_closure_vars")
_preserving_state = find("torch._dynamo.convert_frame:preserve_global_state")
_sizes_seen = find("torch._dynamo.pgo:get_code_state")
_CodeId = find("torch._dynamo.pgo:CodeId")
_SizesEntry = find("torch._dynamo.pgo:FrameStateSizeEntry")
_sizes_of = find("torch._dynamo.variables.builder:record_automatic_dynamic")
_abstract_state = find("_abc:_get_dump")
_dynamo = find("torch._dynamo:config")
find("torch._guards:Source.get_value")  # torch 2.11 and later

Answer = str
Recipe = tuple[str, Any]
"""How to find a global that Dynamo has put in for its guards: a kind, and a name or a number."""


def answer_of(told: object) -> Answer:
    """Only a hash is ever stored, because what was told may be private."""
    return hashed(told)[:24]


class _Globals(dict[str, Any]):
    """The frame's globals, with those that Dynamo has added. It imports only when it is asked."""

    def __init__(self, reader: Reader, added: Mapping[str, Recipe]) -> None:
        self._reader = reader
        self._added = added

    def __missing__(self, name: str) -> Any:
        scope = self._reader.call.globals
        match self._added.get(name):
            case "module", module:
                return importlib.import_module(module)
            case "globals of", number:
                return self._reader.portraits.objects[number].__globals__
            case "builtins", _:
                found = scope["__builtins__"]
                return found if isinstance(found, dict) else vars(found)
        return scope[name]


class Reader:
    """Answers one trace's reads, which must come in their order."""

    def __init__(
        self, call: Call, codes: Codes, names: frozenset[str], added: Mapping[str, Recipe]
    ) -> None:
        self.call = call
        self.assumptions = call.assumptions.from_the_start()
        self.codes = codes
        self.portraits = Portraits(codes, names)
        self.globals = _Globals(self, added)
        self.classes: dict[int, type] = {}  # that were read by themselves
        self.sizes: dict[
            tuple[Any, str], Any
        ] = {}  # for automatic dynamic shapes, with this call's
        self._scope = {"L": call.locals, "G": self.globals}
        self._helpers = dict(_guard_helpers())
        self._values: dict[Any, Any] = {}

    @functools.cached_property
    def frame_id(self) -> Any:
        """What Dynamo keeps the frame's sizes under. From torch 2.12 it holds addresses."""
        closure = [self.call.closure] if "closure_hash" in _CodeId.__dataclass_fields__ else []
        return _CodeId.make(self.call.code, *closure)

    def value_at(self, source: Any) -> Any:
        """As a guard would find it. A string is a source's name."""
        if isinstance(source, str):
            return eval(source, self._scope, self._helpers)
        return source.get_value(self._scope, self._helpers, self._values)

    def answer(self, read: Read) -> Answer:
        return answer_of(read.ask(self))

    def found_at(self, source: Any, otherwise: object) -> Any:
        """What a source that has been read has led to."""
        return self._values.get(source, otherwise)

    def note_classes(self, value: object) -> None:
        """A value has been read by itself. Dynamo may test against a class in it, or call one."""
        is_constant = type(value) not in PLAIN and real_code.makes_constants(type(value))
        values: list[Any] = [type(value) if is_constant else value]
        for each in values:  # which grows
            if issubclass(type(each), type):
                self.classes[id(each)] = each
            elif home_of(each) in ("typing", "types"):  # as `Mapping[str, int] | None`
                values += (*filter(None, [typing.get_origin(each)]), *typing.get_args(each))

    def note_sizes(self) -> None:
        """Tell Dynamo of this call's sizes, as tracing it would have."""
        for (frame, name), entry in self.sizes.items():
            _sizes_seen()[frame].automatic_dynamic[name] = entry


class Read(abc.ABC):
    """One question."""

    @abc.abstractmethod
    def ask(self, reader: Reader) -> object:
        """The answer, as a value whose repr is the same in every process."""

    @abc.abstractmethod
    def title(self, reader: Reader) -> str:
        """What the report says has changed."""


@dataclass(frozen=True)
class Frame(Read):
    """The frame itself, and what the program has patched into the torch that its graph calls."""

    def ask(self, reader: Reader) -> object:
        code = reader.call.code
        resumed = (reader.codes.arguments_of(code) or [code])[0]
        cells = [reader.portraits.number(cell) for cell in reader.call.closure or ()]
        patches = [
            (name, member)
            for module in (torch, torch.nn.functional)
            for name, member in list(vars(module).items())
            if type(member) in (types.FunctionType, functools.partial) and is_users(home_of(member))
        ]
        return cells, reader.portraits.of((code, resumed, torch.Tensor, *patches), Look.DEEP)

    def title(self, reader: Reader) -> str:
        return "a function or a Tensor method that is patched into torch"


@dataclass(frozen=True)
class Value(Read):
    """A value that Dynamo can name: a local or a global, and the way from there."""

    source: Any
    look: Look

    def ask(self, reader: Reader) -> object:
        try:
            value = reader.value_at(self.source)
        except Exception as error:  # as when a guard says that an attribute is absent
            return "raises", type(error).__name__
        reader.note_classes(value)
        with torch._C.DisableTorchFunction():
            return reader.portraits.of(value, self.look), self._stays_at_its_address(value)

    def _stays_at_its_address(self, value: object) -> object:
        """A module's own tensors count as staying, and Dynamo marks them so as it traces."""
        if type(value) is not torch.Tensor and type(value) is not torch.nn.Parameter:
            return None
        mark = vars(value).get("_dynamo_static_input_type")
        is_a_modules = (
            type(value) is torch.nn.Parameter
            or self.source.guard_source.is_unspecialized_nn_module()
        )
        return mark == "guarded" if is_a_modules else mark

    def title(self, reader: Reader) -> str:
        return str(self.source.name)


@dataclass(frozen=True)
class Constant(Read):
    """An object that Dynamo took from inside an earlier one, and could not name."""

    number: int

    def ask(self, reader: Reader) -> object:
        value = reader.portraits.objects[self.number]
        reader.note_classes(value)
        with torch._C.DisableTorchFunction():
            return reader.portraits.of(value, Look.WHOLE)

    def title(self, reader: Reader) -> str:
        return name_of(reader.portraits.objects[self.number])


def name_of(value: object) -> str:
    if type(value) is types.FunctionType or issubclass(type(value), type):
        return f"{home_of(value)}.{value.__qualname__}"  # type: ignore[attr-defined]
    return f"an object of type {type(value).__qualname__}"


@dataclass(frozen=True)
class File(Read):
    """The text of a module whose code was traced."""

    module: str

    def ask(self, reader: Reader) -> object:
        return reader.codes.file_of(self.module).digest

    def title(self, reader: Reader) -> str:
        return f"the source of {self.module}"


@dataclass(frozen=True)
class Global(Read):
    """Whether there is a global of some name, such as would hide a builtin."""

    module: str | None  # None for the frame's own
    name: str

    def ask(self, reader: Reader) -> object:
        if self.module is None:
            return self.name in reader.call.globals
        return self.name in attributes_of(sys.modules.get(self.module))

    def title(self, reader: Reader) -> str:
        return f"the global {self.name}"


@dataclass(frozen=True)
class Import(Read):
    """An import statement, which Dynamo runs for real. So does this."""

    module: str
    names: tuple[str, ...] | None
    level: int
    package: str | None

    def ask(self, reader: Reader) -> object:
        scope = {"__package__": self.package}
        try:
            _preserving_state(__import__)(self.module, scope, None, self.names or (), self.level)
        except Exception as error:
            return "raises", type(error).__name__
        return None

    def title(self, reader: Reader) -> str:
        return f"the import of {self.module}"


@dataclass(frozen=True)
class Order(Read):
    """The order of a set, which Python chooses anew in each process."""

    source: Any

    def ask(self, reader: Reader) -> object:
        found = reader.found_at(self.source, ())
        is_a_set = isinstance(found, (set, frozenset))
        return is_a_set and reader.portraits.of(tuple(found), Look.DEEP)

    def title(self, reader: Reader) -> str:
        return f"the order of the set {self.source.name}"


@dataclass(frozen=True)
class Variable(Read):
    """An environment variable, set or not."""

    name: str

    def ask(self, reader: Reader) -> object:
        return os.environ.get(self.name)

    def title(self, reader: Reader) -> str:
        return f"the variable {self.name}"


@dataclass(frozen=True)
class Assumed(Read):
    """A call of a function under ``assume_constant_result``, which Dynamo makes for real."""

    function: Constant
    arguments: tuple[Any, ...]  # plain values, and a `Constant` for each object
    keywords: tuple[tuple[str, Any], ...]
    position: int  # among the reads, because each call may give another result

    def ask(self, reader: Reader) -> object:
        objects = reader.portraits.objects

        def found(argument: Any) -> Any:
            return objects[argument.number] if isinstance(argument, Constant) else argument

        def call() -> Any:
            arguments = map(found, (self.function, *self.arguments))
            keywords = {name: found(value) for name, value in self.keywords}
            return reader.assumptions.result_of(*arguments, **keywords)

        try:
            return _preserving_state(call)()
        except Exception as error:  # Dynamo will meet it too, and show the user
            return "raises", type(error).__name__

    def title(self, reader: Reader) -> str:
        return f"the result of {self.function.title(reader)}"


def _only_its_variation(part: Any) -> Any:
    """A size, a stride or a number, with what is fixed about it left to the guards."""
    if isinstance(part, tuple):
        return [_only_its_variation(each) for each in part]
    return "fixed" if isinstance(part, (int, float)) else part


@dataclass(frozen=True)
class Sizes(Read):
    """Which of an input's sizes Dynamo would make dynamic, after the frame's earlier calls."""

    frame: Any  # as in `recording.Sized`
    name: str
    source: Any
    has_guards: bool

    def ask(self, reader: Reader) -> object:
        try:
            value = reader.value_at(self.source)
        except Exception as error:
            return "raises", type(error).__name__
        if isinstance(value, torch.Tensor):
            # A rank that has yet to confer with the others only works the entry out.
            alone = types.SimpleNamespace(automatic_dynamic={})
            state = types.SimpleNamespace(all_states=None, local_state=alone)
            entry = _sizes_of(types.SimpleNamespace(distributed_state=state), self.name, value)
        else:
            entry = _SizesEntry.make_scalar(value)
        frame = self.frame or reader.frame_id
        if _dynamo.automatic_dynamic_shapes:
            seen = _sizes_seen().get(frame)
            merged = copy.copy(seen and seen.automatic_dynamic.get(self.name)) or _SizesEntry()
            merged |= entry
            entry = merged
        reader.sizes[frame, self.name] = entry
        parts = entry.scalar, entry.size, entry.stride
        if not self.has_guards:
            return parts
        return _only_its_variation(parts) if _dynamo.assume_static_by_default else None

    def title(self, reader: Reader) -> str:
        return f"what is dynamic in {self.name}"


@dataclass(frozen=True)
class Op(Read):
    """A custom op in the graph, whose functions run for real while it is compiled."""

    name: str

    def ask(self, reader: Reader) -> object:
        return real_code.describe_op(self.name, reader.portraits)

    def title(self, reader: Reader) -> str:
        return f"the op {self.name}"


def _registered_with(abstract: type) -> Iterator[type]:
    kinds = [abstract]
    for kind in kinds:  # which grows
        kinds += type.__subclasses__(kind)
        yield from filter(None, (each() for each in _abstract_state(kind)[0]))


@dataclass(frozen=True)
class Classes(Read):
    """What the classes that were read do for real, and what ``register`` has made of them."""

    def ask(self, reader: Reader) -> object:
        portraits = reader.portraits
        read = list(reader.classes.values())
        code = [real_code.describe_class(kind, portraits) for kind in read]
        met = [each for each in portraits.objects if issubclass(type(each), type)]
        kinds = [*met, *sorted(PLAIN, key=repr)]
        registers = (set(_registered_with(kind)) for kind in read if isinstance(kind, abc.ABCMeta))
        return code, [[kind in register for kind in kinds] for register in registers]

    def title(self, reader: Reader) -> str:
        return "what a class's own code reads, or what is registered with an abstract one"
