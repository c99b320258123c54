"""Finds ops that change no value, such as ``x * 1``, and that Inductor may drop to a result's harm.

The correction and the cache keys both ask. So this reads Dynamo's graphs as well as Inductor's,
and knows an op by its name.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ..support.tensors import same_layout, storage_if_any
from .graphs import nodes_of, results_of

_DROPS_NUMBERS = torch.__version__ >= "2.14.0.dev0"  # earlier releases drop only constant tensors
_SUMS = ("add", "iadd", "radd", "sub", "isub", "subtract")
_PRODUCTS = ("mul", "imul", "rmul", "multiply", "div", "divide", "truediv", "itruediv")
_NEUTRAL = dict.fromkeys(_SUMS, 0) | dict.fromkeys((*_PRODUCTS, "true_divide"), 1)
_FILLED = ("zeros", "zero", "ones", "full", "fill", "tensor", "as_tensor", "scalar_tensor")
_ROUNDINGS = ("ceil", "floor", "round", "trunc")
_COPIES = {
    *("clone", "copy", "to", "to_copy", "convert_element_type", "device_put", "slice_scatter"),
    *("repeat", "tile", "pad", "constant_pad_nd", "cat", "concat", "concatenate", "pow"),
    *_ROUNDINGS,
}


def _name(node: Node) -> str:
    """The same for ``torch.mul``, ``aten.mul_.Tensor`` and the method ``__mul__``."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return str(name).partition(".")[0].strip("_")


def _tensor_at(node: Node) -> Any:
    """The fake tensor that a node gives first, or None."""
    return next((each for each in results_of(node) if isinstance(each, torch.Tensor)), None)


def storage_at(node: Node) -> int | None:
    return storage_if_any(_tensor_at(node))


def returned_storages(graph: Graph) -> set[int | None]:
    return set(map(storage_at, graph.output_node().all_input_nodes)) - {None}


def is_neutral(node: Node, constants: Container[Node]) -> bool:
    """Whether ``node`` is a sum or product with one of ``constants``, or its neutral number."""
    if (neutral := _NEUTRAL.get(_name(node))) is None or _tensor_at(node) is None:
        return False
    if _DROPS_NUMBERS and neutral in (*node.args, node.kwargs.get("other")):
        return True
    return any(each in constants for each in node.all_input_nodes)


def may_have_neutral_ops(gm: GraphModule) -> bool:
    """The same for all of a graph of Dynamo's, whose constants are not folded yet."""
    constants: set[Node] = set()
    for node in nodes_of(gm):
        if is_neutral(node, constants):
            return True
        is_filled = _name(node).removeprefix("new_").removesuffix("_like") in _FILLED
        tensors = (each for each in node.all_input_nodes if _tensor_at(each) is not None)
        is_derived = not constants.isdisjoint(node.all_input_nodes) and constants.issuperset(
            tensors
        )
        if is_filled or is_derived or node.op == "get_attr":
            constants.add(node)
    return False


def _copied_storage(node: Node) -> int | None:
    """That of the tensor which ``node`` merely copies, or None."""
    if (name := _name(node)) not in _COPIES or storage_at(node) is None:
        return None
    copy = _tensor_at(node)
    if (name == "pow" and node.args[1:] != (1,)) or (
        name in _ROUNDINGS and copy.is_floating_point()
    ):
        return None
    for source in map(_tensor_at, reversed(node.all_input_nodes)):
        if storage_if_any(source) in (None, storage_if_any(copy)):
            continue
        is_alike = (source.dtype, source.device) == (copy.dtype, copy.device)
        if is_alike and same_layout(source, copy, at_any_offset=True):
            return storage_if_any(source)
    return None


def copies_that_would_merge(graph: Graph) -> list[Node]:
    """The copies without which a result would share memory with an input or another result.

    Inductor sees that for one copy. Before torch 2.16 it forgets those that it has dropped already.
    """
    sources = {node: source for node in graph.nodes if (source := _copied_storage(node))}
    if len(sources) < 2:
        return []
    returned = returned_storages(graph)
    taken = returned | set(map(storage_at, graph.find_nodes(op="placeholder")))
    seen_by_stock = frozenset(taken)
    origins: dict[int | None, int] = {}
    needed = []
    for node, source in sources.items():
        origin = origins.get(source, source)
        if storage_at(node) not in returned:
            origins[storage_at(node)] = origin
        elif origin not in taken:  # the first result may have that memory
            taken.add(origin)
            origins[storage_at(node)] = origin
        elif source in origins or source not in seen_by_stock:
            needed.append(node)
    return needed
