"""Has a ``nested_compile_region`` traced anew under ``no_grad`` or autocast.

Dynamo and AOTAutograd each trace a region once for calls whose operands agree, in the modes of the
first. After a call under ``no_grad``, the others would get no gradient.
No release up to 2.16 makes this needless.
"""

from __future__ import annotations

import re
from types import CodeType
from typing import Any

import torch

from ...context import Context
from ...support.patching import Patches, Stock, exists

_DYNAMOS = re.compile(r"subgraph_\d+")  # AOTAutograd puts a prefix on the names that it makes
_KEY_OF_A_TRACE = "torch._dynamo.variables.invoke_subgraph:get_fn_code"


def _modes() -> str:
    parts = ["grad" if torch.is_grad_enabled() else "no_grad"]
    for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        parts += device, str(torch.get_autocast_dtype(device)).removeprefix("torch.")
    return "_".join(parts)


def name_in_these_modes(name: str | None) -> str | None:
    """For AOTAutograd, which keeps what it has traced by the name of a call."""
    return f"{name}_{_modes()}" if _DYNAMOS.fullmatch(name or "") else name


def trace_in_each(context: Context, patches: Patches) -> None:
    """For Dynamo, which in newer releases keeps what it has traced by the region's code."""

    def key_of_a_trace(original: Stock, /, *args: Any, **kwargs: Any) -> CodeType | None:
        code: CodeType | None = original(*args, **kwargs)
        if code is None or not context.enabled():
            return code
        return code.replace(co_name=f"{code.co_name}_{_modes()}")

    if exists(_KEY_OF_A_TRACE):
        patches.wrap(_KEY_OF_A_TRACE, key_of_a_trace, "fn_var")
