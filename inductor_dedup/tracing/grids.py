"""The ``grids`` stage: cuts Dynamo's tracing of a launch's grid function, once for each config.

Why it is safe: Dynamo traces the first call, so that it installs the guards it always would.
Further calls are computed only from values that those guards already cover.
"""

from __future__ import annotations

import builtins
import contextvars
import dis
import functools
import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import sympy
import triton

from ..context import Context
from ..support.memo import Memo
from ..support.patching import Patches, Stock, find
from ..support.scoping import scoped
from .cdiv import HELPERS, NotPlainError, plain

if TYPE_CHECKING:
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables import VariableTracker
    from torch._higher_order_ops.triton_kernel_wrap import TritonHOPifier


_VARIABLES = "torch._dynamo.variables"
# Empty until a launch's first config is traced; then its function, or None to trace them all.
_functions: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("functions")

# Arithmetic, subscripts and calls, with no branch and no effect outside the frame.
_STRAIGHT_LINE = (
    *("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_ATTR"),
    *("LOAD_METHOD", "STORE_FAST", "BINARY_", "INPLACE_", "UNARY_", "BUILD_TUPLE", "RETURN_"),
    *("CALL", "PRECALL", "PUSH_NULL", "RESUME", "COPY_FREE_VARS", "NOP", "EXTENDED_ARG"),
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


def _pure(value: object) -> Any:
    """``value`` if it can only do arithmetic."""
    if value is triton:
        return types.SimpleNamespace(**{name: _pure(getattr(triton, name)) for name in HELPERS})
    if any(value is known for known in (*HELPERS.values(), min, max)):
        return value
    raise NotPlainError


class _Meta:
    """The argument of a grid function, which gives out integers only."""

    def __init__(self, meta: dict[str, Any]) -> None:
        self._meta = meta

    def __getitem__(self, name: str) -> Any:
        return plain(self._meta[name])


def _as_python(grid: VariableTracker, tx: InstructionTranslator) -> Callable[[_Meta], Any]:
    """A Python function that equals the function Dynamo is tracing, if that is simple enough."""
    if not hasattr(grid, "get_code"):
        raise NotPlainError
    code = grid.get_code()
    scope = grid.get_globals()
    names = _globals_read(code)
    cells = getattr(getattr(grid, "closure", None), "items", ())
    if names is None or len(cells) != len(code.co_freevars):
        raise NotPlainError
    pure = {name: _pure(scope.get(name, getattr(builtins, name, None))) for name in names}
    closure = tuple(types.CellType(plain(tx.output.side_effects.load_cell(cell))) for cell in cells)
    return types.FunctionType(code, pure, closure=closure)


def _evaluate(function: Any, meta: dict[str, Any]) -> Any:
    try:
        return plain(function(_Meta(meta)))
    except Exception:  # not plain, or the user's error, which Dynamo reports
        return None


def _equivalent(
    grid: VariableTracker, meta: dict[str, Any], tx: InstructionTranslator, traced: VariableTracker
) -> Any:
    """A Python function that gives what Dynamo has just traced, or None."""
    try:
        expected = plain(traced)
        function = _as_python(grid.realize(), tx)
    except NotPlainError:
        return None
    return function if _evaluate(function, meta) == expected else None


class Grids:
    """The ``grids`` stage: trace a launch's grid function once, and print each size once."""

    def __init__(self, context: Context, patches: Patches) -> None:
        self._enabled = context.enabled
        self._catch_faults = context.fault_catcher("grids")
        self._constant = find(f"{_VARIABLES}:ConstantVariable.create")
        self._printed: Memo[str] = context.memo()
        path = f"{_VARIABLES}.functions:DynamoTritonHOPifier.call_grid"
        patches.wrap(path, self._call_grid, "self", "grid", "meta", "tx")
        patches.wrap("torch._inductor.codegen.wrapper:pexpr", self._print)
        patches.wrap("torch._inductor.codegen.wrapper:cexpr", self._print)

    def one_launch(self) -> AbstractContextManager[None]:
        """Around a traced launch, whose configs share a grid function."""
        return scoped(_functions, [])

    def _call_grid(
        self,
        original: Stock,
        hopifier: TritonHOPifier,
        grid: VariableTracker,
        meta: dict[str, Any],
        tx: InstructionTranslator,
    ) -> Any:
        known = _functions.get([None])
        if known and known[0] and (sizes := _evaluate(known[0], meta)) is not None:
            return self._constant(sizes)
        traced = original(hopifier, grid, meta, tx)
        if not known:
            known.append(None)
            with self._catch_faults():
                known[0] = self._enabled() and _equivalent(grid, meta, tx, traced)
        return traced

    def _print(self, original: Stock, *args: Any, **kwargs: Any) -> Any:
        """Print each whole number once.

        Safe to memoise: a whole number's text depends only on the printer and the value.
        """
        if len(args) != 1 or kwargs or not (isinstance(args[0], sympy.Integer) and self._enabled()):
            return original(*args, **kwargs)
        if (text := self._printed.get(key := (original, args[0].p))) is None:
            self._printed.put(key, text := original(*args))
        return text
