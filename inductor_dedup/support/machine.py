"""The software, the GPU driver and the distributed job that this process runs in."""

from __future__ import annotations

import ctypes
import functools
import os

import torch
import triton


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
