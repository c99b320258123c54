"""Keeps the launch of a kernel whose mutation analysis fails.

Stock then means to count every tensor as written, but overlooks Inductor's own tensors. So the
launch seems to write nothing, and is removed as dead code. Needless from torch 2.11.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from ..support.patching import Patches, exists, find

_ANALYSIS = "torch._higher_order_ops.triton_kernel_wrap:identify_mutated_tensors"


def keep_launches(patches: Patches, enabled: Callable[[], bool]) -> None:
    """Where Inductor is told that a launch writes nothing, have it write all of its tensors.

    A launch that really writes nothing has been removed from the graph before Inductor sees it.
    """
    if not exists(_ANALYSIS) or "TensorBox" in inspect.unwrap(find(_ANALYSIS)).__code__.co_names:
        return
    tensor = find("torch._inductor.ir:TensorBox")

    def identify(original: Any, kernel: Any, kwargs: Any, *more: Any, **named: Any) -> Any:
        written = original(kernel, kwargs, *more, **named)
        if written or not enabled():
            return written
        return [name for name, value in kwargs.items() if isinstance(value, tensor)]

    patches.wrap(_ANALYSIS, identify, "kernel", "kwargs")
