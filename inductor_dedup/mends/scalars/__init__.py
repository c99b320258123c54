"""The ``scalars`` stage: a scalar argument has the type that eager Triton gives it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from ...context import Context
from ...support.patching import Patches
from ...tracing.sites import Site
from . import analysis, signatures


def attach(context: Context, patches: Patches) -> Callable[[Site], AbstractContextManager[None]]:
    """Returns, for a call site, the ``with`` block to put around its definition."""
    signatures.correct_types(context, patches)
    analysis.keep_scalars_unknown(context, patches)
    return signatures.defining
