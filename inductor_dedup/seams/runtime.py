"""The software and the job around a kernel, the span of a compile, and torch's structured log."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton

from .patching import Patches, find


def versions() -> dict[str, str]:
    """What an upgrade changes. Torch's version names the CUDA toolkit that it was built with."""
    return {"torch": str(torch.__version__), "triton": triton.__version__}


@functools.cache
def gpu_runtime() -> str:
    """The GPU driver's CUDA level, which belongs to the machine and outlasts an upgrade."""
    level = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(level))
    except OSError:
        return f"hip {torch.version.hip}" if torch.version.hip else "no CUDA driver"
    return f"cuda {level.value // 1000}.{level.value % 1000 // 10}"


def is_rank() -> bool:
    """Whether this process is one of several in a distributed job."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return True
    return os.environ.get("WORLD_SIZE", "1").strip() not in ("", "1")


def around_compiles(
    patches: Patches,
    context: Callable[[], AbstractContextManager[Any]],
    when: Callable[..., bool] = lambda *args, **kwargs: True,
) -> None:
    """Run each compile inside ``context()``, hits in either cache and backward graphs too.

    ``when`` is given the compile's arguments, the graph first, and may leave it out.
    """

    def compiling(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with context() if when(*args, **kwargs) else nullcontext():
            return original(*args, **kwargs)

    patches.wrap("torch._inductor.compile_fx:compile_fx", compiling)
    patches.wrap("torch._inductor.compile_fx:_compile_fx_inner", compiling)


def trace_artifact(name: str, payload: Callable[[], str]) -> None:
    """Add a JSON file to what ``tlparse`` shows. Costs nothing unless ``TORCH_TRACE`` is set."""
    find("torch._logging:trace_structured")(
        "artifact", metadata_fn=lambda: {"name": name, "encoding": "json"}, payload_fn=payload
    )
