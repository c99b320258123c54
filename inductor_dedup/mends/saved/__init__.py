"""The ``saved`` stage: a kernel that runs after a graph does not change that graph's gradients.

For ``state.sin() * x``, eager mode saves the sine. A compiled graph saves ``state``, and computes
the sine again in its backward pass. Autograd notices if a torch op overwrites ``state`` in between,
but not if a kernel does. No release up to torch 2.16 makes this needless.

``marks`` finds such saved tensors while a graph is compiled, and changes none of its code.
``calls`` has a small one ``copied`` in each call. For a large one that would cost too much.
``watching`` has it copied only before a write, with ``checksums`` as proof in the first ``steps``.
``writers`` tells it of each launch or graph that is about to write a tensor, and asks ``stores``.
``compiled_passes`` hands the old values to compiled autograd.
"""

from __future__ import annotations

from ...context import Context
from ...support.patching import Patches
from . import calls, marks, writers


def attach(context: Context, patches: Patches) -> None:
    marks.mark_saved_tensors(context, patches)
    calls.protect_marked_tensors(context, patches, writers.announce_writes(patches))
