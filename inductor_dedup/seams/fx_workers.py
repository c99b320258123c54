"""Compilation of whole graphs in another process, under ``TORCHINDUCTOR_FX_COMPILE_MODE``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .cache_keys import launched_kernels
from .patching import Guard, Patches, exists

_MODULE = "torch._inductor.compile_fx_ext"


def keep_kernels_here(patches: Patches, enabled: Callable[[], bool], guard: Guard) -> None:
    """Compile graphs that hold user kernels in this process, as torch does from 2.11.

    Earlier releases send them to a process that has neither the kernels nor the plug-in.
    """

    def serialize(original: Any, scheme: Any, gm: Any, *args: Any, **kwargs: Any) -> Any:
        with guard():
            if enabled() and launched_kernels(gm):
                return None  # stock's answer for a graph that cannot be sent
        return original(scheme, gm, *args, **kwargs)

    if not exists(f"{_MODULE}:_graph_contains_triton_kernel_wrappers"):
        patches.wrap(f"{_MODULE}:_SerializedFxCompile.serialize_compile", serialize, "self", "gm")
