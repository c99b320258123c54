"""Passes the default of each parameter that a launch leaves out.

Stock compiles the kernel without those arguments. That fails, or on torch 2.9 silently drops the
launch. No release up to 2.16 makes this needless.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import triton.language as tl
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from ...support.patching import find

if TYPE_CHECKING:
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from triton.runtime.jit import KernelInterface


_variable_for = find("torch._dynamo.variables:VariableTracker.build")


def with_defaults(
    kernel: KernelInterface,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tx: InstructionTranslator | None,
) -> dict[str, Any]:
    """``kwargs``, and the defaults of what no argument or config gives."""
    function, configs = (
        (kernel.fn, kernel.configs) if isinstance(kernel, Autotuner) else (kernel, ())
    )
    if not isinstance(function, JITFunction):
        return kwargs  # tracing applies the heuristics, and then comes here again
    defaults = {}
    for p in function.params[len(args) :]:
        left_out = p.has_default and p.name not in kwargs
        if left_out and not any(p.name in config.all_kwargs() for config in configs):
            defaults[p.name] = p.default.value if type(p.default) is tl.constexpr else p.default
    # In `kwargs`, these would set the launch's options too.
    defaults = {k: v for k, v in defaults.items() if k not in ("num_warps", "num_stages")}
    if tx is not None:
        defaults = {name: _variable_for(tx, value) for name, value in defaults.items()}
    return {**kwargs, **defaults}
