"""Picks what a graph saves in place of an exposed tensor: whatever takes the least memory.

That is a copy of the tensor, or of views of it, or of values that the backward graph computes again
from it. For ``table[ids].sin()`` it is the rows and not the table.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Container

import torch
from torch.fx import Node

from ...support.tensors import span
from ...tracing.graphs import storage_at, tensor_at, viewed
from .cpu_scalars import is_cpu_scalar
from .rewriting import Pair, asks_a_size

_UNKNOWN_SIZE = 1 << 20  # of a tensor whose size depends on data, in elements


def reads_only_elements(node: Node) -> bool:
    """False for an op that may count from a storage's start, or read beside its operands."""
    is_torchs = getattr(node.target, "namespace", None) in ("aten", "prims")
    return node.target is operator.getitem or (is_torchs and "as_strided" not in str(node.target))


def _bytes_of_a_copy(node: Node) -> float:
    if storage_at(node) is None:
        return math.inf
    if is_cpu_scalar(node) and not viewed(node):  # Inductor may compute a later one on the GPU
        return 0 if node.op == "placeholder" else math.inf
    elements = span(tensor := tensor_at(node))
    if isinstance(elements, torch.SymInt):
        elements = elements.node.hint or _UNKNOWN_SIZE
    return int(max(elements, 0) * tensor.element_size())


class Choice:
    """Weighs, for each value that both graphs can compute, a copy of it against later copies."""

    def __init__(self, pair: Pair, eager_views: Container[Node]) -> None:
        self._eager_views = eager_views
        self._copied_for: dict[Node, list[Node]] = {}  # the users that are to read a copy
        self._bytes: dict[Node, float] = {}  # of the copies that spare the backward graph a node
        self._unmovable: set[Node] = set()  # that need their operand itself, and not its copy
        for node in reversed(pair.known_in_forward):
            self._weigh(node)

    def _weigh(self, node: Node) -> None:
        if node in self._eager_views:
            self._bytes[node] = 0
            self._unmovable.add(node)
            return
        users = [each for each in node.users if not asks_a_size(each)]
        unmovable = [each for each in users if each in self._unmovable]
        movable = [each for each in users if each not in self._unmovable]
        own = _bytes_of_a_copy(node)
        later = sum(self._bytes.get(each, math.inf) for each in movable) if node.users else math.inf
        if movable and own <= later:
            self._copied_for[node] = movable
        self._bytes[node] = min(own, later) + sum(self._bytes[each] for each in unmovable)
        needs_itself = not reads_only_elements(node) or (unmovable and viewed(node))
        if needs_itself and self._bytes[node] < math.inf:
            self._unmovable.add(node)

    def is_whole(self, given: Node) -> bool:
        """Whether one copy of this input of the backward graph is the best, and is enough."""
        return given in self._copied_for and self._unmovable.isdisjoint(given.users)

    def copies_for(self, inputs: list[Node]) -> dict[Node, list[Node]]:
        """The nodes to copy so that these inputs are not read, each with the users of its copy."""
        copies = {}
        nodes, seen = list(inputs), set(inputs)
        for node in nodes:  # which grows
            if served := self._copied_for.get(node):
                copies[node] = served
            for user in node.users if node not in self._eager_views else ():
                if not (user in seen or user in (served or ()) or asks_a_size(user)):
                    seen.add(user)
                    nodes.append(user)
        return copies
