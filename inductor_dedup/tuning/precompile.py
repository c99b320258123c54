"""Says when a text must not be edited: torch 2.16's ``precompile`` files kernels under theirs."""

from __future__ import annotations

import sys

from ..support.patching import find_function

_key_of = find_function("torch._inductor.async_compile:CompiledTritonKernels.key")


def is_capturing() -> bool:
    """Whether kernels loaded now go into an artifact, whose reader will ask for stock's text."""
    cache = sys.modules.get("torch.compiler._runtime_cache")
    return cache is not None and bool(cache.capturing())


def serves(source: str) -> bool:
    """Whether a loaded artifact holds this text, with its winner built in."""
    if (cache := sys.modules.get("torch.compiler._runtime_cache")) is None:
        return False
    return _key_of(source) in cache._frozen_triton_kernels
