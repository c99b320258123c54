"""Finds the values that a graph's writes give one of its inputs.

Inductor may compute each in that input's memory. The corrections and the cache keys both ask.
"""

from __future__ import annotations

import operator

from torch.fx import Graph, Node

from ..support.patching import find
from .graphs import input_writes, storage_at, tensor_at

_IN_PLACE = find("torch._inductor.fx_passes.reinplace:inplaceable_ops")
_LISTS_IN_PLACE = find("torch._inductor.fx_passes.reinplace:inplaceable_foreach_ops")
_written_parameters = find("torch._higher_order_ops.auto_functionalize:get_mutable_args")


def _before_the_write(node: Node) -> object:
    """The operand of which ``node`` is the new value, if it stands for a write."""
    if node.target is not operator.getitem:
        name = getattr(node.target, "__name__", "")
        is_write = node.target in _IN_PLACE or "scatter" in name
        return node.args[0] if is_write and node.op == "call_function" else None
    call, place = node.args
    if call.target in _LISTS_IN_PLACE:
        return call.args[0][place]
    kind = str(call.target)
    if kind.endswith("kernel_wrapper_functional"):
        return call.kwargs["kwargs"][place]
    if kind == "auto_functionalized_v2":
        written = list(call.kwargs["_all_bases"])
    elif kind == "auto_functionalized":
        written = [call.kwargs[name] for name in _written_parameters(call.args[0])[0]]
    else:
        return None
    place -= len(call.meta["val"]) - len(written)  # their new values follow the op's results
    return written[place] if place >= 0 else None


def overwritten_inputs(graph: Graph) -> set[int | None]:
    """The storages that a functional graph writes at its end."""
    writes = input_writes(graph)
    return {storage_at(write.args[0]) for write in writes} - {None}


def new_values(graph: Graph) -> dict[int | None, Node]:
    """By the storage of each such value in a functional graph, the last write to its input."""
    writes = input_writes(graph)
    last = {write.args[0]: write for write in writes if write.args[0].op == "placeholder"}
    found: dict[int | None, Node] = {}
    for node in graph.nodes if last else ():
        old = _before_the_write(node)
        write = isinstance(old, Node) and (last.get(old) or found.get(storage_at(old)))
        if write and storage_at(node) is not None:
            found[storage_at(node)] = write
    return found


def passing_values(graph: Graph) -> dict[int | None, Node]:
    """Those that their input does not end with."""
    values = new_values(graph).items()
    return {storage: write for storage, write in values if storage != storage_at(write.args[1])}


def is_foreach(node: Node) -> bool:
    return getattr(node.target, "__name__", "").startswith("_foreach_")


def _is_read_across(call: Node) -> bool:
    """Whether ops before a foreach ``call`` lead from its first list to an op after it."""
    derived = set(call.args[0])
    nodes = list(derived)
    for node in nodes:  # which grows
        for user in node.users:
            if user > call and user.op != "output" and node.op != "placeholder":
                return True
            if user < call and user not in derived and not is_foreach(user):
                derived.add(user)
                nodes.append(user)
    return False


def lists_written_too_soon(graph: Graph) -> set[Node]:
    """The last writes to inputs that a foreach op would overwrite before a pending op reads them.

    Inductor puts off a cheap op until its result is needed, which may be after that foreach op.
    """
    writes = input_writes(graph)
    calls = (node for node in graph.nodes if node.target in _LISTS_IN_PLACE) if writes else ()
    inputs = {each for call in calls if _is_read_across(call) for each in call.args[0]}
    return {write for write in writes if write.args[0] in inputs}


def counted_writes(graph: Graph) -> dict[int | None, int]:
    """For a graph of Dynamo's, by the storage of each input, how often it is written."""
    inputs = (node for node in graph.find_nodes(op="placeholder") if "example_value" in node.meta)
    tensors = {storage_at(node): tensor_at(node) for node in inputs if storage_at(node) is not None}
    return {storage: each._version for storage, each in tensors.items() if not each.is_inference()}
