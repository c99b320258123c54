"""Has us called at each launch of a provisional kernel, and at no other launch.

Every launch asks its autotuner's ``cache`` whether it has a winner for the launch's key. While a
key is provisional, that dict is replaced with one that tells us of the question.
"""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Hashable
from typing import Any

from triton.runtime import autotuner
from triton.runtime.autotuner import Autotuner

from ...support.patching import Patches

Listener = Callable[[Autotuner, tuple[Any, ...], dict[str, Any]], None]
"""Given the autotuner and a launch's arguments, just before Triton takes the config."""


class _WatchedCache(dict[Hashable, Any]):
    def __init__(self, plain: dict[Hashable, Any]) -> None:
        super().__init__(plain)
        self.plain = plain
        self.listeners: dict[Hashable, Listener] = {}

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key)

    def __reduce__(self) -> Any:
        """A copy has only the winners."""
        return dict, ({key: self[key] for key in self if key not in self.listeners},)


def _asked(original: Any, cache: _WatchedCache, key: Hashable) -> bool:
    is_there = bool(original(cache, key))
    if is_there and (listener := cache.listeners.get(key)):
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        asker = next((frame for frame in frames if frame.f_globals is vars(autotuner)), None)
        variables = asker.f_locals if asker else {}
        if variables.get("key") is key:  # and not a subclass's question, or the program's
            listener(variables["self"], variables["args"], variables["kwargs"])
    return is_there


def attach(patches: Patches) -> None:
    """The wrapper keeps Dynamo out, should the launch come after a graph break."""
    patches.wrap_untraced(f"{__name__}:_WatchedCache.__contains__", _asked)


def watch(tuner: Autotuner, key: Hashable, listener: Listener) -> None:
    if not isinstance(tuner.cache, _WatchedCache):
        tuner.cache = _WatchedCache(tuner.cache)
    tuner.cache.listeners[key] = listener


def stop_watching(tuner: Autotuner, key: Hashable) -> None:
    """After its last key, the autotuner has its own dict again."""
    if isinstance(cache := tuner.cache, _WatchedCache):
        cache.listeners.pop(key, None)
        if not cache.listeners:
            cache.plain.clear()
            cache.plain.update(cache)
            tuner.cache = cache.plain
