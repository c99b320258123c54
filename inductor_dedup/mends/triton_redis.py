"""Makes Triton's Redis cache of binaries work, here and in compile workers.

In Triton 3.5 to 3.9 the backend looks for its settings in the wrong place, and raises at the
first kernel. It also lets any trouble with the server end the compile. No release makes
this needless yet.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import ClassVar

from redis import RedisError
from triton import knobs
from triton.runtime.cache import RedisRemoteCacheBackend


class Backend(RedisRemoteCacheBackend):  # type: ignore[misc]
    """Once the server has failed, this process uses the copies that Triton keeps on disk."""

    failed = False
    listeners: ClassVar[list[Callable[[Exception], None]]] = []  # a worker has none

    def __init__(self, key: str) -> None:
        if not hasattr(knobs.cache, "redis"):
            knobs.cache.redis = knobs.redis
        super().__init__(key)
        self._local = Path(knobs.cache.dir, key)

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except RedisError as error:
            Backend.failed = True
            for listener in self.listeners:
                listener(error)

    def get(self, filenames: Iterable[str]) -> dict[str, bytes]:
        """All of the files or none, because Redis evicts one at a time."""
        names = list(filenames)
        if not self.failed:
            with self._asking():
                found: dict[str, bytes] = super().get(names)
                return found if len(found) == len(names) else {}
        try:
            return {name: (self._local / name).read_bytes() for name in names}
        except OSError:
            return {}

    def put(self, filename: str, data: bytes) -> None:
        if not self.failed:
            with self._asking():
                super().put(filename, data)
