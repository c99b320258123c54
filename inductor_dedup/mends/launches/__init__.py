"""The ``launches`` stage: launches that eager Triton takes, and tracing refused, are traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...context import Context
from ...support.patching import Patches
from . import constant_objects, pruned_twice
from .constexpr_objects import unwrapped
from .defaults import with_defaults


def attach(context: Context, patches: Patches) -> Callable[..., tuple[Any, Any]]:
    """Returns what the launch hook passes each launch's arguments through."""
    pruned_twice.reuse_tracked_configs(context, patches)
    constant_objects.accept_as_constants(context, patches)

    def arguments(kernel: Any, args: Any, kwargs: Any, tx: Any) -> tuple[Any, Any]:
        """``tx`` is None where something other than Dynamo traces the launch."""
        with context.faults.catching("launches"):
            complete = with_defaults(kernel, args, kwargs, tx)
            return (args, complete) if tx is None else unwrapped(kernel, args, complete, tx)
        return args, kwargs

    return arguments
