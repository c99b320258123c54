"""Keeps a value that an input has between two writes out of that input's memory, if it must last.

In ``bump(state); y = state.sin() * x; bump(state)``, the graph saves the first new value.
Inductor computes that in ``state``, and then overwrites it with the second.
Torch 2.16 sees this for its own ops. No release up to that sees it for a kernel or a custom op.

The same holds back a foreach op, where Inductor would read an input's old values after it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from ...tracing.graphs import input_writes, returned_storages, storage_at
from ...tracing.versions import lists_written_too_soon, passing_values
from .compiles import or_eager


def _writes_that_come_too_soon(graph: Graph) -> set[Node]:
    """A value must last if it is returned, or is what another input ends with."""
    if not (values := passing_values(graph)):
        return set()
    writes = input_writes(graph)
    lasting = returned_storages(graph) | {storage_at(write.args[1]) for write in writes}
    return {values[storage] for storage in lasting & values.keys()}


@contextlib.contextmanager
def reading_such_inputs_last(graph: Graph) -> Iterator[None]:
    """Around Inductor's pass. It writes no input in place whose old values are read later."""
    reads = []
    with or_eager():
        for write in _writes_that_come_too_soon(graph) | lists_written_too_soon(graph):
            with graph.inserting_before(write):
                reads.append(graph.call_function(torch.ops.aten.clone.default, write.args[:1]))
    try:
        yield
    finally:
        for read in reads:
            graph.erase_node(read)
