"""Lets the mutation analysis treat a scalar as a value that is known only at run time.

Stock compiles each scalar in as a constant, and each symbolic one as the number 2. A kernel that
calls ``scale.to(...)`` then fails the analysis, so all its tensors count as written, and a store
under ``if n > 4`` is missed. Needless from torch 2.12.
"""

from __future__ import annotations

import contextlib
import contextvars
from typing import TYPE_CHECKING, Any

import sympy
import torch

from ...context import Context
from ...support.patching import Patches, Stock, find
from ...support.scoping import scoped
from ...tracing.analysis_calls import SCALARS_ARE_FOLDED
from ...tracing.declarations import jit_function

if TYPE_CHECKING:
    from triton.compiler import ASTSource
    from triton.runtime.jit import JITFunction, KernelInterface


_HOPS = "torch._higher_order_ops.triton_kernel_wrap"
_Param, _Intermediate = find(f"{_HOPS}:Param"), find(f"{_HOPS}:Intermediate")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool, sympy.Expr)
# The scalars to leave out of the constants, for when stock's analysis makes its `ASTSource`.
_unknown: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("unknown", default=())
# For the IR that was made last: each parameter's position among the tensors, or None for a scalar.
_positions: contextvars.ContextVar[list[int | None] | None] = contextvars.ContextVar(
    "positions", default=None
)


def _positions_of(
    function: JITFunction, tensors: list[str], scalars: tuple[str, ...]
) -> list[int | None]:
    positions: list[int | None] = []
    for name in function.arg_names:  # a descriptor has several entries, which start with its name
        own = [i for i, tensor in enumerate(tensors) if tensor.partition(" ")[0] == name]
        positions += [None] if name in scalars else own
    return positions


def take_positions() -> list[int | None] | None:
    """Those of the IR that was made last. They are given out once."""
    positions = _positions.get()
    _positions.set(None)
    return positions


def renumber(functions: dict[str, dict[Any, list[Any]]], positions: list[int | None]) -> None:
    """Stock numbers the kernel's parameters as if all were tensors."""
    renumbered = {
        _Param(old): _Intermediate(-1) if new is None else _Param(new)
        for old, new in enumerate(positions)
    }
    for operations in next(iter(functions.values())).values():
        for operation in operations:
            operation.args[:] = [renumbered.get(each, each) for each in operation.args]


def keep_scalars_unknown(context: Context, patches: Patches) -> None:
    """Leave symbolic scalars unknown; and literal ones too, if the analysis fails without."""
    if not SCALARS_ARE_FOLDED:
        return

    def generate(
        original: Stock, kernel: KernelInterface, kwargs: dict[str, Any], /, *args: Any, **more: Any
    ) -> Any:
        _positions.set(None)
        if not context.enabled():
            return original(kernel, kwargs, *args, **more)
        function = jit_function(kernel)
        given = {p.name: kwargs.get(p.name) for p in function.params if not p.is_constexpr}
        symbolic = tuple(name for name, value in given.items() if isinstance(value, _SYMBOLIC))
        literal = tuple(name for name, value in given.items() if type(value) in (bool, int, float))

        def attempt(scalars: tuple[str, ...]) -> Any:
            with scoped(_unknown, scalars):
                module, tensors = original(kernel, dict(kwargs), *args, **more)
            _positions.set(_positions_of(function, tensors, scalars) if scalars else None)
            return module, tensors

        *first, last = dict.fromkeys([symbolic, (*symbolic, *literal), ()])  # () is stock's way
        for scalars in first:
            with contextlib.suppress(Exception):  # stock reports the last failure
                return attempt(scalars)
        return attempt(last)

    def new_source(original: Stock, source: ASTSource, /, *args: Any, **kwargs: Any) -> None:
        original(source, *args, **kwargs)
        for name in _unknown.get():
            del source.constants[source.fn.arg_names.index(name),]

    patches.wrap(f"{_HOPS}:generate_ttir", generate, "kernel", "kwargs")
    patches.wrap("triton.compiler.compiler:ASTSource.__init__", new_source)
