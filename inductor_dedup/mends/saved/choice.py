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
    """Weighs, for each value that both graphs can compute, a copy of it against later copies.

    Most users of a value can read its copy instead. These are *bound* to the value itself:

    - A view that eager mode reads too. It must see any new values, and nothing is copied for it.
    - An op that may read beside the value's elements. Its own result is copied.
    - A view that leads to either.
    """

    def __init__(self, pair: Pair, eager_views: Container[Node]) -> None:
        self._eager_views = eager_views
        self._copied_for: dict[Node, list[Node]] = {}  # the users that are to read a copy
        self._bytes: dict[Node, float] = {}  # of the copies that spare the backward graph a node
        self._bound: set[Node] = set()
        for node in reversed(pair.known_in_forward):
            self._weigh(node)

    def _weigh(self, node: Node) -> None:
        if node in self._eager_views:
            self._bytes[node] = 0
            self._bound.add(node)
            return
        users = [each for each in node.users if not asks_a_size(each)]
        bound = [each for each in users if each in self._bound]
        free = [each for each in users if each not in self._bound]
        own = _bytes_of_a_copy(node)
        later = sum(self._bytes.get(each, math.inf) for each in free) if node.users else math.inf
        if free and own <= later:
            self._copied_for[node] = free
        self._bytes[node] = min(own, later) + sum(self._bytes[each] for each in bound)
        can_be_spared = self._bytes[node] < math.inf  # or it has to read its operand's copy
        if can_be_spared and (not reads_only_elements(node) or (bound and viewed(node))):
            self._bound.add(node)

    def is_whole(self, given: Node) -> bool:
        """Whether one copy of this input of the backward graph is the best, and is enough."""
        return given in self._copied_for and self._bound.isdisjoint(given.users)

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
