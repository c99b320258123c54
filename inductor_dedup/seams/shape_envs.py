"""Which compiles launch a user kernel, as known by their shape environments."""

from __future__ import annotations

import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

from .declarations import LAUNCH, LAUNCH_PARAMETERS
from .patching import Guard, Patches, find

Launching = MutableMapping[Any, dict[Any, Any]]
"""Each such environment, with a memo that ends when it does."""


def watch_launches(patches: Patches, enabled: Callable[[], bool], guard: Guard) -> Launching:
    """Note each environment at its first traced launch, unless it logs its steps for Z3."""
    tracing = find("torch._guards:TracingContext.try_get")
    launching: Launching = weakref.WeakKeyDictionary()

    def launch(original: Any, *args: Any, **kwargs: Any) -> Any:
        with guard():
            env = getattr(getattr(tracing(), "fake_mode", None), "shape_env", None)
            if env is not None and enabled() and not env._translation_validation_enabled:
                launching.setdefault(env, {})
        return original(*args, **kwargs)

    patches.wrap(LAUNCH, launch, *LAUNCH_PARAMETERS)
    return launching
