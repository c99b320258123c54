"""Inductor's remote autotune cache, which is Redis, as a place for our records."""

from __future__ import annotations

import functools
from typing import Any

from ..support.patching import find


def find_cache() -> Any:
    """Inductor's class. A stage that may use it calls this when attached: it imports Inductor."""
    return find("torch._inductor.remote_cache:RemoteAutotuneCache")


class RedisClient:
    """JSON values by name, through Inductor's client and its ``TORCHINDUCTOR_REDIS_*`` settings."""

    def __init__(self, namespace: str) -> None:
        cache_type = find_cache()
        self._cache = cache_type(namespace)
        self._exclusive = cache_type(namespace)
        # Inductor always overwrites. Redis can keep the first of two writes, if it is asked to.
        if client := getattr(self._exclusive.backend, "_redis", None):
            client.set = functools.partial(client.set, nx=True)

    def _check(self) -> None:
        """Raise if Redis is out of reach. Inductor only drops its client, in silence."""
        for cache in (self._cache, self._exclusive):
            if getattr(cache.backend, "_redis", True) is None:
                raise ConnectionError("Redis cannot be reached")

    def get(self, name: str) -> Any:
        """The value of that name, or None. Raises ``ValueError`` if it is not JSON."""
        value = self._cache.get(name)
        self._check()
        return value

    def put(self, name: str, value: object, *, replace: bool) -> None:
        (self._cache if replace else self._exclusive).put(name, value)
        self._check()
