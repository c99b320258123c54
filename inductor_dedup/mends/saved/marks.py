"""Finds the *exposed* tensors among those that a graph saves for its backward pass.

A saved tensor is exposed if the program can reach its memory, through an input or a result of the
graph, and eager mode's backward pass would not read that memory. The program may overwrite it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ...context import Context
from ...support.patching import Patches, Stock, find
from ...support.tensors import certainly, span
from ...tracing.graphs import (
    EXPOSED,
    EXPOSED_OPERANDS,
    backward_nodes,
    base_of,
    storage_at,
    tensor_at,
    viewed,
)

_POSITIONS = "inductor_dedup_exposed"  # of AOTAutograd's facts about a graph, which it caches
_TracingContext = find("torch._guards:TracingContext")
_AS_STRIDED = torch.ops.aten.as_strided.default
_REGION = torch.ops.higher_order.invoke_subgraph  # a call of a `nested_compile_region`
_CONTROL_FLOW = ("cond", "while_loop", "scan", "map_impl")  # their backward pass repeats them

_Memory = tuple[int | None, str | None]
"""A storage, and the input that leads to it. Two inputs may share one only in the first call."""
_Reads = dict[_Memory, list[torch.Tensor]]
"""What eager mode's backward pass reads of the memory that the program can reach."""


def exposed_positions(facts: object) -> tuple[int, ...]:
    """Which of a graph's saved tensors are exposed."""
    return getattr(facts, _POSITIONS, ())


def _reachable(graph: Graph, results: int) -> list[Node]:
    """The nodes whose memory the program may hold, once the forward pass has run."""

    def calls(target: Any) -> list[Node]:
        return list(graph.find_nodes(op="call_function", target=target))

    nodes = [*graph.find_nodes(op="placeholder"), *graph.output_node().args[0][:results]]
    nodes += [write.args[1] for write in calls(torch.ops.aten.copy_.default)]  # computed in place
    nodes += [result for call in calls(_REGION) for result in call.users]  # may be its operands
    return [node for node in nodes if isinstance(node, Node) and storage_at(node) is not None]


def _input_behind(node: Node) -> str | None:
    return base.name if (base := base_of(node)).op == "placeholder" else None


def _asks_a_size(node: Node) -> bool:
    return str(node.target).startswith("aten.sym_")


def _read_in_eager(joint: GraphModule, node: Node) -> list[Node]:
    """The operands that eager mode reads too, of a node that it runs in the backward pass."""
    if _asks_a_size(node) or str(node.target) in _CONTROL_FLOW:
        return []
    if node.target is _REGION:  # which has been partitioned, and so marked, already
        region, _, *operands = node.args
        inputs = getattr(joint, region.target).graph.find_nodes(op="placeholder")
        pairs = zip(operands, inputs, strict=False)
        return [
            each for each, given in pairs if isinstance(each, Node) and EXPOSED not in given.meta
        ]
    exposed = node.meta.pop(EXPOSED_OPERANDS, ())
    return [each for each in node.all_input_nodes if each not in exposed]


def _eager_reads(joint: GraphModule, results: int) -> _Reads:
    """Asked before Inductor's passes, which drop copies: eager mode saves the copy."""
    reachable = set(map(storage_at, _reachable(joint.graph, results)))
    reads: _Reads = defaultdict(list)
    checkpointed = {node for node in joint.graph.nodes if "recompute" in node.meta}
    for node in backward_nodes(joint.graph) | checkpointed:
        for operand in _read_in_eager(joint, node):
            if (storage := storage_at(operand)) in reachable:
                reads[storage, _input_behind(operand)].append(tensor_at(operand))
    return reads


def _extent(tensor: torch.Tensor) -> tuple[Any, Any, Any]:
    """In bytes: where a tensor starts, where it ends, and how much of that it holds."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    elements = math.prod(size for size, stride in steps if not certainly(stride == 0))
    start, width = tensor.storage_offset(), tensor.element_size()
    return start * width, (start + span(tensor)) * width, elements * width


def _covers(outer: torch.Tensor, inner: torch.Tensor) -> bool:
    (start, end, held), within = _extent(outer), _extent(inner)
    if all(certainly(a == b) for a, b in zip((start, end, held), within, strict=True)):
        return True
    return all(map(certainly, (held == end - start, start <= within[0], within[1] <= end)))


def _reads_more(saved: Node, given: Node, reads: _Reads) -> bool:
    """Whether the backward graph reads a part of what it is given that eager mode would not."""
    source, views = _input_behind(saved), [given]
    for view in views:  # which grows
        in_eager = reads.get((storage_at(view), source), ())
        if not any(_covers(each, tensor_at(view)) for each in in_eager):
            readers = [each for each in view.users if not _asks_a_size(each)]
            if not all(map(viewed, readers)):
                return True
            views += readers
    return False


def _reaches_outside(given: Node) -> bool:
    """Whether ``as_strided`` reads beside this tensor's elements, which a copy would not hold."""
    views = [given]
    for view in views:  # which grows
        if view.target is _AS_STRIDED and not _covers(tensor_at(given), tensor_at(view)):
            return True
        views += filter(viewed, view.users)
    return False


def _exposed(
    forward: Graph, backward: Graph, results: int, reads: _Reads
) -> Iterator[tuple[Node, Node]]:
    """Each exposed tensor: its node in the forward graph, and its input to the backward one."""
    reachable = set(map(base_of, _reachable(forward, results)))
    inputs = {node.name: node for node in backward.find_nodes(op="placeholder")}
    for saved in forward.output_node().args[0][results:]:
        given = inputs.get(getattr(saved, "name", None))
        is_reachable = given and base_of(saved) in reachable
        if is_reachable and _reads_more(saved, given, reads) and not _reaches_outside(given):
            yield saved, given


def mark_saved_tensors(context: Context, patches: Patches) -> None:
    """Mark the nodes when a graph is partitioned, and note their places once those are final."""

    def partition(
        original: Stock, joint: GraphModule, /, *args: Any, num_fwd_outputs: int, **kwargs: Any
    ) -> tuple[GraphModule, GraphModule]:
        reads = None
        with context.faults.catching("saved"):
            reads = _eager_reads(joint, num_fwd_outputs) if context.enabled() else None
        forward, backward = original(joint, *args, num_fwd_outputs=num_fwd_outputs, **kwargs)
        if reads is not None:
            with context.faults.catching("saved"):
                for saved, given in _exposed(forward.graph, backward.graph, num_fwd_outputs, reads):
                    saved.meta[EXPOSED] = given.meta[EXPOSED] = True
        return forward, backward

    def compile_forward(original: Stock, gm: GraphModule, /, *args: Any, **kwargs: Any) -> Any:
        with context.faults.catching("saved"):
            if facts := getattr(_TracingContext.try_get(), "fw_metadata", None):
                saved = enumerate(gm.graph.output_node().args[0][facts.num_forward :])
                if places := tuple(i for i, each in saved if EXPOSED in getattr(each, "meta", ())):
                    setattr(facts, _POSITIONS, places)
        return original(gm, *args, **kwargs)

    module = "torch._inductor.compile_fx"
    patches.wrap(f"{module}:partition_fn", partition, "gm")
    patches.wrap(f"{module}:compile_fx_forward", compile_forward, "gm")
