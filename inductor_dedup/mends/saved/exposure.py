"""Finds the *exposed* tensors among those that a graph saves for its backward pass.

A saved tensor is exposed if the program can reach its memory, through an input or a result of the
graph, and eager mode's backward pass would not read what it reaches. The program may overwrite it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from torch.fx import Graph, GraphModule, Node

from ...tracing.graphs import input_writes, owner_of, storage_at, tensor_at, viewed, views_of
from .operands import Operands
from .places import Extent, Places
from .rewriting import Pair, asks_a_size


class Exposure(NamedTuple):
    """How a backward graph uses an exposed tensor."""

    given: Node  # the backward graph's input
    eager_views: list[Node]  # those that eager mode reads too, which must get any new values
    eager_reads_some: bool  # of that memory, maybe through another saved tensor


def _reachable(graph: Graph, results: int) -> dict[Hashable, Node]:
    """The tensors that the program may hold after the forward pass, by keys that passes keep."""
    nodes: dict[Hashable, Node] = {each.name: each for each in graph.find_nodes(op="placeholder")}
    nodes.update(enumerate(graph.output_node().args[0][:results]))
    for write in input_writes(graph):  # Inductor computes the new value in place
        nodes["written", write.args[0].name] = write.args[1]
    return {key: node for key, node in nodes.items() if _has_memory(node)}


def _has_memory(value: object) -> bool:
    return isinstance(value, Node) and storage_at(value) is not None


def _is_read(view: Node) -> bool:
    return not all(viewed(each) or asks_a_size(each) for each in view.users)


class EagerReads:
    """What eager mode's backward pass reads, of the memory that its program can reach.

    This is asked before Inductor's passes drop copies, since eager mode may save a copy and hand
    out the source, or the other way round.
    """

    def __init__(self, joint: GraphModule, results: int) -> None:
        by_owner = defaultdict(list)
        # A jagged gradient is made of its input's offsets, which a copy could not stand for.
        gradients = joint.graph.output_node().args[0][results:]
        for node in filter(_has_memory, {*gradients, *Operands(joint.graph).of_backward_pass()}):
            by_owner[owner_of(node)].append(node)
        self._parts: dict[Hashable, list[Extent]] = {}  # counted from a reachable tensor's start
        for key, node in _reachable(joint.graph, results).items():
            start = Extent.of(tensor_at(node)).start
            parts = map(tensor_at, by_owner[owner_of(node)])
            self._parts[key] = [Extent.of(part).moved(-start) for part in parts]
        self._traced = {node: tensor_at(node) for node in joint.graph.nodes}

    def exposures(self, pair: Pair) -> list[Exposure]:
        places = Places(pair, self._traced)
        in_eager: dict[object, list[Extent]] = {}
        for key, node in _reachable(pair.forward.graph, pair.results).items():
            parts = in_eager.setdefault(owner_of(node), [])
            if self._parts.get(key) and (place := places.of(node)):
                parts += (part.moved(place.start) for part in self._parts[key])
        found = (
            _exposure(given, in_eager[owner_of(saved)], places)
            for given, saved in pair.saved.items()
            if _has_memory(saved) and owner_of(saved) in in_eager
        )
        return list(filter(None, found))


def _exposure(given: Node, in_eager: list[Extent], places: Places) -> Exposure | None:
    def is_eagers(view: Node) -> bool:
        place = places.of(view)
        return place is not None and any(each.covers(place) for each in in_eager)

    views = {view: is_eagers(view) for view in views_of(given, is_last=is_eagers)}
    if not any(_is_read(view) for view in views if not views[view]):
        return None
    eager_views = [view for view in views if views[view]]
    return Exposure(given, eager_views, eager_reads_some=bool(in_eager))
