"""Dynamo's tracing of ``triton.cdiv`` and of grid functions.

Why it is safe: both shortcuts let Dynamo trace the first call, so that it installs the guards it
always would, and compute further calls only from values that those guards already cover.
"""

from __future__ import annotations

import builtins
import contextvars
import dis
import functools
import types
from collections.abc import Callable
from typing import Any

import triton

from ..scoping import scoped
from .declarations import LAUNCH, LAUNCH_PARAMETERS
from .patching import Guard, Patches, find

_VARIABLES = "torch._dynamo.variables"
_HELPERS = {name: getattr(triton, name) for name in ("cdiv", "next_power_of_2")}
_ATTRIBUTE = "_inductor_dedup_traced"

# Arithmetic, subscripts and calls, with no branch and no effect outside the frame.
_STRAIGHT_LINE = (
    *("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_ATTR"),
    *("LOAD_METHOD", "STORE_FAST", "BINARY_", "INPLACE_", "UNARY_", "BUILD_TUPLE", "RETURN_"),
    *("CALL", "PRECALL", "PUSH_NULL", "RESUME", "COPY_FREE_VARS", "NOP", "EXTENDED_ARG"),
)


class _NotPlainError(Exception):
    """The computation needs something other than Python integers."""


def _is_plain(value: Any) -> bool:
    return type(value) is int or (type(value) is tuple and all(type(v) is int for v in value))


def _plain(value: Any) -> Any:
    """The integer, or tuple of them, that Dynamo knows ``value`` to be."""
    if hasattr(value, "realize"):
        value = value.realize()
        if not value.is_python_constant():
            raise _NotPlainError
        value = value.as_python_constant()
    if not _is_plain(value):
        raise _NotPlainError
    return value


def fold_helpers(patches: Patches, enabled: Callable[[], bool], guard: Guard) -> None:
    """Compute ``triton.cdiv`` and ``triton.next_power_of_2`` of constants without tracing."""
    constant = find(f"{_VARIABLES}:ConstantVariable.create")

    def call(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        helper: Any = getattr(variable, "value", None)
        if any(helper is known for known in _HELPERS.values()) and not kwargs and enabled():
            with guard():
                traced = vars(tx.output).setdefault(_ATTRIBUTE, set())
                if variable.source in traced:
                    try:
                        return constant(_plain(helper(*map(_plain, args))))
                    except (_NotPlainError, ArithmeticError, TypeError):
                        pass  # symbolic, or the user's error, which Dynamo reports
                traced.add(variable.source)
        return original(variable, tx, args, kwargs)

    patches.wrap(
        f"{_VARIABLES}:UserDefinedObjectVariable.call_function",
        call,
        "self",
        "tx",
        "args",
        "kwargs",
    )


@functools.lru_cache(maxsize=1024)
def _globals_read(code: types.CodeType) -> tuple[str, ...] | None:
    """The globals of a straight-line function of one argument; None for any other function.

    Safe to memoise: a code object cannot change, and the globals' values are looked up each time.
    """
    instructions = list(dis.get_instructions(code))
    if code.co_argcount != 1 or not all(i.opname.startswith(_STRAIGHT_LINE) for i in instructions):
        return None
    return tuple(i.argval for i in instructions if i.opname == "LOAD_GLOBAL")


def _pure(value: Any) -> Any:
    """``value`` if it can only do arithmetic."""
    if value is triton:
        return types.SimpleNamespace(**{name: _pure(getattr(triton, name)) for name in _HELPERS})
    if any(value is known for known in (*_HELPERS.values(), min, max)):
        return value
    raise _NotPlainError


class _Meta:
    """The argument of a grid function, which gives out integers only."""

    def __init__(self, meta: dict[str, Any]) -> None:
        self._meta = meta

    def __getitem__(self, name: str) -> Any:
        return _plain(self._meta[name])


def _as_python(grid: Any, tx: Any) -> Callable[[_Meta], Any]:
    """A Python function that equals the function Dynamo is tracing, if that is simple enough."""
    if not hasattr(grid, "get_code"):
        raise _NotPlainError
    code, scope = grid.get_code(), grid.get_globals()
    names = _globals_read(code)
    cells = getattr(getattr(grid, "closure", None), "items", ())
    if names is None or len(cells) != len(code.co_freevars):
        raise _NotPlainError
    pure = {name: _pure(scope.get(name, getattr(builtins, name, None))) for name in names}
    closure = tuple(
        types.CellType(_plain(tx.output.side_effects.load_cell(cell))) for cell in cells
    )
    return types.FunctionType(code, pure, closure=closure)


def compute_grids(patches: Patches, enabled: Callable[[], bool], guard: Guard) -> None:
    """Trace a grid function for a launch's first config, and run it in Python for the rest."""
    constant = find(f"{_VARIABLES}:ConstantVariable.create")
    # Empty until a launch's first config is traced; then its function, or None to trace them all.
    functions: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("functions")

    def launch(original: Any, *args: Any, **kwargs: Any) -> Any:
        with scoped(functions, []):
            return original(*args, **kwargs)

    def evaluate(function: Any, meta: dict[str, Any]) -> Any:
        try:
            return _plain(function(_Meta(meta)))
        except Exception:  # not plain, or the user's error, which Dynamo reports
            return None

    def equivalent(grid: Any, meta: dict[str, Any], tx: Any, traced: Any) -> Any:
        try:
            expected, function = _plain(traced), _as_python(grid.realize(), tx)
        except _NotPlainError:
            return None
        return function if evaluate(function, meta) == expected else None

    def call_grid(original: Any, hopifier: Any, grid: Any, meta: dict[str, Any], tx: Any) -> Any:
        known = functions.get([None])
        if known and known[0] and (sizes := evaluate(known[0], meta)) is not None:
            return constant(sizes)
        traced = original(hopifier, grid, meta, tx)
        if not known:
            known.append(None)
            with guard():
                known[0] = enabled() and equivalent(grid, meta, tx, traced)
        return traced

    patches.wrap(LAUNCH, launch, *LAUNCH_PARAMETERS)
    patches.wrap(
        f"{_VARIABLES}.functions:DynamoTritonHOPifier.call_grid",
        call_grid,
        "self",
        "grid",
        "meta",
        "tx",
    )
