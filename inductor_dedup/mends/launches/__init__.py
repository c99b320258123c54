"""The ``launches`` stage: launches that eager Triton takes, and tracing refused, are traced.

It also keeps the gradients of ``autograd.Function``s, which launches are usually in.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...context import Context
from ...support.patching import Patches
from ...tracing.launch import TracedLaunch
from ..compiler_options import with_constant_options
from . import constant_objects, gradients, pruned_twice
from .constexpr_objects import unwrapped
from .defaults import with_defaults


def attach(context: Context, patches: Patches) -> Callable[..., tuple[Any, Any]]:
    """Returns what the launch hook passes each launch's arguments through."""
    pruned_twice.reuse_tracked_configs(context, patches)
    constant_objects.accept_as_constants(context, patches)
    gradients.attach(context, patches)

    def arguments(launch: TracedLaunch) -> tuple[Any, Any]:
        kwargs = with_constant_options(launch)  # which raises as stock does, for a size from data
        with context.faults.catching("launches"):
            complete = with_defaults(launch.kernel, launch.args, kwargs, launch.tx)
            if launch.tx is None:
                return launch.args, complete
            return unwrapped(launch.kernel, launch.args, complete, launch.tx)
        return launch.args, launch.kwargs

    return arguments
