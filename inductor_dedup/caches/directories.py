"""Points Inductor's and Triton's caches at one tree with our records, and Triton at Redis."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from ..context import Context
from ..store import overlay
from ..support.patching import Patches

_BACKEND = "TRITON_REMOTE_CACHE_BACKEND"
_STOCK_BACKEND = "triton.runtime.cache:RedisRemoteCacheBackend"


def mend_redis(context: Context, patches: Patches) -> None:
    """If the user has chosen Triton's Redis backend, put our mended one in its place."""
    with context.faults.catching("remote"):
        _replace_backend(context, patches)


def _replace_backend(context: Context, patches: Patches) -> None:
    """Name our backend in Triton's variable, which workers and other children inherit."""
    ours = "inductor_dedup.mends.triton_redis:Backend"
    if os.environ.get(_BACKEND, "").strip() not in (_STOCK_BACKEND, ours):
        return
    from ..mends.triton_redis import Backend

    Backend.failed = False
    Backend.listeners.append(functools.partial(context.faults.fall_back, ["remote"]))
    patches.callback(Backend.listeners.clear)
    patches.set_variable(_BACKEND, ours)


def move_to_tree(context: Context, patches: Patches) -> Callable[[], AbstractContextManager[Any]]:
    """Point Inductor's and Triton's caches into ``cache_dir``.

    Returns the ``with`` block to put around each compile, which keeps ``clean`` away.

    A read-only tree gets an overlay. Without ``cache_dir``, or after a fault, nothing moves.
    """
    if context.settings.cache_dir is None:
        return contextlib.nullcontext
    try:
        tree, unreadable = overlay.prepare(context.settings.cache_dir)
    except OSError as error:
        context.faults.fall_back(["store"], error)
        return contextlib.nullcontext
    if tree.root != context.settings.cache_dir:
        patches.set_variable(overlay.VARIABLE, str(tree.root))
    if unreadable:
        why = f"{len(unreadable)} of the cache's files cannot be read, such as {unreadable[0]}"
        context.faults.warn_once("store", why)
    # Inductor passes these two on with every job, so running workers follow.
    patches.set_variable("TORCHINDUCTOR_CACHE_DIR", str(tree.inductor))
    patches.set_variable("TRITON_CACHE_DIR", str(tree.triton))

    def mend() -> None:
        # Deleted while in use, it fills again without its marker, and the next run would refuse it.
        with contextlib.suppress(OSError):
            if tree.root.is_dir():
                tree.mend()

    @contextlib.contextmanager
    def compiling() -> Iterator[None]:
        try:
            with tree.compiling():
                yield
        finally:
            mend()

    patches.callback(atexit.unregister, atexit.register(mend))
    patches.callback(mend)
    return compiling
