"""The ``views`` stage: a kernel writes the memory that it would write in eager mode.

A kernel is given pointers, so it depends on what lies around each tensor and on which tensors
share memory. Stock treats every argument as a value of its own, which it may copy or merge.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from ...context import Context
from ...support.patching import Patches
from . import bases, copies, launches


def attach(context: Context, patches: Patches) -> Callable[[], AbstractContextManager[None]]:
    """Returns the ``with`` block to put around Inductor's compile of a graph."""
    bases.write_through_bases(context, patches)
    launches.decompose(context, patches)
    copies.keep_copies_of_inputs(context, patches)
    return bases.for_inductor
