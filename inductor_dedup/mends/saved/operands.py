"""Tells what eager mode would read, of the operands of a layer, a region, a branch or a loop."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from ...support.tensors import certainly, span
from ...tracing.graphs import (
    EAGER_OPERANDS,
    base_of,
    eager_operands,
    storage_at,
    subgraph_at,
    tensor_at,
    viewed,
)
from .choice import reads_only_elements
from .rewriting import asks_a_size

_REGION = torch.ops.higher_order.invoke_subgraph  # a call of a `nested_compile_region`
_CONTROL_FLOW = ("cond", "while_loop", "scan", "map_impl")  # their backward pass repeats them


def _computed_from(graph: Graph, sources: Iterable[Node]) -> set[Node]:
    found = set(sources)
    for node in graph.nodes:
        if not (found.isdisjoint(node.all_input_nodes) or asks_a_size(node)):
            found.add(node)
    return found


class Operands:
    """Tells which operands of a node in a joint graph eager mode's backward pass would read."""

    def __init__(self, joint: GraphModule) -> None:
        self._graph = joint.graph

    def read_in_eager(self, node: Node) -> Iterable[Node]:
        if node.target is _REGION:  # which has been partitioned, and so marked, already
            region, _, *operands = node.args
            return eager_operands(operands, subgraph_at(region).find_nodes(op="placeholder"))
        if str(node.target) in _CONTROL_FLOW:
            return self._of_control_flow(node)
        of_a_routine: Iterable[Node] = node.meta.pop(EAGER_OPERANDS, node.all_input_nodes)
        return of_a_routine

    @functools.cached_property
    def _gradients(self) -> set[Node]:
        inputs = self._graph.find_nodes(op="placeholder")
        return _computed_from(self._graph, (each for each in inputs if "tangents" in each.target))

    def _of_control_flow(self, call: Node) -> Iterable[Node]:
        """Uncompiled, it saves them all. Old values are kept where a Python branch has them too.

        That is where an operand only serves to compute a value again that is no smaller.
        """
        operands = tree_leaves([each for each in call.args if isinstance(each, (list, tuple))])
        for attribute in (each for each in call.all_input_nodes if each.op == "get_attr"):
            if not isinstance(getattr(self._graph.owning_module, attribute.target), GraphModule):
                continue
            graph = subgraph_at(attribute)
            passed = dict(zip(graph.find_nodes(op="placeholder"), operands, strict=False))
            gradients = _computed_from(graph, (i for i in passed if passed[i] in self._gradients))
            for node in (each for each in graph.nodes if not asks_a_size(each)):
                for base in passed.keys() & map(base_of, node.all_input_nodes):
                    meets_a_gradient = node in gradients and not viewed(node)
                    if meets_a_gradient or not _is_as_large(node, base):
                        yield passed[base]


def _is_as_large(node: Node, operand: Node) -> bool:
    """Whether ``node`` is torch's own op, and has an element for each that the operand spans."""
    if storage_at(node) is None or storage_at(operand) is None or not reads_only_elements(node):
        return False
    return certainly(tensor_at(node).numel() >= span(tensor_at(operand)))
