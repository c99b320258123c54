"""The ``views`` stage: a kernel writes the memory that it would write in eager mode.

A kernel is given pointers, so it depends on what lies around each tensor and on which tensors
share memory. Stock treats every argument as a value of its own, which it may copy or merge.

In the order of a compile: ``inputs`` checks the graph's inputs for shared memory, ``bases``
rewrites a launch of views, ``copies`` keeps the copies that a launch makes necessary, ``launches``
lowers what was rewritten, ``dead_code`` keeps it there, and ``frames`` has later calls checked.
``donations`` keeps the backward pass out of a written input.
What none of them can make right goes to ``eager``.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from ...context import Context
from ...support.patching import Patches, Wrapper
from . import bases, compiles, copies, dead_code, donations, eager, frames, inputs, launches, roots


class Views(NamedTuple):
    """What the hooks call."""

    for_inductor: Callable[[], AbstractContextManager[None]]  # around its compile of a graph
    call_backend: Wrapper


def attach(context: Context, patches: Patches) -> Views:
    inputs.check_inputs(context, patches)
    roots.track(context, patches)
    bases.write_through_bases(context, patches)
    copies.keep_copies_of_inputs(context, patches)
    launches.decompose(context, patches)
    dead_code.keep_launches(context, patches)
    donations.spare_written_inputs(patches)
    eager.rescue_backward_graphs(context, patches)
    return Views(compiles.for_inductor, frames.guard_or_leave_to_eager(context))
