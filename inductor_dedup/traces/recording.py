"""Watches Dynamo while it traces a frame. It only takes notes, and asks nothing of a variable.

Every Python value that takes part in a trace gets a ``VariableTracker``, and most get it from
``VariableBuilder``, with the *source* that leads to the value. Those two are where we listen.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple

from ..support.patching import Patches, Stock, exists, find

if TYPE_CHECKING:
    from torch._dynamo.output_graph import OutputGraph

    from .assuming import Assumptions
    from .graphs import Graph
    from .guards import Guards
    from .portraits import Look

_VARIABLES = "torch._dynamo.variables"
_Attribute = find("torch._dynamo.source:AttrSource")
_CodeId = find("torch._dynamo.pgo:CodeId")
_HOLDING_NOTHING = tuple(  # but other variables, or parts of the graph
    find(f"{_VARIABLES}.{name}")
    for name in (
        *("lazy:LazyVariableTracker", "tensor:TensorVariable", "tensor:SymNodeVariable"),
        *("misc:NullVariable", "misc:CellVariable"),
    )
)
_Environment = type(os.environ)
_LOOKING_UP_A_VARIABLE = _Environment.__getitem__.__code__
_OF_THE_ENVIRONMENT = {
    each.__code__ for each in vars(_Environment).values() if hasattr(each, "__code__")
}


@dataclass(slots=True)
class Built:
    """Dynamo has wrapped the value at a source."""

    source: Any
    value: Any
    variable: Any = None


class Probed(NamedTuple):
    """It has asked a module for an attribute, and may have used only its absence or presence."""

    source: Any


class Unbound(NamedTuple):
    """It has looked for a name among some globals, in vain."""

    module: str | None  # None for the frame's own
    name: str


class Imported(NamedTuple):
    """It has run an import statement."""

    module: str
    names: tuple[str, ...] | None
    level: int
    package: str | None


class GoneThrough(NamedTuple):
    """It has done something with a set that may depend on its order."""

    source: Any


class Shown(NamedTuple):
    """It has made a string of these variables."""

    operands: list[Any]


class Guarded(NamedTuple):
    """It has guarded the value at a source."""

    source: Any
    look: Look


class Inlined(NamedTuple):
    """It has begun to trace a function."""

    code: CodeType
    module: object


class LookedUp(NamedTuple):
    """It has traced ``os.environ[name]``, which ``get``, ``in`` and ``getenv`` come to."""

    name: Any  # its variable


class Called(NamedTuple):
    """It has called a function under ``assume_constant_result``."""

    function: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Any


class Sized(NamedTuple):
    """It has asked whether an input's sizes have varied."""

    frame: Any  # torch's name for an inlined function that it keeps this under, or None
    name: str


@dataclass
class Recording:
    """All attempts at one frame. An earlier attempt is what put a graph break where it is."""

    assumptions: Assumptions
    events: list[Any] = field(default_factory=list)  # the above, and each variable, in order
    installed: dict[str, Any] = field(default_factory=dict)  # what it has put among the globals
    strategies: list[tuple[CodeType, Any]] = field(default_factory=list)  # for other frames
    refusals: list[str] = field(default_factory=list)
    addresses: set[int] = field(default_factory=set)  # that traced code has taken
    without_order: int = 0  # how many `ignoring_order` blocks are open
    guards: Guards | None = None
    graphs: list[Graph] = field(default_factory=list)

    @contextlib.contextmanager
    def ignoring_order(self) -> Iterator[None]:
        """Around work on a set whose result does not depend on the order of its items."""
        self.without_order += 1
        try:
            yield
        finally:
            self.without_order -= 1


# Dynamo's frames lie between the start of a compile and the hooks that take part in it.
current: contextvars.ContextVar[Recording | None] = contextvars.ContextVar("trace", default=None)


def refuse(reason: str) -> None:
    if recording := current.get():
        recording.refusals.append(reason)


def note(event: object) -> None:
    if recording := current.get():
        recording.events.append(event)


def _new_variable(original: Stock, variable: object, /, *args: Any, **kwargs: Any) -> None:
    original(variable, *args, **kwargs)
    if not issubclass(type(variable), _HOLDING_NOTHING):  # keeping all would slow the collector
        note(variable)


def _build(original: Stock, builder: Any, value: object) -> Any:
    if (recording := current.get()) is None:
        return original(builder, value)
    note(built := Built(builder.source, value))
    if value is os.environ._data:  # type: ignore[attr-defined]
        innermost = builder.tx.output.current_tx
        if innermost.f_code is not _LOOKING_UP_A_VARIABLE:
            refuse("it reads the whole environment")
    with recording.ignoring_order():
        built.variable = original(builder, value)
    return built.variable


def _probe(original: Stock, module: Any, tx: object, name: str, /, *more: Any) -> Any:
    if module.source is not None:
        note(Probed(_Attribute(module.source, name)))
    return original(module, tx, name, *more)


def _load_builtin(original: Stock, tx: Any, instruction: Any) -> Any:
    is_the_frames = tx.f_globals is tx.output.global_scope
    note(Unbound(None if is_the_frames else str(tx.f_globals.get("__name__")), instruction.argval))
    return original(tx, instruction)


def _inline(original: Stock, tx: Any, /, *args: Any, **kwargs: Any) -> None:
    original(tx, *args, **kwargs)
    note(Inlined(tx.f_code, tx.f_globals.get("__name__")))
    if tx.f_code is _LOOKING_UP_A_VARIABLE:
        note(LookedUp(tx.symbolic_locals["key"]))
    elif tx.f_code in _OF_THE_ENVIRONMENT:
        refuse(f"it calls os.environ.{tx.f_code.co_name}")


def _assume(original: Stock, tx: object, function: Any, /, *rest: Any) -> Any:
    if (recording := current.get()) is None:
        return original(tx, function, *rest)

    def watched(*args: Any, **kwargs: Any) -> Any:
        result = recording.assumptions.result_of(function, *args, **kwargs)
        note(Called(function, args, kwargs, result))
        return result

    return original(tx, watched, *rest)


def _size(original: Stock, tx: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if current.get():
        is_inlined = tx is not tx.output.root_tx
        note(Sized(_CodeId.make(tx.f_code) if is_inlined else None, name))
    return original(tx, name, *args, **kwargs)


def _install(original: Stock, owner: OutputGraph, name: str, value: object) -> Any:
    if recording := current.get():
        recording.installed[name] = value
    return original(owner, name, value)


def _set_strategy(original: Stock, code: CodeType, strategy: object) -> Any:
    if recording := current.get():
        recording.strategies.append((code, strategy))
    return original(code, strategy)


def watch(patches: Patches) -> None:
    """Outside a recording, each hook only passes its call on."""
    patches.wrap(f"{_VARIABLES}.base:VariableTracker.__init__", _new_variable, "self")
    patches.wrap(f"{_VARIABLES}.builder:VariableBuilder.__call__", _build, "self", "value")
    module = f"{_VARIABLES}.misc:PythonModuleVariable"
    getting = "tp_getattro_impl" if exists(f"{module}.tp_getattro_impl") else "var_getattr"
    for method in (getting, "call_obj_hasattr"):
        patches.wrap(f"{module}.{method}", _probe, "self", "tx", "name")
    builtins = "torch._dynamo.symbolic_convert:InstructionTranslatorBase.load_builtin"
    patches.wrap(builtins, _load_builtin, "self", "inst")
    inlining = "torch._dynamo.symbolic_convert:InliningInstructionTranslator.__init__"
    patches.wrap(inlining, _inline, "self")
    patches.wrap(f"{_VARIABLES}.functions:invoke_and_store_as_constant", _assume, "tx", "fn")
    patches.wrap("torch._dynamo.eval_frame:set_code_exec_strategy", _set_strategy)
    patches.wrap("torch._dynamo.pgo:update_automatic_dynamic", _size, "tx", "name")
    for path in (
        "output_graph:OutputGraph.install_global_unsafe",
        "codegen:PyCodegen.setup_globally_cached",
    ):
        patches.wrap(f"torch._dynamo.{path}", _install, "self", "name", "value")
