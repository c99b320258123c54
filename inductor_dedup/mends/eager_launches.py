"""Keeps Dynamo out of Triton's own Python, once a mend has left a launch to eager mode.

After a graph break, Dynamo goes on to compile each function that is called. It would put the launch
into a graph of its own after all, or fail inside a subclass's ``run``.
"""

from __future__ import annotations

import types

from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction, KernelInterface

from ..tracing.skipping import WITH_ALL_THAT_IT_CALLS, set_strategy


def hide_from_dynamo(kernel: KernelInterface | None = None) -> None:
    """From now on, a launch that no graph holds runs as it does without ``torch.compile``.

    This outlasts ``uninstall()``, as the frames that rely on it do.
    """
    kinds = [*type(kernel).__mro__, KernelInterface, JITFunction, Autotuner, Heuristics]
    for owner in filter(None, [kernel, *kinds]):
        for name in ("__getitem__", "run"):
            if code := getattr(vars(owner).get(name), "__code__", None):
                inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
                for each in (code, *inner):  # `kernel[grid]` gives a lambda
                    set_strategy(each, WITH_ALL_THAT_IT_CALLS)
