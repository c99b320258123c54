"""Has a ``nested_compile_region`` traced anew under ``no_grad`` or autocast.

Dynamo and AOTAutograd each trace a region once for calls whose operands agree, in the modes of the
first. After a call under ``no_grad``, the others would get no gradient.
No release up to 2.16 makes this needless.
"""

from __future__ import annotations

import contextlib
import re
from types import CodeType
from typing import Any

import torch

from ...context import Context
from ...support.patching import Patches, Stock, exists

_DYNAMOS = re.compile(r"subgraph_\d+")  # AOTAutograd puts a prefix on the names that it makes
_KEY_OF_A_TRACE = "torch._dynamo.variables.invoke_subgraph:get_fn_code"


def _autocasts() -> dict[str, torch.dtype]:
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return {device: torch.get_autocast_dtype(device) for device in devices}


def _modes() -> str:
    parts = ["grad" if torch.is_grad_enabled() else "no_grad"]
    for device, dtype in _autocasts().items():
        parts += device, str(dtype).removeprefix("torch.")
    return "_".join(parts)


def name_in_these_modes(name: str | None) -> str | None:
    """For AOTAutograd, which keeps what it has traced by the name of a call."""
    return f"{name}_{_modes()}" if _DYNAMOS.fullmatch(name or "") else name


def trace_in_each(context: Context, patches: Patches) -> None:
    """For Dynamo, which merges equal traces of a region's code, or in newer releases reuses one."""

    def key_of_a_trace(original: Stock, /, *args: Any, **kwargs: Any) -> CodeType | None:
        code: CodeType | None = original(*args, **kwargs)
        if code is None or not context.enabled():
            return code
        return code.replace(co_name=f"{code.co_name}_{_modes()}")

    def with_modes(original: Stock, cache: object, key: object, /, *args: Any) -> Any:
        return original(cache, (key, _modes()) if context.enabled() else key, *args)

    for method in ("add_dynamo_installed_submodule", "get_dynamo_installed_submodules"):
        patches.wrap(f"torch._guards:InvokeSubgraphCache.{method}", with_modes, "self")
    if exists(_KEY_OF_A_TRACE):
        patches.wrap(_KEY_OF_A_TRACE, key_of_a_trace, "fn_var")


def keep_autocast_dtypes(context: Context, patches: Patches) -> None:
    """A region that trains is traced again in the backward pass, and that trace is the one kept.

    Torch turns the call's autocast back on for it, but with the default dtype.
    """

    def forward(original: Stock, ctx: Any, /, *args: Any) -> Any:
        ctx.inductor_dedup_autocasts = _autocasts() if context.enabled() else {}
        return original(ctx, *args)

    def backward(original: Stock, ctx: Any, /, *args: Any) -> Any:
        with contextlib.ExitStack() as undo:
            for device, dtype in getattr(ctx, "inductor_dedup_autocasts", {}).items():
                undo.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
                torch.set_autocast_dtype(device, dtype)
            return original(ctx, *args)

    function = "torch._higher_order_ops.invoke_subgraph:InvokeSubgraphAutogradOp"
    patches.wrap(f"{function}.forward", forward, "ctx")
    patches.wrap(f"{function}.backward", backward, "ctx")
