"""Keeps graphs with user kernels out of ``TORCHINDUCTOR_FX_COMPILE_MODE``'s other process.

That process has neither the kernels nor the plug-in. Needless from torch 2.11.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..reporting.faults import CatchFaults
from ..support.patching import Patches, Stock, exists
from ..tracing.graphs import launched_kernels

if TYPE_CHECKING:
    from torch.fx import GraphModule


_MODULE = "torch._inductor.compile_fx_ext"


def keep_kernels_here(
    patches: Patches, enabled: Callable[[], bool], catch_faults: CatchFaults
) -> None:
    """Have such graphs compiled in this process."""

    def serialize(
        original: Stock, scheme: object, gm: GraphModule, *args: Any, **kwargs: Any
    ) -> Any:
        with catch_faults():
            if enabled() and launched_kernels(gm):
                return None  # stock's answer for a graph that cannot be sent
        return original(scheme, gm, *args, **kwargs)

    if not exists(f"{_MODULE}:_graph_contains_triton_kernel_wrappers"):
        patches.wrap(f"{_MODULE}:_SerializedFxCompile.serialize_compile", serialize, "self", "gm")
