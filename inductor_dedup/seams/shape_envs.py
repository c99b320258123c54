"""Which compiles launch a user kernel, as known by their shape environments."""

from __future__ import annotations

import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

from .declarations import LAUNCH, LAUNCH_PARAMETERS
from .patching import Guard, Patches, exists, find

Launching = MutableMapping[Any, dict[Any, Any]]
"""Each such environment, with a memo that ends when it does."""
MEMO_LIMIT = 4096


def stock_memoises() -> bool:
    """Whether this torch has its own memos for symbolic sizes, and its own short way to a view."""
    return exists("torch.fx.experimental.symbolic_shapes:ShapeEnv._get_symop_cache")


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
