"""Calls the corrections of an ``autograd.Function``'s gradients, in order, as Dynamo traces one.

An export drops every Function's backward pass and cannot break its graph, so most leave it alone.
"""

from __future__ import annotations

import functools
from typing import Any

from ...context import Context
from ...support.patching import Patches, Stock
from . import dirty_inputs, function_outputs, non_differentiable, transforms, written_arguments

_VARIABLES = "torch._dynamo.variables"


def attach(context: Context, patches: Patches) -> None:
    def apply(original: Stock, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        """Every call. Dynamo then decides whether it needs a gradient."""
        if not context.enabled() or tx.export:
            return original(function, tx, args, kwargs)
        arguments = [*args, *kwargs.values()]
        transforms.check_function(function.fn_cls, arguments, tx)
        with written_arguments.refreshed(arguments):
            return original(function, tx, args, kwargs)

    def trace(original: Stock, function: object, tx: Any, args: Any, kwargs: Any) -> Any:
        """A call that needs a gradient."""
        if not context.enabled():
            return original(function, tx, args, kwargs)
        inner = functools.partial(function_outputs.trace_function, original)
        if tx.export:
            return inner(function, tx, args, kwargs)
        inner = functools.partial(non_differentiable.trace_function, inner)
        return dirty_inputs.trace_function(inner, function, tx, args, kwargs)

    transforms.watch_derivatives(context, patches)
    non_differentiable.watch_marks(context, patches)
    dirty_inputs.watch_marks(patches)
    function_outputs.hide_no_aliases(context, patches)
    parameters = "self", "tx", "args", "kwargs"
    patches.wrap(f"{_VARIABLES}.misc:AutogradFunctionVariable.call_apply", apply, *parameters)
    path = f"{_VARIABLES}.higher_order_ops:AutogradFunctionApplyVariable.call_function"
    patches.wrap(path, trace, *parameters)
