"""A bounded, thread-safe memo."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from .forking import Lock

T = TypeVar("T")


class Memo(Generic[T]):
    """Keeps the ``limit`` most recently used entries. Losing one costs time, never correctness."""

    def __init__(self, limit: int = 4096) -> None:
        self._limit = limit
        self._entries: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: Hashable, value: T) -> None:
        with self._lock:
            self._entries[key] = value
            self._entries.move_to_end(key)
            if len(self._entries) > self._limit:
                self._entries.popitem(last=False)

    def pop(self, key: Hashable) -> T | None:
        with self._lock:
            return self._entries.pop(key, None)

    def items(self) -> list[tuple[Hashable, T]]:
        """A snapshot, least recently used first."""
        with self._lock:
            return list(self._entries.items())

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
