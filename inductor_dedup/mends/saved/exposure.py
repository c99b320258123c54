"""Finds the *exposed* tensors among those that a graph saves for its backward pass.

A saved tensor is exposed if the program can reach its memory, through an input or a result of the
graph, and eager mode's backward pass would not read what it reaches. The program may overwrite it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from ...support.tensors import certainly, span, storage_if_any
from ...tracing.graphs import backward_nodes, base_of, input_writes, storage_at, tensor_at, viewed
from .operands import Operands
from .rewriting import Pair, asks_a_size

_Memory = tuple[int | None, str | None]
"""A storage, and the input that leads to it. Two inputs may share one only in the first call."""


class Exposure(NamedTuple):
    """How a backward graph uses an exposed tensor."""

    given: Node  # the backward graph's input
    eager_views: list[Node]  # those that eager mode reads too, which must get any new values
    eager_reads_some: bool  # of that memory, maybe through another saved tensor


def _reachable(graph: Graph, results: int) -> list[Node]:
    """The nodes whose memory the program may hold, once the forward pass has run."""
    nodes = [*graph.find_nodes(op="placeholder"), *graph.output_node().args[0][:results]]
    writes = input_writes(graph)
    nodes += [write.args[1] for write in writes]  # which Inductor computes in place
    return [node for node in nodes if isinstance(node, Node) and storage_at(node) is not None]


def _owner(node: Node) -> object:
    """Equal for nodes in one memory. Two may pick one result of a call that stands for two."""
    base = base_of(node)
    return base.args if base.target is operator.getitem else base


def _memory(tensor: torch.Tensor, base: Node) -> _Memory:
    return storage_if_any(tensor), base.name if base.op == "placeholder" else None


def _run_in_eagers_backward_pass(joint: Graph) -> set[Node]:
    """A Function's ``backward`` may begin with ops that have no tag, and use no gradient.

    From torch 2.10 every op of the forward pass has one, until Inductor's passes replace some.
    """
    nodes = list(joint.nodes)
    tagged = [i for i, node in enumerate(nodes) if node.meta.get("partitioner_tag") == "is_forward"]
    later = nodes[tagged[-1] :] if tagged else []
    calls = (node for node in later if node.op == "call_function")
    untagged = {node for node in calls if not node.meta.get("partitioner_tag")}
    return backward_nodes(joint) | untagged | {node for node in nodes if "recompute" in node.meta}


def _extent(tensor: torch.Tensor) -> tuple[Any, Any, Any]:
    """In bytes: where a tensor starts, where it ends, and how much of that it holds."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    elements = math.prod(size for size, stride in steps if not certainly(stride == 0))
    start, width = tensor.storage_offset(), tensor.element_size()
    return start * width, (start + span(tensor)) * width, elements * width


def _covers(outer: torch.Tensor, inner: torch.Tensor) -> bool:
    (start, end, held), within = _extent(outer), _extent(inner)
    if all(certainly(a == b) for a, b in zip((start, end, held), within, strict=True)):
        return True
    return all(map(certainly, (held == end - start, start <= within[0], within[1] <= end)))


def _views(given: Node, is_last: Callable[[Node], bool]) -> Iterator[Node]:
    """A tensor, its views, and theirs."""
    views = [given]
    for view in views:  # which grows
        yield view
        if not is_last(view):
            views += (each for each in view.users if viewed(each) is view)


def _is_read(view: Node) -> bool:
    return not all(viewed(each) or asks_a_size(each) for each in view.users)


class EagerReads:
    """What eager mode's backward pass reads, of the memory that its program can reach.

    This is asked before Inductor's passes drop copies, since eager mode may save a copy and hand
    out the source, or the other way round.
    They also leave the fake tensors untrue. A dropped copy's views keep its storage.
    The operand of a dropped ``x * 1`` takes over that of the product.
    """

    def __init__(self, joint: GraphModule, results: int) -> None:
        # A jagged gradient is made of its input's offsets, which a copy could not stand for.
        read = [each for each in joint.graph.output_node().args[0][results:] if each is not None]
        operands = Operands(joint)
        for node in _run_in_eagers_backward_pass(joint.graph):
            read += () if asks_a_size(node) else operands.read_in_eager(node)
        self._tensors: dict[_Memory, list[torch.Tensor]] = defaultdict(list)
        in_reach = set(map(storage_at, _reachable(joint.graph, results)))
        for node in dict.fromkeys(each for each in read if isinstance(each, Node)):
            if storage_at(node) in in_reach:
                self._tensors[_memory(tensor_at(node), base_of(node))].append(tensor_at(node))
        self._traced = {node: tensor_at(node) for node in joint.graph.nodes}

    @functools.cached_property
    def _taken_over(self) -> dict[str, torch.Tensor | None]:
        """By a node's name, the fake tensor that it had before a pass gave it another."""
        traced = self._traced.items()
        return {node.name: tensor for node, tensor in traced if tensor_at(node) is not tensor}

    def _as_traced(self, node: Node) -> Any:
        return self._taken_over.get(node.name, tensor_at(node))

    def exposures(self, pair: Pair) -> list[Exposure]:
        reachable = set(map(_owner, _reachable(pair.forward.graph, pair.results)))
        found = (
            self._exposure(saved, given)
            for given, saved in pair.saved.items()
            if storage_at(saved) is not None and _owner(saved) in reachable
        )
        return list(filter(None, found))

    def _exposure(self, saved: Node, given: Node) -> Exposure | None:
        base = base_of(saved)
        memory = _memory(self._as_traced(base), base)
        in_eager = self._tensors.get(memory, ())

        def is_eagers(view: Node) -> bool:
            tensor = self._as_traced(view)
            is_of_a_copy = _memory(tensor, base) != memory
            return not is_of_a_copy and any(_covers(each, tensor) for each in in_eager)

        views = {view: is_eagers(view) for view in _views(given, is_last=is_eagers)}
        if not any(_is_read(view) for view in views if not views[view]):
            return None
        eager_views = [view for view in views if views[view]]
        return Exposure(given, eager_views, eager_reads_some=bool(in_eager))
