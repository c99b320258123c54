"""Python's garbage collector, whose full passes rescan a graph that is still growing."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

from ..forking import Lock, reset_in_children
from .patching import Patches, exists
from .runtime import around_compiles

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


def defer_full_passes(patches: Patches, when: Callable[[Any], bool]) -> None:
    """Put them off until AOTAutograd and Inductor are done with a graph, if ``when(graph)``."""
    if exists("torch._dynamo.config:gc_gen2_threshold_during_compile"):
        return  # this torch does so itself

    def wanted(*args: Any, **kwargs: Any) -> bool:
        # Given options, stock applies them and calls itself again.
        return bool(args) and not kwargs.get("config_patches") and when(args[0])

    around_compiles(patches, _deferral.held, wanted)
