"""The ``saved`` stage: a kernel that runs after a graph does not change that graph's gradients.

For ``state.sin() * x``, eager mode saves the sine. A compiled graph saves ``state``, and computes
the sine again in its backward pass. Autograd notices if a torch op overwrites ``state`` in between,
but not if a kernel does. No release up to torch 2.16 makes this needless.

``marks`` finds such saved tensors while a graph is compiled, and changes none of its code.
``calls`` saves a copy of a small one. A large one costs too much to copy in every step, so
``watching`` has it copied only before a write, and proves the copy right with ``checksums``.
``writers`` tells it of each launch or graph that is about to write a tensor, and asks ``stores``.
"""

from __future__ import annotations

from ...context import Context
from ...support.patching import Patches
from . import calls, marks, writers


def attach(context: Context, patches: Patches) -> None:
    marks.mark_saved_tensors(context, patches)
    calls.protect_marked_tensors(context, patches, writers.announce_writes(patches))
