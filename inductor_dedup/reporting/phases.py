"""Times the parts of a cold start that no stage has a hand in."""

from __future__ import annotations

import functools
from typing import Any

from ..context import Context
from ..support.patching import Patches

_CUDA_GRAPHS = "torch._inductor.cudagraph_trees:CUDAGraphTreeManager"
_PARTS = {  # none of these runs in a warm step
    "torch._inductor.async_compile:AsyncCompile.wait": "building",
    f"{_CUDA_GRAPHS}.run_eager": "cuda_graphs",
    f"{_CUDA_GRAPHS}.record_function": "cuda_graphs",
}


def attach(context: Context, patches: Patches) -> None:
    def timed(part: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with context.attached.report.part(part):
            return original(*args, **kwargs)

    for path, part in _PARTS.items():
        patches.wrap(path, functools.partial(timed, part))
