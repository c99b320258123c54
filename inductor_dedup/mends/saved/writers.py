"""Tells ``watching`` of the tensors that an eager launch or a compiled graph is about to write."""

from __future__ import annotations

import contextvars
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...support.patching import Patches, Stock, find
from ...support.scoping import scoped
from ...tracing.skipping import wrap_in_every_step
from .stores import written_pointers
from .watching import before_write, is_watched, watched

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel


# Triton calls this before each launch, also of a binary that the program has kept.
_LAUNCH = "triton.compiler:CompiledKernel.launch_metadata"
_GRAPH = "torch._inductor.output_code:CompiledFxGraph.__call__"
# No copy may be made in the memory pool of Inductor's CUDA graphs.
_in_a_cuda_graph = contextvars.ContextVar("in_a_cuda_graph", default=False)
_PLAIN = frozenset((int, float, bool, str, type(None)))


def _pointers(args: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors of a launch, also those in a tuple, a descriptor or ``triton.reinterpret``."""
    for arg in args:
        if type(arg) in _PLAIN:
            continue
        if isinstance(arg, Tensor):
            yield arg
        elif isinstance(arg, tuple):
            yield from _pointers(arg)
        elif isinstance(base := getattr(arg, "base", None), Tensor):
            yield base


def announce_writes(patches: Patches) -> Callable[[], None]:
    """Returns what starts that. Until a graph needs it, a launch runs none of our code."""
    written: weakref.WeakKeyDictionary[CompiledKernel, Sequence[bool]] = weakref.WeakKeyDictionary()

    def launch(original: Stock, binary: CompiledKernel, grid: Any, stream: Any, *args: Any) -> Any:
        if watched and not _in_a_cuda_graph.get():
            pointers = list(_pointers(args))
            if any(map(is_watched, pointers)):
                if binary not in written:
                    written[binary] = written_pointers(binary, len(pointers))
                for tensor, is_written in zip(pointers, written[binary], strict=False):
                    if is_written:
                        before_write(tensor, f"the kernel {binary.name}")
        return original(binary, grid, stream, *args)

    def run_graph(original: Stock, graph: Any, inputs: Sequence[Any]) -> Any:
        if not watched:
            return original(graph, inputs)
        for position in graph.mutated_input_idxs:
            if isinstance(inputs[position], Tensor) and inputs[position].layout == torch.strided:
                before_write(inputs[position], "another graph")
        with scoped(_in_a_cuda_graph, bool(graph.fx_kwargs.get("cudagraphs"))):
            return original(graph, inputs)

    @functools.cache
    def start() -> None:
        wrap_in_every_step(later, _LAUNCH, launch)
        wrap_in_every_step(later, _GRAPH, run_graph)

    find(_LAUNCH, "self", "grid", "stream")
    find(_GRAPH, "self", "inputs")
    later = patches.enter_context(Patches())
    return start
