"""The ``hazards`` stage: a launch that depends on Python which a graph skips is left to eager.

Tracing takes a subclass of ``Autotuner`` or ``JITFunction`` for its base class, and never calls its
``run``, nor a kernel's pre-run hooks. Inductor's copy of a kernel also lacks the methods of the
user's classes. No release up to torch 2.16 makes this needless.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from ...context import Context
from ...support.patching import Patches, find
from ...tracing.declarations import jit_function
from ...tracing.launch import TracedLaunch
from ..compiler_options import lost_option
from ..eager_launches import hide_from_dynamo
from .lost_methods import lost_method
from .overrides import skipped_change

_current_compile = find("torch._guards:TracingContext.try_get")
_graph_being_recorded = find("torch.fx.experimental.proxy_tensor:get_proxy_mode")
_Untraceable = find("torch._subclasses.fake_tensor:UnsupportedFakeTensorException")


def _goes_into_a_graph(launch: TracedLaunch) -> bool:
    """An op's body also runs just for its shapes, and an export keeps the op whole."""
    if launch.tx is not None or _graph_being_recorded() is not None:
        return True
    return _current_compile() is not None and not torch.compiler.is_exporting()


def _tuple_at_run_time(launch: TracedLaunch) -> str | None:
    """Inductor fails on one. From torch 2.12 the launch may be dropped before it gets there."""
    for name, value in launch.constants(of_constexprs=False).items():
        if isinstance(value, tuple):
            return f"Inductor cannot pass the tuple {name}, which is no constexpr"
    return None


def attach(context: Context, patches: Patches) -> Callable[[TracedLaunch], None]:
    """Returns the function that ends the tracing of a launch which a graph could get wrong."""

    def check(launch: TracedLaunch) -> None:
        cause = None
        with context.faults.catching("hazards"):
            cause = skipped_change(launch.kernel) or lost_method(launch) or lost_option(launch)
            cause = cause or _tuple_at_run_time(launch)
        if cause is None or not _goes_into_a_graph(launch):
            return
        name = jit_function(launch.kernel).__name__
        context.faults.cannot_mend(name, cause)
        hide_from_dynamo(launch.kernel)
        message = f"inductor_dedup cannot compile a launch of {name}: {cause}"
        if launch.tx is not None:
            launch.tracer.raise_unsupported(message)
        # Dynamo answers this with a graph break at the op, or with running the frame eagerly.
        raise _Untraceable(message)

    return check
