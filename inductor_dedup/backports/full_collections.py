"""Puts off Python's full garbage collections, which rescan a graph that is still growing.

Needless from torch 2.15.
"""

from __future__ import annotations

import contextlib
import contextvars
import gc
from collections.abc import Iterator
from typing import Any

from ..support.forking import Lock, reset_in_children
from ..support.patching import exists
from ..support.scoping import scoped

_RARELY = 1000  # passes over the middle generation between full ones; Python's default is 10


class _Deferral:
    """The thresholds belong to the process, so the last thread out puts them back."""

    def __init__(self) -> None:
        self._lock, self._users = Lock(), 0
        self._saved = 0
        reset_in_children(self)

    def after_fork(self) -> None:
        self._users = 0
        self._restore()

    def _restore(self) -> None:
        young, middle, oldest = gc.get_threshold()
        if self._saved and oldest == _RARELY:  # unless the program has since chosen its own
            gc.set_threshold(young, middle, self._saved)
        self._saved = 0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            young, middle, oldest = gc.get_threshold()
            if 0 < oldest < _RARELY:
                self._saved = oldest
                gc.set_threshold(young, middle, _RARELY)
        try:
            yield
        finally:
            with self._lock:
                self._users = max(self._users - 1, 0)
                if not self._users:
                    self._restore()


_deferral = _Deferral()
_until_compiled = contextvars.ContextVar[list[contextlib.ExitStack] | None]("gc", default=None)


class Postponement:
    """The ``gc`` stage. Full collections wait from a frame's first launch until it is compiled."""

    def around_frame(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack, scoped(_until_compiled, [stack]):
            return original(*args, **kwargs)

    def start(self) -> None:
        if waiting := _until_compiled.get():
            waiting.pop().enter_context(_deferral.held())


def attach(context: object, patches: object) -> Postponement | bool:
    return not exists("torch._dynamo.config:gc_gen2_threshold_during_compile") and Postponement()
