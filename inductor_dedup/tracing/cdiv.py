"""The ``cdiv`` stage: computes ``triton.cdiv`` and ``next_power_of_2`` without tracing them.

Why it is safe: Dynamo traces the first call, so that it installs the guards it always would.
Further calls are computed only from constants.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import triton

from ..context import Context
from ..support.patching import Patches, Stock, find

if TYPE_CHECKING:
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables import VariableTracker


_VARIABLES = "torch._dynamo.variables"
HELPERS = {name: getattr(triton, name) for name in ("cdiv", "next_power_of_2")}


class NotPlainError(Exception):
    """The computation needs something other than Python integers."""


def _is_plain(value: Any) -> bool:
    return type(value) is int or (type(value) is tuple and all(type(v) is int for v in value))


def plain(value: Any) -> Any:
    """The integer, or tuple of them, that Dynamo knows ``value`` to be."""
    if hasattr(value, "realize"):
        value = value.realize()
        if not value.is_python_constant():
            raise NotPlainError
        value = value.as_python_constant()
    if not _is_plain(value):
        raise NotPlainError
    return value


def attach(context: Context, patches: Patches) -> None:
    constant = find(f"{_VARIABLES}:ConstantVariable.create")
    enabled = context.enabled

    def call(
        original: Stock,
        variable: VariableTracker,
        tx: InstructionTranslator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        helper: Any = getattr(variable, "value", None)
        if any(helper is known for known in HELPERS.values()) and not kwargs and enabled():
            with context.faults.catching("cdiv"):
                traced = vars(tx.output).setdefault("_inductor_dedup_traced", set())
                if variable.source in traced:
                    # Else it is symbolic, or the user's error, which Dynamo reports.
                    with suppress(NotPlainError, ArithmeticError, TypeError):
                        return constant(plain(helper(*map(plain, args))))
                traced.add(variable.source)
        return original(variable, tx, args, kwargs)

    path = f"{_VARIABLES}:UserDefinedObjectVariable.call_function"
    patches.wrap(path, call, "self", "tx", "args", "kwargs")
