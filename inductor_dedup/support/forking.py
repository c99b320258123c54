"""State that must not cross a ``fork``."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from typing import Protocol


class _Inherited(Protocol):
    def after_fork(self) -> None: ...


_alive: weakref.WeakSet[_Inherited] = weakref.WeakSet()


def reset_in_children(thing: _Inherited) -> None:
    """Have each forked child call ``thing.after_fork()``, for as long as ``thing`` lives."""
    _alive.add(thing)


def _reset_all() -> None:
    for thing in list(_alive):
        thing.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)


def fork_guard() -> contextlib.AbstractContextManager[object]:
    """Makes a lock that every ``fork`` waits for, for work that a child must not inherit half done.

    It lasts as long as the process, so make it once, in a module.
    """
    lock = Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.__enter__, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


class Lock:
    """A re-entrant lock that is free in a forked child, where the thread that held it is gone."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        reset_in_children(self)

    def after_fork(self) -> None:
        if self._lock.acquire(blocking=False):  # free, or held by the thread that forked
            self._lock.release()
        else:
            self._lock = threading.RLock()

    def try_acquire(self) -> bool:
        """Take it, unless another thread has it."""
        return self._lock.acquire(blocking=False)

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
