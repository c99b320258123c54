"""Turns a recording into the questions that a later process must answer alike."""

from __future__ import annotations

import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from triton.runtime.jit import JITCallable, KernelInterface

from ..support.inspecting import PLAIN, attributes_of, home_of
from ..support.origins import is_users
from ..support.patching import find
from . import bytecode, folding, reads
from .calls import Call
from .codes import Codes, nested_in
from .portraits import Look
from .reads import Read, Reader, Recipe
from .reasons import CannotKeepError
from .recording import (
    Built,
    Called,
    GoneThrough,
    Guarded,
    Imported,
    Inlined,
    LookedUp,
    Probed,
    Recording,
    Shown,
    Sized,
    Unbound,
)
from .stored import Questions

_VARIABLES = "torch._dynamo.variables"
_Variable = find(f"{_VARIABLES}:VariableTracker")
_Constant = find(f"{_VARIABLES}:ConstantVariable")
_Lazy = find(f"{_VARIABLES}.lazy:LazyVariableTracker")
_NEW = tuple(find(f"{_VARIABLES}.base:{kind}MutationNew") for kind in ("Attribute", "Value"))
_is_unguarded = find("torch._dynamo.source:is_from_skip_guard_source")
_Global = find("torch._dynamo.source:GlobalSource")
_global_behind = find("torch._dynamo.source:get_global_source_name")
_Chained = find("torch._guards:ChainedSource")
_DYNAMOS_OWN = tuple(  # sources of what the trace itself has made, or of no value
    find(f"torch._dynamo.source:{name}Source")
    for name in (
        *("Constant", "SyntheticLocal", "TempLocal", "RandomValue", "Ephemeral", "LocalCell"),
        *("GlobalState", "ShapeEnv", "BackwardState"),
    )
)
_CODE = (type, types.FunctionType, types.MethodType, types.ModuleType, JITCallable, KernelInterface)
_MAY_NAME_SOMETHING = re.compile(r"^[\w.]+$|\{\w*[.\[]")  # the second is a field of `format`
_BUILTINS = "__builtins_dict__"
_WORD = re.compile(r"\w+")
_ABSENT = object()


def _is_a(variable: object, kinds: Any) -> bool:
    """``isinstance`` would make Dynamo read a value that it has not looked at yet."""
    return issubclass(type(variable), kinds)


def _leads_to_a_value(source: Any) -> bool:
    while isinstance(source, _Chained):
        source = source.base
    return source is not None and not isinstance(source, _DYNAMOS_OWN)


def _held_by(variable: Any) -> Iterator[Any]:
    """The live objects in one of Dynamo's variables, but for one that the trace has made."""
    is_new = isinstance(variable.mutation_type, _NEW)
    for name, held in vars(variable).items():
        if type(held) is types.MethodType:
            yield from (
                each for each in (held.__func__, held.__self__) if not _is_a(each, _Variable)
            )
        elif _is_a(held, _CODE) or (name == "value" and not is_new and type(held) not in PLAIN):
            yield held


def _is_plain_throughout(value: object) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_plain_throughout, value))  # type: ignore[call-overload]
    return type(value) in PLAIN


def _strings_in(constants: Any) -> Iterator[str]:
    for each in constants:
        if isinstance(each, (tuple, frozenset)):
            yield from _strings_in(each)
        elif isinstance(each, str):
            yield each


class Questioning:
    """Asks each question of the frame that has just been traced, and has yet to run."""

    def __init__(self, call: Call, codes: Codes, recording: Recording) -> None:
        self._call = call
        self._recording = recording
        events = recording.events
        inlined = [Inlined(call.code, call.globals.get("__name__"))]
        inlined += (event for event in events if type(event) is Inlined)
        self.modules = {str(each.module) for each in inlined}
        traced = [code for each in {each.code for each in inlined} for _, code in nested_in(each)]
        self.code_names = {name for code in traced for name in code.co_names}
        self.literals = {text for code in traced for text in _strings_in(code.co_consts)}
        self.literals.update(
            name for code in traced for name in (*code.co_varnames, *code.co_freevars)
        )
        self.literals.update(code.co_name for code in traced)
        self.literals.update(getattr(code, "co_qualname", "") for code in traced)
        constants = (each.value for each in events if _is_a(each, _Constant))
        self.strings = {each for each in constants if type(each) in (str, bytes)}
        self.strings_read: set[Any] = set()
        self.assumed: set[str] = set()  # Dynamo may keep each one's result in a global of its name
        words = (text for text in self.literals if _MAY_NAME_SOMETHING.search(text))
        self._public = self.code_names | {w for text in words for w in (text, *_WORD.findall(text))}
        self._computed = {each for each in self.strings if type(each) is str} - self._public
        # Each attempt at the frame adds one, and Dynamo may have removed those of earlier attempts.
        self._builtins: dict[str, Recipe] = {
            name: ("builtins", None) for name in recording.installed if name.startswith(_BUILTINS)
        }
        self.reader = Reader(call, codes, frozenset(self._public | self._computed), self._builtins)
        self._answers: dict[Read, str] = {}
        self._looks: dict[Any, Look] = {}
        self._sources: dict[str, Any] = {}
        self._probed: list[Any] = []
        self._unnamed: dict[int, Any] = {}  # objects that Dynamo has used without a source

    def questions(self, modules: list[str]) -> Questions:
        """``modules`` are the program's globals that Dynamo's bytecode takes to be those modules.

        Raises ``CannotKeepError``.
        """
        self._ask(reads.File(str(self._call.globals.get("__name__"))))
        self._ask(reads.Frame())
        for event in self._recording.events:
            self._follow(event)
        for source in self._probed:  # most have been read more closely by now
            self._read(source, Look.KIND)
        for name in modules:
            self._read(_Global(name), Look.SURFACE)
        self._find_the_unnamed()
        for name in (name for graph in self._recording.graphs for name in graph.ops):
            self._ask(reads.Op(name))
        self._ask(reads.Classes())
        # A computed string that names no attribute may be private, and is of no use.
        names = frozenset(self._public | (self._computed & self.reader.portraits.members))
        added = self._builtins | dict(self._added())
        for name in map(_global_behind, self._looks):
            if name in self._recording.installed and name not in added:
                raise CannotKeepError(f"it reads the global {name}, which Dynamo has added")
        return Questions(names, added, [*self._answers], [*self._answers.values()])

    def _ask(self, read: Read) -> None:
        if read not in self._answers:
            self._answers[read] = self.reader.answer(read)

    def _read(self, source: Any, look: Look) -> Any:
        """Returns what is there now."""
        if not _leads_to_a_value(source):
            return _ABSENT
        if self._looks.get(source, -1) < look:
            self._looks[source] = look
            self._sources[source.name] = source
            self._ask(reads.Value(source, look))
        return self.reader.found_at(source, _ABSENT)

    def _follow(self, event: Any) -> None:
        kind = type(event)
        if kind is Built:
            self._built(event)
        elif kind is Guarded:
            self._read(event.source, event.look)
        elif kind is Probed:
            self._probed.append(event.source)
        elif kind is Unbound:
            self._ask(reads.Global(*event))
        elif kind is Imported:
            self._ask(reads.Import(*event))
        elif kind is GoneThrough:
            self._gone_through(event.source)
        elif kind is Shown:
            folding.check_shown(event.operands)
        elif kind in folding.REFUSED_VARIABLES:
            raise CannotKeepError(folding.REFUSED_VARIABLES[kind])
        elif kind is Inlined:
            self._ask(reads.File(str(event.module)))
        elif kind is LookedUp:
            self._looked_up(event.name)
        elif kind is Called:
            self._called(event)
        elif kind is Sized:
            source = self._sources.get(event.name, event.name)
            self._ask(reads.Sizes(event.frame, event.name, source, bool(self._recording.guards)))
        elif issubclass(kind, _Constant) and type(event.value) in PLAIN:
            self._constant(event.source, event.value)
        else:
            for held in _held_by(event):
                self._object(event.source, held)

    def _built(self, event: Built) -> None:
        is_in_python = _is_unguarded(event.source)  # its own modules only bound their loops so
        if any(event.value is each for each in folding.OF_THIS_PROCESS) and not is_in_python:
            raise CannotKeepError(f"it calls {event.value.__name__}()")
        if type(event.value) not in PLAIN:
            self._object(event.source, event.value)
        elif _is_a(event.variable, _Constant) or _is_unguarded(event.source):
            self._constant(event.source, event.value)
        else:  # an input of the graph, or only passed on
            self._read(event.source, Look.KIND)

    def _constant(self, source: Any, value: object) -> None:
        if _leads_to_a_value(source):
            found = self._read(source, Look.DEEP)
            if type(value) in (str, bytes):
                self.strings_read.add(value)
            if repr(found) != repr(value):
                raise CannotKeepError(f"{source.name} does not hold what Dynamo found there")

    def _object(self, source: Any, value: Any) -> None:
        found = self._read(source, Look.SURFACE)
        is_bound = type(found) is types.MethodType
        if value is found or (is_bound and (value is found.__func__ or value is found.__self__)):
            return
        if type(value) is types.MethodType:
            self._object(source, value.__func__)
        elif found is _ABSENT or value is not type(found):
            self._unnamed[id(value)] = value

    def _gone_through(self, source: Any) -> None:
        if getattr(source, "member", None) == "__self__":  # as in `keyword.iskeyword`
            method = self._read(source.base, Look.SURFACE)
            if type(method) is types.BuiltinMethodType and method.__name__ == "__contains__":
                return
        if self._read(source, Look.SURFACE) is not _ABSENT:
            self._ask(reads.Order(source))

    def _looked_up(self, name: Any) -> None:
        if _is_a(name, _Lazy) and name.is_realized():
            name = name.unwrap()
        if not _is_a(name, _Constant) or type(name.value) is not str:
            raise CannotKeepError("it reads an environment variable whose name is not a string")
        self.literals.add(name.value)  # a variable's name is not private
        self._ask(reads.Variable(name.value))

    def _called(self, event: Called) -> None:
        portraits = self.reader.portraits

        def place(value: Any) -> Any:
            if _is_plain_throughout(value):
                return value
            if (number := portraits.number_of(value)) is None or isinstance(value, torch.Tensor):
                raise CannotKeepError(
                    f"{event.function.__name__} is assumed constant, on an object"
                )
            return reads.Constant(number)

        if not _is_plain_throughout(event.result):
            raise CannotKeepError(
                f"{event.function.__name__} is assumed constant, and gives an object"
            )
        keywords = tuple((name, place(value)) for name, value in event.keywords.items())
        arguments = tuple(map(place, event.arguments))
        read = reads.Assumed(place(event.function), arguments, keywords, len(self._answers))
        self._answers[read] = reads.answer_of(event.result)  # it is not called a second time
        self.strings_read.update(_strings_in([event.result]))
        self.assumed.add(event.function.__name__)

    def _find_the_unnamed(self) -> None:
        """Each must be inside something that was read, which may take opening another one first."""
        portraits = self.reader.portraits
        left = list(self._unnamed.values())
        while numbers := [n for each in left if (n := portraits.number_of(each)) is not None]:
            left = [each for each in left if portraits.number_of(each) is None]
            for number in numbers:
                if not portraits.has_seen(portraits.objects[number], Look.WHOLE):
                    self._ask(reads.Constant(number))
        for each in left:
            if is_users(home_of(each)):
                raise CannotKeepError(f"Dynamo found {reads.name_of(each)} where we cannot look")

    def _added(self) -> Iterator[tuple[str, Recipe]]:
        functions = enumerate(self.reader.portraits.objects)
        scopes = {
            id(f.__globals__): n
            for n, f in reversed(list(functions))
            if type(f) is types.FunctionType
        }
        for name, value in list(self._call.globals.items()):
            is_ours = name in self._recording.installed
            if isinstance(value, types.ModuleType) and (
                is_ours or name.startswith(bytecode.IMPORT)
            ):
                if sys.modules.get(module := str(attributes_of(value).get("__name__"))) is value:
                    yield name, ("module", module)
            elif is_ours and id(value) in scopes:
                yield name, ("globals of", scopes[id(value)])
