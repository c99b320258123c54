"""Finds ops that change no value, such as ``x * 1``, and that Inductor may drop to a result's harm.

The correction and the cache keys both ask. So this reads Dynamo's graphs as well as Inductor's,
and knows an op by its name.
"""

from __future__ import annotations

from collections.abc import Container

import torch
from torch.fx import Graph, GraphModule, Node

from ..support.tensors import certainly, same_layout, storage_if_any
from .graphs import input_storages, nodes_of, returned_storages, storage_at, tensor_at
from .versions import counted_writes, is_foreach, new_values, overwritten_inputs, passing_values

_DROPS_NUMBERS = torch.__version__ >= "2.14.0.dev0"  # earlier releases drop only constant tensors
_SUMS = ("add", "iadd", "radd", "sub", "isub", "subtract")
_PRODUCTS = ("mul", "imul", "rmul", "multiply", "div", "divide", "truediv", "itruediv")
_NEUTRAL = dict.fromkeys(_SUMS, 0) | dict.fromkeys((*_PRODUCTS, "true_divide"), 1)
_FILLED = ("zeros", "zero", "ones", "full", "fill", "tensor", "as_tensor", "scalar_tensor")
_ROUNDINGS = ("ceil", "floor", "round", "trunc")
_COPIES = {
    *("clone", "copy", "to", "to_copy", "convert_element_type", "device_put", "slice_scatter"),
    *("repeat", "tile", "pad", "constant_pad_nd", "cat", "concat", "concatenate", "pow"),
    *("setitem", "tensor", "stack", "hstack", "vstack", *_ROUNDINGS),
}


def _name(node: Node) -> str:
    """The same for ``torch.mul``, ``aten.mul_.Tensor`` and the method ``__mul__``."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return str(name).partition(".")[0].strip("_")


def is_neutral(node: Node, constants: Container[Node]) -> bool:
    """Whether ``node`` is a sum or product with one of ``constants``, or its neutral number."""
    if (neutral := _NEUTRAL.get(_name(node))) is None or tensor_at(node) is None:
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
        name = _name(node)
        read = [each for each in node.all_input_nodes if tensor_at(each) is not None]
        if name == "to" or name.endswith("_as"):  # the other tensor lends only its form
            read = read[:1]
        is_derived = not constants.isdisjoint(node.all_input_nodes) and constants.issuperset(read)
        is_filled = name.removeprefix("new_").removesuffix("_like") in _FILLED
        if is_filled or is_derived or node.op == "get_attr":
            constants.add(node)
    return False


def _is_alike(source: torch.Tensor, copy: torch.Tensor, node: Node) -> bool:
    if (source.dtype, source.device) != (copy.dtype, copy.device):
        return False
    if "val" not in node.meta:  # an op of Dynamo's may yet become a view and a copy
        return certainly(source.numel() == copy.numel())
    return same_layout(source, copy, at_any_offset=True)


def _copied_storages(node: Node) -> tuple[int, int] | None:
    """That of a copy which ``node`` makes, and that of its source. None if it does more."""
    if (name := _name(node)) not in _COPIES or not node.all_input_nodes:
        return None
    copy = tensor_at(node.all_input_nodes[0] if name == "setitem" else node)
    if (target := storage_if_any(copy)) is None:
        return None
    is_rounded = name in _ROUNDINGS and copy.is_floating_point()
    if is_rounded or (name == "pow" and node.args[1:] != (1,)):
        return None
    for source in map(tensor_at, reversed(node.all_input_nodes)):
        origin = storage_if_any(source)
        if origin is not None and origin != target and _is_alike(source, copy, node):
            return target, origin
    return None


def copies_that_would_merge(graph: Graph) -> list[Node]:
    """The copies without which a result would share memory with an input or another result.

    Inductor sees that for one copy. Before torch 2.16 it forgets those that it has dropped already.
    No release up to that sees it for an input's new value, which it then computes in that input.
    The copy may be the result, or it may be what brings a result into that input.
    """
    copies = {node: storages for node in graph.nodes if (storages := _copied_storages(node))}
    written = new_values(graph) if copies else {}
    if len(copies) < 2 and not written:
        return []
    returned = returned_storages(graph)
    taken = returned | input_storages(graph)
    seen_by_stock = frozenset(taken)
    taken |= written.keys()
    ends = {storage: storage_at(write.args[1]) for storage, write in written.items()}
    origins: dict[int, int] = {}
    needed = []
    for node, (target, source) in copies.items():
        origin = origins.get(source, source)
        if origin in returned and target == ends.get(origin):
            needed.append(node)
        elif target not in returned:
            origins[target] = origin
        elif origin not in taken:  # the first result may have that memory
            taken.add(origin)
            origins[target] = origin
        elif source in origins or source not in seen_by_stock:
            needed.append(node)
    return needed


def may_keep_a_written_value(graph: Graph) -> bool:
    """Whether a graph may keep a value of an input that it writes. Also for Dynamo's graphs."""
    writes = counted_writes(graph)
    if max(writes.values(), default=0) > 1 or passing_values(graph):
        return True
    written = overwritten_inputs(graph) | {storage for storage, count in writes.items() if count}
    if written and any(map(is_foreach, graph.nodes)):
        return True
    copies = map(_copied_storages, graph.nodes) if written else ()
    return any(source in written or writes.get(target) for target, source in filter(None, copies))
