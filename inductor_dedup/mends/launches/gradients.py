"""Calls the corrections of an ``autograd.Function``'s gradients, in order, as Dynamo traces one.

An export drops every Function's backward pass and cannot break its graph, so most leave it alone.
"""

from __future__ import annotations

from typing import Any

from ...context import Context
from ...support.patching import Patches, Stock, find
from . import (
    dirty_inputs,
    function_outputs,
    graph_ends,
    marks,
    non_differentiable,
    repeated_arguments,
    transforms,
    written_arguments,
)

_VARIABLES = "torch._dynamo.variables"
_Unsupported = find("torch._dynamo.exc:Unsupported")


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
        if tx.export:
            return function_outputs.trace_function(original, function, tx, args, kwargs)
        had_history = dirty_inputs.with_history(args)
        with marks.collected() as marked:
            result = function_outputs.trace_function(original, function, tx, args, kwargs)
        non_differentiable.apply_missed_marks(result, marked, tx)
        try:
            return dirty_inputs.corrected(result, args, had_history, marked, tx)
        except _Unsupported:
            dirty_inputs.leave_to_eager(function)
            raise

    transforms.watch_derivatives(context, patches)
    non_differentiable.replay_marks(context, patches)
    marks.watch(context, patches)
    repeated_arguments.refuse_lost_gradients(context, patches)
    function_outputs.hide_no_aliases(context, patches)
    graph_ends.check_results(context, patches)
    parameters = "self", "tx", "args", "kwargs"
    patches.wrap(f"{_VARIABLES}.misc:AutogradFunctionVariable.call_apply", apply, *parameters)
    path = f"{_VARIABLES}.higher_order_ops:AutogradFunctionApplyVariable.call_function"
    patches.wrap(path, trace, *parameters)
