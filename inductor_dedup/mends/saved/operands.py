"""Tells what eager mode would read, of the operands of a layer, a region, a branch or a loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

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


def computed_from(graph: Graph, sources: Iterable[Node]) -> set[Node]:
    """These nodes, and those whose values depend on theirs."""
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
        if node.target is _REGION:
            region, name, *operands = node.args
            if not name.startswith("partitioned_"):  # torch leaves that out within another region
                return self._of_repeating(node, operands, _reads_a_tensor)
            return eager_operands(operands, subgraph_at(region).find_nodes(op="placeholder"))
        if str(node.target) in _CONTROL_FLOW:
            # Uncompiled, it saves every operand. So no large one is copied for a small value.
            operands = tree_leaves([each for each in node.args if isinstance(each, (list, tuple))])
            return self._of_repeating(node, operands, _is_as_large)
        of_a_routine: Iterable[Node] = node.meta.pop(EAGER_OPERANDS, node.all_input_nodes)
        return of_a_routine

    @functools.cached_property
    def _gradients(self) -> set[Node]:
        inputs = self._graph.find_nodes(op="placeholder")
        return computed_from(self._graph, (each for each in inputs if "tangents" in each.target))

    def _of_repeating(
        self, call: Node, operands: list[Any], may_read_a_copy: Callable[[Node, Node], bool]
    ) -> Iterable[Node]:
        """For a backward subgraph that runs its whole forward pass again.

        Eager mode would save the operands that meet a gradient as they are, as a weight does.
        """
        for attribute in (each for each in call.all_input_nodes if each.op == "get_attr"):
            if not isinstance(getattr(self._graph.owning_module, attribute.target), GraphModule):
                continue
            graph = subgraph_at(attribute)
            passed = dict(zip(graph.find_nodes(op="placeholder"), operands, strict=False))
            gradients = computed_from(graph, (i for i in passed if passed[i] in self._gradients))
            for node in (each for each in graph.nodes if not asks_a_size(each)):
                for base in passed.keys() & map(base_of, node.all_input_nodes):
                    meets_a_gradient = node in gradients and not viewed(node)
                    if meets_a_gradient or not may_read_a_copy(node, base):
                        yield passed[base]


def _reads_a_tensor(node: Node, operand: Node) -> bool:
    return storage_at(operand) is not None and reads_only_elements(node)


def _is_as_large(node: Node, operand: Node) -> bool:
    """Whether ``node`` also has an element for each that the operand spans."""
    if storage_at(node) is None or not _reads_a_tensor(node, operand):
        return False
    return certainly(tensor_at(node).numel() >= span(tensor_at(operand)))
