"""Turns the ops that stand for routines into calls of subgraphs, or writes those out again."""

from __future__ import annotations

import copy
from collections.abc import Container

import torch
from torch.fx import Graph, GraphModule, Node

from ..tracing.graphs import (
    EAGER_OPERANDS,
    HAS_COPIES,
    IS_COPY,
    IS_EXPOSED,
    IS_PIECE,
    eager_operands,
)
from .routines import ROUTINES, Routine, routine_op

_PREFIX = "repeated_layer_"
_TO_WRITE_OUT = "inductor_dedup_write_out"  # in a call's `meta`
_invoke_subgraph = torch.ops.higher_order.invoke_subgraph


def routine_calls(gm: GraphModule) -> list[Node]:
    """The ops that still stand for a routine."""
    return list(gm.graph.find_nodes(op="call_function", target=routine_op()))


def routine_of(call: Node) -> Routine:
    return ROUTINES[call.args[0]]


def pass_on_marks(joint: GraphModule) -> None:
    """Tell the ``saved`` stage what it has found out about the routines' saved tensors."""
    for call in routine_calls(joint):
        inputs = routine_of(call).inputs
        if any(each.meta.get(IS_EXPOSED) for each in inputs):
            call.meta[EAGER_OPERANDS] = eager_operands(call.args[1], inputs)
        if any(IS_COPY in each.meta for each in inputs):
            joint.meta[HAS_COPIES] = True


def is_ours(subgraph_name: object) -> bool:
    return isinstance(subgraph_name, str) and subgraph_name.startswith(_PREFIX)


def is_call(node: Node) -> bool:
    """Whether ``node`` calls one of our subgraphs."""
    return node.target is _invoke_subgraph and is_ours(node.args[1])


def calls_in(graph: Graph) -> list[Node]:
    return list(filter(is_call, graph.nodes))


def copy_of(gm: GraphModule) -> GraphModule:
    """A copy that Inductor's passes may rewrite, while the original stays as it is."""
    made = GraphModule(gm, copy.deepcopy(gm.graph))
    made.graph.output_node().meta = dict(gm.graph.output_node().meta)
    made.meta = dict(gm.meta)
    for name, child in made.named_children():
        if isinstance(child, GraphModule):
            setattr(made, name, copy_of(child))
    return made


def _subgraph_for(routine: Routine) -> GraphModule:
    subgraph = copy_of(routine.module)
    subgraph.meta[IS_PIECE] = True
    # Inductor keeps the strides of these outputs, and the caller was traced for them.
    every_output = list(range(len(routine.outputs)))
    subgraph.graph.output_node().meta["user_visible_output_idxs"] = every_output
    return subgraph


def call_routines(gm: GraphModule, written_out: Container[Node]) -> None:
    """Replace each op that stands for a routine by a call of it.

    The calls in ``written_out`` are only marked for now. AOTAutograd has yet to see which results
    share memory, and it reads that from the fake tensors of the calls.
    """
    names: dict[Routine, str] = {}
    for node in routine_calls(gm):
        routine = routine_of(node)
        if routine not in names:
            names[routine] = f"{_PREFIX}{len(names)}"
            gm.add_module(names[routine], _subgraph_for(routine))
        _, tensors, sizes = node.args
        with gm.graph.inserting_before(node):
            attribute = gm.graph.get_attr(names[routine])
            args = (attribute, names[routine], *tensors, *sizes)
            call = gm.graph.call_function(_invoke_subgraph, args)
        expected = (None, None, *(each.meta["val"] for each in routine.inputs))
        call.meta = {**node.meta, "val": tuple(node.meta["val"])}
        call.meta["eager_input_vals"] = (expected, {})
        call.meta[_TO_WRITE_OUT] = node in written_out
        node.replace_all_uses_with(call)
        gm.graph.erase_node(node)
    if names:
        gm.recompile()


def write_out_marked(gm: GraphModule) -> None:
    """Replace the calls that ``call_routines`` has marked by the nodes of their subgraphs."""
    if marked := [call for call in calls_in(gm.graph) if call.meta.get(_TO_WRITE_OUT)]:
        write_out(gm, marked)


def write_out(gm: GraphModule, calls: list[Node]) -> None:
    """Replace these calls of subgraphs by the nodes of those."""
    names = {call.args[1] for call in calls}
    for call in calls:
        attribute, name, *operands = call.args
        body = getattr(gm, name).graph
        given = dict(zip(body.find_nodes(op="placeholder"), operands, strict=True))
        with gm.graph.inserting_before(call):
            outputs = gm.graph.graph_copy(body, given)
        for result in list(call.users):
            result.replace_all_uses_with(outputs[result.args[1]])
            gm.graph.erase_node(result)
        gm.graph.erase_node(call)
        if not attribute.users:
            gm.graph.erase_node(attribute)
    for name in names - {node.target for node in gm.graph.find_nodes(op="get_attr")}:
        delattr(gm, name)
    gm.recompile()
