"""Keeps the backward pass from overwriting an input that the forward pass has written.

A saved tensor that is no input is *donated*: the backward graph may reuse its memory. AOTAutograd
decides that while a written input's new value is still a tensor of its own. Inductor then computes
that value in the input's memory. No release up to 2.16 makes this needless.
"""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule, Node

from ...support.tensors import storage_if_any
from ...tracing.graphs import input_writes
from . import compiles


def _storage(node: Node) -> int | None:
    return storage_if_any(node.meta.get("val"))


def without_written_inputs(donated: list[int], forward: GraphModule, metadata: Any) -> list[int]:
    if not (graph := compiles.graph.get()) or not graph.kernels:
        return donated
    with compiles.or_eager():
        writes = input_writes(forward.graph)
        new_values = {_storage(write.args[1]) for write in writes} - {None}
        saved = forward.graph.output_node().args[0][metadata.tensors_saved_for_backwards_slice]
        first = metadata.num_symints_saved_for_bw  # the backward graph takes those before
        return [index for index in donated if _storage(saved[index - first]) not in new_values]
