"""Where Inductor and Triton cache: in one tree with our records, and in Redis."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
from collections.abc import Iterator

from ..seams import runtime
from ..seams.patching import Patches
from ..store.tree import Tree
from .context import Context

_BACKEND = "TRITON_REMOTE_CACHE_BACKEND"
_STOCK_BACKEND = "triton.runtime.cache:RedisRemoteCacheBackend"


def _set_variable(patches: Patches, name: str, ours: str) -> None:
    before = os.environ.get(name)

    def restore() -> None:
        if os.environ.get(name) != ours:
            return  # the host has changed it since
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before

    patches.on_undo(restore)
    os.environ[name] = ours


def attach(context: Context, patches: Patches) -> None:
    with context.guard("remote")():
        _mend_redis(context, patches)
    _move_to_tree(context, patches)


def _mend_redis(context: Context, patches: Patches) -> None:
    """By its variable, which compile workers and other children inherit."""
    ours = "inductor_dedup.seams.triton_redis:Backend"
    if os.environ.get(_BACKEND, "").strip() not in (_STOCK_BACKEND, ours):
        return
    from ..seams.triton_redis import Backend

    Backend.failed = False
    Backend.listeners.append(functools.partial(context.faults.fall_back, ["remote"]))
    patches.on_undo(Backend.listeners.clear)
    _set_variable(patches, _BACKEND, ours)


def _move_to_tree(context: Context, patches: Patches) -> None:
    """Without ``cache_dir``, or if it cannot be written to, nothing moves."""
    if context.settings.cache_dir is None:
        return
    tree = Tree(context.settings.cache_dir)
    try:
        tree.create()
        tree.check_writable()
        tree.follow_move()
    except OSError as error:
        context.faults.fall_back(["store"], error)
        return
    # Inductor passes these two on with every job, so running workers follow.
    _set_variable(patches, "TORCHINDUCTOR_CACHE_DIR", str(tree.inductor))
    _set_variable(patches, "TRITON_CACHE_DIR", str(tree.triton))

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

    runtime.around_compiles(patches, compiling)
    atexit.register(mend)
    patches.on_undo(lambda: atexit.unregister(mend))
    patches.on_undo(mend)
