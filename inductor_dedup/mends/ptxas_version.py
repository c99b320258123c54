"""Lets this process and Inductor's workers find each other's binaries of user kernels.

Torch 2.11 and 2.12 switch to their own ``ptxas`` at the first kernel. By then Triton has memoised
the old one's version here, but not in workers, and the version is in its hashes. Needless on
other releases.

Why it is safe: the hash then names the ``ptxas`` that really builds the binary. All other kernels
keep stock's hashes, and so stock's cached binaries.
"""

from __future__ import annotations

import contextvars
import functools
from contextlib import AbstractContextManager
from typing import Any

from ..support.patching import Patches, Stock, exists, find
from ..support.scoping import scoped

_VERSION = "triton.backends.nvidia.compiler:get_ptxas_version"
_SWITCH = "torch._inductor.async_compile:_set_triton_ptxas_path"
# True while a user kernel is hashed. Triton's compile lies between this and `get_version`.
_applies = contextvars.ContextVar("applies", default=False)


def as_workers_hash(applies: bool) -> AbstractContextManager[None]:
    """A ``with`` block inside which Triton hashes as workers do, if ``applies``."""
    return scoped(_applies, applies)


def attach(patches: Patches) -> None:
    if exists(_SWITCH) and exists(f"{_VERSION}.cache_clear"):
        afresh = functools.cache(find(f"{_VERSION}.__wrapped__"))

        def get_version(original: Stock, *args: Any, **kwargs: Any) -> Any:
            return (afresh if _applies.get() else original)(*args, **kwargs)

        patches.wrap(_VERSION, get_version)
