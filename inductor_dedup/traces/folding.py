"""Watches what Dynamo computes for real, from live objects or from the process itself.

The result becomes a constant with no source, so no read stands for it. Most of these keep the frame
from being stored.
"""

from __future__ import annotations

import dis
import enum
import functools
import importlib.metadata
import importlib.util
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..support.origins import is_library
from ..support.patching import Patches, Stock, find
from ..tracing.launch import translator_at_work
from .reasons import CannotKeepError
from .recording import GoneThrough, Imported, Inlined, Shown, current, note, refuse

_VARIABLES = "torch._dynamo.variables"
_TRANSLATORS = "torch._dynamo.symbolic_convert"
_Variable = find(f"{_VARIABLES}:VariableTracker")
_Set = find(f"{_VARIABLES}:SetVariable")
_Translator = find(f"{_TRANSLATORS}:InstructionTranslatorBase")
_OBJECTS = (
    find(f"{_VARIABLES}.user_defined:UserDefinedObjectVariable"),
    find(f"{_VARIABLES}:NNModuleVariable"),
)

_CODE = (
    find(f"{_VARIABLES}.functions:BaseUserFunctionVariable"),
    find(f"{_VARIABLES}.functions:FunctoolsPartialVariable"),
    find(f"{_VARIABLES}.user_defined:UserDefinedClassVariable"),
)
_FOLDING_CALLS = (  # each either traces what it calls, or runs it for real
    "functions:PolyfilledFunctionVariable.call_function",
    "functions:SkipFunctionVariable.call_function",
)

OF_THIS_PROCESS = (torch.seed, sys.getrecursionlimit)
_LOOKING_AT_THE_DISK = (importlib.util.find_spec, importlib.metadata.version)
_BUILTINS_OF_THIS_PROCESS = (id, hash, dir)
_TO_TEXT = (str, repr, ascii, format, str.format, operator.mod, operator.imod)
_TEXT_METHODS = ("format", "format_map", "__mod__")
_IN_ANY_ORDER = ("__contains__", "__len__", "issuperset", "issubset", "isdisjoint")
REFUSED_VARIABLES = {
    find(f"{_VARIABLES}.misc:RandomVariable"): "it draws from Python's random",
    find(f"{_VARIABLES}.misc:ComptimeVariable"): "it calls comptime",
    find(f"{_VARIABLES}.optimizer:OptimizerVariable"): "tracing an optimizer changes its state",
}


def check_shown(operands: Iterable[Any]) -> None:
    """An object's text may come from anything that it holds, by code that runs for real."""

    def check(variable: Any) -> None:
        is_an_object = issubclass(type(variable), _OBJECTS)
        if is_an_object and not isinstance(variable.value, (enum.Enum, torch.dtype)):
            raise CannotKeepError(f"it makes a string of a {type(variable.value).__name__}")

    _Variable.visit(check, list(operands))


def _checking_callbacks(call: Callable[[], Any], given: list[Any]) -> Any:
    """If a call gives a result though it has traced nothing, it may have run these for real."""
    if (recording := current.get()) is None:
        return call()
    before = len(recording.events)
    result = call()
    takes_code = any(issubclass(type(each.unwrap()), _CODE) for each in given)
    if takes_code and Inlined not in map(type, recording.events[before:]):
        refuse("it passes a function to a call that Dynamo makes for real")
    return result


def _call_folding(original: Stock, function: Any, tx: object, args: Any, kwargs: Any) -> Any:
    call = functools.partial(original, function, tx, args, kwargs)
    result = _checking_callbacks(call, [*args, *kwargs.values()])
    if any(vars(function).get("value") is each for each in _LOOKING_AT_THE_DISK):
        refuse(f"it calls {function.value.__name__}()")
    return result


def _call_on_a_constant(
    original: Stock, constant: Any, tx: object, name: str, args: Any, kwargs: Any
) -> Any:
    """As a pattern's ``sub``."""
    call = functools.partial(original, constant, tx, name, args, kwargs)
    return _checking_callbacks(call, [*args, *kwargs.values()])


def _call_builtin(original: Stock, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    function = builtin.as_python_constant()
    if function is id and is_library(tx.output.current_tx.f_globals.get("__name__")):
        address = original(builtin, tx, args, kwargs)  # for a memo, as in `inspect.signature`
        if (recording := current.get()) and type(getattr(address, "value", None)) is int:
            recording.addresses.add(address.value)
        return address
    if function in _BUILTINS_OF_THIS_PROCESS:
        refuse(f"it calls {function.__name__}()")
    elif function in _TO_TEXT:
        note(Shown([*args, *kwargs.values()]))
    call = functools.partial(original, builtin, tx, args, kwargs)
    return _checking_callbacks(call, [kwargs["key"]]) if "key" in kwargs else call()


def _call_method(original: Stock, text: Any, tx: object, name: str, args: Any, kwargs: Any) -> Any:
    if name in _TEXT_METHODS:
        note(Shown([*args, *kwargs.values()]))
    return original(text, tx, name, args, kwargs)


def _format(original: Stock, tx: Any, /, *args: Any, **kwargs: Any) -> Any:
    note(Shown(tx.stack[-1:]))
    return original(tx, *args, **kwargs)


def _watch_imports(patches: Patches) -> None:
    """Dynamo imports for real. It finds each instruction's method in a table, not by its name."""

    def importing(original: Callable[..., Any]) -> Callable[..., Any]:
        def run(tx: Any, instruction: Any) -> Any:
            level, names = (each.as_python_constant() for each in tx.stack[-2:])
            package = tx.f_globals.get("__package__") if level else None
            note(Imported(instruction.argval, names, level, package))
            return original(tx, instruction)

        return run

    code = dis.opmap["IMPORT_NAME"]
    kinds = [_Translator]
    for kind in kinds:  # which grows
        kinds += kind.__subclasses__()
        table = kind.dispatch_table
        patches.callback(table.__setitem__, code, table[code])
        table[code] = importing(table[code])


def _watch_sets(patches: Patches) -> None:
    """A set's order differs between processes. It matters unless the answer is yes or no."""
    owner = next(kind for kind in _Set.__mro__[::-1] if "Set" in kind.__name__)

    def get(variable: Any) -> Any:
        recording = current.get()
        if recording and not recording.without_order and (source := vars(variable).get("source")):
            tx = translator_at_work()
            if tx is None or tx.current_instruction.opname != "CONTAINS_OP":
                note(GoneThrough(source))
        return vars(variable)["items"]

    def put(variable: Any, items: object) -> None:
        vars(variable)["items"] = items

    def call_method(original: Stock, variable: Any, tx: object, name: str, /, *rest: Any) -> Any:
        if name not in _IN_ANY_ORDER or (recording := current.get()) is None:
            return original(variable, tx, name, *rest)
        with recording.ignoring_order():
            return original(variable, tx, name, *rest)

    for kind in type(_Variable).all_subclasses:
        if issubclass(kind, owner) and (kind is owner or "call_method" in vars(kind)):
            path = f"{kind.__module__}:{kind.__name__}.call_method"
            patches.wrap(path, call_method, "self", "tx", "name")
    owner.items = property(get, put)
    patches.callback(delattr, owner, "items")


def watch(patches: Patches) -> None:
    """Outside a recording, each hook only passes its call on."""
    for kind in type(_Variable).all_subclasses:
        if kind.__module__ == f"{_VARIABLES}.builtin" and "call_function" in vars(kind):
            path = f"{kind.__module__}:{kind.__name__}.call_function"
            patches.wrap(path, _call_builtin, "self", "tx", "args", "kwargs")
    for path in _FOLDING_CALLS:
        patches.wrap(f"{_VARIABLES}.{path}", _call_folding, "self", "tx", "args", "kwargs")
    patterns = f"{_VARIABLES}.misc:ConstantLikeVariable.call_method"
    patches.wrap(patterns, _call_on_a_constant, "self", "tx", "name", "args", "kwargs")
    texts = f"{_VARIABLES}:ConstantVariable.call_method"
    patches.wrap(texts, _call_method, "self", "tx", "name", "args", "kwargs")
    patches.wrap(f"{_TRANSLATORS}:InstructionTranslatorBase._format_value", _format, "self")
    _watch_imports(patches)
    _watch_sets(patches)
