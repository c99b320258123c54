"""The ``views`` stage: a kernel writes the memory that it would write in eager mode.

A kernel is given pointers, so it depends on what lies around each tensor and on which tensors
share memory. Stock treats every argument as a value of its own, which it may copy or merge.

In the order of a compile: ``inputs`` checks the graph's inputs for shared memory, ``bases``
rewrites a launch of views, ``copies`` keeps the copies that a launch makes necessary, ``launches``
lowers what was rewritten, ``dead_code`` keeps it there, and ``frames`` has later calls checked.
``donations`` and ``old_values`` keep the backward pass out of a written input.
``two_writes`` keeps an input's last write from overwriting a value that is still needed.
``no_ops`` keeps ``x * 1`` a copy, and ``early_reads`` keeps reads ahead of a custom op's write.
``equal_results`` keeps two equal results apart, and ``subgraph_results`` those of a subgraph.
``region_modes`` keeps the calls of a region under ``no_grad`` or autocast from the others.
``region_writes`` keeps what a region writes to its operands.
What none of them can make right goes to ``eager``.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from ...context import Context
from ...support.patching import Patches
from . import (
    bases,
    compiles,
    copies,
    dead_code,
    eager,
    early_reads,
    equal_results,
    frames,
    inputs,
    launches,
    no_ops,
    old_values,
    region_modes,
    region_writes,
    roots,
    subgraph_results,  # noqa: F401  `hooks` calls it, and its names are looked up here
)


def attach(context: Context, patches: Patches) -> Callable[[], AbstractContextManager[None]]:
    """Returns the ``with`` block to put around Inductor's compile of a graph."""
    inputs.check_inputs(context, patches)
    roots.track(context, patches)
    bases.write_through_bases(context, patches)
    no_ops.keep_as_copies(context, patches)
    copies.keep_copies(context, patches)
    equal_results.keep_apart(context, patches)
    old_values.never_compute_again(context, patches)
    early_reads.compute_first(context, patches)
    launches.decompose(context, patches)
    region_modes.trace_in_each(context, patches)
    region_modes.keep_autocast_dtypes(context, patches)
    region_writes.declare(context, patches)
    dead_code.keep_launches(context, patches)
    eager.rescue_backward_graphs(context, patches)
    frames.guard_or_leave_to_eager(context, patches)
    return compiles.for_inductor
