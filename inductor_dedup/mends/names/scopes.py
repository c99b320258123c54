"""Says what each name in a ``triton.jit`` function stands for, as eager Triton resolves it."""

from __future__ import annotations

import ast
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ...fingerprint.source import dotted_names
from ...support.origins import closure_of, is_library

if TYPE_CHECKING:
    from triton.runtime.jit import JITCallable


class Read(NamedTuple):
    """A name that a function takes from outside, and the attributes that it then takes from it."""

    name: str
    value: Any
    attributes: tuple[str, ...]


def is_users_module(value: object) -> bool:
    return isinstance(value, types.ModuleType) and not is_library(value.__name__)


def parse(text: str) -> ast.FunctionDef:
    """The definition in a jit function's ``src``."""
    definition = ast.parse(text).body[0]
    assert isinstance(definition, ast.FunctionDef)
    return definition


def parameters_of(definition: ast.FunctionDef) -> list[ast.arg]:
    return [node for node in ast.walk(definition.args) if isinstance(node, ast.arg)]


def reads_of(function: JITCallable, definition: ast.FunctionDef) -> Iterator[Read]:
    """The globals and closure variables that the body of ``definition`` reads.

    A name that it also assigns counts only if Triton would fall back to the global before that.
    """
    scope = function.fn.__globals__ | closure_of(function.fn)
    parameters = {each.arg for each in parameters_of(definition)}
    nodes = (node for node in ast.walk(definition) if isinstance(node, ast.Name))
    assigned = {node.id for node in nodes if isinstance(node.ctx, ast.Store)}
    dotted = (name for statement in definition.body for name in dotted_names(statement))
    for name, *attributes in dict.fromkeys(dotted):
        is_outside = name in scope and name not in parameters
        if is_outside and (name not in assigned or _is_read_first(name, definition)):
            yield Read(name, scope[name], tuple(attributes))


def _is_read_first(name: str, definition: ast.FunctionDef) -> bool:
    """Whether the first statement that mentions ``name`` reads it, as ``n = n + 1`` does."""
    uses = [n for n in ast.walk(definition) if isinstance(n, ast.Name) and n.id == name]
    first = min(use.lineno for use in uses)
    return any(use.lineno == first and isinstance(use.ctx, ast.Load) for use in uses)
