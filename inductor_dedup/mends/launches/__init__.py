"""The ``launches`` stage: launches that eager Triton takes, and tracing refused, are traced.

It also keeps the gradients of ``autograd.Function``s, which launches are usually in.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ...context import Context
from ...support.patching import Patches, Stock
from ...tracing.launch import TracedLaunch
from ..compiler_options import with_constant_options
from . import constant_objects, dirty_inputs, function_outputs, pruned_twice, transforms
from .constexpr_objects import unwrapped
from .defaults import with_defaults


def _keep_gradients(context: Context, patches: Patches) -> None:
    def trace(original: Stock, function: object, tx: object, args: Any, kwargs: Any) -> Any:
        if not context.enabled():
            return original(function, tx, args, kwargs)
        inner = functools.partial(function_outputs.trace_function, original)
        return dirty_inputs.trace_function(inner, function, tx, args, kwargs)

    transforms.refuse_wrong_derivatives(context, patches)
    dirty_inputs.watch_marks(patches)
    function_outputs.hide_no_aliases(context, patches)
    path = "torch._dynamo.variables.higher_order_ops:AutogradFunctionApplyVariable.call_function"
    patches.wrap(path, trace, "self", "tx", "args", "kwargs")


def attach(context: Context, patches: Patches) -> Callable[..., tuple[Any, Any]]:
    """Returns what the launch hook passes each launch's arguments through."""
    pruned_twice.reuse_tracked_configs(context, patches)
    constant_objects.accept_as_constants(context, patches)
    _keep_gradients(context, patches)

    def arguments(launch: TracedLaunch) -> tuple[Any, Any]:
        kwargs = with_constant_options(launch)  # which raises as stock does, for a size from data
        with context.faults.catching("launches"):
            complete = with_defaults(launch.kernel, launch.args, kwargs, launch.tx)
            if launch.tx is None:
                return launch.args, complete
            return unwrapped(launch.kernel, launch.args, complete, launch.tx)
        return launch.args, launch.kwargs

    return arguments
