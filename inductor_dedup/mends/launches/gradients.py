"""Calls the corrections of an ``autograd.Function``'s gradients, in order, as Dynamo traces one.

An export drops every Function's backward pass and cannot break its graph, so most leave it alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph

from ...context import Context
from ...support.patching import Patches, Stock, find
from ...support.tensors import plain_tensors, storage_if_any
from ...tracing.graphs import results_of
from ...tracing.launch import fake_value
from ...tracing.no_ops import input_storages
from . import (
    dirty_inputs,
    function_outputs,
    marks,
    non_differentiable,
    repeated_arguments,
    shared_results,
    transforms,
    twins,
    written_arguments,
)

_VARIABLES = "torch._dynamo.variables"
_Fake = find("torch._subclasses:FakeTensor")
_Unsupported = find("torch._dynamo.exc:Unsupported")


def _plain_results(variables: Sequence[Any], graph: Graph) -> dict[int, Any]:
    """By place, the fake tensors that are strided, and that no subclass or transform wraps.

    AOTAutograd does not follow a view into an input such as a DTensor, so those are left out too.
    """
    inputs = (each for node in graph.find_nodes(op="placeholder") for each in results_of(node))
    inside = (tensor for each in inputs for name, tensor in plain_tensors(each) if name)
    others = {None, *map(storage_if_any, inside)}
    values = enumerate(map(fake_value, variables))
    return {at: v for at, v in values if isinstance(v, _Fake) and storage_if_any(v) not in others}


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

    def call_graph(original: Stock, output: Any, tx: Any, rv: Any, root: Any) -> Any:
        """The end of every graph. ``rv`` are its results."""
        if not context.enabled() or output.export or torch.is_inference_mode_enabled():
            return original(output, tx, rv, root)
        is_wrong = False
        afterwards = []
        with context.faults.catching("launches"):
            results = _plain_results(rv, output.graph)
            of_inputs = input_storages(output.graph)
            is_wrong = shared_results.lose_a_gradient(results.values(), of_inputs)
            if found := twins.among(results, of_inputs):
                afterwards = twins.renewing(found, output)
        if is_wrong:
            raise _Unsupported(
                "inductor_dedup cannot compile a graph that ends with an autograd.Function's "
                "result in another tensor's memory, because its gradient would be wrong. Clone it."
            )
        made = original(output, tx, rv, root)
        bytecode = made[0] if isinstance(made, tuple) else made  # a tuple from torch 2.13
        bytecode.extend(afterwards)
        return made

    transforms.watch_derivatives(context, patches)
    non_differentiable.replay_marks(context, patches)
    marks.watch(context, patches)
    repeated_arguments.refuse_lost_gradients(context, patches)
    function_outputs.hide_no_aliases(context, patches)
    parameters = "self", "tx", "args", "kwargs"
    patches.wrap(f"{_VARIABLES}.misc:AutogradFunctionVariable.call_apply", apply, *parameters)
    path = f"{_VARIABLES}.higher_order_ops:AutogradFunctionApplyVariable.call_function"
    patches.wrap(path, trace, *parameters)
    path = "torch._dynamo.output_graph:OutputGraph.compile_and_call_fx_graph"
    patches.wrap(path, call_graph, "self", "tx", "rv", "root")
