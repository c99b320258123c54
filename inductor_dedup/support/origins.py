"""Tells the user's code from the libraries that every process which runs a kernel has."""

from __future__ import annotations

import contextlib
import sys
import types
from typing import Any


def package_of(module: object) -> str:
    """The top-level package in a module's name. Some objects give None for their module."""
    return str(module).partition(".")[0]


def in_triton(module: object) -> bool:
    return package_of(module) == "triton"


def is_standard(module: object) -> bool:
    return package_of(module) in sys.stdlib_module_names


def is_library(module: object) -> bool:
    """Whether the module of that name is part of torch, Triton or Python."""
    return package_of(module) in ("torch", "triton") or is_standard(module)


def is_users(module: object) -> bool:
    """Whether its code may choose or launch the user's kernels. Liger's and fla's is the user's."""
    return not is_library(module) and package_of(module) not in ("numpy", "inductor_dedup")


def is_compiled_call(frame: types.FrameType) -> bool:
    """Whether this is the frame that ``torch.compile`` puts around the user's function."""
    module = frame.f_globals.get("__name__")
    return frame.f_code.co_name == "compile_wrapper" and module == "torch._dynamo.eval_frame"


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """The variables that a function has captured, without those that are not assigned yet."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            variables[name] = cell.cell_contents
    return variables
