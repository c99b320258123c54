"""A kernel's source: its text, every helper it reaches, and the values they read right now.

Triton's own ``cache_key`` cannot serve: it is frozen at first use, so it misses a rebound
global or helper, and it includes the line number, so it separates copies.
"""

from __future__ import annotations

import ast
import builtins
import functools
import hashlib
import inspect
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from triton.language import constexpr
from triton.runtime.jit import JITCallable

from ..support.origins import closure_of, in_triton
from ..values.configs import Fields
from ..values.identities import Source
from .values import IndescribableError, describe_value

if TYPE_CHECKING:
    from triton.runtime.jit import JITFunction


_ABSENT = object()
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "noinline", "debug")


@dataclass(frozen=True)
class _Names:
    """The names in one function's text that could refer to something outside it."""

    reads: tuple[tuple[str, ...], ...]  # dotted names, split
    assigned: frozenset[str]
    imports: bool


def dotted_names(node: ast.AST) -> Iterator[tuple[str, ...]]:
    """Each name under ``node`` with the attributes taken from it, such as ``("tl", "load")``."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        yield (node.id, *attributes)
    else:
        for child in ast.iter_child_nodes(node):
            yield from dotted_names(child)


@functools.lru_cache(maxsize=1024)
def _names_in(text: str) -> _Names:
    """The names that a function's text reads and assigns.

    Safe to memoise: it reads the text alone, and the names' values are looked up each time.
    """
    function = ast.parse(text).body[0]
    assert isinstance(function, ast.FunctionDef)
    parameters = {n.arg for n in ast.walk(function.args) if isinstance(n, ast.arg)}
    in_body = (name for statement in function.body for name in dotted_names(statement))
    reads = [name for default in function.args.defaults for name in dotted_names(default)]
    reads += [name for name in in_body if name[0] not in parameters]
    nodes = list(ast.walk(function))
    stores = (n for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    return _Names(
        reads=tuple(dict.fromkeys(reads)),
        assigned=frozenset(n.id for n in stores),
        imports=any(isinstance(n, (ast.Import, ast.ImportFrom)) for n in nodes),
    )


def _cells(fn: types.FunctionType) -> dict[str, Any]:
    cells = closure_of(fn)
    if len(cells) < len(fn.__code__.co_freevars):
        raise IndescribableError("an unset closure variable")
    return cells


def _allowed_as_global(value: object) -> bool:
    if isinstance(value, (types.ModuleType, JITCallable)):
        return True
    return str(getattr(value, "__module__", "")).startswith("triton.language")


class _Walk:
    """Collects the facts about every jit function reachable from some values."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._facts: list[str] = []

    def describe(self, value: object) -> str:
        return describe_value(value, self._function)

    def digest(self) -> str:
        return hashlib.sha256("\0".join(self._facts).encode()).hexdigest() if self._facts else ""

    def _function(self, function: JITCallable) -> str:
        if id(function) not in self._numbers:  # numbered first, as helpers may be recursive
            number = self._numbers[id(function)] = len(self._numbers)
            options = [getattr(function, option, None) for option in _JIT_OPTIONS]
            facts = [function.__name__]
            if in_triton(function.fn.__module__):  # by name, which outlasts an upgrade
                facts.append(function.fn.__module__)
            else:
                facts += [type(function).__qualname__, function.src, repr(options)]
                facts += [*self._parameters(function), *self._reads(function)]
                facts += self._inlined_globals(function.fn)
            self._facts.append(repr((number, facts)))
        return f"{function.__name__}#{self._numbers[id(function)]}"

    def _parameters(self, function: JITCallable) -> Iterator[str]:
        """Defaults and annotations were evaluated when the function was defined."""
        for parameter in function.signature.parameters.values():
            yield repr(parameter.annotation)
            if parameter.default is not inspect.Parameter.empty:
                yield self.describe(parameter.default)

    def _reads(self, function: JITCallable) -> Iterator[str]:
        names = _names_in(function.src)
        if names.imports:
            raise IndescribableError(f"an import inside {function.__name__}")
        scopes = (_cells(function.fn), function.fn.__globals__, vars(builtins))
        for root, *attributes in names.reads:
            where, value = next(
                ((i, scope[root]) for i, scope in enumerate(scopes) if root in scope), (0, _ABSENT)
            )
            # Triton falls back to the global where a local has not been assigned yet, but only
            # to the kinds of global it allows: a script's tensor `x` is no concern of a local `x`.
            if root in names.assigned and not _allowed_as_global(value):
                continue
            while attributes and isinstance(value, types.ModuleType):
                value = getattr(value, attributes.pop(0), _ABSENT)
            try:
                yield f"{root}@{where}={'?' if value is _ABSENT else self.describe(value)}"
            except IndescribableError as error:
                raise IndescribableError(f"{root}: {error}") from None

    def _inlined_globals(self, fn: types.FunctionType) -> Iterator[str]:
        """Inductor also emits globals that only share a name with an attribute in the code."""
        annotations = fn.__globals__.get("__annotations__", {})
        for name in fn.__code__.co_names:
            value = fn.__globals__.get(name, _ABSENT)
            if isinstance(value, (int, str, constexpr, JITCallable)):
                yield f"{name}: {annotations.get(name)!r}={self.describe(value)}"


def source_of(kernel: JITFunction) -> Source:
    """Fingerprint a ``triton.jit`` function as it is at this moment."""
    code = kernel.fn.__code__
    location = f"{code.co_filename}:{code.co_firstlineno}"
    walk = _Walk()
    try:
        if not isinstance(kernel, JITCallable):
            raise IndescribableError(f"a kernel of type {type(kernel).__name__}")
        walk.describe(kernel)
    except IndescribableError as error:
        return Source(kernel.fn.__name__, f"{id(kernel):x}", location, unique_because=str(error))
    return Source(kernel.__name__, walk.digest(), location)


def describe(value: object) -> str:
    """Text that is equal only for values that Triton treats alike.

    Raises:
        IndescribableError: no text could promise that.
    """
    walk = _Walk()
    text = walk.describe(value)
    return f"{text} {walk.digest()}".rstrip()


def describe_fields(items: Iterable[tuple[str, Any]]) -> Fields:
    """Describe named values, in the order of their names."""
    return tuple(sorted((name, describe(value)) for name, value in items))
