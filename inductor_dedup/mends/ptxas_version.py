"""Gives a kernel one hash in Triton's cache, whichever process builds it and whenever.

Torch 2.11 and 2.12 switch to their own ``ptxas`` at the first kernel that Inductor loads. Triton's
hashes name the version of ``ptxas``, which it asks for only once. A cold start asks before the
switch, and workers and a restart ask after it, so each misses what the other has built. Needless
on other releases.

Why it is safe: both hashes are stock's, and we only fix which one a kernel gets. Inductor's kernels
get the workers', which names the ``ptxas`` that builds them. Eager kernels get a cold start's,
which is also that of a program that never compiles.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from contextlib import AbstractContextManager
from typing import Any

from triton.compiler import make_backend
from triton.runtime import driver

from ..context import Context
from ..support.patching import Patches, Stock, exists, find, find_function
from ..support.scoping import scoped

_VERSION = "triton.backends.nvidia.compiler:get_ptxas_version"
_SWITCH = "torch._inductor.async_compile:_set_triton_ptxas_path"
# True while a kernel of Inductor's is hashed. Triton's compile lies between this and `get_version`.
_applies = contextvars.ContextVar("applies", default=False)


def as_workers_hash(applies: bool) -> AbstractContextManager[None]:
    """A ``with`` block inside which Triton hashes as workers do, if ``applies``."""
    return scoped(_applies, applies)


def attach(context: Context, patches: Patches) -> None:
    if not (exists(_SWITCH) and exists(f"{_VERSION}.cache_clear")):
        return
    afresh = functools.cache(find(f"{_VERSION}.__wrapped__"))
    switch_now = find_function(_SWITCH)

    def switch(original: Stock, *args: Any, **kwargs: Any) -> Any:
        if context.enabled():
            # Without a GPU there is no target, and no eager kernel either.
            with as_workers_hash(False), contextlib.suppress(Exception):
                make_backend(driver.active.get_current_target()).hash()  # so Triton asks now
        return original(*args, **kwargs)

    def get_version(original: Stock, *args: Any, **kwargs: Any) -> Any:
        if not _applies.get():
            return original(*args, **kwargs)
        switch_now()  # a process that has left all its kernels to workers has yet to
        return afresh(*args, **kwargs)

    patches.wrap(_SWITCH, switch)
    patches.wrap(_VERSION, get_version)
