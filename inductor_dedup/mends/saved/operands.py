"""Tells what eager mode's backward pass would read, also in layers, regions, branches and loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from ...support.tensors import certainly, span
from ...tracing.graphs import (
    CONTROL_FLOW,
    EAGER_OPERANDS,
    REGION,
    backward_nodes,
    base_of,
    eager_operands,
    storage_at,
    subgraph_at,
    tensor_at,
    viewed,
)
from .checkpoints import Checkpoints
from .choice import reads_only_elements
from .rewriting import asks_a_size


def computed_from(graph: Graph, sources: Iterable[Node]) -> set[Node]:
    """These nodes, and those whose values depend on theirs."""
    found = set(sources)
    for node in graph.nodes:
        if not (found.isdisjoint(node.all_input_nodes) or asks_a_size(node)):
            found.add(node)
    return found


def _run_in_eagers_backward_pass(joint: Graph) -> set[Node]:
    """A Function's ``backward`` may begin with ops that have no tag, and use no gradient.

    From torch 2.10 every op of the forward pass has one, until Inductor's passes replace some.
    """
    nodes = list(joint.nodes)
    tagged = [i for i, node in enumerate(nodes) if node.meta.get("partitioner_tag") == "is_forward"]
    later = nodes[tagged[-1] :] if tagged else []
    calls = (node for node in later if node.op == "call_function")
    untagged = {node for node in calls if not node.meta.get("partitioner_tag")}
    return backward_nodes(joint) | untagged


class Operands:
    """Tells which operands of the nodes in a joint graph eager mode would read."""

    def __init__(self, joint: Graph) -> None:
        self._graph = joint

    def of_backward_pass(self) -> list[Node]:
        backward = _run_in_eagers_backward_pass(self._graph)
        checkpoints = Checkpoints(self._graph, backward)
        read: list[Node] = []
        recomputed: list[Node] = []
        for node in (each for each in backward if not asks_a_size(each)):
            again = {each for each in node.all_input_nodes if checkpoints.recomputes(each, node)}
            in_eager = self._of_call(node)  # to which a checkpoint adds what a region recomputes
            read += set(node.all_input_nodes if checkpoints.has(node) else in_eager) - again
            recomputed += again
        return [*read, *checkpoints.sources(recomputed)]

    def _of_call(self, node: Node) -> Iterable[Node]:
        if node.target is REGION:
            region, name, *operands = node.args
            inputs = subgraph_at(region).find_nodes(op="placeholder")
            if name.startswith("partitioned_"):
                return eager_operands(operands, inputs)
            # Within another region torch leaves it a joint graph.
            read = set(map(base_of, Operands(subgraph_at(region)).of_backward_pass()))
            in_eager = (each for each, given in zip(operands, inputs, strict=True) if given in read)
            return [*in_eager, *self._of_repeating(node, operands, _reads_a_tensor)]
        if str(node.target) in CONTROL_FLOW:  # whose backward pass repeats it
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
