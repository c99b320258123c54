"""Tells where in its base's memory a tensor of a partitioned graph lies.

Inductor's passes leave the fake tensors untrue. The views of a dropped copy keep its storage, and
count from its start. The operand of a dropped ``x * 1`` takes over the fake tensor of the product.
"""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...support.tensors import certainly, is_dense, span, storage_if_any
from ...tracing.graphs import tensor_at, viewed
from .rewriting import Pair


class Extent(NamedTuple):
    """In bytes: where a tensor starts, where it ends, and how much of that it holds."""

    start: Any
    end: Any
    held: Any

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Extent:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        elements = math.prod(size for size, stride in steps if not certainly(stride == 0))
        start, width = tensor.storage_offset(), tensor.element_size()
        return cls(start * width, (start + span(tensor)) * width, elements * width)

    def moved(self, by: Any) -> Extent:
        return Extent(self.start + by, self.end + by, self.held)

    def covers(self, other: Extent) -> bool:
        if all(certainly(a == b) for a, b in zip(self, other, strict=True)):
            return True
        is_whole = self.held == self.end - self.start
        return all(map(certainly, (is_whole, self.start <= other.start, other.end <= self.end)))


class Places:
    """``traced`` has the fake tensor of each node in the joint graph before the passes."""

    def __init__(self, pair: Pair, traced: dict[Node, torch.Tensor | None]) -> None:
        changed = (node for node, tensor in traced.items() if tensor_at(node) is not tensor)
        self._taken_over = {node.name: traced[node] for node in changed}
        self._shifts: dict[Node, Any] = {}  # from the fake tensor's place. None if it is unknown
        for node in (*pair.forward.graph.nodes, *pair.backward.graph.nodes):
            if node in pair.saved:
                self._shifts[node] = self._shifts.get(pair.saved[node], 0)
            elif viewed(node) and tensor_at(node) is not None:
                self._shifts[node] = self._shift_of(node)

    def _as_traced(self, node: Node) -> Any:
        return self._taken_over.get(node.name, tensor_at(node))

    def _shift_of(self, view: Node) -> Any:
        source = (view.args[0] if view.target is operator.getitem else view).all_input_nodes[0]
        tensor = self._as_traced(source)
        if storage_if_any(tensor) == storage_if_any(self._as_traced(view)):
            return self._shifts.get(source, 0)
        place = self.of(source)
        return place.start if place and is_dense(tensor) else None  # or the copy had other strides

    def of(self, node: Node) -> Extent | None:
        tensor, shift = self._as_traced(node), self._shifts.get(node, 0)
        is_known = shift is not None and storage_if_any(tensor) is not None
        return Extent.of(tensor).moved(shift) if is_known else None
