"""Runs an action once the program has imported a module, without importing it ourselves.

An ordinary post-import hook is not enough. Torch's modules import each other in circles, so when
one of them has run, others are still half made, and an action that needs them would fail. So a
hook here waits for the end of the *outermost* import of torch's, Triton's or our own modules. That
is still before the program's ``import`` statement returns.
"""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .forking import Lock

_ENTANGLED = ("torch", "functorch", "triton", "inductor_dedup")  # what an action may import


@dataclass(frozen=True, eq=False)
class _Hook:
    module: str
    action: Callable[[], None]


class _ThisThread(threading.local):
    depth = 0  # how many watched imports and `paused` blocks it is inside

    def __init__(self) -> None:
        self.finding: set[str] = set()


_hooks: collections.deque[_Hook] = collections.deque()
_executing: set[str] = set()  # the watched modules that some thread is importing
_thread = _ThisThread()
_lock = Lock()  # held while an action runs


def is_imported(module: str) -> bool:
    """Whether the process has imported ``module``, to its last line."""
    return sys.modules.get(module) is not None and module not in _executing


def after_import(module: str, action: Callable[[], None]) -> Callable[[], None]:
    """Call ``action`` once, at the end of an import or a ``paused`` block, if ``module`` is there.

    Hooks that are due together run in the order that they were added. Returns what cancels this.
    """
    hook = _Hook(module, action)
    _hooks.append(hook)
    if _FINDER not in sys.meta_path:
        sys.meta_path = [_FINDER, *sys.meta_path]  # a new list: another thread may be reading it
    return lambda: _remove(hook)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Hooks wait for the end of this block, and the block for a hook that another thread is in."""
    try:
        with _lock, _nested():
            yield
    finally:
        _run_due_hooks()


@contextlib.contextmanager
def _nested() -> Iterator[None]:
    _thread.depth += 1
    try:
        yield
    finally:
        _thread.depth -= 1


def _remove(hook: _Hook) -> None:
    with contextlib.suppress(ValueError):
        _hooks.remove(hook)
    if not _hooks:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not _FINDER]


def _first_due() -> _Hook | None:
    return next((hook for hook in _hooks.copy() if is_imported(hook.module)), None)


def _run_due_hooks() -> None:
    # This thread may hold Python's lock on a module that another thread's action needs, so it must
    # not wait. The thread that has our lock looks for more hooks when it has finished.
    while _thread.depth == 0 and _first_due() and _lock.try_acquire():
        try:
            if hook := _first_due():
                _remove(hook)
                with _nested():
                    hook.action()
        finally:
            _lock.release()


def _is_watched(name: str) -> bool:
    awaited = {hook.module for hook in _hooks.copy()}
    if name.partition(".")[0] in _ENTANGLED:
        return any(module.partition(".")[0] in _ENTANGLED for module in awaited)
    return name in awaited


class _Loader:
    """Stands in for a module's loader until the module starts to run."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        name = self._spec.name
        self._spec.loader = module.__loader__ = self._loader
        _executing.add(name)
        try:
            with _nested():
                self._loader.exec_module(module)
        finally:
            _executing.discard(name)
        parent, _, child = name.rpartition(".")
        if parent and name in sys.modules and _thread.depth == 0 and _first_due():
            setattr(sys.modules[parent], child, sys.modules[name])  # Python's own next step
        _run_due_hooks()


class _Finder:
    """Leaves the finding to the other finders, and only swaps the loader of a watched module."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _thread.finding or not _is_watched(name):
            return None
        _thread.finding.add(name)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            _thread.finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


_FINDER = _Finder()
