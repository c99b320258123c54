"""The globals that Dynamo's bytecode refers to, under names that Dynamo makes up."""

from __future__ import annotations

import contextlib
import dis
import re
import sys
import types
from collections.abc import (
    Callable,
    Collection,
    Iterator,
    Mapping,
    MutableMapping,
    MutableSequence,
    MutableSet,
)
from dataclasses import dataclass
from typing import Any

from ..support.inspecting import attributes_of
from ..support.origins import closure_of
from ..support.patching import find
from .codes import COMPREHENSION, Codes, hashed, without_addresses
from .portraits import Portraits
from .reasons import CannotKeepError

_Output = find("torch._dynamo.output_graph:OutputGraph")
_Cleanup = find("torch._dynamo.utils:CleanupHook")
_Cleanups = find("torch._dynamo.utils:CleanupManager")
_frames = find("torch._dynamo.convert_frame:")
_unique = find("torch._dynamo.bytecode_transformation:unique_id")
_GRAPH = "__compiled_fn"
_RESUME = "__resume_at"
IMPORT = "__import_"


@dataclass(frozen=True)
class CompiledGraph:
    """Stands for the frame's graph."""


@dataclass(frozen=True)
class Resume:
    """Stands for a function that Dynamo has written, or with a closure for what makes it."""

    code: types.CodeType

    def make(self, name: str, scope: dict[str, Any]) -> Any:
        if not self.code.co_freevars:
            return types.FunctionType(self.code, scope, name)
        made: dict[str, Any] = {}
        holder = types.SimpleNamespace(install_global_unsafe=made.__setitem__)
        _Output.install_resume_function_global(holder, name, self.code, scope)
        return made[name]


def stand_in_for(name: str, value: Any) -> Any:
    """What to store for one of those globals."""
    if name.startswith(_GRAPH):
        return CompiledGraph()
    if name.startswith((_RESUME, COMPREHENSION)) and isinstance(value, types.FunctionType):
        is_a_maker = value.__name__ != name
        return Resume(closure_of(value)["code"] if is_a_maker else value.__code__)
    return value


def globals_loaded_by(code: types.CodeType) -> list[str]:
    instructions = dis.get_instructions(code)
    return list(dict.fromkeys(each.argval for each in instructions if each.opname == "LOAD_GLOBAL"))


def check_constants(code: types.CodeType, portraits: Portraits) -> None:
    """Dynamo puts live objects among them. A copy of one that can change would not do."""
    constants = list(code.co_consts)
    for each in constants:  # which grows
        if isinstance(each, (tuple, frozenset)):
            constants += each
        elif isinstance(each, (MutableMapping, MutableSequence, MutableSet)):
            is_found_again = portraits.number_of(each) is not None or module_with(each)
            if not is_found_again:
                raise CannotKeepError(f"its bytecode holds a {type(each).__name__}")


def module_with(scope: object) -> types.ModuleType | None:
    """The module whose globals these are, if they are any module's."""
    name = scope.get("__name__") if type(scope) is dict else None
    module = sys.modules.get(name) if isinstance(name, str) else None
    return module if module is not None and attributes_of(module) is scope else None


def renamed(name: str) -> str:
    """A name that nothing in this process has. One trace may be used twice."""
    return str(_unique(name))


def neutraliser(names: Collection[str]) -> Callable[[str], str]:
    """What takes the counters out of these names, wherever they are in a text."""
    pattern = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "$^")
    return lambda text: pattern.sub(lambda name: re.split(r"_?\d", name[0])[0], text)


def digest(code: types.CodeType, installed: Mapping[str, Any], codes: Codes) -> str:
    """For ``verify``: what the bytecode does."""
    resumes = [getattr(each, "code", each) for name, each in installed.items() if _RESUME in name]
    by_value = {*dis.hasconst, *dis.hasname}  # a local's name may hold a counter
    steps = [
        (each.opcode, codes.name_constant(each.argval) if each.opcode in by_value else each.arg)
        for each in dis.get_instructions(code)
    ]
    text = without_addresses(repr((steps, list(map(codes.name_constant, resumes)))))
    return hashed(neutraliser(installed)(text))


@contextlib.contextmanager
def installing(scope: dict[str, Any]) -> Iterator[Installer]:
    """What is installed in the block is taken out at its end, unless it is handed to Dynamo."""
    installer = Installer(scope, [])
    try:
        yield installer
    finally:
        for cleanup in installer.cleanups:
            cleanup()


@dataclass
class Installer:
    scope: dict[str, Any]
    cleanups: list[Callable[[], None]]

    def install(self, name: str, value: Any) -> None:
        made = value.make(name, self.scope) if isinstance(value, Resume) else value
        self.cleanups.append(_Cleanup.create(self.scope, name, made))

    def hand_over(self, code: types.CodeType, original: types.CodeType) -> None:
        """Tell Dynamo that this bytecode is its own. The globals then live as long as it does."""
        _frames.output_codes.add(code)
        _frames.orig_code_map[code] = original
        _Cleanups.instance[code] = self.cleanups
        self.cleanups = []
