"""Keeps the memory of its own that ``x * 1`` has in eager mode, where that can be seen.

Inductor replaces a product with ones, or a sum with zeros, by ``x``. From torch 2.14 it does so for
the numbers 1 and 0 too. A graph may then return its own input, and a kernel that overwrites the
result, after a graph break or in a backward pass, overwrites that input as well.

Such an op becomes a copy, which a later pass drops if nothing can tell.
No release up to 2.16 makes this needless.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ...context import Context
from ...support.patching import Patches, Stock
from ...tracing.graphs import returned_storages, storage_at
from ...tracing.no_ops import is_neutral
from ...tracing.versions import overwritten_inputs
from .compiles import or_eager


def _at_risk(graph: Graph, constants: Container[Node]) -> list[Node]:
    """The droppable ops behind a result, and those of an input that the graph overwrites."""
    returned = returned_storages(graph)
    overwritten = overwritten_inputs(graph)
    return [
        node
        for node in graph.nodes
        if is_neutral(node, constants)
        and (storage_at(node) in returned or overwritten & {*map(storage_at, node.all_input_nodes)})
    ]


def _copy_after(node: Node) -> Node:
    with node.graph.inserting_after(node):
        copy = node.graph.create_node(
            "call_function", torch.ops.aten.clone.default, (node,), name="own_memory"
        )
    copy.meta.update(node.meta)
    node.replace_all_uses_with(copy, lambda user: user is not copy)
    return copy


def keep_as_copies(context: Context, patches: Patches) -> None:
    """Put a copy after each op at risk, and take it out again if Inductor has left the op."""

    def remove_no_ops(original: Stock, gm: GraphModule, zeros: Any, ones: Any) -> None:
        with or_eager():
            at_risk = _at_risk(gm.graph, {*zeros, *ones}) if context.enabled() else []
            copies = {node: _copy_after(node) for node in at_risk}
            near = (each for node in at_risk for each in (copies[node], *node.all_input_nodes))
            values = {each: each.meta["val"] for each in near if "val" in each.meta}
        original(gm, zeros, ones)
        with or_eager():
            for each, value in values.items():  # an operand has taken over the dropped op's
                each.meta["val"] = value
            for node, copy in copies.items():
                if copy.args[0] is node:
                    copy.replace_all_uses_with(node)
                    gm.graph.erase_node(copy)

    path = "torch._inductor.fx_passes.joint_graph:remove_no_ops"
    patches.wrap(path, remove_no_ops, "gm", "zeros", "ones")
