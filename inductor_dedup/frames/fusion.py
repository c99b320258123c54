"""Estimates what compiling a graph could win: the memory traffic that fusion would save."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

WORTH_COMPILING = 0.25  # of the traffic

# Libraries do these, and nothing fuses with them.
_LIBRARY_CALL = re.compile(r"mm_?$|matmul|linear|einsum|conv\d|attention")


@dataclass
class Traffic:
    """Bytes that are read and written, and those of them that fusion would keep in registers."""

    moved: int = 0
    saved: int = 0

    def __add__(self, other: Traffic) -> Traffic:
        return Traffic(self.moved + other.moved, self.saved + other.saved)

    @property
    def is_worth_compiling(self) -> bool:
        return self.saved > WORTH_COMPILING * self.moved


def _tensors(node: Node) -> list[torch.Tensor]:
    values = tree_leaves(node.meta.get("example_value"))
    return [value for value in values if isinstance(value, torch.Tensor)]


def _bytes(node: Node) -> int:
    """At the sizes being traced. Asking for a size's hint adds no guard."""
    total = 0
    for tensor in _tensors(node):
        count = tensor.numel()
        hint = count.node.hint if isinstance(count, torch.SymInt) else count
        total += int(hint or 0) * tensor.element_size()
    return total


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _moves_data(node: Node) -> bool:
    """Views, sizes and allocations do not, nor does taking one of an op's results."""
    if not node.op.startswith("call") or "empty" in _name(node):
        return False
    if _name(node) == "getitem" and isinstance(
        node.args[0].meta.get("example_value"), tuple | list
    ):
        return False
    is_opaque = isinstance(node.target, torch._ops.OperatorBase)
    writes = _name(node) == "setitem"
    return is_opaque or writes or any(not tensor._is_view() for tensor in _tensors(node))


def _is_fusible(node: Node) -> bool:
    """Anything that Inductor would write a kernel for. A launch is an operator of torch's."""
    is_opaque = isinstance(node.target, torch._ops.OperatorBase)
    return _moves_data(node) and not is_opaque and not _LIBRARY_CALL.search(_name(node))


def traffic_of(nodes: Iterable[Node]) -> Traffic:
    """A result that goes from one fusible node to another is neither written nor read back."""
    traffic = Traffic()
    for node in filter(_moves_data, nodes):
        traffic.moved += _bytes(node) + sum(map(_bytes, node.all_input_nodes))
        if _is_fusible(node) and node.users and all(map(_is_fusible, node.users)):
            traffic.saved += (1 + len(node.users)) * _bytes(node)
    return traffic
