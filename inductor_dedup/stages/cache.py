"""One cache tree: puts Inductor's and Triton's caches beside our records."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator

from ..seams import runtime
from ..seams.patching import Patches
from ..store.tree import Tree
from .context import Context


def _restore(name: str, ours: str, before: str | None) -> None:
    if os.environ.get(name) != ours:
        return  # the host has moved it since
    if before is None:
        del os.environ[name]
    else:
        os.environ[name] = before


def attach(context: Context, patches: Patches) -> None:
    """Without ``cache_dir``, or if it cannot be written to, nothing moves."""
    if context.settings.cache_dir is None:
        return
    tree = Tree(context.settings.cache_dir)
    try:
        tree.create()
        with tempfile.TemporaryFile(dir=tree.root, buffering=0) as probe:
            probe.write(b"\0")  # Inductor and Triton fail where they cannot write
        tree.follow_move()
    except OSError as error:
        context.faults.fall_back(["store"], error)
        return
    # Inductor passes these two on with every job, so running workers follow.
    for name, path in (
        ("TORCHINDUCTOR_CACHE_DIR", tree.inductor),
        ("TRITON_CACHE_DIR", tree.triton),
    ):
        patches.on_undo(functools.partial(_restore, name, str(path), os.environ.get(name)))
        os.environ[name] = str(path)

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
