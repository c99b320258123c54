"""Has a graph save its own tensors, where a ``nested_compile_region`` saves an operand or a result.

A region returns what it saves, and its caller takes each output for new memory. One that is not
would have to be copied, though eager mode saves the tensor itself. So the caller takes each memory
from one place, and makes the views of it.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ...support.patching import find, find_function
from ...support.tensors import certainly
from ...tracing.graphs import (
    REGION,
    base_of,
    inputs_first,
    region_calls,
    storage_at,
    subgraph_at,
    tensor_at,
    viewed,
    views_of,
)
from .choice import reads_only_elements
from .rewriting import is_a_size

_python_dispatcher = find("torch._dispatch.python:enable_python_dispatcher")
_current_fake_mode = find("torch._guards:detect_fake_mode")
_must_recompute = find_function("torch._functorch.partitioners:must_recompute")
_sizes_from_data = find("torch.fx.experimental.symbolic_shapes:free_unbacked_symbols")


def _steps_to(wanted: Node) -> list[Node] | None:
    """The views and sizes that lead to ``wanted`` from its base and the inputs, if they suffice."""
    steps: dict[Node, None] = {}
    base = base_of(wanted)
    for node in inputs_first(wanted, steps, is_leaf=lambda each: not _is_step(each)):
        if not (_is_step(node) or node.op == "placeholder" or node is base):
            return None
        steps[node] = None
    return list(filter(_is_step, steps))


def _is_step(node: Node) -> bool:
    """Not ``as_strided``, which older releases compile wrongly on top of another view."""
    return is_a_size(node) or bool(viewed(node) and reads_only_elements(node))


def _shared_memory(region: Graph) -> dict[Node, list[Node]]:
    """By their base, the outputs that are in an input's memory or in another output's."""
    by_base = defaultdict(list)
    for output in region.output_node().args[0]:
        if output is not None and storage_at(output) is not None:
            by_base[base_of(output)].append(output)
    return {base: of for base, of in by_base.items() if base.op == "placeholder" or len(of) > 1}


def _can_be_made_outside(pick: Node, inner: Node) -> bool:
    base = base_of(inner)
    if base is inner:
        return True
    # A size that depends on data has another symbol in each call.
    has_sizes = base.op == "placeholder" or not _sizes_from_data(tensor_at(base))
    # The caller was traced for a result at the start of its own storage, as an op may rely on.
    users = (user for view in views_of(pick) for user in view.users if user.op != "output")
    may_be_a_view = all(reads_only_elements(user) or user.target is REGION for user in users)
    is_at_start = certainly(tensor_at(inner).storage_offset() == 0)
    return has_sizes and (is_at_start or may_be_a_view) and _steps_to(inner) is not None


def take_views_in_the_caller(joint: Graph) -> None:
    """Where a region's outputs share memory, with an operand or each other, use just one base."""
    calls = defaultdict(list)
    for call in region_calls(joint, "fw"):
        calls[subgraph_at(call.args[0])].append(call)
    for region, of_region in calls.items():
        if shared := _shared_memory(region):
            for call in of_region:
                _take_views(call, region, shared)
            _drop_unused(region, of_region, {each for group in shared.values() for each in group})


def keep_saved_operands(joint: Graph) -> None:
    """What a region after a checkpoint has saved is not computed again, though that has made it."""

    def operands(calls: Iterable[Node]) -> set[Node]:
        return {base_of(each) for call in calls for each in call.all_input_nodes}

    outside = (call for call in region_calls(joint, "fw") if not _must_recompute(call))
    for base in filter(_must_recompute, operands(outside) & operands(region_calls(joint, "bw"))):
        if base.target is not operator.getitem:  # an op with several results is saved whole or not
            base.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _take_views(call: Node, region: Graph, shared: Container[Node]) -> None:
    outside = dict(zip(region.find_nodes(op="placeholder"), call.args[2:], strict=False))
    for pick in sorted(call.users):
        inner = region.output_node().args[0][pick.args[1]]
        if inner and (base := base_of(inner)) in shared and _can_be_made_outside(pick, inner):
            if base not in outside:
                outside[base] = _pick_anew(call, base)
            _replace(pick, inner, outside)


def _drop_unused(region: Graph, calls: list[Node], outputs: Container[Node]) -> None:
    """Or the ``views`` stage would copy them for nothing."""
    picked = {pick.args[1] for call in calls for pick in call.users}
    output = region.output_node()
    unused = [i for i, each in enumerate(output.args[0]) if each in outputs and i not in picked]

    def without_them(values: Iterable[object]) -> tuple[object, ...]:
        return tuple(None if i in unused else each for i, each in enumerate(values))

    output.args = (without_them(output.args[0]),)
    region.owning_module.recompile()
    for call in calls:
        added = (each and tensor_at(each) for each in output.args[0][len(call.meta["val"]) :])
        call.meta["val"] = without_them([*call.meta["val"], *added])


def _pick_anew(call: Node, base: Node) -> Node:
    """A node with memory of its own for this value of a region, which then returns it."""
    output = base.graph.output_node()
    if base not in output.args[0]:
        output.args = ((*output.args[0], base),)
    index = output.args[0].index(base)
    value = next((tensor_at(each) for each in call.users if each.args[1] == index), tensor_at(base))
    with call.graph.inserting_after(call):
        node = call.graph.call_function(operator.getitem, (call, index))
    with _current_fake_mode():  # all calls have the same fake tensors for what they save
        node.meta = _like(call) | {"val": value.new_empty_strided(value.shape, value.stride())}
    return node


def _like(call: Node) -> dict[str, Any]:
    """What tells the partitioner that a node belongs with this call."""
    names = ("partitioner_tag", "recompute", "ac_graph_id", "source_fn_stack", "seq_nr")
    return {name: call.meta[name] for name in names if name in call.meta}


def _replace(pick: Node, inner: Node, outside: dict[Node, Node]) -> None:
    call, graph = pick.args[0], pick.graph
    for step in (each for each in _steps_to(inner) or () if each not in outside):
        with graph.inserting_after(max([call, *map(outside.__getitem__, step.all_input_nodes)])):
            node = outside[step] = graph.node_copy(step, outside.__getitem__)
        node.meta = _like(call) | {"val": _value_of(node)}
    later_views = list(views_of(pick))[1:]
    pick.replace_all_uses_with(outside[inner])
    graph.erase_node(pick)
    for view in (each for each in later_views if "unbacked_bindings" not in each.meta):
        view.meta["val"] = _value_of(view)


def _value_of(node: Node) -> Any:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    with _current_fake_mode(), _python_dispatcher():
        return node.target(*args, **kwargs)
