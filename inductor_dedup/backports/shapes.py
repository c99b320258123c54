"""Cuts the work on dynamic sizes that the Python around each launch repeats.

It acts only in compiles that launch a user kernel, which it knows by their shape environments.
Needless from torch 2.16.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

from ..context import Context
from ..support.patching import Patches, exists, find
from . import fake_views, sym_arithmetic, sym_layouts


def attach(context: Context, patches: Patches) -> Callable[[], None] | bool:
    """The ``shapes`` stage. Returns the function to call at each traced launch."""
    if exists("torch.fx.experimental.symbolic_shapes:ShapeEnv._get_symop_cache"):
        return False
    tracing = find("torch._guards:TracingContext.try_get")
    catch_faults = context.fault_catcher("shapes")
    launching: sym_arithmetic.Launching = weakref.WeakKeyDictionary()
    fake_views.restride_directly(patches, launching, catch_faults)
    sym_arithmetic.memoise(patches, launching, catch_faults)
    sym_layouts.memoise(patches, launching, catch_faults)

    def note_launch() -> None:
        with catch_faults():
            env = getattr(getattr(tracing(), "fake_mode", None), "shape_env", None)
            if env is not None and not env._translation_validation_enabled:  # it logs each step
                launching.setdefault(env, {})

    return note_launch
