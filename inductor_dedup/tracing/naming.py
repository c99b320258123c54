"""Says which of the report's kernels a text from Inductor's cache is.

Such a text does not hold its kernel's fingerprint, unless it is tuned. But the graph that it was
looked up for launches that kernel.
"""

from __future__ import annotations

import contextvars

from torch.fx import GraphModule

from ..fingerprint import source_of
from ..values.identities import Source
from ..values.kernel_text import KernelText
from .declarations import jit_function
from .graphs import kernels_inside_ops, launched_kernels

# Inductor's frames lie between the start of a graph's compile and the loading of its kernels.
graph: contextvars.ContextVar[GraphModule | None] = contextvars.ContextVar("graph", default=None)


def source_behind(text: KernelText) -> Source:
    """The graph's one kernel of that name. If it has none or several, the text stands for it."""
    own = text.fingerprint()
    if text.target or text.tuning_key or (gm := graph.get()) is None:
        return own
    functions = {
        jit_function(kernel) for kernel in (*launched_kernels(gm), *kernels_inside_ops(gm))
    }
    sources = {source_of(function) for function in functions if function.__name__ == text.entry}
    return sources.pop() if len(sources) == 1 else own
