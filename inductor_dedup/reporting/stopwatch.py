"""Times nested blocks so that their times add up."""

from __future__ import annotations

import contextlib
import contextvars
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

from ..support.forking import Lock
from ..support.scoping import scoped

K = TypeVar("K", bound=Hashable)


class Stopwatch(Generic[K]):
    """Charges each block's time to its key, less that of the blocks inside it. Thread-safe."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._seconds = defaultdict[K, float](float)
        self._inner: contextvars.ContextVar[list[float]] = contextvars.ContextVar("inner")

    @property
    def is_running(self) -> bool:
        """Whether this thread is inside a block."""
        return self._inner.get(None) is not None

    @contextlib.contextmanager
    def running(self, key: K) -> Iterator[None]:
        outer = self._inner.get([])
        inner = list[float]()
        start = time.perf_counter()
        try:
            with scoped(self._inner, inner):
                yield
        finally:
            outer.append(elapsed := time.perf_counter() - start)
            with self._lock:
                self._seconds[key] += elapsed - sum(inner)

    def read(self, *, clear: bool) -> dict[K, float]:
        with self._lock:
            seconds = dict(self._seconds)
            if clear:
                self._seconds.clear()
            return seconds
