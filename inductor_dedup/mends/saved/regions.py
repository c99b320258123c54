"""Keeps a ``nested_compile_region`` from handing out memory that another tensor has.

A region returns what it saves, and that may be its operand or its result. Inductor takes each for
new memory. So it may reuse one for something else while the backward pass still needs the other.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from ...support.patching import find
from ...tracing.graphs import base_of, inputs_first, region_calls, storage_at, subgraph_at, viewed
from .choice import reads_only_elements
from .rewriting import Pair, is_a_size

_python_dispatcher = find("torch._dispatch.python:enable_python_dispatcher")
_current_fake_mode = find("torch._guards:detect_fake_mode")


def _steps_from_inputs(wanted: Node) -> list[Node] | None:
    """The views and sizes that lead from a graph's inputs to ``wanted``, if nothing else does."""
    steps: dict[Node, None] = {}
    for node in inputs_first(wanted, steps, is_leaf=lambda each: not _is_step(each)):
        if not (_is_step(node) or node.op == "placeholder"):
            return None
        steps[node] = None
    return list(steps)


def _is_step(node: Node) -> bool:
    """Not ``as_strided``, which older releases compile wrongly on top of another view."""
    return is_a_size(node) or bool(viewed(node) and reads_only_elements(node))


def copy_what_callers_cannot_save(region: Pair) -> None:
    """Have a region save a copy of a result, and of an input's view that its caller cannot take."""
    results = region.forward.graph.output_node().args[0][: region.results]
    taken = {base_of(each) for each in results if isinstance(each, Node)}
    shared = [
        given
        for given, saved in region.saved.items()
        if storage_at(saved) is not None
        and (base_of(saved) in taken or base_of(saved).op == "placeholder")
        and _steps_from_inputs(saved) is None
    ]
    if shared:
        region.save_copies({given: list(given.users) for given in shared}, instead_of=shared)


def save_operands_in_the_caller(joint: Graph) -> None:
    """Where a region returns its operand, or a view of that, use the caller's own instead."""
    for call in region_calls(joint, "fw"):
        region = subgraph_at(call.args[0])
        outside = dict(zip(region.find_nodes(op="placeholder"), call.args[2:], strict=False))
        for result in list(call.users):
            inner = region.output_node().args[0][result.args[1]]
            if inner is None or storage_at(inner) is None:
                continue
            if steps := _steps_from_inputs(inner):
                for step in (each for each in steps if each not in outside):
                    outside[step] = _repeat(step, outside, before=call)
                result.replace_all_uses_with(outside[inner])
                joint.erase_node(result)


def _repeat(step: Node, outside: dict[Node, Node], before: Node) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.node_copy(step, outside.__getitem__)
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    with _current_fake_mode(), _python_dispatcher():
        node.meta = {"val": node.target(*args, **kwargs)}
    node.meta["partitioner_tag"] = before.meta.get("partitioner_tag")
    return node
