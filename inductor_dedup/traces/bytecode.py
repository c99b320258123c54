"""The globals that Dynamo's bytecode refers to, under names that Dynamo makes up."""

from __future__ import annotations

import contextlib
import dis
import re
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..support.origins import closure_of
from ..support.patching import find
from .codes import Codes, hashed, without_addresses
from .reasons import CannotKeepError

_Output = find("torch._dynamo.output_graph:OutputGraph")
_Cleanup = find("torch._dynamo.utils:CleanupHook")
_Cleanups = find("torch._dynamo.utils:CleanupManager")
_frames = find("torch._dynamo.convert_frame:")
_unique = find("torch._dynamo.bytecode_transformation:unique_id")
_GRAPH = "__compiled_fn"
_RESUME = "__resume_at"
_COMPREHENSION = "__comprehension"  # with a graph break inside, from Python 3.12
IMPORT = "__import_"


@dataclass(frozen=True)
class CompiledGraph:
    """Stands for the frame's graph."""


@dataclass(frozen=True)
class Resume:
    """Stands for a function that Dynamo has written. One with a closure is given as what makes it."""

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
    if name.startswith((_RESUME, _COMPREHENSION)) and isinstance(value, types.FunctionType):
        is_a_maker = value.__name__ != name
        return Resume(closure_of(value)["code"] if is_a_maker else value.__code__)
    return value


def check_globals(code: types.CodeType, known: Collection[str]) -> None:
    """Dynamo has other ways of adding a global, which a later process would lack."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval not in known:
            raise CannotKeepError(f"its bytecode needs the global {instruction.argval} of Dynamo's")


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
    constants = [codes.name_constant(each) for each in (*code.co_consts, *resumes)]
    text = without_addresses(repr((code.co_code, code.co_names, constants)))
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
